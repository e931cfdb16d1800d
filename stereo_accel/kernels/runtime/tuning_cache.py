"""Keeps tuning's choices on disk, in a file each, so that processes need no lock."""

import functools
import hashlib
import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from stereo_accel.kernels.runtime.card import Card

KERNELS = Path(__file__).parents[1]


class Record(NamedTuple):
    key: str
    winner: str
    results: dict[str, float | str]  # each candidate's milliseconds, or why it could not win


def load(card: Card, key: str) -> Record | None:
    return _read(_path(card, key))


def save(card: Card, record: Record) -> None:
    path = _path(card, record.key)
    with suppress(OSError):  # without a cache, the next process only has to tune again
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(record._asdict(), file)
        Path(file.name).replace(path)


def load_all(card: Card) -> list[Record]:
    return sorted(filter(None, map(_read, folder(card).glob("*.json"))))


def folder(card: Card) -> Path:
    """A choice holds for one GPU, one version of each library, and one source of the kernels."""
    import triton

    libraries = f"torch {torch.__version__} cudnn {torch.backends.cudnn.version()}"
    name = f"{card.name} {libraries} triton {triton.__version__} {_digest(KERNELS)}"
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    root = os.environ.get("STEREO_ACCEL_CACHE") or Path(caches, "stereo_accel")
    return Path(root, "tuning", re.sub(r"[^\w.]+", "-", name))


@functools.cache
def _digest(sources: Path) -> str:
    contents = b"".join(path.read_bytes() for path in sorted(sources.rglob("*.py")))
    return hashlib.sha256(contents).hexdigest()[:12]


def _path(card: Card, key: str) -> Path:
    return folder(card) / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def _read(path: Path) -> Record | None:
    try:
        return Record(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):  # absent or damaged, so it is timed again
        return None
