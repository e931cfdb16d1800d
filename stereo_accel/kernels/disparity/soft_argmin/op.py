"""The soft-argmin kernels as PyTorch operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.layout import channels_last, in_layout_of
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op

direct = LazyModule(f"{__package__}.kernels")
resizing = LazyModule(f"{__package__}.resizing_kernels")
# The outputs between two levels are unrolled.
LARGEST_RATIO = 32
# Three interpolations, the exponential and two sums, for each element of the large volume.
FLOPS_PER_LOGIT = 8


def limit(cost: Tensor, size: Sequence[int] | None) -> str | None:
    if size is not None and size[0] > LARGEST_RATIO * cost.shape[1]:
        return f"the kernel enlarges the disparity axis at most {LARGEST_RATIO} times"
    if size is not None and cost.shape[2] * cost.shape[3] >= 1 << 31:
        return "the kernel resizes costs of fewer than 2^31 pixels"
    return None


def _dense(cost: Tensor, values: Tensor | None, size: Sequence[int] | None) -> tuple[Any, Any]:
    """Both in one layout. A cost that is resized is small, and is read a plane at a time."""
    cost = in_layout_of(cost, cost) if size is None else cost.contiguous()
    if values is None:
        return cost, None
    last = values.dim() == 4 and not cost.is_contiguous()
    return cost, channels_last(values) if last else values.contiguous()


def _arguments(
    cost: Tensor, values: Tensor | None, size: Sequence[int] | None, aligned: bool, top_k: int
) -> dict[str, Any]:
    cost, values = _dense(cost, values, size)
    batch, depth, height, width = cost.shape
    area = height * width if size is None else size[1] * size[2]
    shared = {
        "cost": cost,
        "values": values,
        "batch": batch,
        "depth": depth,
        "area": area,
        "pixels": batch * area,
        "PER_PIXEL": values is not None and values.dim() == 4,
        "TOP_K": top_k > 0,
    }
    if size is None:
        return shared | {"LEVEL_VECTOR": 0 if cost.is_contiguous() else math.gcd(depth, 8)}
    spanned, cells = (size[0] - 1, depth - 1) if aligned and depth > 1 else (size[0], depth)
    return shared | {
        "height": height,
        "width": width,
        "out_depth": size[0],
        "out_height": size[1],
        "out_width": size[2],
        "ALIGNED": aligned,
        "STEPS": max(-(-spanned // cells), 1),
    }


def _flops(cost: Sequence[int], values: Any, size: Sequence[int] | None, *_: Any) -> int:
    return FLOPS_PER_LOGIT * cost[0] * math.prod(size or cost[1:])


def _empty_results(
    cost: Tensor, values: Any, size: Any, aligned: bool, top_k: int, training: bool
) -> tuple:
    shape = (cost.shape[0], *(size or cost.shape)[-2:])
    mean = cost.new_empty(shape, dtype=torch.float32)
    return mean, mean.new_empty(((5 if top_k else 3) * training, *shape))


@kernel_op(flops=_flops)
def soft_argmin(
    cost: Tensor,
    values: Tensor | None,
    size: Sequence[int] | None,
    aligned: bool,
    top_k: int,
    training: bool,
) -> tuple[Tensor, Tensor]:
    """The mean and, in training, what the backward pass needs. A `top_k` of 0 keeps all."""
    mean, statistics = _empty_results(cost, values, size, aligned, top_k, training)
    arguments = _arguments(cost, values, size, aligned, top_k)
    kernel = direct.soft_argmin_forward if size is None else resizing.resized_soft_argmin_forward
    kernel(mean=mean, statistics=statistics if training else None, top_k=top_k, **arguments)
    return mean, statistics


def _empty_gradients(cost: Tensor, values: Any, size: Any, *rest: Any) -> list[Tensor]:
    return [torch.empty_like(each) for each in _dense(cost, values, size)[: 1 + rest[-1]]]


@kernel_op(flops=lambda *shapes: 2 * _flops(*shapes))
def soft_argmin_backward(
    cost: Tensor,
    values: Tensor | None,
    size: Sequence[int] | None,
    aligned: bool,
    top_k: int,
    upstream: Tensor,
    statistics: Tensor,
    to_values: bool,
) -> list[Tensor]:
    arguments = _arguments(cost, values, size, aligned, top_k)
    gradients = _empty_gradients(arguments["cost"], arguments["values"], size, to_values)
    kernel = direct.soft_argmin_backward if size is None else resizing.resized_soft_argmin_backward
    kernel(
        upstream=upstream.contiguous(),
        statistics=statistics.contiguous(),
        d_cost=gradients[0],
        d_values=gradients[1] if to_values else None,
        **arguments,
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    cost, values, *ctx.settings, _ = inputs
    ctx.save_for_backward(cost, values, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
    *inputs, statistics = ctx.saved_tensors
    to_values = ctx.needs_input_grad[1]
    gradients = soft_argmin_backward(*inputs, *ctx.settings, upstream, statistics, to_values)
    return gradients[0], gradients[1] if to_values else None, *[None] * 4


soft_argmin.register_fake(_empty_results)
soft_argmin_backward.register_fake(_empty_gradients)
soft_argmin.register_autograd(_backward, setup_context=_save)
