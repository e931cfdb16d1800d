"""NAFNet's and NAFSSR's blocks, and iPASSR's dense blocks.

The published attribute names say which parameter is which. What a block computes is then proved
like anything else.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from stereo_accel import ops
from stereo_accel.acceleration.graph import Graph, Node, Value, between
from stereo_accel.acceleration.swap import SMOOTH, Finding, Swap
from stereo_accel.kernels.pointwise import MAX_FUSED_CHANNELS
from stereo_accel.kernels.restoration.naf import naf_chain
from stereo_accel.kernels.restoration.naf.weights import BLOCK_TENSORS, SCAM_TENSORS
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.nn.pairs import join_views, split_views

Window = tuple[int, int] | None
_RELUS = frozenset(("relu", "leaky_relu"))


@dataclass
class Block:
    window: Window

    def __call__(self, x: Tensor, *tensors: Tensor) -> Tensor:
        return naf_chain(x, [tensors], window=self.window)[0]


@dataclass
class Stages:
    """A SCAM alone, or `depth` times a NAFBlock on each view and then a SCAM."""

    depth: int = 0
    window: Window = None

    def __call__(self, left: Tensor, right: Tensor, *tensors: Tensor) -> list[Tensor]:
        split, size = len(BLOCK_TENSORS) * bool(self.depth), len(tensors) // max(self.depth, 1)
        stages = [tensors[start : start + size] for start in range(0, len(tensors), size)]
        blocks, scams = [s[:split] for s in stages if split], [s[split:] for s in stages]
        both = join_views(left, right)
        both = naf_chain(both, blocks, scams, window=self.window, overwrite=True)[0]
        return [in_layout_of(left, view) for view in split_views(both)]


@dataclass
class Dense:
    slope: float

    def __call__(self, x: Tensor, *tensors: Tensor) -> Tensor:
        layers = tensors[:-2:2], tensors[1:-2:2]
        return ops.dense_block(x, *layers, *tensors[-2:], negative_slope=self.slope)


def propose(graph: Graph, taken: set[Node]) -> Iterator[Swap | Finding]:
    for module, inputs, outputs in graph.calls:
        for kind, names, views in _forms(module):
            try:
                tensors = [graph.held[id(tensor)] for tensor in attrgetter(*names)(module)]
            except (AttributeError, KeyError):
                continue
            ends = [*inputs[:views], *outputs[:views]]
            if len(ends) != 2 * views or any(value.shape != ends[0].shape for value in ends):
                continue
            if all(value.node is not None and value not in inputs for value in outputs):
                if kind != "dense block" and ends[0].shape[1] > MAX_FUSED_CHANNELS:
                    yield Finding(kind, "", f"our kernels take up to {MAX_FUSED_CHANNELS} channels")
                else:
                    yield _swap(kind, module, [*inputs[:views], *tensors], outputs[:views])


def _forms(module: nn.Module) -> Iterator[tuple[str, Sequence[str], int]]:
    """What the module may be, the names of its tensors, and how many views it takes."""
    children = dict(module.named_children())
    if "sca" in children:
        yield "NAFBlock", BLOCK_TENSORS, 1
    if "l_proj1" in children:
        yield "SCAM", SCAM_TENSORS, 2
    if "LFF" in children:
        yield "dense block", [name for name, _ in module.named_parameters()], 1


def _swap(kind: str, module: Any, inputs: list[Value], outputs: list[Value]) -> Swap:
    # Weights are drawn at a size that keeps features near 1, where no softmax is saturated.
    spreads = {v: math.prod(v.shape[1:]) ** -0.5 for v in inputs if v.tensor is not None}
    function: Any = Stages()
    known = SMOOTH
    if kind == "NAFBlock":
        size = getattr(next(module.sca.children(), None), "kernel_size", None)
        function = Block(tuple(size) if isinstance(size, list | tuple) else None)  # type: ignore[arg-type]
    elif kind == "dense block":
        # Random numbers fall on both sides of a ReLU's kink if a convolution comes just before.
        relus = [node for node in between(inputs, outputs) if node.name in _RELUS]
        if relus and all(node.inputs[0].made_by == "conv2d" for node in relus):
            known |= _RELUS
        leaky = relus and relus[0].name == "leaky_relu"
        function = Dense(relus[0].argument(1, "negative_slope", 0.01) if leaky else 0.0)
    return Swap(kind, function, inputs, outputs, known, spreads=spreads)


def chained(swaps: list[Swap]) -> list[Swap]:
    """Join each SCAM with the NAFBlocks before it, and such stages with each other."""
    made_by = {value: swap for swap in swaps for value in swap.outputs}
    joined = dict.fromkeys(swaps)

    def absorb(parts: list[Swap], function: Stages, inputs: list[Value]) -> Swap | None:
        """One swap for `parts`, if nothing else sees what they hand to each other."""
        swap = Swap("NAFSSR stages", function, inputs, parts[-1].outputs)
        nodes = set(swap.nodes)
        handed = [value for part in parts[:-1] for value in part.outputs]
        if any(value.returned or not nodes.issuperset(value.users) for value in handed):
            return None
        if len({part.nodes[-1].mode for part in parts}) > 1 or inputs[0].dtype != inputs[1].dtype:
            return None
        for part in parts:
            del joined[part]
        joined[swap] = None
        made_by.update(dict.fromkeys(swap.outputs, swap))
        return swap

    for scam in [swap for swap in swaps if isinstance(swap.function, Stages)]:
        left, right = (made_by.get(view) for view in scam.inputs[:2])
        if left is None or right is None or left is right:
            continue
        if not isinstance(block := left.function, Block) or block != right.function:
            continue
        views, weights = [left.inputs[0], right.inputs[0]], [*left.inputs[1:], *scam.inputs[2:]]
        if left.inputs[1:] != right.inputs[1:]:
            continue
        window, before = block.window, made_by.get(views[0])
        stage = absorb([left, right, scam], Stages(1, window), [*views, *weights])
        if stage and before in joined and list(before.outputs) == views:
            depth = getattr(before.function, "depth", 0)
            if depth and before.function == Stages(depth, window):
                absorb([before, stage], Stages(depth + 1, window), [*before.inputs, *weights])
    return list(joined)
