"""NAFNet's depthwise 3x3 convolution and gate.

A program moves down a strip of the image and keeps its filter taps in registers. Each thread has
two channels of a few neighbouring pixels, which share their loads. So one row of a strip is a tuple
of `[THREADS, LANES]` tensors, with an entry for each of those pixels.

The 2C channels come as two `[B, H, W, C]` halves, either separate tensors or slices of one. `taps`
are the dense `[2C, 9]` weights and the bias. A launch whose `gain` is 0 does nothing, because
stochastic depth has skipped its block.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.card import multiprocessors
from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, triton_kernel
from stereo_accel.kernels.tiles.pointwise import load_vector

# The threads across a strip, and the neighbouring pixels of each.
THREADS, PIXELS = tl.constexpr(4), tl.constexpr(4)


class Gate:
    """Launches the kernels for halves of the shape of `like`, with pixels `stride` apart."""

    def __init__(self, like: Tensor, stride: int) -> None:
        batch, height, width, channels = like.shape
        lanes = min(max(channels & -channels, 16), 64)  # a divisor where possible, so none are idle
        across = cdiv(width, THREADS.value * PIXELS.value)
        self._sizes = {"height": height, "width": width}
        self._sizes |= {"C": channels, "STRIDE": stride, "LANES": lanes}
        # The strips down an image that give each multiprocessor 12 warps. Backward has twice as
        # many programs for each strip.
        wanted = 12 * multiprocessors(like.device) // max(batch * across * cdiv(channels, 16), 1)
        self._rows, self._backward_rows = _rows(height, wanted), _rows(height, wanted // 2)
        self.image_strips = cdiv(height, self._rows) * across
        self.backward_strips = batch * cdiv(height, self._backward_rows) * across

    def forward(
        self,
        halves: Sequence[Tensor],
        taps: tuple[Tensor, Tensor],
        out: Tensor,
        sums: Tensor | None = None,
        gain: Tensor | None = None,
    ) -> None:
        """Fill `out`, and `sums`, `[B, image_strips, C]`, with each strip's total."""
        _gate(
            halves=tuple(halves),
            taps=taps,
            out=out,
            sums=sums,
            rows=self._rows,
            strips=out.shape[0] * self.image_strips,
            gain=gain,
            **self._sizes,
        )

    def backward(
        self,
        halves: Sequence[Tensor],
        taps: tuple[Tensor, Tensor],
        grad: Tensor,
        d_halves: Sequence[Tensor],
        d_taps: Tensor,
        image_grad: Tensor | None = None,
        gain: Tensor | None = None,
    ) -> None:
        """Fill `d_halves`, laid out as `halves`, and `d_taps`, `[backward_strips, 20C]`.

        A row of `d_taps` is a partial sum of the weights' gradient, followed by the bias's.
        `image_grad`, `[B, C]`, is added to the gradient of every pixel of its image.
        """
        _gate_backward(
            halves=tuple(halves),
            taps=taps,
            grad=grad,
            image_grad=image_grad,
            d_halves=tuple(d_halves),
            partial=d_taps,
            rows=self._backward_rows,
            strips=self.backward_strips,
            gain=gain,
            **self._sizes,
        )


def _rows(height: int, strips: int) -> int:
    """A strip's height. Shorter strips give more programs, and taller ones reread fewer rows."""
    strips = min(max(strips, cdiv(height, 16)), cdiv(height, 6))
    return cdiv(height, strips) if height else 1


