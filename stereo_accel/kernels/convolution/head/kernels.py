"""The convolution to one channel, on channels-last volumes.

With a single output there is nothing to fill a matrix product's columns with, so the taps fill
them: each pixel is multiplied by every tap once, and the products are then shifted and summed.
As each pixel is read once, batch norm is applied as it is read, and its result is never stored.
"""

import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.convolution.conv.kernels import count_marches
from stereo_accel.kernels.runtime.launch import cdiv, side, tiles_of, triton_kernel
from stereo_accel.kernels.tiles.channels import channel_row, coefficient_rows
from stereo_accel.kernels.tiles.epilogue import activate, activation_gradient, is_linear, multiply

_SIDE = tl.constexpr(16)  # of the square that a program reads; it writes all but the border


def _marches(
    batch: int, depth: int, height: int, width: int, multiprocessors: int
) -> dict[str, int]:
    inner = _SIDE.value - 2
    tiles = batch * cdiv(height, inner) * cdiv(width, inner)
    return {"tiles": tiles, "marches": count_marches(tiles, depth, 2 * multiprocessors)}


def _stages(x: Tensor) -> list[dict[str, int]]:
    """In half precision, two programs fit a multiprocessor's registers."""
    stages, registers = ((3, 2), 128) if x.element_size() == 2 else ((1, 2), 255)
    return [{"num_warps": 8, "AHEAD": each, "maxnreg": registers} for each in stages]


