"""Cost volumes: each left pixel, paired with the right pixels of a range of disparities."""

import heapq
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stereo_accel import ops
from stereo_accel.acceleration import proof
from stereo_accel.acceleration.graph import Graph, Node, Value, between
from stereo_accel.acceleration.swap import SMOOTH, VIEWS, Finding, Swap, next_node, onwards, words
from stereo_accel.kernels.disparity.cost_volume.normalising import Guard, unit
from stereo_accel.kernels.runtime.layout import channels_last
from stereo_accel.kernels.runtime.precision import without_autocast

_NORMS = frozenset(("norm", "linalg_norm", "linalg_vector_norm", "normalize"))
_FEWEST_LEVELS = 3
_ARRANGING = VIEWS | words("grid_sample stack cat setitem repeat expand add sub mul div sum mean")
_NO_MATCH = "it is no concatenation, difference, correlation or cosine with zeros outside"


class Volume(NamedTuple):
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
        left, right = (
            channels_last(view) if last else view for view in (left.to(dtype), right.to(dtype))
        )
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
    for volume, views in (*_sampled_volumes(graph), *((each, None) for each in _volumes(graph))):
        found: Swap | Finding | None = None
        try:
            if volume.node not in taken and volume.ndim in (4, 5):
                views = views or _views(volume)
                found = _fitted(volume, views) if views else None
        except Exception as error:  # a reason, or running out of memory
            found = Finding("cost volume", volume.where, proof.reason_of(error))
        if found is not None:
            yield found


def _sampled_volumes(graph: Graph) -> Iterator[tuple[Value, list[Value]]]:
    """Those of the cascades, each with its left view, its right view and its hypotheses."""
    for sampler in graph.named("grid_sample"):
        right, position = sampler.inputs
        while position.node is not None and len(varying := position.node.varying) == 1:
            adds_columns = position.made_by == "sub" and len(position.node.inputs) == 2
            position = varying[0]
            if adds_columns:
                break
        if position.ndim != 4 or position.shape[2:] != right.shape[2:]:
            continue
        steps = VIEWS | {"mul", "sub", "sum", "mean", "cat", "setitem"}
        for volume in reversed(onwards(sampler.outputs[0], steps)):
            sources = _sources(volume, right.shape, position) - {right, position}
            if volume.shape[-3:] == position.shape[1:] and [v.shape for v in sources] == [
                right.shape
            ]:
                yield volume, [*sources, right, position]
                break


def _sources(value: Value, shape: tuple[int, ...], known: Value) -> set[Value]:
    """The latest tensors of this shape, and any others, that `value` is computed from."""
    if value.shape == shape or value is known or value.made_by not in _ARRANGING:
        return {value}
    return {each for part in value.node.varying for each in _sources(part, shape, known)}  # type: ignore[arg-type]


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
            later = onwards(value, VIEWS | {"mul", "sum", "mean", "flip"})
            if along_rows:
                yield from [each for each in later if each.made_by in ("sum", "mean", "flip")][-1:]
        elif value.memory not in finished and value.shape == value.memory.shape:
            fills = [write for write in value.memory.writes if write.name in ("setitem", "copy")]
            if len(fills) >= _FEWEST_LEVELS and fills[-1].index <= node.index:
                finished.add(value.memory)
                yield value


def _views(volume: Value) -> list[Value] | None:
    """The latest two feature maps that it is computed from. None if it is no cost volume."""
    shape = (volume.shape[0], *volume.shape[-2:])
    frontier, waiting, shifts = {volume}, [(0, 0, volume)], 0
    while waiting:
        value = heapq.heappop(waiting)[2]
        node = value.node
        if node is None or node.name.startswith(("conv", "linear")):
            break
        frontier.remove(value)
        sliced = (
            node.name in ("getitem", "narrow") and node.inputs[0].shape[-1:] != value.shape[-1:]
        )
        shifts += sliced or node.name in ("pad", "roll", "unfold")
        for source in set(node.varying) - frontier:
            frontier.add(source)
            heapq.heappush(waiting, (-source.node.index if source.node else 1, id(source), source))
        sizes = [view.shape for view in frontier]
        if shifts and sizes == sizes[:1] * 2 and (sizes[0][0], *sizes[0][2:]) == shape:
            return sorted(frontier, key=lambda view: min(user.index for user in view.users))
    if shifts or volume.shape[-3] <= len(volume.memory.writes):
        raise proof.Unprovable("it is not made from just two feature maps of its own size")
    return None


