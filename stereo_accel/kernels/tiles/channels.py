"""Blocks of channels, for kernels that serve every width with one compilation.

The width is given as `groups` of `VECTOR` channels, which tells the compiler that it may load
vectors. Neighbouring programs take neighbouring blocks.
"""

import triton
import triton.language as tl


def count_blocks(groups: int, vector: int, block: int) -> int:
    return -(-groups * vector // block)


@triton.jit
def own_block(groups: tl.tensor, VECTOR: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's number among its block's, its `[1, BLOCK]` channels, and the width."""
    channels = groups * VECTOR
    blocks = tl.cdiv(channels, BLOCK)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.program_id(0) // blocks, channel, channels


@triton.jit
def channel_row(
    table: tl.tensor, row: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    return tl.load(table + row * channels + channel, channel < channels, 0.0).to(tl.float32)


@triton.jit
def coefficient_rows(
    coefficients: tl.tensor, view: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tl.tuple:
    """A batch norm's scale, shift, mean and inverse deviation, from its `[views, 4, C]` table."""
    return (
        channel_row(coefficients, view * 4, channel, channels),
        channel_row(coefficients, view * 4 + 1, channel, channels),
        channel_row(coefficients, view * 4 + 2, channel, channels),
        channel_row(coefficients, view * 4 + 3, channel, channels),
    )
