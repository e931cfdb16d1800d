"""A 3x3 or 3x3x3 convolution for channels-last tensors with few channels.

A program keeps the filters of 32 output channels in shared memory, and marches along the first
spatial axis. Each plane that it reads contributes to three output planes. An image is treated as a
volume whose planes are its rows, each one column wide.

Inputs go from the L1 cache straight into the registers that the tensor cores read. Each thread
loads 8 neighbouring channels of two pixels, one above the other, which is exactly its share of a
tensor-core operand. So the reshapes and permutations here only rename registers, and the filters'
channels are reordered to match.
"""

import functools

import triton
import triton.language as tl

from stereo_accel.kernels.runtime.launch import cdiv, tiles_of, triton_kernel
from stereo_accel.kernels.tiles.epilogue import activate, activation_gradient, fold, has_bit


@triton.jit
def _interleave(tile: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Deal out each 32 columns to four threads `RUN` at a time, as a tensor core holds them."""
    return tile.reshape(tile.shape[0], 4, 8 // RUN, RUN).permute(0, 2, 1, 3).reshape(tile.shape)


@triton.jit
def _source_column(column: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Where `_interleave` takes `column` from."""
    return column // RUN % 4 * 8 + column // (4 * RUN) * RUN + column % RUN


@triton.jit
def _concatenate(tiles: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """`COUNT` tiles of 32 columns, side by side. `COUNT` is a power of two."""
    if COUNT == 1:
        return tiles[FIRST]
    else:
        left = _concatenate(tiles, FIRST, COUNT // 2)
        both = tl.join(left, _concatenate(tiles, FIRST + COUNT // 2, COUNT // 2))
        return both.permute(0, 2, 1).reshape(left.shape[0], 32 * COUNT)


@triton.jit
def _load_filters(
    weight: tl.tensor,
    output: tl.tensor,
    dtype: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ACROSS: tl.constexpr,
    RUN: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> tl.tuple:
    """For each of three planes, its `[taps * inputs, 32]` filters, split as by `_as_operands`."""
    TILES: tl.constexpr = (IN + 31) // 32 * 3 * ACROSS
    SPLIT: tl.constexpr = triton.next_power_of_2(TILES) // 2
    DOWN: tl.constexpr = 1 if BACKWARD else 2  # two channels are neighbours in memory
    ALONG: tl.constexpr = 2 // DOWN
    planes = ()  # type: tl.tuple
    for plane in tl.static_range(3):
        parts = ()  # type: tl.tuple
        for last in tl.static_range(2):
            index = tl.arange(last * 32 * SPLIT, 32 * (TILES if last else SPLIT))[:, None]
            source = index // (32 * 3 * ACROSS) * 32 + _source_column(index % 32, RUN)
            tap = (plane * 3 + index // 32 % 3) * ACROSS + index // 96 % ACROSS
            if BACKWARD:  # swaps inputs with outputs, and mirrors the taps
                at = ((source + 1) * (9 * ACROSS) - 1 - tap) * OUT + output
            else:
                at = (output * (9 * ACROSS) + tap) * IN + source
            live = tl.max_constancy((source < IN) & (output < OUT), [DOWN, ALONG])
            at = tl.max_contiguous(tl.multiple_of(at, [DOWN, ALONG]), [DOWN, ALONG])
            parts += (tl.load(weight + at, live, 0.0).to(dtype),)
        planes += (parts,)
    return planes


@triton.jit
def _load_window(
    words: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    IN: tl.constexpr,
    ACROSS: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tuple:
    """The 4 x `ACROSS` pixels around each pair, as tiles of 16 words of two channels."""
    tiles = ()  # type: tl.tuple
    for first in tl.static_range(0, IN // 2, 16):
        for step in tl.static_range(4 * ACROSS):
            live = inside & (1 << step) != 0
            if first + 16 > IN // 2:
                live &= first + tl.arange(0, 16)[None, :] < IN // 2
            row = words + (step % 4 - 1) * DILATION * (IN // 2) * (width if ACROSS > 1 else 1)
            beside = (step // 4 - ACROSS // 2) * DILATION * (IN // 2)
            tiles += (tl.load(row + (beside + first), live, 0),)
    return tiles


@triton.jit
def _as_operands(
    window: tl.tuple, nothing: tl.tensor, dtype: tl.constexpr, RUN: tl.constexpr
) -> tl.tuple:
    """`[pixels, taps * inputs]`, split in two because a tile's sides must be powers of two.

    `nothing` is a zero that the compiler cannot see. Combining the words with it copies them, which
    frees their registers for the next plane's loads.
    """
    PAIRS: tl.constexpr = window[0].shape[0]
    SPLIT: tl.constexpr = triton.next_power_of_2(len(window) // 4 * 3) // 2
    taps = ()  # type: tl.tuple
    for row in tl.static_range(len(window)):
        if row % 4 < 3:
            words = tl.join(window[row], window[row + 1]).reshape(PAIRS // 8, 8, 16, 2)
            words = words.permute(0, 3, 1, 2).reshape(2 * PAIRS, 16) | nothing
            values = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).reshape(2 * PAIRS, 32)
            taps += (_interleave(values.to(dtype, bitcast=True), RUN),)
    return _concatenate(taps, 0, SPLIT), _concatenate(taps, SPLIT, len(taps) - SPLIT)


@triton.jit
def _accumulate(total: tl.tensor, inputs: tl.tuple, filters: tl.tuple) -> tl.tensor:
    return tl.dot(inputs[1], filters[1], tl.dot(inputs[0], filters[0], total))


def _tiles(ACROSS: int, arch: int) -> list[dict[str, int]]:
    """Cards with 100 KB of shared memory hold one program's 3D filters, so that has more warps."""
    run = 2 if arch == 90 else 4  # as Triton lays out the operands for each kind of tensor core
    tiles = tiles_of(("PAIRS", "RUN", "num_warps", "num_stages"), (32, run, 4, 1), (64, run, 8, 1))
    return tiles if ACROSS == 1 or arch in (80, 90, 100) else tiles[::-1]


@functools.lru_cache(1024)
def count_marches(tiles: int, planes: int, programs: int) -> int:
    """Into how many pieces to cut the depth, so that the busiest program finishes soonest.

    Starting a piece costs about as much as two planes.
    """
    counts = range(1, max(min(planes, programs), 1) + 1)
    return min(counts, key=lambda n: cdiv(tiles * n, programs) * (cdiv(planes, n) + 2))


def _schedule(
    images: int,
    depth: int,
    height: int,
    width: int,
    parts: int,
    ACROSS: int,
    DILATION: int,
    PAIRS: int,
) -> dict[str, int]:
    columns = 8 if ACROSS > 1 else 1
    pair_rows = cdiv(height, 2 * DILATION) * DILATION
    tiles = cdiv(images * pair_rows * cdiv(width, columns) * columns, PAIRS)
    marches = count_marches(tiles * DILATION, cdiv(depth, DILATION), parts)
    return {"pair_rows": pair_rows, "tiles": tiles, "marches": marches}


@triton_kernel(
    programs=lambda views, parts, OUT: views * parts * cdiv(OUT, 32),
    candidates=_tiles,
    derived=_schedule,
    writes=("out",),
    sums=("partial",),
)
def march(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    norm: "tl.tuple | None",
    eps: float,
    add: "tl.tensor | None",
    slope: tl.constexpr,
    ceiling: tl.constexpr,
    views: int,
    images: int,
    depth: int,
    height: int,
    width: int,
    parts: int,
    pair_rows: int,
    tiles: int,
    marches: int,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    ACROSS: tl.constexpr,
    DILATION: tl.constexpr,
    PAIRS: tl.constexpr,
    RUN: tl.constexpr,
    BACKWARD: tl.constexpr,
    add_bits: "tl.tensor | None" = None,
    add_slope: tl.constexpr = 1.0,
    partial: "tl.tensor | None" = None,
) -> None:
    """`ACROSS` is the number of taps along the width: 3 in a volume, and 1 in an image.

    `parts` programs share each view's `images`. `partial` receives their sums of the result and of
    its square, for batch norm. In the backward pass, `add` is a gradient that first passes through
    the ReLU of `add_bits` and `add_slope`. Each pixel has one word of bits, so `OUT` is 32.
    """
    COLUMNS: tl.constexpr = 8 if ACROSS > 1 else 1
    dtype: tl.constexpr = x.dtype.element_ty
    index, block = tl.program_id(0) // tl.cdiv(OUT, 32), tl.program_id(0) % tl.cdiv(OUT, 32)
    lane = tl.arange(0, 32)[None, :]
    channel, output = block * 32 + lane, block * 32 + _source_column(lane, 2)
    front, middle, back = _load_filters(weight, output, dtype, IN, OUT, ACROSS, RUN, BACKWARD)
    scale, shift = fold(norm, eps, channel, channel < OUT)
    area = tl.cast(height, tl.int64) * width
    stride = area * DILATION  # planes that are congruent modulo the dilation form one convolution
    nothing = marches >> 31
    total, squares = tl.zeros((PAIRS, 32), tl.float32), tl.zeros((PAIRS, 32), tl.float32)

    # Hoisted out of either loop, the filters' addresses would take a hundred registers.
    for job in tl.range(index // views, tiles * DILATION * marches, parts, disable_licm=True):
        phase, part = job // tiles % DILATION, job // tiles // DILATION
        planes = tl.cdiv(depth - phase, DILATION)
        first, stop = part * planes // marches, (part + 1) * planes // marches

        # Pairs are numbered down strips of `COLUMNS` columns, and on from image to image.
        pair = job % tiles * PAIRS + tl.arange(0, PAIRS)[:, None]
        strip, row = pair // COLUMNS // pair_rows, pair // COLUMNS % pair_rows
        image, column = strip // tl.cdiv(width, COLUMNS), strip % tl.cdiv(width, COLUMNS)
        column = column * COLUMNS + pair % COLUMNS
        row += row // DILATION * DILATION  # of a pair's upper pixel; the lower is `DILATION` below
        inside = tl.zeros_like(pair)  # a bit for each pixel of the pair's window
        for step in tl.static_range(4 * ACROSS):
            r, c = row + (step % 4 - 1) * DILATION, column + (step // 4 - ACROSS // 2) * DILATION
            within = (image < images) & (r >= 0) & (r < height) & (c >= 0) & (c < width)
            inside |= tl.where(within, 1 << step, 0)
        upper = ((index % views * images + image).to(tl.int64) * depth + phase) * area
        upper += row.to(tl.int64) * width + column
        below = tl.arange(0, 2)[:, None, None] * DILATION
        exists = (image < images) & (row + below < height) & (column < width)

        words = x.to(tl.pointer_type(tl.int32)) + (upper + (first - 1) * stride) * (IN // 2)
        words += tl.arange(0, 16)[None, :]
        window = _load_window(words, tl.where(first > 0, inside, 0), width, IN, ACROSS, DILATION)
        inputs = _as_operands(window, nothing, dtype, RUN)
        zero = tl.zeros((2 * PAIRS, 32), tl.float32)
        words += stride * (IN // 2)
        window = _load_window(words, tl.where(first < stop, inside, 0), width, IN, ACROSS, DILATION)
        previous, current = tl.zeros_like(zero), _accumulate(zero, inputs, front)
        for d in tl.range(first, stop + 1, disable_licm=True):
            inputs = _as_operands(window, nothing, dtype, RUN)
            words += stride * (IN // 2)
            wanted = tl.where(d < tl.minimum(planes - 1, stop), inside, 0)
            window = _load_window(words, wanted, width, IN, ACROSS, DILATION)
            pixel = upper + below * width + (d - 1) * stride
            at, done = pixel * OUT + channel, exists & (d > first)
            if add is not None:  # loaded first, so that the products hide the wait
                added = tl.load(add + at, done & (channel < OUT), 0.0).to(tl.float32)
            if add_bits is not None:
                word = tl.load(add_bits + pixel, done, 0)
                added = activation_gradient(added, has_bit(word, lane), add_slope)

            # Storing before the other products keeps the assembler from delaying the loads.
            result = _interleave(_accumulate(previous, inputs, back), 2)
            result = result.reshape(PAIRS // 8, 2, 8, 32).permute(1, 0, 2, 3).reshape(at.shape)
            if norm is not None:
                result = result * scale + shift
            if add is not None:
                result += added
            result = activate(result, slope, ceiling).to(dtype)
            tl.store(out + at, result, done & (channel < OUT))
            if partial is not None:
                result = tl.where(done, result.to(tl.float32), 0.0)
                total, squares = total + tl.sum(result, 0), squares + tl.sum(result * result, 0)
            # Adding zero copies a sum after its product has ended, and not while that is running.
            previous = _accumulate(current, inputs, middle) + 0.0
            current = _accumulate(zero, inputs, front) + 0.0

    if partial is not None:
        partial += index * 2 * OUT + channel
        tl.store(partial, tl.sum(total, 0, keep_dims=True), channel < OUT)
        tl.store(partial + OUT, tl.sum(squares, 0, keep_dims=True), channel < OUT)


@triton_kernel(
    programs=lambda parts: parts,
    candidates=tiles_of(("PIXELS", "num_warps", "num_stages"), (64, 8, 4), (32, 8, 6)),
    derived=lambda lines, depth, width, parts, PIXELS: {
        "marches": count_marches(lines * cdiv(width, PIXELS), depth, parts)
    },
    sums=("partial",),
)
def weight_gradient(
    partial: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    lines: int,
    marches: int,
    depth: int,
    height: int,
    width: int,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    DILATION: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """Each program's share of a 3D weight's gradient, as `[OUT, 27, IN]`.

    The input is shifted across planes and `grad` within its plane, so 3 + 9 tiles serve 27 taps.
    A fourth, empty plane makes the input's side a power of two.
    """
    plane, source = tl.arange(0, 128) // 32, tl.arange(0, 128) % 32
    indices = tl.arange(0, 256), tl.arange(256, 288)
    totals = tl.zeros((128, 256), tl.float32), tl.zeros((128, 32), tl.float32)
    near, across = tl.arange(0, PIXELS)[:, None], tl.cdiv(width, PIXELS)
    area, tiles = tl.cast(height, tl.int64) * width, lines * across
    for job in range(tl.program_id(0), tiles * marches, tl.num_programs(0)):
        line, left, part = job % tiles // across, job % across * PIXELS, job // tiles
        row = line % height
        corner = (line // height).to(tl.int64) * depth * area + row.to(tl.int64) * width + left
        inputs = x + (corner + (plane - 1) * DILATION * area) * IN + source
        used = (plane < 3) & (source < IN) & (near < width - left)
        grads, inside = (), ()  # type: tl.tuple, tl.tuple
        for each in tl.static_range(2):
            tap, output = indices[each] // 32, indices[each] % 32
            down, right = (1 - tap // 3) * DILATION, (1 - tap % 3) * DILATION
            grads += (grad + (corner + down * width + right) * OUT + output,)
            exists = (output < OUT) & (row + down >= 0) & (row + down < height)
            inside += (exists & (left + right + near >= 0) & (left + right + near < width),)
        for d in range(part * depth // marches, (part + 1) * depth // marches):
            read = d + (plane - 1) * DILATION
            live = used & (read >= 0) & (read < depth)
            tile = tl.load(inputs + d * area * IN + near * IN, live, 0.0).T
            most = tl.load(grads[0] + d * area * OUT + near * OUT, inside[0], 0.0)
            last = tl.load(grads[1] + d * area * OUT + near * OUT, inside[1], 0.0)
            totals = tl.dot(tile, most, totals[0]), tl.dot(tile, last, totals[1])
    partial += tl.program_id(0) * (OUT * 27 * IN) + (plane * 9 * IN + source)[:, None]
    for each in tl.static_range(2):
        tap, output = indices[each] // 32, indices[each] % 32
        live = ((plane < 3) & (source < IN))[:, None] & (output < OUT)
        tl.store(partial + (output * 27 + tap) * IN, totals[each], live)
