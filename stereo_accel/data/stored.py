"""Scenes that stay on disk until they are indexed."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from stereo_accel import io
from stereo_accel.data.scene import Scene
from stereo_accel.io.files import join_first

Maps = dict[str, tuple[Path, Callable[[Path], Tensor]]]
"""A file and its reader for each of `Scene`'s maps."""


@dataclass(frozen=True)
class SceneFiles:
    """The paths of one scene's files."""

    name: str
    left: Path
    right: Path
    maps: Maps = field(default_factory=dict)

    def read(self) -> Scene:
        left, right = io.read_pair(self.left, self.right)
        maps = {}
        for kind, (path, reader) in self.maps.items():
            maps[kind] = reader(path)
            if maps[kind].shape != left.shape[1:]:
                raise ValueError(
                    f"{path} has size {tuple(maps[kind].shape)}, "
                    f"but {self.left} has {tuple(left.shape[1:])}"
                )
        return Scene(self.name, left, right, **maps)


@dataclass(frozen=True, eq=False, repr=False)
class StoredScenes(Sequence[Scene]):
    """What `open_dataset` returns for a folder."""

    files: list[SceneFiles]
    name: str

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return StoredScenes(self.files[index], self.name)
        return self.files[index].read()


def with_truth(scenes: Sequence[Scene]) -> Sequence[Scene]:
    """Leave out the scenes that have no true disparity, as some of Middlebury's do not.

    Args:
        scenes: What `open_dataset` returns, or a list. Any other sequence is returned as it is,
            because checking it would mean loading every scene.

    Returns:
        The remaining scenes. A warning names the others. If none remains, this raises an error.

    Example:
        >>> len(sa.data.with_truth([sa.data.Scene("a", *torch.rand(2, 3, 4, 6), torch.ones(4, 6))]))
        1
    """
    kept: Sequence[Scene]
    if isinstance(scenes, StoredScenes):
        lacking = [each.name for each in scenes.files if "disparity" not in each.maps]
        kept = StoredScenes([e for e in scenes.files if "disparity" in e.maps], scenes.name)
    elif isinstance(scenes, list | tuple):
        lacking = [each.name for each in scenes if each.disparity is None]
        kept = [each for each in scenes if each.disparity is not None]
    else:
        return scenes
    if not lacking:
        return scenes
    names = join_first(lacking, 3)
    if not kept:
        raise ValueError(f"there is no ground-truth disparity for any scene: {names}")
    warnings.warn(f"leaving out scenes with no ground-truth disparity: {names}", stacklevel=2)
    return kept
