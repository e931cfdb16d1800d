"""Qualifies a GPU in three runs of under ten minutes: python -m benchmarks.qualify {1,2,3}

  1  `stereo-accel check`, then the GPU tests
  2  the inference headlines, tuned and beside stock PyTorch; then compute-sanitizer
  3  the training headlines; then the tests on every other candidate

Each starts by building the extension, and none needs another's caches or a network. The benchmark
data and the chart are written in place, and copied to --output with the logs and tuning's timings.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import chart, machine, results
from stereo_accel.kernels.runtime import tuning_cache
from stereo_accel.kernels.runtime.card import Card, card_of

ROOT = Path(__file__).resolve().parents[1]
CHART = ROOT / "docs" / "speed.png"
SECONDS = 560  # for all of a run's steps, which leaves time to start and to save
GRACE = 8  # for an interrupted step to print what it has


class Step(NamedTuple):
    name: str
    command: list[str]
    share: int
    """Seconds that are kept for it. It may also take what earlier steps left."""
    environment: tuple[tuple[str, str], ...] = ()
    needed: bool = False
    """Whether later steps need it, so that it may take half of their time."""


def steps(run: int, output: Path, data: Path) -> list[Step]:
    python, workers = [sys.executable], str(os.cpu_count())
    pytest = [*python, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-rfE"]
    # Each worker holds a CUDA context, and some tests take several gigabytes.
    tests = [*pytest, "-n", str(min(os.cpu_count() or 1, 12)), "--max-worker-restart", "50"]
    build = Step("build", [*python, "setup.py", "build_ext", "--inplace"], 40, needed=True)

    def headlines(mode: str, *shares: int) -> list[Step]:
        timing = [*pytest, "benchmarks/test_speed.py", "--headline", "--results", str(data)]
        return [
            Step("compile", [*timing, "-k", mode, "--compile-only", "-n", workers], shares[0]),
            Step("tune", [*timing, "-k", f"{mode} and ours", "--compile-only"], shares[1]),
            Step("time", [*timing, "-k", mode], shares[2]),
        ]

    check = [
        *python,
        "-m",
        "stereo_accel",
        "check",
        "-o",
        str(output / "check.json"),
        "--overwrite",
    ]
    if run == 1:
        return [
            build,
            Step("check", check, 170),
            Step("kernel tests", [*tests, "tests/ops"], 170),
            Step(
                "other tests",
                [*tests, "tests/models", "tests/integration", "-k", "not full_graph"],
                110,
            ),
            Step("gpu tests", [*tests, "-m", "gpu", "--ignore", "tests/integration"], 70),
        ]
    if run == 2:
        sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--target-processes", "all"]
        subset = [*tests, "tests/test_compiled_kernels.py", "-k", "bf16"]
        # PyTorch's allocator would hide a stray address inside one of its large blocks.
        exact_sizes = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),)
        return [
            build,
            *headlines("forward", 180, 70, 150),
            Step("sanitizer", sanitizer + subset, 120, exact_sizes),
        ]
    candidates = Step("candidates", [*tests, "tests/ops", "--tile", "1"], 20)
    return [build, *headlines("training", 270, 80, 150), candidates]


def perform(step: Step, seconds: float, log: Path, environment: dict[str, str]) -> str:
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                step.command,
                cwd=ROOT,
                env=os.environ | environment | dict(step.environment),
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return f"could not start: {error}"
        try:
            status = process.wait(max(seconds - GRACE, 1))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
            return "ran out of time"
        finally:
            with suppress(ProcessLookupError):  # its workers would disturb the next step's timings
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return "failed" if status else "passed"


def save(card: Card, data: Path, output: Path) -> None:
    timings = [record._asdict() for record in tuning_cache.load_all(card)]
    (output / "tuning.json").write_text(json.dumps(timings, indent=1) + "\n")
    if data.exists():
        description, measured = results.load(data)
        if any(each.over_best_rival for each in results.comparisons(measured)):
            chart.draw(description, measured, ["model", "operator"]).savefig(CHART, dpi=130)
    for path in filter(Path.exists, (data, CHART)):
        copy = output / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def qualify(run: int, card: Card, output: Path) -> bool:
    deadline = time.monotonic() + SECONDS
    name = re.sub(r"\W+", "-", f"{card.name} torch {torch.__version__}").lower()
    data, outcomes = ROOT / "benchmarks" / "data" / f"{name}.json", {}
    environment = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    environment |= {"CUDAARCHS": str(card.arch), "STEREO_ACCEL_REQUIRE_CUDA": "1"}
    if data.exists() and results.load(data)[0] != machine.description():
        data.unlink()  # of other versions, which this run replaces
    planned = steps(run, output, data)
    for index, step in enumerate(planned):
        start, kept = time.monotonic(), sum(later.share for later in planned[index + 1 :])
        log = output / f"{run}-{step.name.replace(' ', '-')}.log"
        outcomes[step.name] = perform(
            step, deadline - start - kept / (1 + step.needed), log, environment
        )
        print(f"{step.name}: {outcomes[step.name]} in {time.monotonic() - start:.0f} s", flush=True)
        if outcomes[step.name] != "passed":
            print(*(f"    {line}" for line in log.read_text().splitlines()[-12:]), sep="\n")
        (output / f"{run}-summary.json").write_text(json.dumps(outcomes, indent=1) + "\n")
        save(card, data, output)
    return set(outcomes.values()) == {"passed"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", type=int, choices=[1, 2, 3])
    parser.add_argument("--output", type=Path, default=ROOT / ".benchmarks" / "qualify")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU, so there is nothing to qualify.")
    output = arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    # Only what this checkout times goes into the table, not what the user's cache has gathered.
    os.environ["STEREO_ACCEL_CACHE"] = str(output / "cache")
    sys.exit(not qualify(arguments.run, card_of(torch.device("cuda", 0)), output))


if __name__ == "__main__":
    main()
