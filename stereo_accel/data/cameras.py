"""Random augmentations that imitate real cameras. Pairs are `[2, 3, H, W]` in [0, 1]."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

_GREY_PROBABILITY = 0.15


def recolour(pair: Tensor, rng: Generator) -> Tensor:
    """The same hue, saturation, exposure and contrast for both views. Some pairs turn grey."""
    saturation = 0.0 if rng.random() < _GREY_PROBABILITY else 2 ** rng.uniform(-1.3, 0.7)
    mixing = saturation * np.eye(3)[rng.permutation(3)] + (1 - saturation) / 3
    tint = (saturation > 0) * rng.uniform(-0.5, 0.5, (3, 1)) * rng.random() ** 2
    mixing *= 2 ** (rng.uniform(-0.4, 0.6) + tint)
    mixed = (torch.from_numpy(mixing).float() @ pair.flatten(2)).view_as(pair)
    return mixed.add_(rng.uniform(-0.15, 0.05) * float(mixed.mean())).clamp_(0, 1)


def sharpen(pair: Tensor, rng: Generator) -> Tensor:
    """Unsharp masking, as most cameras apply."""
    blurred = F.avg_pool2d(pair, 3, 1, 1, count_include_pad=False)
    return torch.lerp(pair, blurred, -rng.uniform(0, 1)).clamp_(0, 1)


def expose_unequally(pair: Tensor, stops: float, rng: Generator) -> Tensor:
    """Give each view its own gain, white balance and tone curve, up to about `stops` apart."""
    gain = rng.uniform(-0.5, 0.5, (2, 1, 1, 1))
    if not _is_grey(pair):
        gain = gain + rng.uniform(-0.1, 0.1, (2, 3, 1, 1))
    curve = rng.uniform(-0.25, 0.25, (2, 1, 1, 1))
    gains, gammas = (torch.from_numpy(2 ** (stops * each)).float() for each in (gain, curve))
    return (pair**gammas * gains).clamp_(0, 1)


def light_unequally(pair: Tensor, rng: Generator) -> Tensor:
    """Move the lamp between the views: one of them gets broad shading and shadows of its own."""
    cells = rng.integers(2, 7, 2) * np.array([1, 2])
    coarse = torch.from_numpy(rng.standard_normal((2, 1, *cells), np.float32))
    shading, shadow = F.interpolate(coarse, pair.shape[-2:], mode="bicubic")
    shadow = torch.sigmoid((shadow - 0.5) * 2 ** rng.uniform(2, 6))
    light = torch.ones_like(pair[:, :1])
    light[rng.integers(2)] = 2 ** (rng.uniform(0, 0.5) * shading - rng.uniform(0, 1.3) * shadow)
    return (pair * light).clamp_(0, 1)


def add_noise(pair: Tensor, deviation: float, rng: Generator) -> Tensor:
    """Sensor noise, independent in the two views, and anything from grey to fully coloured."""
    noise = torch.from_numpy(rng.standard_normal(pair.shape, np.float32))
    colour = 0.0 if _is_grey(pair) else rng.random()
    noise = colour * noise + (1 - colour) * noise[:, :1]
    return pair.add(noise, alpha=deviation).clamp_(0, 1)


def misalign(pair: Tensor, rows: float, rng: Generator) -> Tensor:
    """Move and roll the right view, so that its rows are up to `rows` off the left view's."""
    height, width = pair.shape[-2:]
    left_end, right_end = rng.uniform(-rows, rows, 2) * 2 / height
    motion = [[1, 0, 0], [(right_end - left_end) / 2, 1, (right_end + left_end) / 2]]
    grid = F.affine_grid(torch.tensor([motion]).float(), [1, 3, height, width], align_corners=False)
    right = F.grid_sample(pair[1:], grid, "bicubic", "border", align_corners=False)
    return torch.cat([pair[:1], right.clamp_(0, 1)])


def _is_grey(pair: Tensor) -> bool:
    return torch.allclose(pair[:, :1, ::8, ::8], pair[:, 1:, ::8, ::8], atol=1e-5)
