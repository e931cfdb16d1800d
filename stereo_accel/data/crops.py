"""Cuts random, augmented training crops from scenes. Pairs are `[2, 3, H, W]`."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from stereo_accel.data import cameras, degrade
from stereo_accel.data.decoded import Decoded

Sample = dict[str, Tensor]
"""`left` and `right` for the model, and the `target` for its output.

A restoration crop from a scene with truth also has the `disparity` of its input.
"""

_JPEG_BLOCK = 16
_BICUBIC_RADIUS = 2


@dataclass(frozen=True)
class UpscalingCrops:
    """Low-resolution crops of `size`, with the high-resolution pair as the target."""

    size: tuple[int, int]
    scale: int
    wide: bool = False

    def __call__(self, scene: Decoded, rng: Generator) -> Sample:
        # With a margin, the crop is the same as if it were cut from the whole downscaled image.
        margin = min(_BICUBIC_RADIUS, _spare_pixels(scene, self.size, self.scale) // 2)
        height, width = ((side + 2 * margin) * self.scale for side in self.size)
        pair, disparity = _clean_pair(scene, height, width, self.wide, rng)
        inside = (..., slice(margin, margin + self.size[0]), slice(margin, margin + self.size[1]))
        left, right = degrade.downscale(pair, self.scale)[inside]
        target = F.pad(pair, [-margin * self.scale] * 4)
        sample = {"left": left, "right": right, "target": target}
        if disparity is not None:
            sample["disparity"] = F.avg_pool2d(disparity[None], self.scale)[0][inside] / self.scale
        return sample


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
        margin = min(_JPEG_BLOCK, _spare_pixels(scene, self.size, 1))
        pair, disparity = _clean_pair(scene, height + margin, width + margin, self.wide, rng)
        quality = int(rng.choice(self.qualities))
        top, start = rng.integers(max(margin, 1), size=2)
        window = (..., slice(top, top + height), slice(start, start + width))
        left, right = pair
        if quality < 100:
            chroma: degrade.Chroma = "4:4:4" if self.wide and rng.random() < 0.2 else "4:2:0"
            left, right = (degrade.jpeg(view, quality, chroma)[0] for view in pair)
        sample = {"left": left[window], "right": right[window], "target": pair[window]}
        return sample if disparity is None else sample | {"disparity": disparity[window]}


@dataclass(frozen=True)
class DisparityCrops:
    """Crops of `size` with the left view's disparity.

    Wide augmentation slides the right crop sideways, which moves the scene's disparities to a
    random place inside `disparities`, so every scene can be trained with a narrow, cheap range.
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
        zoom = self.size[1] / (columns.stop - columns.start)
        shift = self._shift(truth[rows, columns], zoom, rng) if self.wide else 0
        pair, disparity = _cut(scene, rows, columns, shift, self.size)
        assert disparity is not None
        if self.wide:
            if rng.random() < 0.1:
                pair, disparity = pair.flip(-2), disparity.flip(-2)
            pair = _unequal_cameras(pair, rng)
        return {"left": pair[0], "right": pair[1], "target": disparity}

    def _shift(self, disparity: np.ndarray, zoom: float, rng: Generator) -> int:
        known = _known_values(disparity)
        if known.size == 0:
            return 0
        lowest, highest = self.disparities
        limits = known.min() - (lowest + 3) / zoom, known.max() - (highest - 4) / zoom
        return round(rng.uniform(min(limits), max(limits)))


