"""The fused backward kernels of NAFBlock and SCAM. `chain_backward.py` launches them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.pointwise.kernels import WARP_GROUPS, chunked_tiles, streaming_tiles
from stereo_accel.kernels.restoration.naf.kernels import (
    EPS,
    EXPAND,
    NARROW,
    PROJECT,
    VALUE,
    WIDEN,
    find_pair,
)
from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, side, triton_kernel
from stereo_accel.kernels.tiles.pointwise import (
    add_all_inputs,
    find_layer,
    input_gradient,
    load_columns,
    load_matrix,
    load_stream,
    load_tile,
    load_vector,
    matrix_part,
    normalise,
    normalise_backward,
    pixel_tile,
    store_chunk,
    store_columns,
    store_projections,
    store_stream,
    store_tile,
    tile_order,
)


@triton_kernel(
    candidates=streaming_tiles,
    programs=lambda half, BLOCK: 2 * cdiv(half, BLOCK),
    writes=("d_average", "delta"),
    skipped_by="gain",
)
def value_backward(
    grad: tl.tensor,
    matrices: tl.tensor,
    average: tl.tensor,
    d_average: tl.tensor,
    delta: "Unaligned",
    gain: "Unaligned",
    half: tl.int64,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Back through SCAM's value projection, to what attention's backward pass takes."""
    if gain is not None and tl.load(gain) == 0:
        return
    tiles = tl.cdiv(half, BLOCK)
    view = tl.program_id(0) // tiles
    at = pixel_tile(view, tl.program_id(0) % tiles * BLOCK, half, BLOCK, GROUP)
    dtype = average.dtype.element_ty
    d_out, total = load_tile(grad, at, C).to(dtype), tl.full((BLOCK,), 0.0, tl.float32)
    for start in range(0, C, CHUNK):
        ins = start + tl.arange(0, CHUNK)
        matrix = load_matrix(matrices + (VALUE + view) * C * C, tl.arange(0, side(C)), ins, C, C)
        d = tl.dot(d_out, matrix, input_precision=PRECISION).to(dtype)
        store_columns(d_average, at, ins, d, C, C)
        # From the gradient as rounded, which is what the softmax's other term will see.
        total += tl.sum(d.to(tl.float32) * load_columns(average, at, ins, C, C), 1)
    tl.store(delta + at[0], total, at[1])


@triton.jit
def _load_attention(
    attention: tl.tensor,
    image: tl.tensor,
    at: tl.tuple,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    GLOBAL: tl.constexpr,
) -> tl.tensor:
    if GLOBAL:
        loaded = load_vector(attention + image * C, tile_order(tl.arange(0, side(C)), GROUP), C)
    else:
        loaded = load_tile(attention, at, C).to(tl.float32)
    return loaded


def mix_pixels(channels: int, dtype: torch.dtype, arch: int) -> int:
    """BLOCK for `mix_backward`. It is not tuned, as each tile has a row of partial sums."""
    if channels <= 64:
        return 64
    return 32 if dtype == torch.float32 else 64 if arch in WARP_GROUPS else 128


def _mix_tiles(C: int, matrices: Tensor, arch: int) -> list[Tile]:
    if matrices.dtype == torch.float32:
        rows = [(32, 32, 4, 2) if C <= 64 else (32, 32, 8, 1)]
    elif arch in WARP_GROUPS:
        rows = [(64 if C <= 64 else 32, 128, 4, 2), (32, 32, 4, 3)]
    else:
        rows = [(32, 32, 4 if C <= 64 else 8, stages) for stages in (2, 3)]
    return chunked_tiles(C, ("CHUNK", "OUTER", "num_warps", "num_stages"), *rows)


