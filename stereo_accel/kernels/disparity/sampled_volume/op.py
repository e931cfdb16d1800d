"""The kernels of the cost volumes over per-pixel hypotheses, as PyTorch operators."""

import math
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.disparity.cost_volume.reference import empty_volume
from stereo_accel.kernels.runtime.layout import channels_last, in_layout_of, is_channels_last
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op

kernels = LazyModule(f"{__package__}.kernels")
LARGEST_GROUP = 512


def limit(left: Tensor, kind: str, groups: int) -> str | None:
    if kind in ("correlation", "cosine") and left.shape[1] > LARGEST_GROUP * groups:
        return f"with a tensor of disparities, a group may have up to {LARGEST_GROUP} channels"
    return None


def _arguments(
    left: Tensor, right: Tensor, disparities: Tensor, volume: Tensor, kind: str, groups: int
) -> dict[str, Any]:
    batch, channels, height, width = left.shape
    groups = groups if kind in ("correlation", "cosine") else channels
    return {
        "left": channels_last(left),
        "right": channels_last(right),
        "disparities": disparities.contiguous(),
        "batch": batch,
        "area": height * width,
        "depth": disparities.shape[1],
        "width": width,
        "GROUPS": groups,
        "SIZE": channels // groups,
        "KIND": kind,
        "CHANNELS_LAST": is_channels_last(volume),
    }


def _flops(left: Any, right: Any, disparities: Any, kind: str, *_: Any) -> int:
    """Like the fixed volumes, count only the products between the two views."""
    return 2 * math.prod(left) * disparities[1] if kind in ("correlation", "cosine") else 0


@kernel_op(flops=_flops)
def sampled_volume(
    left: Tensor, right: Tensor, disparities: Tensor, kind: str, groups: int, mask_left: bool
) -> Tensor:
    volume = empty_volume(left, disparities.shape[1], kind, groups)
    shared = _arguments(left, right, disparities, volume, kind, groups)
    kernels.sampled_volume_pixels(volume=volume, MASK_LEFT=mask_left, **shared)
    return volume


@kernel_op(flops=lambda upstream, *shapes: 2 * _flops(*shapes))
def sampled_volume_backward(
    upstream: Tensor,
    left: Tensor,
    right: Tensor,
    disparities: Tensor,
    kind: str,
    groups: int,
    mask_left: bool,
    to_disparities: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    d_left, d_right = (torch.empty_like(left, memory_format=torch.channels_last) for _ in range(2))
    slopes = disparities.new_empty(disparities.shape if to_disparities else 0)
    upstream = in_layout_of(upstream, upstream)
    shared = _arguments(left, right, disparities, upstream, kind, groups) | {"upstream": upstream}
    wanted = slopes if to_disparities else None
    kernels.sampled_volume_pixels(
        d_left=d_left, d_disparities=wanted, MASK_LEFT=mask_left, **shared
    )
    kernels.sampled_volume_right_gradient(d_right=d_right, **shared)
    return d_left, d_right, slopes


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[2]
    *views, slopes = sampled_volume_backward(upstream, *ctx.saved_tensors, *ctx.settings, wanted)
    return *views, slopes if wanted else None, None, None, None


sampled_volume.register_autograd(_backward, setup_context=_save)
