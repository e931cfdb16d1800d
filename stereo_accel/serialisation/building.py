"""Builds a model from stored settings and tensors, and refuses any that are damaged."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stereo_accel import models
from stereo_accel.io.files import join_first

ARCHITECTURES = ("MarsSQE", "NAFSSR", "PSMNet", "SLEDNet")
_DISPARITY_LIMIT = 16_384  # the width of the widest image that inference accepts

State = dict[str, Tensor]


class Weights(NamedTuple):
    """All that is needed to rebuild a model. A user's own model has no settings."""

    architecture: str
    settings: dict[str, Any] | None
    tensors: State


def build(weights: Weights, source: str) -> nn.Module:
    """The model in eval mode, or an error that names `source`."""
    if weights.settings is None:
        raise ValueError(
            f"{source} holds the weights of a {weights.architecture}, which is not one of our "
            f"models: add --class FILE.py:{weights.architecture}, or in Python pass one "
            "to sa.load as into=, or to train as model="
        )
    if weights.architecture not in ARCHITECTURES:
        raise ValueError(f"{source} holds an unknown architecture, {weights.architecture!r}")
    described = f"{weights.architecture} with {weights.settings!s:.300}"
    try:
        _check_settings(weights.architecture, weights.settings, weights.tensors)
        # The initial weights are discarded, so they should not advance the caller's generator.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model = getattr(models, weights.architecture)(**weights.settings)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{source} cannot be loaded as {described}: {error}") from error
    return fill(model, weights.tensors, f"{source} does not fit {described}")


def fill(model: nn.Module, tensors: State, context: str) -> nn.Module:
    """Load `tensors` and switch to eval mode. If any does not fit, `model` is left unchanged."""
    expected = model.state_dict()
    counters = {name: expected[name] for name in expected if name.endswith("num_batches_tracked")}
    tensors = counters | tensors
    problems = [f"{name} is missing" for name in expected if name not in tensors]
    for name, tensor in tensors.items():
        if (wanted := expected.get(name)) is None:
            problems.append(f"{name} is not expected")
        elif tensor.shape != wanted.shape:
            problems.append(f"{name} is {list(tensor.shape)}, not {list(wanted.shape)}")
        # A constant attention mask may legitimately hold infinities.
        elif not ((cast := tensor.to(wanted.dtype)).isfinite().all() or cast.equal(wanted.cpu())):
            problems.append(f"{name} holds NaN or infinite values")
    if problems:
        raise ValueError(f"{context}: {join_first(problems, 3)}")
    model.load_state_dict(tensors)
    return model.eval()


def nafssr_sizes(tensors: State) -> dict[str, int]:
    """The settings that can be read from a NAFSSR's tensors."""
    for name in ("intro.weight", "up.0.weight"):
        if name not in tensors or tensors[name].dim() != 4:
            raise ValueError(f"{name} is missing or has the wrong shape")
    return {
        "width": len(tensors["intro.weight"]),
        "blocks": len({name.split(".")[1] for name in tensors if name.startswith("body.")}),
        "scale": round((len(tensors["up.0.weight"]) / 3) ** 0.5),
    }


def _check_settings(architecture: str, settings: dict[str, Any], tensors: State) -> None:
    """Refuse settings with which building or calling the model would exhaust time or memory."""
    for name in ("min_disparity", "max_disparity"):
        if name in settings and not abs(settings[name]) <= _DISPARITY_LIMIT:
            raise ValueError(f"{name} must be within {_DISPARITY_LIMIT:,} of 0")
    if architecture != "NAFSSR":  # the others come in a few sizes, which their constructors check
        return
    sizes = nafssr_sizes(tensors)
    for name, size in sizes.items():
        if settings.get(name) not in (size, None):
            raise ValueError(f"its tensors have {name}={size}")
    # Count bytes of storage, because a pickled tensor can repeat one element to any shape.
    storages = (tensor.untyped_storage() for tensor in tensors.values())
    stored = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    if sizes["width"] * (sizes["width"] * sizes["blocks"] + 27 * sizes["scale"] ** 2) > stored:
        raise ValueError("the file has far too few values for a model of that size")
