"""Results that another program has written, found by the names of their scenes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stereo_accel import io
from stereo_accel.data import Scene
from stereo_accel.io.disparity import SUFFIXES
from stereo_accel.io.files import PathLike
from stereo_accel.io.folders import IMAGE_SUFFIXES

_VIEWS = (
    ("left/{}", "right/{}"),
    ("{}_L", "{}_R"),
    ("{}_left", "{}_right"),
    ("{}/left", "{}/right"),
    ("{}/sr0", "{}/sr1"),
)
_MAPS = ("{}", "disp_0/{}", "{}/disp0", "{}_disp", "{}_disparity")


class SavedResults:
    """A folder of results, to score instead of running a model.

    Files are found by the scene's name, such as `NAME.pfm`, or `NAME_L.png` and `NAME_R.png`.
    The manual's page on evaluation lists every pattern.

    Args:
        folder: Where the files are.
        scale: For super-resolution, the upscaling factor.
        results_scale: What stored disparities are divided by to give pixels, or -1 if they are
            negated. By default it is 256 for a 16-bit PNG and 1 for floats.

    Example:
        >>> sa.io.write_disparity("maps/wall.pfm", torch.full((8, 8), 3.0))
        >>> wall = sa.data.Scene("wall", *torch.rand(2, 3, 8, 8), torch.full((8, 8), 2.0))
        >>> saved = sa.evaluation.SavedResults("maps")
        >>> sa.evaluation.evaluate_disparity([wall], saved)["results"]["model"]["EPE"]
        1.0
    """

    def __init__(
        self, folder: PathLike, scale: int | None = None, *, results_scale: float | None = None
    ) -> None:
        self.folder, self.scale, self.results_scale = Path(folder), scale, results_scale
        if not self.folder.is_dir():
            raise FileNotFoundError(f"{folder} is not a folder of results")
        self._files: dict[str, list[Path]] = defaultdict(list)
        for path in sorted([*self.folder.glob("*"), *self.folder.glob("*/*")]):
            if path.is_file():
                name = path.relative_to(self.folder).with_suffix("").as_posix()
                self._files[name.casefold()].append(path)

    def describe(self) -> dict[str, Any]:
        """The report's description of the results."""
        return {"results": str(self.folder)}

    def views(self, scene: Scene, size: Sequence[int]) -> Tensor:
        """The scene's restored `[2, 3, H, W]` pair, cropped to `size` as its truth is."""
        paths = [
            self._find(scene, patterns, IMAGE_SUFFIXES) for patterns in zip(*_VIEWS, strict=True)
        ]
        pair = torch.stack(io.read_pair(paths[0], paths[1]))
        if pair.shape[-2:] != scene.left.shape[-2:]:
            _check_size(paths[0], pair, size)
        return pair[..., : size[0], : size[1]]

    def disparity(self, scene: Scene) -> Tensor:
        """The scene's `[H, W]` map, with NaN where the program gave no value."""
        path = self._find(scene, _MAPS, SUFFIXES)
        disparity = io.read_disparity(path, self.results_scale)
        _check_size(path, disparity, scene.left.shape[-2:])
        if disparity.isnan().all():
            raise ValueError(f"{path} has no valid pixel")
        return disparity

    def _find(self, scene: Scene, patterns: Sequence[str], suffixes: Collection[str]) -> Path:
        for name in filter(None, (scene.name, scene.name.partition("-")[2])):
            found = [
                path
                for pattern in patterns
                for path in self._files.get(pattern.format(name).casefold(), ())
                if path.suffix.lower() in suffixes
            ]
            if len(found) > 1 and suffixes is SUFFIXES:
                # Beside a map of floats, a PNG is a preview or a rounded copy.
                found = [path for path in found if path.suffix.lower() != ".png"] or found
            if len(found) > 1:
                raise ValueError(f"its result could be {found[0]} or {found[1]}: remove one")
            if found:
                return found[0]
        wanted = " or ".join(f"{pattern.format(scene.name)}.*" for pattern in patterns)
        raise ValueError(f"{self.folder} has no result for it: expected {wanted}")


def _check_size(path: Path, result: Tensor, size: Sequence[int]) -> None:
    height, width = result.shape[-2:]
    if (height, width) != tuple(size):
        raise ValueError(f"{path} is {width}x{height}, and the truth is {size[1]}x{size[0]}")
