"""Convex upsampling, over tiles of coarse pixels by the fine pixels within each."""

import triton
import triton.language as tl

from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel


def _tiles(FACTOR: int) -> list[dict]:
    parts = 1 << (FACTOR**2 - 1).bit_length()
    return [{"PIXELS": size // parts, "PARTS": parts, "num_warps": 4} for size in (512, 256)]


def _programs(pixels: int, PIXELS: int) -> int:
    return cdiv(pixels, PIXELS)


@triton.jit
def _tile(
    size: tl.tuple, FACTOR: tl.constexpr, PIXELS: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    """Each coarse pixel's sample and place, and which coarse and which fine pixels are real.

    A place is `(y, x, part, height, width)`, where `part` numbers the fine pixels in a coarse one.
    """
    pixels, height, width = size
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    real, part = pixel < pixels, tl.arange(0, PARTS)[None, :]
    pixel = tl.minimum(pixel, pixels - 1)
    place = (pixel // width % height, pixel % width, part, height, width)
    return pixel // width // height, place, real, real & (part < FACTOR * FACTOR)


@triton.jit
def _fine(plane: tl.tensor, place: tl.tuple, FACTOR: tl.constexpr) -> tl.tensor:
    y, x, part, height, width = place
    row = (plane * height + y) * FACTOR + part // FACTOR
    return (row * width + x) * FACTOR + part % FACTOR


@triton.jit
def _first_weights(
    sample: tl.tensor, place: tl.tuple, FACTOR: tl.constexpr, LAST: tl.constexpr, FULL: tl.constexpr
) -> tl.tuple:
    """Where the first neighbour's weights are, and the stride to the next neighbour's."""
    y, x, part, height, width = place
    COUNT: tl.constexpr = FACTOR * FACTOR
    if FULL and LAST:
        return _fine(sample, place, FACTOR) * 9, 1
    elif LAST:
        return ((sample * height + y) * width + x) * (9 * COUNT) + part, COUNT
    else:
        coarse = ((sample * (9 * COUNT) + part) * height + y) * width + x
        at = _fine(sample * 9, place, FACTOR) if FULL else coarse
        return at, tl.cast(height, tl.int64) * width * COUNT


@triton.jit
def _shares(
    first: tl.tensor, stride: tl.tensor, live: tl.tensor, NORMALISED: tl.constexpr
) -> tl.tuple:
    """The nine neighbours' weights, after their softmax."""
    shares: tl.tuple = ()
    for tap in tl.static_range(9):
        shares += (tl.load(first + tap * stride, live, 0.0).to(tl.float32),)
    if not NORMALISED:
        peak, mass = shares[0], tl.zeros_like(shares[0])
        for tap in tl.static_range(1, 9):
            peak = tl.maximum(peak, shares[tap])
        shares = [tl.exp(logit - peak) for logit in shares]
        for tap in tl.static_range(9):
            mass += shares[tap]
        shares = [weight * (1 / mass) for weight in shares]
    return shares


@triton.jit
def _mix(disparity: tl.tensor, shares: tl.tuple, plane: tl.tensor, place: tl.tuple) -> tl.tuple:
    """The weighted mean of the nine neighbours, and those neighbours."""
    mean, height, width = tl.zeros_like(shares[0]), place[3], place[4]
    neighbours: tl.tuple = ()
    for tap in tl.static_range(9):
        y, x = place[0] + (tap // 3 - 1), place[1] + (tap % 3 - 1)
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        neighbours += (tl.load(disparity + (plane * height + y) * width + x, inside, 0.0),)
        mean += shares[tap] * neighbours[tap]
    return mean, neighbours


@triton_kernel(candidates=_tiles, programs=_programs, writes=("out",))
def convex_upsample_forward(
    disparity: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    pixels: tl.int64,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    FACTOR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    FULL_SIZE: tl.constexpr,
    NORMALISED: tl.constexpr,
    PIXELS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    sample, place, _real, live = _tile((pixels, height, width), FACTOR, PIXELS, PARTS)
    at, stride = _first_weights(sample, place, FACTOR, CHANNELS_LAST, FULL_SIZE)
    shares = _shares(weights + at, stride, live, NORMALISED)
    for channel in range(CHANNELS):
        plane = sample * CHANNELS + channel
        mean = _mix(disparity, shares, plane, place)[0]
        tl.store(out + _fine(plane, place, FACTOR), FACTOR * mean, live)


@triton_kernel(candidates=_tiles, programs=_programs, writes=("d_neighbours", "d_weights"))
def convex_upsample_backward(
    disparity: tl.tensor,
    weights: tl.tensor,
    upstream: tl.tensor,
    d_neighbours: tl.tensor,
    d_weights: tl.tensor,
    pixels: tl.int64,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    FACTOR: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    FULL_SIZE: tl.constexpr,
    NORMALISED: tl.constexpr,
    PIXELS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """`d_neighbours`, `[B, C, 9, H, W]`, is each pixel's part of each neighbour's gradient."""
    sample, place, real, live = _tile((pixels, height, width), FACTOR, PIXELS, PARTS)
    at, stride = _first_weights(sample, place, FACTOR, CHANNELS_LAST, FULL_SIZE)
    shares = _shares(weights + at, stride, live, NORMALISED)
    gradients = [tl.zeros_like(share) for share in shares]
    for channel in tl.static_range(CHANNELS):
        plane = sample * CHANNELS + channel
        updated: tl.tuple = ()
        grad = FACTOR * tl.load(upstream + _fine(plane, place, FACTOR), live, 0.0)
        mean, neighbours = _mix(disparity, shares, plane, place)
        for tap in tl.static_range(9):
            pull = grad * shares[tap]
            term = grad * neighbours[tap] if NORMALISED else pull * (neighbours[tap] - mean)
            updated += (gradients[tap] + term,)
            target = ((plane * 9 + tap) * height + place[0]) * width + place[1]
            tl.store(d_neighbours + target, tl.sum(pull, 1, keep_dims=True), real)
        gradients = updated
    for tap in tl.static_range(9):
        tl.store(d_weights + at + tap * stride, gradients[tap], live)
