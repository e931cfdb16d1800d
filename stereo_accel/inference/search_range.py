"""Finds which disparities a pair holds, by matching patches along the rows of small copies.

A network that searches too narrow a range gives a smooth, plausible and wrong map.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.inference.texture import grey_pair, high_pass, peak_normalised, unit_patches

_PIXELS, _WIDEST, _PATCH, _ROW_STEP = 64_000, 1024, 7, 2
# A match needs this correlation, and this much more than the second best.
_GOOD, _MIN_LEAD = 0.7, 0.08
# Less contrast than this is ignored: a JPEG's faint blocks on a blank wall match anywhere.
_FLAT = 1 / 255
# False matches are scattered, so a match counts only if half of a window around it agrees.
_WINDOW, _AGREEING = (5, 9), 22
# Ignored as outliers: 6 matches at each end, and up to 1.5% whose disparity is over 0.12 image
# widths below all the others. An occluded surface can match a repeat of its own texture there.
_OUTLIERS, _FAR_OUTLIERS, _GAP = 6, 0.015, 0.12
# Ranges grow in steps, so that a video's frames need only a few sizes of cost volume.
_FAR_STEP, _NEAR_STEP = 8, 32
# The nearest and farthest surfaces are often too plain or steep to match.
_MARGIN = 0.2
# Locating a peak needs costs on both sides of it: without them, a disparity of 0 comes out as 2.
# Extra levels cost time and accuracy, so they are added only if the pair is near the range's end.
PADDING = 8


class DisparitySpan(NamedTuple):
    """A pair's lowest and highest disparities in pixels, found in a copy `shrink` times smaller."""

    low: float
    high: float
    shrink: float
    negative_fraction: float
    rise: float
    """The correlation of disparity with row. Open ground, nearer lower down, is close to 1."""

    @property
    def looks_swapped(self) -> bool:
        """Cameras that converge give negative disparities too, but not only those."""
        return self.negative_fraction > (0.05 if self.rise < -0.9 else 0.95)

    def covering(self, wanted: range) -> range:
        """`wanted`, widened where the pair reaches or passes an end."""
        start = wanted.start
        # Parallel cameras see nothing beyond 0, so lower the start only for negative matches.
        if self.low < start - 0.5:
            low = self.low - _MARGIN * abs(self.low) - self.shrink
            start = _FAR_STEP * math.floor(low / _FAR_STEP)
        high = self.high + _MARGIN * (self.high - min(self.low, 0)) + 2 * self.shrink
        return range(start, max(wanted.stop, _NEAR_STEP * math.ceil(high / _NEAR_STEP)))

    def padded(self, wanted: range) -> range:
        """`wanted`, with `PADDING` more at each end that the pair comes close to."""
        close = PADDING / 2 + _MARGIN / 2 * (self.high - self.low)
        below, above = self.low - close < wanted.start, self.high + close > wanted.stop
        return range(wanted.start - PADDING * below, wanted.stop + PADDING * above)

    def exceeds(self, wanted: range) -> bool:
        return self.low < wanted.start - self.shrink or self.high > wanted.stop + self.shrink


def match_rows(left: Tensor, right: Tensor) -> Tensor:
    """A small disparity map of two `[1, 3, H, W]` views, in image widths, NaN where ambiguous."""
    height, width = left.shape[2:]
    pixels = min(_PIXELS, _WIDEST**2 * height / width)
    pair = high_pass(peak_normalised(grey_pair(left, right, pixels)))
    first, second = unit_patches(pair, _PATCH, _ROW_STEP, _FLAT)
    scores = first @ second.mT
    best, partner = scores.max(2)
    mutual = scores.amax(1).gather(1, partner) < best + 0.02
    columns = torch.arange(scores.shape[1], device=left.device)
    beside = (partner[..., None] + columns[:5] - 2).clamp(0, len(columns) - 1)
    _, before, _, after, _ = scores.gather(2, beside).unbind(2)
    place = partner + (after - before) / (2 * (2 * best - before - after)).clamp(min=1e-6)
    second_best = scores.scatter_(2, beside, -1).amax(2)
    sure = mutual & (best > _GOOD) & (best > second_best + _MIN_LEAD)
    return _confirmed((columns - place).masked_fill(~sure, torch.nan)) / pair.shape[3]


def _confirmed(shifts: Tensor) -> Tensor:
    """Each match's mean with the neighbours that agree with it, or NaN if too few do."""
    rows, columns = _WINDOW
    padded = F.pad(shifts, (columns // 2, columns // 2, rows // 2, rows // 2), value=torch.nan)
    gaps = padded.unfold(0, rows, 1).unfold(1, columns, 1) - shifts[..., None, None]
    agree = gaps.abs() <= 1.5
    count = agree.sum((2, 3))
    means = shifts + gaps.masked_fill(~agree, 0).sum((2, 3)) / count
    return means.masked_fill(count < _AGREEING, torch.nan)


def span_of(matches: np.ndarray, width: int, border: Tensor | None) -> DisparitySpan | None:
    """What `match_rows` found in views that are `width` wide, or None if that is nothing.

    Matches in the `[H, W]` mask of a filled-in `border` are false, and are left out.
    """
    if border is not None:
        filled = F.adaptive_max_pool2d(border[None].float(), matches.shape)[0]
        matches = np.where(filled.numpy(), np.nan, matches)
    rows, columns = np.nonzero(np.isfinite(matches))
    found = np.sort(matches[rows, columns]) * width
    if len(found) <= 2 * _OUTLIERS:
        return None
    shrink = width / (matches.shape[1] + _PATCH - 1)
    gaps = np.diff(found[: int(_FAR_OUTLIERS * len(found)) + 1]) > _GAP * width
    first = max([_OUTLIERS, *(np.flatnonzero(gaps) + 1)])
    low, high = float(found[first]), float(found[-1 - _OUTLIERS])
    varied = high - low > 2 * shrink and np.ptp(rows) > len(matches) / 2
    rise = float(np.corrcoef(rows, matches[rows, columns])[0, 1]) if varied else 0.0
    return DisparitySpan(low, high, shrink, float((found < -1).mean()), rise)
