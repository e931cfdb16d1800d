"""The fused backward kernels of NAFBlock and SCAM. `chain_backward.py` launches them."""

import torch
import triton
import triton.language as tl

from stereo_accel.kernels.pointwise.kernels import WARP_GROUPS, chunked_tiles, streaming_tiles
from stereo_accel.kernels.restoration.naf.folding import Folded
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
from stereo_accel.kernels.tiles.attention import store_attention_gradient
from stereo_accel.kernels.tiles.pointwise import (
    add_product,
    find_layer,
    load_stream,
    load_tile,
    load_vector,
    matrix_part,
    normalise,
    normalise_backward,
    pixel_tile,
    store_chunk,
    store_projections,
    store_stream,
    store_tile,
    tile_order,
)


@triton_kernel(
    candidates=lambda C, layers, PRECISION, arch: streaming_tiles(C, layers[0], PRECISION, arch),
    programs=lambda half, BLOCK: 2 * cdiv(half, BLOCK),
    writes=("d_average", "delta"),
    skipped_by="gain",
)
def value_backward(
    grad: tl.tensor,
    layers: tl.tuple,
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
    value = find_layer(*layers, VALUE + view, C, False)
    d, d_out = tl.full((BLOCK, side(C)), 0.0, tl.float32), load_tile(grad, at, C)
    d = add_product(
        d, d_out.to(average.dtype.element_ty), value, C, PRECISION, CHUNK, BACKWARD=True
    )
    store_attention_gradient(d, load_tile(average, at[:3], C), d_average, delta, at[:3], C)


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


def _mix_tiles(C: int, layers: Folded, arch: int) -> list[Tile]:
    if layers.matrices.dtype == torch.float32:
        rows = [(32, 32, 4, 2) if C <= 64 else (32, 32, 8, 1)]
    elif arch in WARP_GROUPS:
        rows = [(64 if C <= 64 else 32, 128, 4, 2), (32, 32, 4, 3)]
    else:
        rows = [(32, 32, 4 if C <= 64 else 8, stages) for stages in (2, 3)]
    return chunked_tiles(C, ("CHUNK", "OUTER", "num_warps", "num_stages"), *rows)


@triton_kernel(
    candidates=_mix_tiles,
    programs=lambda images, length, BLOCK: images * cdiv(length, BLOCK),
    writes=("d_y", "d_gated", "d_attention", "expanded", "operands"),
    skipped_by="gain",
)
def mix_backward(
    x: tl.tensor,
    gated: tl.tensor,
    attention: tl.tensor,
    layers: tl.tuple,
    grad: tl.tuple,
    d_y: tl.tuple,
    d_gated: tl.tensor,
    d_attention: tl.tensor,
    expanded: tl.tensor,
    operands: tl.tuple,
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

    Also writes the `operands` of the weight gradients. With GLOBAL pooling an image has one row of
    `attention`, and each program writes its share of that row's gradient.
    """
    if gain is not None and tl.load(gain) == 0:
        return
    tiles, c = tl.cdiv(length, BLOCK), tl.arange(0, side(C))
    image = (tl.program_id(0) // tiles).to(tl.int64)
    at = pixel_tile(image, tl.program_id(0) % tiles * BLOCK, length, BLOCK, GROUP)
    normal1_out, attended_out, normal2_out, hidden_out, d_first_out, d_second_out = operands
    dtype = gated.dtype.element_ty
    pixels = tl.cast(images, tl.int64) * length
    expand = find_pair(layers, EXPAND, C, side(C) == CHUNK)
    project = find_layer(*layers, PROJECT, C, side(C) == OUTER)
    widen = find_pair(layers, WIDEN, C, side(C) == CHUNK)
    narrow = find_layer(*layers, NARROW, C, side(C) == CHUNK)

    y, attended = load_tile(x, at, C), load_tile(gated, at, C)
    normal = normalise(y.to(tl.float32), C, EPS)[0].to(dtype)
    store_tile(normal1_out, at, normal, C)
    store_projections(normal, expand, expanded, pixels, at, C, PRECISION, CHUNK, num_stages)
    if C > 64:  # loaded again, rather than held in float32 through that loop
        y = load_tile(x, at, C)
    attended = (attended * _load_attention(attention, image, at, C, GROUP, GLOBAL)).to(dtype)
    store_tile(attended_out, at, attended, C)
    y = add_product(y + load_vector(project[1], c, C), attended, project, C, PRECISION, OUTER)
    d_out = load_tile(grad[0], at, C).to(dtype)
    normal, inverse_deviation = normalise(y, C, EPS)
    normal = normal.to(dtype)
    store_tile(normal2_out, at, normal, C)

    d_normal = tl.full((BLOCK, side(C)), 0.0, tl.float32)
    for start in tl.range(0, C, CHUNK, num_stages=num_stages):
        hidden = start + tl.arange(0, CHUNK)
        first, second = (
            matrix_part(widen[0], hidden, c, C, False),
            matrix_part(widen[1], hidden, c, C, False),
        )
        a = tl.dot(normal, tl.trans(first), input_precision=PRECISION)
        b = tl.dot(normal, tl.trans(second), input_precision=PRECISION)
        a, b = a + load_vector(widen[0][1], hidden, C), b + load_vector(widen[1][1], hidden, C)
        store_chunk(hidden_out, at, start, a * b, C)
        d_hidden = tl.dot(
            d_out, matrix_part(narrow, c, hidden, C, False), input_precision=PRECISION
        )
        d_a, d_b = (d_hidden * b).to(dtype), (d_hidden * a).to(dtype)
        store_chunk(d_first_out, at, start, d_a, C)
        store_chunk(d_second_out, at, start, d_b, C)
        d_normal = tl.dot(d_a, first, d_normal, input_precision=PRECISION)
        d_normal = tl.dot(d_b, second, d_normal, input_precision=PRECISION)
    if C > 64 or not GLOBAL:  # read back, as the loop has no registers for a second form of it
        tl.debug_barrier()
        normal = load_tile(normal2_out, at, C)
    d = normalise_backward(d_normal, normal, inverse_deviation, C)
    d += load_stream(grad, at, C)
    # Loaded again rather than held in registers through the loop.
    factor, attended = (
        _load_attention(attention, image, at, C, GROUP, GLOBAL),
        load_tile(gated, at, C),
    )
    store_stream(d_y, at, d, C)

    d = add_product(tl.zeros_like(d), d.to(dtype), project, C, PRECISION, OUTER, BACKWARD=True)
    store_tile(d_gated, at, d * factor, C)
    if GLOBAL:
        own_row = d_attention + tl.program_id(0).to(tl.int64) * C
        tl.store(own_row + tile_order(c, GROUP), tl.sum(d * attended, 0), c < C)
    else:
        store_tile(d_attention, at, d * attended, C)
