"""Options, the results file and the closing table."""

import os
import re
import tempfile
from pathlib import Path

import pytest

from benchmarks import machine, results
from benchmarks.case import GPU
from benchmarks.table import table

SCRATCH = Path(__file__).parents[1] / ".benchmarks"
# What is compiled for the soft GPU must never reach a real card.
COMPILED = Path(os.environ.get("SOFT_GPU_BUILD", SCRATCH)) / "inductor"


class Record:
    """The results file. It is saved after every setting, so a run that is cut short loses one."""

    def __init__(self, config: pytest.Config) -> None:
        self.machine = machine.description()
        name = re.sub(r"\W+", "-", f"{self.machine['device']} {self.machine['torch']}").lower()
        chosen = config.getoption("results")
        name += "".join(f"-{kind}" for kind in ("sweep", "small") if config.getoption(kind))
        self.path = chosen or SCRATCH / f"{name}.json"
        self.saved, self.fresh = {}, {}
        if self.path.exists():
            before, saved = results.load(self.path)
            if before == self.machine:
                self.saved = saved
            elif chosen:
                raise pytest.UsageError(f"{chosen} is from {before}: remove it, or name another")
        self.finished = {key for key, result in self.saved.items() if result.complete}

    def add(self, key: str, blank: results.Result, measurement: results.Measurement) -> None:
        """A setting's earlier figures are all dropped, so that a ratio comes from one run."""
        self.fresh.setdefault(key, blank).measurements.append(measurement)
        self.save()

    def finish(self, key: str) -> None:
        if key in self.fresh:
            self.fresh[key].complete = True
            self.save()

    def save(self) -> None:
        results.save(self.path, self.machine, self.saved | self.fresh)


RECORD = pytest.StashKey[Record]()


def pytest_addoption(parser):
    add = parser.getgroup("stereo_accel benchmarks").addoption
    add("--results", type=Path, metavar="FILE", help="the JSON file to add the results to")
    add("--resume", action="store_true", help="skip the settings that the results file has")
    add("--headline", action="store_true", help="only the settings that the README is about")
    add("--small", action="store_true", help="one tiny setting of each case, to see that all run")
    add("--sweep", type=int, metavar="N", help="time N untuned settings of each case instead")
    add("--compile-only", action="store_true", help="only fill the compilers' caches: use with -n")


def pytest_configure(config):
    os.environ.update(
        TORCHINDUCTOR_CACHE_DIR=str(COMPILED), TRITON_CACHE_DIR=str(COMPILED.with_name("triton"))
    )
    os.environ.setdefault("STEREO_ACCEL_TUNE", "all")  # one run makes many first calls in a row
    if config.getoption("compile_only") and hasattr(config, "workerinput"):
        # Workers compile every candidate, but fight over the GPU: their timings are thrown away.
        os.environ["STEREO_ACCEL_CACHE"] = tempfile.mkdtemp()
    config.stash[RECORD] = Record(config)


@pytest.fixture
def record(pytestconfig):
    return pytestconfig.stash[RECORD]


def pytest_report_header(config):
    lines = [", ".join(f"{k} {v}" for k, v in config.stash[RECORD].machine.items())]
    return lines if GPU else [*lines, "No GPU: timing the CPU path."]


def pytest_sessionfinish(session):
    if session.config.getoption("compile_only") and not hasattr(session.config, "workerinput"):
        # These tiles were chosen while the workers fought over the GPU: have them chosen again.
        for choice in COMPILED.rglob("*.best_config"):
            choice.unlink()


@pytest.hookimpl(tryfirst=True)
def pytest_benchmark_group_stats(config):
    """The closing table replaces pytest-benchmark's own, unless that is asked for."""
    return None if config.getoption("verbose") > 0 or config.getoption("benchmark_compare") else []


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    record = config.stash[RECORD]
    shown = record.saved | record.fresh if config.getoption("resume") else record.fresh
    if shown:
        terminalreporter.section(f"ratios on {record.machine['device']}")
        terminalreporter.line(table(shown, worst_first=bool(config.getoption("sweep"))))
        if not GPU:
            terminalreporter.line("No GPU: these are the CPU path's times. No kernel was timed.")
        terminalreporter.line(f"Saved in {record.path}")
