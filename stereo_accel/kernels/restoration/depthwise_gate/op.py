"""Registers the depthwise gate's kernels with PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.layout import empty_channels_last
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

kernels = LazyModule(f"{__package__}.kernels")


def pack_taps(weight: Any, bias: Tensor) -> Tensor:
    """`[..., 2C, 9]` weights and their biases as `[..., 10, 2C]` in float32."""
    return torch.cat([weight.mT, bias.unsqueeze(-2)], -2).float().contiguous()


@kernel_op(flops=lambda x, _: 18 * math.prod(x))
def depthwise_gate(x: Tensor, taps: Tensor) -> Tensor:
    out, halves = _output(x, taps), _dense(x).chunk(2, 3)
    kernels.Gate(halves[0], x.shape[1]).forward(halves, taps, _dense(out))
    return out


@kernel_op(flops=lambda _, x, __: 36 * math.prod(x))
def depthwise_gate_backward(grad: Tensor, x: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    (d_x, d_taps), halves = _gradients(grad, x, taps), _dense(x).chunk(2, 3)
    gate = kernels.Gate(halves[0], x.shape[1])
    partial = taps.new_empty((gate.backward_strips, *taps.shape))
    gate.backward(halves, taps, _dense(grad), _dense(d_x).chunk(2, 3), partial)
    return d_x, torch.sum(partial, 0, out=d_taps)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1).contiguous()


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
