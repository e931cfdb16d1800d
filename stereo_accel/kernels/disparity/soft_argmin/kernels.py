"""Soft-argmin of a cost at its own size: a softmax and its mean, over tiles of pixels by levels.

`values` is None, one number for each level, or with PER_PIXEL a tensor in the cost's layout. With
TOP_K, each pixel has a `cutoff`, the `(logit, level)` of the least likely level that it keeps.
"""

import triton
import triton.language as tl

from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, tiles_of, triton_kernel

# The running maximum starts finite, so that a cost of -inf weighs 0 rather than NaN.
LOWEST = tl.constexpr(-3.4028234e38)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` without the three instructions that it spends on subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def is_cut(logit: tl.tensor, level: tl.tensor, cutoff: tl.tuple) -> tl.tensor:
    """Whether a level ranks below the cutoff. A NaN never does, so it reaches the result."""
    return (logit < cutoff[0]) | ((logit == cutoff[0]) & (level > cutoff[1]))


@triton.jit
def level_value(
    values: "tl.tensor | None",
    level: tl.tensor,
    depth: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    PER_PIXEL: tl.constexpr,
) -> tl.tensor:
    """What a level stands for in the mean: its index, unless there are `values`."""
    if values is None:
        return level.to(tl.float32)
    elif PER_PIXEL:
        return tl.load(values + at, live, 0.0).to(tl.float32)
    else:
        return tl.load(values + level, level < depth, 0.0).to(tl.float32)


@triton.jit
def store_result(
    mean: tl.tensor,
    statistics: "tl.tensor | None",
    pixel: tl.tensor,
    pixels: tl.tensor,
    live: tl.tensor,
    sums: tl.tuple,
    cutoff: tl.tuple,
    TOP_K: tl.constexpr,
) -> None:
    """The peak and the mass stay apart: their log-sum-exp would lose digits to a large peak.

    The statistics hold the mean again, so that a caller may change the result in place.
    """
    peak, mass, moment = sums
    tl.store(mean + pixel, moment / mass, live)
    if statistics is not None:
        planes = (peak, 1 / mass, moment / mass, cutoff[0], cutoff[1].to(tl.float32))
        for plane in tl.static_range(5 if TOP_K else 3):
            tl.store(statistics + plane * pixels + pixel, planes[plane], live)


@triton.jit
def load_result(
    upstream: tl.tensor,
    statistics: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    live: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tuple:
    """`(mean, peak, scale, cutoff)`. A value's gradient is `scale * exp(logit - peak)`."""
    at = statistics + pixel
    scale = tl.load(upstream + pixel, live, 0.0) * tl.load(at + pixels, live, 0.0)
    cutoff = (tl.load(at + 3 * pixels, live), tl.load(at + 4 * pixels, live)) if TOP_K else (0, 0)
    return tl.load(at + 2 * pixels, live, 0.0), tl.load(at, live, -LOWEST), scale, cutoff


def _tiles(LEVEL_VECTOR: int) -> list[Tile]:
    """A thread holds all of a tile's levels where it can, so that its sums need no shuffles."""
    rows = [(64, 16, 4), (32, 64, 4)] if LEVEL_VECTOR else [(128, 8, 4), (128, 16, 4)]
    return tiles_of(("PIXELS", "LEVELS", "num_warps"), *rows)


def count_programs(batch: int, area: int, PIXELS: int) -> int:
    return batch * cdiv(area, PIXELS)


@triton.jit
def find_pixels(area: tl.tensor, PIXELS: tl.constexpr) -> tl.tuple:
    """This program's image, and its pixels' numbers within that."""
    tiles = tl.cdiv(area, PIXELS).to(tl.int32)
    first = (tl.program_id(0) % tiles).to(tl.int64) * PIXELS
    return (tl.program_id(0) // tiles).to(tl.int64), first + tl.arange(0, PIXELS)[:, None]


@triton.jit
def _load_logits(
    cost: tl.tensor,
    tile: tl.tuple,
    first: tl.tensor,
    LEVEL_VECTOR: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tl.tuple:
    """LEVELS logits of each pixel, with their levels, their offsets, and which are real.

    LEVEL_VECTOR is 0 if the pixels are innermost. Otherwise the levels are, and it divides `depth`.
    """
    image, place, area, depth = tile
    level = first + tl.arange(0, LEVELS)[None, :]
    if LEVEL_VECTOR:
        depth = depth // LEVEL_VECTOR * LEVEL_VECTOR  # which lets the compiler use vector loads
        at = (image * area + place) * depth + level
    else:
        at = (image * depth + first) * area + (tl.arange(0, LEVELS)[None, :] * area + place)
    live = (place < area) & (level < depth)
    # Pixels past the image get logits of 0, so that they never divide 0 by 0.
    logit = tl.load(cost + at, live, tl.where(level < depth, 0.0, float("-inf")))
    return logit.to(tl.float32), level, at, live


@triton_kernel(programs=count_programs, candidates=_tiles, writes=("mean", "statistics"))
def soft_argmin_forward(
    cost: tl.tensor,
    mean: tl.tensor,
    statistics: "tl.tensor | None",
    values: "tl.tensor | None",
    pixels: tl.int64,
    area: tl.int64,
    depth: int,
    top_k: int,
    LEVEL_VECTOR: tl.constexpr,
    PER_PIXEL: tl.constexpr,
    TOP_K: tl.constexpr,
    PIXELS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    image, place = find_pixels(area, PIXELS)
    tile, zero = (image, place, area, depth), tl.zeros((PIXELS, 1), tl.float32)
    cutoff = (zero + float("inf"), zero.to(tl.int32) - 1)
    peak, mass, moment = zero + LOWEST, zero, zero
    if TOP_K:
        for _rank in range(top_k):  # each pass finds the likeliest level below the cutoff
            best, chosen = zero - float("inf"), zero.to(tl.int32)
            for first in range(0, depth, LEVELS):
                logit, level, at, live = _load_logits(cost, tile, first, LEVEL_VECTOR, LEVELS)
                logit = tl.where(logit == logit, logit, float("inf"))  # a NaN spoils the result
                rest = tl.where(is_cut(logit, level, cutoff), logit, float("-inf"))
                top = tl.max(rest, 1, keep_dims=True)
                lowest = tl.min(tl.where(rest == top, level, depth), 1, keep_dims=True)
                best, chosen = tl.maximum(best, top), tl.where(top > best, lowest, chosen)
            cutoff, peak = (best, chosen), tl.maximum(peak, best)
            if LEVEL_VECTOR:
                entry = (image * area + place) * depth + chosen
            else:
                entry = (image * depth + chosen) * area + place
            kept = (place < area) & (best > float("-inf"))
            share = exp(best - peak)
            mass += share
            moment += share * level_value(values, chosen, depth, entry, kept, PER_PIXEL)
    else:
        for first in range(0, depth, LEVELS):
            logit, level, at, live = _load_logits(cost, tile, first, LEVEL_VECTOR, LEVELS)
            value = level_value(values, level, depth, at, live, PER_PIXEL)
            new_peak = tl.maximum(peak, tl.max(logit, 1, keep_dims=True))
            shrink, weight = exp(peak - new_peak), exp(logit - new_peak)
            mass = mass * shrink + tl.sum(weight, 1, keep_dims=True)
            moment = moment * shrink + tl.sum(weight * value, 1, keep_dims=True)
            peak = new_peak
    sums = (peak, mass, moment)
    store_result(mean, statistics, image * area + place, pixels, place < area, sums, cutoff, TOP_K)


@triton_kernel(programs=count_programs, candidates=_tiles, writes=("d_cost", "d_values"))
def soft_argmin_backward(
    cost: tl.tensor,
    upstream: "Unaligned",
    statistics: tl.tensor,
    d_cost: tl.tensor,
    values: "tl.tensor | None",
    d_values: "tl.tensor | None",
    pixels: tl.int64,
    area: tl.int64,
    depth: int,
    LEVEL_VECTOR: tl.constexpr,
    PER_PIXEL: tl.constexpr,
    TOP_K: tl.constexpr,
    PIXELS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    image, place = find_pixels(area, PIXELS)
    tile, pixel = (image, place, area, depth), image * area + place
    mean, peak, scale, cutoff = load_result(
        upstream, statistics, pixel, pixels, place < area, TOP_K
    )
    for first in range(0, depth, LEVELS):
        logit, level, at, live = _load_logits(cost, tile, first, LEVEL_VECTOR, LEVELS)
        kept = live & ~is_cut(logit, level, cutoff) if TOP_K else live
        value = level_value(values, level, depth, at, kept, PER_PIXEL)
        d_value = exp(logit - peak) * scale
        d_value = tl.where(kept, d_value, 0.0) if TOP_K else d_value
        tl.store(d_cost + at, d_value * (value - mean), live)
        if d_values is not None:
            tl.store(d_values + at, d_value, live)
