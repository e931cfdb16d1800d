from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import stereo_accel as sa
from stereo_accel.kernels.attention.transformer import op
from stereo_accel.kernels.attention.transformer.kernels import _gelu
from stereo_accel.kernels.restoration import onednn, tiling
from stereo_accel.nn import bilevel
from stereo_accel.nn.bilevel import AttentionBlock
from tests.support.parity import (
    DEVICE,
    DTYPES,
    assert_matches_reference,
    outputs_and_gradients,
    randn,
    randomised,
)

BLOCK = ["attention_block", "attention_block_backward"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "patch", "cross"),
    [((4, 10, 5, 4), 3, True), ((1, 48, 2, 17), 16, False), ((2, 32, 1, 70), None, True)],
)
def test_block(shape, patch, cross, dtype):
    block = randomised(AttentionBlock(shape[1], patch=patch, cross=cross)).to(dtype)
    assert_matches_reference(block, randn(*shape, dtype=dtype), ran=BLOCK)


@pytest.mark.parametrize("autocast", DTYPES[1:])
@pytest.mark.parametrize("module", [sa.nn.PatchAttention, sa.nn.PixelAttention])
def test_modules_under_autocast(module, autocast):
    views = [randn(1, 12, 2, 5, channels_last=False) for _ in range(2)]
    assert_matches_reference(randomised(module(12)), *views, ran=BLOCK, autocast=autocast)


@triton.jit
def apply_gelu(x, value, slope, dtype: tl.constexpr):
    index = tl.arange(0, 1024)
    results = _gelu(tl.load(x + index), dtype)
    tl.store(value + index, results[0])
    tl.store(slope + index, results[1])


@pytest.mark.parametrize(
    ("dtype", "error"), [(tl.bfloat16, 1.4e-4), (tl.float16, 1e-6), (tl.float32, 3e-7)]
)
def test_gelu_and_its_derivative(dtype, error):
    x = torch.cat([torch.linspace(-8, 8, 1020), torch.tensor([-1e4, -50, 50, 1e4])]).to(DEVICE)
    value, slope = torch.empty_like(x), torch.empty_like(x)
    apply_gelu[(1,)](x, value, slope, dtype)
    x = x.double().requires_grad_()
    exact = torch.nn.functional.gelu(x)
    torch.testing.assert_close(value.double(), exact, atol=error, rtol=1e-7)
    torch.testing.assert_close(
        slope.double(), *torch.autograd.grad(exact.sum(), x), atol=error, rtol=0
    )


def test_blocks_too_wide_to_fuse_still_use_the_attention_kernels():
    block = randomised(AttentionBlock(136, patch=2, cross=True))
    assert_matches_reference(block, randn(2, 136, 2, 3), ran=["attention", "attention_backward"])


def test_the_reference_is_a_pre_norm_transformer_layer_on_each_row():
    ours = randomised(AttentionBlock(8, patch=None, cross=False))
    theirs = torch.nn.TransformerEncoderLayer(
        8, 1, 32, 0.0, "gelu", batch_first=True, norm_first=True
    )
    names = {
        "qkv.": "self_attn.in_proj_",
        "out.": "self_attn.out_proj.",
        "widen.": "linear1.",
        "narrow.": "linear2.",
    }
    state = ours.state_dict()
    for old, new in names.items():
        state = {key.replace(old, new): value for key, value in state.items()}
    theirs.load_state_dict(state, assign=True)
    x = randn(1, 8, 3, 5)
    with sa.backend("reference"):
        torch.testing.assert_close(ours(x)[0].permute(1, 2, 0), theirs(x[0].permute(1, 2, 0)))


@pytest.mark.parametrize(
    ("module", "reach"),
    [(lambda: sa.nn.PatchAttention(4, 2), (2, 2)), (lambda: sa.nn.PixelAttention(4), (1, 5))],
)
def test_a_right_pixel_reaches_only_its_own_patch_or_row_of_the_left_view(module, reach):
    module, left, right = randomised(module()), randn(2, 4, 3, 5), randn(2, 4, 3, 5)
    before = module(left, right)[0]
    right[0, 0, 0, 0] += 3
    expected = torch.zeros(2, 3, 5, dtype=torch.bool)
    expected[0, : reach[0], : reach[1]] = True
    assert torch.equal((module(left, right)[0] != before).any(1).cpu(), expected)


@pytest.mark.parametrize("patch", [None, 2, 3])
@pytest.mark.parametrize("pixels", [1, 40, 100])
def test_the_tiles_on_the_cpu_hold_whole_rows_and_patches(patch, pixels, monkeypatch):
    block, x = randomised(AttentionBlock(4, patch=patch, cross=True)).cpu(), torch.randn(2, 4, 7, 8)
    expected = block(x)
    for module in tiling, bilevel:
        monkeypatch.setattr(module, "TILE_PIXELS", pixels)
    with torch.no_grad(), mock.patch.object(bilevel, "in_tiles", wraps=tiling.in_tiles) as tiled:
        torch.testing.assert_close(block(x), expected)
    assert tiled.called


@pytest.mark.parametrize("module", [sa.nn.PixelAttention, sa.nn.ResidualDenseBlock])
def test_the_convolutions_on_the_cpu_give_the_layers_own_gradients(module, monkeypatch):
    views = torch.randn(1 + (module is sa.nn.PixelAttention), 1, 8, 32, 33).unbind()
    module = randomised(module(8)).cpu()
    assert onednn.worth_convolving(views[0])
    actual = outputs_and_gradients(module, views)
    monkeypatch.setattr(onednn, "FEWEST_PIXELS", 10**6)
    torch.testing.assert_close(actual, outputs_and_gradients(module, views), atol=1e-3, rtol=1e-3)


def test_registration():
    parameters = list(randomised(AttentionBlock(4, patch=2, cross=True)).parameters())
    x = randn(2, 2, 3, 4, channels_last=False).requires_grad_()
    arguments = (x, None, parameters, 2, True, x.dtype, True, True)
    torch.library.opcheck(op.attention_block.registered, arguments)