def _spare_pixels(scene: Decoded, size: tuple[int, int], scale: int) -> int:
    """How much larger the scene is than the crop. A wider margin would blur the target."""
    sides = zip(scene.views.shape[-2:], size, strict=True)
    return max(min(whole // scale - side for whole, side in sides), 0)


def _clean_pair(
    scene: Decoded, height: int, width: int, wide: bool, rng: Generator
) -> tuple[Tensor, Tensor | None]:
    """A pair to restore, and its disparity if the scene has one.

    With a known disparity, the right crop is shifted so that it shows the left crop's content.
    """
    shrink = 2 ** rng.random() if wide and rng.random() < 0.5 else 1.0
    # Flat regions teach little, so wide augmentation takes the most detailed of three windows.
    windows = [_window(scene, height, width, shrink, rng) for _ in range(3 if wide else 1)]
    rows, columns = max(windows, key=lambda window: _detail(scene.views[0, 1][window]))
    shift = 0
    if (
        scene.disparity is not None
        and (known := _known_values(scene.disparity[rows, columns])).size
    ):
        shift = round(np.median(known) + rng.uniform(-1, 1) * (columns.stop - columns.start) / 8)
    pair, disparity = _cut(scene, rows, columns, shift, (height, width))
    if rng.random() < 0.5:
        pair, disparity = pair.flip(-2), None if disparity is None else disparity.flip(-2)
    if rng.random() < 0.5:
        # Mirroring swaps the views, unless there is a disparity map, which belongs to the first.
        pair = pair.flip(0, -1) if disparity is None else pair.flip(-1)
        disparity = None if disparity is None else -disparity.flip(-1)
    if not wide:
        return pair[:, rng.permutation(3)], disparity
    pair = cameras.recolour(pair, rng)
    if rng.random() < 0.1:
        pair = cameras.misalign(pair, 1.0, rng)
    if rng.random() < 0.3:
        pair = cameras.expose_unequally(pair, 0.3 * rng.random(), rng)
    # The noise is part of the target: a model should keep the grain of a clean photograph.
    if rng.random() < 0.4:
        pair = cameras.add_noise(pair, 0.015 * rng.random() ** 2, rng)
    if rng.random() < 0.25:
        pair = cameras.sharpen(pair, rng)
    return degrade.to_bytes(pair) / 255 if scene.views.itemsize == 1 else pair, disparity


def _cut(
    scene: Decoded, rows: slice, columns: slice, shift: int, size: tuple[int, int]
) -> tuple[Tensor, Tensor | None]:
    """Cut a window and its disparity, and resize both. The right view's is `shift` further left."""
    shift = min(max(shift, columns.stop - scene.views.shape[-1]), columns.start)
    shifted = slice(columns.start - shift, columns.stop - shift)
    views = np.stack([scene.views[0, :, rows, columns], scene.views[1, :, rows, shifted]])
    pair = _resize(views, size)
    if scene.disparity is None:
        return pair, None
    disparity = torch.tensor(scene.disparity[rows, columns])[None, None]
    disparity = F.interpolate(disparity, size, mode="nearest-exact")[0, 0]
    return pair, (disparity - shift) * (size[1] / views.shape[-1])


def _known_values(disparity: np.ndarray) -> np.ndarray:
    cells = disparity[::4, ::4]
    return cells[np.isfinite(cells)]


def _unequal_cameras(pair: Tensor, rng: Generator) -> Tensor:
    pair = cameras.recolour(pair, rng)
    if rng.random() < 0.3:
        pair = cameras.misalign(pair, 1.2, rng)
    if rng.random() < 0.25:
        pair = cameras.light_unequally(pair, rng)
    pair = cameras.expose_unequally(pair, 1.5 * rng.random() ** 3, rng)
    pair = cameras.add_noise(pair, 0.03 * rng.random() ** 3, rng)
    return cameras.sharpen(pair, rng) if rng.random() < 0.2 else pair


def _detail(plane: np.ndarray) -> float:
    return float(np.square(np.diff(plane[::2, ::2].astype(np.float32))).mean())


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
    # PyTorch can resize uint8 images, but not uint16 ones.
    pair = torch.from_numpy(np.array(views, None if views.itemsize == 1 else np.float32, order="C"))
    if pair.shape[-2:] != size:
        pair = F.interpolate(pair, size, mode="bicubic", antialias=True)
    return (pair.contiguous() / np.iinfo(views.dtype).max).clamp_(0, 1)
