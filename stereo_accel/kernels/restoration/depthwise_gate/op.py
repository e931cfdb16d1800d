"""Registers the depthwise gate's kernels with PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.layout import empty_channels_last
from stereo_accel.kernels.runtime.registration import flop_formula, kernel_op, save, saved


def pack_taps(weight: Tensor, bias: Tensor) -> Tensor:
    """`[..., 2C, 1, 3, 3]` weights and their biases as `[..., 10, 2C]` in float32."""
    return torch.cat([weight.flatten(-3).mT, bias.unsqueeze(-2)], -2).float().contiguous()


@kernel_op
def depthwise_gate(x: Tensor, taps: Tensor) -> Tensor:
    from stereo_accel.kernels.restoration.depthwise_gate.kernels import Gate

    out, halves = _output(x, taps), _dense(x).chunk(2, 3)
    Gate.of(halves[0]).forward(halves, taps, _dense(out))
    return out


@kernel_op
def depthwise_gate_backward(grad: Tensor, x: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    from stereo_accel.kernels.restoration.depthwise_gate.kernels import Gate

    d_x, d_taps = _gradients(grad, x, taps)
    halves, grad = _dense(x).chunk(2, 3), _dense(grad)
    gate = Gate.of(halves[0])
    partial = taps.new_empty((gate.backward_strips, *taps.shape))
    gate.backward(halves, taps, grad, _dense(d_x).chunk(2, 3), partial)
    torch.sum(partial, 0, out=d_taps)
    return d_x, d_taps


def _dense(tensor: Tensor) -> Tensor:
    pixels = tensor.permute(0, 2, 3, 1).contiguous()
    return pixels.flatten().view(pixels.shape)  # with plain strides on sides of 1 too


@depthwise_gate.register_fake
def _output(x: Tensor, taps: Tensor) -> Tensor:
    return empty_channels_last((x.shape[0], x.shape[1] // 2, *x.shape[2:]), x)


@depthwise_gate_backward.register_fake
def _gradients(grad: Tensor, x: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    return empty_channels_last(x.shape, x), torch.empty_like(taps)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    save(ctx, *inputs)


depthwise_gate.register_autograd(
    lambda ctx, grad: depthwise_gate_backward(grad, *saved(ctx)), setup_context=_save
)
flop_formula("depthwise_gate")(lambda x, taps, **_: 18 * math.prod(x))
flop_formula("depthwise_gate_backward")(lambda grad, x, taps, **_: 36 * math.prod(x))
