"""Batch norm over `[views * images, area, C]` tensors, or channels first.

`parts` programs share each view's block of channels. Each writes its own partial sums, so results
are deterministic. Every program of the next kernel adds those up, which is cheaper than a launch.

`coefficients` is float32 `[views, 4, C]`: scale, shift, mean and inverse standard deviation.
`bits` has a word for each pixel of each block, with a bit set where the activation was linear.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.launch import TritonKernel, triton_kernel
from stereo_accel.kernels.tiles.channels import (
    channel_row,
    coefficient_rows,
    count_blocks,
    own_block,
)
from stereo_accel.kernels.tiles.epilogue import (
    activate,
    activation_gradient,
    affine,
    has_bit,
    is_linear,
    multiply,
    standardisation,
)

_PARTS_AT_ONCE = tl.constexpr(64)


def _tiles(raw: Tensor, BLOCK: int) -> list[dict[str, int]]:
    """Two programs fit in 128 registers. Left to itself, the assembler may spill to fit three."""
    rows = 8192 // (BLOCK * raw.element_size())
    return [
        {"ROWS": rows, "AHEAD": 3, "num_warps": 8, "maxnreg": 128},
        {"ROWS": 2 * rows, "AHEAD": 1, "num_warps": 16},
    ]


def _programs(views: int, parts: int, groups: int, VECTOR: int, BLOCK: int) -> int:
    return views * parts * count_blocks(groups, VECTOR, BLOCK)


def _kernel(**stores: tuple[str, ...]) -> Callable[..., TritonKernel]:
    return triton_kernel(programs=_programs, candidates=_tiles, **stores)  # type: ignore[arg-type]


@triton.jit
def _assignment(
    images: tl.tensor,
    area: tl.tensor,
    parts: tl.tensor,
    groups: tl.tensor,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """This program's part, the tiles in a view, and its `place` for `_tile`."""
    index, channel, channels = own_block(groups, VECTOR, BLOCK)
    tiles = images * tl.cdiv(area, ROWS).to(tl.int32)
    return index % parts, tiles, (index // parts, channel, channels, images, area)


@triton.jit
def _tile(
    place: tl.tuple, tile: tl.tensor, CHANNELS_FIRST: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Where a tile's values are and which exist, then the same for its words of bits."""
    image, channel, channels, images, area = place
    if CHANNELS_FIRST:
        across = tl.cdiv(area, ROWS).to(tl.int32)
        image, tile = image * images + tile // across, tile % across
    image, row = image.to(tl.int64), tl.arange(0, ROWS)[:, None]
    first = tl.cast(tile, tl.int64) * ROWS
    exists = row < tl.minimum(area - first, ROWS).to(tl.int32)
    if CHANNELS_FIRST:
        at = (image * channels + channel) * area + first + row
    else:
        at = (image * area + first) * channels + (row * channels + channel)
    blocks = tl.cdiv(channels, channel.shape[1])
    word_at = (image * blocks + tl.program_id(0) % blocks) * area + first + row
    return at, exists & (channel < channels), word_at, exists


@triton.jit
def _store_sums(
    partial: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    part: tl.tensor,
    views: tl.tensor,
    place: tl.tuple,
) -> None:
    """`partial` is `[parts, views, 2, C]`."""
    view, channel, channels, _images, _area = place
    partial += (part * views + view) * 2 * channels + channel
    tl.store(partial, tl.sum(first, 0, keep_dims=True), channel < channels)
    tl.store(partial + channels, tl.sum(second, 0, keep_dims=True), channel < channels)


@triton.jit
def _load_sums(
    partial: tl.tensor, view: tl.tensor, views: tl.tensor, parts: tl.tensor, place: tl.tuple
) -> tl.tuple:
    _view, channel, channels, _images, _area = place
    first = tl.zeros((_PARTS_AT_ONCE, channel.shape[1]), tl.float32)
    second = first
    for start in range(0, parts, _PARTS_AT_ONCE):
        part = start + tl.arange(0, _PARTS_AT_ONCE)[:, None]
        sums = partial + (part * views + view) * 2 * channels + channel
        first += tl.load(sums, (part < parts) & (channel < channels), 0.0)
        second += tl.load(sums + channels, (part < parts) & (channel < channels), 0.0)
    return tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)


@triton.jit
def _pivot(
    pivots: "tl.tensor | None", view: tl.tensor, place: tl.tuple, CHANNELS_FIRST: tl.constexpr
) -> tl.tensor:
    """The view's first pixel. In moments about zero, a large mean would swamp the variance.

    Half-precision convolutions pass None: their results' rounding would swamp it first.
    """
    _view, channel, channels, images, area = place
    if pivots is None:
        return tl.zeros(channel.shape, tl.float32)
    else:
        at = view * area * images * channels + (channel * area if CHANNELS_FIRST else channel)
        return tl.load(pivots + at, channel < channels, 0.0).to(tl.float32)


@_kernel(sums=("partial",))
def sum_moments(
    partial: tl.tensor,
    raw: tl.tensor,
    pivots: "tl.tensor | None",
    smooth: "tl.tensor | None",
    views: int,
    images: int,
    area: tl.int64,
    parts: int,
    groups: int,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    part, tiles, place = _assignment(images, area, parts, groups, VECTOR, BLOCK, ROWS)
    pivot = _pivot(pivots, place[0], place, CHANNELS_FIRST)
    total, squares = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(part, tiles, parts, num_stages=AHEAD):
        at, live, _word_at, _exists = _tile(place, tile, CHANNELS_FIRST, ROWS)
        x = tl.where(live, tl.load(raw + at, live, 0.0).to(tl.float32) - pivot, 0.0)
        total += x
        squares += x * (
            x if smooth is None else tl.load(smooth + at, live, 0.0).to(tl.float32) - pivot
        )
    _store_sums(partial, total, squares, part, views, place)


@triton.jit
def _moments(
    partial: tl.tensor,
    pivots: "tl.tensor | None",
    view: tl.tensor,
    views: tl.tensor,
    parts: tl.tensor,
    place: tl.tuple,
    CHANNELS_FIRST: tl.constexpr,
) -> tl.tuple:
    """A view's mean and variance."""
    total, squares = _load_sums(partial, view, views, parts, place)
    count = (place[3] * place[4]).to(tl.float32)
    offset = total / count
    variance = tl.maximum(squares / count - offset * offset, 0.0, tl.PropagateNan.ALL)
    return _pivot(pivots, view, place, CHANNELS_FIRST) + offset, variance


@triton.jit
def _store_coefficients(
    coefficients: tl.tensor, rows: tl.tuple, place: tl.tuple, part: tl.tensor
) -> None:
    view, channel, channels, _images, _area = place
    for row in tl.static_range(4):
        at = (view * 4 + row) * channels + channel
        tl.store(coefficients + at, rows[row], (channel < channels) & (part == 0))


@triton.jit
def _apply(
    tensors: tl.tuple,
    add: "tl.tensor | None",
    bits: "tl.tensor | None",
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    tile_range: tl.tuple,
    place: tl.tuple,
    CHANNELS_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`out = activate(scale * raw + shift + add)`, on this program's tiles."""
    out, raw, scale, shift = tensors
    for tile in tl.range(tile_range[0], tile_range[1], tile_range[2], num_stages=AHEAD):
        at, live, word_at, exists = _tile(place, tile, CHANNELS_FIRST, ROWS)
        value = tl.load(raw + at, live, 0.0).to(tl.float32) * scale + shift
        if add is not None:
            value += tl.load(add + at, live, 0.0).to(tl.float32)
        tl.store(out + at, activate(value, slope, ceiling), live)
        if bits is not None:
            lane = tl.arange(0, value.shape[1])[None, :].to(tl.uint32)
            word = tl.sum(is_linear(value, ceiling).to(tl.uint32) << lane, 1, keep_dims=True)
            tl.store(bits + word_at, word.to(bits.dtype.element_ty), exists)


@_kernel(writes=("coefficients", "out", "bits"), updates=("running", "batches"))
def normalise_by_batch(
    coefficients: tl.tensor,
    out: "tl.tensor | None",
    bits: "tl.tensor | None",
    raw: tl.tensor,
    add: "tl.tensor | None",
    partial: tl.tensor,
    summed: int,
    pivots: "tl.tensor | None",
    norm: tl.tuple,
    running: tl.tuple,
    batches: tl.tensor,
    momentum: float,
    unbiasing: float,
    eps: float,
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    views: int,
    images: int,
    area: tl.int64,
    parts: int,
    groups: int,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`norm` is the weight, the bias, and any convolution's bias, which only moves the mean."""
    part, tiles, place = _assignment(images, area, parts, groups, VECTOR, BLOCK, ROWS)
    view, channel, channels, _images, _area = place
    live = channel < channels
    mean, variance = _moments(partial, pivots, view, views, summed, place, CHANNELS_FIRST)
    inverse_std = tl.rsqrt(variance + eps)
    scale, shift = affine(norm, mean, inverse_std, channel, live)
    _store_coefficients(coefficients, (scale, shift, mean, inverse_std), place, part)
    if out is not None:
        tensors, tile_range = (out, raw, scale, shift), (part, tiles, parts)
        _apply(tensors, add, bits, slope, ceiling, tile_range, place, CHANNELS_FIRST, ROWS, AHEAD)

    if (view == 0) & (part == parts - 1):  # the last part has the fewest tiles
        running_mean = channel_row(running[0], 0, channel, channels)
        running_var = channel_row(running[1], 0, channel, channels)
        count = tl.load(batches, tl.program_id(0) == (parts - 1) * tl.cdiv(channels, BLOCK))
        for each in range(views):
            if each > 0:
                mean, variance = _moments(
                    partial, pivots, each, views, summed, place, CHANNELS_FIRST
                )
            seen = mean + channel_row(norm[2], 0, channel, channels) if len(norm) == 3 else mean
            running_mean += momentum * (seen - running_mean)
            running_var += momentum * (variance * unbiasing - running_var)
        tl.debug_barrier()  # every thread has read the state before any overwrites it
        tl.store(running[0] + channel, running_mean, live)
        tl.store(running[1] + channel, running_var, live)
        tl.store(batches, count + views, tl.program_id(0) == (parts - 1) * tl.cdiv(channels, BLOCK))


@_kernel(writes=("out", "bits"), updates=("raw", "coefficients"))
def normalise(
    raw: tl.tensor,
    add: "tl.tensor | None",
    norm: "tl.tuple | None",
    eps: float,
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    images: int,
    area: tl.int64,
    parts: int,
    groups: int,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
    coefficients: "tl.tensor | None" = None,
    out: "tl.tensor | None" = None,
    bits: "tl.tensor | None" = None,
) -> None:
    """By `norm`'s running statistics, or else by `coefficients`. Without `out`, in place."""
    part, tiles, place = _assignment(images, area, parts, groups, VECTOR, BLOCK, ROWS)
    channel, live = place[1], place[1] < place[2]
    if norm is None:
        scale, shift, _, _ = coefficient_rows(coefficients, place[0], channel, place[2])
    else:
        mean, inverse_std = standardisation(norm, eps, channel, live)
        scale, shift = affine(norm, mean, inverse_std, channel, live)
        if coefficients is not None:
            _store_coefficients(coefficients, (scale, shift, mean, inverse_std), place, part)
    tensors, tile_range = (raw if out is None else out, raw, scale, shift), (part, tiles, parts)
    _apply(tensors, add, bits, slope, ceiling, tile_range, place, CHANNELS_FIRST, ROWS, AHEAD)


@triton.jit
def _before_activation(
    grad: tl.tensor,
    value: tl.tensor,
    bits: "tl.tensor | None",
    word_at: tl.tensor,
    exists: tl.tensor,
    slope: tl.constexpr,
    ceiling: tl.constexpr,
) -> tl.tensor:
    """With a residual, `value` does not show where the activation was linear, but `bits` do."""
    if bits is None:
        linear = is_linear(value, ceiling)
    else:
        linear = has_bit(tl.load(bits + word_at, exists, 0), tl.arange(0, grad.shape[1])[None, :])
    return activation_gradient(grad, linear, slope)


def _summing_tiles(raw: Tensor, BLOCK: int, readers: int) -> list[dict[str, int]]:
    """Three stages of more than three tensors would not leave room for a second program."""
    default, other = _tiles(raw, BLOCK)
    return [default | {"AHEAD": 2} if readers > 2 else default, other]


@triton_kernel(
    programs=_programs, candidates=_summing_tiles, writes=("grad_sum",), sums=("partial",)
)
def sum_gradients(
    partial: tl.tensor,
    grad_sum: "tl.tensor | None",
    grads: tl.tuple,
    raw: tl.tensor,
    coefficients: tl.tensor,
    bits: "tl.tensor | None",
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    views: int,
    images: int,
    area: tl.int64,
    parts: int,
    groups: int,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`grad_sum` receives the sum of `grads`, passed back through the activation."""
    part, tiles, place = _assignment(images, area, parts, groups, VECTOR, BLOCK, ROWS)
    scale, shift, mean, inverse_std = coefficient_rows(coefficients, place[0], place[1], place[2])
    total, products = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(part, tiles, parts, num_stages=AHEAD):
        at, live, word_at, exists = _tile(place, tile, CHANNELS_FIRST, ROWS)
        x = tl.load(raw + at, live, 0.0).to(tl.float32)
        grad = tl.load(grads[0] + at, live, 0.0).to(tl.float32)
        for reader in tl.static_range(1, len(grads)):
            grad += tl.load(grads[reader] + at, live, 0.0).to(tl.float32)
        grad = _before_activation(grad, x * scale + shift, bits, word_at, exists, slope, ceiling)
        if grad_sum is not None:
            tl.store(grad_sum + at, grad, live)
        total += grad
        products += grad * (x - mean)
    _store_sums(partial, total, products * inverse_std, part, views, place)


@_kernel(writes=("grad_raw", "grad_norm"))
def input_gradient(
    grad_raw: tl.tensor,
    grad_norm: tl.tuple,
    partial: tl.tensor,
    grad: tl.tensor,
    raw: tl.tensor,
    smooth: "tl.tensor | None",
    coefficients: tl.tensor,
    bits: "tl.tensor | None",
    share: float,
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    views: int,
    images: int,
    area: tl.int64,
    parts: int,
    groups: int,
    VECTOR: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """`share` is 1 / pixels if the statistics came from this batch, and otherwise 0."""
    part, tiles, place = _assignment(images, area, parts, groups, VECTOR, BLOCK, ROWS)
    view, channel, channels, _images, _area = place
    scale, shift, mean, inverse_std = coefficient_rows(coefficients, place[0], place[1], place[2])
    total, products = _load_sums(partial, view, views, parts, place)
    by_mean, by_variance = multiply(total, share), multiply(products * inverse_std, share)
    for tile in tl.range(part, tiles, parts, num_stages=AHEAD):
        at, live, word_at, exists = _tile(place, tile, CHANNELS_FIRST, ROWS)
        x = tl.load(raw + at, live, 0.0).to(tl.float32)
        g = tl.load(grad + at, live, 0.0).to(tl.float32)
        g = _before_activation(g, x * scale + shift, bits, word_at, exists, slope, ceiling)
        if smooth is not None:
            x = tl.load(smooth + at, live, 0.0).to(tl.float32)
        tl.store(grad_raw + at, (g - by_mean - (x - mean) * by_variance) * scale, live)

    if (view == 0) & (part == parts - 1):
        for each in range(1, views):
            more, more_products = _load_sums(partial, each, views, parts, place)
            total, products = total + more, products + more_products
        tl.store(grad_norm[0] + channel, products, channel < channels)
        tl.store(grad_norm[1] + channel, total, channel < channels)
        if len(grad_norm) == 3:  # a convolution's bias, which the batch's own mean would cancel
            through = tl.where(share == 0, total * scale, 0.0)
            tl.store(grad_norm[2] + channel, through, channel < channels)
