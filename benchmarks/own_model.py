"""Estimates users' models before and after `sa.accelerate`, without a card.

    python -m benchmarks.own_model [PATTERN]           the H100's time, estimated
    python -m benchmarks.own_model [PATTERN] --host    this host's time, with no kernel running

An eager call takes at least the larger of the two. Training is a forward and a backward pass.
docs/soft-gpu.md gives the method and its error.
"""

import argparse
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from itertools import product

import torch
from tabulate import tabulate

from benchmarks import host_time, soft_gpu_process
from benchmarks.case import OURS, Setting
from benchmarks.cases import accelerated
from benchmarks.entry import Entry, switches

MODELS = ("GwcNet", "IGEV", "LightStereo", "NAFSSR-S")
# As their authors run them, and as they run fastest.
PRECISIONS = (("fp32", False), ("bf16", True))


def proved_call(setting: Setting, contestant: str) -> Callable[[], object]:
    entry = Entry(setting, contestant)
    entry.prove(with_values=False)
    return entry.gradients if entry.training else entry.forward


def estimated_milliseconds(*calls: Callable[[], object]) -> Iterator[float]:
    from soft_gpu import estimator

    for call in calls:
        call()
        yield sum(each.microseconds for each in estimator.estimate(estimator.profile(call))) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("match", nargs="?", default="", help="a pattern for the settings' names")
    parser.add_argument("--host", action="store_true", help="time the host instead")
    arguments = parser.parse_args()
    if arguments.host:
        host_time.idle_gpu()
    else:
        soft_gpu_process.enter(SOFT_GPU_ARCH="90", SOFT_GPU_SAMPLE="8")
        os.environ["STEREO_ACCEL_TUNE"] = "0"

    measure = host_time.milliseconds if arguments.host else estimated_milliseconds
    cases, rows = [case for case in accelerated.CASES if case.name in MODELS], []
    for mode, precision, case in product(("forward", "training"), PRECISIONS, cases):
        setting = Setting(case, getattr(case, mode)[0], mode, *precision)
        if re.search(arguments.match, str(setting)):
            with switches(OURS):
                before, after = measure(*(proved_call(setting, each) for each in ("eager", OURS)))
            rows.append((str(setting), before, after, before / after))
            print(*rows[-1], file=sys.stderr, flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    print(tabulate(rows, ["Call", "Before, ms", "After, ms", "Times faster"], "github", ".3g"))


if __name__ == "__main__":
    main()
