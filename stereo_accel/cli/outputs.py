"""Checks output paths before any work is done, so that no file is overwritten by mistake."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def check_outputs(outputs: Sequence[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse outputs that are inputs, that share a name, or that exist unless `overwrite`."""
    # Compare inodes, since links and case-insensitive disks give one file several names.
    protected = {_identity(path): path for path in inputs}
    for path in filter(Path.exists, outputs):
        if source := protected.get(_identity(path)):
            raise ValueError(f"{path} would overwrite the input {source}: choose another -o")
    names = set()
    for path in outputs:
        if str(path).casefold() in names:
            raise ValueError(f"two results would both be named {path}: rename one of their inputs")
        names.add(str(path).casefold())
        if path.is_dir():
            raise ValueError(f"{path} is a folder, and the result is a file")
        if path.exists() and not overwrite:
            raise ValueError(f"{path} already exists: choose another -o, or pass --overwrite")
        folder = next(folder for folder in path.absolute().parents if folder.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"{path} cannot be written: {folder} is not a writable folder")


def check_suffix(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"-o must end in {' or '.join(suffixes)}, got {path}")


def checked_output(given: Path | None, overwrite: bool, stem: str, *suffixes: str) -> Path:
    """A file with the first suffix, which may have companions with the others.

    By default it is named `stem`, numbered if need be until none of them exists.
    """
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    free = next(s for s in stems if not any(Path(s + suffix).exists() for suffix in suffixes))
    output = given or Path(free + suffixes[0])
    check_suffix(output, suffixes[0])
    check_outputs([output, *map(output.with_suffix, suffixes[1:])], [], overwrite)
    return output


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
