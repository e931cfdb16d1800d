"""Short seeded training runs, for comparing the kernels' loss curve with the reference's."""

import copy

import torch

import stereo_accel as sa
from tests.support.parity import OperatorLog


def assert_trains_like_the_reference(model, loss_of, *, ran, steps=3, rate=1e-3, rtol=1e-3):
    curves = {}
    for backend in ("reference", "kernel"):
        trained, curves[backend] = copy.deepcopy(model).train(), []
        optimiser = torch.optim.Adam(trained.parameters(), rate)
        torch.manual_seed(0)
        with sa.backend(backend), OperatorLog() as log:
            for _ in range(steps):
                optimiser.zero_grad()
                loss = loss_of(trained)
                loss.backward()
                optimiser.step()
                curves[backend].append(loss.item())
    assert set(ran) <= set(log.names)
    assert curves["kernel"][-1] < curves["kernel"][0]
    torch.testing.assert_close(curves["kernel"], curves["reference"], rtol=rtol, atol=0)
