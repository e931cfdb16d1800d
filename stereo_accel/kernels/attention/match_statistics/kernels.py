"""Statistics of both views' attention maps, which are recomputed tile by tile and never stored.

Queries are dense `[B, H, W, C]`, and everything per pixel is `[2, B, H, W]` in float32. Between a
pixel of this view and one of the other, `paid` is our attention and `received` is theirs.
A sample at which `kept`, `[B]`, holds 0 is not computed, and gets zeros.
"""

import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, side, triton_kernel
from stereo_accel.kernels.tiles.attention import LOG2_E, attend, find_tile
from stereo_accel.kernels.tiles.pointwise import load_tile, store_tile


def _tiles(left: Tensor, C: int) -> list[Tile]:
    """Exponentials bound these kernels, and small tiles waste least on a 90-pixel crop."""
    row_bytes = side(C) * left.element_size()
    tiles = [{"BLOCK": 32 if row_bytes <= 256 else 16, "num_warps": 2 if C <= 128 else 4}]
    if row_bytes <= 128:
        tiles.append({"BLOCK": 64, "num_warps": 4})
    return [tile | {"num_stages": 1} for tile in tiles]


def _backward_tiles(left: Tensor, C: int, arch: int) -> list[Tile]:
    """Two warps spill on wide rows, and so do four unless ptxas is told of every register."""
    default, *others = _tiles(left, C)
    if side(C) < (128 if arch >= 90 else 64) or default["num_warps"] == 4:
        return [default, *others]
    return [default | {"num_warps": 4, "maxnreg": 255}, default, *others]


def _programs(batch: int, height: int, width: int, BLOCK: int) -> int:
    return 2 * batch * height * cdiv(width, BLOCK)


