"""Tables, progress and errors. File and scene names are printed as they are, never as markup."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from tqdm import tqdm

USER_ERRORS = (ValueError, OSError, FloatingPointError, torch.OutOfMemoryError)

Item = TypeVar("Item")


def print_error(error: BaseException) -> None:
    if isinstance(error, OSError) and error.filename and error.strerror:
        tqdm.write(f"error: {error.filename}: {error.strerror}", sys.stderr)
    else:
        tqdm.write(f"error: {error}", sys.stderr)


def print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(f"warning: {message}", sys.stderr)


def progress(items: Sequence[Item]) -> Iterable[Item]:
    """`items`, with a progress bar on a terminal."""
    return tqdm(items, unit="pair", leave=False, disable=True if len(items) == 1 else None)


def print_table(rows: Sequence[Sequence[str]], align: str = ">") -> None:
    """Columns that line up and never wrap. The first is flush left, and the rest follow `align`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        padded = (f"{cell:{align}{width}}" for cell, width in zip(cells, widths[1:], strict=True))
        print("  ".join([name.ljust(widths[0]), *padded]).rstrip())
