"""Removes from a pair what would mislead matching: a Bayer mosaic, blank borders, low contrast."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.inference.texture import is_grey

# The fraction of fine detail that alternates steadily from column to column. In photographs it is
# a few percent.
_MOSAIC_FRACTION = 0.15
# How far a border's colour may be from its fill: at the image's edge, and further in, where noise
# and JPEG's ringing disturb it. Both are fractions of the image's mean distance from that colour.
_AT_EDGE, _FURTHER_IN = 1 / 48, 1 / 8
_VIDEO_BLACK = 16 / 255
# A view with less content is an object on a plain background, whose outline helps matching.
_MIN_CONTENT = 0.4
_SAMPLED_ROWS, _SAMPLED_COLUMNS, _OUTLIERS, _MIN_GAIN = 32, 256, 0.002, 2
# Stretching must not turn noise or banding into texture. These limit the differences between
# neighbouring pixels afterwards: their lowest quartile, and the smallest that is not zero.
_MAX_QUARTILE_STEP, _MAX_SMALLEST_STEP = 2 / 255, 4 / 255


def is_mosaic(views: Tensor) -> bool:
    """Whether the middle of `[B, 3, H, W]` views is grey, and patterned like a raw Bayer frame."""
    top, left = (max(side // 2 - 128, 0) for side in views.shape[2:])
    middle = views[..., top : top + 256, left : left + 256]
    if not is_grey(middle):
        return False
    detail = F.pad(middle[:, 0].diff(2), (1, 1))
    detail[..., ::2] *= -1
    # Even and odd rows hold different colours, so they are averaged apart.
    rows = torch.stack([detail[:, :-1:2], detail[:, 1::2]])
    steady, whole = F.avg_pool2d(rows, (8, 32)).square(), F.avg_pool2d(rows.square(), (8, 32))
    return bool((steady / (whole + (1 / 255) ** 2 * middle.amax() ** 2)).mean() > _MOSAIC_FRACTION)


def luminance_of_mosaic(views: Tensor) -> Tensor:
    """`(R + 2G + B) / 4` at each pixel, whichever way the Bayer pattern is laid."""
    padded = F.pad(views[:, :1], (1, 1, 1, 1), "reflect")
    return F.avg_pool2d(F.avg_pool2d(padded, 2, 1), 2, 1).expand_as(views)


def without_borders(views: Tensor) -> tuple[Tensor, Tensor | None]:
    """The views with their blank borders filled in, and a `[B, H, W]` mask of those if any.

    Rectification leaves such borders. Their edges would match each other at a false disparity.
    """
    fill = torch.stack([_fill_colour(view) for view in views])[..., None]
    mean = (views[..., ::8, ::8] - fill).abs().mean((1, 2, 3))[:, None]
    rim = torch.cat([views[..., [0, -1], :].flatten(2), views[..., [0, -1]].flatten(2)], 2)
    if ((rim - fill[..., 0]).abs().mean(1) <= _AT_EDGE * mean).float().mean(1).max() < 0.02:
        return views, None
    from scipy import ndimage

    blanks = ((views - fill).abs_().mean(1) <= _FURTHER_IN * mean[..., None]).cpu().numpy()
    borders = np.zeros_like(blanks)
    for turns in range(4):
        blank, border = (np.rot90(each, turns, (1, 2)) for each in (blanks, borders))
        border |= _along_top(blank)
    borders = ndimage.maximum_filter(borders, (1, 3, 3))  # resampling darkens one more pixel
    views = views.clone()
    for view, border, blank in zip(views, borders, blanks, strict=True):
        if border.any() and 1 - (border | blank).mean() > _MIN_CONTENT:
            nearest = ndimage.distance_transform_edt(border, None, False, return_indices=True)
            rows, columns = torch.from_numpy(nearest[:, border])
            view[:, torch.from_numpy(border)] = view[:, rows, columns]
    return views, torch.from_numpy(borders)


def _fill_colour(view: Tensor) -> Tensor:
    """The `[3, 1]` colour that the view's border would have: black, unless another frames it.

    A white sky or a sign is flat too, but does not reach from the top edge to the bottom one.
    """
    edges = view[:, 0], view[:, -1], view[..., 0], view[..., -1]
    rim = torch.cat(edges, 1)
    colour = rim[:, rim.mean(0).mode().indices, None]
    flat = top, bottom, left, right = [(edge == colour).all(0).float() for edge in edges]
    if (colour - _VIDEO_BLACK).abs().max() < 1 / 255 and max(map(torch.mean, flat)) > 0.5:
        return colour
    in_corners = left[[0, -1]].all() and right[[0, -1]].all()
    frames = in_corners or left.all() or right.all() or min(top.mean(), bottom.mean()) > 0.5
    height, width = view.shape[1:]
    middle = view[:, height // 4 : -height // 4 : 4, width // 4 : -width // 4 : 4].flatten(1)
    is_background = (middle == colour).all(0).float().mean() > 0.1
    return colour if frames and not is_background else torch.zeros_like(colour)


def _along_top(blank: np.ndarray) -> np.ndarray:
    """The blank pixels joined to the top edge, if they reach a corner or cover most of the edge.

    A dark object in the scene, such as a sign, touches only a part of the edge.
    """
    edge, unbroken = blank[:, :1], np.logical_and.accumulate
    from_corners = unbroken(edge, 2) | unbroken(edge[..., ::-1], 2)[..., ::-1]
    return unbroken(blank, 1) & (from_corners | (edge.mean(2, keepdims=True) > 0.5))


def stretch_contrast(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Two `[B, 3, H, W]` batches, with each pair that uses under half of [0, 1] rescaled to it.

    The bundled weights learnt from well-exposed photographs. Haze, a sensor's black level or one
    hot pixel leaves the data in a small part of its range.
    """
    down, across = left.shape[2] // _SAMPLED_ROWS + 1, left.shape[3] // _SAMPLED_COLUMNS + 1
    rows = [view[:, :, ::down].unfold(3, 2, across) for view in (left, right)]
    maps = [_gain_and_shift(neighbours) for neighbours in torch.cat(rows, 1).cpu().numpy()]
    if all(gain == 1 for gain, _ in maps):
        return left, right
    gains, shifts = left.new_tensor(maps).T[..., None, None, None]
    return (left * gains).add_(shifts).clamp_(0, 1), (right * gains).add_(shifts).clamp_(0, 1)


def _gain_and_shift(neighbours: np.ndarray) -> tuple[float, float]:
    """`neighbours` is `[..., 2]`: samples, each with the next one along its row."""
    low, high = np.quantile(neighbours[..., 0], [_OUTLIERS, 1 - _OUTLIERS]).tolist()
    if not 0 < _MIN_GAIN * (high - low) <= 1:
        return 1, 0
    steps = np.abs(np.diff(neighbours[((neighbours >= low) & (neighbours <= high)).all(-1)]))
    if not steps.any():
        return 1, 0
    quiet, least = np.quantile(steps, 0.25), steps[steps > 0].min()
    gain = 1 / max(high - low, quiet / _MAX_QUARTILE_STEP, least / _MAX_SMALLEST_STEP)
    return (float(gain), float(1 - gain * (low + high)) / 2) if gain >= _MIN_GAIN else (1, 0)