@triton_kernel(
    programs=lambda tiles, marches: tiles * marches,
    candidates=_stages,
    derived=_marches,
    writes=("out",),
)
def single_output(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    coefficients: "tl.tensor | None",
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    depth: int,
    height: int,
    width: int,
    marches: int,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    index, across, down = tl.program_id(0), tl.cdiv(width, _SIDE - 2), tl.cdiv(height, _SIDE - 2)
    left, index = index % across * (_SIDE - 2), index // across
    top, index = index % down * (_SIDE - 2), index // down
    part, image = index % marches, index // marches
    first, stop = part * depth // marches, (part + 1) * depth // marches

    pixel, channel = tl.arange(0, _SIDE * _SIDE), tl.arange(0, side(C))
    across_tile, down_tile = pixel % _SIDE, pixel // _SIDE
    column, row = left + across_tile - 1, top + down_tile - 1
    exists = (column >= 0) & (column < width) & (row >= 0) & (row < height)
    owned = exists & (across_tile > 0) & (across_tile < _SIDE - 1)
    owned &= (down_tile > 0) & (down_tile < _SIDE - 1)
    plane = tl.cast(height, tl.int64) * width
    at = image.to(tl.int64) * depth * plane + row.to(tl.int64) * width + column

    tap = tl.arange(0, 16)[None, :]
    taps, used = weight + tap * C + channel[:, None], (tap < 9) & (channel[:, None] < C)
    back, middle = tl.load(taps, used, 0.0), tl.load(taps + 9 * C, used, 0.0)
    front = tl.load(taps + 18 * C, used, 0.0)
    # Gathered along one flat axis, each thread receives all the taps of one pixel.
    flat = tl.arange(0, 16 * _SIDE * _SIDE)
    which = flat // (_SIDE * _SIDE)
    # The border's sums are not kept, so they may wrap around.
    neighbour = (flat + (which // 3 - 1) * _SIDE + which % 3 - 1) & (_SIDE * _SIDE - 1)
    neighbour += which * (_SIDE * _SIDE)
    if coefficients is not None:
        scale = channel_row(coefficients, 0, channel[None, :], C)
        shift = channel_row(coefficients, 1, channel[None, :], C)

    before = tl.zeros((_SIDE * _SIDE, 16), tl.float32)
    here = tl.zeros_like(before)
    for d in tl.range(first - 1, stop + 1, num_stages=AHEAD):
        inside = (exists & (d >= 0) & (d < depth))[:, None] & (channel[None, :] < C)
        tile = tl.load(x + (at + d * plane)[:, None] * C + channel[None, :], inside, 0.0)
        if coefficients is not None:
            value = activate(tile.to(tl.float32) * scale + shift, slope, ceiling)
            tile = tl.where(inside, value, 0.0).to(tile.dtype)
        products = tl.dot(tile, front, before, PRECISION)
        before = tl.dot(tile, middle, here, PRECISION)
        here = tl.dot(tile, back, None, PRECISION)
        shifted = tl.where(which < 9, tl.gather(products.T.reshape(flat.shape), neighbour, 0), 0.0)
        total = tl.sum(shifted.reshape(16, _SIDE * _SIDE), 0)
        tl.store(out + at + (d - 1) * plane, total, owned & (d > first))


@triton.jit
def _taps_inside(
    index: tl.tensor, size: tl.tensor, FIRST: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The taps whose output is within an axis, as bits. `FIRST` go to output `index + 1`."""
    ends = tl.where(index < size - 1, FIRST, 0) | tl.where(index > 0, FIRST << 2 * STEP, 0)
    return ends | FIRST << STEP


@triton.jit
def _load_tile(
    grad: tl.tensor,
    raw: tl.tensor,
    tile: tl.tensor,
    sizes: tl.tuple,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
) -> tl.tuple:
    """The `[taps, pixels]` gradients of the outputs that read some pixels, and those pixels."""
    depth, height, width = sizes
    tap, across = tl.arange(0, 32)[:, None], tl.cdiv(width, PIXELS)
    line, left, near = tile // across, tile % across * PIXELS, tl.arange(0, PIXELS)
    first, exists = line.to(tl.int64) * width + left, near < width - left
    # A bit for each tap takes far fewer registers than a position for each.
    taps = _taps_inside(line // height % depth, depth, 0o000000777, 9)
    taps &= _taps_inside(line % height, height, 0o007007007, 3)
    taps &= tl.where(exists, _taps_inside(left + near, width, 0o111111111, 1), 0)
    # A plane at most, so 32 bits are enough.
    reach = ((1 - tap // 9) * height + 1 - tap // 3 % 3) * width + 1 - tap % 3
    grads = tl.load(grad + first + (reach + near[None, :]), (taps[None, :] >> tap) & 1 == 1, 0.0)
    channel = tl.arange(0, side(C))[None, :]
    at, live = first * C + (near[:, None] * C + channel), exists[:, None] & (channel < C)
    return grads, tl.load(raw + at, live, 0.0).to(tl.float32), at, live


def _summing_tiles(raw: Tensor) -> list[dict[str, int]]:
    pixels = 64 if raw.element_size() == 2 else 16
    return tiles_of(("PIXELS", "AHEAD", "num_warps"), (pixels, 3, 2), (2 * pixels, 3, 4))


def _gradient_tiles(raw: Tensor) -> list[dict[str, int]]:
    pixels, registers = (64, 128) if raw.element_size() == 2 else (32, 255)
    names = "PIXELS", "AHEAD", "num_warps", "maxnreg"
    return tiles_of(names, (pixels, 3, 4, registers), (pixels // 2, 3, 2, registers))


@triton_kernel(programs=lambda parts: parts, candidates=_summing_tiles, sums=("partial",))
def sum_head_gradients(
    partial: tl.tensor,
    grad: tl.tensor,
    raw: tl.tensor,
    weight: tl.tensor,
    coefficients: tl.tensor,
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    lines: int,
    depth: int,
    height: int,
    width: int,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    PIXELS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`partial` gets `[29, C]` gradients: of the 27 taps, and of the norm's weight and bias.

    The norm's are linear in the taps, so they too are summed by tap, on the tensor cores.
    """
    channel, tap = tl.arange(0, side(C))[None, :], tl.arange(0, 32)[:, None]
    scale, shift, mean, inverse_std = coefficient_rows(coefficients, 0, channel, C)
    of_taps = tl.zeros((32, side(C)), tl.float32)
    of_weight, of_bias = tl.zeros_like(of_taps), tl.zeros_like(of_taps)
    tiles = lines * tl.cdiv(width, PIXELS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=AHEAD):
        grads, x, _at, _live = _load_tile(grad, raw, tile, (depth, height, width), C, PIXELS)
        value = x * scale + shift
        passed = activation_gradient(tl.zeros_like(x) + 1, is_linear(value, ceiling), slope)
        standardised = passed * (x - mean) * inverse_std
        of_taps = tl.dot(grads, activate(value, slope, ceiling).to(grads.dtype), of_taps, PRECISION)
        of_weight = tl.dot(grads, standardised.to(grads.dtype), of_weight, PRECISION)
        of_bias = tl.dot(grads, passed.to(grads.dtype), of_bias, PRECISION)
    taps = tl.load(weight + tap * C + channel, (tap < 27) & (channel < C), 0.0)
    partial += tl.program_id(0) * 29 * C + channel
    tl.store(partial + tap * C, of_taps, (tap < 27) & (channel < C))
    tl.store(partial + 27 * C, tl.sum(of_weight * taps, 0, keep_dims=True), channel < C)
    tl.store(partial + 28 * C, tl.sum(of_bias * taps, 0, keep_dims=True), channel < C)


@triton_kernel(programs=lambda parts: parts, candidates=_gradient_tiles, writes=("grad_raw",))
def head_input_gradient(
    grad_raw: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    raw: tl.tensor,
    weight: tl.tensor,
    coefficients: tl.tensor,
    share: float,
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    lines: int,
    depth: int,
    height: int,
    width: int,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    PIXELS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`share` is 1 / pixels if the statistics came from this batch, and otherwise 0."""
    channel, tap = tl.arange(0, side(C))[None, :], tl.arange(0, 32)[:, None]
    taps = tl.load(weight + tap * C + channel, (tap < 27) & (channel < C), 0.0)
    scale, shift, mean, inverse_std = coefficient_rows(coefficients, 0, channel, C)
    by_variance = multiply(channel_row(sums, 27, channel, C) * inverse_std, share)
    by_mean = multiply(channel_row(sums, 28, channel, C), share)
    tiles = lines * tl.cdiv(width, PIXELS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=AHEAD):
        grads, x, at, live = _load_tile(grad, raw, tile, (depth, height, width), C, PIXELS)
        grad_sum = tl.dot(tl.trans(grads), taps, None, PRECISION)
        grad_sum = activation_gradient(grad_sum, is_linear(x * scale + shift, ceiling), slope)
        tl.store(grad_raw + at, (grad_sum - by_mean - (x - mean) * by_variance) * scale, live)