@triton_kernel(
    candidates=_mix_tiles,
    programs=lambda images, length, BLOCK: images * cdiv(length, BLOCK),
    writes=(
        *("d_y", "d_y_low", "d_gated", "d_attention", "expanded", "normal1_out", "attended_out"),
        *("normal2_out", "hidden_out", "d_first_out", "d_second_out"),
    ),
    skipped_by="gain",
)
def mix_backward(
    x: tl.tensor,
    gated: tl.tensor,
    attention: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    grad: tl.tensor,
    grad_low: "tl.tensor | None",
    d_y: tl.tensor,
    d_y_low: "tl.tensor | None",
    d_gated: tl.tensor,
    d_attention: tl.tensor,
    expanded: tl.tensor,
    normal1_out: tl.tensor,
    attended_out: tl.tensor,
    normal2_out: tl.tensor,
    hidden_out: tl.tensor,
    d_first_out: tl.tensor,
    d_second_out: tl.tensor,
    gain: "Unaligned",
    images: int,
    length: int,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    GLOBAL: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    OUTER: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """Recompute the expansion and `mix` on images of `length` pixels, and go back to the gate.

    Also writes what the layers' own gradients are made from. With GLOBAL pooling an image has one
    row of `attention`, and each program writes its share of that row's gradient.
    """
    if gain is not None and tl.load(gain) == 0:
        return
    tiles, c = tl.cdiv(length, BLOCK), tl.arange(0, side(C))
    image = (tl.program_id(0) // tiles).to(tl.int64)
    at = pixel_tile(image, tl.program_id(0) % tiles * BLOCK, length, BLOCK, GROUP)
    dtype = gated.dtype.element_ty
    pixels = tl.cast(images, tl.int64) * length
    expand = find_pair(matrices, biases, EXPAND, C, side(C) == CHUNK)
    project = find_layer(matrices, biases, PROJECT, C, side(C) == OUTER)
    widen = find_pair(matrices, biases, WIDEN, C, side(C) == CHUNK)
    narrow = find_layer(matrices, biases, NARROW, C, side(C) == CHUNK)

    y, attended = load_tile(x, at, C), load_tile(gated, at, C)
    normal = normalise(y.to(tl.float32), C, EPS)[0].to(dtype)
    store_tile(normal1_out, at, normal, C)
    store_projections(normal, expand, expanded, pixels, at, C, PRECISION, CHUNK, num_stages)
    if C > 64:  # loaded again, rather than held in float32 through that loop
        y = load_tile(x, at, C)
    attended = (attended * _load_attention(attention, image, at, C, GROUP, GLOBAL)).to(dtype)
    store_tile(attended_out, at, attended, C)
    y = add_all_inputs(y + load_vector(project[1], c, C), attended, project, C, PRECISION, OUTER)
    d_out = load_tile(grad, at, C).to(dtype)
    normal, inverse_deviation = normalise(y, C, EPS)
    normal = normal.to(dtype)
    store_tile(normal2_out, at, normal, C)

    d_normal = tl.full((BLOCK, side(C)), 0.0, tl.float32)
    for start in tl.range(0, C, CHUNK, num_stages=num_stages):
        hidden = start + tl.arange(0, CHUNK)
        first, second = matrix_part(widen[0], hidden, c, C), matrix_part(widen[1], hidden, c, C)
        a = tl.dot(normal, tl.trans(first), input_precision=PRECISION)
        b = tl.dot(normal, tl.trans(second), input_precision=PRECISION)
        a, b = a + load_vector(widen[0][1], hidden, C), b + load_vector(widen[1][1], hidden, C)
        store_chunk(hidden_out, at, start, a * b, C)
        d_hidden = tl.dot(d_out, matrix_part(narrow, c, hidden, C), input_precision=PRECISION)
        d_a, d_b = (d_hidden * b).to(dtype), (d_hidden * a).to(dtype)
        store_chunk(d_first_out, at, start, d_a, C)
        store_chunk(d_second_out, at, start, d_b, C)
        d_normal = tl.dot(d_a, first, d_normal, input_precision=PRECISION)
        d_normal = tl.dot(d_b, second, d_normal, input_precision=PRECISION)
    if C > 64:  # read back, as the loop has no registers to spare for a second form of it
        tl.debug_barrier()
        normal = load_tile(normal2_out, at, C)
    d = normalise_backward(d_normal, normal, inverse_deviation, C)
    d += load_stream(grad, grad_low, at, C)
    # Loaded again rather than held in registers through the loop.
    factor, attended = (
        _load_attention(attention, image, at, C, GROUP, GLOBAL),
        load_tile(gated, at, C),
    )
    store_stream(d_y, d_y_low, at, d, C)

    d = input_gradient(d.to(dtype), project, C, PRECISION, OUTER)
    store_tile(d_gated, at, d * factor, C)
    if GLOBAL:
        own_row = d_attention + tl.program_id(0).to(tl.int64) * C
        tl.store(own_row + tile_order(c, GROUP), tl.sum(d * attended, 0), c < C)
    else:
        store_tile(d_attention, at, d * attended, C)


def add_runs(partial: Tensor, totals: Tensor, gains: Tensor | None) -> None:
    """Sum `[blocks, runs, ...]` over its runs, for each block whose gain is not 0."""
    blocks, runs, *values = partial.shape
    # The layers have many values and few runs, and the taps the other way round.
    tile = {"RUNS": 8, "BLOCK": 512} if len(values) > 2 else {"RUNS": 128, "BLOCK": 32}
    size = totals.numel() // blocks
    _add_runs(
        partial=partial, totals=totals, gains=gains, blocks=blocks, runs=runs, SIZE=size, **tile
    )


@triton_kernel(
    programs=lambda blocks, SIZE, BLOCK: blocks * cdiv(SIZE, BLOCK),
    candidates=[{"maxnreg": 128}],  # left alone, ptxas aims for 56 registers on sm_80, and spills
    writes=("totals",),
)
def _add_runs(
    partial: tl.tensor,
    totals: tl.tensor,
    gains: "Unaligned",
    runs: int,
    SIZE: tl.constexpr,
    RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    block = (tl.program_id(0) // TILES).to(tl.int64)
    if gains is not None and tl.load(gains + block) == 0:
        return
    values = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    sums = tl.full((RUNS, BLOCK), 0.0, tl.float32)
    for first in range(0, runs, RUNS):
        run = first + tl.arange(0, RUNS)
        sums += load_columns(partial + block * runs * SIZE, (run, run < runs), values, SIZE, SIZE)
    tl.store(totals + block * SIZE + values, tl.sum(sums, 0), values < SIZE)
