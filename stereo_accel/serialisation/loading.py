"""Finds a weights file and rebuilds its model, whole or not at all."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from stereo_accel import models
from stereo_accel.io.files import PathLike
from stereo_accel.serialisation import native

BUNDLED = ("marssqe-s", "nafssr-t-x2", "nafssr-t-x4", "sled-net")


def load(path_or_name: PathLike, **settings: Any) -> nn.Module:
    """A model in eval mode, in fp32 on the CPU."""
    path = Path(path_or_name)
    if path_or_name in BUNDLED:
        path = Path(__file__).parents[1] / "weights" / f"{path_or_name}.safetensors"
    try:
        with safe_open(path, "pt") as file:
            weights = native.describe(
                path, file.metadata() or {}, {k: file.get_tensor(k) for k in file.keys()}
            )
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error
    with torch.random.fork_rng(devices=[]):
        model = getattr(models, weights.architecture)(**(weights.settings | settings))
    model.load_state_dict(weights.tensors)
    return model.eval()
