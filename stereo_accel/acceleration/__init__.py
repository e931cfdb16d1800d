"""Moves the layers that we recognise in someone else's model onto our kernels."""

from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from stereo_accel.acceleration.naf import FastBody, FastNAFBlock, FastSCAM, FastSCAMWithLoss
from stereo_accel.acceleration.parallax import FastBiPAM, FastDenseBlock, FastPAM
from stereo_accel.acceleration.probe import difference
from stereo_accel.acceleration.psmnet import FastPSMNet
from stereo_accel.acceleration.replacement import Replacement, mixed_class

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: tuple[type[Replacement], ...] = (
    *(FastBody, FastNAFBlock, FastSCAM, FastSCAMWithLoss),
    *(FastPAM, FastBiPAM, FastDenseBlock, FastPSMNet),
)


def accelerate(model: Model, *, verbose: bool = True) -> Model:
    """Speed up, in place, the layers of NAFSSR, SC-NAFSSR, NAFNet, PSMNet, PASSRnet and iPASSR.

    A layer is recognised by its parts. It is swapped only if a copy with random weights gives the
    same outputs and gradients both ways, so an edited layer is left alone. Call signatures,
    state-dict keys and parameters stay as they are. Prints what it did, and raises `ValueError` if
    it could swap nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    findings = list(_accelerate(model, "model"))
    swapped = Counter(kind for _, kind, reason in findings if reason is None)
    skipped = [f"left {path} ({kind}) alone: {why}" for path, kind, why in findings if why]
    if not swapped:
        known = ", ".join(dict.fromkeys(replacement.name for replacement in _REPLACEMENTS))
        reasons = skipped or [f"it has no layer of these published kinds: {known}"]
        raise ValueError(
            f"nothing in {type(model).__name__} was accelerated:\n" + "\n".join(reasons)
        )
    if verbose:
        counts = ", ".join(f"{count} x {kind}" for kind, count in swapped.items())
        print("\n".join(f"stereo_accel: {line}" for line in (f"accelerated {counts}", *skipped)))
    return model


def _accelerate(layer: nn.Module, path: str) -> Iterator[tuple[str, str, str | None]]:
    """Swap from the outside in, yielding each candidate's path and kind, and why it was not."""
    if isinstance(layer, Replacement):
        yield path, layer.name, None
        return
    ours = type(layer).__module__.startswith("stereo_accel.")
    replacement = next((kind for kind in _REPLACEMENTS if kind.resembles(layer)), None)
    if replacement is not None:
        reason = (
            "it is stereo_accel's own, and fast already" if ours else difference(layer, replacement)
        )
        yield path, replacement.name, reason
        if reason is None:
            layer.__class__ = mixed_class(replacement, type(layer))
            return
    for name, child in () if ours else layer.named_children():
        yield from _accelerate(child, f"{path}.{name}")
