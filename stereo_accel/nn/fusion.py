"""Runs a sequence of layers, fusing each convolution, batch norm, residual sum and rectifier.

A layer is fused only if it is PyTorch's own at the time of the call, with no hook, and any other is
simply called. So an edit costs only the layer that it touches.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stereo_accel.kernels.convolution.activation import (
    IDENTITY,
    ONCE,
    RELU,
    Activation,
    Demand,
    Rectifier,
)
from stereo_accel.kernels.convolution.layer import conv_norm, convolve, is_convolution, is_norm
from stereo_accel.kernels.runtime.recording import replayed
from stereo_accel.nn.stock import is_plain

# A module to call, something to add, or nothing.
Step = nn.Module | Activation | None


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
    """A module that is defined on `Activation`s, so that layers stay fused across its boundary."""

    demand = ONCE  # on its input

    def forward(self, x: Tensor) -> Tensor:
        return replayed(lambda x: self.flow(Activation(x), ONCE).value, [self], x)

    def flow(self, x: Activation, demand: Demand) -> Activation:
        """`forward`, where `demand` is that on the result."""
        raise NotImplementedError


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

    def compute(x: Tensor, add: Tensor | None, _: int) -> Tensor:
        source = Activation(x)
        residual = source if add is x else None if add is None else Activation(add)
        return run(source, *before, residual, *after).value

    # Where the sum comes among the layers is part of the recording's signature.
    return replayed(compute, before + after, x, add, len(before))


def run(x: Activation, *steps: Step, demand: Demand = ONCE) -> Activation:
    """Apply `steps` in turn. `demand` is that on the result."""
    layers, plain = _unrolled(steps)
    layers += [None] * 2  # so that the loop may look ahead
    plain += [False] * 2
    index, end = 0, len(layers) - 2
    while index < end:
        # A sequence may hand anything from layer to layer.
        layer, axes = layers[index], x.value.dim() if isinstance(x.value, Tensor) else 0
        conv = layer if plain[index] and is_convolution(layer, axes) else None
        at = index if conv is None else index + 1
        if not (plain[at] and is_norm(layers[at], axes)):
            index += 1
            if conv is not None:
                x = Activation(convolve(x, conv), x.views)
            elif isinstance(layer, Activation):
                x = Activation(x.take() + layer.take(), x.views)
            elif plain[at] and type(layer).forward is Block.forward:
                x = layer.flow(x, demand if index == end else _demand_of(layers[index]))
            else:
                x = call(layer, x)
            continue

        norm, index = layers[at], at + 1
        add = rectifier = head = None
        if isinstance(layers[index], Activation):
            add, index = layers[index], index + 1
        if plain[index] and (rectifier := rectifier_of(layers[index])) is not None:
            index += 1
        if index == end - 1 and plain[index] and is_convolution(layers[index], axes):
            head, index, demand = layers[index], end, ONCE
        wanted = demand if index == end else _demand_of(layers[index])
        rectifier = rectifier or IDENTITY
        x = conv_norm(x, conv, norm, add=add, rectifier=rectifier, head=head, demand=wanted)
    return x


def unrolled(*steps: Step) -> list[Any]:
    """`steps`, with each sequence that does nothing else replaced by its layers."""
    return _unrolled(steps)[0]


def rectifier_of(module: Any) -> Rectifier | None:
    kind = type(module)
    if kind is nn.ReLU:
        return RELU
    if kind is nn.LeakyReLU:
        return Rectifier(float(module.negative_slope))
    if kind is nn.ReLU6 and module.min_val == 0:
        return Rectifier(0.0, float(module.max_val))
    return None


def call(layer: Callable[[Tensor], Tensor], x: Activation) -> Activation:
    """Call a layer as plain PyTorch would: once for each view."""
    if x.views == 1:
        return Activation(_call_once(layer, x.release()))
    views = x.release().unflatten(0, (x.views, x.value.shape[0] // x.views))
    # Copies, as a layer may work in place, and would then change what its call on another saved.
    results = [_call_once(layer, views[index].clone()) for index in range(x.views)]
    return Activation(torch.cat(results), x.views)


def _call_once(layer: Any, x: Tensor) -> Tensor:
    # One value a channel has no variance, so the running statistics stand in, as when fused.
    is_batch_norm = isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d)
    updating = is_batch_norm and layer.training and layer.track_running_stats
    if not updating or x.numel() != x.shape[1]:
        return layer(x)
    try:
        return layer.eval()(x)
    finally:
        layer.train()


def _demand_of(layer: Any) -> Demand:
    return layer.demand if isinstance(layer, Block) else ONCE


def _unrolled(steps: Iterable[Any]) -> tuple[list[Any], list[bool]]:
    """The steps, and which are modules that may be fused."""
    layers: list[Any] = []
    plain: list[bool] = []
    for step in steps:
        if step is None:
            continue
        fusable = type(step) is not Activation and is_plain(step)
        if fusable and type(step).forward in _SEQUENCES:
            inner, inner_plain = _unrolled(step)
            layers += inner
            plain += inner_plain
        else:
            layers.append(step)
            plain.append(fusable)
    return layers, plain
