"""RAFT's and IGEV's lookups, which sample pyramids around each pixel's present estimate.

The pyramids are the user's own, however they were built. Only the sampling is replaced.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from stereo_accel import ops
from stereo_accel.acceleration.graph import Graph, Node, Value, between
from stereo_accel.acceleration.program import Program
from stereo_accel.acceleration.proof import in_float64
from stereo_accel.acceleration.swap import SMOOTH, VIEWS, Swap


class Pyramid(NamedTuple):
    levels: list[Value]
    position: Value  # in its finest level
    sources: set[Value]  # what the positions in all of its levels are computed from
    radius: int


@dataclass
class Lookup:
    """It takes the tensors that the positions are computed from, and then the pyramids' levels."""

    grid: tuple[int, ...]  # B, H, W
    pyramids: list[tuple[int, int]]  # how many levels each has, and its radius
    order: list[tuple[int, int]]  # the pyramid and the level of each part of the result
    positions: dict[bool, Program] = field(repr=False)  # by whether they are in float64

    def __call__(self, *tensors: Tensor) -> Tensor:
        start, samples = len(tensors) - len(self.order), []
        positions = self.positions[tensors[0].dtype == torch.float64](tensors[:start])
        for position, (count, radius) in zip(positions, self.pyramids, strict=True):
            levels, start = tensors[start : start + count], start + count
            rows = [level.reshape(*self.grid, -1, level.shape[-1]) for level in levels]
            samples.append(ops.correlation_lookup(rows, position.reshape(self.grid), radius))
        if len(samples) == 1:
            return samples[0]
        parts = [s.chunk(count, 1) for s, (count, _) in zip(samples, self.pyramids, strict=True)]
        return torch.cat([parts[pyramid][level] for pyramid, level in self.order], 1)


def propose(graph: Graph, taken: set[Node]) -> Iterator[Swap]:
    for cat in graph.named("cat"):
        samplers = [part.backwards(VIEWS)[-1].node for part in cat.inputs]
        if not all(node is not None and node.name == "grid_sample" for node in samplers):
            continue
        pixels = samplers[0].inputs[0].shape[0]  # type: ignore[union-attr]
        images = [
            v
            for v in cat.outputs[0].onwards(VIEWS)
            if v.ndim == 4 and v.made_by in ("permute", "contiguous")
        ]
        images = [v for v in images if v.shape[0] * v.shape[2] * v.shape[3] == pixels]
        if images and (swap := _swap(samplers, images[-1])):  # type: ignore[arg-type]
            yield swap


def _swap(samplers: list[Node], result: Value) -> Swap | None:
    pyramids, order = list[Pyramid](), []
    for sampler in samplers:
        level, grid = sampler.inputs
        position, taps = _position(grid, level.shape[0]), math.prod(grid.shape[1:-1])
        if position is None or level.ndim != 4 or level.shape[2] != 1 or taps % 2 == 0:
            return None
        new = Pyramid([level], position, _sources(position), taps // 2)
        index = next(
            (i for i, known in enumerate(pyramids) if _continues(known, new)), len(pyramids)
        )
        if index == len(pyramids):
            pyramids.append(new)
        else:
            pyramids[index].levels.append(level)
        order.append((index, len(pyramids[index].levels) - 1))

    sources = sorted({source for each in pyramids for source in each.sources}, key=_age)
    ends, mode = [each.position for each in pyramids], samplers[0].mode
    written = Program(between(sources, ends), sources, ends, mode)
    positions = {False: written, True: in_float64(sources, ends)}
    sizes = [(len(each.levels), each.radius) for each in pyramids]
    plan = Lookup((result.shape[0], *result.shape[2:]), sizes, order, positions)
    # Positions are drawn over the narrowest pyramid and beyond both of its ends.
    spreads = dict.fromkeys(sources, float(min(each.levels[0].shape[-1] for each in pyramids)))
    inputs = [*sources, *(level for each in pyramids for level in each.levels)]
    return Swap("correlation lookup", plan, inputs, [result], SMOOTH | {"grid_sample"}, spreads)


def _age(value: Value) -> int:
    return min(user.index for user in value.users)


def _continues(pyramid: Pyramid, new: Pyramid) -> bool:
    finer, coarser = pyramid.levels[-1].shape, new.levels[0].shape
    return pyramid[2:] == new[2:] and (*finer[:-1], finer[-1] // 2) == coarser


def _position(grid: Value, pixels: int) -> Value | None:
    """Go back from a sampling grid to the one number for each pixel that the taps were added to."""
    value = grid
    while math.prod(value.shape) != pixels:
        if value.node is None or not value.node.inputs:
            return None
        value = max(value.node.varying, key=lambda each: math.prod(each.shape))
    return value


def _sources(value: Value, sums: int = 1) -> set[Value]:
    """What `value` is a multiple of, or a sum of multiples of."""
    value = next(v for v in value.backwards(VIEWS | {"mul", "div"})[::-1] if v.dtype == value.dtype)
    node = value.node
    if node is None or node.name not in ("add", "sub") or node.has_effect or not sums:
        return {value}
    if [part.dtype.is_floating_point for part in node.inputs] != [True, True]:
        return {value}
    return {source for part in node.inputs for source in _sources(part, sums - 1)}
