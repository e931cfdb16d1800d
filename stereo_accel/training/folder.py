"""The files of a run, and the rule that a new run never replaces them unasked."""

import shutil
from pathlib import Path

CHECKPOINT = "checkpoint.safetensors"
WEIGHTS = "weights.safetensors"
CACHE = ".decoded-scenes"


def stage_folders(folder: Path, stages: int) -> list[Path]:
    return [folder] if stages == 1 else [folder / f"stage-{n + 1}" for n in range(stages)]


def check_folder(folder: Path, stages: int, *, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise ValueError("resume and overwrite exclude each other")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, and a run needs a folder")
    for path in [] if overwrite else _find(folder, CHECKPOINT, WEIGHTS):
        if not resume:
            raise FileExistsError(
                f"{folder} already holds a run: resume it, overwrite it, or choose another folder"
            )
        if path.parent not in stage_folders(folder, stages):
            raise ValueError(f"{path} is from a run with another number of stages than {stages}")
        if not path.with_name(CHECKPOINT).exists():
            raise FileExistsError(f"{path} has no checkpoint beside it to resume from")


def remove_run(folder: Path) -> None:
    """Delete a run's own files and nothing else, last stage first."""
    for path in _find(folder, WEIGHTS, CHECKPOINT, "events.out.tfevents.*"):
        path.unlink()


def remove_scratch(folder: Path) -> None:
    """Delete the decoded scenes, and the half-written files that a killed run leaves."""
    shutil.rmtree(folder / CACHE, ignore_errors=True)
    for path in _find(folder, ".partial-*.safetensors"):
        path.unlink()


def _find(folder: Path, *patterns: str) -> list[Path]:
    places = [*sorted(folder.glob("stage-[0-9]*"), reverse=True), folder]
    return [path for place in places for pattern in patterns for path in place.glob(pattern)]
