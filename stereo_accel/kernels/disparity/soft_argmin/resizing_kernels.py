"""Soft-argmin of a trilinearly resized cost, which exists only in registers.

Along each axis, output j samples the input at `(pace * j + origin) / unit`, in exact integers.
Cell c is the stretch from input c to input c + 1. Cells -1 and n - 1 overhang the input: both of
their ends read the border, which is how PyTorch clamps.
"""

import triton
import triton.language as tl

from stereo_accel.kernels.disparity.soft_argmin.kernels import (
    LOG2_E,
    LOWEST,
    count_programs,
    exp,
    find_pixels,
    is_cut,
    level_value,
    load_result,
    store_result,
)
from stereo_accel.kernels.runtime.launch import Unaligned, cdiv, triton_kernel


@triton.jit
def _axis(inputs: tl.tensor, outputs: tl.tensor, ALIGNED: tl.constexpr) -> tl.tuple:
    """`(pace, origin, unit)`."""
    pace, origin, unit = 2 * inputs, inputs - outputs, 2 * outputs
    if ALIGNED:  # a single input is the same everywhere, and keeps the pace above zero
        pace = tl.where(inputs > 1, inputs - 1, pace)
        origin = tl.where(inputs > 1, 0, origin)
        unit = tl.where(inputs > 1, tl.maximum(outputs - 1, 1), unit)
    return pace, origin, unit


