"""The fused forward kernels of NAFBlock and SCAM. `chain.py` launches them.

With SCAMs the batch is the left views and then the right. Queries are kept as one tensor for each
view, which is how the consistency loss takes them. `gain` is the factor that stochastic depth gives
this block's update; at 0 the block is not computed.

A program takes BLOCK pixels. Layers that it loops over are loaded CHUNK channels at a time, and the
others OUTER channels at a time. Loops keep `num_stages` chunks in flight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.pointwise.kernels import WARP_GROUPS, chunked_tiles
from stereo_accel.kernels.restoration.naf import weights
from stereo_accel.kernels.restoration.naf.folding import Folded
from stereo_accel.kernels.restoration.naf.pooling import row_window_means, window_start
from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, side, triton_kernel
from stereo_accel.kernels.tiles.attention import attend
from stereo_accel.kernels.tiles.pointwise import (
    add_product,
    blended,
    find_layer,
    load_stream,
    load_tile,
    load_vector,
    matrix_part,
    normalise,
    pixel_tile,
    some_outputs,
    store_projections,
    store_stream,
    store_tile,
    tile_order,
)

EPS = tl.constexpr(weights.EPS)
EXPAND, WIDEN = tl.constexpr(weights.EXPAND), tl.constexpr(weights.WIDEN)
PROJECT, NARROW = tl.constexpr(weights.PROJECT), tl.constexpr(weights.NARROW)
CHANNEL_GAIN = tl.constexpr(weights.CHANNEL_GAIN)
QUERY, VALUE = tl.constexpr(weights.QUERY), tl.constexpr(weights.VALUE)


def _mix_tiles(
    C: int, layers: Folded, column_means: Tensor | None, PRECISION: str, arch: int
) -> list[Tile]:
    names = ("BLOCK", "CHUNK", "OUTER", "STEP", "num_warps", "num_stages")
    if layers.matrices.dtype == torch.float32:
        block = 32 if PRECISION == "tf32x3" or arch not in WARP_GROUPS else 64
        rows = [(64, 32, 32, 32, 4, 2)] if C <= 64 else [(block, 32, 32, 16, 4, 1)]
    elif arch in WARP_GROUPS and C <= 64:
        rows = [(64, 64, 64, 64, 4, 3), (64, 32, 64, 32, 4, 3)]
    elif arch in WARP_GROUPS:
        rows = [(64, 32, 128, 32, 4, 3), (64, 32, 32, 32, 4, 3)]
    elif C <= 64:  # pooling and whole matrices together leave shared memory for too few programs
        rows = [(64, 64, 64, 32, 4, 2), (64, 32, 64, 32, 4, 2)]
        rows = rows if column_means is None else rows[::-1]
    else:
        rows = [(64, 32, 32, 32, 4, 2), (128, 32, 32, 32, 8, 2)]
    return chunked_tiles(C, names, *rows)


def _fuse_tiles(
    C: int, layers: Folded, logsumexp: Tensor | None, SCORE_PRECISION: str, arch: int
) -> list[Tile]:
    names = ("BLOCK", "KEYS", "OUTER", "CHUNK", "num_warps", "num_stages")
    tripled = SCORE_PRECISION == "tf32x3"
    if layers.matrices.dtype == torch.float32:
        rows = [(64, 32, 32, 32, 4, 2), (32, 32, 32, 32, 4, 2)]
        if C > 64:  # with 16 whole rows each, two warps exchange less through shared memory
            rows = rows[::-1] if tripled else [(32, 32, 32, 32, 2, 2), rows[1]]
    elif arch in WARP_GROUPS:  # training crops have short rows, which 32 keys overshoot less
        rows = [(64, 64, 128, 128, 4, 3), (64, 32, 128, 32 if C > 64 else 64, 4, 3)]
        rows = rows if logsumexp is None else rows[::-1]
    elif C <= 64:
        rows = [(128, 32, 64, 64, 4, 3), (64, 32, 64, 64, 4, 3)]
    else:
        rows = [(128, 32, 128, 32, 8, 2), (128, 32, 32, 32, 8, 3)]
    query_chunk = min(side(C), 32) if tripled and (C > 64 or arch not in WARP_GROUPS) else 0
    return [tile | {"QUERY_CHUNK": query_chunk} for tile in chunked_tiles(C, names, *rows)]


def _count_programs(lines: int, length: int, VIEWS: int, BLOCK: int) -> int:
    return VIEWS * lines * cdiv(length, BLOCK)


@triton.jit
def _find_tile(length: tl.tensor, VIEWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's view, its line in that view, and its first pixel in that line.

    The views alternate, so that the two sides of a row run together and share the cache.
    """
    tile, across = tl.program_id(0) // VIEWS, tl.cdiv(length, BLOCK)
    return tl.program_id(0) % VIEWS, tile // across, tile % across * BLOCK


