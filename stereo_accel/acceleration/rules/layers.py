"""Convolutions, batch norms, residual sums and ReLUs.

They are found by the functions that ran, so it does not matter which module called them. That
covers timm's `BatchNormAct2d`, and `SyncBatchNorm` whenever it has nothing to synchronise.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from stereo_accel.acceleration import proof
from stereo_accel.acceleration.graph import Graph, Node, Unprovable, Value
from stereo_accel.acceleration.rules.volumes import Volume
from stereo_accel.acceleration.swap import Swap
from stereo_accel.kernels.convolution.activation import IDENTITY
from stereo_accel.kernels.runtime.layout import channels_last
from stereo_accel.nn.fusion import activation_of, run_layers
from stereo_accel.ops._cost_volume_conv import cost_volume_conv_norm

_CONVOLUTIONS = {
    "conv2d": nn.Conv2d,
    "conv3d": nn.Conv3d,
    "conv_transpose2d": nn.ConvTranspose2d,
    "conv_transpose3d": nn.ConvTranspose3d,
}
_TAKES_A_VOLUME = {"kernel_size": (3, 3, 3), "groups": 1, "transposed": False}
_TAKES_A_VOLUME |= dict.fromkeys(("stride", "padding", "dilation"), (1, 1, 1))
_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "hardtanh")
_MOST_NORMS = 4  # in one swap, whose check holds all of their activations twice


@dataclass
class Layer:
    """The stock module that a node amounts to. Our fused layers take such modules."""

    kind: Any
    settings: dict[str, Any]
    tensors: dict[str, Value | None] = field(default_factory=dict)
    counter: Node | None = None  # the step of a norm's `num_batches_tracked`

    def build(self, tensors: Iterator[Tensor]) -> nn.Module:
        module = self.kind.__new__(self.kind)  # its constructor would allocate and draw weights
        nn.Module.__init__(module)
        vars(module).update(self.settings)
        for name, value in self.tensors.items():
            tensor = None if value is None else next(tensors)
            if isinstance(tensor, nn.Parameter):
                module.register_parameter(name, tensor)
            else:
                module.register_buffer(name, tensor)
        if self.is_norm and self.counter is None:
            module.num_batches_tracked = module.weight.new_zeros((), dtype=torch.long)
        return module

    @property
    def is_norm(self) -> bool:
        return "running_mean" in self.tensors


class Fused:
    """`fused(x, [residual], *tensors)` runs the layers, and adds the residual among them."""

    def __init__(self, layers: list[Layer], summed_after: int | None) -> None:
        self.layers, self.summed_after = layers, summed_after
        self._built: tuple[tuple, list[nn.Module]] = (), []

    def modules(self, tensors: tuple) -> list[Any]:
        known, modules = self._built
        if not known or not all(map(operator.is_, known, tensors)):
            remaining = iter(tensors)
            modules = [layer.build(remaining) for layer in self.layers]
            self._built = tensors, modules
        return modules

    def __call__(self, x: Tensor, *rest: Tensor) -> Tensor:
        x, split = channels_last(x) if x.ndim == 5 else x, self.summed_after
        if split is None:
            return run_layers(self.modules(rest), x)
        modules, add = self.modules(rest[1:]), channels_last(rest[0]) if x.ndim == 5 else rest[0]
        return run_layers(modules[:split], x, add, *modules[split:])


def propose(graph: Graph, taken: set[Node]) -> Iterator[Swap]:
    for first in graph.named(*_CONVOLUTIONS, "batch_norm"):
        if first not in taken:
            runs = list(_runs(graph, first, taken))
            if swap := next((run for run in reversed(runs) if _keeps_order(run)), None):
                yield swap


def _keeps_order(swap: Swap) -> bool:
    try:
        proof.check_order(swap)
    except Unprovable:
        return False
    return True


def _runs(graph: Graph, first: Node, taken: set[Node]) -> Iterator[Swap]:
    """Ever longer runs of layers that start at `first`, and are worth fusing."""
    x = out = first.inputs[0]
    layers: list[Layer] = []
    node: Node | None = first
    while node is not None and node not in taken and (layer := _layer(graph, node)) is not None:
        norms = sum(each.is_norm for each in layers)
        if layers and node.name in _CONVOLUTIONS and norms in (0, _MOST_NORMS):
            return
        if node.mode != first.mode or node.args[0] is not out:
            return
        layers.append(layer)
        out = node.outputs[0]
        is_head = node.name == "conv3d" and out.shape[1] == 1
        may_end = node.name not in _CONVOLUTIONS or is_head
        if may_end and (norms or layer.is_norm) and len(layers) > 1:
            yield _swap(layers, x, out)
        node = out.only_user
        if layer.is_norm and node is not None and node.name == "add" and node not in taken:
            yield from _with_residual(graph, layers, x, out, node)


def _with_residual(
    graph: Graph, layers: list[Layer], x: Value, out: Value, node: Node
) -> Iterator[Swap]:
    residual, total = node.other_operand(out), node.outputs[0]
    if not isinstance(residual, Value) or residual is out or node.mode != out.node.mode:  # type: ignore[union-attr]
        return
    in_place_on_residual = total.memory is residual.memory
    if in_place_on_residual or (residual.shape, residual.dtype) != (out.shape, out.dtype):
        return
    yield _swap(layers, x, total, residual, len(layers))
    after = total.next_node(*_ACTIVATIONS)
    if after is not None and after.mode == node.mode and (activation := _layer(graph, after)):
        yield _swap([*layers, activation], x, after.outputs[0], residual, len(layers))


def _swap(layers: list[Layer], x: Value, out: Value, add: Any = None, split: Any = None) -> Swap:
    tensors = [value for layer in layers for value in layer.tensors.values() if value is not None]
    inputs = [x, *tensors] if add is None else [x, add, *tensors]
    kind = "convolution and batch norm" if not layers[0].is_norm else "batch norm"
    counters = [layer.counter for layer in layers if layer.counter is not None]
    count = sum(layer.is_norm for layer in layers)
    return Swap(kind, Fused(list(layers), split), inputs, [out], None, extra=counters, count=count)


def _layer(graph: Graph, node: Node) -> Layer | None:
    if not node.args or node.outputs[0].ndim not in (4, 5) or 0 in node.outputs[0].shape:
        return None
    if node.name in _ACTIVATIONS:
        return _activation(node)
    layer = _norm(graph, node) if node.name == "batch_norm" else _convolution(node)
    # A weight that is computed in each call, as under a parametrisation, is left to PyTorch.
    held = layer and all(v is None or v.tensor is not None for v in layer.tensors.values())
    return layer if held else None


def _activation(node: Node) -> Layer | None:
    if node.name == "relu":
        return Layer(nn.ReLU, {"inplace": False})
    if node.name == "leaky_relu" and 0 <= (slope := node.argument(1, "negative_slope", 0.01)) < 1:
        return Layer(nn.LeakyReLU, {"negative_slope": slope, "inplace": False})
    bounds = node.argument(1, "min_val"), node.argument(2, "max_val")
    if node.name == "relu6" or (node.name == "hardtanh" and bounds == (0, 6)):
        return Layer(nn.ReLU6, {"min_val": 0.0, "max_val": 6.0, "inplace": False})
    return None


def _convolution(node: Node) -> Layer | None:
    weight, transposed = node.argument(1, "weight"), "transpose" in node.name
    if node.name not in _CONVOLUTIONS or node.args[0].ndim != weight.ndim:
        return None
    settings: dict[str, Any] = {"output_padding": 0}
    names = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")
    for place, name in enumerate(("stride", "padding", *names), 3):
        settings[name] = node.argument(place, name, 0 if "padding" in name else 1)
    if isinstance(settings["padding"], str):
        return None
    for name in ("stride", "padding", "output_padding", "dilation"):
        sizes = [settings[name]] if isinstance(settings[name], int) else settings[name]
        settings[name] = tuple(sizes) * ((weight.ndim - 2) // len(sizes))
    settings |= {"transposed": transposed, "padding_mode": "zeros", "kernel_size": weight.shape[2:]}
    settings |= {"in_channels": node.args[0].shape[1], "out_channels": node.outputs[0].shape[1]}
    tensors = {"weight": weight, "bias": node.argument(2, "bias")}
    return Layer(_CONVOLUTIONS[node.name], settings, tensors)


def _norm(graph: Graph, node: Node) -> Layer | None:
    names = ("running_mean", "running_var", "weight", "bias")
    tensors = {name: node.argument(place, name) for place, name in enumerate(names, 1)}
    if node.function is not nn.functional.batch_norm or None in tensors.values():
        return None
    settings = {name: node.kwargs[name] for name in ("training", "momentum", "eps")}
    settings |= {"affine": True, "track_running_stats": True}
    kind = nn.BatchNorm2d if node.outputs[0].ndim == 4 else nn.BatchNorm3d
    step = graph.nodes[node.index - 1]
    if settings["training"] and step.name == "add" and step.outputs[0].memory.outside:
        return Layer(kind, settings, tensors | {"num_batches_tracked": step.inputs[0]}, step)
    return Layer(kind, settings, tensors)


def without_volumes(swaps: list[Swap]) -> list[Swap]:
    """A concatenation volume that only feeds a 3x3x3 convolution is never built."""
    volumes = {swap.outputs[0]: swap for swap in swaps if isinstance(swap.function, Volume)}
    for swap in list(swaps):
        volume, fused = volumes.get(swap.inputs[0]), swap.function
        if volume is None or not isinstance(fused, Fused) or swap.inputs[0].only_user is None:
            continue
        conv, levels = fused.layers[0], volume.function.levels  # type: ignore[attr-defined]
        if (
            volume.function == Volume("concat", levels)
            and conv.settings.items() >= _TAKES_A_VOLUME.items()
            and (conv.tensors["bias"], fused.summed_after) == (None, None)
            and fused.layers[1].is_norm
            and volume.inputs[0].dtype == volume.inputs[1].dtype == volume.outputs[0].dtype
        ):
            inputs = [*volume.inputs, *swap.inputs[1:]]
            joined = replace(swap, function=_convolving(fused, levels), inputs=inputs)
            swaps = [joined if each is swap else each for each in swaps if each is not volume]
    return swaps


def _convolving(fused: Fused, levels: range) -> Any:
    def call(left: Tensor, right: Tensor, *tensors: Tensor) -> Tensor:
        conv, norm, *rest = fused.modules(tensors)
        rectifier = activation_of(rest[0]) if rest else None
        views = channels_last(left), channels_last(right)
        out = cost_volume_conv_norm(*views, conv.weight, levels, norm, rectifier or IDENTITY).value
        rest = rest[rectifier is not None :]
        return run_layers(rest, out) if rest else out

    return call
