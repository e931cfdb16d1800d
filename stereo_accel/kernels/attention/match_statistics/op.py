"""Registers the match statistics' kernels with PyTorch, on `[B, H, W, C]` queries."""

import math
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.attention.limits import score_precision
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

kernels = LazyModule(f"{__package__}.kernels")


def _shared_arguments(
    left: Tensor, right: Tensor, scale: float, kept: Tensor | None, logsumexp: Tensor
) -> dict[str, Any]:
    batch, height, width, channels = left.shape
    return {
        "left": left.contiguous(),
        "right": right.contiguous(),
        "logsumexp": logsumexp,
        "kept": kept,
        "batch": batch,
        "height": height,
        "width": width,
        "pixels": batch * height * width,
        "scale": scale,
        "C": channels,
        "PRECISION": score_precision(channels, left.dtype),
    }


@kernel_op(flops=lambda left, *_: 2 * math.prod(left) * left[2])
def match_statistics(
    left: Tensor, right: Tensor, scale: float, reach: int, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The four statistics as `[4, 2, B, H, W]`, and the log-sum-exps for the backward pass."""
    logsumexp = left.new_empty((2, *left.shape[:3]), dtype=torch.float32)
    statistics = logsumexp.new_empty((4, *logsumexp.shape))
    shared = _shared_arguments(left, right, scale, kept, logsumexp)
    kernels.log_sum_exps(**shared)
    kernels.sum_statistics(statistics=statistics, REACH=reach, **shared)
    return statistics, logsumexp


@kernel_op(flops=lambda grad, left, *_: 4 * math.prod(left) * left[2])
def match_statistics_backward(
    grad: Tensor, left: Tensor, right: Tensor, logsumexp: Tensor, kept: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The first pass finds each softmax's delta, which the second needs from both views."""
    shared = _shared_arguments(left, right, scale, kept, logsumexp) | {"grad": grad.contiguous()}
    d_left, d_right = left.new_empty(left.shape), right.new_empty(right.shape)
    kernels.statistics_backward(deltas_out=(deltas := torch.empty_like(logsumexp)), **shared)
    kernels.statistics_backward(deltas=deltas, d_left=d_left, d_right=d_right, **shared)
    return d_left, d_right


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    left, right, ctx.scale, _, kept = inputs
    save(ctx, left, right, output[1], kept)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple:
    return *match_statistics_backward(grad, *saved(ctx), ctx.scale), None, None, None


match_statistics.register_autograd(_backward, setup_context=_save)
