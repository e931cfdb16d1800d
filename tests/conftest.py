import os
from contextlib import ExitStack

import pytest
import torch
from hypothesis import settings

from tests.support.checked_interpreter import Checker

# Triton reads this when a kernel is defined, so it has to be set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support.interpreter import speed_up_the_interpreter

    speed_up_the_interpreter()

# Tests take the default tiles, unless they ask for others, and leave the user's cache alone.
os.environ["STEREO_ACCEL_TUNE"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=8, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    explanation = "also compile every width, use Inductor and install with pip"
    parser.addoption("--exhaustive", action="store_true", help=explanation)
    explanation = "look for races and stray addresses in every interpreted launch"
    parser.addoption("--checked", action="store_true", help=explanation)
    parser.addoption("--tile", type=int, help="make every kernel take this candidate")


def pytest_configure(config):
    config.addinivalue_line("markers", "unchecked: too large or too odd for `--checked`")
    if hasattr(config, "workerinput"):  # pytest-xdist's workers already fill the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with ExitStack() as stack:
        if (tile := item.config.getoption("tile")) is not None:
            from stereo_accel.kernels.runtime import tuning

            stack.enter_context(tuning.forced(tile))
        if not item.config.getoption("checked") or item.get_closest_marker("unchecked"):
            return (yield)
        checker = stack.enter_context(Checker())
        result = yield
    if checker.faults():
        pytest.fail("\n".join(checker.faults()), pytrace=False)
    return result


@pytest.fixture(autouse=True)
def _repeatable_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
