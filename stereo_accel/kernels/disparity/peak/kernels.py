"""The peak read-out of an enlarged cost, which exists only in registers."""

import triton
import triton.language as tl

from stereo_accel.kernels.disparity.peak import reference
from stereo_accel.kernels.disparity.soft_argmin.kernels import LOWEST
from stereo_accel.kernels.disparity.soft_argmin.resizing_kernels import bilinear, load_corners
from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel

REACH, SAMPLES = tl.constexpr(reference.REACH), tl.constexpr(reference.SAMPLES)
NEGLIGIBLE = tl.constexpr(float(reference.NEGLIGIBLE))


@triton.jit
def _ends(place: tl.tensor, size: tl.tensor) -> tl.tuple:
    before = place.to(tl.int32)
    return before, tl.minimum(before + 1, size - 1), place - before


@triton.jit
def _logit(plane: tl.tensor, where: tl.tuple) -> tl.tensor:
    top, bottom, fy, x0, x1, fx = where
    return bilinear(load_corners(plane, top, bottom, x0, x1), fy, fx)


@triton_kernel(
    programs=lambda pixels, PIXELS: cdiv(pixels, PIXELS),
    candidates=[{"PIXELS": 256, "num_warps": 4}, {"PIXELS": 256, "num_warps": 2}],
    writes=("result",),
)
def read_peak_forward(
    cost: tl.tensor,
    prior: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    result: tl.tensor,
    pixels: tl.int64,
    depth: int,
    height: int,
    width: int,
    out_height: int,
    out_width: int,
    PIXELS: tl.constexpr,
) -> None:
    """Each pixel walks up the levels to find its peak, then reads the levels around it again."""
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    inside = tl.minimum(pixel, pixels - 1)
    column, line = inside % out_width, inside // out_width
    y0, y1, fy = _ends(tl.load(rows + line % out_height), height)
    x0, x1, fx = _ends(tl.load(columns + column), width)
    area = tl.cast(height, tl.int64) * width
    sample = line // out_height * depth * area
    where = sample + y0.to(tl.int64) * width, sample + y1.to(tl.int64) * width, fy, x0, x1, fx

    top = tl.full((PIXELS,), LOWEST, tl.float32)
    total, peak = tl.zeros_like(top), tl.zeros((PIXELS,), tl.int32)
    for level in range(depth):
        weighed = _logit(cost + level * area, where) + tl.load(prior + level * out_width + column)
        higher = weighed > top
        smaller = tl.exp(-tl.abs(weighed - top))
        total = tl.where(higher, total * smaller + 1, total + smaller)
        top, peak = tl.where(higher, weighed, top), tl.where(higher, level, peak)

    near, highest = tl.zeros_like(top), tl.full((PIXELS,), LOWEST, tl.float32)
    ends = ()  # type: tuple
    for step in tl.static_range(-REACH, REACH + 1):
        clamped = tl.minimum(tl.maximum(peak + step, 0), depth - 1)
        logit = _logit(cost + clamped * area, where)
        ends, highest = ends + (logit,), tl.maximum(highest, logit)  # noqa: RUF005
        if step * step <= 1:
            odds = tl.exp(logit + tl.load(prior + clamped * out_width + column) - top)
            near += tl.where(clamped == peak + step, odds, 0.0)

    mass, moment = tl.zeros_like(top), tl.zeros_like(top)
    for cell in tl.static_range(2 * REACH):
        real = (peak + cell >= REACH) & (peak + cell + 1 < depth + REACH)
        for k in tl.static_range(SAMPLES):
            logit = ends[cell] + (k + 0.5) / SAMPLES * (ends[cell + 1] - ends[cell])
            weight = tl.where(real, tl.exp(tl.maximum(logit - highest, NEGLIGIBLE)), 0.0)
            mass += weight
            moment += weight * (cell - REACH + (k + 0.5) / SAMPLES)
    tl.store(result + pixel, peak + moment / tl.maximum(mass, 1e-30), pixel < pixels)
    tl.store(result + pixels + pixel, near / total, pixel < pixels)
