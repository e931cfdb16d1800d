"""Triton functions on a tile of pixels, `[pixels, side(C)]`, from which fused kernels are built.

A tile is addressed by `at = (pixel indices, which of them are real)`. Channels past C are zero.
Matrices are `[out, in]`, as PyTorch keeps them, and biases are float32.

In a tensor-core product each thread holds scattered pairs of columns, so Triton passes a tile
through shared memory at every load and store. A tile with a GROUP avoids that: its columns hold
the channels in `tile_order`, which makes each thread's channels adjacent in memory. The matrices
that it meets have to be in the same order. Tensors in memory keep the ordinary order.
"""

import triton
import triton.language as tl

from stereo_accel.kernels.runtime.launch import side


@triton.jit
def pixel_tile(
    line: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr = 0,
) -> tl.tuple:
    """BLOCK pixels from `first` on, in one of several consecutive lines of `length` pixels.

    The third entry is the first pixel, from which the others' addresses are constant offsets. With
    a GROUP, the number of real pixels and a group's channels follow.
    """
    origin, along = line.to(tl.int64) * length + first, tl.arange(0, BLOCK)
    count = tl.minimum(length - first, BLOCK).to(tl.int32)
    at: tl.tuple = (origin + along.to(tl.int64), along < count, origin)
    if GROUP > 0:
        at += (count, tl.max_contiguous(tl.arange(0, GROUP), GROUP // 4))
    return at


@triton.jit
def tile_order(columns: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """The channel in each column. Thread t of four holds columns 2t and 2t + 1 of every eight."""
    if GROUP > 0:
        within = columns % 8 // 2 * (GROUP // 4) + columns % GROUP // 8 * 2 + columns % 2
        columns = columns // GROUP * GROUP + within
    return columns


@triton.jit
def _pointers(base: tl.tensor, at: tl.tuple, columns: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    if len(at) == 3:
        offsets = tl.arange(0, at[0].shape[0])[:, None] * STRIDE + columns[None, :]
        pointers = base + at[2] * STRIDE + offsets
    else:
        pointers = base + at[0].to(tl.int64)[:, None] * STRIDE + columns[None, :]
    return pointers


@triton.jit
def load_columns(
    base: tl.tensor, at: tl.tuple, columns: tl.tensor, C: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    return tl.load(_pointers(base, at, columns, STRIDE), at[1][:, None] & (columns < C)[None, :], 0)


@triton.jit
def store_columns(
    base: tl.tensor,
    at: tl.tuple,
    columns: tl.tensor,
    values: tl.tensor,
    C: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    pointers = _pointers(base, at, columns, STRIDE)
    tl.store(pointers, values, at[1][:, None] & (columns < C)[None, :])


@triton.jit
def _grouped(
    base: tl.tensor, at: tl.tuple, start: "tl.tensor | int", WIDTH: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Pointers and mask in a shape that Triton shares among threads as it does a product's result.

    That is `[groups, 2, pixels / 2, GROUP]`, as each thread has two rows that are 8 apart.
    """
    pairs = tl.arange(0, at[0].shape[0] // 2)[None, None, :, None]
    rows = pairs + pairs // 8 * 8 + 8 * tl.arange(0, 2)[None, :, None, None]
    groups = start + tl.arange(0, WIDTH // at[4].shape[0])[:, None, None, None] * at[4].shape[0]
    pointers = base + at[2] * C + (rows * C + at[4][None, None, None, :]) + groups
    return pointers, (rows < at[3]) & ((groups < C) | (side(C) == C))


@triton.jit
def load_chunk(
    base: tl.tensor, at: tl.tuple, start: "tl.tensor | int", WIDTH: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """WIDTH of a tile's columns, from `start` on."""
    if len(at) < 5:
        x = load_columns(base, at, start + tl.arange(0, WIDTH), C, C)
    else:
        BLOCK: tl.constexpr = at[0].shape[0]
        x = tl.load(*_grouped(base, at, start, WIDTH, C), 0)
        x = x.reshape(x.shape[0], 2, BLOCK // 16, 8, 4, x.shape[3] // 8, 2)
        x = x.permute(2, 1, 3, 0, 5, 4, 6).reshape(BLOCK, WIDTH)
    return x


@triton.jit
def store_chunk(
    base: tl.tensor, at: tl.tuple, start: "tl.tensor | int", x: tl.tensor, C: tl.constexpr
) -> None:
    if len(at) < 5:
        store_columns(base, at, start + tl.arange(0, x.shape[1]), x, C, C)
    else:
        pointers, mask = _grouped(base, at, start, x.shape[1], C)
        x = x.to(base.dtype.element_ty)
        x = x.reshape(x.shape[0] // 16, 2, 8, pointers.shape[0], pointers.shape[3] // 8, 4, 2)
        tl.store(pointers, x.permute(3, 1, 0, 2, 5, 4, 6).reshape(pointers.shape), mask)


@triton.jit
def load_tile(base: tl.tensor, at: tl.tuple, C: tl.constexpr) -> tl.tensor:
    return load_chunk(base, at, 0, side(C), C)


@triton.jit
def store_tile(base: tl.tensor, at: tl.tuple, values: tl.tensor, C: tl.constexpr) -> None:
    store_chunk(base, at, 0, values, C)


@triton.jit
def load_stream(stream: tl.tuple, at: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """A tile of a residual `Stream` in float32."""
    high, low = stream
    x = load_tile(high, at, C).to(tl.float32)
    if low is not None:
        SHIFT: tl.constexpr = 15 - high.dtype.element_ty.fp_mantissa_width
        # Half a step more, for the bits that were cut off below `low`.
        extra = load_tile(low, at, C).to(tl.int32)
        extra = (extra << SHIFT) + (1 << (SHIFT - 1))
        x = (x.to(tl.int32, bitcast=True) + extra).to(tl.float32, bitcast=True)
    return x


@triton.jit
def store_stream(stream: tl.tuple, at: tl.tuple, x: tl.tensor, C: tl.constexpr) -> None:
    """`low` takes the next 8 bits as they are: read as signed, they undo a rounding up."""
    high, low = stream
    if low is None:
        store_tile(high, at, x, C)
    else:
        SHIFT: tl.constexpr = 15 - high.dtype.element_ty.fp_mantissa_width
        bits = x.to(tl.int32, bitcast=True)
        # With its last bit set no value is a tie, which might round down.
        rounded = (bits | 1).to(tl.float32, bitcast=True).to(high.dtype.element_ty)
        if high.dtype.element_ty == tl.float16:  # an underflow has no rounding up to undo
            bits = tl.where(rounded == 0, 0, bits)
        store_tile(high, at, rounded, C)
        store_tile(low, at, (bits >> SHIFT).to(tl.int8), C)


@triton.jit
def blended(
    x: tl.tensor, gain: "tl.tensor | None", before: "tl.tuple | None", at: tl.tuple, C: tl.constexpr
) -> tl.tensor:
    """Scale the change from the stream `before`, if there is one, to `x` by `gain`."""
    if before is not None:
        start = load_stream(before, at, C)
        x = start + tl.load(gain) * (x - start)
    return x


@triton.jit
def centred(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    x -= (tl.sum(x, 1) / C)[:, None]
    if side(C) != C:
        x = tl.where(tl.arange(0, side(C))[None, :] < C, x, 0.0)
    return x


@triton.jit
def normalise(x: tl.tensor, C: tl.constexpr, EPS: tl.constexpr) -> tl.tuple:
    """LayerNorm without scale and shift, and each pixel's inverse deviation."""
    x = centred(x, C)
    inverse_deviation = tl.rsqrt(tl.sum(x * x, 1) / C + EPS)
    return x * inverse_deviation[:, None], inverse_deviation


@triton.jit
def normalise_backward(
    grad: tl.tensor, normal: tl.tensor, inverse_deviation: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    along, mean = tl.sum(grad * normal, 1) / C, tl.sum(grad, 1) / C
    grad = (grad - normal * along[:, None] - mean[:, None]) * inverse_deviation[:, None]
    if side(C) != C:
        grad = tl.where(tl.arange(0, side(C))[None, :] < C, grad, 0.0)
    return grad


@triton.jit
def load_matrix(
    base: tl.tensor, outs: tl.tensor, ins: tl.tensor, OUT: tl.constexpr, IN: tl.constexpr
) -> tl.tensor:
    inside = (outs < OUT)[:, None] & (ins < IN)[None, :]
    return tl.load(base + outs[:, None] * IN + ins[None, :], inside, 0.0)


@triton.jit
def load_vector(base: tl.tensor, columns: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(base + columns, columns < C, 0.0)[None, :]


@triton.jit
def linear(
    x: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    index: "tl.tensor | int",
    C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Apply layer `index` of a stack of C x C layers."""
    c = tl.arange(0, side(C))
    matrix = load_matrix(matrices + index * C * C, c, c, C, C)
    product = tl.dot(x.to(matrix.dtype), tl.trans(matrix), input_precision=PRECISION)
    return product + load_vector(biases + index * C, c, C)


@triton.jit
def _load_square(base: tl.tensor, outs: tl.tensor, ins: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`outs` and `ins` are a column and a row, or for the transpose a row and a column."""
    if side(C) == C:  # a mask would cost an instruction for every register that is loaded
        part = tl.load(base + (outs * C + ins))
    else:
        part = tl.load(base + (outs * C + ins), (outs < C) & (ins < C), 0.0)
    return part


@triton.jit
def find_layer(
    matrices: tl.tensor,
    biases: tl.tensor,
    index: "tl.tensor | int",
    C: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tuple:
    """The addresses of the matrix and bias of layer `index` in a stack of C x C layers.

    With WHOLE the matrix is loaded now, which hides the wait if it is used much later. It is loaded
    transposed, as before sm_90 a `tl.trans` would keep it in registers instead of shared memory.
    """
    matrix, c = matrices + index * C * C, tl.arange(0, side(C))
    if WHOLE:
        matrix = _load_square(matrix, c[None, :], c[:, None], C)
    return matrix, biases + index * C


@triton.jit
def matrix_part(
    layer: tl.tuple, outs: tl.tensor, ins: tl.tensor, C: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """A part of a layer's matrix, as `[outs, ins]` or transposed."""
    if len(layer[0].shape) > 0:
        matrix = layer[0] if TRANSPOSED else tl.trans(layer[0])
    elif TRANSPOSED:
        matrix = _load_square(layer[0], outs[None, :], ins[:, None], C)
    else:
        matrix = _load_square(layer[0], outs[:, None], ins[None, :], C)
    return matrix


@triton.jit
def some_outputs(
    x: tl.tensor, layer: tl.tuple, outs: tl.tensor, C: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """The channels `outs` of a layer's result."""
    matrix = matrix_part(layer, outs, tl.arange(0, side(C)), C, True)
    bias = load_vector(layer[1], outs, C)
    return tl.dot(x.to(matrix.dtype), matrix, input_precision=PRECISION) + bias


@triton.constexpr_function
def _doublings(small: int, large: int) -> int:
    return (large // small).bit_length() - 1


@triton.jit
def add_product(
    total: tl.tensor,
    x: tl.tensor,
    layer: tl.tuple,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
    BACKWARD: tl.constexpr = False,
) -> tl.tensor:
    """Add `x @ W.T`, or with BACKWARD `x @ W`, taking CHUNK columns of `x` at a time."""
    parts: tl.tuple = (x,)
    for _ in tl.static_range(_doublings(CHUNK, side(C))):
        halves: tl.tuple = ()
        for index in tl.static_range(len(parts)):
            pair = parts[index].reshape(x.shape[0], 2, parts[index].shape[1] // 2)
            first, second = tl.split(pair.permute(0, 2, 1))
            halves += (first, second)
        parts = halves
    for index in tl.static_range((C + CHUNK - 1) // CHUNK):
        some, every = index * CHUNK + tl.arange(0, CHUNK), tl.arange(0, side(C))
        outs, ins = (some, every) if BACKWARD else (every, some)
        matrix = matrix_part(layer, outs, ins, C, not BACKWARD)
        total = tl.dot(parts[index], matrix, total, input_precision=PRECISION)
    return total


@triton.jit
def store_projections(
    x: tl.tensor,
    layers: tl.tuple,
    planes: tl.tensor,
    pixels: "tl.tensor | int",
    at: tl.tuple,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr = None,
) -> None:
    """Apply each of `layers` into its plane of `[len(layers), pixels, C]`."""
    x = x.to(planes.dtype.element_ty)
    for start in tl.range(0, C, CHUNK, num_stages=STAGES):
        outs = start + tl.arange(0, CHUNK)
        for plane in tl.static_range(len(layers)):
            projected = some_outputs(x, layers[plane], outs, C, PRECISION)
            store_chunk(planes + plane * tl.cast(pixels, tl.int64) * C, at, start, projected, C)


@triton.jit
def add_outer_products(
    totals: tl.tuple, grad: tl.tensor, x: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    """Add a tile to a layer's weight and bias gradients.

    The bias is summed as a product with ones, which stays on the tensor cores and needs no
    exchange between warps. All 16 of its columns hold the same sum.
    """
    grad, ones = tl.trans(grad), tl.full((x.shape[0], 16), 1.0, x.dtype)
    return (
        tl.dot(grad, x, totals[0], input_precision=PRECISION),
        tl.dot(grad, ones, totals[1], input_precision=PRECISION),
    )


@triton.jit
def no_outer_products(OUT: tl.constexpr, IN: tl.constexpr) -> tl.tuple:
    return tl.full((OUT, IN), 0.0, tl.float32), tl.full((OUT, 16), 0.0, tl.float32)


@triton.jit
def store_outer_products(
    layer: tl.tensor,
    totals: tl.tuple,
    outs: tl.tensor,
    ins: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
) -> None:
    """Store into a layer's gradient: its `[OUT, IN]` matrix, followed by its bias."""
    store_columns(layer, (outs, outs < OUT), ins, totals[0], IN, IN)
    tl.store(layer + OUT * IN + outs, tl.sum(totals[1], 1) / 16, outs < OUT)
