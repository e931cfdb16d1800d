"""The parameters of NAFSSR's two blocks, and the tables in which a chain's kernels take them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

EPS = 1e-6

# Published names, in the order of the tables: 1x1 weights and gains, then vectors, then taps.
BLOCK_TENSORS = (
    *("conv1.weight", "conv4.weight", "conv3.weight", "conv5.weight", "sca.1.weight"),
    *("beta", "gamma"),
    *("conv1.bias", "conv4.bias", "conv3.bias", "conv5.bias", "sca.1.bias"),
    *("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias", "conv2.bias"),
    "conv2.weight",
)
SCAM_TENSORS = (
    *("l_proj1.weight", "r_proj1.weight", "r_proj2.weight", "l_proj2.weight", "beta", "gamma"),
    *("l_proj1.bias", "r_proj1.bias", "r_proj2.bias", "l_proj2.bias"),
    *("norm_l.weight", "norm_l.bias", "norm_r.weight", "norm_r.bias"),
)

# So this is where each C x C layer lies in a block. EXPAND and WIDEN have two, one for each half.
EXPAND, WIDEN, PROJECT, NARROW, CHANNEL_GAIN = 0, 2, 4, 5, 6
# And in a SCAM: two each, for the left view's result and then the right's.
QUERY, VALUE = 0, 2


class Tables(NamedTuple):
    """The parameters of several blocks of one kind, or their gradients, a block to each entry.

    Both kinds begin with the layers that follow their two norms, and go on with the two layers
    that their gains scale.
    """

    rows: Tensor  # [blocks, layers * C + 2, C]: the matrices, then beta and gamma
    vectors: Tensor  # [blocks, layers + 4 or 6, C]: biases, the two norms, the depthwise bias
    taps: Any = None  # [blocks, 2C, 9]

    def depthwise(self, block: int) -> tuple[Tensor, Tensor]:
        """A NAFBlock's depthwise weights and bias, as the gate's kernels take them."""
        return self.taps[block], self.vectors[block, -2:]


class Kind(NamedTuple):
    """NAFBlock or SCAM."""

    layers: int  # how many C x C layers it has
    per_norm: int  # and how many of them follow each norm
    vectors: int
    tables: tuple[slice, ...]  # which of its tensors go into each table

    @property
    def size(self) -> int:
        return self.tables[-1].stop

    def gather(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Tables from whole blocks' tensors in a row, in their own dtype and any strides."""
        if not parameters:
            return []
        channels, size = parameters[0].shape[1], self.size
        blocks = [parameters[first : first + size] for first in range(0, len(parameters), size)]
        joined = [torch.cat([t for block in blocks for t in block[part]]) for part in self.tables]
        shapes = (self.layers * channels + 2, channels), (self.vectors, channels), (2 * channels, 9)
        return [t.view(len(blocks), *s) for t, s in zip(joined, shapes, strict=False)]

    def scatter(self, tables: Sequence[Any], shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Undo `gather` without copying, given the `shapes` of one block's tensors."""
        count, pieces = tables[0].shape[0], []
        for table, part in zip(tables, self.tables, strict=False):
            lengths = [shape[0] for shape in shapes[part]]
            split = table.view(-1, *shapes[part.start][1:]).split(lengths * count)
            pieces += [split[place :: len(lengths)] for place in range(len(lengths))]
        return [tensor for block in zip(*pieces, strict=True) for tensor in block]


BLOCK = Kind(7, 2, 13, (slice(0, 7), slice(7, 17), slice(17, 18)))
SCAM = Kind(4, 1, 8, (slice(0, 6), slice(6, 14)))


class Parameters:
    """A chain's tensors in a row: those of its `blocks` NAFBlocks, and then those of its SCAMs."""

    def __init__(self, tensors: Sequence[Any], blocks: int) -> None:
        self._of_blocks, self._of_fusions = (
            tensors[: blocks * BLOCK.size],
            tensors[blocks * BLOCK.size :],
        )
        self.blocks, self.fusions = blocks, len(self._of_fusions) // SCAM.size
        self.depth = max(self.blocks, self.fusions)

    def tables(self, first: int, stop: int) -> list[Tensor]:
        """The tables of these stages in a row. A SCAM also needs the NAFBlock that follows it."""
        blocks = self._of_blocks[first * BLOCK.size : (stop + bool(self.fusions)) * BLOCK.size]
        fusions = self._of_fusions[first * SCAM.size : stop * SCAM.size]
        return BLOCK.gather(blocks) + SCAM.gather(fusions)

    def shapes(self) -> list[list[torch.Size]]:
        """Those of one NAFBlock's tensors, and of one SCAM's."""
        parts = self._of_blocks[: BLOCK.size], self._of_fusions[: SCAM.size]
        return [[tensor.shape for tensor in part] for part in parts]


def by_kind(tables: Sequence[Any]) -> tuple[Any, Any]:
    """The NAFBlocks' three tables and the SCAMs' two, from those that a chain has, or None."""
    blocks, fusions = ((), tables) if len(tables) == 2 else (tables[:3], tables[3:])
    return Tables(*blocks) if blocks else None, Tables(*fusions) if fusions else None
