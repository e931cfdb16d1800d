"""Pooling and resizing of channels-last volumes. An image is a volume of depth 1.

Each program fills a run of pixels in a block of channels. The backward passes gather, so they need
no atomics.
"""

import triton
import triton.language as tl

from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel
from stereo_accel.kernels.tiles.channels import count_blocks, own_block

_BLOCK = tl.constexpr(32)


def _programs(pixels: int, groups: int, VECTOR: int, PIXELS: int) -> int:
    return cdiv(pixels, PIXELS) * count_blocks(groups, VECTOR, _BLOCK.value)


@triton.jit
def _tile(
    pixels: tl.tensor, groups: tl.tensor, VECTOR: tl.constexpr, PIXELS: tl.constexpr
) -> tl.tuple:
    index, channel, channels = own_block(groups, VECTOR, _BLOCK)
    pixel = index.to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    return pixel, channel, channels, (pixel < pixels) & (channel < channels)


@triton.jit
def _position(pixel: tl.tensor, depth: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    line = pixel // width
    plane = line // height
    image = plane // depth
    d, row, column = plane - image * depth, line - plane * height, pixel - line * width
    return image, d.to(tl.int32), row.to(tl.int32), column.to(tl.int32)


@triton_kernel(programs=_programs, candidates=[{"PIXELS": 32}, {"PIXELS": 64}], writes=("out",))
def average_pool(
    out: tl.tensor,
    x: tl.tensor,
    pixels: tl.int64,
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
    pixel, channel, channels, live = _tile(pixels, groups, VECTOR, PIXELS)
    image, d, row, column = _position(pixel, out_depth, out_height, out_width)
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
    tl.store(out + pixel * channels + channel, total / (deep * tall * wide), live)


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


@triton_kernel(
    programs=_programs,
    candidates=lambda TAPS: [{"PIXELS": each} for each in ((64, 32) if TAPS < 3 else (32, 64))],
    writes=("out",),
)
def separable_filter(
    out: tl.tensor,
    x: tl.tensor,
    add: "tl.tensor | None",
    pixels: tl.int64,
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
    pixel, channel, channels, live = _tile(pixels, groups, VECTOR, PIXELS)
    image, out_d, out_y, out_x = _position(pixel, out_depth, out_height, out_width)
    total = tl.zeros((PIXELS, _BLOCK), tl.float32)
    if add is not None:
        total = tl.load(add + pixel * channels + channel, live, 0.0).to(tl.float32)
    for i in range(DEEP):
        d, weight_d = _tap(out_d, i, depth, step_d, centre, TAPS)
        for j in tl.static_range(TAPS):
            row, weight_y = _tap(out_y, j, height, step_y, centre, TAPS)
            line = x + ((image * depth + d) * height + row) * width * channels + channel
            for k in tl.static_range(TAPS):
                column, weight_x = _tap(out_x, k, width, step_x, centre, TAPS)
                weight = weight_d * weight_y * weight_x
                reads = live & (weight > 0) if TAPS == 1 else live
                total += tl.load(line + column.to(tl.int64) * channels, reads, 0.0) * weight
    tl.store(out + pixel * channels + channel, total, live)


@triton_kernel(programs=_programs, candidates=lambda RUN: [{"PIXELS": 128 // RUN}], writes=("out",))
def resize_axis_backward(
    out: tl.tensor,
    grad: tl.tensor,
    pixels: tl.int64,
    size: int,
    resized: int,
    inner: int,
    span: int,
    step: float,
    inverse_step: float,
    centre: float,
    groups: int,
    VECTOR: tl.constexpr,
    RUN: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """`[outer, resized, inner, C]` to `[outer, size, inner, C]`, `RUN` resized pixels at a time."""
    pixel, channel, channels, live = _tile(pixels, groups, VECTOR, PIXELS)
    outer, _, index, rest = _position(pixel, 1, size, inner)
    first = tl.maximum((index - 1 + centre) * inverse_step - centre, 0.0).to(tl.int32)
    total = tl.zeros((RUN, PIXELS, _BLOCK), tl.float32)
    grad += (outer * resized * inner + rest) * channels + channel
    for run in range(0, span, RUN):
        target = first + run + tl.arange(0, RUN)[:, None, None]
        weight = tl.maximum(1 - tl.abs(_source(target, step, centre, size) - index), 0.0)
        at = target * (tl.cast(inner, tl.int64) * channels)
        total += tl.load(grad + at, live & (weight > 0) & (target < resized), 0.0) * weight
    tl.store(out + pixel * channels + channel, tl.sum(total, 0), live)
