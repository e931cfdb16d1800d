"""Per-pixel kernels that NAFSSR's and MarsSQE's blocks share. Tensors are dense `[..., C]`.

A `gain` is one float32 on the device: the factor that stochastic depth gives a block's update. A
launch that finds 0 there computes nothing, so a CUDA graph skips other blocks in each replay.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.card import multiprocessors
from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, side, tiles_of, triton_kernel
from stereo_accel.kernels.tiles.pointwise import (
    add_outer_products,
    blended,
    find_layer,
    load_chunk,
    load_matrix,
    load_stream,
    load_tile,
    no_outer_products,
    normalise,
    normalise_backward,
    pixel_tile,
    store_chunk,
    store_outer_products,
    store_projections,
    store_stream,
    store_tile,
)

# A shorter run of pixels would write more partial sums than it reads values.
SHORTEST_RUN = 64
# On these, four warps share a product's 64 rows. Elsewhere Triton gives each warp rows of its own
# only in a tile that is as tall as it is wide, and otherwise moves data between them.
WARP_GROUPS = (90, 100)


class Stream(NamedTuple):
    """A residual stream, or its gradient.

    Rounding to bfloat16 at every addition costs about 0.3% a block. `low` holds 8 further bits of
    each value, while `high` stays a plain half-precision tensor that products read directly.
    """

    high: Tensor
    low: Tensor | None = None

    @staticmethod
    def extending(high: Tensor) -> "Stream":
        if high.dtype == torch.float32:
            return Stream(high)
        return Stream(high, torch.empty_like(high, dtype=torch.int8))


def chunked_tiles(channels: int, names: Sequence[str], *rows: Sequence[int]) -> list[Tile]:
    """`tiles_of`, with chunks of channels cut down to the width of a narrow tile."""
    tiles: list[Tile] = []
    for tile in tiles_of(names, *rows):
        tile |= {name: min(tile[name], side(channels)) for name in {"CHUNK", "OUTER"} & {*tile}}
        tiles += [tile] * (tile not in tiles)
    return tiles


def streaming_tiles(C: int, matrices: Tensor | None, PRECISION: str, arch: int) -> list[Tile]:
    """For kernels that do little but move pixels."""
    names = ("BLOCK", "CHUNK", "num_warps", "num_stages")
    if C > 64 and PRECISION == "tf32x3":  # both operands take twice the shared memory
        return tiles_of(names, (32, 32, 4, 1))
    if matrices is not None and matrices.dtype == torch.float32:
        return chunked_tiles(C, names, (64, 32, 8 if C > 64 else 4, 2), (32, 32, 4, 2))
    if C <= 64 or arch in WARP_GROUPS:
        return chunked_tiles(C, names, (64, 128, 4, 2), (128, 128, 8, 2))
    return tiles_of(names, (32, 32, 4, 2), (64, 32, 8, 2))


def project(
    x: Tensor,
    eps: float,
    precision: str,
    layers: tuple[Tensor, Tensor] | None = None,
    planes: Tensor | None = None,
    normal: Tensor | None = None,
    group: int = 0,
) -> None:
    """Normalise `x`, into `normal` if given, and apply one of `layers` for each of `planes`.

    `group` is that of the `tile_order` which the layers are in.
    """
    channels = x.shape[-1]
    matrices, biases = layers or (None, None)
    _project(
        x=x,
        matrices=matrices,
        biases=biases,
        planes=planes,
        normal_out=normal,
        pixels=x.numel() // channels,
        C=channels,
        GROUP=group,
        PLANES=0 if planes is None else planes.shape[0],
        EPS=eps,
        PRECISION=precision,
    )


def project_backward(
    x: Tensor,
    matrices: Tensor,
    d_planes: Tensor,
    d_residual: Stream,
    d_x: Stream,
    eps: float,
    precision: str,
    *,
    group: int = 0,
    views: int = 1,
    normal: Tensor | None = None,
    d_normal: Tensor | None = None,
    d_direct: Tensor | None = None,
    d_outside: Sequence[Tensor] = (),
    gain: Tensor | None = None,
    d_block: Stream | None = None,
) -> None:
    """Write into `d_x` the gradient through `project`, plus `d_residual`.

    Each of `views` equal parts of the batch has matrices of its own. `d_normal` and `d_direct` are
    further gradients of the normalised pixels and of `x`. `d_outside` is each view's further
    gradient of its one plane: it is divided by `gain`, and added to `d_planes` in place. `d_block`
    is the gradient that enters a block, when only `gain` times that block's update counts.
    """
    channels = x.shape[-1]
    _project_backward(
        x=x,
        matrices=matrices,
        d_planes=d_planes,
        d_outside=tuple(d_outside) or None,
        d_residual=d_residual,
        d_normal=d_normal,
        d_direct=d_direct,
        gain=gain,
        d_block=d_block,
        d_x=d_x,
        normal_out=normal,
        length=x.numel() // channels // views,
        views=views,
        C=channels,
        GROUP=group,
        PLANES=d_planes.shape[0],
        EPS=eps,
        PRECISION=precision,
    )


def partial_layer_gradients(
    grads: Sequence[Tensor],
    inputs: Sequence[Tensor],
    partial: Tensor,
    precision: str,
    gain: Tensor | None = None,
) -> None:
    """Weight and bias gradients of C x C layers, as `[runs, views, layers, C + 1, C]`.

    Each program sums one run of pixels, in one of `views` equal parts of the batch. The caller adds
    the runs, so the order of addition is fixed.
    """
    runs, views, _, _, channels = partial.shape
    _layer_gradients(
        partial=partial,
        grads=tuple(grads),
        inputs=tuple(inputs),
        gain=gain,
        length=grads[0].numel() // channels // views,
        runs=runs,
        views=views,
        C=channels,
        PRECISION=precision,
    )


def split_pixels(
    pixels: int, block: int, jobs: int, device: torch.device, per_multiprocessor: int = 2
) -> tuple[int, int]:
    """The number and length of the runs that fill the GPU when each run has `jobs` programs."""
    wanted = max(2, per_multiprocessor * multiprocessors(device) // jobs)
    run = max(1, cdiv(pixels, wanted * block)) * block
    return cdiv(pixels, run), run


@triton_kernel(
    candidates=streaming_tiles,
    programs=lambda pixels, BLOCK: cdiv(pixels, BLOCK),
    writes=("planes", "normal_out"),
)
def _project(
    x: tl.tensor,
    matrices: "tl.tensor | None",
    biases: "tl.tensor | None",
    planes: "tl.tensor | None",
    normal_out: "tl.tensor | None",
    pixels: tl.int64,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    PLANES: tl.constexpr,
    EPS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    at = pixel_tile(tile * 0, tile * BLOCK, pixels, BLOCK, GROUP)
    normal, _ = normalise(load_tile(x, at, C).to(tl.float32), C, EPS)
    if normal_out is not None:
        store_tile(normal_out, at, normal, C)
    if planes is not None:
        layers: tl.tuple = ()
        for plane in tl.static_range(PLANES):
            layers += (find_layer(matrices, biases, plane, C, False),)
        store_projections(normal, layers, planes, pixels, at, C, PRECISION, CHUNK)


@triton_kernel(
    candidates=streaming_tiles,
    programs=lambda views, length, BLOCK: views * cdiv(length, BLOCK),
    writes=("d_x", "normal_out"),
    updates=("d_planes",),
    skipped_by="gain",
)
def _project_backward(
    x: tl.tensor,
    matrices: tl.tensor,
    d_planes: tl.tensor,
    d_outside: "tl.tuple | None",
    d_residual: tl.tuple,
    d_normal: "tl.tensor | None",
    d_direct: "tl.tensor | None",
    gain: "Unaligned",
    d_block: "tl.tuple | None",
    d_x: tl.tuple,
    normal_out: "tl.tensor | None",
    length: tl.int64,
    views: int,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    PLANES: tl.constexpr,
    EPS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    tiles, c = tl.cdiv(length, BLOCK), tl.arange(0, side(C))
    view = tl.program_id(0) // tiles
    at = pixel_tile(view, tl.program_id(0) % tiles * BLOCK, length, BLOCK, GROUP)
    if gain is not None and tl.load(gain) == 0:
        if d_block is not None:
            store_stream(d_x, at, load_stream(d_block, at, C), C)
        return

    CHUNKS: tl.constexpr = (C + CHUNK - 1) // CHUNK
    grad = tl.full((BLOCK, side(C)), 0.0, tl.float32)
    for step in tl.range(PLANES * CHUNKS, loop_unroll_factor=2):
        plane, start = step // CHUNKS, step % CHUNKS * CHUNK
        d_plane = load_chunk(d_planes + plane * views * length * C, at, start, CHUNK, C)
        if d_outside is not None:
            source = d_outside[0] if view == 0 else d_outside[1] - length * C
            extra = load_chunk(source, at, start, CHUNK, C).to(tl.float32)
            if gain is not None:
                extra /= tl.load(gain)
            d_plane = (d_plane + extra).to(d_plane.dtype)
            store_chunk(d_planes, at, start, d_plane, C)
        outs = start + tl.arange(0, CHUNK)
        matrix = load_matrix(matrices + (view * PLANES + plane) * C * C, outs, c, C, C)
        grad = tl.dot(d_plane, matrix, grad, input_precision=PRECISION)
    if d_normal is not None:
        grad += load_tile(d_normal, at, C)
    normal, inverse_deviation = normalise(load_tile(x, at, C).to(tl.float32), C, EPS)
    if normal_out is not None:
        store_tile(normal_out, at, normal, C)
    grad = normalise_backward(grad, normal, inverse_deviation, C)
    grad += load_stream(d_residual, at, C)
    if d_direct is not None:
        grad += load_tile(d_direct, at, C)
    store_stream(d_x, at, blended(grad, gain, d_block, at, C), C)


def _gradient_tiles(C: int, grads: tuple[Tensor, ...]) -> list[Tile]:
    block, stages = (32, 2) if grads[0].dtype == torch.float32 else (64, 3)
    tile = {"BLOCK": block, "num_warps": 8 if C > 64 else 4, "num_stages": stages}
    return [tile, tile | {"BLOCK": block // 2, "num_stages": stages + 1}]


@triton_kernel(
    candidates=_gradient_tiles,
    programs=lambda runs, views, grads: runs * views * len(grads),
    sums=("partial",),
    skipped_by="gain",
)
def _layer_gradients(
    partial: tl.tensor,
    grads: tl.tuple,
    inputs: tl.tuple,
    gain: "Unaligned",
    length: tl.int64,
    runs: int,
    views: int,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if gain is not None and tl.load(gain) == 0:
        return
    LAYERS: tl.constexpr = len(grads)
    layer, part = tl.program_id(0) % LAYERS, tl.program_id(0) // LAYERS
    run = tl.cdiv(length, runs * BLOCK) * BLOCK
    view, first = part % views, part // views * run
    grad, x = grads[0], inputs[0]
    for candidate in tl.static_range(1, LAYERS):
        if layer == candidate:
            grad, x = grads[candidate], inputs[candidate]
    totals = no_outer_products(side(C), side(C))
    for start in range(first, tl.minimum(first + run, length), BLOCK):
        at = pixel_tile(view, start, length, BLOCK)
        totals = add_outer_products(totals, load_tile(grad, at, C), load_tile(x, at, C), PRECISION)
    c = tl.arange(0, side(C))
    store_outer_products(partial + tl.program_id(0) * (C + 1) * C, totals, c, c, C, C)
