"""Matches the images in a folder of left views with those in a folder of right views."""

import re
from collections.abc import Callable
from pathlib import Path

from stereo_accel.io.files import PathLike

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".pnm", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")


def list_images(folder: PathLike) -> list[Path]:
    """The image files directly in `folder`, sorted, without hidden ones."""
    return sorted(
        path
        for path in Path(folder).iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
        if not path.is_dir()
    )


def pair_folders(left_dir: PathLike, right_dir: PathLike) -> list[tuple[Path, Path]]:
    """Each left image with the right image of the same name.

    Suffixes may differ, and so may a mark of the side, as in `7_L.png` and `7_R.png`. Files are
    never matched by position, where one that is missing would shift all the rest.
    """
    if Path(left_dir).samefile(right_dir):
        raise ValueError(f"the left and right views need a folder each, got {left_dir} for both")
    lefts, rights = list_images(left_dir), list_images(right_dir)
    for folder, images in ((left_dir, lefts), (right_dir, rights)):
        if not images:
            raise ValueError(f"{folder} holds no images")
    namings: list[Callable[[Path], str]] = [
        lambda path: path.name,
        lambda path: path.stem,
        lambda path: _SIDE.sub("", path.stem.lower()),
    ]
    for name in namings:
        partners = {name(path): path for path in rights}
        left_names = {name(path) for path in lefts}
        if left_names == partners.keys() and len(lefts) == len(rights) == len(partners):
            return [(path, partners[name(path)]) for path in lefts]
    raise ValueError(
        f"{left_dir} and {right_dir} do not pair up: {_mismatch(lefts, rights, namings[-1])}"
    )


def _mismatch(lefts: list[Path], rights: list[Path], name: Callable[[Path], str]) -> str:
    shared = set(map(name, lefts)) & set(map(name, rights))
    if alone := [str(path) for path in lefts + rights if name(path) not in shared]:
        more = f" and {len(alone) - 3} more" if len(alone) > 3 else ""
        return f"no partner of the same name for {', '.join(alone[:3])}{more}"
    groups = ([path for path in lefts + rights if name(path) == key] for key in sorted(shared))
    crowded = next(group for group in groups if len(group) > 2)
    return f"{', '.join(map(str, crowded))} could be paired in more than one way"
