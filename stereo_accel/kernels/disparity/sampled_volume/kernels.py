"""Cost volumes over per-pixel hypotheses. The views are channels last, the volume in either layout.

Tiles are `[pixels, groups, channels of a group]`. A concatenation or a difference has one channel
in each group. Every pixel has its own shift, so the CUDA kernels' aligned windows do not apply.
"""

import triton
import triton.language as tl

from stereo_accel.kernels.disparity.sampled_volume import reference
from stereo_accel.kernels.runtime.launch import Tile, cdiv, triton_kernel

SMALLEST_SQUARE = tl.constexpr(reference.SMALLEST_SQUARE)


def _channel_tile(GROUPS: int, SIZE: int) -> tuple[Tile, int]:
    """Take up to 64 channels at a time, or 32 if that leaves no group over. Also count them."""
    members = triton.next_power_of_2(SIZE)
    block = min(max(64 // members, 1), max(triton.next_power_of_2(GROUPS), 16 // members))
    if block * members == 64 and GROUPS % block * 2 == block:
        block //= 2
    return {"BLOCK": block, "MEMBERS": members}, block * members


def _pixel_tiles(GROUPS: int, SIZE: int) -> list[Tile]:
    tile, channels = _channel_tile(GROUPS, SIZE)
    return [tile | {"PIXELS": min(size // channels, 64), "num_warps": 4} for size in (2048, 1024)]


def _row_tiles(GROUPS: int, SIZE: int) -> list[Tile]:
    tile, channels = _channel_tile(GROUPS, SIZE)
    if channels > 128:
        return [tile | {"COLUMNS": 16, "PIXELS": 16, "num_warps": 8, "num_stages": 1}]
    pixels = 32 if channels <= 64 else 16
    return [tile | {"COLUMNS": 64, "PIXELS": pixels, "num_warps": 4, "num_stages": 3}]


@triton.jit
def _channels(
    first: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> tl.tuple:
    """BLOCK groups from `first` on, their channels, and which of those channels exist."""
    group, member = first + tl.arange(0, BLOCK)[None, :, None], tl.arange(0, MEMBERS)[None, None, :]
    return group, group * SIZE + member, (group < GROUPS) & (member < SIZE)


@triton.jit
def _in_volume(
    image: tl.tensor,
    pixel: tl.tensor,
    group: tl.tensor,
    depth: tl.tensor,
    area: tl.tensor,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tuple:
    """Offsets at level 0, and the strides to the next level and to a concatenation's right half."""
    WIDE: tl.constexpr = 2 * GROUPS if KIND == "concat" else GROUPS
    if CHANNELS_LAST:
        return (image * depth * area + pixel) * WIDE + group, area * WIDE, GROUPS
    else:
        return (image * WIDE + group) * depth * area + pixel, area, GROUPS * area * depth


@triton.jit
def _locate(disparity: tl.tensor, x: tl.tensor, width: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Split `x - disparity` into a column and a fraction, and say if it lies within the row.

    The column stays a float, so that a NaN fails every comparison and never reaches an address.
    """
    whole = tl.floor(-disparity)
    column = x + whole
    fraction = tl.where((column < -1) | (column >= width), 0.0, -disparity - whole)
    inside = (column >= 0) & (tl.where(fraction > 0, column + 1, column) < width)
    if KIND == "cosine":  # beside the border, the fraction changes only the sample's length
        fraction = tl.where(column < 0, tl.ceil(fraction), tl.where(inside, fraction, fraction * 0))
    return column, fraction, inside


@triton.jit
def _sample(
    row: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    fraction: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Interpolate the right view, and give its slope. `row` points at the channels of column 0."""
    near = (column >= -1) & (column < width)
    at = row + tl.where(near, column, 0.0).to(tl.int32) * CHANNELS
    before = tl.load(at, live & near & (column >= 0), 0.0).to(tl.float32)
    slope = tl.load(at + CHANNELS, live & near & (column < width - 1), 0.0).to(tl.float32) - before
    return before + fraction * slope, slope


@triton.jit
def _inverse_length(sample: tl.tensor) -> tl.tensor:
    squares = tl.sum(sample * sample, 2, keep_dims=True)
    return tl.where(squares > SMALLEST_SQUARE, tl.rsqrt(tl.maximum(squares, SMALLEST_SQUARE)), 0.0)


@triton.jit
def _differentiate(
    upstream: tl.tensor,
    half: tl.tensor,
    live: tl.tensor,
    own: tl.tensor,
    sample: tl.tensor,
    SIZE: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tuple:
    """Load one level of the volume's gradient, and pass it to the left pixels and the samples."""
    grad = tl.load(upstream, live, 0.0)
    if KIND == "concat":
        return grad, tl.load(upstream + half, live, 0.0)
    elif KIND == "difference":
        return grad, -grad
    elif KIND == "correlation":
        return grad.to(tl.float32) * (1 / SIZE) * sample, grad.to(tl.float32) * (1 / SIZE) * own
    else:
        inverse = _inverse_length(sample)
        direction = sample * inverse
        cosine = tl.sum(own * direction, 2, keep_dims=True)
        return grad * direction, grad * inverse * (own - cosine * direction)


def _count_pixel_tiles(batch: int, area: int, PIXELS: int) -> int:
    return batch * cdiv(area, PIXELS)


@triton_kernel(
    programs=_count_pixel_tiles,
    candidates=_pixel_tiles,
    writes=("volume", "d_left", "d_disparities"),
)
def sampled_volume_pixels(
    left: tl.tensor,
    right: tl.tensor,
    disparities: tl.tensor,
    volume: "tl.tensor | None",
    upstream: "tl.tensor | None",
    d_left: "tl.tensor | None",
    d_disparities: "tl.tensor | None",
    area: tl.int64,
    depth: int,
    width: int,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KIND: tl.constexpr,
    MASK_LEFT: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    MEMBERS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Walk over the hypotheses of a tile of left pixels.

    This fills `volume`, or, given `upstream`, the gradients that belong to those pixels.
    """
    CHANNELS: tl.constexpr = GROUPS * SIZE
    tiles = tl.cdiv(area, PIXELS).to(tl.int32)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = tl.program_id(0) % tiles * PIXELS + tl.arange(0, PIXELS)[:, None, None]
    real, x = pixel < area, pixel % width
    hypotheses = image * depth * area + pixel
    for first in range(0, GROUPS, BLOCK):
        group, channel, exists = _channels(first, GROUPS, SIZE, BLOCK, MEMBERS)
        live, in_use = real & exists, real & (group < GROUPS)
        here = (image * area + pixel) * CHANNELS + channel
        own, row = tl.load(left + here, live, 0.0).to(tl.float32), right + (here - x * CHANNELS)
        at, stride, half = _in_volume(image, pixel, group, depth, area, GROUPS, KIND, CHANNELS_LAST)
        total, upcoming = tl.zeros_like(own), tl.load(disparities + hypotheses, real, 0.0)
        for level in range(depth):
            column, fraction, inside = _locate(upcoming, x, width, KIND)
            # Loading the next hypothesis early overlaps it with the loads that this one leads to.
            following = disparities + (level + 1) * area + hypotheses
            upcoming = tl.load(following, real & (level + 1 < depth), 0.0)
            sample, slope = _sample(row, live, column, fraction, width, CHANNELS)
            if upstream is None:
                value = tl.where(inside, own, 0.0) if MASK_LEFT else own
                if KIND == "concat":
                    tl.store(volume + level * stride + half + at, sample, in_use)
                elif KIND == "difference":
                    value -= sample
                else:
                    value = tl.sum(own * sample, 2, keep_dims=True)
                    value *= _inverse_length(sample) if KIND == "cosine" else 1 / SIZE
                    value = tl.where((column < -1) | (column >= width), 0.0, value)
                tl.store(volume + level * stride + at, value, in_use)
            else:
                to_left, to_sample = _differentiate(
                    upstream + level * stride + at, half, in_use, own, sample, SIZE, KIND
                )
                total += tl.where(inside, to_left, 0.0) if MASK_LEFT else to_left
                if d_disparities is not None:
                    pull = tl.sum(tl.sum(to_sample * slope, 2, keep_dims=True), 1, keep_dims=True)
                    pull = tl.where(inside, pull, 0.0) if KIND == "cosine" else pull
                    sums = d_disparities + level * area + hypotheses
                    if GROUPS > BLOCK:
                        pull -= tl.load(sums, real & (first > 0), 0.0)
                        tl.debug_barrier()  # several threads read each sum, and one writes it
                    tl.store(sums, -pull, real)
        if upstream is not None:
            tl.store(d_left + here, total, live)
            tl.debug_barrier()  # the next block of channels reads this one's sums


@triton.jit
def _sources(
    hypotheses: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    area: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """The range of a row's left pixels that sample between these two columns, at any level."""
    start, stop = tl.full((128,), 1 << 30, tl.int32), tl.zeros((128,), tl.int32)
    for first in range(0, width, 128):
        x, touches = first + tl.arange(0, 128), tl.zeros((128,), tl.int1)
        for levels in range(0, depth, 8):
            for level in tl.static_range(8):  # unrolled, so that the loads overlap
                live = (x < width) & (levels + level < depth)
                position = x - tl.load(hypotheses + (levels + level) * area + x, live, 1e30)
                touches |= (position >= lowest) & (position <= highest)
        start, stop = tl.where(touches, tl.minimum(start, x), start), tl.where(touches, x + 1, stop)
    return tl.min(start), tl.max(stop)


def _count_row_tiles(
    batch: int, area: int, width: int, GROUPS: int, BLOCK: int, COLUMNS: int
) -> int:
    return batch * area // max(width, 1) * cdiv(width, COLUMNS) * cdiv(GROUPS, BLOCK)


@triton_kernel(programs=_count_row_tiles, candidates=_row_tiles, writes=("d_right",))
def sampled_volume_right_gradient(
    left: tl.tensor,
    right: tl.tensor,
    disparities: tl.tensor,
    upstream: tl.tensor,
    d_right: tl.tensor,
    area: tl.int64,
    depth: int,
    width: int,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KIND: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK: tl.constexpr,
    MEMBERS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Sum the gradient of a tile of right pixels, without atomics.

    Interpolation is a product with a sparse matrix of weights. Each program builds its own rows of
    the transposed matrix in registers, and multiplies the samples' gradients by them.
    """
    CHANNELS: tl.constexpr = GROUPS * SIZE
    blocks, tiles, height = tl.cdiv(GROUPS, BLOCK), tl.cdiv(width, COLUMNS), area // width
    block, tile = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    line, first = (tile // tiles).to(tl.int64), tile % tiles * COLUMNS
    image, origin = line // height, line % height * width
    group, channel, exists = _channels(block * BLOCK, GROUPS, SIZE, BLOCK, MEMBERS)
    hypotheses, row = disparities + image * depth * area + origin, line * width * CHANNELS + channel
    dtype: tl.constexpr = d_right.dtype.element_ty
    targets = tl.arange(0, COLUMNS)

    total = tl.zeros((COLUMNS, BLOCK * MEMBERS), tl.float32)
    start, stop = _sources(hypotheses, first - 1, first + COLUMNS, area, depth, width)
    for source in range(start, stop, PIXELS):
        across = source + tl.arange(0, PIXELS)
        x = across[:, None, None]
        live, in_use = (x < stop) & exists, (x < stop) & (group < GROUPS)
        own = tl.load(left + row + x * CHANNELS, live, 0.0).to(tl.float32)
        at, stride, half = _in_volume(
            image, origin + x, group, depth, area, GROUPS, KIND, CHANNELS_LAST
        )
        for level in range(depth):
            disparity = tl.load(hypotheses + level * area + across, across < stop, 0.0)
            position, sample = (across - first) - disparity, own
            if KIND == "cosine":
                column, fraction, _ = _locate(disparity, across, width, KIND)
                position = (column - first) + fraction
                sample, _slope = _sample(
                    right + row,
                    live,
                    column[:, None, None],
                    fraction[:, None, None],
                    width,
                    CHANNELS,
                )
            _to_left, to_sample = _differentiate(
                upstream + level * stride + at, half, in_use, own, sample, SIZE, KIND
            )
            weights = tl.maximum(1 - tl.abs(position[None, :] - targets[:, None]), 0.0)
            terms = to_sample.to(dtype).reshape(PIXELS, BLOCK * MEMBERS)
            total = tl.dot(weights.to(dtype), terms, total, input_precision="tf32x3")
    target = first + targets[:, None, None]
    result = total.reshape(COLUMNS, BLOCK, MEMBERS)
    tl.store(d_right + row + target * CHANNELS, result, (target < width) & exists)
