"""Saves one of our models, after checking that it can be loaded again."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from stereo_accel.io.files import PathLike
from stereo_accel.kernels.runtime.private import uncompiled
from stereo_accel.serialisation.building import ARCHITECTURES, Weights, build
from stereo_accel.serialisation.file_format import WEIGHTS, stored_tensors, to_json, write_file


def save(
    model: nn.Module,
    path: PathLike,
    *,
    dtype: torch.dtype | None = None,
    provenance: Mapping[str, Any] | None = None,
) -> None:
    """Write one of `sa.models` to a safetensors file from which `sa.load` rebuilds it.

    If `sa.load` would refuse the file or build a different model, as with NaN weights, weight norm
    or a replaced layer, this raises `ValueError` and writes nothing.

    Args:
        model: It may be wrapped by `torch.compile` or `DistributedDataParallel`.
        path: The file to create or replace.
        dtype: Such as `torch.float16`, for a smaller file. A tensor that would overflow keeps its
            own dtype.
        provenance: Any JSON-serialisable notes, which `read_provenance` returns.

    Example:
        >>> sa.save(sa.models.NAFSSR(scale=2, width=8, blocks=1), "tiny.safetensors")
        >>> sa.load("tiny.safetensors").scale
        2
    """
    if dtype is not None and not dtype.is_floating_point:
        raise TypeError(f"dtype must be floating point, got {dtype}")
    model = unwrap(model)
    try:
        settings = checked_settings(model)
    except ValueError as error:
        raise ValueError(f"{path} was not written: {error}") from error
    write_weights(path, model, settings, provenance, dtype)


def write_weights(
    path: PathLike,
    model: nn.Module,
    settings: dict[str, Any] | None,
    provenance: Mapping[str, Any] | None,
    dtype: torch.dtype | None = None,
) -> None:
    """Save any module without checks. With no `settings`, it can be loaded only with `into=`."""
    metadata = {"architecture": type(model).__name__, "settings": to_json(settings)}
    if provenance:
        metadata["provenance"] = to_json(dict(provenance))
    write_file(path, WEIGHTS, stored_tensors(model, dtype), **metadata)


def checked_settings(model: Any) -> dict[str, Any]:
    """The settings from which `sa.load` rebuilds `model`. Raises if it could not."""
    architecture = type(model).__name__
    advice = "use torch.save(model.state_dict(), path) and sa.load(path, into=model)"
    if architecture not in ARCHITECTURES or not hasattr(model, "settings"):
        raise TypeError(
            f"model must be one of sa.models {ARCHITECTURES}, got {architecture}: "
            f"for your own, {advice}"
        )
    settings = json.loads(to_json(model.settings))
    rebuilt = build(Weights(architecture, settings, stored_tensors(model)), "the model")
    expected, found = _stateless_layers(rebuilt), _stateless_layers(model)
    if changed := sorted((expected - found) + (found - expected)):
        raise ValueError(
            f"the model's {' and '.join(changed)} layers differ from those that its settings "
            f"build: {advice}"
        )
    return settings


def _stateless_layers(model: nn.Module) -> Counter[str]:
    """Count layers such as activations, because a change to them does not show in a state dict."""
    harmless = (nn.Identity, nn.Dropout, nn.Dropout2d, nn.Dropout3d)
    return Counter(
        type(module).__name__
        for _, module in model.named_modules(remove_duplicate=False)
        if not (isinstance(module, harmless) or [*module.children()] or module.state_dict())
    )


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any wrappers from `torch.compile` and data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = uncompiled(model)
    return model if inner is None else unwrap(inner)
