"""Concatenation, difference, group-wise correlation and cosine volumes."""

import torch
from torch import Tensor

from stereo_accel.kernels.disparity.cost_volume import op, reference
from stereo_accel.kernels.disparity.cost_volume.extension import cuda_obstacle, has_only_triton
from stereo_accel.kernels.disparity.cost_volume.normalising import unit
from stereo_accel.kernels.disparity.sampled_volume import op as sampled_op
from stereo_accel.kernels.disparity.sampled_volume import reference as sampled_reference
from stereo_accel.kernels.runtime.backend import selected, use_kernel
from stereo_accel.kernels.runtime.checks import (
    check_alike,
    check_positive,
    check_rank,
    disparity_range,
)
from stereo_accel.kernels.runtime.precision import at_least_float32, autocast

__all__ = ["check_kind", "cost_volume", "cuda_obstacle"]

KINDS = ("concat", "difference", "correlation", "cosine")


def cost_volume(
    left: Tensor,
    right: Tensor,
    disparities: int | range | Tensor,
    *,
    kind: str = "concat",
    groups: int = 1,
    mask_left: bool = True,
) -> Tensor:
    """Pair `left(x)` with `right(x - d)` at each disparity.

    Args:
        left: The left view's features, `[B, C, H, W]`.
        right: The right view's features, of the same shape.
        disparities: A count, a range that may have negative values and any step, or a
            `[B, D, H, W]` tensor of each pixel's own hypotheses. With a tensor, `right` is
            interpolated linearly, with zeros beyond its ends, and the hypotheses get a gradient.
        kind: `"concat"` is `[left(x), right(x - d)]`, with 2C channels. `"difference"` is
            `left(x) - right(x - d)`, with C. `"correlation"` is the mean product within each
            group of channels, and `"cosine"` the cosine of the angle between them.
        groups: The number of channel groups, for the last two kinds.
        mask_left: Whether the first two kinds replace `left(x)` with zero where `x - d` is outside
            `[0, W - 1]`. ACVNet, CFNet and FoundationStereo do not.

    Returns:
        `[B, C', D, H, W]`, channels last if `left` is.

    Example:
        >>> left, right = torch.randn(2, 1, 8, 2, 16)
        >>> sa.ops.cost_volume(left, right, 4, kind="cosine", groups=2).shape
        torch.Size([1, 2, 4, 2, 16])
        >>> sa.ops.cost_volume(left, right, 5 * torch.rand(1, 3, 2, 16)).shape
        torch.Size([1, 16, 3, 2, 16])
    """
    check_rank("BCHW", left=left, right=right)
    left, right = autocast(left, right)
    check_alike(left=left, right=right)
    check_kind(kind, groups)
    if left.shape[1] % groups or left.shape[1] == 0:
        raise ValueError(f"groups ({groups}) must divide the channels ({left.shape[1]})")
    if isinstance(disparities, Tensor):
        return _sampled_volume(left, right, disparities, kind, groups, mask_left)
    levels = disparity_range(disparities)
    if selected() == "auto" and has_only_triton(left.device, left.dtype):
        shifts = torch.arange(levels.start, levels.stop, levels.step, device=left.device).float()
        hypotheses = shifts[:, None, None].expand(left.shape[0], -1, *left.shape[2:])
        return _sampled_volume(left, right, hypotheses, kind, groups, mask_left)
    if kind == "cosine":
        size = left.shape[1] // groups  # undoes the correlation's mean
        left, right, kind = unit(left, groups, gain=size), unit(right, groups), "correlation"
    if use_kernel("cost_volume", left, limit=op.limit(levels), obstacle=cuda_obstacle):
        return op.cost_volume(
            left, right, levels.start, levels.step, len(levels), kind, groups, mask_left
        )
    return reference.cost_volume(left, right, levels, kind, groups, mask_left)


def _sampled_volume(
    left: Tensor, right: Tensor, disparities: Tensor, kind: str, groups: int, mask_left: bool
) -> Tensor:
    check_rank("BDHW", disparities=disparities)
    check_alike(channels=False, dtype=False, left=left, disparities=disparities)
    if disparities.shape[1] == 0:
        raise ValueError(f"disparities must not be empty, got {list(disparities.shape)}")
    left = unit(left, groups) if kind == "cosine" else left
    settings = kind, int(groups), bool(mask_left) and kind in KINDS[:2]
    if use_kernel("cost_volume", left, limit=sampled_op.limit(left, kind, groups)):
        return sampled_op.sampled_volume(left, right, disparities.float(), *settings)
    return sampled_reference.sampled_volume(left, right, at_least_float32(disparities), *settings)


def check_kind(kind: str, groups: int) -> None:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, got {kind!r}")
    check_positive(groups=groups)
    if groups != 1 and kind not in KINDS[2:]:
        raise ValueError(
            f"groups ({groups}) applies to kind 'correlation' or 'cosine', not to {kind!r}"
        )
