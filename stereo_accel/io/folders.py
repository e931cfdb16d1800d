"""Finds the pictures in folders, and matches left views with right views."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from stereo_accel.io.decoding import frames
from stereo_accel.io.files import PathLike, join_first

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".jps", ".mpo", ".pgm", ".png"}
    | {".pnm", ".pns", ".ppm", ".tif", ".tiff", ".webp"}
)
# Metadata files that are common beside images, and are skipped without a warning.
_SIDECARS = frozenset(
    {".csv", ".db", ".ini", ".json", ".lbl", ".log", ".md", ".txt", ".xml", ".xmp", ".yaml", ".yml"}
)
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")

Pairs = list[tuple[Path, Path]]


def list_images(folder: PathLike) -> list[Path]:
    """The sorted paths of the pictures directly in a folder, by their suffix or else content.

    A warning names whatever is skipped and could be or hold an image: files in other
    formats, hidden pictures and subfolders.

    Args:
        folder: Where to look.

    Example:
        >>> sa.io.write_image("shots/a.png", torch.rand(3, 4, 6))
        >>> [path.name for path in sa.io.list_images("shots")]
        ['a.png']
    """
    images, skipped = [], []
    for path in sorted(Path(folder).iterdir()):
        suffix = path.suffix.lower()
        if path.name.startswith("."):
            if not path.name.startswith(("._", ".partial-")) and _is_picture(path):
                skipped.append(f"{path.name} (hidden)")
        elif path.is_dir():
            if any(inner.suffix.lower() in IMAGE_SUFFIXES for inner in path.rglob("*")):
                skipped.append(f"{path.name} (a folder)")
        elif suffix in IMAGE_SUFFIXES or (suffix not in _SIDECARS and _is_picture(path)):
            images.append(path)
        elif suffix not in _SIDECARS:
            skipped.append(f"{path.name} (not in a supported format)")
    if skipped:
        warnings.warn(f"in {folder}, skipping {join_first(skipped, 10)}", stacklevel=2)
    return images


def _is_picture(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with frames(path):
            return True
    except (ValueError, OSError):
        return False


def pair_folders(left_dir: PathLike, right_dir: PathLike) -> Pairs:
    """The sorted paths of each left image and the right image of the same name.

    Suffixes may differ, and so may a left/right marker: a word, as in `7_left.png`, or one letter,
    as in `NLB_0042.jpg` and `NRB_0042.jpg`. Files are never matched by position, where one that is
    missing would shift all the rest. An image with no partner is an error.

    Args:
        left_dir: The folder of left views.
        right_dir: The folder of right views.

    Example:
        >>> sa.io.write_image("eye0/NLB_7.png", torch.rand(3, 4, 6))
        >>> sa.io.write_image("eye1/NRB_7.png", torch.rand(3, 4, 6))
        >>> [(left.name, right.name) for left, right in sa.io.pair_folders("eye0", "eye1")]
        [('NLB_7.png', 'NRB_7.png')]
    """
    if Path(left_dir).samefile(right_dir):
        raise ValueError(f"the left and right views need a folder each, got {left_dir} for both")
    lefts, rights = require_images(left_dir), require_images(right_dir)
    namings: list[Callable[[Path], Iterable[str]]] = [
        lambda path: [path.name],
        lambda path: [path.stem],
        lambda path: [_SIDE.sub("", path.stem.lower())],
    ]
    attempts = [_link(lefts, rights, name, name) for name in namings]
    attempts.append(_link(lefts, rights, _right_view_names, lambda path: [path.stem.lower()]))
    # One folder may hold the names of several cameras.
    attempts.append(sorted(set(attempts[-2] + attempts[-1])))
    for pairs in attempts:
        if not _pairing_problem(pairs, lefts + rights):
            return pairs
    problem = _pairing_problem(attempts[-1], lefts + rights)
    raise ValueError(f"{left_dir} and {right_dir} do not pair up: {problem}")


def pair_within(folder: PathLike) -> Sequence[tuple[Path, Path | None]]:
    """The pairs in one folder: by left/right markers if any names have them, or one per file."""
    images = require_images(folder)
    pairs = _link(images, images, _right_view_names, lambda path: [path.stem.lower()])
    if not pairs:
        return [(path, None) for path in images]
    if problem := _pairing_problem(pairs, images):
        raise ValueError(f"the left and right views in {folder} do not pair up: {problem}")
    return pairs


def require_images(folder: PathLike) -> list[Path]:
    if images := list_images(folder):
        return images
    raise ValueError(f"{folder} holds no images")


def _right_view_names(left: Path) -> Iterable[str]:
    """Its stem with any one L changed to R, or "left" to "right"."""
    stem = left.stem.lower()
    for mark, other in ("l", "r"), ("left", "right"):
        for found in re.finditer(mark, stem):
            yield stem[: found.start()] + other + stem[found.end() :]


def _link(
    lefts: list[Path],
    rights: list[Path],
    left_names: Callable[[Path], Iterable[str]],
    right_names: Callable[[Path], Iterable[str]],
) -> Pairs:
    named: dict[str, list[Path]] = {}
    for right in rights:
        for name in right_names(right):
            named.setdefault(name, []).append(right)
    return [(a, b) for a in lefts for name in left_names(a) for b in named.get(name, ())]


def _pairing_problem(pairs: Pairs, images: list[Path]) -> str | None:
    """Why `pairs` does not use each image exactly once."""
    uses = Counter(path for pair in pairs for path in pair)
    if alone := [path for path in images if not uses[path]]:
        return f"no partner of the same name for {join_first(alone, 3)}"
    if crowded := next((path for path in images if uses[path] > 1), None):
        rivals = sorted({path for pair in pairs if crowded in pair for path in pair})
        return f"{join_first(rivals, 4)} could be paired in more than one way"
    return None
