"""Cost volumes: each left pixel, paired with the right pixels of a range of disparities."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stereo_accel import ops
from stereo_accel.acceleration import proof
from stereo_accel.acceleration.graph import Graph, Node, Value, between
from stereo_accel.acceleration.swap import SMOOTH, VIEWS, Finding, Swap, words
from stereo_accel.kernels.disparity.cost_volume.normalising import Guard, unit
from stereo_accel.kernels.runtime.layout import channels_last
from stereo_accel.kernels.runtime.precision import without_autocast

_NORMS = frozenset(("norm", "linalg_norm", "linalg_vector_norm", "normalize"))
_FEWEST_LEVELS = 3
_NO_MATCH = "it is none of the volumes that we know, or has other disparities or edges"


@dataclass
class Volume:
    kind: str
    levels: range | None  # None if each pixel has its own, which are then a third input
    groups: int = 1
    mask_left: bool = True
    gain: float = 1.0
    squeezed: bool = False  # the axis of its single channel is left out
    norm: tuple[int, Guard, float] | None = None  # the arguments of `unit`, for a cosine
    power: int = 0  # of a difference's absolute value
    summed: bool = False  # over a difference's channels

    def __call__(self, left: Tensor, right: Tensor, *own: Tensor, last: bool = False) -> Tensor:
        gain, dtype = self.gain, torch.promote_types(left.dtype, right.dtype)
        left, right = left.to(dtype), right.to(dtype)
        if last:
            left, right = channels_last(left), channels_last(right)
        if self.norm is not None:
            left, right, gain = unit(left, *self.norm, gain), unit(right, *self.norm), 1.0
        elif self.kind == "correlation" and gain != 1:
            left, gain = left * gain, 1.0
        with without_autocast(left):
            levels = own[0] if self.levels is None else self.levels
            volume = ops.cost_volume(
                left, right, levels, kind=self.kind, groups=self.groups, mask_left=self.mask_left
            )
            if self.power:
                volume = volume.abs() if self.power == 1 else volume.square()
            if self.summed:
                volume = volume.sum(1, keepdim=True)
        volume = volume if gain == 1 else volume * gain
        return volume[:, 0] if self.squeezed else volume


def propose(graph: Graph, taken: set[Node]) -> Iterator[Swap | Finding]:
    for volume, *hypotheses in (*_sampled_volumes(graph), *zip(_volumes(graph))):
        try:
            is_new = volume.node not in taken and volume.ndim in (4, 5)
            if is_new and (views := _views(volume, hypotheses)):
                yield _fitted(volume, views, hypotheses)
        except Exception as error:  # a reason, or running out of memory
            yield Finding("cost volume", volume.where, proof.reason_of(error))


def _sampled_volumes(graph: Graph) -> Iterator[tuple[Value, Value]]:
    """Those of the cascades, each with its hypotheses, which are subtracted from the columns."""
    for sampler in graph.named("grid_sample"):
        node = sampler.inputs[1].node
        while node and node.name in SMOOTH and (node.name != "sub" or len(node.inputs) != 2):
            node = node.varying[0].node
        if node and node.name == "sub" and (source := node.inputs[1]).ndim == 4:
            later = sampler.outputs[0].onwards(VIEWS | words("mul sub sum mean cat setitem"))
            yield from [(v, source) for v in later if v.shape[-3:] == source.shape[1:]][-1:]


def _volumes(graph: Graph) -> Iterator[Value]:
    """Tensors that were filled or stacked plane by plane, or made from an unfolded view."""
    finished = set()
    for node in graph.named("stack", "cat", "unfold", "setitem", "updated"):
        value = node.outputs[0]
        if node.name in ("stack", "cat"):
            if len(node.inputs) >= _FEWEST_LEVELS and value.shape[-3:-2] == (len(node.inputs),):
                yield value
        elif node.name == "unfold":
            window = node.argument(1, "kernel_size")  # or the axis, for `Tensor.unfold`
            along_rows = window[0] == 1 if isinstance(window, tuple | list) else value.ndim == 5
            later = value.onwards(VIEWS | {"mul", "sum", "mean", "flip"})
            if along_rows:
                yield from [each for each in later if each.made_by in ("sum", "mean", "flip")][-1:]
        elif value.memory not in finished and value.shape == value.memory.first.shape:
            fills = [write for write in value.memory.writes if write.name in ("setitem", "copy")]
            if len(fills) >= _FEWEST_LEVELS and fills[-1].index <= node.index:
                finished.add(value.memory)
                yield value


def _views(volume: Value, hypotheses: list[Value]) -> list[Value] | None:
    """The latest two feature maps that it is computed from. None if it is no cost volume."""
    shape, frontier, shifts = (volume.shape[0], *volume.shape[-2:]), {volume}, False
    while frontier:
        value = max(frontier, key=lambda each: each.node.index if each.node else -1)
        if (node := value.node) is None or node.name.startswith(("conv", "linear")):
            break
        frontier = (frontier | {*node.varying}) - {value, *hypotheses}
        if node.name in ("getitem", "narrow"):
            shifts |= node.inputs[0].shape[-1:] != value.shape[-1:]
        shifts |= node.name in ("pad", "roll", "unfold", "grid_sample")
        sizes = [view.shape for view in frontier]
        if (
            shifts
            and len(sizes) == 2
            and sizes[0] == sizes[1]
            and sizes[0][:1] + sizes[0][2:] == shape
        ):
            return sorted(frontier, key=lambda view: min(user.index for user in view.users))
    if shifts or volume.shape[-3] <= len(volume.memory.writes):
        raise proof.Unprovable("it is not made from just two feature maps of its own size")
    return None


def _fitted(volume: Value, views: list[Value], hypotheses: list[Value]) -> Swap:
    """The first of our volumes that gives the same top row. The proof then compares them whole."""
    inputs, depth = [*views, *hypotheses], volume.shape[-3]
    nodes = [node for node in between(inputs, [volume]) if not node.constant]
    for node in nodes:  # before any of them runs again, as it may draw random numbers
        if node.name not in SMOOTH | _NORMS | {"abs", "grid_sample"}:
            raise proof.Unprovable(f"it also runs {node.name} ({node.where})")
    ranges = [range(0, step * depth, step) for step in (1, 2, 4, -1)]
    ranges += [range(depth)[::-1], range(-(depth // 2), depth - depth // 2)]
    spreads = dict.fromkeys(hypotheses, volume.shape[-1] / 2)  # they pass both ends of a row
    with proof.exactly():
        tensors = proof.draw(inputs, spreads)
        target = proof.in_float64(inputs, [volume])(tensors)[0][:1, ..., :1, :].clone()
        rows = [tensor[:1, :, :1] for tensor in tensors]
        for levels, order in itertools.product([None] if hypotheses else ranges, (1, -1)):
            for plan in _candidates(nodes, views[0].shape[1], volume.shape, levels):
                ours = plan(*rows[:2][::order], *rows[2:])
                gain = _gain(ours, target) if ours.shape == target.shape else None
                if gain and proof.agree([gain * ours], [target], proof.EXACT):
                    inputs[:2], plan = views[::order], replace(plan, gain=gain)
                    _check_near_zero(plan, inputs, volume, spreads)
                    return _swap(plan, inputs, volume, spreads)
    raise proof.Unprovable(_NO_MATCH)


def _check_near_zero(
    plan: Volume, inputs: list[Value], volume: Value, spreads: dict[Value, float]
) -> None:
    """An epsilon is lost beside ordinary numbers, but decides the result where features vanish."""
    tensors = proof.draw(inputs, spreads | dict.fromkeys(inputs[:2], 1e-30))
    theirs = proof.in_float64(inputs, [volume])(tensors)[0][:1, ..., :1, :]
    if not proof.agree([plan(*(each[:1, :, :1] for each in tensors))], [theirs], proof.EXACT):
        raise proof.Unprovable("it differs from ours near zero, as with an added epsilon")


def _swap(plan: Volume, inputs: list[Value], volume: Value, spreads: dict[Value, float]) -> Swap:
    name = "cosine" if plan.norm else plan.kind.replace("concat", "concatenation")
    known = SMOOTH.union(_NORMS if plan.norm else (), ["abs"] * (plan.power == 1))
    if plan.levels is None:
        name, known = f"per-pixel {name}", known | {"grid_sample"}
    last = partial(plan, last=True)
    return Swap(f"{name} volume", plan, inputs, [volume], known, spreads, channels_last=last)


def _candidates(nodes: list[Node], channels: int, shape: tuple, levels: Any) -> Iterator[Volume]:
    wide, base = 1 if len(shape) == 4 else shape[1], partial(Volume, squeezed=len(shape) == 4)
    masks = (False,) if levels is None else (True, False)  # a mask on hypotheses is not smooth
    if wide == 2 * channels:
        yield from (base("concat", levels, mask_left=mask) for mask in masks)
    guards = {_guard(node) for node in nodes if node.name in _NORMS}
    if channels % wide == 0 and not guards:
        yield base("correlation", levels, wide)
    elif channels % wide == 0 and len(guards) == 1 and levels and (guard := min(guards))[1] > 0:
        for groups in {wide, 1}:
            yield base("correlation", levels, wide, norm=(groups, *guard))
    for power, mask in itertools.product((0, 1, 2) if wide in (1, channels) else (), masks):
        yield base("difference", levels, 1, mask, power=power, summed=wide == 1)


def _guard(norm: Node) -> tuple[Guard, float]:
    """How a cosine keeps its divisor from zero. Without a floor, its NaNs would not be ours."""
    if norm.name == "normalize":
        return "clamped", norm.argument(3, "eps", 1e-12)
    addition = norm.outputs[0].next_node("add")
    floor = addition and addition.other_operand(norm.outputs[0])
    return "added", floor if isinstance(floor, float) else 0.0


def _gain(ours: Tensor, theirs: Tensor) -> float:
    """The factor that takes `ours` nearest to `theirs`."""
    gain = ((ours * theirs).sum() / ours.square().sum()).item()
    return gain if 0 < abs(gain) < math.inf and abs(gain - 1) > 1e-12 else 1.0
