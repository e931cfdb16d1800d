"""Registers the depthwise gate's kernels with PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.layout import empty_channels_last
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

kernels = LazyModule(f"{__package__}.kernels")


@kernel_op(flops=lambda x, *_: 18 * math.prod(x))
def depthwise_gate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out, halves = _output(x), _dense(x).chunk(2, 3)
    kernels.Gate(halves[0], x.shape[1]).forward(halves, (weight, bias), _dense(out))
    return out


@kernel_op(flops=lambda grad, x, *_: 36 * math.prod(x))
def depthwise_gate_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    (d_x, d_taps), halves = _gradients(grad, x), _dense(x).chunk(2, 3)
    gate = kernels.Gate(halves[0], x.shape[1])
    partial = d_taps.new_empty((gate.backward_strips, len(d_taps)))
    gate.backward(halves, (weight, bias), _dense(grad), _dense(d_x).chunk(2, 3), partial)
    return d_x, torch.sum(partial, 0, out=d_taps)


def _dense(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1).contiguous()


@depthwise_gate.register_fake
def _output(x: Tensor, *_: Tensor) -> Tensor:
    return empty_channels_last((x.shape[0], x.shape[1] // 2, *x.shape[2:]), x)


@depthwise_gate_backward.register_fake
def _gradients(grad: Tensor, x: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return empty_channels_last(x.shape, x), x.new_empty(10 * x.shape[1], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    save(ctx, *inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    x, weight, bias = saved(ctx)
    d_x, d_taps = depthwise_gate_backward(grad, x, weight, bias)
    return d_x, d_taps[: weight.numel()].view(weight.shape), d_taps[weight.numel() :]


depthwise_gate.register_autograd(_backward, setup_context=_save)
