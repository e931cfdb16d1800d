"""Recognises the authors' NAFSSR, SC-NAFSSR and PSMNet checkpoints by their tensors."""

import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from stereo_accel.serialisation.native import Weights

# In order of preference: where there are averaged weights, the authors test with them.
_CONTAINERS = ("params_ema", "params", "state_dict", "model")
# Anchored, because NAFSSR's keys also have "module." in the middle.
_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")


def describe(path: Path, contents: Any) -> Weights:
    """The model whose state dict is in `contents`."""
    tensors = _state_dict(path, contents)
    if all(
        name in tensors and tensors[name].dim() == 4 for name in ("intro.weight", "up.0.weight")
    ):
        return Weights("NAFSSR", _nafssr_settings(tensors), tensors)
    if "dres2.conv1.0.0.weight" in tensors:
        return Weights("PSMNet", _psmnet_settings(tensors), tensors)
    raise ValueError(
        f"{path} was not written by sa.save, and is not a NAFSSR, SC-NAFSSR or stacked-hourglass "
        f"PSMNet checkpoint: its tensors begin {list(tensors)[:3]}"
    )


def _state_dict(path: Path, contents: Any) -> dict[str, Tensor]:
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}, not a model's state dict")
    state = next(
        (contents[key] for key in _CONTAINERS if isinstance(contents.get(key), dict)), contents
    )
    if not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} holds no state dict: its keys begin {list(state)[:5]}")
    return {_WRAPPER_PREFIX.sub("", str(name)): tensor for name, tensor in state.items()}


def _nafssr_settings(tensors: dict[str, Tensor]) -> dict[str, Any]:
    blocks = {name.split(".")[1] for name in tensors if name.startswith("body.")}
    return {
        "width": len(tensors["intro.weight"]),
        "blocks": len(blocks),
        "scale": math.isqrt(len(tensors["up.0.weight"]) // 3),
    }


def _psmnet_settings(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        "hourglasses": sum(f"dres{stage}.conv1.0.0.weight" in tensors for stage in (2, 3, 4)),
        # Batch norm gained this counter just after upsampling stopped aligning corners by default.
        "align_corners": not any(name.endswith("num_batches_tracked") for name in tensors),
    }
