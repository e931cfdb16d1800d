"""What a researcher may write, or change later. None of it may change a result."""

import copy
import dataclasses
import enum
import functools
import itertools
import os
import pickle
import random
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import stereo_accel as sa
from tests.acceleration.support import FUSED, assert_same, fast_and_plain, pair, seed
from tests.support import published
from tests.support.parity import DEVICE, randomised
from tests.support.published_helpers import expectation, grouped_volume

GAIN, TABLE = 1.0, {"gains": [1.0]}


class Kind(enum.Enum):
    SUM, DIFFERENCE = 1.0, -1.0


@dataclasses.dataclass
class Options:
    gain: float = 1.0


def gain_by_default(gain=1.0):
    return gain


@functools.cache
def cached_gain():
    return GAIN


class Net(nn.Module):
    """A small matcher. `edit(self, volume)` is applied to its volume."""

    default = 1.0

    def __init__(self, edit=None):
        super().__init__()
        self.edit, self.levels, self.kind, self.steps = edit, 4, Kind.SUM, 0
        self.args, self.options, self.seen = SimpleNamespace(gain=1.0), Options(), []
        self.array, self.tensor = np.ones(1), torch.ones(1, dtype=torch.float64, device=DEVICE)
        self.register_buffer("kept", torch.ones(1))
        self.stem = published.rectified(published.normed(2, 2, dims=3))
        self.head = nn.Conv3d(2, 1, 3, padding=1)

    @property
    def derived(self):
        return self.args.gain

    def forward(self, left, right):
        volume = grouped_volume(left, right, self.levels, 2)
        if self.edit is not None:
            volume = self.edit(self, volume)
        return expectation(self.head(self.stem(volume))[:, 0].softmax(1), self.levels)


EVERYTHING = {"correlation volume": 1, FUSED: 1, "disparity regression": 1}


def nets(edit=None):
    return fast_and_plain(randomised(Net(edit)).double())


def views(**options):
    return pair(4, 3, 8, **options)


def set_item(container, key, value):
    container[key] = value


def change(name, value):
    return lambda net, _: setattr(net, name, value)


def in_this_module(name, value):
    return lambda _, patch: patch.setitem(globals(), name, value)


def make_closure():
    gain = 1.0

    def edit(net, volume):
        return volume * gain

    return edit