@triton.jit
def find_pair(
    layers: tl.tuple, INDEX: tl.constexpr, C: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tuple:
    """`find_layer` for both halves of a layer with 2C outputs."""
    return find_layer(*layers, INDEX, C, WHOLE), find_layer(*layers, INDEX + 1, C, WHOLE)


@triton_kernel(
    candidates=_mix_tiles,
    programs=_count_programs,
    writes=("out", "queries", "key_scales"),
    skipped_by="gain",
)
def mix(
    x: tl.tuple,
    gated: tl.tensor,
    image_gains: "tl.tensor | None",
    column_means: "tl.tensor | None",
    layers: tl.tuple,
    out: tl.tuple,
    fusion: "tl.tuple | None",
    queries: "tl.tuple | None",
    key_scales: "Unaligned",
    gain: "Unaligned",
    lines: int,
    length: int,
    height: int,
    tall: int,
    wide: int,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    VIEWS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    OUTER: tl.constexpr,
    STEP: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """All of a NAFBlock after its gate, and the queries or `key_scales` of the SCAM that follows.

    Each view has `lines` of `length` pixels. A line is an image if `image_gains` are given.
    Otherwise it is a row, along which `column_means` are still to be pooled.
    """
    if gain is not None and tl.load(gain) == 0:
        return
    view, line, first = _find_tile(length, VIEWS, BLOCK)
    line, c = (view * lines + line).to(tl.int64), tl.arange(0, side(C))
    at = pixel_tile(line, first, length, BLOCK, GROUP)
    project = find_layer(*layers, PROJECT, C, side(C) == OUTER)
    widen = find_pair(layers, WIDEN, C, side(C) == CHUNK)
    narrow = find_layer(*layers, NARROW, C, side(C) == CHUNK)
    if fusion is not None and queries is not None:
        query = find_layer(*fusion, QUERY + view, C, side(C) == CHUNK)
    if column_means is None:
        attention = load_vector(image_gains + line * C, tile_order(c, GROUP), C)
    else:
        row = line.to(tl.int32) % height
        means = column_means + (line - row + window_start(row, height, tall)) * length * C
        attention = row_window_means(means, first, length, wide, C, PRECISION, BLOCK, STEP)
    attended, y = load_tile(gated, at, C), load_stream(x, at, C)
    y += load_vector(project[1], c, C)
    attended = (attended * attention).to(attended.dtype)
    y = add_product(y, attended, project, C, PRECISION, OUTER)

    normal = normalise(y, C, EPS)[0].to(attended.dtype)
    y += load_vector(narrow[1], c, C)
    for start in tl.range(0, C, CHUNK, num_stages=num_stages):
        hidden = start + tl.arange(0, CHUNK)
        a = some_outputs(normal, widen[0], hidden, C, PRECISION)
        b = some_outputs(normal, widen[1], hidden, C, PRECISION)
        matrix = matrix_part(narrow, c, hidden, C, True)
        y = tl.dot((a * b).to(matrix.dtype), matrix, y, input_precision=PRECISION)
    store_stream(out, at, y, C)
    if key_scales is not None:
        tl.store(key_scales + at[0], normalise(y, C, EPS)[1], at[1])
    if queries is not None:
        own = queries[0] if view == 0 else queries[1] - tl.cast(lines, tl.int64) * length * C
        normal = normalise(y, C, EPS)[0]
        store_projections(normal, (query,), own, 0, at, C, PRECISION, CHUNK, num_stages)


@triton_kernel(
    candidates=_fuse_tiles,
    programs=_count_programs,
    writes=("out", "average_out", "logsumexp", "expanded"),
    skipped_by="gain",
)
def fuse_views(
    x: tl.tuple,
    queries: "tl.tuple | None",
    key_scales: "Unaligned",
    layers: tl.tuple,
    gain: "Unaligned",
    before: "tl.tuple | None",
    out: tl.tuple,
    average_out: "tl.tensor | None",
    logsumexp: "Unaligned",
    following: "tl.tuple | None",
    expanded: "tl.tensor | None",
    lines: int,
    length: int,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    PRECISION: tl.constexpr,
    SCORE_PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    QUERY_CHUNK: tl.constexpr,
    CHUNK: tl.constexpr,
    OUTER: tl.constexpr,
    num_stages: tl.constexpr,
    VIEWS: tl.constexpr = 2,
) -> None:
    """A SCAM after its queries, and the next NAFBlock's expansion, on each view's `lines` rows.

    Attention averages the other view's raw features: the value projection commutes with that
    average, so it is applied afterwards and no values are stored. With `key_scales`, LayerNorm's
    factor for each pixel, the same features are the keys too (see `folding._fold_keys`), and no
    queries are stored either. A skipped block passes `before` on.
    """
    view, row, first = _find_tile(length, VIEWS, BLOCK)
    half, c = tl.cast(lines, tl.int64) * length, tl.arange(0, side(C))
    # A skipped block's rows are empty. A branch around attention would cost changes of layout.
    keys_in_row = length if gain is None else tl.where(tl.load(gain) == 0, 0, length)
    at = pixel_tile(view * lines + row, first, length, BLOCK, GROUP)
    live = at
    if gain is not None:
        live = pixel_tile(row * 0, at[2], at[2] - first + keys_in_row, BLOCK, GROUP)
    other = x[0] + (1 - view) * half * C
    if key_scales is None:
        keys, values, scales = queries[1] if view == 0 else queries[0], other, None
        own = queries[0] if view == 0 else queries[1] - half * C
        query = (own, live[:3])  # in the keys' order, as is the average
        if QUERY_CHUNK == 0:
            query = load_tile(*query, C)
    else:
        keys, values, scales = other, None, key_scales + (1 - view) * half
        layer = find_layer(*layers, QUERY + view, C, side(C) == OUTER)
        query = tl.full((BLOCK, side(C)), 0.0, tl.float32)
        query = add_product(query, load_tile(x[0], live, C), layer, C, PRECISION, OUTER)
        query *= tl.load(key_scales + at[0], live[1], 0.0)[:, None]
        query = (query + load_vector(layer[1], c, C)).to(x[0].dtype.element_ty)
    span = (tl.full((), 1, tl.int32), keys_in_row, length)
    average, normaliser = attend(
        query, keys, values, row.to(tl.int64) * length, span, first,
        C**-0.5 if scales is None else None, C, 0, KEYS, SCORE_PRECISION, C, C, C,
        CHUNK=QUERY_CHUNK, key_scales=scales,
    )  # fmt: skip
    average = average.to(layers[0].dtype.element_ty)
    if BLOCK * side(C) > 8192:  # or ptxas starts the loads below too early, and spills
        tl.debug_barrier()
    value = find_layer(*layers, VALUE + view, C, side(C) == OUTER)
    if expanded is not None:
        expand = find_pair(following, EXPAND, C, side(C) == CHUNK)
    y = load_stream(x, live, C) + load_vector(value[1], c, C)
    if average_out is not None:
        store_tile(average_out, live[:3], average, C)
        tl.store(logsumexp + at[0], normaliser, live[1])
    y = add_product(y, average, value, C, PRECISION, OUTER)
    y = blended(y, gain, before, at, C)
    store_stream(out, at, y, C)
    if expanded is not None:
        normal = normalise(y, C, EPS)[0]
        store_projections(normal, expand, expanded, 2 * half, at, C, PRECISION, CHUNK, num_stages)
