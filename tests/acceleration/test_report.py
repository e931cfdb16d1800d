"""`accelerate`'s arguments, its report and its undo."""

import collections
import inspect
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import stereo_accel as sa
from tests.acceleration.support import FUSED
from tests.acceleration.test_edits import EVERYTHING, Net, counted
from tests.support import published
from tests.support.parity import DEVICE


def views():
    return tuple(torch.randn(2, 2, 4, 3, 8, device=DEVICE))


def test_example_calls_leave_no_trace(capsys):
    def noisy(net, volume):
        net.args.gain += 1
        net.history["sizes"].append(volume.shape)
        return counted(net, volume) * (random.random() + np.random.rand() + torch.rand(()))

    def state():
        draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        settings = net.steps, net.args.gain, len(net.history["sizes"])
        return draws, settings, [tensor.tolist() for tensor in net.state_dict().values()]

    net, inputs = Net(noisy).to(DEVICE), views()
    net.history = {"sizes": collections.deque()}
    before = state()
    assert sa.accelerate(net, inputs) is net
    assert state() == before
    assert capsys.readouterr().out.startswith(f"stereo_accel: accelerated 1 x {FUSED}\n")


def test_without_examples_the_report_waits_for_real_calls(capsys):
    net = sa.accelerate(Net().to(DEVICE))
    with pytest.raises(ValueError, match="has not been called"):
        sa.acceleration_report(net)
    net(*views())
    report = sa.acceleration_report(net)
    assert (report.proving, report.accelerated, capsys.readouterr().out) == (True, {}, "")
    net(*views()), net(*views())
    report = sa.acceleration_report(net)
    assert (report.accelerated, capsys.readouterr().out) == (EVERYTHING, f"{report}\n")


class WithUnusedParts(Net):
    def __init__(self):
        super().__init__()
        self.unused, self.norm = published.normed(2, 2), nn.InstanceNorm2d(4)

    def forward(self, left, right):
        return super().forward(self.norm(left), right)


def test_it_lists_only_what_ran_and_says_why_the_rest_was_left():
    inputs = dict(zip(("left", "right"), views(), strict=True))
    report = sa.acceleration_report(sa.accelerate(WithUnusedParts().to(DEVICE), inputs))
    assert report.accelerated == EVERYTHING
    ((kind, where, reason),) = report.left
    assert (kind, reason) == ("instance norm", "we have no kernel for it")
    assert where.startswith("test_report.py:")


def test_the_undo_leaves_nothing_of_ours():
    net = Net().to(DEVICE)
    before = [list(vars(module)) for module in net.modules()], inspect.signature(net.forward)
    sa.accelerate(sa.accelerate(net, views()))
    assert inspect.signature(net.forward) == before[1]
    assert sa.unaccelerate(net) is net
    assert [list(vars(module)) for module in net.modules()] == before[0]
    assert b"stereo_accel" not in pickle.dumps(net)


def test_nothing_to_accelerate_is_an_error_that_changes_nothing():
    with pytest.raises(TypeError, match="must be a torch"):
        sa.accelerate(len)
    with pytest.raises(ValueError, match="nothing in Linear"):
        sa.accelerate(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="lazy layers"):
        sa.accelerate(nn.Sequential(nn.LazyLinear(2)), torch.ones(1, 2))
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="left 1 x matrix product"):
        sa.accelerate(model, torch.ones(1, 2))
    assert "forward" not in vars(model)
