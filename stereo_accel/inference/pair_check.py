"""Before a network runs: checks that two views are a pair, and measures offsets and range."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stereo_accel.inference.alignment import MIN_SCORE, RowOffsets, measure_offsets
from stereo_accel.inference.corners import CornerMatches, half_coarse_row, match_corners
from stereo_accel.inference.search_range import DisparitySpan, match_rows, span_of
from stereo_accel.inference.texture import downscaled
from stereo_accel.kernels.runtime.precision import without_autocast

# Views with this many strong corners are unrelated if under this fraction of them line up.
_ENOUGH_TO_JUDGE, _MIN_ALIGNED = 100, 0.1
# Fewer corners are enough to show that the views match far better when mirrored or rotated.
_ENOUGH_TO_COMPARE = 40
# In pixels. A fit with a larger residual may really be following vertical parallax.
_ROUGH_FIT = 0.25


class CheckedPair(NamedTuple):
    """The views and their disparity span. If rows were moved, also the offsets and the overlap."""

    left: Tensor
    right: Tensor
    span: DisparitySpan | None
    offsets: RowOffsets | None = None
    shared: Tensor | None = None


class CoarseSearch(nn.Module):
    """Both searches in one call, so that a rectified pair waits for the GPU only once."""

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return match_corners(left, right), match_rows(left, right), (left == right).all()


def check_pair(
    left: Tensor,
    right: Tensor,
    names: tuple[str, str],
    search: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
    align: bool,
    border: Tensor | None = None,
) -> CheckedPair:
    """Refuse two `[1, 3, H, W]` views that are not a stereo pair, or else line up their rows."""
    points, matches, same = (each.cpu().numpy() for each in search(left, right))
    corners = CornerMatches(*points)
    if same and (len(corners.strong().x) or names[0] == names[1]):
        raise ValueError(
            f"{names[0]} and {names[1]} are the same picture: give one view from each camera"
        )
    offsets = _row_offsets(left, right, corners) if align else None
    if align and (cause := _why_not_a_pair(left, right, corners, offsets)):
        raise ValueError(f"{names[0]} and {names[1]} do not match: {cause}")
    if offsets is None or not offsets.significant:
        return CheckedPair(left, right, span_of(matches, left.shape[3], border))
    left, right, shared = offsets.align(left, right)
    return CheckedPair(left, right, find_span(left, right, border), offsets, shared)


def find_span(left: Tensor, right: Tensor, border: Tensor | None = None) -> DisparitySpan | None:
    with torch.no_grad(), without_autocast(left):
        return span_of(match_rows(left, right).cpu().numpy(), left.shape[3], border)


def halves_match(left: Tensor, right: Tensor) -> bool:
    """Whether there is evidence that an image's `[1, 3, H, W]` halves show the same scene."""
    if min(left.shape[2:]) < 16:
        return False
    with torch.no_grad(), without_autocast(left):
        left, right = downscaled(left, 1_000_000), downscaled(right, 1_000_000)
        corners = _corner_matches(left, right).strong()
        offsets = measure_offsets(corners, *left.shape[2:])
        if offsets and offsets.matches > max(20, 0.4 * len(corners.x)):
            return True
        if offsets and offsets.significant and offsets.largest < 0.1 * left.shape[2]:
            left, right, _ = offsets.align(left, right)
        # A blurred pair matches only in a small copy, where chance matches are more common too.
        for pixels in 64_000, 16_000, 4_000:
            left, right = downscaled(left, pixels), downscaled(right, pixels)
            if match_rows(left, right).isfinite().float().mean() > 0.08 + 500 / left[0, 0].numel():
                return True
    return False


def _row_offsets(left: Tensor, right: Tensor, corners: CornerMatches) -> RowOffsets | None:
    size = left.shape[2:]
    offsets = measure_offsets(corners, *size)
    # Fine texture is lost if its offset falls between two rows of the downscaled copy.
    if _fraction_aligned(corners, offsets) < 0.25 and (rows := half_coarse_row(*size)):
        again = _corner_matches(left, right.roll(-rows, 2))
        second = measure_offsets(again._replace(right_y=again.right_y + rows), *size)
        if second and second.matches > (offsets.matches if offsets else 0):
            return second
    return offsets


def _why_not_a_pair(
    left: Tensor, right: Tensor, corners: CornerMatches, offsets: RowOffsets | None
) -> str | None:
    """None for a stereo pair, and for views that are too plain or repetitive to tell."""
    size = left.shape[2:]
    count, found = len(corners.strong().x), _fraction_aligned(corners, offsets)
    if offsets is None or (offsets.significant and offsets.residual > _ROUGH_FIT):
        sideways = measure_offsets(corners.transposed(), *size[::-1])
        no_better = offsets and sideways and sideways.residual > 0.4 * offsets.residual
        if sideways and sideways.matches >= _ENOUGH_TO_COMPARE and not no_better:
            return "their columns line up and their rows do not, so turn both by 90 degrees"
    if count >= _ENOUGH_TO_COMPARE and found < 0.5:
        mirrored = _corner_matches(left, right.flip(3))
        if _fraction_aligned(mirrored, measure_offsets(mirrored, *size)) > max(1.5 * found, 0.4):
            return "one is mirrored"
    if count >= _ENOUGH_TO_JUDGE and found < _MIN_ALIGNED:
        return (
            f"only {found * count:.0f} of {count} corners in one line up in the other, so they "
            "are not two upright views of one scene"
        )
    return None


def _fraction_aligned(corners: CornerMatches, offsets: RowOffsets | None) -> float:
    """The fraction of strong corners that match on their own row, or where `offsets` puts them."""
    strong = corners.strong()
    in_line = (strong.own_row > MIN_SCORE) & (strong.own_row > strong.score - 0.02)
    return max(int(in_line.sum()), offsets.matches if offsets else 0) / max(len(strong.x), 1)


def _corner_matches(left: Tensor, right: Tensor) -> CornerMatches:
    return CornerMatches(*match_corners(left, right).cpu().numpy())
