"""The convex upsampling kernels as PyTorch operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

kernels = LazyModule(f"{__package__}.kernels")
LARGEST_FACTOR, MOST_CHANNELS = 16, 4


def limit(disparity: Tensor, factor: int) -> str | None:
    if factor > LARGEST_FACTOR or disparity.shape[1] > MOST_CHANNELS:
        return (
            f"the kernel takes a factor up to {LARGEST_FACTOR} and up to {MOST_CHANNELS} channels"
        )
    return None


def _shared_arguments(disparity: Tensor, weights: Tensor, factor: int) -> dict[str, Any]:
    """`weights` is dense, in either layout."""
    batch, channels, height, width = disparity.shape
    return {
        "disparity": disparity.contiguous(),
        "weights": weights,
        "pixels": batch * height * width,
        "height": height,
        "width": width,
        "CHANNELS": channels,
        "FACTOR": factor,
        "CHANNELS_LAST": not weights.is_contiguous(),
        "FULL_SIZE": weights.shape[1] == 9,
    }


def _flops(disparity: Sequence[int], weights: Sequence[int], *_: Any) -> int:
    return 2 * disparity[1] * math.prod(weights)


@kernel_op(flops=_flops)
def convex_upsample(disparity: Tensor, weights: Tensor, factor: int, normalised: bool) -> Tensor:
    batch, channels, height, width = disparity.shape
    out = disparity.new_empty(batch, channels, factor * height, factor * width)
    shared = _shared_arguments(disparity, in_layout_of(weights, weights), factor)
    kernels.convex_upsample_forward(out=out, NORMALISED=normalised, **shared)
    return out


@kernel_op(flops=lambda *shapes: 2 * _flops(*shapes))
def convex_upsample_backward(
    disparity: Tensor, weights: Tensor, factor: int, normalised: bool, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    batch, channels, height, width = disparity.shape
    weights = in_layout_of(weights, weights)
    d_neighbours = disparity.new_empty(batch, 9 * channels, height * width)
    d_weights = torch.empty_like(weights)
    kernels.convex_upsample_backward(
        upstream=upstream.contiguous(),
        d_neighbours=d_neighbours,
        d_weights=d_weights,
        NORMALISED=normalised,
        **_shared_arguments(disparity, weights, factor),
    )
    return F.fold(d_neighbours, (height, width), 3, padding=1), d_weights  # fold has no atomics


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    disparity, weights, *ctx.settings = inputs
    save(ctx, disparity, weights)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *convex_upsample_backward(*saved(ctx), *ctx.settings, upstream), None, None


convex_upsample.register_autograd(_backward, setup_context=_save)
