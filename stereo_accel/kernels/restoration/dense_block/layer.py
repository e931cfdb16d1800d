# mypy: disable-error-code="assignment"
# Triton builds tuples by adding to them, and has no annotation for one of any length.
"""A dense block's 3x3 layer, which reads and writes channel slices of the stack.

A program moves down a strip of the image, and each input row adds to three output rows. One step of
its loop multiplies CHUNK channels of a row by all nine taps. The pixels go straight to registers,
where a thread owns RUN adjacent ones, so RUN + 2 loads serve all their horizontal taps.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.restoration.dense_block.filters import GROUP, channel_order
from stereo_accel.kernels.runtime.launch import Tile, cdiv, tiles_of, triton_kernel
from stereo_accel.kernels.tiles.epilogue import activate
from stereo_accel.kernels.tiles.pointwise import load_columns, load_vector, store_columns


def _tiles(x: Tensor, result: Tensor | None, C: int, arch: int) -> list[Tile]:
    """PROGRAMS is how many fit a multiprocessor. A last layer also holds the 1x1's C sums."""
    names = ("BLOCK", "RUN", "num_warps", "num_stages", "PROGRAMS")
    small, alone = tiles_of(names, (64, 2, 4, 3, 2), (128, 2, 8, 3, 1))
    if x.element_size() == 4:
        return [alone, small]
    long_runs, many_warps = alone | {"PROGRAMS": 2}, alone | {"PROGRAMS": 2, "maxnreg": 128}
    long_runs |= {"RUN": 4, "num_warps": 4}
    if result is None:
        return [many_warps, long_runs] if arch == 90 else [long_runs, many_warps]
    if arch == 90 or (arch == 80 and C <= 32):
        return [long_runs, small]
    return [small, long_runs] if arch == 80 else [alone, small | {"num_stages": 2}]


def _strips(images: int, width: int, OUT: int, BLOCK: int) -> int:
    return images * cdiv(width, BLOCK) * cdiv(OUT, GROUP.value)


