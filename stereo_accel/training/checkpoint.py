"""A run's state as one safetensors file: written whole or not at all, and free of pickled code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as encode
from torch import Tensor

from stereo_accel.io import atomic_write
from stereo_accel.serialisation.native import check_version
from stereo_accel.serialisation.runs import FORMAT, FORMAT_VERSION


class Checkpoint(NamedTuple):
    step: int
    """How many steps are done."""
    run: dict[str, Any]
    """The recipe, the model's settings and the datasets' sizes."""
    states: dict[str, dict[str, Tensor]]


def write_checkpoint(path: Path, step: int, run: dict[str, Any], parts: Mapping[str, Any]) -> None:
    """`parts` are the objects, each with a `state_dict`, that make up the run."""
    tensors = {
        f"{part}/{name}": tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for part, holder in parts.items()
        for name, tensor in holder.state_dict().items()
    }
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "step": str(step),
        "run": json.dumps(run),
    }
    with atomic_write(path) as temporary:
        temporary.write_bytes(encode(tensors, metadata))


def read_checkpoint(path: Path) -> Checkpoint:
    states: dict[str, dict[str, Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is not a training checkpoint")
            check_version(path, metadata, FORMAT_VERSION)
            for label in file.keys():  # noqa: SIM118 (it is not a mapping)
                part, _, name = label.partition("/")
                states.setdefault(part, {})[name] = file.get_tensor(label)
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error
    return Checkpoint(int(metadata["step"]), json.loads(metadata["run"]), states)
