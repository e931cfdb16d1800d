"""Cuts random, augmented training crops from scenes. Pairs are `[2, 3, H, W]`."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from stereo_accel.data import degrade
from stereo_accel.data.decoded import Decoded

Sample = dict[str, Tensor]
"""`left` and `right` for the model, and the `target` for its output."""

_JPEG_BLOCK = 16
_BICUBIC_REACH = 2


@dataclass(frozen=True)
class UpscalingCrops:
    """Low-resolution crops of `size`, with the pair that they were shrunk from."""

    size: tuple[int, int]
    scale: int
    wide: bool = False

    def __call__(self, scene: Decoded, rng: Generator) -> Sample:
        # With a margin, the crop is what cutting it from the whole shrunken image would give.
        margin = _BICUBIC_REACH
        height, width = ((side + 2 * margin) * self.scale for side in self.size)
        pair = _clean_pair(scene, height, width, self.wide, rng)
        low = degrade.downscale(pair, self.scale)[..., margin:-margin, margin:-margin]
        margin *= self.scale
        return {
            "left": low[0],
            "right": low[1],
            "target": pair[..., margin:-margin, margin:-margin],
        }


@dataclass(frozen=True)
class JpegCrops:
    """Compressed crops of `size`, at any offset to JPEG's blocks, with their originals.

    Quality 100 stands for no compression, which teaches a model to leave a clean image alone.
    """

    size: tuple[int, int]
    qualities: tuple[int, ...]
    wide: bool = False

    def __call__(self, scene: Decoded, rng: Generator) -> Sample:
        height, width = self.size
        pair = _clean_pair(scene, height + _JPEG_BLOCK, width + _JPEG_BLOCK, self.wide, rng)
        quality = int(rng.choice(self.qualities))
        top, start = rng.integers(_JPEG_BLOCK, size=2)
        window = (..., slice(top, top + height), slice(start, start + width))
        left, right = pair if quality == 100 else (degrade.jpeg(view, quality)[0] for view in pair)
        return {"left": left[window], "right": right[window], "target": pair[window]}


@dataclass(frozen=True)
class DisparityCrops:
    """Crops of `size` with the left view's disparity.

    Wide augmentation slides the right crop sideways, which moves the scene's disparities to a
    random place inside `disparities`: a narrow, cheap range then serves every scene.
    """

    size: tuple[int, int]
    disparities: tuple[int, int]
    wide: bool = False

    def __call__(self, scene: Decoded, rng: Generator) -> Sample:
        assert scene.disparity is not None
        shrink = 2 ** rng.uniform(-0.25, 0.6) if self.wide else 1.0
        # Most of the error lies at depth edges, so wide augmentation favours crops that have them.
        tries = int(rng.integers(1, 5)) if self.wide else 1
        windows = [_window(scene, *self.size, shrink, rng) for _ in range(tries)]
        truth = scene.disparity
        rows, columns = max(windows, key=lambda window: _depth_edges(truth[window]))
        disparity = torch.tensor(truth[rows, columns])
        zoom = self.size[1] / disparity.shape[1]
        shift = self._shift(disparity, zoom, rng) if self.wide else 0
        shift = min(max(shift, columns.stop - scene.views.shape[-1]), columns.start)
        shifted = slice(columns.start - shift, columns.stop - shift)
        views = np.stack([scene.views[0, :, rows, columns], scene.views[1, :, rows, shifted]])
        pair = _resize(views, self.size)
        disparity = F.interpolate(disparity[None, None], self.size, mode="nearest-exact")[0, 0]
        disparity = (disparity - shift) * zoom
        if self.wide:
            if rng.random() < 0.25:
                pair, disparity = pair.flip(-2), disparity.flip(-2)
            pair = _unmatch_cameras(_recolour(pair, rng), rng)
        return {"left": pair[0], "right": pair[1], "target": disparity}

    def _shift(self, disparity: Tensor, zoom: float, rng: Generator) -> int:
        known = disparity[::4, ::4].numpy()
        known = known[np.isfinite(known)]
        if known.size == 0:
            return 0
        lowest, highest = self.disparities
        limits = known.min() - (lowest + 3) / zoom, known.max() - (highest - 4) / zoom
        return round(rng.uniform(min(limits), max(limits)))


def _clean_pair(scene: Decoded, height: int, width: int, wide: bool, rng: Generator) -> Tensor:
    shrink = 2 ** rng.random() if wide and rng.random() < 0.5 else 1.0
    # A plain wall teaches a restorer little, so wide augmentation takes the busiest of three.
    windows = [_window(scene, height, width, shrink, rng) for _ in range(3 if wide else 1)]
    crops = [scene.views[:, :, rows, columns] for rows, columns in windows]
    views = max(crops, key=_busyness) if wide else crops[0]
    if rng.random() < 0.5:
        views = views[:, :, ::-1]
    if rng.random() < 0.5:
        views = views[::-1, :, :, ::-1]  # mirrored, the right camera is on the left
    pair = _resize(views[:, rng.permutation(3)], (height, width))
    return degrade.to_bytes(_recolour(pair, rng)) / 255 if wide else pair


def _busyness(views: np.ndarray) -> float:
    return float(np.square(np.diff(views[0, 1, ::2, ::2].astype(np.float32))).mean())


def _depth_edges(disparity: np.ndarray) -> float:
    cells = disparity[::4, ::4]
    return sum(float(np.nansum(np.abs(np.diff(cells, axis=axis)).clip(0, 12))) for axis in (0, 1))


def _window(
    scene: Decoded, height: int, width: int, shrink: float, rng: Generator
) -> tuple[slice, slice]:
    """A random window `shrink` times the crop's size, or as large a one as the scene holds."""
    full_height, full_width = scene.views.shape[-2:]
    shrink = min(shrink, full_height / height, full_width / width)
    height, width = (max(math.floor(side * shrink), 1) for side in (height, width))
    top, start = (
        int(rng.integers(full_height - height + 1)),
        int(rng.integers(full_width - width + 1)),
    )
    return slice(top, top + height), slice(start, start + width)