CLOSURE = make_closure()
# What the code reads, and how that is changed once the call has been proved.
READS = {
    "attribute": (None, change("levels", 3)),
    "class default": (lambda n, v: v * n.default, change("default", 2.0)),
    "class attribute": (lambda n, v: v * n.default, lambda _, p: p.setattr(Net, "default", 2.0)),
    "namespace": (lambda n, v: v * n.args.gain, lambda n, _: setattr(n.args, "gain", 2.0)),
    "whole namespace": (
        lambda n, v: v * len(repr(n.args)),
        lambda n, _: setattr(n.args, "gain", 0),
    ),
    "dataclass": (lambda n, v: v * n.options.gain, lambda n, _: setattr(n.options, "gain", 2.0)),
    "property": (lambda n, v: v * n.derived, lambda n, _: setattr(n.args, "gain", 2.0)),
    "absent attribute": (lambda n, v: v * getattr(n, "extra", 1.0), change("extra", 2.0)),
    "hasattr": (lambda n, v: v + hasattr(n.args, "x"), lambda n, _: setattr(n.args, "x", 0)),
    "vars": (lambda n, v: v * vars(n.args)["gain"], lambda n, _: setattr(n.args, "gain", 2.0)),
    "conditional owner": (
        lambda n, v: v * (n.args if n.levels else n.options).gain,
        lambda n, _: setattr(n.args, "gain", 2.0),
    ),
    "enum": (lambda n, v: v * n.kind.value, change("kind", Kind.DIFFERENCE)),
    "list": (lambda n, v: v * (1 + len(n.seen)), lambda n, _: n.seen.append(0)),
    "global": (lambda n, v: v * GAIN, in_this_module("GAIN", 2.0)),
    "global's item": (
        lambda n, v: v * TABLE["gains"][0],
        lambda _, p: p.setitem(TABLE, "gains", [2.0]),
    ),
    "closure": (CLOSURE, lambda _, p: p.setattr(CLOSURE.__closure__[0], "cell_contents", 2.0)),
    "default argument": (
        lambda n, v: v * gain_by_default(),
        lambda _, p: p.setattr(gain_by_default, "__defaults__", (2.0,)),
    ),
    "cached function": (
        lambda n, v: v * cached_gain(),
        lambda _, p: (p.setitem(globals(), "GAIN", 2.0), cached_gain.cache_clear()),
    ),
    "environment": (
        lambda n, v: v * float(os.environ.get("VOLUME_GAIN", "1")),
        lambda _, p: p.setenv("VOLUME_GAIN", "2"),
    ),
    "array": (lambda n, v: v * n.array[0], lambda n, _: set_item(n.array, 0, 2)),
    "tensor attribute": (lambda n, v: v * n.tensor, lambda n, _: n.tensor.data.fill_(2)),
    "buffer": (lambda n, v: v * n.kept, lambda n, _: n.kept.fill_(2)),
    "new buffer": (lambda n, v: v * n.kept, lambda n, _: setattr(n, "kept", 2 * n.kept)),
    "buffer's value": (lambda n, v: v * n.kept.item(), lambda n, _: n.kept.fill_(2)),
    "buffer as a Variable": (
        lambda n, v: v * torch.autograd.Variable(n.kept),
        lambda n, _: n.kept.fill_(2),
    ),
    "buffer in an old constructor": (
        lambda n, v: v * torch.FloatTensor([n.kept[0]]).to(v),
        lambda n, _: n.kept.fill_(2),
    ),
    "helper": (None, in_this_module("expectation", lambda p, _: p[:, :1])),
    "PyTorch's function": (None, lambda _, p: p.setattr(F, "relu", lambda x, inplace: x.tanh())),
    "PyTorch's class": (None, lambda _, p: p.setattr(nn.ReLU, "forward", lambda _, x: x.tanh())),
    "hook": (None, lambda n, _: n.stem[0][1].register_forward_hook(lambda *a: a[2].flip(1))),
    "pre-hook": (None, lambda n, _: n.stem.register_forward_pre_hook(lambda _, x: x[0].flip(2))),
    "backward hook": (
        None,
        lambda n, _: n.stem[0].register_full_backward_pre_hook(lambda _, g: (2 * g[0],)),
    ),
    "parameter's hook": (None, lambda n, _: n.stem[0][0].weight.register_hook(lambda g: 2 * g)),
    "parametrisation": (
        None,
        lambda n, _: parametrize.register_parametrization(n.stem[0][1], "weight", nn.Tanh()),
    ),
    "pruning": (None, lambda n, _: prune.l1_unstructured(n.stem[0][0], "weight", 0.5)),
    "replaced layer": (None, lambda n, _: set_item(n.stem, 1, nn.Sigmoid())),
    "added layer": (None, lambda n, _: n.stem.append(nn.Sigmoid())),
    "patched forward": (None, lambda n, _: setattr(n.stem[1], "forward", torch.tanh)),
    "swapped class": (None, lambda n, _: setattr(n.stem[1], "__class__", nn.SiLU)),
    "norm's eps": (None, lambda n, _: setattr(n.stem[0][1], "eps", 0.5)),
    "norm's momentum": (None, lambda n, _: setattr(n.stem[0][1], "momentum", None)),
    "frozen weight": (None, lambda n, _: n.stem[0][0].requires_grad_(False)),
}


@pytest.mark.parametrize("name", READS)
def test_a_later_change_to_what_the_code_reads_counts(name, monkeypatch):
    edit, alter = READS[name]
    cached_gain.cache_clear()
    fast, plain, inputs = *nets(edit), views()
    assert assert_same(fast, plain, inputs, [True]).accelerated[FUSED] == 1
    alter(fast, monkeypatch), alter(plain, monkeypatch)
    assert_same(fast, plain, inputs, [True])


def masked(net, volume):
    volume[:, :, :, :1] = 0
    return volume


def counted(net, volume):
    net.steps += 1
    return volume * min(net.steps, 4)


