"""Runs a sequence of layers, fusing each convolution, batch norm, residual sum and activation.

`run` finds those groups and hands each to `kernels.convolution.layer.conv_norm`. A layer is fused
only if it is PyTorch's own class and has no hook, which is checked in every call. Any other layer
is simply called, and its neighbours stay fused.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stereo_accel.kernels.convolution import cpu
from stereo_accel.kernels.convolution.activation import (
    IDENTITY,
    ONCE,
    RELU,
    Activation,
    LayerOutput,
    Usage,
)
from stereo_accel.kernels.convolution.layer import conv_norm, convolve, is_convolution, is_norm
from stereo_accel.kernels.runtime.backend import selected, tracing
from stereo_accel.kernels.runtime.recording import replayed
from stereo_accel.nn.stock import is_plain

# A module to apply, a residual to add, or nothing.
Step = nn.Module | LayerOutput | None


class FusedSequential(nn.Sequential):
    """`nn.Sequential`, with each run of a convolution, a batch norm and an activation fused.

    It takes 2D and 3D convolutions of any geometry, transposed or not, and `ReLU`, `LeakyReLU` and
    `ReLU6`. It looks inside nested sequences. Any other layer, or one with a hook, is called.

    Args:
        *layers: As for `nn.Sequential`.

    Returns:
        What `nn.Sequential` gives, when called.

    Example:
        >>> from torch import nn
        >>> layers = sa.nn.FusedSequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU6())
        >>> layers(torch.randn(2, 3, 6, 6)).shape
        torch.Size([2, 8, 4, 4])
    """

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return run_layers(self, x)


class ConvNorm(nn.Sequential):
    """A convolution, a norm, and whatever follows the residual sum."""

    def forward(self, x: Tensor, add: Tensor | None = None) -> Tensor:  # type: ignore[override]
        layers = list(self)
        return _run_around(layers[:2], layers[2:], x, add)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):  # `nn.Sequential` would call a subclass's constructor
            return FusedSequential(*list(self)[index])
        return super().__getitem__(index)


class Block(nn.Module):
    """A module that is defined on `LayerOutput`s, so that layers stay fused across its boundary."""

    usage = ONCE  # how it uses its input

    def forward(self, x: Tensor) -> Tensor:
        return replayed(lambda x: self.forward_fused(LayerOutput(x), ONCE).value, [self], x)

    def forward_fused(self, x: LayerOutput, usage: Usage) -> LayerOutput:
        """`forward`, where `usage` says how the result will be used."""
        raise NotImplementedError


_BATCH_NORMS = nn.BatchNorm2d, nn.BatchNorm3d
_SEQUENCES = (nn.Sequential.forward, FusedSequential.forward, ConvNorm.forward)


def run_layers(
    layers: Iterable[nn.Module],
    x: Tensor,
    add: Tensor | None = None,
    activation: nn.Module | None = None,
) -> Tensor:
    """`activation(x + add)`, after each of `layers` has been applied to `x`."""
    return _run_around(list(layers), [] if activation is None else [activation], x, add)


def _run_around(
    before: list[nn.Module], after: list[nn.Module], x: Tensor, add: Tensor | None
) -> Tensor:
    """`after(before(x) + add)`."""
    on_cpu = type(x) is Tensor and x.is_cpu and x.dim() > 1 and selected() != "kernel"
    if on_cpu and not tracing() and cpu.is_small(x):  # looking for what to fuse would take longer
        x = functools.reduce(_call_once, before, x)
        return functools.reduce(_call_once, after, x if add is None else x + add)

    def compute(x: Tensor, add: Tensor | None, _: int) -> Tensor:
        source = LayerOutput(x)
        residual = source if add is x else None if add is None else LayerOutput(add)
        return run(source, *before, residual, *after).value

    # Where the sum comes among the layers is part of the recording's signature.
    return replayed(compute, before + after, x, add, len(before))


def run(x: LayerOutput, *steps: Step, usage: Usage = ONCE) -> LayerOutput:
    """Apply `steps` in turn. `usage` says how the result will be used."""
    layers, plain = _unrolled(steps)
    layers += [None] * 2  # so that the loop may look ahead
    plain += [False] * 2
    index, end = 0, len(layers) - 2
    while index < end:
        # `nn.Sequential` may pass values that are not tensors.
        layer, axes = layers[index], x.value.dim() if isinstance(x.value, Tensor) else 0
        conv = layer if plain[index] and is_convolution(layer, axes) else None
        at = index if conv is None else index + 1
        if not (plain[at] and is_norm(layers[at], axes)):
            index += 1
            if conv is not None:
                x = LayerOutput(convolve(x, conv), x.views)
            elif isinstance(layer, LayerOutput):
                x = LayerOutput(x.read() + layer.read(), x.views)
            elif plain[at] and type(layer).forward is Block.forward:
                x = layer.forward_fused(x, usage if index == end else _usage_of(layers[index]))
            else:
                x = call(layer, x)
            continue

        norm, index = layers[at], at + 1
        add = activation = head = None
        if isinstance(layers[index], LayerOutput):
            add, index = layers[index], index + 1
        if plain[index] and (activation := activation_of(layers[index])) is not None:
            index += 1
        if index == end - 1 and plain[index] and is_convolution(layers[index], axes):
            head, index, usage = layers[index], end, ONCE
        wanted = usage if index == end else _usage_of(layers[index])
        activation = activation or IDENTITY
        x = conv_norm(x, conv, norm, add=add, activation=activation, head=head, usage=wanted)
    return x


def unrolled(*steps: Step) -> list[Any]:
    """`steps`, with each plain `nn.Sequential` replaced by its layers."""
    return _unrolled(steps)[0]


def activation_of(module: Any) -> Activation | None:
    kind = type(module)
    if kind is nn.ReLU:
        return RELU
    if kind is nn.LeakyReLU:
        return Activation(float(module.negative_slope))
    if kind is nn.ReLU6 and module.min_val == 0:
        return Activation(0.0, float(module.max_val))
    return None


def call(layer: Callable[[Tensor], Tensor], x: LayerOutput) -> LayerOutput:
    """Call a layer as plain PyTorch would: once for each view."""
    if x.views == 1:
        return LayerOutput(_call_once(x.release(), layer))
    views = x.release().unflatten(0, (x.views, x.value.shape[0] // x.views))
    # Each view is copied, or an in-place layer would change what the other view saved for backward.
    results = [_call_once(views[index].clone(), layer) for index in range(x.views)]
    return LayerOutput(torch.cat(results), x.views)


def _call_once(x: Tensor, layer: Any) -> Tensor:
    # One value for each channel has no variance, so use the running statistics, as when fused.
    updating = isinstance(layer, _BATCH_NORMS) and layer.training and layer.track_running_stats
    if not updating or x.numel() != x.shape[1]:
        return layer(x)
    try:
        return layer.eval()(x)
    finally:
        layer.train()


def _usage_of(layer: Any) -> Usage:
    return layer.usage if isinstance(layer, Block) else ONCE


def _unrolled(steps: Iterable[Any]) -> tuple[list[Any], list[bool]]:
    """The steps, and which are modules that may be fused."""
    layers: list[Any] = []
    plain: list[bool] = []
    for step in steps:
        if step is None:
            continue
        fusable = type(step) is not LayerOutput and is_plain(step)
        if fusable and type(step).forward in _SEQUENCES:
            inner, inner_plain = _unrolled(step)
            layers += inner
            plain += inner_plain
        else:
            layers.append(step)
            plain.append(fusable)
    return layers, plain
