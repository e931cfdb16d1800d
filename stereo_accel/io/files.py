"""Writes files atomically, and lists files in messages."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Write a file atomically: after an error, `path` is unchanged.

    Args:
        path: The file to make or replace. Missing folders are made.

    Returns:
        A context that gives a temporary path, whose file replaces `path` if the block ends without
        an error. The temporary file is hidden, beside `path`, and has its suffix.

    Example:
        >>> with sa.io.atomic_write("notes.txt") as temporary:
        ...     temporary.write_text("whole")
        5
    """
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, so it cannot be written as a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{secrets.token_hex(8)}{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        # A full disk names no file, and the temporary one means nothing to the user.
        if error.errno and str(error.filename or temporary) == str(temporary):
            raise OSError(error.errno, error.strerror, str(path)) from error
        if not error.errno and str(path) not in str(error):  # NumPy's, for one
            raise OSError(f"{path} could not be written: {error}") from error
        raise
    finally:
        temporary.unlink(missing_ok=True)


def join_first(items: Sequence[object], limit: int) -> str:
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more