def collected(net, volume):
    net.seen.append(volume.shape)
    return volume * len(net.seen)


def remembered(net, volume):
    previous, net.tensor = net.tensor, volume.detach()
    return volume + previous


def averaged(net, volume):
    net.kept.lerp_(volume.detach().mean(), 0.5)
    return volume - net.kept.clone()


def hooked(net, volume):
    volume.register_hook(lambda gradient: 0.1 * gradient)
    return volume


def guarded(net, volume):
    try:
        return volume * torch.linalg.cholesky(volume[0, 0, 0, :1, :1])
    except RuntimeError:
        return volume


def cycling(net, volume):
    if not net.seen:
        net.seen.append(itertools.count(1))
    return volume * next(net.seen[0])


def without_gradient(net, volume):
    with torch.no_grad():
        mean = volume.mean(2, keepdim=True)
    return volume - mean


def in_bfloat16(net, volume):
    with torch.autocast(DEVICE, torch.bfloat16):
        return volume * F.linear(volume.float(), volume.new_ones(1, volume.shape[4]).float())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


# What the code does, and whether the volume and the regression around it are still swapped.
DOES = {
    "mask": (masked, True),
    "offset": (lambda n, v: v.roll(1, 3), True),
    "clamp": (lambda n, v: v.clamp(-2, 2), True),
    "data mask": (lambda n, v: v.masked_fill(v > 1, 0), True),
    "branch on the mode": (lambda n, v: v * (2 if n.training else 1), True),
    "dropout": (lambda n, v: F.dropout(v, 0.5), True),
    "noise": (lambda n, v: v + torch.randn_like(v), True),
    "NumPy's constant": (lambda n, v: v * np.sqrt(2) - (v * v).mean(), True),
    "no_grad": (without_gradient, True),
    "autocast": (in_bfloat16, True),
    "own backward": (lambda n, v: Reversed.apply(v), True),
    "coin": (lambda n, v: v * 2 if torch.rand(()) < 0.5 else v, False),
    "Python's random": (lambda n, v: v * random.random(), False),
    "NumPy's random": (lambda n, v: v * np.random.rand(), False),
    "branch on data": (lambda n, v: v / 2 if v.mean() > 0 else v, False),
    "size from data": (lambda n, v: v / len(v[v > 0]), False),
    "index from data": (lambda n, v: v.roll(int(v.argmax()), 4), False),
    "through NumPy": (lambda n, v: v - np.median(v.detach().cpu().numpy()), False),
    "counter": (counted, False),
    "list": (collected, False),
    "previous frame": (remembered, False),
    "running mean": (averaged, False),
    "iterator": (cycling, False),
    "tensor hook": (hooked, False),
    "try": (guarded, False),
    "checkpoint": (lambda n, v: checkpoint(n.stem, v, use_reentrant=False), False),
}


@pytest.mark.parametrize("name", DOES)
def test_what_the_code_does_is_done_in_every_call(name):
    edit, swapped = DOES[name]
    fast, plain = nets(edit)
    for number in range(3):
        seed(number)
        report = assert_same(fast, plain, views(), [True])
    assert report.accelerated[FUSED] >= 1
    assert ("disparity regression" in report.accelerated) == swapped
    assert swapped or "any volume in its own code (Net at model)" in str(report)


def test_reentrant_checkpointing():
    fast, plain = nets(lambda n, v: checkpoint(n.stem, v, use_reentrant=True))
    for _ in range(3):
        inputs = [view.requires_grad_() for view in views()]
        fast(*inputs).sum().backward(), plain(*inputs).sum().backward()
        torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (fast, plain)))


def test_printing_and_collecting_hooks_run_once_in_every_call(capsys):
    fast, maps = nets(lambda n, v: print("built") or v)[0], []
    fast.stem[0][0].register_forward_hook(lambda _, __, out: maps.append(out))
    for _ in range(5):
        fast(*views())
    assert (capsys.readouterr().out, len(maps)) == ("built\n" * 5, 5)


def test_a_hook_unfuses_only_its_own_layer():
    layers, seen = [published.normed(4, 4, 1) for _ in range(3)], []
    fast, plain = fast_and_plain(published.rectified(*layers).double())
    fast[2][1].register_forward_hook(lambda *_: seen.append(1))
    assert assert_same(fast, plain, views()[:1], [False]).accelerated == {FUSED: 2}


