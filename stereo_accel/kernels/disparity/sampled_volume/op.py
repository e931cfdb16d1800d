"""The kernels of the cost volumes over per-pixel hypotheses, as PyTorch operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.disparity.cost_volume.reference import empty_volume
from stereo_accel.kernels.runtime.layout import channels_last, in_layout_of, is_channels_last
from stereo_accel.kernels.runtime.registration import flop_formula, kernel_op

LARGEST_GROUP = 512


def limit(left: Tensor, kind: str, groups: int) -> str | None:
    if kind in ("correlation", "cosine") and left.shape[1] > LARGEST_GROUP * groups:
        return f"with a tensor of disparities, the kernel takes groups of {LARGEST_GROUP} channels"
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


def _empty_volume(
    left: Tensor, right: Tensor, disparities: Tensor, kind: str, groups: int, mask_left: bool
) -> Tensor:
    return empty_volume(left, disparities.shape[1], kind, groups)


@kernel_op
def sampled_volume(
    left: Tensor, right: Tensor, disparities: Tensor, kind: str, groups: int, mask_left: bool
) -> Tensor:
    from stereo_accel.kernels.disparity.sampled_volume import kernels

    volume = _empty_volume(left, right, disparities, kind, groups, mask_left)
    kernels.sampled_volume_pixels(
        volume=volume,
        **dict.fromkeys(("upstream", "d_left", "d_disparities")),
        MASK_LEFT=mask_left,
        **_arguments(left, right, disparities, volume, kind, groups),
    )
    return volume


def _empty_gradients(
    upstream: Tensor, left: Tensor, right: Tensor, disparities: Tensor, *settings: Any
) -> list[Tensor]:
    views = [torch.empty_like(left, memory_format=torch.channels_last) for _ in range(2)]
    return [*views, disparities.new_empty(disparities.shape if settings[-1] else 0)]


@kernel_op
def sampled_volume_backward(
    upstream: Tensor,
    left: Tensor,
    right: Tensor,
    disparities: Tensor,
    kind: str,
    groups: int,
    mask_left: bool,
    to_disparities: bool,
) -> list[Tensor]:
    from stereo_accel.kernels.disparity.sampled_volume import kernels

    gradients = _empty_gradients(upstream, left, right, disparities, to_disparities)
    upstream = in_layout_of(upstream, upstream)
    shared = _arguments(left, right, disparities, upstream, kind, groups) | {"upstream": upstream}
    kernels.sampled_volume_pixels(
        volume=None,
        d_left=gradients[0],
        d_disparities=gradients[2] if to_disparities else None,
        MASK_LEFT=mask_left,
        **shared,
    )
    kernels.sampled_volume_right_gradient(d_right=gradients[1], **shared)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[2]
    *views, slopes = sampled_volume_backward(upstream, *ctx.saved_tensors, *ctx.settings, wanted)
    return *views, slopes if wanted else None, None, None, None


sampled_volume.register_fake(_empty_volume)
sampled_volume_backward.register_fake(_empty_gradients)
sampled_volume.register_autograd(_backward, setup_context=_save)


@flop_formula("sampled_volume")
def _forward_flops(left: Any, right: Any, disparities: Any, kind: str, *_: Any, **__: Any) -> int:
    """Like the fixed volumes, count only the products between the two views."""
    return 2 * math.prod(left) * disparities[1] if kind in ("correlation", "cosine") else 0


@flop_formula("sampled_volume_backward")
def _backward_flops(upstream: Sequence[int], *arguments: Any, **_: Any) -> int:
    return 2 * _forward_flops(*arguments)
