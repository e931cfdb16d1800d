from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stereo_accel as sa
from stereo_accel.kernels.restoration import onednn, tiling
from stereo_accel.kernels.restoration.dense_block import cpu
from tests.support.parity import (
    DEVICE,
    DTYPES,
    OperatorLog,
    assert_matches_reference,
    poisoned_memory,
    randn,
)

RAN = ["dense_block", "dense_block_backward"]


def make_block(*arguments, **settings):
    return sa.nn.ResidualDenseBlock(*arguments, **settings).to(DEVICE)


def test_it_is_the_block_written_with_modules():
    block, x = make_block(5, 3, 4, negative_slope=0.1), randn(2, 5, 6, 7, channels_last=False)
    stack = x
    for layer in block.layers:
        stack = torch.cat([stack, nn.LeakyReLU(0.1)(layer(stack))], 1)
    out = block(x)
    torch.testing.assert_close(out, x + block.fuse(stack), atol=1e-5, rtol=1e-4)
    assert out.is_contiguous()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "layers", "growth"), [(48, 3, 24), (32, 1, 32)])
def test_model_widths(channels, layers, growth, dtype):
    block = make_block(channels, layers, growth).to(dtype)
    assert_matches_reference(block, randn(1, channels, 2, 7, dtype=dtype), ran=RAN)


@settings(max_examples=6)
@given(
    widths=st.tuples(st.integers(1, 20), st.integers(1, 2), st.sampled_from([1, 7, 35])),
    size=st.sampled_from([(1, 1, 1), (2, 1, 3), (1, 3, 1), (1, 1, 130)]),
    slope=st.sampled_from([0.0, 0.1]),
    layout=st.booleans(),
)
def test_any_width_and_size(widths, size, slope, layout):
    x = randn(size[0], widths[0], *size[1:], channels_last=layout)
    assert_matches_reference(make_block(*widths, negative_slope=slope), x, ran=RAN)


@pytest.mark.parametrize("layout", [True, False])
@pytest.mark.parametrize("widths", [(32, 2, 24), (48, 3, 8), (64, 1, 32), (5, 2, 3), (72, 2, 8)])
def test_inference_which_leaves_the_input_out_of_the_stack(widths, layout):
    block, x = make_block(*widths), randn(2, widths[0], 2, 3, channels_last=layout)
    if layout:
        block = block.to(memory_format=torch.channels_last)
    with sa.backend("kernel"), torch.no_grad(), poisoned_memory(), OperatorLog() as log:
        out = block(x)
    assert log.names == ["dense_block"]
    assert out.stride() == x.stride()
    torch.testing.assert_close(out, block._layer_by_layer(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("channels", [72, 136])
def test_blocks_too_wide_for_the_last_layer_to_apply_the_1x1(channels):
    block = make_block(channels, 1 + (channels > 128), 4, negative_slope=0.1)
    assert_matches_reference(block, randn(1, channels, 1, 3, channels_last=False), ran=RAN)


def test_layers_may_differ_in_growth_and_layout():
    def block(x, first, second, fuse, bias):
        second = second.contiguous(memory_format=torch.channels_last)
        return sa.ops.dense_block(x, [first, second], [bias[:2], bias[::2]], fuse, bias[1:5])

    shapes = (1, 4, 2, 3), (2, 4, 3, 3), (5, 6, 3, 3), (4, 11, 1, 1), (10,)
    assert_matches_reference(block, *(randn(*s, channels_last=False) for s in shapes), ran=RAN)


@settings(max_examples=12)
@given(
    size=st.tuples(st.integers(1, 2), st.integers(3, 14), st.integers(3, 14)),
    layers=st.integers(1, 3),
    slope=st.sampled_from([0.0, 0.1]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_tiles_on_the_cpu_leave_no_seam(size, layers, slope, layout, dtype):
    block = sa.nn.ResidualDenseBlock(4, layers, 3, negative_slope=slope).to(dtype)
    x = torch.randn(size[0], 4, *size[1:]).to(dtype, memory_format=layout)
    with (
        mock.patch.object(tiling, "TILE_PIXELS", 1),
        mock.patch.object(onednn, "FEWEST_PIXELS", 1),
        mock.patch.object(cpu, "TILE_SIDE", 5),
        mock.patch.object(cpu, "in_tiles", wraps=cpu.in_tiles) as tiled,
        torch.no_grad(),
    ):
        out = block(x)
    assert tiled.called
    assert out.stride() == x.stride()
    tolerance = 1e-5 if dtype == torch.float32 else 0.03
    torch.testing.assert_close(out, block._layer_by_layer(x), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_autocast(dtype):
    assert_matches_reference(make_block(8, 2, 8), randn(1, 8, 3, 4), ran=RAN, autocast=dtype)


def test_a_second_derivative_raises():
    x = randn(1, 4, 1, 2).requires_grad_()
    with sa.backend("kernel"):
        (gradient,) = torch.autograd.grad(make_block(4, 1, 3)(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        gradient.sum().backward()


def test_frozen_parameters_and_an_expanded_gradient():
    block = make_block(4, 1, 3).requires_grad_(False)
    assert_matches_reference(block, randn(1, 4, 3, 4), ran=RAN)
    gradients, x = [], randn(1, 4, 3, 8)[..., ::2].requires_grad_()
    for backend in ("reference", "kernel"):
        with sa.backend(backend):
            gradients += torch.autograd.grad(block(x).sum(), x)
    torch.testing.assert_close(*gradients)


def test_empty_batch():
    block, x = make_block(4, 1, 3), randn(0, 4, 3, 3).requires_grad_()
    with sa.backend("kernel"):
        block(x).sum().backward()
    assert x.grad.shape == x.shape
    assert not any(p.grad.any() for p in block.parameters())


def test_registration_and_flops():
    block, x = make_block(4, 1, 3), randn(1, 4, 2, 3).requires_grad_()
    layers = [*block.layers, block.fuse]
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    torch.library.opcheck(torch.ops.stereo_accel.dense_block, (x, weights, biases, 0.0, True))
    counts = []
    for backend in ("reference", "kernel"):
        with sa.backend(backend), FlopCounterMode(display=False) as counter:
            block(x).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_bad_input_is_named():
    block = make_block(4, 1, 3)
    with pytest.raises(ValueError, match=r"weights\[0\] must be \[3, 5, 3, 3\]"):
        block(randn(1, 5, 3, 3))
    with pytest.raises(
        TypeError, match=r"input is torch\.float16 and the weights are torch\.float32"
    ):
        block(randn(1, 4, 3, 3, dtype=torch.float16))
    with pytest.raises(ValueError, match="negative_slope"):
        make_block(4, negative_slope=-1)
    with pytest.raises(ValueError, match="growth"):
        make_block(4, growth=0)