@triton.jit
def _cell(output: tl.tensor, axis: tl.tuple) -> tl.tuple:
    """The cell that holds `output`, and the output's offset in it, in 1 / unit."""
    pace, origin, unit = axis
    position = output.to(tl.int64) * pace + origin + unit
    return (position // unit).to(tl.int32) - 1, (position % unit).to(tl.int32)


@triton.jit
def _first_output(cell: tl.tensor, outputs: tl.tensor, axis: tl.tuple) -> tl.tuple:
    """The first output at or after the start of `cell`, and its offset from that start."""
    pace, origin, unit = axis
    start = cell.to(tl.int64) * unit - origin
    output = tl.minimum((tl.maximum(start, 0) + pace - 1) // pace, outputs)
    return output.to(tl.int32), (output * pace - start).to(tl.int32)


@triton.jit
def _fraction(offset: tl.tensor, axis: tl.tuple) -> tl.tensor:
    return offset.to(tl.float32) * (1.0 / axis[2])


@triton.jit
def _ends(cell: tl.tensor, inputs: tl.tensor) -> tl.tuple:
    return tl.minimum(tl.maximum(cell, 0), inputs - 1), tl.minimum(cell + 1, inputs - 1)


@triton.jit
def _lerp(a: tl.tensor, b: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    """Explicitly fused, so that both passes round a logit alike."""
    return tl.fma(fraction, b - a, a)


@triton.jit
def load_corners(
    plane: tl.tensor, top: tl.tensor, bottom: tl.tensor, x0: tl.tensor, x1: tl.tensor
) -> tl.tuple:
    """Top left, bottom left, top right and bottom right."""
    return (
        tl.load(plane + (top + x0)).to(tl.float32),
        tl.load(plane + (bottom + x0)).to(tl.float32),
        tl.load(plane + (top + x1)).to(tl.float32),
        tl.load(plane + (bottom + x1)).to(tl.float32),
    )


@triton.jit
def bilinear(corners: tl.tuple, fy: tl.tensor, fx: tl.tensor) -> tl.tensor:
    return _lerp(_lerp(corners[0], corners[1], fy), _lerp(corners[2], corners[3], fy), fx)


@triton_kernel(
    programs=count_programs,
    # With four pixels to a thread, they share the arithmetic on levels.
    candidates=[{"PIXELS": 256, "num_warps": 2}, {"PIXELS": 256, "num_warps": 4}],
    writes=("mean", "statistics"),
)
def resized_soft_argmin_forward(
    cost: tl.tensor,
    mean: tl.tensor,
    statistics: "tl.tensor | None",
    values: "tl.tensor | None",
    pixels: tl.int64,
    area: tl.int64,
    depth: int,
    height: int,
    width: int,
    out_depth: int,
    out_height: int,
    out_width: int,
    top_k: int,
    ALIGNED: tl.constexpr,
    STEPS: tl.constexpr,
    PER_PIXEL: tl.constexpr,
    TOP_K: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """An online softmax for each pixel, with at most STEPS resized levels between two of cost's."""
    image, place = find_pixels(area, PIXELS)
    inside = tl.minimum(place, area - 1)
    along_y, along_x = _axis(height, out_height, ALIGNED), _axis(width, out_width, ALIGNED)
    y, y_offset = _cell(inside // out_width, along_y)
    x, x_offset = _cell(inside % out_width, along_x)
    fy, fx = _fraction(y_offset, along_y), _fraction(x_offset, along_x)
    y0, y1 = _ends(y, height)
    x0, x1 = _ends(x, width)
    top, bottom, plane_size = y0 * width, y1 * width, tl.cast(height, tl.int64) * width
    cost += image * depth * plane_size
    along_d = _axis(depth, out_depth, ALIGNED)
    pace, unit = along_d[0], along_d[2]

    zero = tl.zeros((PIXELS, 1), tl.float32)
    peak, mass, moment = zero, zero, zero
    best, best_level = zero + float("inf"), zero.to(tl.int32) - 1
    cutoff = (zero, zero.to(tl.int32))  # not `best`, or Triton would not carry it out of the loop
    # With TOP_K, each walk finds the next cutoff, and only the sums of the last walk are used.
    for _walk in range(top_k + 1 if TOP_K else 1):
        cutoff, best = (best, best_level), zero - float("inf")
        peak, mass, moment = zero + LOWEST, zero, zero
        level, offset = tl.full((), 0, tl.int32), along_d[1] + unit
        low = bilinear(load_corners(cost, top, bottom, x0, x1), fy, fx)
        for cell in range(-1, depth):
            plane = cost + tl.minimum(cell + 1, depth - 1) * plane_size
            high = bilinear(load_corners(plane, top, bottom, x0, x1), fy, fx)
            count = 0
            for k in tl.static_range(STEPS):
                count += ((offset + k * pace < unit) & (level + k < out_depth)).to(tl.int32)

            # Logits are linear within a cell, so the first or the last is its largest.
            first = _lerp(low, high, _fraction(offset, along_d))
            last = _lerp(low, high, _fraction(offset + (count - 1) * pace, along_d))
            largest = tl.maximum(peak, tl.maximum(first, last))
            new_peak = tl.where(count > 0, largest, peak)
            shrink = exp(peak - new_peak)
            mass, moment = mass * shrink, moment * shrink
            for k in tl.static_range(STEPS):
                logit = _lerp(low, high, _fraction(offset + k * pace, along_d))
                masked = tl.where(k < count, 0.0, float("-inf"))
                if TOP_K:
                    cut = is_cut(logit, level + k, cutoff)
                    better = cut & (k < count) & (logit > best)
                    best = tl.where(better, logit, best)
                    best_level = tl.where(better, level + k, best_level)
                    masked = tl.where(cut, float("-inf"), masked)
                weight = tl.exp2(tl.fma(logit - largest, LOG2_E, masked))
                at = (image * out_depth + level + k) * area + inside
                mass += weight
                moment += weight * level_value(
                    values, level + k, out_depth, at, masked == 0, PER_PIXEL
                )
            low, peak = high, new_peak
            level, offset = level + count, offset + count * pace - unit
    sums = (peak, mass, moment)
    store_result(mean, statistics, image * area + place, pixels, place < area, sums, cutoff, TOP_K)


@triton.jit
def _share(fraction: tl.tensor, cell: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """How much of a gradient goes to a cell's far end. An overhanging cell has one real end."""
    return tl.where(cell < 0, 1.0, tl.where(cell < inputs - 1, fraction, 0.0))


def _count_tiles(
    batch: int, depth: int, height: int, width: int, LEVELS: int, ROWS: int, COLUMNS: int
) -> int:
    """A program covers so many cells, and finishes one input fewer along each axis."""
    return batch * cdiv(depth, LEVELS - 1) * cdiv(height, ROWS - 1) * cdiv(width, COLUMNS - 1)


@triton_kernel(
    programs=_count_tiles,
    candidates=[{"LEVELS": 8, "ROWS": 8, "COLUMNS": 32}, {"LEVELS": 8, "ROWS": 5, "COLUMNS": 16}],
    writes=("d_cost", "d_values"),
)
def resized_soft_argmin_backward(
    cost: tl.tensor,
    upstream: "Unaligned",
    statistics: tl.tensor,
    d_cost: tl.tensor,
    values: "tl.tensor | None",
    d_values: "tl.tensor | None",
    pixels: tl.int64,
    area: tl.int64,
    depth: int,
    height: int,
    width: int,
    out_depth: int,
    out_height: int,
    out_width: int,
    ALIGNED: tl.constexpr,
    STEPS: tl.constexpr,
    PER_PIXEL: tl.constexpr,
    TOP_K: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each lane recomputes one cell's outputs and sums their gradients at the cell's corners.

    An input is the corner of eight cells. Those beside and behind it are in neighbouring lanes,
    and those below come with the next row, so there are no atomics and no temporary tensor.
    """
    program = tl.program_id(0)
    across, deep = tl.cdiv(width, COLUMNS - 1), tl.cdiv(depth, LEVELS - 1)
    down = tl.cdiv(height, ROWS - 1)
    lane = tl.arange(0, LEVELS * COLUMNS)
    x = program % across * (COLUMNS - 1) - 1 + lane % COLUMNS
    d = program // across % deep * (LEVELS - 1) - 1 + lane // COLUMNS
    first_row = program // across // deep % down * (ROWS - 1)
    sample = (program // across // deep // down).to(tl.int64)
    finished = (lane % COLUMNS > 0) & (lane >= COLUMNS) & (x < width) & (d < depth)
    # Neighbouring programs share a layer of cells, and only one of them stores its `d_values`.
    owned = ((lane % COLUMNS > 0) | (x < 0)) & ((lane >= COLUMNS) | (d < 0))

    along_d, along_y = _axis(depth, out_depth, ALIGNED), _axis(height, out_height, ALIGNED)
    along_x = _axis(width, out_width, ALIGNED)
    level, d_offset = _first_output(d, out_depth, along_d)
    column, x_offset = _first_output(x, out_width, along_x)
    d0, d1 = _ends(d, depth)
    x0, x1 = _ends(x, width)
    plane_size = tl.cast(height, tl.int64) * width
    low_plane, high_plane = (sample * depth + d0) * plane_size, (sample * depth + d1) * plane_size

    from_above = tl.zeros((LEVELS * COLUMNS,), tl.float32)
    for y in range(first_row - 1, tl.minimum(first_row + ROWS - 1, height)):
        cell_y = tl.full((), y, tl.int32)
        y0, y1 = _ends(cell_y, height)
        top, bottom = y0 * width, y1 * width
        lows = load_corners(cost + low_plane, top, bottom, x0, x1)
        highs = load_corners(cost + high_plane, top, bottom, x0, x1)
        row, y_offset = _first_output(cell_y, out_height, along_y)
        end_row, _ = _first_output(cell_y + 1, out_height, along_y)

        # Sums of the gradient times 1 or the far end's share along each axis: d, y and x.
        zero = tl.zeros_like(from_above)
        s, s_d, s_x, s_dx, s_y, s_dy, s_yx, s_dyx = zero, zero, zero, zero, zero, zero, zero, zero
        for i in range(end_row - row):
            fy = _fraction(y_offset + i * along_y[0], along_y)
            line = (sample * out_height + row + i) * out_width + column
            r, r_d, r_x, r_dx = zero, zero, zero, zero
            for j in range(tl.minimum(tl.cdiv(along_x[2], along_x[0]), out_width)):
                offset = x_offset + j * along_x[0]
                live = (offset < along_x[2]) & (column + j < out_width)
                mean, peak, scale, cutoff = load_result(
                    upstream, statistics, line + j, pixels, live, TOP_K
                )
                fx = _fraction(offset, along_x)
                low, high = bilinear(lows, fy, fx), bilinear(highs, fy, fx)
                g, g_d = zero, zero
                for k in tl.static_range(STEPS):
                    fd = _fraction(d_offset + k * along_d[0], along_d)
                    real = (d_offset + k * along_d[0] < along_d[2]) & (level + k < out_depth)
                    logit = _lerp(low, high, fd)
                    kept = real & ~is_cut(logit, level + k, cutoff) if TOP_K else real
                    weight = tl.where(kept, exp(logit - peak), 0.0)
                    at = line + j + (sample * (out_depth - 1) + level + k) * area
                    value = level_value(values, level + k, out_depth, at, kept & live, PER_PIXEL)
                    if d_values is not None:
                        mine = owned & real & live & ((y >= first_row) | (y < 0))
                        tl.store(d_values + at, weight * scale, mine)
                    term = weight * (value - mean)
                    g, g_d = g + term, g_d + term * _share(fd, d, depth)
                far = scale * _share(fx, x, width)
                r, r_d, r_x, r_dx = (
                    r + g * scale,
                    r_d + g_d * scale,
                    r_x + g * far,
                    r_dx + g_d * far,
                )
            far_y = _share(fy, cell_y, height)
            s, s_d, s_x, s_dx = s + r, s_d + r_d, s_x + r_x, s_dx + r_dx
            s_y, s_dy = s_y + r * far_y, s_dy + r_d * far_y
            s_yx, s_dyx = s_yx + r_x * far_y, s_dyx + r_dx * far_y

        whole = _collect(s, s_d, s_x, s_dx, lane, COLUMNS)
        to_below = _collect(s_y, s_dy, s_yx, s_dyx, lane, COLUMNS)
        total = from_above + whole - to_below
        tl.store(d_cost + low_plane + top + x0, total, finished & (y >= first_row))
        from_above = to_below


@triton.jit
def _collect(
    s: tl.tensor,
    s_d: tl.tensor,
    s_x: tl.tensor,
    s_dx: tl.tensor,
    lane: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """What each cell's near corner gets from the four cells around it in the (d, x) plane."""
    beside, behind = tl.maximum(lane - 1, 0), tl.maximum(lane - COLUMNS, 0)
    whole = s - s_x + tl.gather(s_x, beside, 0)
    far = s_d - s_dx + tl.gather(s_dx, beside, 0)
    return whole - far + tl.gather(far, behind, 0)
