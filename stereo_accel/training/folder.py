"""The files of a run, and the checks that stop one run from damaging another."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "weights.safetensors"
EVENTS = "events.out.tfevents.*"
CACHE = ".decoded-scenes"
REPLACEMENT = ".replacement"
"""With `overwrite`, the new run stays in this subfolder until it first saves weights."""
UNREADABLE = ".met-an-unreadable-file"
"""A marker that lets the run resume after the unreadable file has been repaired or removed."""
_LOCK = ".lock"


def stage_folders(folder: Path, stages: int) -> list[Path]:
    return [folder] if stages == 1 else [folder / f"stage-{n + 1}" for n in range(stages)]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The operating system releases the lock if the process is killed."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and a run needs a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(
            f"{folder} is in use by a run that is still going: stop it, or choose another folder"
        ) from None
    try:
        _remove_scratch(folder)
        yield
    finally:
        _remove_scratch(folder)
        with suppress(OSError):  # before releasing it, so that no other run can be holding it
            (folder / _LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def has_run(folder: Path) -> bool:
    return bool(_find(folder, CHECKPOINT, WEIGHTS))


def check_free(folder: Path) -> None:
    if has_run(folder) or has_run(folder / REPLACEMENT):
        raise FileExistsError(
            f"{folder} already holds a run: resume it, overwrite it, or choose another folder"
        )


def checkpoints(folder: Path, stages: int) -> list[Path]:
    """The checkpoints of the stages that have started. Raises if the run cannot be resumed."""
    places = stage_folders(folder, stages)
    for path in _find(folder, CHECKPOINT, WEIGHTS):
        if path.parent not in places:
            raise ValueError(f"{path} is from a run with another number of stages than {stages}")
        if not path.with_name(CHECKPOINT).exists():
            raise FileExistsError(f"{path} has no checkpoint beside it to resume from")
    found = [place / CHECKPOINT for place in places]
    while found and not found[-1].exists():
        found.pop()
    return found


def finish_replacing(folder: Path, first_stage: Path) -> None:
    """Delete the old run's own files, and move the new run's into `first_stage`."""
    for path in _find(folder, WEIGHTS, CHECKPOINT, EVENTS, UNREADABLE):
        path.unlink()
    first_stage.mkdir(exist_ok=True)
    # The checkpoint moves last, so that a run that is killed here can still be resumed.
    for path in _find(folder / REPLACEMENT, EVENTS, WEIGHTS, CHECKPOINT):
        path.replace(first_stage / path.name)
    discard_replacement(folder)


def discard_replacement(folder: Path) -> None:
    shutil.rmtree(folder / REPLACEMENT, ignore_errors=True)


def _remove_scratch(folder: Path) -> None:
    """Delete the decoded scenes, and the half-written files that a killed run leaves."""
    shutil.rmtree(folder / CACHE, ignore_errors=True)
    for path in _find(folder, ".partial-*.safetensors"):
        path.unlink()


def _find(folder: Path, *patterns: str) -> list[Path]:
    places = [*sorted(folder.glob("stage-[0-9]*"), reverse=True), folder]
    return [path for place in places for pattern in patterns for path in place.glob(pattern)]
