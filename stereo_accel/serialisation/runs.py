"""Finds the model in a training run's folder or checkpoint."""

import json
from pathlib import Path

from torch import Tensor

from stereo_accel.serialisation.native import Weights, check_architecture, check_version

FORMAT = "stereo_accel.checkpoint"
FORMAT_VERSION = 1


def latest_weights(folder: Path) -> Path:
    """The weights of the last stage that has saved any."""
    stages = sorted(folder.glob("stage-[0-9]*"), key=lambda path: (len(path.name), path.name))
    for place in (*reversed(stages), folder):
        if (path := place / "weights.safetensors").is_file():
            return path
    raise FileNotFoundError(f"{folder} is a folder, and holds no run's weights.safetensors")


def describe(path: Path, metadata: dict[str, str], tensors: dict[str, Tensor]) -> Weights:
    """The averaged model if the run keeps one, and otherwise the model that it trains."""
    check_version(path, metadata, FORMAT_VERSION)
    try:
        run = json.loads(metadata["run"])
        architecture, settings = run["recipe"]["architecture"], dict(run["settings"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its settings cannot be read") from error
    part = "averaged/" if any(name.startswith("averaged/") for name in tensors) else "model/"
    state = {name.removeprefix(part): tensors[name] for name in tensors if name.startswith(part)}
    return Weights(check_architecture(path, architecture), settings, state)
