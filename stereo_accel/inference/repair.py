"""Limits a model's change to a JPEG image to the part that reduces its error.

The true image lay within half a quantisation step of each stored coefficient, so no coefficient
moves further than that. And a trial measures the model: tiles of the view are compressed again with
the same settings, which gives inputs with a known truth. The change in each frequency band is
then scaled by the weight that minimised the error there, so a bad model changes nothing.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stereo_accel.inference.compression import as_floats, compress, detect, from_blocks, to_blocks
from stereo_accel.io.pictures import Compression
from stereo_accel.io.views import InputFormat

# The size of a tile, in cells of 16 pixels, the largest block that JPEG has.
_CELL, _TILE = 16, (6, 8)
_MIN_SIDE = 2 * _CELL
# The trial costs about a tenth of the model's run on the whole pair.
_PIXELS_PER_TILE, _MIN_TILES, _MAX_TILES = 64_000, 4, 16
# How many are searched for traces of JPEG compression, on the CPU.
_TILES_SEARCHED = 6
# A smaller fall in squared error than this fraction, about 0.1 dB, may be chance.
_MIN_GAIN = 0.02
# The mean luma step from about quality 94 up.
_FINE_STEP = 8
# Above this fraction, the view was already compressed more coarsely on the same block grid.
_MAX_RECOMPRESSED = 0.01
# Four bands of frequencies for luma, and four for both kinds of chroma.
_RINGS = np.digitize(np.add.outer(range(8), range(8)).ravel(), [1, 3, 6])
_BANDS = torch.from_numpy(np.stack([_RINGS, _RINGS + 4, _RINGS + 4]))
_MEMBERS = as_floats(np.eye(8))[_BANDS]

Model = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Repair:
    """The largest change to each DCT coefficient, and the weight of that change: `[3, 64]`."""

    limits: Tensor
    weights: Tensor
    origin: tuple[int, int] = (0, 0)

    def apply(self, view: Tensor, output: Tensor) -> Tensor:
        """`view` moved towards `output`: `[..., 3, H, W]` in [0, 1], cut at multiples of 8."""
        return self.add_changes(view, self.changes(view, output))

    def add_changes(self, view: Tensor, changes: Tensor) -> Tensor:
        kept = changes * self.weights.to(view.device)[:, None, None]
        # Pure black and white are mostly true, but too rare in the trial's images to show it.
        free = (view.amax(-3, keepdim=True) > 0) & (view.amin(-3, keepdim=True) < 1)
        return torch.addcmul(view, from_blocks(kept, view.shape[-2:], self.origin), free)

    def changes(self, view: Tensor, output: Tensor) -> Tensor:
        limits = self.limits.to(view.device)[:, None, None] / 255
        return to_blocks(output.clamp(0, 1) - view, self.origin).clamp_(-limits, limits)


def plan_repairs(
    views: Sequence[Tensor], kinds: Sequence[InputFormat], model: Model, device: torch.device
) -> list[Repair | None]:
    """A repair for each of two `[3, H, W]` views, or None where it is best left as it is.

    `model` maps two batches on `device` to `[2, B, 3, H, W]`.
    """
    if min(views[0].shape[1:]) < _MIN_SIDE:
        return [None, None]
    windows = _detailed_windows(views)
    tiles = [torch.stack([view[:, *window] for window in windows]) for view in views]
    compressions = list(map(_compression, tiles, kinds))
    if not any(compressions):
        return [None, None]
    truths = [_trial_images(each.to(device)) for each in tiles]
    inputs = [
        compress(255 * truth, jpeg) / 255 if jpeg else truth
        for truth, jpeg in zip(truths, compressions, strict=True)
    ]
    trials = zip(compressions, truths, inputs, model(*inputs), strict=True)
    return [_fit_repair(jpeg, *trial) if jpeg else None for jpeg, *trial in trials]


def _compression(tiles: Tensor, kind: InputFormat) -> Compression | None:
    tiles = tiles[:: math.ceil(len(tiles) / _TILES_SEARCHED)].cpu()
    jpeg = kind.compression or detect(_as_8_bit(tiles, kind.format.white))
    if jpeg is None or _is_a_pattern(tiles, jpeg):
        return None
    return None if _recompressed_fraction(tiles, jpeg) > _MAX_RECOMPRESSED else jpeg


def _detailed_windows(views: Sequence[Tensor]) -> list[tuple[slice, slice]]:
    """Tiles from all over the pair, sampled in proportion to detail, as JPEG's error is."""
    greens = torch.stack([view[1, ::4] for view in views])
    slopes = greens.diff(dim=2, append=greens[..., -1:]).abs_().sum(0, keepdim=True)
    detail = avg_pool2d(slopes, (_CELL // 4, _CELL))[0].cpu().numpy()
    spans = []
    for side, limit in zip(views[0].shape[1:], _TILE, strict=True):
        cells = side // _CELL
        size = cells if cells < 1.5 * limit else limit
        starts = np.linspace(0, cells - size, math.ceil(cells / size), dtype=int).tolist()
        spans.append([slice(start, start + size) for start in starts])
    windows = list(itertools.product(*spans))
    weights = np.array([detail[window].mean() for window in windows]) + 1e-6
    count = min(max(views[0][0].numel() // _PIXELS_PER_TILE, _MIN_TILES), _MAX_TILES)
    draws = (np.arange(count) + 0.5) / count * weights.sum()
    chosen = [windows[index] for index in np.unique(np.searchsorted(weights.cumsum(), draws))]
    return [
        (slice(_CELL * rows.start, _CELL * rows.stop), slice(_CELL * cols.start, _CELL * cols.stop))
        for rows, cols in chosen
    ]


def _as_8_bit(tiles: Tensor, white: int) -> Tensor:
    """From 0 to 255, whether 8-bit values were widened by scaling them or by shifting them."""
    scaled, shifted = tiles * 255, tiles * (256 * white / (white + 1))
    return min(scaled, shifted, key=lambda levels: (levels - levels.round()).abs().mean().item())


def _trial_images(tiles: Tensor) -> Tensor:
    """Stand-ins for the uncompressed image: each tile at half size, and then a crop of each tile.

    The first kind has the fine detail that compression removed, and so is a little too sharp. The
    second, cut across the old blocks, lacks it, and so is a little too soft.
    """
    sharp = avg_pool2d(tiles[..., 1:-1, 1:-1], 2, padding=1, count_include_pad=False)
    height, width = sharp.shape[2:]
    top, left = height // 2 // 8 * 8 + 3, width // 2 // 8 * 8 + 5
    soft = tiles[..., top : top + height, left : left + width]
    return (torch.cat([sharp, soft]).clamp(0, 1) * 255).round() / 255


def _fit_repair(jpeg: Compression, truth: Tensor, given: Tensor, output: Tensor) -> Repair | None:
    """The best weights for the sharp trial images, reduced until the soft ones gain too."""
    limits = np.full((3, 64), np.inf)
    limits[0] = jpeg.luma.ravel() / 2
    if jpeg.chroma is not None and jpeg.subsampling == (1, 1):
        limits[1:] = jpeg.chroma.ravel() / 2
    whole = Repair(as_floats(limits).to(truth.device), truth.new_ones(3, 64))
    changes, errors = whole.changes(given, output), (given - truth).square().reshape(2, -1).mean(1)
    sharp, soft = map(_fit_weights, changes.chunk(2), to_blocks(truth - given).chunk(2))
    safe = torch.minimum(sharp, soft)

    def gains(weights: Tensor) -> Tensor:
        """How much the error of each kind of trial image falls, once the result is rounded."""
        result = replace(whole, weights=weights[_BANDS]).add_changes(given, changes).clamp_(0, 1)
        misses = result.mul_(255).round_().div_(255).sub_(truth)
        return errors - misses.square_().reshape(2, -1).mean(1)

    safe_gain = gains(safe)
    least = torch.maximum(safe_gain / 2, _MIN_GAIN * errors)
    # With fine steps little is lost but subsampled colour, which only the sharp kind shows.
    stronger = (sharp, (sharp + safe) / 2) if jpeg.luma.mean() > _FINE_STEP else ()
    for weights in (*stronger, safe):
        if ((safe_gain if weights is safe else gains(weights)) > least).all():
            return replace(whole, weights=weights[_BANDS], origin=jpeg.origin)
    return None


def _is_a_pattern(tiles: Tensor, jpeg: Compression) -> bool:
    """Whether its edges keep to a few places in the blocks, as a drawn chessboard's do.

    In the trial's images they fall elsewhere, so the trial says nothing about such a view.
    """
    steps = as_floats(jpeg.luma.ravel())
    on, off = (
        (to_blocks(255 * tiles, origin)[:, 0].flatten(0, 2) / steps).round()
        for origin in (jpeg.origin, (jpeg.origin[0] + 3, jpeg.origin[1] + 3))
    )
    edges_on, edges_off = ((blocks[:, 1:].abs() > 1).sum(1) for blocks in (on, off))
    if edges_off.float().mean() > 4 * edges_on.float().mean() + 0.1:
        return True
    busy = on[edges_on > 1].numpy()
    return len({block.tobytes() for block in busy.astype(int)}) < len(busy) / 4


def _recompressed_fraction(tiles: Tensor, jpeg: Compression) -> float:
    """The fraction of coefficients in histogram peaks away from 0, a sign of double compression.

    Saving that again with finer steps loses almost nothing, which the trial cannot show.
    """
    blocks = to_blocks(255 * tiles, jpeg.origin)[:, 0].flatten(0, 2)[:, 1:]
    levels = (blocks / as_floats(jpeg.luma.ravel()[1:])).abs_().round_().clamp_(max=64).long()
    counts = torch.zeros(65, 63).scatter_add_(0, levels, torch.ones_like(blocks))[1:-1]
    fewest = counts.cummin(0).values
    # A count may exceed an earlier one by chance, by a few times its own deviation.
    rises = (counts - fewest - 3 * (counts + fewest).sqrt()).clamp_(min=0)
    return (rises.sum() / counts.sum().clamp(min=1)).item()


def _fit_weights(changes: Tensor, needed: Tensor) -> Tensor:
    """Each band's least-squares weight, minus its standard error.

    A weight increases the error only above twice the optimum, so the estimate may be rough.
    """
    agreement, size = (
        torch.einsum("ncyxf,cfb->nyxb", changes * other, _MEMBERS.to(changes.device)).flatten(0, 2)
        for other in (needed, changes)
    )
    total = size.sum(0) + 1e-12
    best = agreement.sum(0) / total
    return (best - (agreement - best * size).norm(dim=0) / total).clamp(0, 1)
