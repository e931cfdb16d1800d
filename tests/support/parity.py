"""Holds kernels to their references: on the GPU if there is one, else in Triton's interpreter."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stereo_accel as sa
from stereo_accel.cli.check.parity import (
    ERROR_FLOOR,
    copied,
    errors,
    outputs_and_gradients,
    randomise,
)

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * GPU


def randn(*shape, dtype=torch.float32, channels_last=True):
    tensor = torch.randn(shape).to(DEVICE, dtype)
    if channels_last and len(shape) >= 4:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return tensor


def randomised(module):
    return randomise(module).to(DEVICE)


class OperatorLog(TorchDispatchMode):
    """Collects the names of our registered operators as they run. References register none."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "stereo_accel":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@contextmanager
def poisoned_memory():
    """Deterministic mode fills `torch.empty` with NaN, which exposes unwritten outputs."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.norm().clamp(min=1e-30)).item()


def assert_matches_reference(function, *inputs, ran, autocast=None, floor=None):
    """Against float64, the kernels err at most twice as much as plain PyTorch in the same dtype.

    `function` is a callable or a module; `ran` names the registered operators that must have run.
    """
    with sa.backend("reference"):
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        exact = outputs_and_gradients(copied(function, torch.float64), wide)
        plain = outputs_and_gradients(copied(function), inputs, autocast)
    with sa.backend("kernel"), poisoned_memory(), OperatorLog() as log:
        ours = outputs_and_gradients(copied(function), inputs, autocast)

    assert set(ran) <= set(log.names), f"only {sorted(set(log.names))} ran"
    assert ours.keys() == exact.keys()
    for name, truth in exact.items():
        assert (ours[name].shape, ours[name].dtype) == (truth.shape, plain[name].dtype), name
    for error in errors(ours, plain, exact, floor or ERROR_FLOOR[autocast or inputs[0].dtype]):
        assert error.passes, error
