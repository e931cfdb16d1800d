import copy
import os
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import stereo_accel as sa
from tests.support.parity import DEVICE, OperatorLog, outputs_and_gradients

FUSED = "convolution and batch norm"


def pair(channels=3, height=8, width=32, batch=2, dtype=torch.float64):
    return [torch.randn(batch, channels, height, width, dtype=dtype, device=DEVICE) for _ in "lr"]


def fast_and_plain(model):
    """An accelerated copy of `model`, and `model`."""
    return sa.accelerate(copy.deepcopy(model.to(DEVICE)), verbose=False), model


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def assert_same(fast, plain, inputs, modes=(True, False), tolerance=1e-7):
    """In outputs, gradients and buffers, from the first call until no call proves anything.

    Returns the last call's report.
    """
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
    for training in modes:
        for call in range(8):
            results = []
            for model in (fast, plain):
                seed(call)
                with sa.backend("reference"):
                    results.append(outputs_and_gradients(model.train(training), inputs))
            torch.testing.assert_close(*results, **close)
            torch.testing.assert_close(fast.state_dict(), plain.state_dict(), **close)
            if call and not (report := sa.acceleration_report(fast)).proving:
                break
    return report


@contextmanager
def kernels():
    try:
        with sa.backend("kernel"):
            yield
    except Exception as error:
        if "CUDA extension" not in str(error) or os.environ.get("STEREO_ACCEL_REQUIRE_CUDA") == "1":
            raise
        pytest.skip("needs the CUDA extension")


def operators(model, *inputs):
    """The names of our operators that a call runs, once it has been proved."""
    with torch.no_grad():
        sa.accelerate(model, inputs, verbose=False)
        with kernels(), OperatorLog() as log:
            model(*inputs)
    return log.names
