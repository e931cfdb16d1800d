"""Measures how far a pair's rows are from lining up, and moves the right view's to fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.inference.corners import CornerMatches

# A match needs this correlation, this margin over the matches on other rows, and this contrast.
MIN_SCORE, _MIN_MARGIN, _MIN_CONTRAST = 0.7, 0.05, 0.15 / 255
# The inliers needed for each number of terms: a shift, then tilt and stretch, then lens distortion.
_MODELS = {1: 8, 3: 20, 6: 80, 10: 120}
_TRIALS = 128
# In pixels. Published rectified pairs are off by up to half of this.
_TOLERATED_MEAN, _TOLERATED_MAX = 0.5, 1.0


@dataclass(frozen=True)
class RowOffsets:
    """How far below a left pixel its match lies, as a polynomial in the match's position.

    Attributes:
        terms: The coefficients of the first few `_monomials` of x and y, in widths from the centre.
        mean, largest: The offset's size at the matches, in pixels.
        residual: The median error of the fit, in pixels.
        matches: The number of inliers.
    """

    terms: tuple[float, ...]
    mean: float
    largest: float
    residual: float
    matches: int

    @property
    def significant(self) -> bool:
        return self.mean > _TOLERATED_MEAN or self.largest > _TOLERATED_MAX

    def align(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Two `[1, 3, H, W]` views whose rows line up, and the `[1, H, W]` pixels that both have.

        The right view's rows move, and its columns stay. Where a row would come from outside it,
        both views repeat their last shared row, so that the disparity continues from there.
        """
        height, width = right.shape[2:]
        rows = torch.arange(height, device=right.device, dtype=torch.float32)[:, None]
        x = (torch.arange(width, device=right.device) - (width - 1) / 2) / width
        powers = _monomials(x, (rows - (height - 1) / 2) / width)
        sources = rows + sum(term * power for term, power in zip(self.terms, powers, strict=False))
        within = sources.clamp(0, height - 1)
        short = (within - sources).round_()
        own = (rows + short).clamp_(0, height - 1).long()

        across = torch.linspace(-1, 1, width, device=right.device).expand_as(within)
        grid = torch.stack([across, within * (2 / (height - 1)) - 1], -1)[None]
        moved = F.grid_sample(right, grid, "bicubic", "border", align_corners=True).clamp_(0, 1)
        return left.gather(2, own.expand_as(left)), moved, (short == 0)[None]


def measure_offsets(corners: CornerMatches, height: int, width: int) -> RowOffsets | None:
    """The simplest polynomial that explains the matches' rows, or None if too few agree."""
    distinct = (corners.score > MIN_SCORE) & (corners.score > corners.other_rows + _MIN_MARGIN)
    found = corners.only(distinct & (corners.contrast > _MIN_CONTRAST))
    offsets = (found.right_y - found.y).astype(float)
    if len(offsets) < _MODELS[1]:
        return None
    # Most pairs are rectified. Skip the fit for them, since the GPU is idle while it runs.
    sizes = np.sort(np.abs(offsets))[: 3 * len(offsets) // 4]
    if sizes[-1] < _TOLERATED_MEAN:
        return RowOffsets((0.0,), 0.0, 0.0, float(sizes.mean()), len(sizes))
    design = np.stack([*_monomials(found.right_x / width, found.y / width)], 1).astype(float)
    threshold = max(1, (height * width) ** 0.5 / 300)
    inliers = _ransac(design[:, :3], offsets, threshold)
    if inliers.sum() < max(_MODELS[1], 0.3 * len(offsets)):
        return None

    best, least = None, np.inf
    for count, needed in _MODELS.items():
        if inliers.sum() < needed:
            break
        terms = _robust_fit(design[:, :count], offsets, inliers, threshold)
        fitted = design[:, :count] @ terms
        errors = np.abs(offsets - fitted)
        # A plane fits only part of a wide-angle view, so each higher degree gets more inliers.
        inliers = inliers | (errors < threshold)
        # More terms must fit clearly better, since they extrapolate badly away from the matches.
        loss = np.quantile(np.minimum(errors, 2 * threshold), [0.25, 0.5, 0.7]).mean()
        matches = int((errors < threshold).sum())
        if loss < 0.8 * least - 0.01 and matches >= _MODELS[1]:
            sizes, residual = np.abs(fitted[inliers]), float(np.median(errors[inliers]))
            best = RowOffsets(tuple(terms.tolist()), sizes.mean(), sizes.max(), residual, matches)
            least = loss
    return best


def _monomials(x: Any, y: Any) -> Iterator[Any]:
    """1, then x and y, then the products of two of them, then of three."""
    return (x ** (degree - n) * y**n for degree in range(4) for n in range(degree + 1))


def _ransac(design: np.ndarray, offsets: np.ndarray, threshold: float) -> np.ndarray:
    """RANSAC: the most matches that lie within `threshold` of a plane through three of them."""
    drawn = np.random.default_rng(0).integers(len(offsets), size=(_TRIALS, 3))
    points = design[drawn]
    normal = points.transpose(0, 2, 1) @ points + np.diag([0, 1e-6, 1e-6])
    planes = np.linalg.solve(normal, points.transpose(0, 2, 1) @ offsets[drawn, None])[..., 0]
    errors = np.abs(planes @ design.T - offsets)
    return errors[np.minimum(errors, threshold).sum(1).argmin()] < threshold


def _robust_fit(
    design: np.ndarray, offsets: np.ndarray, inliers: np.ndarray, threshold: float
) -> np.ndarray:
    """Least squares that starts from the `inliers`, iteratively reweighted to ignore outliers."""
    weights, ridge = inliers.astype(float), 1e-6 * np.eye(design.shape[1])
    for _ in range(8):
        weighed = design.T * weights
        terms = np.linalg.solve(weighed @ design + ridge, weighed @ offsets)
        errors = np.abs(offsets - design @ terms)
        scale = max(3 * np.median(errors[inliers]), 0.05)
        weights = (errors < 3 * max(threshold, scale)) / (1 + (errors / scale) ** 2)
    return terms
