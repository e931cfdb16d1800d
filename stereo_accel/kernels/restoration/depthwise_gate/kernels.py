"""NAFNet's depthwise 3x3 convolution and gate, marching down the image with its taps in registers.

The 2C channels come as two `[B, H, W, C]` halves, either planes or slices of one tensor. `taps` is
`[10, 2C]` in float32: the nine weights and then the bias. A launch whose `gain` holds 0 does
nothing, as stochastic depth has skipped its block.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.launch import Unaligned, cdiv, triton_kernel
from stereo_accel.kernels.runtime.layout import pixel_stride
from stereo_accel.kernels.tiles.pointwise import load_vector

# Each strip re-reads two rows of its neighbours', and more strips fill more of the GPU.
STRIP_ROWS = 16
# The values in one row of a strip. Each needs twenty registers for its taps, or their gradients.
GATE_VALUES, TAP_VALUES = 256, 512


class Gate:
    """The launches for halves of one shape and stride."""

    def __init__(self, shape: Sequence[int], stride: int) -> None:
        batch, height, width, channels = shape
        lanes = min(max(channels & -channels, 16), 64)  # a divisor where possible, so none are idle
        down, groups = cdiv(height, STRIP_ROWS), cdiv(channels, lanes)
        self.image_strips = down * cdiv(width, GATE_VALUES // lanes)
        self.tap_strips = batch * down * cdiv(width, TAP_VALUES // lanes)
        shared = {"height": height, "width": width, "rows": cdiv(height, max(down, 1))}
        shared |= {"C": channels, "STRIDE": stride, "LANES": lanes}
        programs = batch * self.image_strips * groups
        self._gate = shared | {"count": programs, "COLUMNS": GATE_VALUES // lanes}
        self._back = shared | {"count": self.tap_strips * groups, "COLUMNS": TAP_VALUES // lanes}

    @staticmethod
    def of(half: Tensor) -> "Gate":
        return Gate(half.shape, pixel_stride(half, -1))

    def forward(
        self,
        halves: Sequence[Tensor],
        taps: Tensor,
        out: Tensor,
        sums: Tensor | None = None,
        gain: Tensor | None = None,
    ) -> None:
        """Fill `out`, and `sums`, `[B, image_strips, C]`, with each strip's total."""
        _gate(
            first_half=halves[0],
            second_half=halves[1],
            taps=taps,
            out=out,
            sums=sums,
            gain=gain,
            **self._gate,
        )

    def backward(
        self,
        halves: Sequence[Tensor],
        taps: Tensor,
        grad: Tensor,
        d_convolved: Sequence[Tensor],
        d_halves: Sequence[Tensor],
        d_taps: Tensor,
        shared_grad: Tensor | None = None,
        gain: Tensor | None = None,
    ) -> None:
        """Fill `d_halves`, laid out as `halves`, and `d_taps`, `[tap_strips, 10, 2C]`.

        `d_convolved` is room for two tensors like `grad`. `shared_grad`, `[B, C]`, is added to the
        gradient of every pixel of its image.
        """
        _gate(
            first_half=halves[0],
            second_half=halves[1],
            taps=taps,
            out=d_convolved[0],
            second_out=d_convolved[1],
            grad=grad,
            shared_grad=shared_grad,
            gain=gain,
            **self._gate,
        )
        _convolve_back(
            grad=d_convolved[0],
            second_grad=d_convolved[1],
            source=halves[0],
            second_source=halves[1],
            taps=taps,
            d_source=d_halves[0],
            d_second_source=d_halves[1],
            partial=d_taps,
            gain=gain,
            **self._back,
        )


