"""Cost volumes over per-pixel hypotheses. The views are channels last, the volume in either layout.

Tiles are `[pixels, groups, channels of a group]`. A concatenation or a difference has one channel
in each group. A step takes REPEATS such tiles of channels, which share the work on coordinates.
"""

import triton
import triton.language as tl

from stereo_accel.kernels.disparity.sampled_volume import reference
from stereo_accel.kernels.runtime.launch import Tile, cdiv, tiles_of, triton_kernel
from stereo_accel.kernels.tiles.loads import load_without_conversion

SMALLEST_SQUARE = tl.constexpr(reference.SMALLEST_SQUARE)


def _channel_tile(GROUPS: int, SIZE: int, most: int, wanted: int) -> tuple[Tile, int]:
    """Blocks of about `wanted` channels, up to `most` channels in a step. Also a block's width."""
    members = triton.next_power_of_2(SIZE)
    block = min(max(wanted // members, 1), max(triton.next_power_of_2(GROUPS), 16 // members))
    blocks = cdiv(GROUPS, block)
    repeats = cdiv(blocks, cdiv(blocks, max(most // (block * members), 1)))
    return {"BLOCK": block, "MEMBERS": members, "REPEATS": repeats}, block * members


def _pixel_tiles(GROUPS: int, SIZE: int, KIND: str) -> list[Tile]:
    wanted = 64 if GROUPS * SIZE > 160 else 32
    repeats = (3, 1) if KIND == "cosine" else (5, 2)
    tiles = [_channel_tile(GROUPS, SIZE, count * wanted, wanted) for count in repeats]
    return [tile | {"PIXELS": 1024 // width, "num_warps": 4} for tile, width in tiles]


def _row_tiles(GROUPS: int, SIZE: int, KIND: str) -> list[Tile]:
    """Few columns waste fewer products on zeros, and many share the pixels that they read."""
    tile, width = _channel_tile(GROUPS, SIZE, 32 if KIND == "cosine" else 160, 32)
    shapes = [(32, 16 if width > 16 else 32, 2), (64, 16, 4)] if width <= 128 else [(16, 16, 8)]
    tiles = tiles_of(("COLUMNS", "PIXELS", "num_warps"), *shapes)
    return [tile | each | {"num_stages": 1} for each in tiles]


@triton.jit
def _channels(
    first: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    MEMBERS: tl.constexpr,
    REPEATS: tl.constexpr,
) -> tl.tuple:
    """REPEATS blocks from group `first` on: `(groups, channels, real groups, real channels)`."""
    blocks: tl.tuple = ()
    member = tl.arange(0, MEMBERS)[None, None, :]
    for i in tl.static_range(REPEATS):
        group = first + i * BLOCK + tl.arange(0, BLOCK)[None, :, None]
        exists = group < GROUPS if GROUPS % (BLOCK * REPEATS) else tl.full(group.shape, 1, tl.int1)
        blocks += ((group, group * SIZE + member, exists, exists & (member < SIZE)),)
    return blocks


@triton.jit
def _in_volume(
    image: tl.tensor,
    pixel: tl.tensor,
    depth: tl.tensor,
    area: tl.tensor,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tuple:
    """The pixels' offsets, the strides of levels and groups, and that of a concat's halves."""
    WIDE: tl.constexpr = 2 * GROUPS if KIND == "concat" else GROUPS
    if CHANNELS_LAST:
        return (image * depth * area + pixel) * WIDE, (area * WIDE, 1), GROUPS
    else:
        return image * WIDE * depth * area + pixel, (area, depth * area), GROUPS * area * depth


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
    exists: tl.tensor,
    column: tl.tensor,
    fraction: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Interpolate the right view, and give its slope. `row` points at the channels of column 0.

    A neighbour outside the row is read at the border and weighs 0, which is cheaper than a mask.
    """
    sample, slope = 0.0, 0.0
    for step in tl.static_range(2):
        x = column + step
        nearest = tl.where(x >= 0, tl.minimum(x, width - 1), 0.0)
        value = tl.load(row + nearest.to(tl.int32) * CHANNELS, exists, 0.0).to(tl.float32)
        real = tl.where(x == nearest, 1.0, 0.0)
        sample = sample + value * (real * fraction) if step else value * (real * (1 - fraction))
        slope = slope + value * real if step else value * -real
    return sample, slope


@triton.jit
def _inverse_length(sample: tl.tensor) -> tl.tensor:
    squares = tl.sum(sample * sample, 2, keep_dims=True)
    return tl.where(squares > SMALLEST_SQUARE, tl.rsqrt(tl.maximum(squares, SMALLEST_SQUARE)), 0.0)


@triton.jit
def _load_level(
    pixels: tl.tensor, stride: tl.tensor, live: tl.tensor, blocks: tl.tuple
) -> tl.tuple:
    """The volume's gradient at one level, for each block."""
    return [tl.load(pixels + each[0] * stride, live & each[2], 0.0) for each in blocks]


@triton.jit
def _differentiate(
    grad: tl.tensor, own: tl.tensor, sample: tl.tensor, SIZE: tl.constexpr, KIND: tl.constexpr
) -> tl.tuple:
    """The gradients of the left pixels and of the samples."""
    if KIND == "concat":
        return grad, grad
    elif KIND == "difference":
        return grad, -grad
    elif KIND == "correlation":
        return grad.to(tl.float32) * (1 / SIZE) * sample, grad.to(tl.float32) * (1 / SIZE) * own
    else:
        inverse = _inverse_length(sample)
        direction = sample * inverse
        cosine = tl.sum(own * direction, 2, keep_dims=True)
        return grad * direction, grad * inverse * (own - cosine * direction)


@triton_kernel(
    programs=lambda batch, area, PIXELS: batch * cdiv(area, PIXELS),
    candidates=_pixel_tiles,
    writes=("volume", "d_left", "d_disparities"),
)
def sampled_volume_pixels(
    left: tl.tensor,
    right: tl.tensor,
    disparities: tl.tensor,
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
    REPEATS: tl.constexpr,
    PIXELS: tl.constexpr,
    volume: "tl.tensor | None" = None,
    upstream: "tl.tensor | None" = None,
    d_left: "tl.tensor | None" = None,
    d_disparities: "tl.tensor | None" = None,
) -> None:
    """Walk over the hypotheses of a tile of left pixels.

    This fills `volume`, or, given `upstream`, the gradients that belong to those pixels.
    """
    CHANNELS: tl.constexpr = GROUPS * SIZE
    tiles = tl.cdiv(area, PIXELS).to(tl.int32)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = tl.program_id(0) % tiles * PIXELS + tl.arange(0, PIXELS)[:, None, None]
    at, stride, half = _in_volume(image, pixel, depth, area, GROUPS, KIND, CHANNELS_LAST)
    real, pixel = pixel < area, tl.minimum(pixel, area - 1).to(tl.int32)
    x, hypotheses = pixel % width, image * depth * area + pixel
    here = (image * area + pixel) * CHANNELS
    for first in range(0, GROUPS, BLOCK * REPEATS):
        blocks = _channels(first, GROUPS, SIZE, BLOCK, MEMBERS, REPEATS)
        owns = [tl.load(left + here + each[1], each[3], 0.0).to(tl.float32) for each in blocks]
        totals = [tl.zeros_like(own) for own in owns]
        upcoming = load_without_conversion(disparities + hypotheses)
        for level in range(depth):
            column, fraction, inside = _locate(upcoming, x, width, KIND)
            # Loading the next hypothesis early overlaps it with the loads that this one leads to.
            following = disparities + tl.minimum(level + 1, depth - 1) * area + hypotheses
            upcoming = load_without_conversion(following)
            plane, pull = at + level * stride[0], 0.0
            results: tl.tuple = ()
            if upstream is not None:
                grads = _load_level(upstream + plane, stride[1], real, blocks)
                if KIND == "concat":
                    halves = _load_level(upstream + plane + half, stride[1], real, blocks)
            for i in tl.static_range(REPEATS):
                own, block = owns[i], blocks[i]
                row = right + (here - x * CHANNELS) + block[1]
                sample, slope = _sample(row, block[3], column, fraction, width, CHANNELS)
                if upstream is None:
                    value = tl.where(inside, own, 0.0) if MASK_LEFT else own
                    if KIND == "difference":
                        value -= sample
                    elif KIND != "concat":
                        value = tl.sum(own * sample, 2, keep_dims=True)
                        value *= _inverse_length(sample) if KIND == "cosine" else 1 / SIZE
                    results += ((value, sample),)
                else:
                    to_left, to_sample = _differentiate(grads[i], own, sample, SIZE, KIND)
                    to_sample = halves[i] if KIND == "concat" else to_sample
                    to_left = tl.where(inside, to_left, 0.0) if MASK_LEFT else to_left
                    results += (totals[i] + to_left,)
                    pull += tl.sum(to_sample * slope, 2, keep_dims=True)
            if upstream is None:
                for i in tl.static_range(REPEATS):  # after all the loads, so that those overlap
                    target = volume + plane + blocks[i][0] * stride[1]
                    tl.store(target, results[i][0], real & blocks[i][2])
                    if KIND == "concat":
                        tl.store(target + half, results[i][1], real & blocks[i][2])
            else:
                totals = results
            if d_disparities is not None:
                pull = tl.sum(pull, 1, keep_dims=True)
                pull = tl.where(inside, pull, 0.0) if KIND == "cosine" else pull
                sums = d_disparities + level * area + hypotheses
                if GROUPS > BLOCK * REPEATS:
                    pull -= tl.load(sums, real & (first > 0), 0.0)
                    tl.debug_barrier()  # several threads read each sum, and one writes it
                tl.store(sums, -pull, real)
        if upstream is not None:
            for i in tl.static_range(REPEATS):
                tl.store(d_left + here + blocks[i][1], totals[i], real & blocks[i][3])
            tl.debug_barrier()  # the next step reads this one's sums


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
    batch: int, area: int, width: int, GROUPS: int, BLOCK: int, REPEATS: int, COLUMNS: int
) -> int:
    return batch * area // max(width, 1) * cdiv(width, COLUMNS) * cdiv(GROUPS, BLOCK * REPEATS)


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
    REPEATS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Sum the gradient of a tile of right pixels, without atomics.

    Interpolation is a product with a sparse matrix of weights. Each program builds its own rows of
    the transposed matrix in registers, and multiplies the samples' gradients by them.
    """
    CHANNELS: tl.constexpr = GROUPS * SIZE
    steps, tiles, height = tl.cdiv(GROUPS, BLOCK * REPEATS), tl.cdiv(width, COLUMNS), area // width
    step, tile = tl.program_id(0) % steps, tl.program_id(0) // steps
    line, first = (tile // tiles).to(tl.int64), tile % tiles * COLUMNS
    image, origin = line // height, line % height * width
    blocks = _channels(step * BLOCK * REPEATS, GROUPS, SIZE, BLOCK, MEMBERS, REPEATS)
    hypotheses, row = disparities + image * depth * area + origin, line * width * CHANNELS
    dtype: tl.constexpr = d_right.dtype.element_ty
    targets = tl.arange(0, COLUMNS)

    totals = [tl.zeros((COLUMNS, BLOCK * MEMBERS), tl.float32) for _ in blocks]
    start, stop = _sources(hypotheses, first - 1, first + COLUMNS, area, depth, width)
    for source in range(start, stop, PIXELS):
        across = source + tl.arange(0, PIXELS)
        x = across[:, None, None]
        owns = [
            tl.load(left + row + x * CHANNELS + each[1], (x < stop) & each[3], 0.0)
            for each in blocks
        ]
        at, stride, half = _in_volume(image, origin + x, depth, area, GROUPS, KIND, CHANNELS_LAST)
        pixels = upstream + at + (half if KIND == "concat" else 0)
        # Triton does not pipeline loads as narrow as these, so each level loads the next one's.
        grads = _load_level(pixels, stride[1], x < stop, blocks)
        upcoming = hypotheses + tl.minimum(across, stop - 1)
        disparity = load_without_conversion(upcoming)
        for level in range(depth):
            position = (across - first) - disparity
            if KIND == "cosine":
                column, fraction, _inside = _locate(disparity, across, width, KIND)
                position = (column - first) + fraction
                column, fraction = column[:, None, None], fraction[:, None, None]
            terms: tl.tuple = ()
            for i in tl.static_range(REPEATS):
                own = owns[i].to(tl.float32)
                sample = own
                if KIND == "cosine":
                    its = right + row + blocks[i][1]
                    sample = _sample(its, blocks[i][3], column, fraction, width, CHANNELS)[0]
                term = _differentiate(grads[i], own, sample, SIZE, KIND)[1]
                terms += (term.to(dtype).reshape(PIXELS, BLOCK * MEMBERS),)
            following = tl.minimum(level + 1, depth - 1)
            grads = _load_level(pixels + following * stride[0], stride[1], x < stop, blocks)
            disparity = load_without_conversion(upcoming + following * area)
            weights = tl.maximum(1 - tl.abs(position[None, :] - targets[:, None]), 0.0).to(dtype)
            updated: tl.tuple = ()
            for i in tl.static_range(REPEATS):
                updated += (tl.dot(weights, terms[i], totals[i], input_precision="tf32x3"),)
            totals = updated
    target = first + targets[:, None, None]
    for i in tl.static_range(REPEATS):
        pointers = d_right + row + target * CHANNELS + blocks[i][1]
        tl.store(
            pointers, totals[i].reshape(COLUMNS, BLOCK, MEMBERS), (target < width) & blocks[i][3]
        )
