"""Disparity regression from a cost volume."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stereo_accel.kernels.disparity.soft_argmin import op, reference
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.checks import check_positive, check_rank
from stereo_accel.kernels.runtime.gradients import may_differentiate


def soft_argmin(
    cost: Tensor,
    size: Sequence[int] | None = None,
    *,
    align_corners: bool = False,
    values: Tensor | None = None,
    top_k: int | None = None,
) -> Tensor:
    """The expected disparity index under `softmax(cost)`. As in PSMNet, the highest cost wins.

    Args:
        cost: `[B, D, H, W]`.
        size: `(D', H', W')` to resize the cost to first, trilinearly. The resized cost is never
            stored.
        align_corners: As in `F.interpolate`.
        values: What each level stands for, in place of its index: `[D']`, which takes no gradient,
            or each pixel's own hypotheses, `[B, D', H', W']`, which do.
        top_k: Take the softmax over only this many of the likeliest levels, after resizing. Of
            levels with equal costs, the lower ones are kept.

    Returns:
        `[B, H', W']`. It is float32 even for half-precision costs, as bfloat16 holds only whole
        numbers from 128 to 256.

    Example:
        >>> sa.ops.soft_argmin(torch.randn(1, 6, 4, 8), (24, 16, 32)).shape
        torch.Size([1, 16, 32])
    """
    check_rank("BDHW", cost=cost)
    if 0 in cost.shape[1:]:
        raise ValueError(f"cost must have a disparity and a pixel, got {list(cost.shape)}")
    if size is not None and (
        not isinstance(size, Sequence) or len(size) != 3 or any(side < 1 for side in size)
    ):
        raise ValueError(f"size must be three positive integers (D, H, W), got {size!r}")
    shape = cost.shape[0], *(size or cost.shape[1:])
    if values is not None:
        _check_values(values, shape, cost.device)
    if top_k is not None:
        check_positive(top_k=top_k)
        top_k = int(top_k) if top_k < shape[1] else None
    if use_kernel("soft_argmin", cost, limit=op.limit(cost, size)):
        training = may_differentiate(cost, values)
        return op.soft_argmin(cost, values, size, align_corners, top_k or 0, training)[0]
    return reference.soft_argmin(cost, size, align_corners, values, top_k)


def _check_values(values: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(f"values must be a tensor, got {type(values).__name__}")
    if values.shape != (shape if values.dim() == 4 else shape[1:2]) or values.device != device:
        raise ValueError(
            f"values must be [{shape[1]}] or {list(shape)} on {device}, "
            f"got {list(values.shape)} on {values.device}"
        )
    if values.dim() == 1 and values.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"1-D values take no gradient: detach them, or expand them to {list(shape)}"
        )
