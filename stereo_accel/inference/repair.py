"""Keeps, of a model's change to a JPEG, only what makes it better.

The true image lay within half a quantisation step of each stored coefficient, so no coefficient
moves further than that. And a trial measures the model: tiles of the view are compressed again with
the same settings, which gives inputs with a known truth. Each frequency band then keeps the share
of the change that reduced the error there, so bad weights change nothing.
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
from stereo_accel.io.views import InputKind

# The size of a tile, in cells of 16 pixels, the largest block that JPEG has.
_CELL, _TILE = 16, (6, 8)
_MIN_SIDE = 2 * _CELL
# The trial costs about a tenth of the model's run on the whole pair.
_PIXELS_PER_TILE, _FEWEST_TILES, _MOST_TILES = 64_000, 4, 16
# How many are searched for traces of JPEG compression, on the CPU.
_TILES_SEARCHED = 6
# A smaller fall in squared error than this share, about 0.1 dB, may be chance.
_LEAST_GAIN = 0.02
# The mean luma step from about quality 94 up.
_FINE_STEP = 8
# Above this, a view was a JPEG with coarser steps before, on the same blocks.
_MOST_RECOMPRESSED = 0.01
# Four bands of frequencies for luma, and four for both kinds of chroma.
_RINGS = np.digitize(np.add.outer(range(8), range(8)).ravel(), [1, 3, 6])
_BANDS = torch.from_numpy(np.stack([_RINGS, _RINGS + 4, _RINGS + 4]))
_MEMBERS = as_floats(np.eye(8))[_BANDS]

Model = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Repair:
    """How far each coefficient may move, and the share of its move that is kept: `[3, 64]`."""

    limits: Tensor
    shares: Tensor
    origin: tuple[int, int] = (0, 0)

    def apply(self, view: Tensor, output: Tensor) -> Tensor:
        """`view` moved towards `output`: `[..., 3, H, W]` in [0, 1], cut at multiples of 8."""
        return self.moved(view, self.moves(view, output))

    def moved(self, view: Tensor, moves: Tensor) -> Tensor:
        kept = moves * self.shares.to(view.device)[:, None, None]
        # Pure black and white are mostly true, but too rare in the trial's images to show it.
        free = (view.amax(-3, keepdim=True) > 0) & (view.amin(-3, keepdim=True) < 1)
        return torch.addcmul(view, from_blocks(kept, view.shape[-2:], self.origin), free)

    def moves(self, view: Tensor, output: Tensor) -> Tensor:
        limits = self.limits.to(view.device)[:, None, None] / 255
        return to_blocks(output.clamp(0, 1) - view, self.origin).clamp_(-limits, limits)


def plan_repairs(
    views: Sequence[Tensor], kinds: Sequence[InputKind], model: Model, device: torch.device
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
        compress(255 * truth, how) / 255 if how else truth
        for truth, how in zip(truths, compressions, strict=True)
    ]
    trials = zip(compressions, truths, inputs, model(*inputs), strict=True)
    return [_fit_repair(how, *trial) if how else None for how, *trial in trials]


def _compression(tiles: Tensor, kind: InputKind) -> Compression | None:
    tiles = tiles[:: math.ceil(len(tiles) / _TILES_SEARCHED)].cpu()
    how = kind.compression or detect(_as_levels(tiles, kind.format.white))
    if how is None or _is_a_pattern(tiles, how):
        return None
    return None if _recompressed_share(tiles, how) > _MOST_RECOMPRESSED else how


def _detailed_windows(views: Sequence[Tensor]) -> list[tuple[slice, slice]]:
    """Tiles from all over the pair, drawn in proportion to detail, which is where error is."""
    greens = torch.stack([view[1, ::4] for view in views])
    slopes = greens.diff(dim=2, append=greens[..., -1:]).abs_().sum(0, keepdim=True)
    detail = avg_pool2d(slopes, (_CELL // 4, _CELL))[0].cpu().numpy()
    spans = []
    for side, most in zip(views[0].shape[1:], _TILE, strict=True):
        cells = side // _CELL
        size = cells if cells < 1.5 * most else most
        starts = np.linspace(0, cells - size, math.ceil(cells / size), dtype=int).tolist()
        spans.append([slice(start, start + size) for start in starts])
    windows = list(itertools.product(*spans))
    weights = np.array([detail[window].mean() for window in windows]) + 1e-6
    count = min(max(views[0][0].numel() // _PIXELS_PER_TILE, _FEWEST_TILES), _MOST_TILES)
    draws = (np.arange(count) + 0.5) / count * weights.sum()
    chosen = [windows[index] for index in np.unique(np.searchsorted(weights.cumsum(), draws))]
    return [
        (slice(_CELL * rows.start, _CELL * rows.stop), slice(_CELL * cols.start, _CELL * cols.stop))
        for rows, cols in chosen
    ]


def _as_levels(tiles: Tensor, white: int) -> Tensor:
    """From 0 to 255, whether 8-bit values were widened by scaling them or by shifting them."""
    scaled, shifted = tiles * 255, tiles * (256 * white / (white + 1))
    return min(scaled, shifted, key=lambda levels: (levels - levels.round()).abs().mean().item())


def _trial_images(tiles: Tensor) -> Tensor:
    """Substitutes for the original: each tile at half size, and then a crop of each tile.

    The first kind has the fine detail that compression removed, and so is a little too sharp. The
    second, cut across the old blocks, lacks it, and so is a little too soft.
    """
    sharp = avg_pool2d(tiles[..., 1:-1, 1:-1], 2, padding=1, count_include_pad=False)
    height, width = sharp.shape[2:]
    top, left = height // 2 // 8 * 8 + 3, width // 2 // 8 * 8 + 5
    soft = tiles[..., top : top + height, left : left + width]
    return (torch.cat([sharp, soft]).clamp(0, 1) * 255).round() / 255


def _fit_repair(how: Compression, truth: Tensor, given: Tensor, output: Tensor) -> Repair | None:
    """The best shares for the sharp trial images, reduced until the soft ones gain too."""
    limits = np.full((3, 64), np.inf)
    limits[0] = how.luma.ravel() / 2
    if how.chroma is not None and how.subsampling == (1, 1):
        limits[1:] = how.chroma.ravel() / 2
    whole = Repair(as_floats(limits).to(truth.device), truth.new_ones(3, 64))
    moves, errors = whole.moves(given, output), (given - truth).square().reshape(2, -1).mean(1)
    sharp, soft = map(_safe_shares, moves.chunk(2), to_blocks(truth - given).chunk(2))
    careful = torch.minimum(sharp, soft)

    def gains(shares: Tensor) -> Tensor:
        """How much the error of each kind of trial image falls, once the result is rounded."""
        result = replace(whole, shares=shares[_BANDS]).moved(given, moves).clamp_(0, 1)
        misses = result.mul_(255).round_().div_(255).sub_(truth)
        return errors - misses.square_().reshape(2, -1).mean(1)

    assured = gains(careful)
    least = torch.maximum(assured / 2, _LEAST_GAIN * errors)
    # With fine steps little is lost but subsampled colour, which only the sharp kind shows.
    bolder = (sharp, (sharp + careful) / 2) if how.luma.mean() > _FINE_STEP else ()
    for shares in (*bolder, careful):
        if ((assured if shares is careful else gains(shares)) > least).all():
            return replace(whole, shares=shares[_BANDS], origin=how.origin)
    return None


def _is_a_pattern(tiles: Tensor, how: Compression) -> bool:
    """Whether its edges keep to a few places in the blocks, as a drawn chessboard's do.

    In the trial's images they fall elsewhere, so the trial says nothing about such a view.
    """
    steps = as_floats(how.luma.ravel())
    on, off = (
        (to_blocks(255 * tiles, origin)[:, 0].flatten(0, 2) / steps).round()
        for origin in (how.origin, (how.origin[0] + 3, how.origin[1] + 3))
    )
    edges_on, edges_off = ((blocks[:, 1:].abs() > 1).sum(1) for blocks in (on, off))
    if edges_off.float().mean() > 4 * edges_on.float().mean() + 0.1:
        return True
    busy = on[edges_on > 1].numpy()
    return len({block.tobytes() for block in busy.astype(int)}) < len(busy) / 4


def _recompressed_share(tiles: Tensor, how: Compression) -> float:
    """The share of coefficients commoner than smaller ones, which only an older JPEG causes.

    Saving that again with finer steps loses almost nothing, which the trial cannot show.
    """
    blocks = to_blocks(255 * tiles, how.origin)[:, 0].flatten(0, 2)[:, 1:]
    levels = (blocks / as_floats(how.luma.ravel()[1:])).abs_().round_().clamp_(max=64).long()
    counts = torch.zeros(65, 63).scatter_add_(0, levels, torch.ones_like(blocks))[1:-1]
    fewest = counts.cummin(0).values
    # A count may exceed an earlier one by chance, by a few times its own deviation.
    rises = (counts - fewest - 3 * (counts + fewest).sqrt()).clamp_(min=0)
    return (rises.sum() / counts.sum().clamp(min=1)).item()


def _safe_shares(moves: Tensor, needed: Tensor) -> Tensor:
    """Each band's least-squares share, less its standard error.

    A share does harm only at over twice the best one, which leaves room for the trial to be wrong.
    """
    agreement, size = (
        torch.einsum("ncyxf,cfb->nyxb", moves * other, _MEMBERS.to(moves.device)).flatten(0, 2)
        for other in (needed, moves)
    )
    total = size.sum(0) + 1e-12
    best = agreement.sum(0) / total
    return (best - (agreement - best * size).norm(dim=0) / total).clamp(0, 1)