@triton.jit
def _partners(kept: "tl.tensor | None", tile: tl.tuple) -> tl.tensor:
    """How many pixels the tile meets: its row's, or none if its sample is not kept."""
    origin, _, _, height, width = tile
    if kept is not None:
        width = tl.where(tl.load(kept + origin // width // height) == 0, 0, width)
    return width


@triton.jit
def _shifted(tile: tl.tuple, dy: "tl.tensor | int", dx: "tl.tensor | int") -> tl.tuple:
    """The pixels of a `(row's first pixel, y, x, height, width)` tile moved by `dy` and `dx`."""
    origin, y, x, height, width = tile
    real = (x < width) & (x + dx >= 0) & (x + dx < width) & (y + dy >= 0) & (y + dy < height)
    return origin + dy * width + x + dx, real


@triton.jit
def _maps(
    sides: tl.tuple,
    here: tl.tuple,
    there: tl.tuple,
    scale: tl.tensor,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """`paid` and `received` between two tiles of pixels, and which pairs are real."""
    own, other = load_tile(sides[0], here, C), load_tile(sides[1], there, C)
    scores = tl.dot(own, tl.trans(other), input_precision=PRECISION) * (scale * LOG2_E)
    real = here[1][:, None] & there[1][None, :]
    scores = tl.where(real, scores, float("-inf"))
    paid = tl.exp2(scores - _row(sides[2], here))
    return paid, tl.exp2(scores - _column(sides[3], there)), real


@triton.jit
def _row(values: tl.tensor, at: tl.tuple) -> tl.tensor:
    return tl.load(values + at[0], at[1], 0.0)[:, None]


@triton.jit
def _column(values: tl.tensor, at: tl.tuple) -> tl.tensor:
    return tl.load(values + at[0], at[1], 0.0)[None, :]


@triton.jit
def _find_view(
    left: tl.tensor,
    right: tl.tensor,
    logsumexp: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pixels: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This program's tile, both sides' tensors, and where their per-pixel values start."""
    origin, _, first, view = find_tile(height, width, 2, 0, BLOCK)
    if view == 1:
        left, right = right, left
    ours, theirs = view * pixels, (1 - view) * pixels
    tile = (
        origin,
        (origin // width % height).to(tl.int32),
        first + tl.arange(0, BLOCK),
        height,
        width,
    )
    return tile, (left, right, logsumexp + ours, logsumexp + theirs), ours, theirs


@triton.jit
def _partner(tile: tl.tuple, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    return tile[0], tile[1], first + tl.arange(0, BLOCK), tile[3], tile[4]


@triton_kernel(candidates=_tiles, programs=_programs, writes=("logsumexp",))
def log_sum_exps(
    left: tl.tensor,
    right: tl.tensor,
    logsumexp: tl.tensor,
    kept: "Unaligned",
    height: int,
    width: int,
    pixels: tl.int64,
    scale: float,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, sides, _, _ = _find_view(left, right, logsumexp, height, width, pixels, BLOCK)
    here = _shifted(tile, 0, 0)
    query, span = load_tile(sides[0], here, C), (1, _partners(kept, tile), width)
    # The compiler drops the average, which is not used.
    _, sums = attend(
        query, sides[1], None, tile[0], span, 0, scale, C, 0, BLOCK, PRECISION, C, C, C
    )
    tl.store(sides[2] + here[0], sums, here[1])


@triton_kernel(candidates=_tiles, programs=_programs, writes=("statistics",))
def sum_statistics(
    left: tl.tensor,
    right: tl.tensor,
    logsumexp: tl.tensor,
    statistics: tl.tensor,
    kept: "Unaligned",
    height: int,
    width: int,
    pixels: tl.int64,
    scale: float,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    REACH: tl.constexpr,
) -> None:
    tile, sides, ours, _ = _find_view(left, right, logsumexp, height, width, pixels, BLOCK)
    here = _shifted(tile, 0, 0)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    agreement, vertical, diagonal = total, total, total
    for first in range(0, _partners(kept, tile), BLOCK):
        partner = _partner(tile, first, BLOCK)
        there = _shifted(partner, 0, 0)
        paid, received, _real = _maps(sides, here, there, scale, C, PRECISION)
        relaxed = paid
        for shift in range(1, REACH + 1):
            relaxed += _maps(sides, _shifted(tile, 0, shift), there, scale, C, PRECISION)[0]
            relaxed += _maps(sides, _shifted(tile, 0, -shift), there, scale, C, PRECISION)[0]
        total, agreement = total + tl.sum(received, 1), agreement + tl.sum(relaxed * received, 1)
        below = _maps(sides, _shifted(tile, 1, 0), _shifted(partner, 1, 0), scale, C, PRECISION)
        vertical += tl.sum(tl.where(below[2], tl.abs(paid - below[0]), 0.0), 1)
        beside = _maps(sides, _shifted(tile, 0, 1), _shifted(partner, 0, 1), scale, C, PRECISION)
        diagonal += tl.sum(tl.where(beside[2], tl.abs(paid - beside[0]), 0.0), 1)
    results = (total, agreement, vertical, diagonal)
    for plane in tl.static_range(4):
        tl.store(statistics + 2 * plane * pixels + ours + here[0], results[plane], here[1])


@triton.jit
def _signed(weight: tl.tensor, difference: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.where(real & (difference != 0), tl.where(difference > 0, weight, -weight), 0.0)


@triton_kernel(
    candidates=_backward_tiles, programs=_programs, writes=("deltas_out", "d_left", "d_right")
)
def statistics_backward(
    left: tl.tensor,
    right: tl.tensor,
    logsumexp: tl.tensor,
    grad: "Unaligned",
    kept: "Unaligned",
    height: int,
    width: int,
    pixels: tl.int64,
    scale: float,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    deltas_out: "tl.tensor | None" = None,
    deltas: "tl.tensor | None" = None,
    d_left: "tl.tensor | None" = None,
    d_right: "tl.tensor | None" = None,
) -> None:
    """Fill `deltas_out` or else, from `deltas`, the gradients."""
    tile, sides, ours, theirs = _find_view(left, right, logsumexp, height, width, pixels, BLOCK)
    here, d_agreement = _shifted(tile, 0, 0), grad + 2 * pixels
    delta, d_query = tl.full((BLOCK,), 0.0, tl.float32), tl.full((BLOCK, side(C)), 0.0, tl.float32)
    for first in range(0, _partners(kept, tile), BLOCK):
        partner = _partner(tile, first, BLOCK)
        there = _shifted(partner, 0, 0)
        paid, received, _real = _maps(sides, here, there, scale, C, PRECISION)
        d_product = _row(d_agreement + ours, here) + _column(d_agreement + theirs, there)
        d_paid = _column(grad + theirs, there) + d_product * received
        d_received = _row(grad + ours, here) + d_product * paid
        for neighbour in range(4):  # above, below, and each way along the diagonal
            along, step = neighbour // 2, neighbour % 2 * 2 - 1
            dy, dx = step * (1 - along), step * along
            beside = _maps(
                sides, _shifted(tile, dy, dx), _shifted(partner, dy, dx), scale, C, PRECISION
            )
            # A difference is booked to the earlier of its two pixels.
            dy, dx, d_roughness = (
                tl.minimum(dy, 0),
                tl.minimum(dx, 0),
                grad + (4 + 2 * along) * pixels,
            )
            weight = _row(d_roughness + ours, _shifted(tile, dy, dx))
            d_paid += _signed(weight, paid - beside[0], beside[2])
            weight = _column(d_roughness + theirs, _shifted(partner, dy, dx))
            d_received += _signed(weight, received - beside[1], beside[2])
        if d_left is None:
            delta += tl.sum(paid * d_paid, 1)
        else:
            d_scores = paid * (d_paid - _row(deltas + ours, here))
            d_scores += received * (d_received - _column(deltas + theirs, there))
            key = load_tile(sides[1], there, C)
            d_query = tl.dot(d_scores.to(key.dtype), key, d_query, input_precision=PRECISION)
    if d_left is None:
        tl.store(deltas_out + ours + here[0], delta, here[1])
    else:
        if ours != 0:
            d_left = d_right
        store_tile(d_left, here, d_query * scale, C)
