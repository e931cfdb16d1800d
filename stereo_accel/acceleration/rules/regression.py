"""Trilinear resizing, a softmax over disparities and a weighted sum, as one `soft_argmin`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stereo_accel import ops
from stereo_accel.acceleration.graph import Graph, Node, Value
from stereo_accel.acceleration.swap import SMOOTH, VIEWS, Swap

_KIND = "disparity regression"


@dataclass
class Regression:
    size: tuple[int, ...] | None
    align_corners: bool
    gain: float
    shape: tuple[int, ...]  # of the result
    per_pixel: bool = False
    top_k: int | None = None

    def __call__(self, cost: Tensor, values: Any = None) -> Tensor:
        cost = cost if cost.ndim == 4 else cost.squeeze(1)
        cost = cost if self.gain == 1 else cost * self.gain
        if self.per_pixel:
            sides = self.size or cost.shape[1:]
            values = (values if values.ndim != 5 else values.squeeze(1)).expand(len(cost), *sides)
        elif values is not None:
            values = values.flatten()
        disparity = ops.soft_argmin(
            cost, self.size, align_corners=self.align_corners, values=values, top_k=self.top_k
        )
        # The backward pass keeps this tensor, and the caller may scale the result in place.
        return (disparity.clone() if disparity.requires_grad else disparity).view(self.shape)


def propose(graph: Graph, taken: set[Node]) -> Iterator[Swap]:
    for softmax in graph.named("softmax"):
        logits, axis = softmax.inputs[0], softmax.argument(1, "dim")
        if not _is_cost(logits) or axis is None or axis % logits.ndim != logits.ndim - 3:
            continue
        probability = softmax.outputs[0].onwards(VIEWS)[-1]
        for user in probability.users:
            if (found := _expectation(user, probability)) is not None:
                yield _of_likeliest(logits, *found) or _swap(logits, *found)
                break


def _is_cost(value: Value) -> bool:
    return 0 not in value.shape and (value.ndim == 4 or (value.ndim == 5 and value.shape[1] == 1))


def _expectation(node: Node, probability: Value) -> tuple[Value, Value] | None:
    """The disparities that `node` weights, and their sum."""
    depth = probability.shape[-3] if _is_cost(probability) else 0
    if node.name == "conv3d":  # OpenStereo keeps them in a frozen filter
        values = node.argument(1, "weight")
        return (values, node.outputs[0]) if values.shape == (1, 1, depth, 1, 1) else None
    values = node.other_operand(probability) if node.name == "mul" else None
    total = node.outputs[0].next_node("sum")
    if total is None or not isinstance(values, Value) or values.shape[-3:-2] != (depth,):
        return None
    if math.prod(total.outputs[0].shape) * depth != math.prod(probability.shape):
        return None
    smallest = min(values.backwards(("repeat", "expand")), key=lambda each: math.prod(each.shape))
    return smallest if math.prod(smallest.shape) == depth else values, total.outputs[0]


def _of_likeliest(logits: Value, values: Value, result: Value) -> Swap | None:
    """CoEx's form, whose softmax takes only the few largest costs."""
    picked = values.node if values.made_by == "gather" else None
    ranking = (picked.inputs[1] if picked else values).backwards(VIEWS)[-1].node
    if ranking is None or ranking.name not in ("sort", "topk") or not _is_cost(ranking.inputs[0]):
        return None
    inputs = [ranking.inputs[0], *(picked.inputs[:1] if picked else ())]
    plan = Regression(None, False, 1.0, result.shape, picked is not None, logits.shape[-3])
    return Swap(f"top-k {_KIND}", plan, inputs, [result], SMOOTH | {ranking.name, "gather"})


def _swap(logits: Value, values: Value, result: Value) -> Swap:
    """Go back from the softmax over whatever `soft_argmin` can do in its place."""
    varies = math.prod(values.shape) != logits.shape[-3]
    per_pixel, gain = varies or (values.requires_grad and result.requires_grad), 1.0
    for step in logits.backwards(VIEWS | {"neg", "mul", "div"}):
        if (node := step.node) is None or step.only_user is None or node.has_effect:
            break
        if not _is_cost(step) or step.shape[-3:] != logits.shape[-3:]:
            break
        if node.name == "interpolate" and node.argument(3, "mode") == "trilinear":
            corners = bool(node.argument(4, "align_corners"))
            plan = Regression(step.shape[2:], corners, gain, result.shape, per_pixel)
            return Swap(_KIND, plan, [node.inputs[0], values], [result])
        if node.name in ("neg", "mul", "div"):
            factor = -1 if node.name == "neg" else node.other_operand(node.inputs[0])
            if not (isinstance(factor, int | float) and factor):
                break
            gain *= 1 / factor if node.name == "div" else factor
    plan = Regression(None, False, 1.0, result.shape, per_pixel)
    return Swap(_KIND, plan, [logits, values], [result])