@functools.lru_cache(256)
def _rows(height: int, strips: int, slots: int) -> int:
    """The rows that a program writes. It reads two more, and `slots` programs run at a time."""
    choices = [cdiv(height, max(waves * slots // strips, 1)) for waves in range(1, 9)]
    return min(choices, key=lambda rows: cdiv(strips * cdiv(height, rows), slots) * (rows + 2))


@triton.jit
def _to_operand(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Reorder a loaded tile so that each thread already holds its share of a matrix operand.

    No value moves between threads. The channels end up in `channel_order`.
    """
    tiled = tile.reshape(2, RUN // 2, tile.shape[0] // (8 * RUN), 8, 4, 4, tile.shape[1] // 16)
    return tiled.permute(1, 2, 0, 3, 5, 4, 6).reshape(tile.shape)


@triton.jit
def _from_operand(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    tiled = tile.reshape(RUN // 2, tile.shape[0] // (8 * RUN), 2, 8, 4, 4, tile.shape[1] // 16)
    return tiled.permute(2, 0, 1, 3, 5, 4, 6).reshape(tile.shape)


@triton.jit
def _locate(inputs: tl.tuple, pixel: tl.tensor, channel: tl.tensor) -> tl.tuple:
    """An input value's address, and the stride between pixels there."""
    x, stride, rest, rest_stride, split = inputs
    address = x + (pixel * stride + channel)
    if rest is not None:
        address = tl.where(channel < split, address, rest + (pixel * rest_stride + channel - split))
        stride = tl.where(channel < split, stride, rest_stride)
    return address, stride


@triton.jit
def _load_runs(source: tl.tuple, span: tl.tuple, live: tl.tensor, RUN: tl.constexpr) -> tl.tuple:
    """Each thread's run of pixels and its two neighbours, as one tile for each position."""
    starts, left, width = span
    pointers, tiles = source[0] + (starts * source[1] + tl.arange(0, live.shape[0])[None, :]), ()
    for shift in tl.static_range(-1, RUN + 1):
        inside = (left + starts + shift).to(tl.uint32) < width.to(tl.uint32)  # so -1 is outside too
        tile = tl.load(pointers + shift * source[1], inside & live[None, :], 0.0)
        if tile.dtype != tl.float32:  # a loop would give each 16-bit value a register of its own
            low, high = tl.split(tile.to(tl.uint16, bitcast=True).reshape(tile.shape[0], 16, 2))
            tile = low.to(tl.uint32) | high.to(tl.uint32) << 16
        tiles += (tile,)
    return tiles


@triton.jit
def _shifted(tiles: tl.tuple, TAP: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The operand for one horizontal tap: all but two of `tiles`, from TAP on."""
    RUN: tl.constexpr = len(tiles) - 2
    tile = tl.join(tiles[TAP], tiles[TAP + 1])
    if RUN == 4:
        tile = tl.join(tile, tl.join(tiles[TAP + 2], tiles[TAP + 3])).permute(3, 2, 0, 1)
    else:
        tile = tile.permute(2, 0, 1)
    tile = tile.reshape(RUN * tiles[0].shape[0], 16)
    if dtype != tl.float32:
        tile = tl.join(tile.to(tl.uint16), (tile >> 16).to(tl.uint16)).reshape(tile.shape[0], 32)
    return _to_operand(tile.to(dtype, bitcast=True), RUN)


@triton.jit
def _load_1x1(
    matrix: tl.tensor, columns: tl.tensor, IN: tl.constexpr, C: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tuple:
    """Some columns of the 1x1 convolution's matrix, for each group of its C outputs."""
    blocks = ()
    for start in tl.static_range(0, C, GROUP):
        c = start + channel_order(tl.arange(0, GROUP), GROUP)[None, :]
        blocks += (tl.load(matrix + (c * STRIDE + columns), (c < C) & (columns < IN), 0.0),)
    return blocks


@triton_kernel(
    candidates=_tiles,
    derived=lambda images, height, width, OUT, BLOCK, PROGRAMS, multiprocessors: {
        "rows": _rows(height, _strips(images, width, OUT, BLOCK), PROGRAMS * multiprocessors)
    },
    programs=lambda images, height, width, rows, OUT, BLOCK: (
        _strips(images, width, OUT, BLOCK) * cdiv(height, rows)
    ),
    writes=("out", "copy", "result"),
    updates=("total",),
)
def dense_layer(
    x: tl.tensor,
    filters: tl.tensor,
    height: int,
    width: int,
    rows: int,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    X_STRIDE: tl.constexpr,
    STACK_STRIDE: tl.constexpr,
    SLOPE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    rest: "tl.tensor | None" = None,
    bias: "tl.tensor | None" = None,
    out: "tl.tensor | None" = None,
    copy: "tl.tensor | None" = None,
    matrix: "tl.tensor | None" = None,
    matrix_bias: "tl.tensor | None" = None,
    result: "tl.tensor | None" = None,
    total: "tl.tensor | None" = None,
    activated: "tl.tensor | None" = None,
    C: tl.constexpr = 0,
    SPLIT: tl.constexpr = 0,
    CHANNELS_FIRST: tl.constexpr = False,
    TOTAL_STRIDE: tl.constexpr = 0,
) -> None:
    """Convolve `x`, or its first SPLIT channels followed by those of `rest`.

    In the forward pass the output gets `bias` and the activation, and is stored in `out`. A first
    layer also stores the channels of `x` from SPLIT to C in `copy`. A last layer also applies the
    1x1 convolution and the residual connection, into `result`.

    In the backward pass the output is added to `total`, which then goes back through the activation
    that gave `activated`. `rest`, `out`, `copy` and `activated` are slices of the stack.
    """
    CHUNK: tl.constexpr = 512 // x.dtype.element_ty.primitive_bitwidth
    CHUNKS: tl.constexpr = (IN + CHUNK - 1) // CHUNK
    GROUPS: tl.constexpr = (OUT + GROUP - 1) // GROUP
    PARTS: tl.constexpr = 0 if result is None else (C + GROUP - 1) // GROUP
    group, index = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS
    left, index = index % tl.cdiv(width, BLOCK) * BLOCK, index // tl.cdiv(width, BLOCK)
    top, image = index % tl.cdiv(height, rows) * rows, index // tl.cdiv(height, rows)
    origin, starts = image.to(tl.int64) * height * width + left, tl.arange(0, BLOCK // RUN) * RUN
    p, g, k = tl.arange(0, BLOCK), tl.arange(0, GROUP), tl.arange(0, CHUNK)
    pixel = p % (BLOCK // RUN) * RUN + p // (BLOCK // RUN)  # of each row of a loaded tile
    channel = group * GROUP + g
    filters += g[:, None] * CHUNK + k[None, :]
    if bias is not None:
        bias = load_vector(bias, channel, OUT)
    if result is not None:
        last = _load_1x1(matrix + IN, channel_order(g, GROUP)[:, None], OUT, C, IN + OUT)
        operand_pixel = (p // 16 * 8 + p % 8) * RUN % BLOCK
        operand_pixel += p // 8 % 2 * (RUN // 2) + p * (RUN // 2) // BLOCK

    zeros = tl.zeros((BLOCK, GROUP), tl.float32)
    above, level, below, fused = zeros, zeros, zeros, (zeros,) * PARTS
    inputs = (x, X_STRIDE, rest, STACK_STRIDE, SPLIT)
    span = (starts[:, None], left, tl.where(top > 0, width, 0))
    tiles = _load_runs(
        _locate(inputs, origin + (top - 1).to(tl.int64) * width, 0), span, k < IN, RUN
    )
    for step in range((tl.minimum(rows, height - top) + 2) * CHUNKS):
        y, first = top - 2 + step // CHUNKS, step % CHUNKS * CHUNK  # `above` is output row y
        corner, limit = origin + y.to(tl.int64) * width, tl.where(y >= top, width - left, 0)
        if result is not None:  # ptxas serialises all the products if these come last
            address, stride = _locate(inputs, corner, first)
            live = (operand_pixel < limit)[:, None] & (first + k < IN)[None, :]
            centre = tl.load(address + (operand_pixel[:, None] * stride + k[None, :]), live, 0.0)
            blocks, earlier, fused = (
                _load_1x1(matrix, first + k[:, None], IN, C, IN + OUT),
                fused,
                (),
            )
            for part in tl.static_range(PARTS):
                fused += (tl.dot(centre, blocks[part], earlier[part], PRECISION),)

        # The next step's pixels arrive while this step multiplies.
        y, first = top - 1 + (step + 1) // CHUNKS, (step + 1) % CHUNKS * CHUNK
        source = _locate(inputs, origin + y.to(tl.int64) * width, first)
        span = (starts[:, None], left, tl.where((y >= 0) & (y < height), width, 0))
        current, tiles = tiles, _load_runs(source, span, first + k < IN, RUN)
        taps = filters + (step % CHUNKS * GROUPS + group) * (9 * filters.numel)
        for tap in tl.static_range(3):
            operand = _shifted(current, tap, x.dtype.element_ty)
            above = tl.dot(operand, tl.load(taps + (6 + tap) * taps.numel).T, above, PRECISION)
            level = tl.dot(operand, tl.load(taps + (3 + tap) * taps.numel).T, level, PRECISION)
            below = tl.dot(operand, tl.load(taps + tap * taps.numel).T, below, PRECISION)

        if step % CHUNKS == CHUNKS - 1:  # an input row is used up, which completes `above`
            sums, at = _from_operand(above, RUN), (pixel, pixel < limit)
            x_row, in_stack = x + corner * X_STRIDE, corner * STACK_STRIDE
            if total is not None:
                sums += load_columns(total + corner * TOTAL_STRIDE, at, channel, OUT, TOTAL_STRIDE)
                if activated is not None:
                    output = load_columns(activated + in_stack, at, channel, OUT, STACK_STRIDE)
                    sums = tl.where(output > 0, sums, sums * SLOPE)
                store_columns(total + corner * TOTAL_STRIDE, at, channel, sums, OUT, TOTAL_STRIDE)
            else:
                grown = activate(sums + bias, SLOPE).to(x.dtype.element_ty)
            if out is not None:
                store_columns(out + in_stack, at, channel, grown, OUT, STACK_STRIDE)
            if copy is not None:
                for start in tl.static_range(SPLIT, C, GROUP):
                    c, once = start + g, (pixel, at[1] & (group == 0))
                    kept = load_columns(x_row, once, c, C, X_STRIDE)
                    store_columns(copy + (in_stack - SPLIT), once, c, kept, C, STACK_STRIDE)
            if result is not None:
                addends = ()
                for start in tl.static_range(0, C, GROUP):  # all loads first, so that they overlap
                    residual = load_columns(x_row, at, start + g, C, X_STRIDE)
                    addends += ((residual, load_vector(matrix_bias, start + g, C)),)
                for part in tl.static_range(PARTS):
                    c = g + part * GROUP
                    values = tl.dot(_to_operand(grown, RUN), last[part], fused[part], PRECISION)
                    values = _from_operand(values, RUN) + addends[part][0] + addends[part][1]
                    if CHANNELS_FIRST:
                        planes = corner + (image.to(tl.int64) * (C - 1) + c) * height * width
                        real = at[1][:, None] & (c < C)[None, :]
                        tl.store(result + planes[None, :] + pixel[:, None], values, real)
                    else:
                        store_columns(result + corner * C, at, c, values, C, C)
                fused = (zeros,) * PARTS
            above, level, below = level, below, zeros
