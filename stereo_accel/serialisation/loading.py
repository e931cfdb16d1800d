"""Finds a weights file and loads it."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from stereo_accel.io.files import PathLike
from stereo_accel.serialisation import file_format, native, published
from stereo_accel.serialisation.building import build, fill
from stereo_accel.serialisation.containers import find_state_dict
from stereo_accel.serialisation.reading import read_file

BUNDLED = ("marssqe-s", "nafssr-t-x2", "nafssr-t-x4", "sled-net")


def load(path_or_name: PathLike, *, into: nn.Module | None = None, **settings: Any) -> nn.Module:
    """Load a model. A missing, extra, wrongly shaped or non-finite tensor is an error.

    Args:
        path_or_name: One of `BUNDLED`, a file from `sa.save`, a training run's folder or
            checkpoint, or a published NAFSSR, SC-NAFSSR or PSMNet checkpoint.
        into: A module to load the weights into, instead of building a model. The file may
            then be any checkpoint that holds its state dict.
        **settings: Such as `max_disparity`. They override those that are stored.

    Returns:
        The model in eval mode. A new one is in fp32, on the CPU.

    Example:
        >>> sa.load("sled-net", max_disparity=64).max_disparity
        64
    """
    if into is not None and settings:
        raise TypeError(f"into is already built, so it cannot take the settings {settings}")
    path = locate(path_or_name)
    contents, metadata = read_file(path)
    ours = metadata.get("format") in (file_format.WEIGHTS, file_format.CHECKPOINT)
    weights = file_format.describe(path, contents, metadata) if ours else None
    if into is None:
        weights = weights or published.describe(path, contents)
        if weights.settings is not None:
            weights = weights._replace(settings=weights.settings | settings)
        return build(weights, str(path))
    model = native.unwrap(into)
    kind = f"a {type(model).__name__}"
    if weights:
        tensors = weights.tensors
    else:
        key = max(model.state_dict(), key=len, default="")  # the least likely to match a submodule
        tensors = find_state_dict(path, contents, [key], f"a checkpoint of {kind}, with {key}")
    fill(model, tensors, f"{path} does not fit {kind}")
    return into.eval()


def read_provenance(path_or_name: PathLike) -> dict[str, Any]:
    """How a weights file was made, as `train` or a caller of `sa.save` recorded it, or else {}."""
    path = locate(path_or_name)
    _, metadata = read_file(path)
    try:
        return dict(json.loads(metadata.get("provenance", "{}")))
    except file_format.JSON_ERRORS as error:
        raise ValueError(f"{path} is damaged: its provenance cannot be read") from error


def locate(path_or_name: PathLike) -> Path:
    """The file that `load` reads."""
    if path_or_name in BUNDLED:
        return Path(__file__).parents[1] / "weights" / f"{path_or_name}.safetensors"
    path = Path(path_or_name).expanduser()
    if path.is_dir():
        stages = sorted(path.glob("stage-[0-9]*"), key=lambda each: (len(each.name), each.name))
        for folder in (*reversed(stages), path):
            if (weights := folder / "weights.safetensors").is_file():
                return weights
        raise FileNotFoundError(f"{path} is a folder, and holds no run's weights.safetensors")
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is neither a file nor the name of bundled weights ({', '.join(BUNDLED)})"
        )
    return path
