"""Our weights and training checkpoints: safetensors files with a description and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save as encode
from torch import Tensor

from stereo_accel.io.files import PathLike, atomic_write
from stereo_accel.serialisation.building import State, Weights

WEIGHTS, CHECKPOINT = "stereo_accel", "stereo_accel.checkpoint"
VERSION = "1"  # Every later release must still read every earlier version.
JSON_ERRORS = (KeyError, TypeError, ValueError, RecursionError)
"""What parsing damaged JSON, and indexing the result, can raise."""


def write_file(path: PathLike, kind: str, tensors: State, **metadata: str) -> None:
    metadata |= {"format": kind, "format_version": VERSION}
    metadata["sha256"] = _checksum(tensors, metadata)
    with atomic_write(path) as temporary:
        temporary.write_bytes(encode(tensors, metadata))


def verify(path: Path, tensors: State, metadata: dict[str, str]) -> None:
    """Check the version and the checksum. Files from 0.1.0 and 0.2.0 have no checksum."""
    if (version := metadata.get("format_version")) != VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{VERSION}: upgrade stereo_accel"
        )
    if "sha256" in metadata:
        intact = metadata["sha256"] == _checksum(tensors, metadata)
        problem = "its contents do not match its checksum"
    else:
        intact, problem = not _is_partly_zeroed(tensors), "part of it holds only zeros"
    if not intact:
        raise ValueError(f"{path} is damaged: {problem}. Download or copy it again")


def _is_partly_zeroed(tensors: State) -> bool:
    """Whether the file has the run of zeros that a broken download leaves.

    Biases, optimiser moments, a last layer and pruned output channels can all legitimately be zero.
    """
    layers, last = 0, torch.ones(1)
    in_file_order = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    for name, tensor in in_file_order:
        if tensor.any():
            layers, last = 0, tensor
        elif name.endswith(":step") or (":" not in name and tensor.squeeze().dim() >= 2):
            layers += 1
        if layers >= 3:
            return True
    zeros = last.numel() - 1 - int(last.flatten().nonzero()[-1])
    return layers >= 2 or (zeros >= 256 and zeros % last[0].numel() > 0)


def _checksum(tensors: State, metadata: dict[str, str]) -> str:
    fields = sorted(item for item in metadata.items() if item[0] != "sha256")
    digest = hashlib.sha256(json.dumps(fields).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def describe(path: Path, tensors: State, metadata: dict[str, str]) -> Weights:
    """The model in one of our files. From a checkpoint, this is the EMA if there is one."""
    try:
        if metadata["format"] == WEIGHTS:
            architecture, settings = metadata["architecture"], json.loads(metadata["settings"])
        else:
            run, parts = json.loads(metadata["run"]), split_parts(tensors)
            architecture = run.get("architecture") or run["recipe"]["architecture"]
            settings, tensors = run["settings"], parts.get("averaged") or parts["model"]
        return Weights(str(architecture), None if settings is None else {**settings}, tensors)
    except (*JSON_ERRORS, AttributeError) as error:
        raise ValueError(f"{path} is damaged: its settings cannot be read") from error


def split_parts(tensors: State) -> dict[str, State]:
    """A checkpoint's tensors, which are named `PART/NAME`, grouped by part."""
    parts: dict[str, State] = {}
    for label, tensor in tensors.items():
        part, _, name = label.partition("/")
        parts.setdefault(part, {})[name] = tensor
    return parts


def to_json(value: Any) -> str:
    return json.dumps(without_numpy(value))


def without_numpy(value: Any) -> Any:
    """Convert NumPy values to Python ones, which JSON can store."""
    if isinstance(value, dict):
        return {name: without_numpy(each) for name, each in value.items()}
    if isinstance(value, tuple | list | np.ndarray):
        return tuple(map(without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def stored_tensors(owner: Any, dtype: torch.dtype | None = None) -> State:
    """A state dict as safetensors needs it: contiguous, on the CPU, and sharing no memory."""

    def stored(tensor: Tensor) -> Tensor:
        tensor = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        if dtype is None or not tensor.is_floating_point():
            return tensor
        return tensor.to(dtype) if tensor.to(dtype).float().isfinite().all() else tensor

    return {name: stored(tensor) for name, tensor in owner.state_dict().items()}
