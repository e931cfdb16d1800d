"""Estimates our time on a card, without one, beside stock PyTorch's measured time on an H100.

    python -m benchmarks.estimate                            the headline table
    python -m benchmarks.estimate NAFSSR-S --profile mix     each kernel, and `mix` line by line
    python -m benchmarks.estimate --sweep 2 --card 4090      settings that nobody tuned for
    python -m benchmarks.estimate sampled --stock            estimates stock PyTorch's time too

It runs itself on the soft GPU, with the default tiles. An estimate is not a measurement:
docs/soft-gpu.md gives the method and its error.
"""

import argparse
import csv
import gc
import os
import re
import sys
from pathlib import Path

import torch

from benchmarks import results, soft_gpu_process
from benchmarks.case import OURS, PLAIN, Setting
from benchmarks.cases import named_setting, standard_settings, swept_settings
from benchmarks.entry import Entry, switches
from benchmarks.results import Measurement, Result
from benchmarks.table import table

MEASURED_RIVALS = Path(__file__).parent / "data" / "h100-stock.tsv"
ARCHITECTURES = {"H100": "90", "A100": "80", "4090": "89"}


def measured_rivals() -> dict[Setting, list[Measurement]]:
    found = {}
    with MEASURED_RIVALS.open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            memory = float(row["stock_mib"]) if row["stock_mib"] else None
            rivals = [Measurement("stock", True, float(row["stock_ms"]), memory)]
            if row["published_ms"]:
                rivals.append(Measurement(PLAIN, False, float(row["published_ms"])))
            found[named_setting(row["setting"])] = rivals
    return found


def estimate(setting: Setting, card: str, profile: str | None, contestant: str = OURS) -> Result:
    from soft_gpu import estimator

    torch.compiler.reset()  # or a rival that runs at many settings would stop being compiled
    with switches(contestant):
        entry = Entry(setting, contestant)
        entry.prove(with_values=False)
        entry()  # so that the optimiser has its state
        for parameter in entry.parameters:
            parameter.grad = None
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        launches = estimator.profile(entry)
    peak = (torch.cuda.max_memory_allocated() - before) / 2**20
    if profile is not None:
        estimator.report(launches, card, profile)
    estimates = estimator.estimate(launches, card)
    milliseconds = sum(each.microseconds for each in estimates) / 1e3
    floors = (max(each.floors.get(pipe, 0) for pipe in ("tensor", "DRAM")) for each in estimates)
    result = Result.of(setting, floor_ms=sum(floors) / 1e3)
    result.measurements.append(Measurement(contestant, True, milliseconds, peak))
    return result


def add_to(path: Path, card: str, found: dict[str, Result]) -> None:
    machine = {"device": f"{card}: our time is an estimate, and stock's a measurement"}
    earlier_machine, earlier = results.load(path) if path.exists() else (machine, {})
    if earlier_machine != machine:
        sys.exit(f"{path} holds other results: {earlier_machine['device']}")
    results.save(path, machine, earlier | found)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("match", nargs="?", default="", help="a pattern for the settings' names")
    parser.add_argument("--card", choices=ARCHITECTURES, default="H100")
    parser.add_argument("--profile", nargs="?", const="", metavar="KERNELS", help="list kernels")
    parser.add_argument("--sweep", type=int, metavar="N", help="N untuned settings of each case")
    parser.add_argument("--stock", action="store_true", help="estimate the stock rivals too")
    parser.add_argument("--results", type=Path, metavar="FILE", help="add to this JSON file")
    arguments = parser.parse_args()
    if arguments.stock and arguments.results:
        parser.error("--results holds measured rivals, so it cannot go with --stock")
    card = arguments.card
    soft_gpu_process.enter(SOFT_GPU_ARCH=ARCHITECTURES[card], SOFT_GPU_SAMPLE="8")
    os.environ["STEREO_ACCEL_TUNE"] = "0"

    rivals, found = {} if arguments.stock else measured_rivals(), {}
    settings = standard_settings() if arguments.stock else rivals
    for setting in swept_settings(arguments.sweep) if arguments.sweep else settings:
        if not re.search(arguments.match, str(setting)):
            continue
        print(setting, file=sys.stderr, flush=True)
        found[str(setting)] = result = estimate(setting, card, arguments.profile)
        result.measurements += rivals.get(setting, []) if card == "H100" else []
        for rival in setting.case.stock if arguments.stock else ():
            try:
                theirs = estimate(setting, card, arguments.profile, rival)
                result.measurements += theirs.measurements
            except RuntimeError as error:  # such as an instruction that the emulator lacks
                print(f"{rival} cannot be estimated: {error}", file=sys.stderr)
        gc.collect()
        torch.cuda.empty_cache()
        if arguments.results:
            add_to(arguments.results, card, found)
    print(table(found))
    note = "So are stock's." if arguments.stock else "Any rival's were measured on an H100."
    print(f"\nOur times are estimates for the {card}. {note}")


if __name__ == "__main__":
    main()
