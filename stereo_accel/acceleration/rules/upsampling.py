"""RAFT's and IGEV's learned upsampling, which mixes each pixel's nine coarse neighbours."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from stereo_accel import ops
from stereo_accel.acceleration.graph import Graph, Node, Value
from stereo_accel.acceleration.swap import VIEWS, Swap
from stereo_accel.kernels.disparity.convex_upsample.op import LARGEST_FACTOR, MOST_CHANNELS


@dataclass
class Upsampling:
    factor: int
    normalised: bool
    gain: float
    shape: tuple[int, ...]  # of the result

    def __call__(self, coarse: Tensor, weights: Tensor) -> Tensor:
        coarse = coarse if self.gain == 1 else coarse * self.gain
        fine = ops.convex_upsample(coarse, weights, self.factor, normalised=self.normalised)
        return fine.view(self.shape)


def propose(graph: Graph, taken: set[Node]) -> Iterator[Swap]:
    for unfold in graph.named("unfold"):
        coarse = unfold.inputs[0]
        neighbours = unfold.outputs[0].onwards(VIEWS | {"interpolate"})[-1]
        if coarse.ndim != 4 or not 0 < coarse.shape[1] <= MOST_CHANNELS:
            continue
        product = neighbours.next_node("mul")
        total = product and product.outputs[0].next_node("sum")
        shares = product and product.other_operand(neighbours)
        if total is None or not isinstance(shares, Value):
            continue
        batch, _, height, width = coarse.shape
        factor = math.isqrt(math.prod(total.outputs[0].shape) // max(math.prod(coarse.shape), 1))
        size = factor * height, factor * width
        results = total.outputs[0].onwards(VIEWS | {"pixel_shuffle"})
        fine = next((value for value in results if value.shape[-2:] == size), None)
        shapes = (batch, 9, *size), (batch, 9 * factor**2, height, width)
        weights, normalised = _weights(shares, *shapes)
        if fine is None or weights is None or not 2 <= factor <= LARGEST_FACTOR:
            continue
        # Our operator multiplies by the factor, which most callers have just done themselves.
        source, gain = coarse, 1 / factor
        if (node := coarse.node) and coarse.only_user and not node.has_effect:
            scaled = node.name == "mul" and node.other_operand(node.inputs[0]) == factor
            source, gain = (node.inputs[0], 1.0) if scaled else (source, gain)
        kind = "context upsampling" if weights.shape[1] == 9 else "convex upsampling"
        plan = Upsampling(factor, normalised, gain, fine.shape)
        yield Swap(kind, plan, [source, weights], [fine])


def _weights(shares: Value, *shapes: tuple[int, ...]) -> tuple[Value | None, bool]:
    """The earliest tensor of one of these shapes that only this upsampling uses, and whether it
    has been through its softmax."""
    best: tuple[Value | None, bool] = None, True
    softmaxes = 0
    for value in shares.backwards(VIEWS | {"softmax"}):
        if value.shape in shapes and (best[0] is None or (best[1] and softmaxes == 1)):
            best = value, softmaxes == 0
        if value.only_user is None:
            break
        softmaxes += value.made_by == "softmax"
    return best
