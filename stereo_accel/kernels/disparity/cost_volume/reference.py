"""The definition of the cost volumes, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.kernels.runtime import private
from stereo_accel.kernels.runtime.backend import tracing
from stereo_accel.kernels.runtime.layout import empty_channels_last, in_layout_of, is_channels_last
from stereo_accel.kernels.runtime.precision import at_least_float32, without_autocast

# Columns of the left view in one matrix product, and how many scores a CPU's cache holds.
TILE, CACHED_ELEMENTS = 16, 1 << 19


def cost_volume(
    left: Tensor, right: Tensor, levels: range, kind: str, groups: int, mask_left: bool
) -> Tensor:
    masked = mask_left or kind == "correlation"
    recorded = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    eager = not (tracing() or (recorded and private.watched()))
    if eager and kind == "correlation" and _suits_matrices(left, levels, groups, recorded):
        return _banded(left, right, levels, groups)
    build = _filled if eager and not recorded else _stacked
    return build(left, right, levels, kind, groups, masked)


def empty_volume(left: Tensor, levels: int, kind: str, groups: int) -> Tensor:
    batch, channels, height, width = left.shape
    wide = {"concat": 2 * channels, "difference": channels}.get(kind, groups)
    shape = (batch, wide, levels, height, width)
    return empty_channels_last(shape, left) if is_channels_last(left) else left.new_empty(shape)


def _compare(left: Tensor, right: Tensor, kind: str, groups: int) -> Tensor:
    if kind == "correlation":
        return (
            (at_least_float32(left) * right).unflatten(1, (groups, left.shape[1] // groups)).mean(2)
        )
    return left - right if kind == "difference" else torch.cat([left, right], 1)


def _filled(
    left: Tensor, right: Tensor, levels: range, kind: str, groups: int, masked: bool
) -> Tensor:
    """Written in place, with no second copy. Autograd would copy it whole for every level."""
    volume = empty_volume(left, len(levels), kind, groups)
    width = left.shape[3]
    overlaps = [  # each level at which the views meet, with the columns of the left and the right
        (level, slice(max(d, 0), width + min(d, 0)), slice(max(-d, 0), width - max(d, 0)))
        for level, d in enumerate(levels)
        if abs(d) < width
    ]
    if masked:
        volume.zero_()
    else:
        volume.copy_(_compare(left, torch.zeros_like(right), kind, groups)[:, :, None])
    if kind == "correlation":
        size = left.shape[1] // groups
        views = (at_least_float32(left) / size, at_least_float32(right))
        # A few groups at a time stay in the cache over all levels.
        cached = max(CACHED_ELEMENTS * groups // max(2 * left.numel(), 1), 1)
        count = cached if left.is_cpu and not is_channels_last(left) else groups
        split = [view.unflatten(1, (groups, size)).split(count, 1) for view in views]
        for own, other, part in zip(*split, volume.split(count, 1), strict=True):
            for level, here, there in overlaps:
                part[:, :, level, :, here] = (own[..., here] * other[..., there]).sum(2)
        return volume
    first, second = volume[:, : left.shape[1]], volume[:, left.shape[1] :]
    for level, here, there in overlaps:
        if kind == "concat":
            first[:, :, level, :, here] = left[..., here]
            second[:, :, level, :, here] = right[..., there]
        else:
            volume[:, :, level, :, here] = left[..., here] - right[..., there]
    return volume


def _stacked(
    left: Tensor, right: Tensor, levels: range, kind: str, groups: int, masked: bool
) -> Tensor:
    """Each shifted view is a window into one padded tensor, so nothing branches on the width."""
    like, width, disparities = left, left.shape[3], list(levels)
    left, right = at_least_float32(left), at_least_float32(right)  # for the gradients' sums
    before, after = max(*disparities, 0), max(-min(disparities), 0)
    padded = F.pad(right, (before, after))
    planes = [
        _compare(left, padded.narrow(3, before - d, width), kind, groups) for d in disparities
    ]
    if is_channels_last(like):
        volume = torch.stack([plane.movedim(1, -1) for plane in planes], 1).movedim(-1, 1)
    else:
        volume = torch.stack(planes, 2)
    if masked:
        volume.masked_fill_(_outside(levels, width, left.device), 0)
    return in_layout_of(like, volume.to(like.dtype))


def _outside(levels: range, width: int, device: torch.device) -> Tensor:
    """`[D, 1, W]`: where `x - d` is not in the image."""
    shifts = torch.arange(levels.start, levels.stop, levels.step, device=device)
    source = torch.arange(width, device=device) - shifts[:, None, None]
    return (source < 0) | (source >= width)


def _suits_matrices(left: Tensor, levels: range, groups: int, recorded: bool) -> bool:
    """With narrow groups the products are too small to pay, unless there is a backward pass."""
    narrowest = 2 if recorded or is_channels_last(left) else 16
    return (
        abs(levels.step) <= 2
        and len(levels) >= 4
        and left.shape[1] >= narrowest * groups
        and left.numel() > 0
    )


def _banded(left: Tensor, right: Tensor, levels: range, groups: int) -> Tensor:
    """A correlation is a band of each row's all-pairs scores, made here a tile at a time.

    That reads each view once, where a loop over the levels reads them for every level.
    """
    batch, channels, height, width = left.shape
    highest, span = max(levels[0], levels[-1]), abs(levels[-1] - levels[0]) + 1
    tiled, size = -(-width // TILE) * TILE, channels // groups
    queries = F.pad(at_least_float32(left) / size, (0, tiled - width))
    # Column 0 becomes the first that left pixel 0 meets.
    keys = F.pad(
        at_least_float32(right), (max(highest, 0), tiled - width + max(span - 1 - highest, 0))
    )
    keys = keys.narrow(3, max(-highest, 0), tiled + span - 1)
    queries, keys = (each.reshape(batch * groups, size, height, -1) for each in (queries, keys))
    order = torch.arange(levels.start, levels.stop, levels.step, device=left.device)
    picks = torch.arange(TILE, device=left.device) * (TILE + span) + highest - order[:, None]

    def band(query: Tensor, key: Tensor) -> Tensor:
        rows = query.unflatten(3, (-1, TILE)).permute(0, 2, 3, 4, 1)
        columns = key.unfold(3, TILE + span - 1, TILE).permute(0, 2, 3, 1, 4)
        scores = (rows @ columns).flatten(3)
        scores = scores.gather(3, picks.flatten().expand(*scores.shape[:3], -1))
        return scores.unflatten(3, picks.shape).permute(0, 3, 1, 2, 4)

    count = max(CACHED_ELEMENTS // (height * tiled * span), 1) if left.is_cpu else groups
    with without_autocast(left):
        bands = [band(*pair) for pair in zip(queries.split(count), keys.split(count), strict=True)]
        volume = torch.cat(bands).reshape(batch, groups, len(levels), height, tiled)[..., :width]
    volume = volume.masked_fill(_outside(levels, width, left.device), 0)
    return in_layout_of(left, volume.to(left.dtype))
