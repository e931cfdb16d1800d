"""Expands the views' maps of taps into the convolved volume, and collects its gradient.

Tap `(a, e)`, each in -1..1, of output `(d, x)` reads the volume at level `d + a` and column
`x + e`. That is the left map at `x + e` and the right map at `x + e - disparity(d + a)`, if both
columns and the level exist. Away from the volume's edges all nine do, and their sums, made once,
leave one load for each output. A separate kernel then corrects the edges.
"""

from typing import Any

import triton
import triton.language as tl

from stereo_accel.kernels.runtime.launch import cdiv, side, triton_kernel
from stereo_accel.kernels.tiles.epilogue import activate, fold


def _tiles(*options: dict[str, int]) -> Any:
    """A tile is `BW` columns of all the channels: 1,024 values, or more with more warps."""
    return lambda C: [{"BW": max(1, 256 * each["num_warps"] // side(C))} | each for each in options]


@triton.jit
def _within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < size)


@triton.jit
def _load_tap(
    taps: tl.tensor,
    line: tl.tensor,
    x: tl.tensor,
    tap: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    channel = tl.arange(0, side(C))[None, :]
    at = ((line * width + x) * 9 + tap) * C + channel
    return tl.load(taps + at, live & (channel < C), 0.0).to(tl.float32)


@triton_kernel(
    programs=lambda lines, width, BW: lines * cdiv(width, BW),
    candidates=_tiles({"num_warps": 4}),
    writes=("sums",),
)
def sum_taps(
    sums: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    width: int,
    step: int,
    C: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    """`sums` is `[lines, W, 2, C]`: each view's nine taps, aligned and added."""
    line = (tl.program_id(0) // tl.cdiv(width, BW)).to(tl.int64)
    x = tl.program_id(0) % tl.cdiv(width, BW) * BW + tl.arange(0, BW)[:, None]
    left_sum = tl.zeros((BW, side(C)), tl.float32)
    right_sum = left_sum
    for tap in tl.static_range(9):
        column = x + tap % 3 - 1
        source = column - (tap // 3 - 1) * step
        left_sum += _load_tap(left, line, column, tap, _within(column, width), width, C)
        right_sum += _load_tap(right, line, source, tap, _within(source, width), width, C)
    channel = tl.arange(0, side(C))[None, :]
    at, live = (line * width + x) * 2 * C + channel, (x < width) & (channel < C)
    tl.store(sums + at, left_sum, live)
    tl.store(sums + at + C, right_sum, live)


@triton_kernel(
    programs=lambda lines, depth, columns, BW, LEVELS: (
        lines * cdiv(depth, LEVELS) * cdiv(columns, BW)
    ),
    candidates=_tiles({"LEVELS": 8, "num_warps": 4}, {"LEVELS": 16, "num_warps": 4}),
    writes=("out",),
)
def expand_sums(
    out: tl.tensor,
    sums: tl.tensor,
    depth: int,
    height: int,
    width: int,
    start: int,
    step: int,
    first_column: int,
    columns: int,
    norm: "tl.tuple | None",
    eps: float,
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    C: tl.constexpr,
    BW: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Fill `columns` of the volume as if each output had all nine taps or none."""
    index, across = tl.program_id(0), tl.cdiv(columns, BW)
    column, index = index % across * BW + tl.arange(0, BW)[:, None], index // across
    first, line = index % tl.cdiv(depth, LEVELS) * LEVELS, index // tl.cdiv(depth, LEVELS)
    image, y, channel = line // height, line % height, tl.arange(0, side(C))[None, :]
    x, live = first_column + column, (column < columns) & (channel < C)
    scale, shift = fold(norm, eps, channel, channel < C)
    sums += line.to(tl.int64) * width * 2 * C + channel
    left = tl.load(sums + x * 2 * C, live, 0.0)
    out += (((image.to(tl.int64) * depth + first) * height + y) * columns + column) * C + channel
    for level in tl.static_range(LEVELS):
        match, exists = x - start - (first + level) * step, live & (first + level < depth)
        right = tl.load(sums + (match * 2 + 1) * C, exists & _within(match, width), 0.0)
        total = tl.where(_within(match, width), left + right, 0.0)
        tl.store(out, activate(total * scale + shift, slope, ceiling), exists)
        out += tl.cast(height, tl.int64) * columns * C


@triton_kernel(
    programs=lambda lines, across: lines * across,
    candidates=_tiles({"num_warps": 4}),
    derived=lambda depth, columns, step, BW: {
        "across": cdiv(2 * columns + depth * (6 + 4 * abs(step)), BW)
    },
    updates=("out",),
)
def correct_edges(
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    depth: int,
    height: int,
    width: int,
    start: int,
    step: int,
    first_column: int,
    columns: int,
    across: int,
    norm: "tl.tuple | None",
    eps: float,
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    C: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    """Overwrite the outputs that have only some of their taps.

    In each row, those are the first and last levels. At every level, they are also the first and
    last columns, and those whose match is within `reach` of either side of the right view.
    """
    line, reach = tl.program_id(0) // across, 1 + tl.abs(step)
    index = tl.program_id(0) % across * BW + tl.arange(0, BW)[:, None]
    inner = tl.maximum(index - 2 * columns, 0)
    d, place = inner // (4 * reach + 2), inner % (4 * reach + 2)
    x = start + d * step + place - reach + tl.where(place < 2 * reach, 0, width - 2 * reach)
    x = tl.where(place < 4 * reach, x, (place - 4 * reach) * (width - 1))
    # Where these sets overlap, the earlier one writes the output.
    shifted = x - start - d * step + reach
    skip = ~_within(d - 1, depth - 2) | ((place > 4 * reach) & (width == 1))
    skip |= (place >= 2 * reach) & _within(shifted, 2 * reach)
    skip |= (place >= 4 * reach) & _within(shifted - width, 2 * reach)
    skip = tl.where(index < 2 * columns, (index >= columns) & (depth == 1), skip)
    d = tl.where(index < 2 * columns, tl.where(index < columns, 0, depth - 1), d)
    x = tl.where(index < 2 * columns, first_column + index % columns, x)
    live, channel = ~skip & _within(x - first_column, columns), tl.arange(0, side(C))[None, :]

    total = tl.zeros((BW, side(C)), tl.float32)
    for tap in tl.static_range(9):
        column, level = x + tap % 3 - 1, d + tap // 3 - 1
        source = column - start - level * step
        exists = live & _within(column, width) & _within(source, width) & _within(level, depth)
        total += _load_tap(left, line.to(tl.int64), column, tap, exists, width, C)
        total += _load_tap(right, line.to(tl.int64), source, tap, exists, width, C)
    scale, shift = fold(norm, eps, channel, channel < C)
    row = ((line // height).to(tl.int64) * depth + d) * height + line % height
    out += (row * columns + x - first_column) * C + channel
    tl.store(out, activate(total * scale + shift, slope, ceiling), live & (channel < C))


@triton.jit
def _add_level(
    totals: tl.tuple,
    grad: tl.tensor,
    x: tl.tensor,
    source: tl.tensor,
    level_exists: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """Add `grad` to the three column taps of one disparity tap, whose middle reads `source`."""
    west = level_exists & _within(x - 1, width) & _within(source - 1, width)
    middle = level_exists & _within(source, width)
    east = level_exists & _within(x + 1, width) & _within(source + 1, width)
    return (
        tl.where(west, totals[0] + grad, totals[0]),
        tl.where(middle, totals[1] + grad, totals[1]),
        tl.where(east, totals[2] + grad, totals[2]),
    )


@triton.jit
def _store_level(
    taps: tl.tensor,
    totals: tl.tuple,
    line: tl.tensor,
    x: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
) -> None:
    channel = tl.arange(0, side(C))[None, :]
    for tap in tl.static_range(3):
        at = ((line * width + x + tap - 1) * 9 + tap) * C + channel
        tl.store(taps + at, totals[tap], _within(x + tap - 1, width) & (channel < C))


@triton_kernel(
    programs=lambda lines, across: lines * across,
    # Left to itself, the assembler spills on sm_120 to fit one more program.
    candidates=_tiles({"num_warps": 4, "maxnreg": 128}, {"num_warps": 2, "maxnreg": 128}),
    derived=lambda width, step, shear, BW: {"across": cdiv(width + 2 + 2 * shear * abs(step), BW)},
    writes=("taps",),
)
def collect_taps(
    taps: tl.tensor,
    grad: tl.tensor,
    depth: int,
    height: int,
    width: int,
    start: int,
    step: int,
    shear: int,
    across: int,
    C: tl.constexpr,
    BW: tl.constexpr,
) -> None:
    """Sum the gradient along disparity: straight for the left view (`shear` 0), or following one
    column of the right view (`shear` 1). One load then serves all nine taps."""
    line = tl.program_id(0) // across
    image, y, line = (line // height).to(tl.int64), line % height, line.to(tl.int64)
    anchor = tl.program_id(0) % across * BW + tl.arange(0, BW)[:, None] - 1 - shear * tl.abs(step)
    channel, zero = tl.arange(0, side(C))[None, :], tl.zeros((BW, side(C)), tl.float32)
    nearer, level, farther = (zero, zero, zero), (zero, zero, zero), (zero, zero, zero)
    for d in tl.range(depth, num_stages=3):
        x = anchor + shear * (start + d * step)
        match = x - (start + d * step)
        at = (((image * depth + d) * height + y) * width + x) * C + channel
        tile = tl.load(grad + at, _within(x, width) & (channel < C), 0.0).to(tl.float32)
        farther = _add_level(farther, tile, x, match + step, d > 0, width)
        level = _add_level(level, tile, x, match, d >= 0, width)
        nearer = _add_level(nearer, tile, x, match - step, d < depth - 1, width)
    _store_level(taps, farther, line, anchor + shear * step, width, C)
    _store_level(taps + 3 * C, level, line, anchor, width, C)
    _store_level(taps + 6 * C, nearer, line, anchor - shear * step, width, C)
