"""Pooling and resizing of channels-last volumes. An image is a volume of depth 1.

Each program fills a run of one plane's pixels in a block of channels. The backward passes gather,
so they need no atomics.
"""

import triton
import triton.language as tl

from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel
from stereo_accel.kernels.tiles.channels import count_blocks, own_block

_BLOCK = tl.constexpr(32)


def _programs(
    planes: int, out_height: int, out_width: int, groups: int, VECTOR: int, PIXELS: int
) -> int:
    tiles = cdiv(out_height * out_width, PIXELS)
    return planes * tiles * count_blocks(groups, VECTOR, _BLOCK.value)


@triton.jit
def _tile(
    sizes: tl.tuple, groups: tl.tensor, VECTOR: tl.constexpr, PIXELS: tl.constexpr
) -> tl.tuple:
    """The outputs' positions, their offsets, which of them exist, their channels and the width."""
    depth, height, width = sizes
    index, channel, channels = own_block(groups, VECTOR, _BLOCK)
    tiles = tl.cdiv(height * width, PIXELS)
    plane, pixel = index // tiles, index % tiles * PIXELS + tl.arange(0, PIXELS)[:, None]
    position = (plane // depth).to(tl.int64), plane % depth, pixel // width, pixel % width
    at = (plane.to(tl.int64) * height * width + pixel) * channels + channel
    return position, at, (pixel < height * width) & (channel < channels), channel, channels


@triton_kernel(programs=_programs, candidates=[{"PIXELS": 32}, {"PIXELS": 64}], writes=("out",))
def average_pool(
    out: tl.tensor,
    x: tl.tensor,
    depth: int,
    height: int,
    width: int,
    out_depth: int,
    out_height: int,
    out_width: int,
    window: int,
    groups: int,
    VECTOR: tl.constexpr,
    RUN: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """`RUN` loads are in flight at once."""
    sizes = out_depth, out_height, out_width
    position, own, live, channel, channels = _tile(sizes, groups, VECTOR, PIXELS)
    image, d, row, column = position
    corner = ((image * depth + d * window) * height + row * window) * width + column * window
    deep, tall = tl.minimum(depth, window), tl.minimum(height, window)
    wide = tl.minimum(width, window)
    total = tl.zeros((PIXELS, _BLOCK), tl.float32)
    for line in range(deep * tall):
        start = corner + (line // tall * tl.cast(height, tl.int64) + line % tall) * width
        for run in range(0, wide, RUN):
            for step in tl.static_range(RUN):
                at = (start + run + step) * channels + channel
                total += tl.load(x + at, live & (run + step < wide), 0.0).to(tl.float32)
    tl.store(out + own, total / (deep * tall * wide), live)


@triton.jit
def _source(index: tl.tensor, step: tl.tensor, centre: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Where resized pixel `index` samples. `centre` is 0 with aligned corners, otherwise 0.5."""
    return tl.minimum(tl.maximum((index + centre) * step - centre, 0.0), size - 1.0)


@triton.jit
def _tap(
    index: tl.tensor,
    tap: tl.tensor,
    size: tl.tensor,
    step: tl.tensor,
    centre: tl.tensor,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """Along one axis, which input output `index` reads with this tap, and with what weight."""
    if TAPS == 1:  # the gradient of pooling, whose window is `step`
        source = index // tl.cast(step, tl.int32)
        weight = tl.where(source < size, 1 / step, 0.0)
    elif TAPS == 2:  # linear interpolation
        position = _source(index, step, centre, size)
        source = position.to(tl.int32) + tap
        weight = 1 - tl.abs(position - source)
    else:  # with R for doubling, R'R / 2 is (3, 10, 3) / 16, and R' is (1, 3, 3, 1) / 4 at stride 2
        source, outer = index * (TAPS - 2) - 1 + tap, (tap == 0) | (tap == TAPS - 1)
        weight = tl.where(outer, 0.25, 0.75) if TAPS == 4 else tl.where(outer, 0.1875, 0.625)
    return tl.minimum(tl.maximum(source, 0), size - 1), weight


def _filter_tiles(TAPS: int) -> list[dict[str, int]]:
    """With many taps and no `maxnreg`, the assembler spills to fit one more program."""
    if TAPS < 3:
        return [{"PIXELS": 64}, {"PIXELS": 32}]
    return [{"PIXELS": 32, "maxnreg": 96}, {"PIXELS": 64}]


@triton_kernel(programs=_programs, candidates=_filter_tiles, writes=("out",))
def separable_filter(
    out: tl.tensor,
    x: tl.tensor,
    add: "tl.tensor | None",
    depth: int,
    height: int,
    width: int,
    out_depth: int,
    out_height: int,
    out_width: int,
    step_d: float,
    step_y: float,
    step_x: float,
    centre: float,
    groups: int,
    VECTOR: tl.constexpr,
    TAPS: tl.constexpr,
    DEEP: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """`add` plus a weighted sum of `TAPS` inputs along each axis, or `DEEP` along the depth."""
    sizes = out_depth, out_height, out_width
    position, own, live, channel, channels = _tile(sizes, groups, VECTOR, PIXELS)
    image, out_d, out_y, out_x = position
    total = tl.zeros((PIXELS, _BLOCK), tl.float32)
    if add is not None:
        total = tl.load(add + own, live, 0.0).to(tl.float32)
    for i in tl.range(DEEP, loop_unroll_factor=2 if DEEP == 2 else 1):
        d, weight_d = _tap(out_d, i, depth, step_d, centre, TAPS)
        for j in tl.static_range(TAPS):
            row, weight_y = _tap(out_y, j, height, step_y, centre, TAPS)
            line = x + ((image * depth + d) * height + row) * width * channels + channel
            for k in tl.static_range(TAPS):
                column, weight_x = _tap(out_x, k, width, step_x, centre, TAPS)
                weight = weight_d * weight_y * weight_x
                reads = live & (weight > 0) if TAPS == 1 else live
                total += tl.load(line + column.to(tl.int64) * channels, reads, 0.0) * weight
    tl.store(out + own, total, live)


@triton_kernel(programs=_programs, candidates=lambda RUN: [{"PIXELS": 128 // RUN}], writes=("out",))
def resize_axis_backward(
    out: tl.tensor,
    grad: tl.tensor,
    out_height: int,
    out_width: int,
    resized: int,
    span: int,
    step: float,
    inverse_step: float,
    centre: float,
    groups: int,
    VECTOR: tl.constexpr,
    RUN: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Shrinks the height of `[planes, resized, width, C]`, `RUN` resized rows at a time."""
    sizes = 1, out_height, out_width
    position, own, live, channel, channels = _tile(sizes, groups, VECTOR, PIXELS)
    plane, _, index, column = position
    first = tl.maximum((index - 1 + centre) * inverse_step - centre, 0.0).to(tl.int32)
    total = tl.zeros((RUN, PIXELS, _BLOCK), tl.float32)
    grad += (plane * resized * out_width + column) * channels + channel
    for run in range(0, span, RUN):
        target = first + run + tl.arange(0, RUN)[:, None, None]
        weight = tl.maximum(1 - tl.abs(_source(target, step, centre, out_height) - index), 0.0)
        at = target * (tl.cast(out_width, tl.int64) * channels)
        total += tl.load(grad + at, live & (weight > 0) & (target < resized), 0.0) * weight
    tl.store(out + own, tl.sum(total, 0), live)