def test_a_norm_that_is_frozen_later_stops_updating():
    fast, plain, inputs = *nets(), views()
    for frozen in (False, False, True, True):
        for net in (fast, plain):
            net.stem[0][1].train(not frozen)
        torch.testing.assert_close(fast(*inputs), plain(*inputs))
        torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    assert sa.acceleration_report(fast).accelerated == EVERYTHING


def test_a_new_size_dtype_layout_or_mode_is_proved_again():
    fast, plain = nets(lambda n, v: v * 2 if v.shape[3] > 3 or not torch.is_grad_enabled() else v)
    left, right = views()
    for inputs in ([left, left], [left, right], pair(4, 5, 8), [left.mT.contiguous().mT, right]):
        assert assert_same(fast, plain, inputs, [False]).accelerated == EVERYTHING
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            for _ in range(2):
                torch.testing.assert_close(fast(left, right), plain(left, right))
        assert sa.acceleration_report(fast).accelerated == EVERYTHING
    assert_same(fast.float(), plain.float(), views(dtype=torch.float32), [False], 1e-4)


def test_sizes_that_never_repeat_stop_being_proved():
    fast, proofs = nets()[0], 0
    for width in range(5, 17):
        fast(*pair(4, 2, width))
        proofs += sa.acceleration_report(fast).proving
    assert proofs == 8
    assert "sizes change too often" in str(sa.acceleration_report(fast))


class TakesABatch(Net):
    def forward(self, batch):
        gain = batch["gain"] if "gain" in batch else 3  # noqa: SIM401
        return super().forward(batch["left"], batch["right"]) * gain


def test_only_the_entries_that_it_reads_count_in_a_batch():
    (fast, plain), (left, right) = fast_and_plain(TakesABatch().double()), views()
    for name, gain, proving in (("a", 1, True), ("b", 1, False), ("b", 2, True), ("c", 2, False)):
        batch = {"left": left, "right": right, "gain": gain, "name": [name]}
        torch.testing.assert_close(fast(batch), plain(batch))
        assert sa.acceleration_report(fast).proving == proving
    del batch["gain"]
    torch.testing.assert_close(fast(batch), plain(batch))


class AddsToTheBatch(nn.Module):
    """As OpenStereo's GwcNet and CoEx do."""

    def __init__(self):
        super().__init__()
        self.net = TakesABatch()

    def forward(self, batch):
        batch.update({"gain": 2})
        return self.net(batch)


def test_a_forward_that_adds_to_its_batch_is_proved_once():
    fast, plain = fast_and_plain(AddsToTheBatch().double())
    for name in "abc":
        batch = dict(zip(("left", "right"), views(), strict=True), name=name)
        torch.testing.assert_close(plain(batch.copy()), fast(batch))
        assert batch["gain"] == 2
    report = sa.acceleration_report(fast)
    assert (report.proving, report.accelerated) == (False, EVERYTHING)


