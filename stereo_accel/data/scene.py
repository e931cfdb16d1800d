"""One stereo pair, with whatever ground truth its dataset has, and batches of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from stereo_accel.kernels.runtime.private import collate_map


@dataclass(frozen=True)
class Scene:
    """A pair of views, and maps that describe the left one.

    `DataLoader` stacks scenes of one size into one `Scene`, whose `name` is a list and whose
    tensors have a batch axis in front.

    Args:
        name: The scene's name in reports and errors.
        left: RGB floats in [0, 1], `[3, H, W]`.
        right: The same.
        disparity: In pixels, `[H, W]`, NaN where it is unknown.
        non_occluded: `[H, W]`, true where the right view sees the same point.
        foreground: `[H, W]`, true on KITTI 2015's moving objects.
    """

    name: str
    left: Tensor
    right: Tensor
    disparity: Tensor | None = None
    non_occluded: Tensor | None = None
    foreground: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("left", "right", "disparity"):
            if isinstance(getattr(self, name), np.ndarray):
                raise TypeError(f"{name} must be a tensor, with any channels first, got an array")

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "Scene":
        """The scene with its tensors on `device`."""
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Scene":
        """What `DataLoader(pin_memory=True)` calls."""
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Scene":
        changed: dict[str, Any] = {
            name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, **changed)


class RandomCrops(Sequence[Scene]):
    """A random window of each scene, so that scenes of any sizes can share a batch.

    Args:
        scenes: Any sequence of `Scene`s.
        size: The windows' height and width. Their positions come from PyTorch's generator.
    """

    def __init__(self, scenes: Sequence[Scene], size: tuple[int, int]) -> None:
        if len(size) != 2 or min(size) < 1:
            raise ValueError(f"size must be a positive height and width, got {size}")
        self.scenes, self.size = scenes, size

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return RandomCrops(self.scenes[index], self.size)
        scene, (height, width) = self.scenes[index], self.size
        spare = scene.left.shape[-2] - height, scene.left.shape[-1] - width
        if min(spare) < 0:
            raise ValueError(
                f"scene {scene.name} is {tuple(scene.left.shape[-2:])}, "
                f"too small for a crop of {self.size}"
            )
        top, start = (int(torch.randint(each + 1, ())) for each in spare)
        return scene._map(lambda tensor: tensor[..., top : top + height, start : start + width])


def _collate(scenes: list[Scene], **_: Any) -> Scene:
    """A scene without disparity gets NaN, and a mask is kept only if every scene has it."""
    if len(sizes := {tuple(scene.left.shape[-2:]) for scene in scenes}) > 1:
        raise ValueError(
            f"scenes of the sizes {sorted(sizes)} cannot share a batch: "
            "wrap the dataset in stereo_accel.data.RandomCrops"
        )
    if any(scene.disparity is not None for scene in scenes):
        unknown = torch.full(sizes.pop(), torch.nan)
        scenes = [replace(s, disparity=unknown) if s.disparity is None else s for s in scenes]
    columns = {field.name: [getattr(s, field.name) for s in scenes] for field in fields(Scene)}
    whole = {name: column for name, column in columns.items() if all(v is not None for v in column)}
    return Scene(**{name: default_collate(column) for name, column in whole.items()})


collate_map[Scene] = _collate
