"""Registers the merge as a PyTorch operator.

`weight` is `[C, parts * C, 1, 1]` or, `per_image`, `[B, C, parts * C]`. `others` are its bias, and
the gate's weight and bias if there is a gate.
"""

import math
from typing import Any

from torch import Tensor

from stereo_accel.kernels.runtime.layout import empty_channels_last
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

kernels = LazyModule(f"{__package__}.kernels")


def _flops(parts: Any, gated: bool) -> int:
    return 2 * math.prod(parts[0]) * parts[0][1] * (len(parts) + gated)


@kernel_op(flops=lambda weight, others, parts, _: _flops(parts, len(others) > 1))
def merge(weight: Tensor, others: list[Tensor], parts: list[Tensor], per_image: bool) -> Tensor:
    return kernels.forward(weight, others, parts, per_image)


@kernel_op(flops=lambda grad, layers, parts, _: 2 * _flops(parts, len(layers) > 2))
def merge_backward(
    grad: Tensor, layers: list[Tensor], parts: list[Tensor], per_image: bool
) -> list[Tensor]:
    """The gradients of `layers` in a row, for each image if `per_image`; then those of `parts`."""
    return kernels.backward(grad, layers, parts, per_image)


# Running the forward pass on symbolic sizes would restrict an exported model to some of them.
merge.register_fake(lambda weight, others, parts, _: empty_channels_last(parts[0].shape, parts[0]))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    weight, others, parts, ctx.per_image = inputs
    ctx.layers = 1 + len(others)
    save(ctx, weight, *others, *parts)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    tensors, per_image = saved(ctx), ctx.per_image
    layers, parts = tensors[: ctx.layers], tensors[ctx.layers :]
    row, *d_parts = merge_backward(grad, layers, parts, per_image)
    sizes = [math.prod(layers[0].shape[int(per_image) :]), *(t.numel() for t in layers[1:])]
    d_weight, *d_others = (row.sum(0) if per_image else row).split_with_sizes(sizes)
    d_weight = row[:, : sizes[0]].view_as(layers[0]) if per_image else _like(layers[0], d_weight)
    return d_weight, list(map(_like, layers[1:], d_others)), d_parts, None


def _like(parameter: Tensor, flat: Tensor) -> Tensor:
    """A 1x1 filter has one order but two sets of strides, and DDP wants the parameter's own."""
    if parameter.dim() == 4 and parameter.stride(3) > 1:
        return flat.view(parameter.shape[0], 1, 1, -1).permute(0, 3, 1, 2)
    return flat.view(parameter.shape)


merge.register_autograd(_backward, setup_context=_save)
