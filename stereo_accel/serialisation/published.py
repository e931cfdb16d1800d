"""Recognises published NAFSSR, SC-NAFSSR and PSMNet checkpoints by their tensors."""

import re
from pathlib import Path
from typing import Any

from stereo_accel.serialisation.building import State, Weights, nafssr_sizes
from stereo_accel.serialisation.containers import find_state_dict

_NAFSSR = "up.0.weight"
_PSMNET = "dres2.conv1.0.0.weight"
_OPENSTEREO = "CostProcessor.aggregator.dres2.conv1.0.weight"
_OPENSTEREO_LEVELS = "DispProcessor.disp_processor.disp_regression.weight"

# OpenStereo keeps each ReLU with its convolution and norm, where the authors keep it beside them.
_OPENSTEREO_NAMES = {
    r"^Backbone\.": "feature_extraction.",
    r"^CostProcessor\.aggregator\.": "",
    r"firstconv\.2\.": "firstconv.4.",
    r"(firstconv|lastconv|^dres[01]|^classif\d)\.1\.": r"\1.2.",
    r"\.(conv[134])\.": r".\1.0.",
}


def describe(path: Path, contents: Any) -> Weights:
    """The model whose state dict is in `contents`."""
    wanted = (
        "a NAFSSR, SC-NAFSSR or stacked-hourglass PSMNet checkpoint, nor from sa.save (for "
        "another model, add --class FILE.py:NAME, or in Python call sa.load(path, into=model))"
    )
    tensors = find_state_dict(path, contents, (_NAFSSR, _PSMNET, _OPENSTEREO), wanted)
    if _PSMNET in tensors:
        return Weights("PSMNet", _psmnet_settings(tensors), tensors)
    if _OPENSTEREO in tensors:
        return _openstereo_psmnet(tensors)
    try:
        return Weights("NAFSSR", nafssr_sizes(tensors), tensors)
    except ValueError as error:
        raise ValueError(f"{path} is not {wanted}: {error}") from error


def _psmnet_settings(tensors: State) -> dict[str, Any]:
    return {
        "hourglasses": sum(f"dres{stage}.conv1.0.0.weight" in tensors for stage in (2, 3, 4)),
        # Batch norm gained this counter just after upsampling stopped aligning corners by default.
        "align_corners": not any(name.endswith("num_batches_tracked") for name in tensors),
    }


def _openstereo_psmnet(theirs: State) -> Weights:
    tensors = {}
    for name, tensor in theirs.items():
        for pattern, replacement in _OPENSTEREO_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    # Its shortcut convolutions have a bias and ours do not, so fold it into the running mean.
    for name in [name for name in tensors if name.endswith("downsample.0.bias")]:
        mean = name.replace("0.bias", "1.running_mean")
        if mean in tensors and tensors[mean].shape == tensors[name].shape:
            tensors[mean] = tensors[mean].float() - tensors.pop(name).float()
    settings = _psmnet_settings(tensors) | {"align_corners": True, "chained_skips": True}
    if _OPENSTEREO_LEVELS in tensors:
        settings["max_disparity"] = tensors.pop(_OPENSTEREO_LEVELS).numel()
    return Weights("PSMNet", settings, tensors)
