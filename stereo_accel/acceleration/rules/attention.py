"""Attention along rows, with heads and a relative position bias that is looked up in a table.

PyTorch's fused attention would have to store such a bias, and its gradient, for every row. Without
a bias it is as fast as ours, so that form is left alone.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from stereo_accel import ops
from stereo_accel.acceleration import proof
from stereo_accel.acceleration.graph import Graph, Node, Value
from stereo_accel.acceleration.swap import SMOOTH, VIEWS, Swap

_LOOKUPS = VIEWS | {"embedding", "index_select", "expand"}


@dataclass
class Attention:
    """It takes the operands of the two products, `[..., heads, W, C]` but for transposed keys."""

    scale: float
    places: Tensor  # of our `[heads, 2W - 1]` bias in the user's table

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
        heads, bias = len(self.places), table.flatten()[self.places]
        rows = [
            each.flatten(0, -4).transpose(1, 2).flatten(2).mT[:, :, None]
            for each in (query, key.mT, value)
        ]
        out = ops.epipolar_attention(*rows, scale=self.scale, heads=heads, bias=bias)
        out = out.clone() if out.requires_grad else out  # the backward pass keeps it
        return out[:, :, 0].unflatten(1, (heads, -1)).mT.reshape(value.shape)


def propose(graph: Graph, taken: set[Node]) -> Iterator[Swap]:
    for softmax in graph.named("softmax"):
        logits, mixing = softmax.inputs[0], softmax.outputs[0].next_node("matmul")
        if mixing is None or logits.made_by != "add" or logits.ndim < 4:
            continue
        scores, bias = logits.node.inputs[0], logits.node.inputs[-1]  # type: ignore[union-attr]
        scale, product = 1.0, scores.node
        if product is not None and product.name in ("mul", "div") and len(product.inputs) == 1:
            factor = product.other_operand(product.inputs[0]) or 1.0
            scale, product = factor if product.name == "mul" else 1 / factor, product.inputs[0].node
        table = bias.backwards(_LOOKUPS)[-1]
        if product is None or product.name != "matmul" or table.tensor is None:
            continue
        *_, heads, width, keys = logits.shape
        if width == keys and math.prod(bias.shape) == heads * width * width:
            inputs = [*product.inputs, mixing.inputs[1], table]
            plan = Attention(scale, _places(table, bias, heads, width))
            yield Swap("attention with a bias", plan, inputs, mixing.outputs, SMOOTH | _LOOKUPS)


def _places(table: Value, bias: Value, heads: int, width: int) -> Tensor:
    """Look up each entry's own index, and read off the first query's and the first key's."""
    with proof.exactly():
        indices = torch.arange(math.prod(table.shape), dtype=torch.float64, device=table.device)
        found = proof.in_float64([table], [bias])([indices.view(table.shape)])[0]
        found = found.reshape(heads, width, width).long()
        return torch.cat([found[:, 0].flip(1), found[:, 1:, 0]], 1)
