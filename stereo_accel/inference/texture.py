"""Grey, downscaled and filtered copies of views, for comparing them without a network."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Less contrast than this is the rounding of 8 bits, and is not scaled up to be compared.
FLAT = 0.25 / 255
_DIMMEST = 1 / 32


def downscaled(images: Tensor, pixels: float) -> Tensor:
    """`[B, C, H, W]` images with at most about that many pixels each, in the same proportions."""
    height, width = images.shape[2:]
    scale = math.sqrt(pixels / (height * width))
    if scale >= 1:
        return images
    size = max(round(height * scale), min(height, 16)), max(round(width * scale), min(width, 16))
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def is_grey(views: Tensor) -> bool:
    return not views.stride(1) or torch.equal(views[:, 1:], views[:, :-1])


def grey_pair(left: Tensor, right: Tensor, pixels: float) -> Tensor:
    """`[2B, 1, h, w]`: the left views and then the right ones, grey and downscaled."""
    planes = ((view[:, :1] + view[:, 1:2]).add_(view[:, 2:]).div_(3) for view in (left, right))
    return torch.cat([downscaled(plane, pixels) for plane in planes])


def peak_normalised(images: Tensor) -> Tensor:
    """Each image scaled to reach white, so that a dim one's texture is not taken for noise."""
    return images / images.amax((1, 2, 3), keepdim=True).clamp(min=_DIMMEST)


def box_filter(images: Tensor, rows: int, columns: int) -> Tensor:
    """Each pixel's mean over a window with odd sides, clipped at the image's edges."""
    for window in (rows, 1), (1, columns):
        if window != (1, 1):
            padding = window[0] // 2, window[1] // 2
            images = F.avg_pool2d(images, window, 1, padding, count_include_pad=False)
    return images


def high_pass(images: Tensor) -> Tensor:
    """A high-pass filter. Otherwise all smoothly shaded surfaces would correlate."""
    return images - box_filter(images, 5, 5)


def unit_patches(images: Tensor, side: int, row_step: int = 1, flat: float = FLAT) -> Tensor:
    """`[B, rows, columns, side²]` patches of grey images, whose dot products are correlations."""
    patches = images[:, 0].unfold(1, side, row_step).unfold(2, side, 1)
    return F.normalize(patches.flatten(-2), dim=-1, eps=side * flat)