@triton.jit
def _find_strip(
    program: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """The strip's number, image, first row, row after its last, and its (columns, channels)."""
    GROUPS: tl.constexpr = (C + LANES - 1) // LANES
    strip, c = program // GROUPS, program % GROUPS * LANES + tl.arange(0, LANES)
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, rows)
    first, x = strip // across % down * rows, strip % across * COLUMNS + tl.arange(0, COLUMNS)
    image = (strip // (across * down)).to(tl.int64)
    return strip, image, first, tl.minimum(first + rows, height), (x, c)


@triton.jit
def _in_row(base: tl.tensor, row: tl.tensor, place: tl.tuple, STRIDE: tl.constexpr) -> tl.tensor:
    """Pointers to the strip's values in the row whose first pixel is `row`."""
    return (base + row * STRIDE) + (place[0][:, None] * STRIDE + place[1][None, :])


@triton.jit
def _inside(
    place: tl.tuple, DX: tl.constexpr, width: tl.tensor, C: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    x = place[0][:, None] + DX
    inside = (x >= 0) & (x < width)
    if C % LANES != 0:
        inside &= place[1][None, :] < C
    return inside


@triton.jit
def _load_taps(taps: tl.tensor, c: tl.tensor, C: tl.constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    for tap in tl.static_range(10):
        loaded += (load_vector(taps + tap * 2 * C, c, C),)
    return loaded


@triton.jit
def _neighbours(
    source: tl.tensor,
    row: tl.tensor,
    place: tl.tuple,
    real: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """One row at `x - 1`, `x` and `x + 1`."""
    pointers = _in_row(source, row, place, STRIDE)
    loaded: tl.tuple = ()
    for dx in tl.static_range(-1, 2):
        inside = real & _inside(place, dx, width, C, LANES)
        loaded += (tl.load(pointers + dx * STRIDE, inside, 0.0).to(tl.float32),)
    return loaded


@triton.jit
def _add_row(
    total: tl.tensor, row: tl.tuple, k0: tl.tensor, k1: tl.tensor, k2: tl.tensor
) -> tl.tensor:
    return total + row[0] * k0 + row[1] * k1 + row[2] * k2


@triton_kernel(
    candidates=[{"num_warps": 4}, {"num_warps": 2}],  # two values a thread, or four
    programs=lambda count: count,
    writes=("out", "second_out", "sums"),
    skipped_by="gain",
)
def _gate(
    first_half: tl.tensor,
    second_half: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    gain: "Unaligned",
    height: int,
    width: int,
    rows: int,
    C: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    sums: "tl.tensor | None" = None,
    second_out: "tl.tensor | None" = None,
    grad: "tl.tensor | None" = None,
    shared_grad: "tl.tensor | None" = None,
) -> None:
    """The product of the convolved halves or, given its gradient, the gradient of each factor."""
    if gain is not None and tl.load(gain) == 0:
        return
    strip, image, first, stop, place = _find_strip(
        tl.program_id(0), height, width, rows, C, COLUMNS, LANES
    )
    c = place[1]
    j, k = _load_taps(taps, c, C), _load_taps(taps + C, c, C)
    if shared_grad is not None:
        shared = load_vector(shared_grad + image * C, c, C)
    # A row is read once and feeds the output rows above it, level with it and below it.
    a_above = tl.full((COLUMNS, LANES), 0.0, tl.float32)
    a_level, b_above, b_level, total = a_above, a_above, a_above, a_above
    for y in tl.range(first - 1, stop + 1, loop_unroll_factor=2):
        row, real = (image * height + y) * width, (y >= 0) & (y < height)
        a = _neighbours(first_half, row, place, real, width, C, STRIDE, LANES)
        b = _neighbours(second_half, row, place, real, width, C, STRIDE, LANES)
        a_done = _add_row(a_above, a, j[6], j[7], j[8])
        b_done = _add_row(b_above, b, k[6], k[7], k[8])
        a_above = _add_row(a_level, a, j[3], j[4], j[5])
        b_above = _add_row(b_level, b, k[3], k[4], k[5])
        a_level, b_level = _add_row(j[9], a, j[0], j[1], j[2]), _add_row(k[9], b, k[0], k[1], k[2])
        done = (y > first) & _inside(place, 0, width, C, LANES)
        if grad is None:
            tl.store(_in_row(out, row - width, place, C), a_done * b_done, done)
            if sums is not None:
                total += tl.where(done, a_done * b_done, 0.0)
        else:
            d_product = tl.load(_in_row(grad, row - width, place, C), done, 0.0).to(tl.float32)
            if shared_grad is not None:
                d_product += shared
            tl.store(_in_row(out, row - width, place, C), d_product * b_done, done)
            tl.store(_in_row(second_out, row - width, place, C), d_product * a_done, done)
    if sums is not None:
        tl.store(sums + strip.to(tl.int64) * C + c, tl.sum(total, 0), c < C)


@triton_kernel(
    candidates=[{"num_warps": 4}, {"num_warps": 8}],
    programs=lambda count: 2 * count,
    writes=("d_source", "d_second_source"),
    sums=("partial",),
    skipped_by="gain",
)
def _convolve_back(
    grad: tl.tensor,
    second_grad: tl.tensor,
    source: tl.tensor,
    second_source: tl.tensor,
    taps: tl.tensor,
    d_source: tl.tensor,
    d_second_source: tl.tensor,
    partial: tl.tensor,
    gain: "Unaligned",
    height: int,
    width: int,
    rows: int,
    C: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One half's input gradient, and this strip's share of its taps' gradient."""
    if gain is not None and tl.load(gain) == 0:
        return
    half = tl.program_id(0) % 2
    if half == 1:
        grad, source, d_source = second_grad, second_source, d_second_source
    strip, image, first, stop, place = _find_strip(
        tl.program_id(0) // 2, height, width, rows, C, COLUMNS, LANES
    )
    c, inside = place[1], _inside(place, 0, width, C, LANES)
    k = _load_taps(taps + half * C, c, C)
    zero = tl.full((COLUMNS, LANES), 0.0, tl.float32)
    d_above, d_level, level = zero, zero, zero
    # Triton carries a variable round a loop only if one pass changes it, so `above` must not start
    # as the same object as `level`, which it is assigned.
    above = tl.full((COLUMNS, LANES), 0.0, tl.float32)
    d_taps = (zero, zero, zero, zero, zero, zero, zero, zero, zero, zero)
    for y in tl.range(first - 1, stop + 1, loop_unroll_factor=2):
        row = (image * height + y) * width
        g = _neighbours(grad, row, place, (y >= 0) & (y < height), width, C, C, LANES)
        d_done = _add_row(d_above, g, k[2], k[1], k[0])
        tl.store(_in_row(d_source, row - width, place, STRIDE), d_done, inside & (y > first))
        d_above = _add_row(d_level, g, k[5], k[4], k[3])
        d_level = _add_row(zero, g, k[8], k[7], k[6])
        # The source is zero outside the strip, so each of its pixels counts in one program.
        below = tl.load(_in_row(source, row + width, place, STRIDE), inside & (y + 1 < stop), 0.0)
        sources = (above, level, below.to(tl.float32))
        summed: tl.tuple = ()
        for tap in tl.static_range(9):
            summed += (d_taps[tap] + sources[tap // 3] * g[2 - tap % 3],)
        summed += (d_taps[9] + tl.where((y >= first) & (y < stop), g[1], 0.0),)
        d_taps = summed
        above, level = level, sources[2]
    partial += strip.to(tl.int64) * (20 * C) + half * C + c
    for tap in tl.static_range(10):
        tl.store(partial + tap * 2 * C, tl.sum(d_taps[tap], 0), c < C)
