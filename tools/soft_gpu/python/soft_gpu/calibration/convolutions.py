"""Forward kernels of a dense layer, a 3D convolution and soft-argmin.

These were timed on an H100 exactly as they stand, so any change makes the timings stale.
"""

import triton
import triton.language as tl


@triton.jit
def dense_layer(
    X,
    K,
    Bias,
    H,
    W,
    STRIDE: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ROWS: tl.constexpr,
    BW: tl.constexpr,
    BK: tl.constexpr,
):
    """3x3 convolution, bias and ReLU from channels [0, IN) of X into [IN, IN + OUT)."""
    CHUNKS: tl.constexpr = (IN + BK - 1) // BK
    PLANE: tl.constexpr = 3 * CHUNKS * BK * 32
    x, k, n = tl.program_id(0) * BW + tl.arange(0, BW), tl.arange(0, BK), tl.arange(0, 32)
    first, image = tl.program_id(1) * ROWS, X + tl.program_id(2).to(tl.int64) * H * W * STRIDE
    bias = tl.load(Bias + n)[None, :]
    above = tl.zeros((BW, 32), tl.float32)
    level, below = above, above
    for step in range((ROWS + 2) * 3 * CHUNKS):
        y, part = first - 1 + step // (3 * CHUNKS), step % (3 * CHUNKS)
        source, channel = x + part // CHUNKS - 1, part % CHUNKS * BK + k
        inside = ((source >= 0) & (source < W) & (y >= 0) & (y < H))[:, None] & (channel < IN)[
            None, :
        ]
        tile = tl.load(image + (y * W + source)[:, None] * STRIDE + channel[None, :], inside, 0.0)
        taps = K + (part * BK + k)[:, None] * 32 + n[None, :]
        above = tl.dot(tile, tl.load(taps + 2 * PLANE), above)
        level = tl.dot(tile, tl.load(taps + PLANE), level)
        below = tl.dot(tile, tl.load(taps), below)
        if part == 3 * CHUNKS - 1:
            done = ((x < W) & (y > first) & (y <= H))[:, None] & (n < OUT)[None, :]
            tl.store(
                image + ((y - 1) * W + x)[:, None] * STRIDE + IN + n[None, :],
                tl.maximum(above + bias, 0.0),
                done,
            )
            above, level, below = level, below, tl.zeros((BW, 32), tl.float32)


@triton.jit
def conv3d(
    X, K, Bias, Y, D, H, W, SLAB: tl.constexpr, C: tl.constexpr, BH: tl.constexpr, BW: tl.constexpr
):
    """3x3x3 convolution + bias + ReLU that marches along disparity: a tile that is read once
    feeds three output planes. K is [depth tap, 9, C in, C out]."""
    i, c = tl.arange(0, BH * BW), tl.arange(0, C)
    x, y = tl.program_id(0) * BW + i % BW, tl.program_id(1) * BH + i // BW
    first = tl.program_id(2) * SLAB
    at, square = (y * W + x)[:, None] * C + c[None, :], c[:, None] * C + c[None, :]
    bias = tl.load(Bias + c)[None, :]
    before = tl.zeros((BH * BW, C), tl.float32)
    here, after = before, before
    for step in range((SLAB + 2) * 9):
        d, tap = first - 1 + step // 9, step % 9
        dy, dx = tap // 3 - 1, tap % 3 - 1
        inside = (x + dx >= 0) & (x + dx < W) & (y + dy >= 0) & (y + dy < H) & (d >= 0) & (d < D)
        tile = tl.load(X + ((d * H + dy) * W + dx) * C + at, inside[:, None], 0.0)
        before = tl.dot(tile, tl.load(K + (18 + tap) * C * C + square), before)
        here = tl.dot(tile, tl.load(K + (9 + tap) * C * C + square), here)
        after = tl.dot(tile, tl.load(K + tap * C * C + square), after)
        if tap == 8:
            done = ((x < W) & (y < H) & (d > first) & (d <= D))[:, None]
            tl.store(Y + (d - 1) * H * W * C + at, tl.maximum(before + bias, 0.0), done)
            before, here, after = here, after, tl.zeros((BH * BW, C), tl.float32)


@triton.jit
def _source(position, n):
    """Linear x4 upsampling: the two source indices, and the second's weight."""
    s = tl.maximum((position + 0.5) / 4 - 0.5, 0.0)
    low = s.to(tl.int32)
    return low, tl.minimum(low + 1, n - 1), s - low


@triton.jit
def _plane(P, y0, y1, fy, x0, x1, fx, W):
    top = (
        tl.load(P + y0 * W + x0).to(tl.float32) * (1 - fx)
        + tl.load(P + y0 * W + x1).to(tl.float32) * fx
    )
    bottom = (
        tl.load(P + y1 * W + x0).to(tl.float32) * (1 - fx)
        + tl.load(P + y1 * W + x1).to(tl.float32) * fx
    )
    return (top * (1 - fy) + bottom * fy) * 1.4426950408889634


@triton.jit
def soft_argmin(Cost, Out, D, H, W, BLOCK: tl.constexpr):
    """x4 trilinear upsampling, softmax and expectation in one pass."""
    x = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 4 * W - 1)
    x0, x1, fx = _source(x, W)
    y0, y1, fy = _source(tl.program_id(1), H)
    previous = _plane(Cost, y0, y1, fy, x0, x1, fx, W)
    peak, mass, moment = (
        previous,
        tl.full((BLOCK,), 2.0, tl.float32),
        tl.full((BLOCK,), 1.0, tl.float32),
    )
    for d in range(1, D):
        current = _plane(Cost + d * H * W, y0, y1, fy, x0, x1, fx, W)
        rise = current - previous
        new_peak = tl.maximum(peak, previous + tl.maximum(0.125 * rise, 0.875 * rise))
        shrink = tl.exp2(peak - new_peak)
        mass, moment, peak = mass * shrink, moment * shrink, new_peak
        for k in tl.static_range(4):
            weight = tl.exp2(previous + (0.125 + 0.25 * k) * rise - peak)
            mass, moment = mass + weight, moment + weight * (4 * d - 2 + k)
        previous = current
    new_peak = tl.maximum(peak, previous)
    shrink, weight = tl.exp2(peak - new_peak), tl.exp2(previous - new_peak)
    tl.store(
        Out + tl.program_id(1) * 4 * W + x,
        (moment * shrink + weight * (8 * D - 3)) / (mass * shrink + 2 * weight),
    )
