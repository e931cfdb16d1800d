"""Keeps decoded scenes in memory-mapped files, because decoding is slower than a training step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from stereo_accel.data.scene import Scene
from stereo_accel.io import atomic_write
from stereo_accel.io.pictures import OVERSHOOT


class UnreadableSceneError(ValueError):
    """A scene's file is damaged or missing. The message names it."""


def read_scene(scenes: Sequence[Scene], index: int) -> Scene:
    try:
        return scenes[index]
    except (OSError, ValueError) as error:
        raise UnreadableSceneError(str(error)) from error


class Decoded(NamedTuple):
    views: np.ndarray
    """`[2, 3, H, W]` uint8, or uint16 if the scene has more levels. White is the largest value."""
    disparity: np.ndarray | None


@dataclass(frozen=True)
class DecodedScenes:
    """Scenes as arrays. Every process that shares `folder` shares the files and their pages.

    A scene is cached only if a whole dataset of scenes of its size would fit in `budget` bytes.
    """

    scenes: Sequence[Scene]
    folder: Path | None
    budget: float
    with_disparity: bool

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> Decoded:
        if self.folder is None:
            return self._decode(index)
        views_file, disparity_file = (self.folder / f"{index}-{k}.npy" for k in Decoded._fields)
        if views_file.exists():
            disparity = np.load(disparity_file, mmap_mode="r") if self.with_disparity else None
            return Decoded(np.load(views_file, mmap_mode="r"), disparity)
        decoded = self._decode(index)
        # The views' file shows that an entry is complete, so it is written last.
        arrays = {disparity_file: decoded.disparity, views_file: decoded.views}
        files = {path: array for path, array in arrays.items() if array is not None}
        if sum(array.nbytes for array in files.values()) * len(self) <= self.budget:
            with suppress(OSError):  # a full disk: the scene is decoded again next time
                for path, array in files.items():
                    with atomic_write(path) as temporary:
                        np.save(temporary, array)
        return decoded

    def _decode(self, index: int) -> Decoded:
        scene = read_scene(self.scenes, index)
        both = torch.stack([scene.left, scene.right])
        low, high = (end.item() for end in both.aminmax())
        if not -OVERSHOOT <= low <= high <= 1 + OVERSHOOT:
            raise ValueError(
                f"scene {scene.name} must hold floats in [0, 1], got {low:g} to {high:g}"
            )
        views = _as_integers(both)
        if not self.with_disparity:
            return Decoded(views, None)
        if scene.disparity is None:
            raise ValueError(f"scene {scene.name} has no ground-truth disparity to learn from")
        return Decoded(views, scene.disparity.numpy())


def _as_integers(views: torch.Tensor) -> np.ndarray:
    """uint8 if that is lossless, and otherwise uint16. `views` is overwritten."""
    levels = views.float().clamp_(0, 1).mul_(255).numpy()
    whole = np.rint(levels)
    if np.abs(levels - whole).max() < 0.5 / 257:
        return whole.astype(np.uint8)
    return np.rint(levels * 257).astype(np.uint16)
