"""Rates each pixel of a disparity map by checking it against the views, whichever model made it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stereo_accel.inference.texture import box_filter, grey_pair, peak_normalised

TRUSTED = 0.5

# Larger views are compared in a smaller copy, where texture stands out from blur and noise.
_PIXELS, _WIDEST = 1_000_000, 4096
_NOISE = 0.5 / 255
# The least correlation that is trusted, in a pixel's own window and in a wider one. A network that
# picks the best match in pure noise sometimes reaches the first, but seldom both.
_WINDOW, _AGREEMENT = 11, 0.2
_WIDER, _WIDER_AGREEMENT = 21, 0.15
# A pixel whose disparity is this much below a neighbour's needs a higher correlation.
_JUMP, _AGREEMENT_BEHIND = 4, 0.55
# Texture repeats if a window correlates with another on its rows this well, and with at least this
# fraction of the correlation that it has with its match. A window is a row of cells.
_REPEAT, _REPEAT_RATIO = 0.7, 0.9
_CELL_ROWS, _CELL_COLUMNS, _CELLS = 16, 8, 6


class Confidence(nn.Module):
    """Never waits for a value from the GPU, so it can be captured in a CUDA graph."""

    def forward(self, left: Tensor, right: Tensor, found: Tensor, range_length: int) -> Tensor:
        """`[B, H, W]` in [0, 1], for `found`'s disparities and the network's probabilities."""
        (disparity, probability), size = found, found.shape[2:]
        pixels = min(_PIXELS, _WIDEST**2 * size[0] / size[1])
        first, second = peak_normalised(grey_pair(left, right, pixels)).chunk(2)
        scale = first.shape[3] / size[1]
        shifts = F.interpolate(disparity[:, None], first.shape[2:], mode="nearest-exact") * scale
        # Only texture that varies along the rows can determine a disparity.
        texture = box_filter(torch.cat([first, _warped(second, shifts)]), 3, 1)
        texture -= box_filter(texture, 1, 7)
        agreement, repeats = (
            F.interpolate(each, size, mode="bilinear")[:, 0]
            for each in (_agreement(texture, shifts), _repeats(texture, range_length * scale))
        )
        confidence = torch.minimum(agreement, probability.pow(3))
        return confidence.mul_(_visible(disparity, confidence >= TRUSTED) & (repeats == 0))


def _warped(right: Tensor, shifts: Tensor) -> Tensor:
    width = right.shape[3]
    places = (torch.arange(width, device=right.device) - shifts).clamp_(0, width - 1)
    before = places.long().clamp_(0, width - 2)
    return torch.lerp(right.gather(3, before), right.gather(3, before + 1), places - before)


def _agreement(texture: Tensor, shifts: Tensor) -> Tensor:
    """How well the left texture matches the warped right one, scaled so that 0.5 is trusted."""
    # Each pixel has the same weight, or a strong edge would decide for the blank area beside it.
    texture = texture * (box_filter(texture.square(), 3, 3) + _NOISE**2).rsqrt_()
    near = box_filter(torch.mul(*texture.chunk(2)), _WINDOW, _WINDOW)
    wider = box_filter(near, _WIDER, _WIDER)
    # Just behind an edge, part of the window's agreement comes from the nearer surface.
    nearest = F.max_pool2d(shifts, (_WINDOW, 1), 1, (_WINDOW // 2, 0))
    nearest = F.max_pool2d(nearest, (1, _WINDOW), 1, (0, _WINDOW // 2))
    needed = torch.where(nearest > shifts + _JUMP, _AGREEMENT_BEHIND, _AGREEMENT)
    odds = torch.minimum(near / needed, wider / _WIDER_AGREEMENT).clamp_(min=0)
    return odds / (1 + odds)


def _repeats(texture: Tensor, reach: float) -> Tensor:
    """1 for each cell in a window whose texture repeats within `reach` pixels along the rows.

    There, a disparity that is a whole period off matches as well as the true one.
    """
    (height, width), window = texture.shape[2:], _CELLS * _CELL_COLUMNS
    tops = torch.arange(0, height, _CELL_ROWS, device=texture.device).clamp(max=height - _CELL_ROWS)
    rows = tops[:, None] + torch.arange(_CELL_ROWS, device=texture.device)
    left, right = F.pad(texture[:, 0, rows], (0, max(window - width, 0))).chunk(2)
    energy, right_energy, product = (
        F.avg_pool1d(each.mean(2), window, 1) for each in (left * left, right * right, left * right)
    )
    own = (product / (energy * right_energy).sqrt().clamp(min=1e-12))[..., ::_CELL_COLUMNS]

    cells = left.unfold(3, _CELL_COLUMNS, 1).transpose(2, 3).flatten(3)
    products = cells[:, :, ::_CELL_COLUMNS] @ cells.mT
    count, places = own.shape[2], energy.shape[2]
    sums = sum(
        products[:, :, n : n + count, n * _CELL_COLUMNS :][..., :places] for n in range(_CELLS)
    )
    energies = energy[..., ::_CELL_COLUMNS, None] + energy[..., None, :] + _NOISE**2
    correlations = sums / (energies * (_CELL_ROWS * window / 2))
    x = torch.arange(places, device=texture.device)
    gaps = (x[::_CELL_COLUMNS, None] - x).abs()
    rival = correlations.masked_fill_((gaps < _CELL_COLUMNS) | (gaps >= reach), 0).amax(3)
    repeats = (rival > (_REPEAT_RATIO * own).clamp(min=_REPEAT)).float()
    return F.max_pool1d(F.pad(repeats, (_CELLS - 1, _CELLS - 1)), _CELLS, 1)[:, None]


def _visible(disparity: Tensor, trusted: Tensor) -> Tensor:
    """Where the match is inside the right view, and no trusted pixel further right covers it."""
    width = disparity.shape[2]
    places = torch.arange(width, device=disparity.device) - disparity
    covered_from = places.masked_fill(~trusted, torch.inf).flip(2).cummin(2).values.flip(2)
    visible = (places > -0.5) & (places < width - 0.5)
    visible[..., :-2] &= covered_from[..., 2:] > places[..., :-2] + 0.5
    return visible
