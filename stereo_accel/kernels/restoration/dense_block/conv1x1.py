"""A dense block's 1x1 convolution and residual connection, on dense channels-last tensors."""

import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.launch import Tile, cdiv, side, triton_kernel
from stereo_accel.kernels.tiles.pointwise import (
    add_outer_products,
    load_columns,
    load_matrix,
    load_tile,
    load_vector,
    no_outer_products,
    pixel_tile,
    store_columns,
)

COLUMNS = tl.constexpr(64)  # the channels that a program stores
RUN_MULTIPLE = 64  # every tile of `dense_1x1_backward` divides it


def _forward_tiles(stack: Tensor) -> list[Tile]:
    block = 256 // stack.element_size()
    return [{"BLOCK": block, "num_warps": warps, "num_stages": 3} for warps in (4, 8)]


@triton_kernel(
    candidates=_forward_tiles,
    programs=lambda pixels, C, BLOCK: cdiv(pixels, BLOCK) * cdiv(C, COLUMNS.value),
    writes=("result",),
)
def dense_1x1(
    stack: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    pixels: tl.int64,
    C: tl.constexpr,
    STACK: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    pixel = (tl.program_id(0) // GROUPS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = (pixel, pixel < pixels)
    channel = tl.program_id(0) % GROUPS * COLUMNS + tl.arange(0, min(side(C), COLUMNS))
    total = tl.zeros((BLOCK, channel.shape[0]), tl.float32)
    for first in range(0, STACK, 32):
        source = first + tl.arange(0, 32)
        weights = tl.trans(load_matrix(matrix, channel, source, C, STACK))
        total = tl.dot(load_columns(stack, at, source, STACK, STACK), weights, total, PRECISION)
    total = total + load_vector(bias, channel, C) + load_columns(stack, at, channel, C, STACK)
    store_columns(result, at, channel, total, C, C)


def column_groups(C: int, STACK: int) -> int:
    """The programs of `dense_1x1_backward` that share a run of pixels."""
    return cdiv(C, COLUMNS.value) + cdiv(STACK - C, COLUMNS.value)


def _backward_tiles(grad: Tensor, C: int, arch: int) -> list[Tile]:
    tile = {"BLOCK": 64, "num_warps": 4 if C <= 64 else 8, "num_stages": 3}
    if grad.element_size() == 4:
        return [tile | {"BLOCK": 16, "num_stages": 2}]
    limit = {"maxnreg": 168} if arch == 90 and C <= 64 else {}  # for three programs at a time
    return [tile | limit, tile | {"BLOCK": 32}]


@triton_kernel(
    candidates=_backward_tiles,
    programs=lambda pixels, run, C, STACK: cdiv(pixels, run) * column_groups(C, STACK),
    writes=("d_x", "d_grown"),
    sums=("partial",),
)
def dense_1x1_backward(
    grad: tl.tensor,
    stack: tl.tensor,
    matrix: tl.tensor,
    d_x: tl.tensor,
    d_grown: tl.tensor,
    partial: tl.tensor,
    pixels: tl.int64,
    run: tl.int64,
    C: tl.constexpr,
    STACK: tl.constexpr,
    LAST: tl.constexpr,
    SLOPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The gradients of some of the stack's channels, and of their weights, over a run of pixels.

    No 3x3 layer reads the channels from LAST on, so those go back through their activation too.
    A row of `partial` holds the bias's gradient and then the matrix's.
    """
    OWN: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    GROUPS: tl.constexpr = OWN + (STACK - C + COLUMNS - 1) // COLUMNS
    part, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    is_input = group < OWN
    out, count = tl.where(is_input, d_x, d_grown), tl.where(is_input, C, STACK - C)
    column = tl.where(is_input, group, group - OWN) * COLUMNS + tl.arange(0, COLUMNS)
    source, used = column + tl.where(is_input, 0, C), (column < count)[None, :]
    c = tl.arange(0, side(C))
    own_weights, weighted = c[:, None] * STACK + source[None, :], (c < C)[:, None] & used
    weights = tl.load(matrix + own_weights, weighted, 0.0)

    totals = no_outer_products(side(C), COLUMNS)
    for first in range(part * run, tl.minimum(part * run + run, pixels), BLOCK):
        at, p = pixel_tile(part * 0, first, pixels, BLOCK), tl.arange(0, BLOCK)[:, None]
        d_result, live = load_tile(grad, at, C), at[1][:, None] & used
        inputs = tl.load(stack + first * STACK + (p * STACK + source[None, :]), live, 0.0)
        residual = load_columns(grad, (at[0], at[1] & is_input), column, C, C)
        totals = add_outer_products(totals, d_result, inputs, PRECISION)
        d = tl.dot(d_result, weights, None, PRECISION) + residual
        d = tl.where((inputs > 0) | (source < LAST)[None, :], d, d * SLOPE)
        tl.store(out + first * count + (p * count + column[None, :]), d, live)
    partial += part.to(tl.int64) * (STACK + 1) * C
    tl.store(partial + c, tl.sum(totals[1], 1) / 16, (c < C) & (group == 0))
    tl.store(partial + C + own_weights, totals[0], weighted)