def _fitted(volume: Value, views: list[Value]) -> Swap:
    """The first of our volumes that gives the same top row. The proof then compares them whole."""
    nodes = [node for node in between(views, [volume]) if not node.constant]
    for node in nodes:  # before any of them runs again, as it may draw random numbers
        if node.name not in SMOOTH | _NORMS | {"abs", "grid_sample"}:
            raise proof.Unprovable(f"it also runs {node.name} ({node.where})")
    spreads = dict.fromkeys(views[2:], volume.shape[-1] / 2)  # hypotheses pass both ends of a row
    with proof.exactly():
        run, tensors = proof.in_float64(views, [volume]), proof.draw(views, spreads)
        target = run(tensors)[0][:1, ..., :1, :].clone()
        rows = [tensor[:1, :, :1] for tensor in tensors]
        for order, levels in [(1, None)] if spreads else _levels(run, tensors, target):
            for plan in _candidates(nodes, views[0].shape[1], volume.shape, levels):
                ours = plan(*rows[::order])
                gain = _gain(ours, target) if ours.shape == target.shape else None
                if gain and proof.agree([gain * ours], [target], proof.EXACT):
                    return _swap(plan._replace(gain=gain), views[::order], volume, spreads)
    raise proof.Unprovable(_NO_MATCH)


def _swap(plan: Volume, views: list[Value], volume: Value, spreads: dict[Value, float]) -> Swap:
    name = "cosine" if plan.norm else plan.kind.replace("concat", "concatenation")
    known = SMOOTH.union(_NORMS if plan.norm else (), ["abs"] * (plan.power == 1))
    if plan.levels is None:
        name, known = f"per-pixel {name}", known | {"grid_sample"}
    last = partial(plan, last=True)
    return Swap(f"{name} volume", plan, views, [volume], known, spreads=spreads, channels_last=last)


def _levels(
    run: proof.Program, tensors: list[Tensor], target: Tensor
) -> Iterator[tuple[int, range]]:
    """Guesses at which view is the left, and at the disparities. Most models use the first two."""
    depth, width = target.shape[-3], target.shape[-1]
    yield from ((order, range(depth)) for order in (1, -1))
    for order in (1, -1):
        seen = {}
        for column in (0, width - 1):  # change a column of the right view, and see where it shows
            changed = [tensor.clone() for tensor in tensors]
            changed[::order][1][..., column].neg_()
            moved = (run(changed)[0][:1, ..., :1, :] != target).movedim(-3, 0).flatten(1, -2).any(1)
            seen |= {
                level: row.index(True) - column
                for level, row in enumerate(moved.tolist())
                if sum(row) == 1
            }
        if len(seen) > 1:
            (first, start), (second, following) = sorted(seen.items())[:2]
            if step := (following - start) // (second - first):
                yield order, range(start - first * step, start + (depth - first) * step, step)


def _candidates(
    nodes: list[Node], channels: int, shape: tuple, levels: range | None
) -> Iterator[Volume]:
    squeezed, names = len(shape) == 4, {node.name for node in nodes}
    wide = 1 if squeezed else shape[1]
    masks = (False,) if levels is None else (True, False)  # a mask on hypotheses is not smooth
    if wide == 2 * channels:
        yield from (Volume("concat", levels, mask_left=mask) for mask in masks)
    if channels % wide == 0:
        correlation = Volume("correlation", levels, wide, squeezed=squeezed)
        if not names & {*_NORMS, "sqrt", "rsqrt"}:
            yield correlation
        for guard, floor in _guards(nodes) if levels else ():
            yield from (correlation._replace(norm=(groups, guard, floor)) for groups in {wide, 1})
    for power in (0, 1, 2) if wide in (1, channels) else ():
        for mask in masks:
            yield Volume(
                "difference", levels, 1, mask, squeezed=squeezed, power=power, summed=wide == 1
            )


def _guards(nodes: list[Node]) -> set[tuple[Guard, float]]:
    """How a cosine keeps its divisor from zero. It is read, as random numbers could not show it."""
    found: set[tuple[Guard, float]] = set()
    for node in nodes:
        if node.name == "normalize":
            found.add(("clamped", node.argument(3, "eps", 1e-12)))
        elif node.name in (*_NORMS, "sqrt", "rsqrt"):
            before, after = node.inputs[0].node, next_node(node.outputs[0], "add")
            if floor := after and _number(after):
                found.add(("added", floor))
            elif floor := before and before.name == "add" and _number(before):
                found.add(("squared", math.sqrt(abs(floor))))
            else:
                found.add(("added", 0.0))
    return found if len(found) == 1 else set()


def _number(node: Node) -> float | None:
    return next((each for each in node.args if isinstance(each, float)), None)


def _gain(ours: Tensor, theirs: Tensor) -> float:
    """The factor that takes `ours` nearest to `theirs`."""
    gain = ((ours * theirs).sum() / ours.square().sum()).item()
    return gain if 0 < abs(gain) < math.inf and abs(gain - 1) > 1e-12 else 1.0
