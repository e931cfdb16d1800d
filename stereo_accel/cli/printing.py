"""Tables, progress and errors. File and scene names are printed as they are, never as markup."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from stereo_accel.inference import tiling

USER_ERRORS = (ValueError, OSError, FloatingPointError, MemoryError)

# Our own error already reports what tifffile logs about a damaged file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def is_user_error(error: BaseException) -> bool:
    """Whether bad input caused it. Anything else is a bug, and needs its traceback."""
    return isinstance(error, USER_ERRORS) or tiling.is_out_of_memory(error)


def print_error(error: BaseException, about: Sequence[str] = ()) -> None:
    """Print one line. If it names none of the files in `about`, start it with the first."""
    message = str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    elif tiling.is_out_of_memory(error) and not message.startswith("not enough memory"):
        message = "not enough memory" + (f": {message.splitlines()[0]}" if message else "")
    if about and not any(name in message for name in about):
        message = f"{about[0]}: {message}"
    tqdm.write(f"error: {message}", sys.stderr)


@contextmanager
def showing_notes() -> Iterator[None]:
    """Print the library's INFO messages without breaking a progress bar."""
    logger, handler = logging.getLogger("stereo_accel"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with logging_redirect_tqdm([logger]):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(f"warning: {message}", sys.stderr)


def print_table(rows: Sequence[Sequence[str]], align: str = ">") -> None:
    """Print aligned columns. The first is left-aligned, and the rest follow `align`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        padded = (f"{cell:{align}{width}}" for cell, width in zip(cells, widths[1:], strict=True))
        print("  ".join([name.ljust(widths[0]), *padded]).rstrip())