def _resize(views: np.ndarray, size: tuple[int, int]) -> Tensor:
    pair = torch.from_numpy(np.array(views, order="C"))
    if pair.shape[-2:] != size:
        pair = F.interpolate(pair, size, mode="bicubic", antialias=True)
    return pair.contiguous() / 255


def _recolour(pair: Tensor, rng: Generator) -> Tensor:
    """The same random hue, saturation, exposure and contrast for both views."""
    saturation = 0.0 if rng.random() < 0.05 else 2 ** rng.uniform(-0.7, 0.8)
    mixing = saturation * np.eye(3)[rng.permutation(3)] + (1 - saturation) / 3
    mixing *= 2 ** (rng.uniform(-0.4, 0.6) + min(saturation, 1) * rng.uniform(-0.15, 0.15, (3, 1)))
    mixed = (torch.from_numpy(mixing).float() @ pair.flatten(2)).view_as(pair)
    return mixed.add_(rng.uniform(-0.15, 0.05) * float(mixed.mean())).clamp_(0, 1)


def _unmatch_cameras(pair: Tensor, rng: Generator) -> Tensor:
    """Give each view its own gain, black level and noise."""
    spread = 0.15 * rng.random() ** 2
    gain = 1 + spread * (rng.uniform(-1, 1, (2, 1, 1, 1)) + rng.uniform(-0.3, 0.3, (2, 3, 1, 1)))
    black = spread * rng.uniform(-0.2, 0.2, (2, 1, 1, 1))
    noise = (rng.random(pair.shape, np.float32) - 0.5) * (0.04 * rng.random() ** 2)
    return torch.from_numpy(pair.numpy() * gain + black + noise).float().clamp_(0, 1)
