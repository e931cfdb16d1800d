"""Forward kernels of one NAFSSR block.

These were timed on an H100 exactly as they stand, so any change makes the timings stale.
"""

import triton
import triton.language as tl


@triton.jit
def _normalise(x, C: tl.constexpr):
    x = x - tl.sum(x, 1)[:, None] / C
    return x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / C + 1e-6)


@triton.jit
def _linear(x, M, Bias, index, C: tl.constexpr):
    c = tl.arange(0, C)
    weight = tl.load(M + index * C * C + c[:, None] * C + c[None, :])
    return tl.dot(x.to(weight.dtype), weight) + tl.load(Bias + index * C + c)[None, :]


@triton.jit
def _three_rows(row, K, x, c, live, W, C: tl.constexpr):
    """What one input row adds to the output rows below, at and above it."""
    below = tl.zeros(x.shape, tl.float32)
    level, above = below, below
    for dx in tl.static_range(3):
        value = tl.load(row + (dx - 1) * 2 * C, live & (x + dx >= 1) & (x + dx <= W), 0.0).to(
            tl.float32
        )
        below, level, above = (
            below + value * K[dx],
            level + value * K[3 + dx],
            above + value * K[6 + dx],
        )
    return below, level, above


@triton.jit
def gate(T, K, U, H, W, C: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr):
    """Depthwise 3x3 on 2C channels, and the product of the halves."""
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    x, c, first = lane // C, lane % C, tl.program_id(1) * ROWS
    ka, kb = (), ()
    for tap in tl.static_range(10):
        ka, kb = ka + (tl.load(K + tap * 2 * C + c),), kb + (tl.load(K + tap * 2 * C + C + c),)
    a1, a2, b1, b2 = ka[9], ka[9], kb[9], kb[9]
    for y in tl.range(first - 1, first + ROWS + 1, loop_unroll_factor=2):
        pixel = (tl.program_id(2) * H + y) * W
        row, live = T + (pixel + x) * 2 * C + c, (y >= 0) & (y < H)
        a_below, a_level, a_above = _three_rows(row, ka, x, c, live, W, C)
        b_below, b_level, b_above = _three_rows(row + C, kb, x, c, live, W, C)
        tl.store(
            U + (pixel - W) * C + lane,
            (a1 + a_above) * (b1 + b_above),
            (x < W) & (y > first) & (y <= H),
        )
        a1, a2, b1, b2 = a2 + a_level, ka[9] + a_below, b2 + b_level, kb[9] + b_below


@triton.jit
def _box_mean(
    Source,
    stride,
    lanes,
    lanes_ok,
    first,
    n,
    size,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Window means along one axis, as a product with a banded matrix."""
    start = tl.minimum(tl.maximum(first + tl.arange(0, BM) - (size - 1) // 2, 0), n - size)
    low = tl.minimum(tl.maximum(first - (size - 1) // 2, 0), n - size)
    high = tl.minimum(tl.maximum(first + BM - 1 - (size - 1) // 2, 0), n - size) + size
    total = tl.zeros((BM, BN), tl.float32)
    for k0 in range(low, high, BK):
        k = k0 + tl.arange(0, BK)
        values = tl.load(
            Source + k[:, None] * stride + lanes[None, :],
            (k < high)[:, None] & lanes_ok[None, :],
            0.0,
        )
        band = (k[None, :] >= start[:, None]) & (k[None, :] < start[:, None] + size)
        total = tl.dot(band.to(values.dtype), values, total)
    return total / size


@triton.jit
def pool_columns(U, V, H, ROW, size, BM: tl.constexpr, BN: tl.constexpr):
    lanes = tl.program_id(1) * BN + tl.arange(0, BN)
    first, image = tl.program_id(0) * BM, tl.program_id(2) * H * ROW
    mean = _box_mean(U + image, ROW, lanes, lanes < ROW, first, H, size, BM, BN, 16)
    y = first + tl.arange(0, BM)
    tl.store(
        V + image + y[:, None] * ROW + lanes[None, :],
        mean,
        (y < H)[:, None] & (lanes < ROW)[None, :],
    )


@triton.jit
def mix(X, U, V, M, Bias, Z, Q, rows, W, size, C: tl.constexpr, BM: tl.constexpr):
    """Channel attention, projection, feed-forward, both residuals, and SCAM's query."""
    row, first, c = tl.program_id(1), tl.program_id(0) * BM, tl.arange(0, C)
    x = first + tl.arange(0, BM)
    at, inside = (row * W + x)[:, None] * C + c[None, :], (x < W)[:, None]
    pooled = _box_mean(V + row * W * C, C, c, c < C, first, W, size, BM, C, 32)
    attended = tl.load(U + at, inside, 0.0) * _linear(pooled, M, Bias, 0, C)
    y = tl.load(X + at, inside, 0.0) + _linear(attended, M, Bias, 1, C)
    normal = _normalise(y, C).to(X.dtype.element_ty)
    z = y + _linear(_linear(normal, M, Bias, 2, C) * _linear(normal, M, Bias, 3, C), M, Bias, 4, C)
    tl.store(Z + at, z, inside)
    tl.store(Q + at, _linear(_normalise(z, C), M, Bias, 5 + 2 * row // rows, C), inside)


@triton.jit
def attend(
    Z,
    Q,
    M,
    Bias,
    Next,
    NextBias,
    X,
    T,
    rows,
    W,
    C: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    """Row attention on the other view's raw features, then the value projection (it commutes
    with the softmax average), the residual, and the next block's LayerNorm and expansion."""
    row, c = tl.program_id(1), tl.arange(0, C)
    x = tl.program_id(0) * BM + tl.arange(0, BM)
    at, inside = (row * W + x)[:, None] * C + c[None, :], (x < W)[:, None]
    other = (row + rows // 2) % rows * W * C
    q, scale = tl.load(Q + at, inside, 0.0), 1.4426950408889634 * C**-0.5
    peak, mass = tl.full((BM,), -1e30, tl.float32), tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, C), tl.float32)
    for j0 in range(0, W, BN):
        j = j0 + tl.arange(0, BN)
        keys = other + j[:, None] * C + c[None, :]
        scores = tl.dot(q, tl.trans(tl.load(Q + keys, (j < W)[:, None], 0.0)))
        scores = tl.where((j < W)[None, :], scores, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass, peak = mass * shrink + tl.sum(weights, 1), new_peak
        total = tl.dot(
            weights.to(q.dtype), tl.load(Z + keys, (j < W)[:, None], 0.0), total * shrink[:, None]
        )
    out = tl.load(Z + at, inside, 0.0) + _linear(
        total / mass[:, None], M, Bias, 7 + 2 * row // rows, C
    )
    tl.store(X + at, out, inside)
    normal, wide = _normalise(out, C).to(q.dtype), (row * W + x)[:, None] * (2 * C) + c[None, :]
    tl.store(T + wide, _linear(normal, Next, NextBias, 9, C), inside)
    tl.store(T + wide + C, _linear(normal, Next, NextBias, 10, C), inside)
