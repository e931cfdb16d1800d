"""The record of how weights were trained. Weights get shared, so it names no folders."""

import hashlib
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import stereo_accel
from stereo_accel.serialisation import read_provenance
from stereo_accel.training.recipe import Recipe
from stereo_accel.training.stage import Run


def describe_run(run: Run, init: Path | str | None, earlier: dict | None) -> dict[str, Any]:
    """The part of the record that all stages share. A resumed run has an `earlier` one."""
    record: dict[str, Any] = {
        "data": [
            {
                "name": without_folders(str(getattr(scenes, "name", type(scenes).__name__))),
                "scenes": len(scenes),
                "digest": hashlib.sha256(hashes.numpy().tobytes()).hexdigest()[:16],
            }
            for scenes, hashes in zip(run.datasets, run.fingerprints, strict=True)
        ],
        "commit": _commit(),
        "versions": {"stereo_accel": stereo_accel.__version__, "torch": str(torch.__version__)},
    }
    if earlier is None:
        if init is not None:
            record["init"] = {"name": without_folders(init)} | read_provenance(init)
        return record
    record |= {name: earlier[name] for name in ("init", "first_commit") if name in earlier}
    if earlier.get("commit") != record["commit"]:
        record.setdefault("first_commit", earlier.get("commit"))
    return record


def describe_stages(stages: Sequence[Recipe]) -> dict[str, Any]:
    """The part of the record for weights that have been through `stages`."""
    recipes = [
        asdict(stage) | {"parallax_model": without_folders(stage.parallax_model)}
        for stage in stages
    ]
    return {"seed": stages[-1].seed, "recipe": recipes}


def without_folders(path: Path | str) -> str:
    return Path(path).name or "."


def _commit() -> str | None:
    """The library's own commit, if it runs from a checkout, marked if its code has been edited."""
    package = Path(stereo_accel.__file__).parent
    if (package.parent / ".git").exists():
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.CalledProcessError):
            found = subprocess.run(describe, cwd=package, capture_output=True, check=True)
            return found.stdout.decode().strip()
    return None
