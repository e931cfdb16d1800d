"""Matches a few hundred corners of the left view, searching the whole right view for each.

Shapes depend only on the views' size and nothing synchronises, so it can run as a CUDA graph.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.inference import texture

# One corner in each cell of a small copy is matched, and then refined up an image pyramid.
_SMALL, _LARGE, _GROWTH = 36_000, 2_000_000, 9
_CELL, _PATCH, _REFINED_PATCH = 10, 9, 11


class CornerMatches(NamedTuple):
    """Arrays with an entry for each corner. Positions are in pixels from the views' centre.

    Attributes:
        x, y: Where it is in the left view.
        right_x, right_y: Where its best match is.
        contrast: Its gradient in the weakest direction, where white is 1.
        score: The best match's correlation.
        other_rows: The best correlation on any other row.
        own_row: The best correlation on the corner's own row.
    """

    x: np.ndarray
    y: np.ndarray
    right_x: np.ndarray
    right_y: np.ndarray
    contrast: np.ndarray
    score: np.ndarray
    other_rows: np.ndarray
    own_row: np.ndarray

    def only(self, chosen: np.ndarray) -> Self:
        return type(self)(*(values[chosen] for values in self))

    def strong(self) -> Self:
        """The corners that stand out from any camera's noise."""
        return self.only(self.contrast > 1.5 / 255)

    def transposed(self) -> Self:
        return self._replace(x=self.y, y=self.x, right_x=self.right_y, right_y=self.right_x)


def match_corners(left: Tensor, right: Tensor) -> Tensor:
    """The fields of `CornerMatches`, `[8, N]`, for two `[1, 3, H, W]` views."""
    copies = [texture.grey_pair(left, right, _LARGE)]
    ratio = copies[0][0].numel() / _SMALL
    steps = math.ceil(math.log(ratio, _GROWTH)) if ratio > 1 else 0
    for step in reversed(range(steps)):
        copies.append(texture.downscaled(copies[-1], _SMALL * ratio ** (step / steps)))
    small = copies[-1]

    contrast, corners = _corners(small[:1])
    matches, *scores = _search(texture.high_pass(small), corners)
    # From here on, coordinates run from -1 to 1 across a copy of any size.
    here, there = (
        torch.stack([(2 * x + _PATCH) / small.shape[3], (2 * y + _PATCH) / small.shape[2]], 1)
        .sub_(1)
        .float()
        for y, x in (corners, matches)
    )
    for copy in reversed(copies):
        there = _refined(copy, here, there)
    places = torch.cat([here, there], 1).T
    half_height, half_width = (side / 2 for side in left.shape[2:])
    places[0::2] *= half_width
    places[1::2] *= half_height
    return torch.cat([places, torch.stack([contrast, *scores])])


def half_coarse_row(height: int, width: int) -> int:
    """Half a row of the small copy, in whole rows of views of this size."""
    return round(math.sqrt(height * width / _SMALL) / 2 - 0.1)


def _corners(grey: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Each cell's best corner (Shi-Tomasi): its contrast, and its patch's top and left."""
    smooth = texture.box_filter(grey, 3, 3)
    across, down = (slope[0] for slope in torch.gradient(smooth, dim=(3, 2)))
    moments = torch.stack([across * across, down * down, across * down])
    xx, yy, xy = texture.box_filter(moments, 5, 5)
    weaker = ((xx + yy) - torch.hypot(xx - yy, 2 * xy)).clamp(min=0) / 2
    edge = _PATCH // 2
    weaker = weaker[:, edge:-edge, edge:-edge]
    best, index = F.max_pool2d(weaker, _CELL, ceil_mode=True, return_indices=True)
    index = index.flatten()
    return best.flatten().sqrt(), (index // weaker.shape[2], index % weaker.shape[2])


def _search(
    pair: Tensor, corners: tuple[Tensor, Tensor]
) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor, Tensor]:
    """The best patch of the right view for each corner, and `CornerMatches`' three correlations."""
    own, offered = texture.unit_patches(pair, _PATCH)
    scores = F.linear(own[corners], offered.flatten(0, 1)).unflatten(1, offered.shape[:2])
    by_row = scores.amax(2)
    score, row = by_row.max(1)
    column = scores[torch.arange(len(row), device=row.device), row].argmax(1)
    rows = torch.arange(by_row.shape[1], device=row.device)
    other_rows = by_row.masked_fill((rows - row[:, None]).abs() <= 2, -1).amax(1)
    return (row, column), score, other_rows, by_row.gather(1, corners[0][:, None])[:, 0]


def _refined(pair: Tensor, here: Tensor, there: Tensor) -> Tensor:
    """`there`, `[N, 2]`, moved to fit `here`'s patch with subpixel accuracy (Lucas-Kanade)."""
    side = _REFINED_PATCH + 2
    steps = torch.arange(side, device=pair.device) - side // 2
    pixel = torch.cat([steps.new_full((1,), 2 / n, dtype=pair.dtype) for n in pair.shape[:1:-1]])
    window = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).flatten(0, 1) * pixel

    def patches(view: Tensor, centres: Tensor) -> Tensor:
        grid = (centres[:, None] + window)[None]
        values = F.grid_sample(view[None], grid, padding_mode="border", align_corners=False)[0, 0]
        values = F.normalize(values - values.mean(1, keepdim=True), eps=side * texture.FLAT)
        return values.view(-1, side, side)

    wanted = patches(pair[0], here)
    across = wanted[:, 1:-1, 2:] - wanted[:, 1:-1, :-2]
    down = wanted[:, 2:, 1:-1] - wanted[:, :-2, 1:-1]
    slopes = torch.stack([across, down], 1).flatten(2) / 2
    slopes = slopes - slopes.mean(2, keepdim=True)
    xx, xy, _, yy = (slopes @ slopes.mT).flatten(1).unbind(1)
    xx, yy = xx + 1e-3, yy + 1e-3
    inverse = torch.stack([yy, -xy, -xy, xx], 1) / (xx * yy - xy * xy)[:, None]
    solver = inverse.view(-1, 2, 2) @ slopes
    for _ in range(2):
        error = (wanted - patches(pair[1], there))[:, 1:-1, 1:-1].flatten(1)
        there = there + (solver @ error[..., None])[..., 0].clamp(-1.5, 1.5) * pixel
    return there
