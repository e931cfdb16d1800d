"""A run's state as one safetensors file, which holds no pickled code."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from stereo_accel.serialisation import file_format
from stereo_accel.serialisation.reading import read_file


class Checkpoint(NamedTuple):
    path: Path
    step: int
    run: dict[str, Any]
    """The recipe, the model's settings and the datasets' sizes."""
    states: dict[str, dict[str, Tensor]]
    fingerprints: list[Tensor]
    """One tensor for each dataset. Version 0.1.0 stored none."""


def write_checkpoint(
    path: Path,
    step: int,
    run: dict[str, Any],
    parts: Mapping[str, Any],
    fingerprints: Sequence[Tensor] = (),
) -> None:
    """`parts` are the models and optimisers, each of which has a `state_dict`."""
    tensors = {f"fingerprints/{index}": each.clone() for index, each in enumerate(fingerprints)}
    for part, owner in parts.items():
        tensors |= {f"{part}/{name}": t for name, t in file_format.stored_tensors(owner).items()}
    metadata = {"step": str(step), "run": file_format.to_json(run)}
    file_format.write_file(path, file_format.CHECKPOINT, tensors, **metadata)


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, metadata = read_file(path)
    if metadata.get("format") != file_format.CHECKPOINT:
        raise ValueError(f"{path} is not a training checkpoint")
    states = file_format.split_parts(tensors)
    try:
        run, stored = json.loads(metadata["run"]), states.pop("fingerprints", {})
        run = run | {"recipe": {**run["recipe"]}, "scenes": [int(size) for size in run["scenes"]]}
        fingerprints = [stored[str(index)] for index in range(len(stored))]
        return Checkpoint(path, int(metadata["step"]), run, states, fingerprints)
    except file_format.JSON_ERRORS as error:
        raise ValueError(f"{path} is damaged: its description cannot be read") from error