def _tiles(LANES: int) -> list[Tile]:
    """Two channels a thread, and registers for 12 warps on a multiprocessor."""
    return [{"num_warps": LANES // 16, "maxnreg": 168}]


@triton.jit
def _find_strip(
    program: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    C: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """The strip's number, its image, its range of rows, and its threads' `place`.

    A place is each thread's first column, the channels, which of those exist, and the image width.
    """
    GROUPS: tl.constexpr = (C + LANES - 1) // LANES
    strip, c = program // GROUPS, program % GROUPS * LANES + tl.arange(0, LANES)
    across, down = tl.cdiv(width, THREADS * PIXELS), tl.cdiv(height, rows)
    first, x = strip // across % down * rows, strip % across * THREADS + tl.arange(0, THREADS)
    image = (strip // (across * down)).to(tl.int64)
    place = (x[:, None] * PIXELS, c, ((c < C) | (C % LANES == 0))[None, :], width)
    return strip, image, first, tl.minimum(first + rows, height), place


@triton.jit
def _inside(place: tl.tuple, DX: tl.constexpr) -> tl.tensor:
    return (place[0] + DX >= 0) & (place[0] + DX < place[3]) & place[2]


@triton.jit
def _row_pointers(
    base: tl.tensor, row: tl.tensor, place: tl.tuple, STRIDE: tl.constexpr
) -> tl.tensor:
    return (base + row * place[3] * STRIDE) + (place[0] * STRIDE + place[1][None, :])


@triton.jit
def _load_row(
    source: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
    place: tl.tuple,
    STRIDE: tl.constexpr,
    HALO: tl.constexpr,
) -> tl.tuple:
    """Each thread's pixels and HALO more on either side, or zeros if the row is not `wanted`."""
    pointers = _row_pointers(source, row, place, STRIDE)
    loaded: tl.tuple = ()
    for dx in tl.static_range(-HALO, PIXELS + HALO):
        loaded += (tl.load(pointers + dx * STRIDE, wanted & _inside(place, dx), 0).to(tl.float32),)
    return loaded


@triton.jit
def _load_taps(taps: tl.tuple, half: "tl.tensor | int", c: tl.tensor, C: tl.constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    for tap in tl.static_range(10):
        source = taps[0] + (half * C + c) * 9 + tap if tap < 9 else taps[1] + half * C + c
        loaded += (tl.load(source, c < C, 0).to(tl.float32)[None, :],)
    return loaded


@triton.jit
def _zeros(COUNT: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Distinct tensors: Triton does not carry `a` round a loop that sets `a = b` if `a is b`."""
    zeros: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.full((THREADS, LANES), 0.0, tl.float32),)
    return zeros


@triton.jit
def _convolve(row: tl.tuple, k: tl.tuple, pending: tl.tuple) -> tl.tuple:
    """Add an input row to the `pending` output rows, those above it and level with it.

    Returns the row above, which is now complete, and the next two pending rows.
    """
    done, level, below = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for x in tl.static_range(len(row) - 2):
        left, centre, right = row[x], row[x + 1], row[x + 2]
        done += (pending[0][x] + left * k[6] + centre * k[7] + right * k[8],)
        level += (pending[1][x] + left * k[3] + centre * k[4] + right * k[5],)
        below += (k[9] + left * k[0] + centre * k[1] + right * k[2],)
    return done, (level, below)


@triton_kernel(
    candidates=_tiles,
    programs=lambda strips, C, LANES: strips * cdiv(C, LANES),
    writes=("out", "sums"),
    skipped_by="gain",
)
def _gate(
    halves: tl.tuple,
    taps: tl.tuple,
    out: tl.tensor,
    sums: "tl.tensor | None",
    gain: "Unaligned",
    height: int,
    width: int,
    rows: int,
    C: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    if gain is not None and tl.load(gain) == 0:
        return
    strip, image, first, stop, place = _find_strip(tl.program_id(0), height, width, rows, C, LANES)
    c = place[1]
    a_taps, b_taps = _load_taps(taps, 0, c, C), _load_taps(taps, 1, c, C)
    a_pending = (_zeros(PIXELS, LANES), _zeros(PIXELS, LANES))
    b_pending, total = a_pending, tl.full((THREADS, LANES), 0.0, tl.float32)
    for y in range(first - 1, stop + 1):
        row, exists = image * height + y, (y >= 0) & (y < height)
        a = _load_row(halves[0], row, exists, place, STRIDE, 1)
        b = _load_row(halves[1], row, exists, place, STRIDE, 1)
        a_done, a_pending = _convolve(a, a_taps, a_pending)
        b_done, b_pending = _convolve(b, b_taps, b_pending)
        pointers = _row_pointers(out, row - 1, place, C)
        for x in tl.static_range(PIXELS):
            product, wanted = a_done[x] * b_done[x], (y > first) & _inside(place, x)
            tl.store(pointers + x * C, product, wanted)
            if sums is not None:
                total += tl.where(wanted, product, 0.0)
    if sums is not None:
        tl.store(sums + strip.to(tl.int64) * C + c, tl.sum(total, 0), c < C)


@triton_kernel(
    candidates=_tiles,
    programs=lambda strips, C, LANES: 2 * strips * cdiv(C, LANES),
    writes=("d_halves",),
    sums=("partial",),
    skipped_by="gain",
)
def _gate_backward(
    halves: tl.tuple,
    taps: tl.tuple,
    grad: tl.tensor,
    image_grad: "tl.tensor | None",
    d_halves: tl.tuple,
    partial: tl.tensor,
    gain: "Unaligned",
    height: int,
    width: int,
    rows: int,
    C: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The gradient of one half, and this strip's share of the gradient of that half's taps.

    The other half's convolution is recomputed, one row ahead and one pixel wider on each side.
    """
    if gain is not None and tl.load(gain) == 0:
        return
    half, program = tl.program_id(0) % 2, tl.program_id(0) // 2
    own, other, d_own = halves[0], halves[1], d_halves[0]
    if half == 1:
        own, other, d_own = other, own, d_halves[1]
    strip, image, first, stop, place = _find_strip(program, height, width, rows, C, LANES)
    c = place[1]
    k, other_taps = _load_taps(taps, half, c, C), _load_taps(taps, 1 - half, c, C)
    flipped = (k[8], k[7], k[6], k[5], k[4], k[3], k[2], k[1], k[0], tl.full((), -0.0, tl.float32))
    if image_grad is not None:
        d_image = load_vector(image_grad + image * C, c, C)
    pending = (_zeros(PIXELS + 2, LANES), _zeros(PIXELS + 2, LANES))
    d_pending = (_zeros(PIXELS, LANES), _zeros(PIXELS, LANES))
    above, level, d_taps = _zeros(PIXELS, LANES), _zeros(PIXELS, LANES), _zeros(10, LANES)
    for y in range(first - 2, stop + 2):
        row, has_grad = image * height + y, (y >= first) & (y > 0) & (y <= height)
        others = _load_row(other, row, (y >= 0) & (y < height), place, STRIDE, 2)
        d_products = _load_row(grad, row - 1, has_grad, place, C, 1)
        # The input counts as zero outside the strip, so each of its pixels is in one partial sum.
        below = _load_row(own, row, (y >= first) & (y < stop), place, STRIDE, 0)
        factors, pending = _convolve(others, other_taps, pending)
        d: tl.tuple = ()  # the gradient of this half's convolution, in row y - 1
        for x in tl.static_range(PIXELS + 2):
            d_product = d_products[x]
            if image_grad is not None:
                d_product += tl.where(has_grad & _inside(place, x - 1), d_image, 0.0)
            d += (d_product * factors[x],)

        d_done, d_pending = _convolve(d, flipped, d_pending)
        pointers = _row_pointers(d_own, row - 2, place, STRIDE)
        for x in tl.static_range(PIXELS):
            tl.store(pointers + x * STRIDE, d_done[x], (y >= first + 2) & _inside(place, x))

        inputs, own_row = (above, level, below), tl.where((y > first) & (y <= stop), 1.0, 0.0)
        summed: tl.tuple = ()
        for tap in tl.static_range(10):
            total = d_taps[tap]
            for x in tl.static_range(PIXELS):
                if tap < 9:
                    total += inputs[tap // 3][x] * d[x + 2 - tap % 3]
                else:
                    total += own_row * d[x + 1]
            summed += (total,)
        above, level, d_taps = level, below, summed
    partial += strip.to(tl.int64) * (20 * C)
    for tap in tl.static_range(10):
        offset = (half * C + c) * 9 + tap if tap < 9 else (18 + half) * C + c
        tl.store(partial + offset, tl.sum(d_taps[tap], 0), c < C)