@pytest.mark.parametrize("how", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_accelerated_and_follows_its_own_settings(how):
    fast, plain, inputs = *nets(), views()
    assert_same(fast, plain, inputs, [False])
    other = how(fast)
    other.levels = plain.levels = 3
    assert type(other) is Net
    assert assert_same(other, plain, inputs, [False]).accelerated == EVERYTHING


def test_data_parallel_and_its_replicas_use_their_own_weights():
    fast, plain, inputs = *nets(), views()
    # One card, as the soft GPU has no NCCL to copy weights with.
    assert_same(nn.DataParallel(fast, [0]), nn.DataParallel(plain, [0]), inputs, [False])
    replica = fast._replicate_for_data_parallel()
    replica.levels = plain.levels = 3
    torch.testing.assert_close(replica(*inputs), plain(*inputs))


def test_functional_calls_and_transforms():
    (fast, plain), (left, right) = (net.eval() for net in nets()), views()
    weights = {name: 2 * tensor.detach() for name, tensor in plain.named_parameters()}
    for call in (
        lambda net: net(left, right),
        lambda net: torch.func.functional_call(net, weights, (left, right)),
        lambda net: torch.func.grad(lambda x: net(x, right).sum())(left),
        lambda net: torch.func.jvp(net, (left, right), (right, left)),
    ):
        for _ in range(2):
            torch.testing.assert_close(call(fast), call(plain))


def test_forward_derivatives():
    (fast, plain), (left, right) = (net.eval() for net in nets()), views()
    for _ in range(2):
        with torch.no_grad(), torch.autograd.forward_ad.dual_level():
            fast(left, right)
            dual = torch.autograd.forward_ad.make_dual(left, right)
            found = [torch.autograd.forward_ad.unpack_dual(n(dual, right)) for n in (fast, plain)]
        torch.testing.assert_close(*map(tuple, found))
    assert "forward-mode" in str(sa.acceleration_report(fast))


def test_second_derivatives():
    fast, plain, inputs = *nets(), [view.requires_grad_() for view in views()]
    for _ in range(2):
        found = []
        for net in (fast, plain):
            with sa.backend("reference"):
                (slope,) = torch.autograd.grad(net(*inputs).sum(), inputs[0], create_graph=True)
            found.append(torch.autograd.grad(slope.square().sum(), [*inputs, net.head.weight]))
        torch.testing.assert_close(*found)


class ReturnsEverything(Net):
    def forward(self, left, right):
        volume = grouped_volume(left, right, 4, 2)
        convolved = self.stem[0][0](volume)
        filtered = F.leaky_relu(self.stem[0][1](convolved))
        probability = self.head(filtered)[:, 0].softmax(1)
        return expectation(probability, 4), volume, convolved, filtered, probability


def test_the_gradients_at_returned_tensors_are_whole():
    fast, plain = fast_and_plain(randomised(ReturnsEverything()).double())
    inputs = [view.requires_grad_() for view in views()]
    for _ in range(2):
        results = [net(*inputs) for net in (fast, plain)]
        torch.testing.assert_close(*(torch.autograd.grad(r[0].sum(), r[1:]) for r in results))
        assert [each.stride() for each in results[0]] == [each.stride() for each in results[1]]


@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.ReLU6])
def test_the_caller_may_change_a_result_in_place(activation):
    fast, plain = fast_and_plain(nn.Sequential(published.normed(4, 4), activation()).double())
    x = views()[0].requires_grad_()
    for _ in range(2):
        found = [torch.autograd.grad(net(x).mul_(2).square().sum(), x) for net in (fast, plain)]
        torch.testing.assert_close(*found)


class ReturnsConstants(Net):
    def forward(self, left, right):
        total, columns = left.new_zeros(1), torch.arange(8, device=left.device)
        disparity = super().forward(left, right) + total + columns
        total += disparity.sum()
        return disparity, total, columns[2:]


@torch.no_grad()
def test_constants_are_new_in_each_call():
    fast, plain, inputs = *fast_and_plain(ReturnsConstants().double().eval()), views()
    for _ in range(3):
        torch.testing.assert_close(result := fast(*inputs), plain(*inputs))
        result[2].zero_()
    assert sa.acceleration_report(fast).accelerated == EVERYTHING


def test_a_traceback_names_the_users_line():
    fast = nets(lambda n, v: v[:, :1])[0]
    with pytest.raises(RuntimeError) as caught:
        fast(*views())
    assert "self.head(self.stem(volume))" in "".join(traceback.format_exception(caught.value))


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU does not raise at once")
def test_an_error_in_a_replay_names_the_users_line():
    fast = nets(lambda n, v: v + v[n.kept.long()])[0]
    fast(*views()), fast.kept.fill_(9)
    with pytest.raises(IndexError) as caught:
        fast(*views())
    assert "test_edits.py:" in caught.value.__notes__[0]


def test_compiling_and_exporting_see_the_plain_model():
    (fast, plain), inputs = (net.eval() for net in nets()), tuple(views())
    fast(*inputs)
    compiled = torch.compile(fast, backend="eager", fullgraph=True)
    for other in (compiled, torch.export.export(fast, inputs).module()):
        torch.testing.assert_close(other(*inputs), plain(*inputs))
