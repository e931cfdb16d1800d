"""MarsSQE: its own fused layers, and what a user's edits do to it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import stereo_accel as sa
from benchmarks.rivals import marssqe as rival
from benchmarks.rivals import plain
from stereo_accel.kernels.restoration import tiling
from stereo_accel.kernels.restoration.merge import op
from stereo_accel.models import MarsSQE, marssqe
from stereo_accel.models.marssqe import BilevelAttention, DenseGroup
from tests.support.curves import assert_trains_like_the_reference
from tests.support.parity import (
    DEVICE,
    DTYPES,
    GPU,
    OperatorLog,
    assert_matches_reference,
    randn,
    randomised,
)

MERGE = ["merge", "merge_backward"]


def views(*size):
    return torch.rand(2, 1, 3, *size, device=DEVICE).unbind()


def group(width):
    """With cheap blocks, as the interpreter is slow."""
    module = DenseGroup(width)
    module.blocks = nn.ModuleList(nn.Conv2d(width, width, 1) for _ in range(4))
    return randomised(module)


def gated(width):
    module = BilevelAttention(width)
    module.patch, module.pixel = nn.Conv2d(width, width, 1), nn.Identity()
    return randomised(module)


@pytest.mark.parametrize("tile", [10, 10**6])
def test_it_is_the_network_written_plainly(tile, monkeypatch):
    for module in tiling, marssqe:
        monkeypatch.setattr(module, "TILE_PIXELS", tile)
    model, pair = randomised(MarsSQE("S")).double(), [view.double() for view in views(5, 19)]
    with sa.backend("reference"), torch.no_grad():
        torch.testing.assert_close(model(*pair), rival.model(plain, model, *pair))


@pytest.mark.parametrize("build", [group, gated])
@pytest.mark.parametrize(
    ("shape", "dtype", "autocast"),
    [((1, 10, 3, 90), torch.float32, None), ((2, 16, 1, 3), torch.float32, DTYPES[-1])]
    + [((2, 48, 2, 3), dtype, None) for dtype in DTYPES[1:]],
)
def test_merges(build, shape, dtype, autocast):
    x = randn(*shape, dtype=dtype, channels_last=autocast is None)
    assert_matches_reference(build(shape[1]).to(dtype), x, ran=MERGE, autocast=autocast)


def test_the_merge_is_registered():
    shapes = (2, 4, 8), (4,), (4, 4, 1, 1), (4,), (2, 4, 1, 3), (2, 4, 1, 3)
    weight, *others, first, second = (randn(*shape).requires_grad_() for shape in shapes)
    torch.library.opcheck(op.merge.registered, (weight, others, [first, second], True))


@pytest.mark.parametrize("attention", [True, False])
def test_only_with_attention_does_it_look_at_the_other_view(attention):
    model, (left, right) = MarsSQE("S", attention=attention).to(DEVICE), views(5, 19)
    assert torch.equal(model(left, right)[0], model(left, 1 - right)[0]) != attention


def test_it_trains_alike_on_the_kernels():
    model, pair = MarsSQE("S").to(DEVICE), views(2, 3)
    if not GPU:  # the interpreter is slow, and the blocks left in are of the same kinds
        model.extract = model.rebuild = model.refine = model.match.pixel = nn.Identity()
        model.middle = nn.Sequential(sa.nn.ResidualDenseBlock(32, 2))
    ran = ["attention_block_backward", "dense_block_backward", "merge_backward"]
    loss_of = lambda model: F.l1_loss(torch.cat(model(*pair)), torch.cat(pair))  # noqa: E731
    assert_trains_like_the_reference(model, loss_of, ran=ran, steps=10 if GPU else 2, rate=1e-4)


def test_a_hook_on_any_part_fires_on_the_whole_image(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_PIXELS", 1)
    model, pair, seen = MarsSQE("S").to(DEVICE), views(2, 3), {}
    parts = {n: m for n, m in model.named_modules() if n and not isinstance(m, nn.ModuleList)}
    with torch.no_grad():
        expected = model(*pair)
        for name, part in parts.items():
            part.register_forward_hook(lambda _, x, out, name=name: seen.update({name: (x, out)}))
        torch.testing.assert_close(model(*pair), expected, atol=1e-4, rtol=1e-4)
        assert seen.keys() == parts.keys()
        for name, (inputs, out) in dict(seen).items():
            assert out.shape[0] == 2
            torch.testing.assert_close(parts[name](*inputs), out)


class Adapter(nn.Module):
    """Shows the wrapped layer's weight, as LoRA libraries do."""

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, copy.deepcopy(base)

    def forward(self, x):
        return self.base(x) + self.extra(x)


def parametrise(module, name):
    layer = parametrizations.weight_norm(module.get_submodule(name))
    layer.parametrizations.weight.original0.data *= 2


EDITS = {
    "hook": lambda m, name: m.get_submodule(name).register_forward_hook(lambda _, x, y: 2 * y),
    "adapter": lambda m, name: m.set_submodule(name, Adapter(m.get_submodule(name))),
    "pruning": lambda m, name: prune.l1_unstructured(m.get_submodule(name), "weight", 0.5),
    "parametrisation": parametrise,
    "no bias": lambda m, name: setattr(m.get_submodule(name), "bias", None),
}


def two_dense_blocks():
    return nn.Sequential(*(sa.nn.ResidualDenseBlock(8, 1, 4) for _ in range(2)))


def two_attention_blocks():
    return sa.nn.PatchAttention(8, 2).blocks


def one_block_and_a_merge():
    module = gated(8)
    module.pixel = sa.nn.ResidualDenseBlock(8, 1, 4)
    return module


def assert_honoured(module, edit, still_fused):
    module, x = randomised(module), randn(2, 8, 1, 3)
    with sa.backend("reference"):
        before = module(x)
        edit(module)
        expected = module(x)
    with sa.backend("kernel"), OperatorLog() as log:
        out = module(x)
    assert [name for name in log.names if name != "attention"] == still_fused
    assert not torch.allclose(expected, before, atol=1e-6, rtol=0)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    ("build", "layer", "still_fused"),
    [
        (two_dense_blocks, "0.layers.0", ["dense_block"]),
        (two_attention_blocks, "1.qkv", ["attention_block"]),
        (lambda: group(8), "fuse", []),
        (one_block_and_a_merge, "gate", ["dense_block"]),
        (lambda: gated(8), "excite", ["merge"]),
    ],
)
def test_an_edit_takes_effect_and_unfuses_only_its_block(build, layer, still_fused, edit):
    def apply(module):
        if layer == "excite":  # whose input is often all zeros at this width
            module.activation = nn.Identity()
        EDITS[edit](module, layer)

    assert_honoured(build(), apply, still_fused)


@pytest.mark.parametrize(
    ("build", "layer", "setting", "value", "still_fused"),
    [
        (two_dense_blocks, "0", "activation", nn.Sigmoid(), ["dense_block"]),
        (two_dense_blocks, "0", "negative_slope", 0.5, ["dense_block"]),
        (two_dense_blocks, "1.layers.0", "padding_mode", "replicate", ["dense_block"]),
        (two_attention_blocks, "0", "activation", nn.ReLU(), ["attention_block"]),
        (two_attention_blocks, "0.norm2", "eps", 1.0, ["attention_block"]),
        (two_attention_blocks, "1", "patch", None, ["attention_block"] * 2),
        (lambda: group(8), "fuse", "stride", (2, 3), []),
    ],
)
def test_so_does_a_changed_setting(build, layer, setting, value, still_fused):
    assert_honoured(build(), lambda m: setattr(m.get_submodule(layer), setting, value), still_fused)
