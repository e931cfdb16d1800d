"""Estimates a call's time on a card from what the emulator counted. This is not a measurement.

    from soft_gpu import estimator
    estimator.report(estimator.profile(lambda: model(left, right)), card="H100", lines="mix")

Each kernel is assembled by the real ptxas. Its machine code is weighted by the emulator's counts,
which gives each pipe's load. One warp is then stepped through ptxas's own schedule, which gives a
block's time when it runs alone. A smooth maximum joins the two, for as many blocks as fit a
multiprocessor. docs/soft-gpu.md says how well that fits.
"""

import json
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from soft_gpu.estimator.cards import CARDS
from soft_gpu.estimator.timing import Estimate, Launch, kernel_time, library_time


def profile(call: Callable[[], object], sample: int = 8) -> list[Launch]:
    """The launches of `call()`, from a few blocks of each. SOFT_GPU_SAMPLE must be set."""
    folder = Path(os.environ["SOFT_GPU_BUILD"], "profiles")
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        os.environ.update(SOFT_GPU_PROFILE=scratch, SOFT_GPU_SAMPLE=str(sample))
        try:
            call()
        finally:
            del os.environ["SOFT_GPU_PROFILE"]
        for module in Path(scratch).glob("*.ptx"):
            module.replace(folder / module.name)
        launches = list(map(json.loads, Path(scratch, "launches.jsonl").read_text().splitlines()))
    for launch in launches:
        if "module" in launch:
            launch["module"] = str(folder / launch["module"])
    return launches


def estimate(launches: list[Launch], card: str = "H100") -> list[Estimate]:
    keys = list(map(json.dumps, launches))
    estimates = {
        key: (kernel_time if "module" in launch else library_time)(launch, CARDS[card])
        for key, launch in dict(zip(keys, launches, strict=True)).items()
    }
    return [estimates[key] for key in keys]


def report(launches: list[Launch], card: str = "H100", lines: str = "", rows: int = 14) -> float:
    """Prints the slowest kernels, and the source lines of those that match `lines`. Returns ms."""
    groups = defaultdict(list)
    for launch, found in zip(launches, estimate(launches, card), strict=True):
        name = launch.get("name") or f"({launch['library']})"
        name = re.sub(r".*cost_volumeINS_\d+|EEEvT_m|\d+__nv_|EEE?$", "", name)  # C++'s mangling
        groups[name, launch.get("module")].append(found)
    times = {key: sum(each.microseconds for each in group) for key, group in groups.items()}
    print(f"{'Kernel, or (library call)':28} Calls  Est. ms     GB Regs Spill Warps  Busiest pipes")
    for key in sorted(times, key=times.__getitem__, reverse=True)[:rows]:
        _print_kernel(key[0], groups[key], times[key])
        if lines and re.search(lines, key[0]):
            _print_source_lines(groups[key])
    total = sum(times.values()) / 1e3
    libraries = sum(time for (_, module), time in times.items() if not module) / 1e3
    print(
        f"Estimate for the {card}: {total:.3f} ms in {len(launches)} launches, "
        f"of which {libraries:.3f} ms in libraries"
    )
    return total


def _print_kernel(name: str, calls: list[Estimate], microseconds: float) -> None:
    floors = sum((Counter(each.floors) for each in calls), Counter())
    busiest = ", ".join(f"{pipe} {time / microseconds:.0%}" for pipe, time in floors.most_common(4))
    gigabytes, first = sum(each.bytes for each in calls) / 1e9, calls[0]
    print(
        f"{name[-27:]:28}{len(calls):6}{microseconds / 1e3:9.3f}{gigabytes:7.2f}"
        f"{first.registers:5}{first.spilled:6}{first.warps:6}  {busiest}"
    )


def _print_source_lines(calls: list[Estimate]) -> None:
    instructions = sum((each.instructions for each in calls), Counter())
    wasted = sum((each.wasted_wavefronts for each in calls), Counter())
    for line in sorted(instructions, key=lambda at: -instructions[at] - 4 * wasted[at])[:10]:
        share = instructions[line] / instructions.total()
        print(
            f"    {line:40}{share:5.0%} of instructions"
            f"{wasted[line] / 1e6:8.1f} million wasted L1 passes"
        )
