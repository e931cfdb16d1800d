"""The CPU's own inference paths, against float64."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stereo_accel as sa
from stereo_accel.kernels.convolution import cpu
from tests.support.parity import relative_error


def check(layers, shape, last, residual=False):
    conv, norm = layers[:2]
    with torch.no_grad(), mock.patch.object(cpu, "FEWEST_PIXELS", 0):
        for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            tensor.uniform_(0.5, 1.5)
        x = torch.randn(shape)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
        exact = [copy.deepcopy(layer).double().eval() for layer in layers]
        expected = exact[1](exact[0](x.double()))
        add = torch.randn(expected.shape) if residual else None
        expected = nn.Sequential(*exact[2:])(expected + add if residual else expected)
        module = sa.nn.ConvNorm3d(1, 1)
        del module[0], module[0]
        assert cpu.applies(x, conv)
        out = module.extend(layers).eval()(x, add)
    assert relative_error(out, expected) < 3e-6
    assert (out.movedim(1, -1) if last else out).is_contiguous()


@settings(max_examples=25)
@given(
    size=st.tuples(st.integers(1, 2), st.integers(1, 14), st.integers(2, 4), st.integers(1, 5)),
    dilation=st.integers(1, 3),
    slope=st.sampled_from([0.0, 0.2, -0.5]),
    group=st.sampled_from([1, 500, 1 << 18]),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_winograd_at_any_depth(size, dilation, slope, group, options):
    (batch, *sides), (last, residual, bias) = size, options
    conv = nn.Conv3d(6, 5, 3, 1, dilation, dilation, bias=bias)
    with mock.patch.multiple(cpu, _GROUP_ELEMENTS=group, suits_winograd=lambda *_: True):
        check([conv, nn.BatchNorm3d(5), nn.LeakyReLU(slope)], (batch, 6, *sides), last, residual)


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv3d(6, 4, 3, 2, 1, groups=2),
        nn.ConvTranspose3d(6, 4, 4, 2, 1, groups=2),
        nn.ConvTranspose3d(6, 4, 3, 1, 1, bias=False),
    ],
)
def test_a_norm_folds_into_any_convolution_and_a_head_goes_by_planes(conv, last):
    layers = [conv, nn.BatchNorm3d(4), nn.ReLU6(), nn.Conv3d(4, 1, 3, padding=1, bias=last)]
    check(layers, (2, 6, 3, 4, 5), last)


@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.ReLU6, nn.Identity])
def test_in_training_the_result_may_be_changed_in_place(activation):
    plain = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), activation()).double()
    x = torch.randn(2, 4, 6, 6, dtype=torch.float64, requires_grad=True)
    with mock.patch.object(cpu, "FEWEST_PIXELS", 0):
        found = [
            torch.autograd.grad(net(x).mul_(2).sin().sum(), x)
            for net in (sa.nn.FusedSequential(*plain), plain)
        ]
    torch.testing.assert_close(*found)
