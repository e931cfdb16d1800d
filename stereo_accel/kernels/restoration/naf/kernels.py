"""The fused forward kernels of NAFBlock and SCAM. `chain.py` launches them.

With SCAMs the batch is the left views and then the right. Queries are kept as one tensor for each
view, which is how the consistency loss takes them. `gain` is the factor that stochastic depth gives
this block's update; at 0 the block is not computed.

A program takes one tile, and loads its matrices CHUNK channels at a time. With RESIDENT, a few
programs for each multiprocessor load their matrices once, and share out the tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.pointwise.kernels import WARP_GROUPS
from stereo_accel.kernels.restoration.naf import weights
from stereo_accel.kernels.restoration.naf.pooling import window_mean_tile
from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, side, tiles_of, triton_kernel
from stereo_accel.kernels.tiles.attention import attend
from stereo_accel.kernels.tiles.pointwise import (
    add_all_inputs,
    add_some_inputs,
    blended,
    find_layer,
    load_columns,
    load_stream,
    load_tile,
    load_vector,
    normalise,
    pixel_tile,
    some_outputs,
    store_projections,
    store_stream,
    store_tile,
)

EPS = tl.constexpr(weights.EPS)
EXPAND, WIDEN = tl.constexpr(weights.EXPAND), tl.constexpr(weights.WIDEN)
PROJECT, NARROW = tl.constexpr(weights.PROJECT), tl.constexpr(weights.NARROW)
CHANNEL_GAIN = tl.constexpr(weights.CHANNEL_GAIN)
QUERY, VALUE = tl.constexpr(weights.QUERY), tl.constexpr(weights.VALUE)


def _mix_tiles(C: int, matrices: Tensor, PRECISION: str, arch: int) -> list[Tile]:
    """RESIDENT is the number of programs on each multiprocessor, or 0 for one program a tile.

    Defaults here differ by architecture only where the compiler would otherwise spill registers.
    """
    names, whole = ("BLOCK", "CHUNK", "num_warps", "num_stages", "RESIDENT"), side(C)
    if C > 64 and PRECISION == "tf32x3":  # both operands take twice the shared memory
        return tiles_of(names, (32, 32, 4, 1, 0))
    if matrices.dtype == torch.float32:
        chunk = min(whole, 32)
        return tiles_of(names, (64, chunk, 4 if C <= 64 else 8, 2, 0), (32, chunk, 4, 2, 0))
    if C <= 64:
        plain, resident = tiles_of(names, (64, whole, 4, 3, 0), (64, whole, 4, 2, 2))
        if arch in WARP_GROUPS:
            roomy = plain | {"maxnreg": 168}  # for a third program
            # On sm_90, the resident loop's code overwrites the operand of a product in flight.
            return [plain, roomy] if arch == 90 else [plain, resident, roomy]
        chunked = plain | {"CHUNK": min(whole, 32)}
        if chunked == plain:
            return [plain, resident]
        return [chunked, resident, plain] if arch == 80 else [plain, resident, chunked]
    if arch in WARP_GROUPS:
        return tiles_of(names, (64, 32, 4, 3, 0), (128, 64, 8, 2, 0), (128, 32, 8, 3, 0))
    chunk = 32 if C % 64 or arch == 80 else 64
    return tiles_of(names, (64, chunk, 8, 2, 0), (128, 16, 8, 2, 0), (128, 32, 8, 2, 0))


def _fuse_tiles(C: int, matrices: Tensor, SCORE_PRECISION: str, arch: int) -> list[Tile]:
    names, whole = ("BLOCK", "KEYS", "CHUNK", "num_warps", "num_stages", "RESIDENT"), side(C)
    if matrices.dtype == torch.float32:
        tall, short = ((block, 32, min(whole, 32), 4, 2, 0) for block in (64, 32))
        if C <= 64:
            rows = [tall, short]
        else:
            rows = [(64, 32, 32, 8, 2, 0), short] if arch in WARP_GROUPS else [short, tall]
    elif C <= 64:
        rows = [(64, 64, whole, 4, 3, 0), (64, 64, whole, 4, 2, 2), (128, 64, whole, 8, 3, 0)]
        if arch == 80 and C < 64:
            rows.insert(0, (64, 32, whole, 4, 3, 0))
    elif arch in WARP_GROUPS:
        rows = [(64, 64, 64, 4, 3, 0), (128, 64, 64, 8, 3, 0)]
    else:
        rows = [(128, 32, 16, 8, 2, 0), (128, 64, 32, 8, 2, 0)]
    query_chunk = min(whole, 32) if SCORE_PRECISION == "tf32x3" else 0
    return [tile | {"QUERY_CHUNK": query_chunk} for tile in tiles_of(names, *rows)]


def _count_programs(
    lines: int, length: int, VIEWS: int, BLOCK: int, RESIDENT: int, multiprocessors: int
) -> int:
    tiles = lines * cdiv(length, BLOCK)
    return VIEWS * (min(tiles, RESIDENT * multiprocessors // VIEWS) if RESIDENT else tiles)


@triton.jit
def _share_tiles(
    lines: tl.tensor, length: tl.tensor, VIEWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """This program's view, its first tile there, the step to its next, and how many it has.

    The views alternate, so that the two sides of a row run together and share the cache.
    """
    first, step = tl.program_id(0) // VIEWS, tl.num_programs(0) // VIEWS
    turns = tl.cdiv(lines * tl.cdiv(length, BLOCK) - first, step)
    return tl.program_id(0) % VIEWS, first, step, turns


@triton.jit
def find_pair(
    matrices: tl.tensor,
    biases: tl.tensor,
    INDEX: tl.constexpr,
    C: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> tl.tuple:
    """Both halves of a layer with 2C outputs."""
    return (
        find_layer(matrices, biases, INDEX, C, RESIDENT),
        find_layer(matrices, biases, INDEX + 1, C, RESIDENT),
    )


@triton_kernel(
    candidates=_mix_tiles,
    programs=_count_programs,
    writes=("out", "out_low", "query_left", "query_right"),
    skipped_by="gain",
)
def mix(
    x: tl.tensor,
    x_low: "tl.tensor | None",
    gated: tl.tensor,
    image_gains: "tl.tensor | None",
    column_means: "tl.tensor | None",
    matrices: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    out_low: "tl.tensor | None",
    fusion_matrices: "tl.tensor | None",
    fusion_biases: "tl.tensor | None",
    query_left: "tl.tensor | None",
    query_right: "tl.tensor | None",
    gain: "Unaligned",
    lines: int,
    length: int,
    window: int,
    C: tl.constexpr,
    VIEWS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """All of a NAFBlock after its gate, and the query of the SCAM that follows.

    Each view has `lines` of `length` pixels. A line is an image if `image_gains` are given.
    Otherwise it is a row, along which `column_means` are still to be pooled.
    """
    if gain is not None and tl.load(gain) == 0:
        return
    view, first_tile, step, turns = _share_tiles(lines, length, VIEWS, BLOCK)
    project = find_layer(matrices, biases, PROJECT, C, RESIDENT)
    widen = find_pair(matrices, biases, WIDEN, C, RESIDENT)
    narrow = find_layer(matrices, biases, NARROW, C, RESIDENT)
    if column_means is not None:
        channel_gain = find_layer(matrices, biases, CHANNEL_GAIN, C, RESIDENT)
    if query_left is not None:
        query = find_layer(fusion_matrices, fusion_biases, QUERY + view, C, RESIDENT)
        queries = query_left
        if view == 1:
            queries = query_right - tl.cast(lines, tl.int64) * length * C

    UNROLL: tl.constexpr = 2 if column_means is None and CHUNK < C else 1
    across, c = tl.cdiv(length, BLOCK), tl.arange(0, side(C))
    # With its stages named, the loop fetches the next tile's pixels ahead.
    for turn in tl.range(turns if RESIDENT else 1, num_stages=2 if RESIDENT else None):
        tile = first_tile + turn * step
        line, first = (view * lines + tile // across).to(tl.int64), tile % across * BLOCK
        at = pixel_tile(line, first, length, BLOCK)
        if column_means is not None:
            row = column_means + line * length * C
            pooled = window_mean_tile(row, C, c, first, length, window, False, PRECISION, BLOCK, 32)
            pooled = pooled.to(gated.dtype.element_ty)
        # The sum starts from the stream, unless that and `pooled` would not both fit in registers.
        y = tl.full((BLOCK, side(C)), 0.0, tl.float32) + load_vector(project[1], c, C)
        if column_means is None:
            y += load_stream(x, x_low, at, C)
        for start in tl.range(0, C, CHUNK, loop_unroll_factor=UNROLL):
            ins = start + tl.arange(0, CHUNK)
            if column_means is None:
                attention = load_vector(image_gains + line * C, ins, C)
            else:
                attention = some_outputs(pooled, channel_gain, ins, C, PRECISION)
            attended = load_columns(gated, at, ins, C, C) * attention
            y = add_some_inputs(y, attended, project, ins, C, PRECISION)
        if column_means is not None:
            y += load_stream(x, x_low, at, C)

        normal = normalise(y, C, EPS)[0].to(gated.dtype.element_ty)
        y += load_vector(narrow[1], c, C)
        for start in range(0, C, CHUNK):
            hidden = start + tl.arange(0, CHUNK)
            a = some_outputs(normal, widen[0], hidden, C, PRECISION)
            b = some_outputs(normal, widen[1], hidden, C, PRECISION)
            y = add_some_inputs(y, a * b, narrow, hidden, C, PRECISION)
        store_stream(out, out_low, at, y, C)
        if query_left is not None:
            store_projections(
                normalise(y, C, EPS)[0], (query,), queries, 0, at, C, PRECISION, CHUNK
            )


@triton_kernel(
    candidates=_fuse_tiles,
    programs=_count_programs,
    writes=("out", "out_low", "average_out", "logsumexp", "expanded"),
    skipped_by="gain",
)
def fuse_views(
    x: tl.tensor,
    x_low: "tl.tensor | None",
    query_left: tl.tensor,
    query_right: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    gain: "Unaligned",
    before: "tl.tensor | None",
    before_low: "tl.tensor | None",
    out: tl.tensor,
    out_low: "tl.tensor | None",
    average_out: "tl.tensor | None",
    logsumexp: "Unaligned",
    next_matrices: "tl.tensor | None",
    next_biases: "tl.tensor | None",
    expanded: "tl.tensor | None",
    lines: int,
    length: int,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    SCORE_PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    QUERY_CHUNK: tl.constexpr,
    CHUNK: tl.constexpr,
    RESIDENT: tl.constexpr,
    VIEWS: tl.constexpr = 2,
) -> None:
    """A SCAM after its queries, and the next NAFBlock's expansion, on each view's `lines` rows.

    Attention averages the other view's raw features: the value projection commutes with that
    average, so it is applied afterwards and no values are stored. A skipped block passes `before`
    on.
    """
    view, first_tile, step, turns = _share_tiles(lines, length, VIEWS, BLOCK)
    value = find_layer(matrices, biases, VALUE + view, C, RESIDENT)
    if expanded is not None:
        expand = find_pair(next_matrices, next_biases, EXPAND, C, RESIDENT)
    half, queries, keys = tl.cast(lines, tl.int64) * length, query_left, query_right
    if view == 1:
        queries, keys = keys, queries

    # A skipped block's rows are empty. A branch around attention would cost changes of layout.
    keys_in_row = length if gain is None else tl.where(tl.load(gain) == 0, 0, length)
    across, span = tl.cdiv(length, BLOCK), (tl.full((), 1, tl.int32), keys_in_row, length)
    for turn in range(turns if RESIDENT else 1):
        tile = first_tile + turn * step
        row, first = tile // across, tile % across * BLOCK
        at = pixel_tile(view * lines + row, first, length, BLOCK)
        live = (at[0], tl.arange(0, BLOCK) < keys_in_row - first)
        query = (queries - view * half * C, live)
        if QUERY_CHUNK == 0:
            query = load_tile(query[0], live, C)
        average, normaliser = attend(
            query, keys, x + (1 - view) * half * C, row.to(tl.int64) * length, span, first,
            C**-0.5, C, 0, KEYS, SCORE_PRECISION, C, C, C, CHUNK=QUERY_CHUNK,
        )  # fmt: skip
        if average_out is not None:
            store_tile(average_out, live, average, C)
            tl.store(logsumexp + at[0], normaliser, live[1])
        average = average.to(queries.dtype.element_ty)
        y = load_stream(x, x_low, live, C) + load_vector(value[1], tl.arange(0, side(C)), C)
        y = add_all_inputs(y, average, value, C, PRECISION, CHUNK)
        y = blended(y, gain, before, before_low, at, C)
        store_stream(out, out_low, at, y, C)
        if expanded is not None:
            normal = normalise(y, C, EPS)[0]
            store_projections(normal, expand, expanded, 2 * half, at, C, PRECISION, CHUNK)
