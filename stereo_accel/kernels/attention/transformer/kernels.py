"""The fused kernels of MarsSQE's attention block, on dense `[B, H, W, C]` tensors.

Patches are read in place, and the MLP's hidden layer stays in registers in both passes. `normal` is
the input after a LayerNorm with no scale and shift, and `average` is attention's output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.attention import passes as attention
from stereo_accel.kernels.attention.transformer import folding, shapes
from stereo_accel.kernels.attention.transformer.folding import EXPANSION, NARROW, OUT, QUERY, WIDEN
from stereo_accel.kernels.pointwise.kernels import (
    Stream,
    partial_layer_gradients,
    project,
    project_backward,
    split_pixels,
)
from stereo_accel.kernels.runtime.card import card_of
from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, side, tiles_of, triton_kernel
from stereo_accel.kernels.runtime.precision import dot_precision
from stereo_accel.kernels.runtime.recording import recorded
from stereo_accel.kernels.tiles.attention import (
    attend,
    find_tile,
    store_attention_gradient,
    token_tile,
)
from stereo_accel.kernels.tiles.pointwise import (
    find_layer,
    load_matrix,
    load_tile,
    load_vector,
    no_outer_products,
    normalise,
    normalise_backward,
    pixel_tile,
    some_outputs,
    store_columns,
    store_outer_products,
    store_tile,
)

EPS = tl.constexpr(shapes.EPS)
RUN_MULTIPLE = 64  # every tile of `_mlp_gradients` divides it
MLP_TILE = ("BLOCK", "CHUNK", "num_warps", "num_stages")


@recorded
def forward(
    x: Tensor,
    normal: Tensor | None,
    parameters: list[Tensor],
    patch: int,
    cross: bool,
    dtype: torch.dtype,
    followed: bool,
    training: bool,
) -> list[Tensor]:
    x, precision = x.contiguous(), dot_precision(dtype)
    batch, height, width, channels = x.shape
    matrices, biases = folding.fold(parameters, dtype)
    if normal is None:
        normal = x.new_empty(x.shape, dtype=dtype)
        project(x, shapes.EPS, precision, normal=normal)
    out = x.new_empty(x.shape)
    normal_out = x.new_empty(x.shape, dtype=dtype) if followed else None
    average = x.new_empty(x.shape, dtype=dtype) if training else None
    logsumexp = x.new_empty(x.shape[:3], dtype=torch.float32) if training else None
    _forward(
        x=x, normal=normal, matrices=matrices, biases=biases, out=out, normal_out=normal_out,
        average_out=average, logsumexp=logsumexp,
        height=height, width=width, half=batch // 2 * height * width,
        C=channels, PATCH=patch, VIEWS=1 + cross, PRECISION=precision,
    )  # fmt: skip
    kept = [matrices, biases, average, logsumexp] if training else []
    return [tensor for tensor in (out, normal_out, *kept) if tensor is not None]


@recorded
def backward(
    grad: Tensor, x: Tensor, parameters: list[Tensor], kept: list[Tensor], patch: int, cross: bool
) -> list[Tensor]:
    grad, x = grad.contiguous(), x.contiguous()
    matrices, biases, average, logsumexp = kept
    channels = x.shape[3]
    pixels, precision = x.numel() // channels, dot_precision(average.dtype)
    d_x, scratch = x.new_empty(x.shape), average.new_empty((7, *x.shape))
    normal, d_query, d_y, query, normal2, d_average, d_normal = scratch.unbind()
    delta = torch.empty_like(logsumexp)
    _backward_to_attention(
        x=x, average=average, grad=grad, matrices=matrices, biases=biases, normal_out=normal,
        query_out=query, normal2_out=normal2, d_y=d_y, d_average=d_average, delta=delta,
        pixels=pixels, C=channels, PRECISION=precision,
    )  # fmt: skip

    hidden = shapes.EXPANSION * channels
    resident = 3 if card_of(x.device).arch == 90 and channels <= 64 else 2
    runs, run = split_pixels(pixels, RUN_MULTIPLE, cdiv(hidden, 64), x.device, resident)
    partial = biases.new_empty((runs, 2 * hidden * channels + hidden + channels))
    _mlp_gradients(
        normal2=normal2, grad=grad, matrices=matrices, biases=biases, partial=partial,
        pixels=pixels, run=run, C=channels, PRECISION=precision,
    )  # fmt: skip

    pattern = attention.Pattern(channels**-0.5, patch)
    fields, keys = (query, d_average, logsumexp, delta, d_query), (normal, d_normal)
    views = zip(*[t.chunk(2) for t in fields], strict=True) if cross else [fields]
    others = zip(*[t.chunk(2)[::-1] for t in keys], strict=True) if cross else [keys]
    for (own_query, *softmax), (key, d_key) in zip(views, others, strict=True):
        own, other = attention.Side(own_query, None, *softmax), attention.Side(key, d_scored=d_key)
        attention.backward(own, other, pattern)
        attention.backward(other, own, pattern)
    project_backward(
        x, matrices, d_query[None], Stream(d_y), Stream(d_x), shapes.EPS, precision,
        d_normal=d_normal,
    )  # fmt: skip
    runs, _ = split_pixels(pixels, RUN_MULTIPLE, 2, x.device)
    d_layers = biases.new_empty((runs, 1, 2, channels + 1, channels))
    partial_layer_gradients((d_query, d_y), (normal, average), d_layers, precision)
    return [d_x, *folding.unfold(d_layers.sum((0, 1)), partial.sum(0), parameters)]


@triton.jit
def _gelu(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """GELU and its derivative, for a result that will be rounded to `dtype`.

    The normal distribution's tail is 2 to the power of a polynomial in |x|, which takes a third of
    the instructions of `erf`. Each polynomial is a minimax fit. Before rounding, the absolute
    error is at most 1.4e-4 for bfloat16, 7e-7 for float16, and 2.1e-8 for float32.
    """
    a = tl.abs(x)
    if dtype == tl.bfloat16:
        p = (-0.03000567 * a - 0.48125015) * a - 1.1454323
    elif dtype == tl.float16:
        p = (((-5.0288515e-4 * a + 7.3007543e-3) * a - 0.052388192) * a - 0.4593681) * a - 1.1510702
    else:
        p = ((-2.3350472e-6 * a + 3.3738833e-5) * a - 1.612979e-4) * a - 1.9169564e-4
        p = (((p * a + 7.1268575e-3) * a - 0.05253361) * a - 0.45919828) * a - 1.151106
    tail = tl.exp2(p * a - 1)
    density = tl.exp2(-0.7213475204444817 * x * x - 1.3257480647361595)
    slope_on_the_left = tail - a * density
    return tl.maximum(x, 0.0) - a * tail, tl.where(x > 0, 1 - slope_on_the_left, slope_on_the_left)


@triton.jit
def _load_mlp(matrices: tl.tensor, hidden: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The MLP's two matrices, for some of its hidden channels."""
    c = tl.arange(0, side(C))
    widen = load_matrix(matrices + WIDEN * C * C, hidden, c, EXPANSION * C, C)
    return widen, load_matrix(matrices + NARROW * C * C, c, hidden, C, EXPANSION * C)


@triton.jit
def _load_hidden_bias(biases: tl.tensor, hidden: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Loops call this a step early, as Triton does not pipeline so small a load."""
    return load_vector(biases + WIDEN * C, hidden, EXPANSION * C)


def _forward_tiles(normal: Tensor, C: int, PATCH: int, arch: int) -> list[Tile]:
    names = ("BLOCK", "KEYS", "CHUNK", "num_warps", "num_stages")
    if normal.element_size() == 4:
        rows = [(32, 32, 32, 4, 2), (64, 32, 32, 4, 2)] if C <= 64 else [(16, 32, 32, 4, 1)]
        return tiles_of(names, *rows)
    if C > 64:
        return tiles_of(names, (64, 32, 32, 4, 2), (128, 64, 32, 8, 2))
    short, tall, few_warps = tiles_of(
        names, (64, 32, 32, 4, 3), (128, 32, 32, 8, 3), (128, 32, 16 if PATCH else 32, 4, 3)
    )
    short["maxnreg"], tall["maxnreg"] = 168, 128  # for 12 or 16 warps on a multiprocessor
    if arch == 90:
        return [tall, short | {"KEYS": 64}]
    return [short, few_warps] if PATCH and arch != 80 else [few_warps, short]


@triton_kernel(
    candidates=_forward_tiles,
    programs=lambda x, PATCH, BLOCK: attention.count_tiles(x.shape, PATCH, BLOCK),
    writes=("out", "normal_out", "average_out", "logsumexp"),
)
def _forward(
    x: tl.tensor,
    normal: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    normal_out: "tl.tensor | None",
    average_out: "tl.tensor | None",
    logsumexp: "Unaligned",
    height: int,
    width: int,
    half: tl.int64,
    C: tl.constexpr,
    PATCH: tl.constexpr,
    VIEWS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    origin, span, first, view = find_tile(height, width, VIEWS, PATCH, BLOCK)
    base, offsets, real, _ = token_tile(origin + view * half, span, first, PATCH, BLOCK)
    at = (offsets, real)
    dtype = normal.dtype.element_ty
    c, hidden = tl.arange(0, side(C)), tl.arange(0, CHUNK)
    to_query = find_layer(matrices, biases, QUERY, C, False)
    to_out = find_layer(matrices, biases, OUT, C, False)
    query = some_outputs(load_tile(normal + base * C, at, C), to_query, c, C, PRECISION)
    average, normaliser = attend(
        query.to(dtype), normal, None, origin + (VIEWS - 1 - view) * half, span, first,
        C**-0.5, C, PATCH, KEYS, PRECISION, C, C, C,
    )  # fmt: skip
    if average_out is not None:
        store_tile(average_out + base * C, at, average, C)
        tl.store(logsumexp + base + offsets, normaliser, real)
    residual, bias = load_tile(x + base * C, at, C), _load_hidden_bias(biases, hidden, C)
    y = some_outputs(average, to_out, c, C, PRECISION) + residual
    normal2 = normalise(y, C, EPS)[0].to(dtype)
    y += load_vector(biases + NARROW * C, c, C)
    for start in range(0, EXPANSION * C, CHUNK):
        widen, narrow = _load_mlp(matrices, start + hidden, C)
        widened = tl.dot(normal2, widen.T, None, PRECISION) + bias
        bias = _load_hidden_bias(biases, start + CHUNK + hidden, C)
        y = tl.dot(_gelu(widened, dtype)[0].to(dtype), narrow.T, y, PRECISION)
    y = y.to(out.dtype.element_ty)
    store_tile(out + base * C, at, y, C)
    if normal_out is not None:  # normalise the rounded `y`, as the backward pass will
        store_tile(normal_out + base * C, at, normalise(y.to(tl.float32), C, EPS)[0], C)


def _backward_tiles(average: Tensor, C: int, arch: int) -> list[Tile]:
    """Where registers allow, a warp owns 16 pixels, and chained products stay within it."""
    if average.element_size() == 4:
        return tiles_of(MLP_TILE, (16, 32, 4, 1), (32, 32, 4, 1))
    if C > 64:
        return tiles_of(MLP_TILE, (32, 32, 4, 2), (128, 32, 8, 2))
    tiles = tiles_of(MLP_TILE, (64, 32, 4, 3), (64, 64, 4, 2))
    return [tiles[0] | {"maxnreg": 168}, *tiles] if arch == 90 else tiles


@triton_kernel(
    candidates=_backward_tiles,
    programs=lambda pixels, BLOCK: cdiv(pixels, BLOCK),
    writes=("normal_out", "query_out", "normal2_out", "d_y", "d_average", "delta"),
)
def _backward_to_attention(
    x: tl.tensor,
    average: tl.tensor,
    grad: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    normal_out: tl.tensor,
    query_out: tl.tensor,
    normal2_out: tl.tensor,
    d_y: tl.tensor,
    d_average: tl.tensor,
    delta: "Unaligned",
    pixels: tl.int64,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Recompute everything but attention, and go back through the MLP and the output projection."""
    at = pixel_tile(tl.program_id(0) * 0, tl.program_id(0).to(tl.int64) * BLOCK, pixels, BLOCK)
    dtype = average.dtype.element_ty
    c, hidden = tl.arange(0, side(C)), tl.arange(0, CHUNK)
    # Loads come first, as the compiler cannot move one ahead of a store.
    y, attended = load_tile(x, at, C).to(tl.float32), load_tile(average, at, C)
    d_out, bias = load_tile(grad, at, C).to(dtype), _load_hidden_bias(biases, hidden, C)
    SMALL: tl.constexpr = C <= 64 and dtype != tl.float32  # larger matrices are loaded when used
    to_query = find_layer(matrices, biases, QUERY, C, SMALL)
    to_out = find_layer(matrices, biases, OUT, C, SMALL)
    normal = normalise(y, C, EPS)[0].to(dtype)
    store_tile(normal_out, at, normal, C)
    store_tile(query_out, at, some_outputs(normal, to_query, c, C, PRECISION), C)
    y += some_outputs(attended, to_out, c, C, PRECISION)
    normal2, inverse_deviation = normalise(y, C, EPS)
    normal2 = normal2.to(dtype)
    store_tile(normal2_out, at, normal2, C)

    d_normal2 = tl.full((BLOCK, side(C)), 0.0, tl.float32)
    for start in range(0, EXPANSION * C, CHUNK):
        widen, narrow = _load_mlp(matrices, start + hidden, C)
        widened = tl.dot(normal2, widen.T, None, PRECISION) + bias
        bias = _load_hidden_bias(biases, start + CHUNK + hidden, C)
        d_hidden = tl.dot(d_out, narrow, None, PRECISION) * _gelu(widened, dtype)[1]
        d_normal2 = tl.dot(d_hidden.to(dtype), widen, d_normal2, PRECISION)
    d, attended = load_tile(grad, at, C), load_tile(average, at, C)
    matrix = load_matrix(matrices + OUT * C * C, c, c, C, C)
    d += normalise_backward(d_normal2, normal2, inverse_deviation, C)
    store_tile(d_y, at, d, C)
    d = tl.dot(d.to(dtype), matrix, None, PRECISION)
    store_attention_gradient(d, attended, d_average, delta, at, C)


def _gradient_tiles(normal2: Tensor, C: int, arch: int) -> list[Tile]:
    if normal2.element_size() == 4:
        rows = [(16, 16, 4, 1), (16, 32, 4, 1)] if C <= 64 else [(16, 16, 8, 1)]
        return tiles_of(MLP_TILE, *rows)
    if C > 64:
        return tiles_of(MLP_TILE, (32, 32, 8, 2), (64, 32, 8, 2))
    short, tall = tiles_of(MLP_TILE, (32, 64, 4, 3), (64, 64, 4, 3))
    return [short | {"maxnreg": 168}, tall] if arch == 90 else [short, short | {"BLOCK": 16}]


@triton_kernel(
    candidates=_gradient_tiles,
    programs=lambda pixels, run, C, CHUNK: cdiv(pixels, run) * cdiv(shapes.EXPANSION * C, CHUNK),
    sums=("partial",),
)
def _mlp_gradients(
    normal2: tl.tensor,
    grad: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    partial: tl.tensor,
    pixels: tl.int64,
    run: tl.int64,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Both MLP layers' gradients for one chunk of hidden channels, over one run of pixels.

    The hidden layer is computed transposed, as `[CHUNK, BLOCK]`. It is then the left operand of
    both weight gradients' products, and never leaves the registers.
    """
    HIDDEN: tl.constexpr = EXPANSION * C
    CHUNKS: tl.constexpr = (HIDDEN + CHUNK - 1) // CHUNK
    part, c = tl.program_id(0) // CHUNKS, tl.arange(0, side(C))
    hidden = tl.program_id(0) % CHUNKS * CHUNK + tl.arange(0, CHUNK)
    widen, narrow = _load_mlp(matrices, hidden, C)
    bias = _load_hidden_bias(biases, hidden, C)
    dtype = normal2.dtype.element_ty
    d_widen, d_widen_bias = no_outer_products(CHUNK, side(C))
    d_narrow, d_narrow_bias = d_widen, no_outer_products(side(C), CHUNK)[1]
    ones = tl.full((BLOCK, 16), 1.0, dtype)  # sums over pixels stay on the tensor cores
    for start in range(part * run, tl.minimum(part * run + run, pixels), BLOCK):
        at = pixel_tile(part * 0, start, pixels, BLOCK)
        normal, d_out = load_tile(normal2, at, C), load_tile(grad, at, C).to(dtype)
        widened = tl.dot(widen, tl.trans(normal), None, PRECISION) + tl.trans(bias)
        activation, slope = _gelu(widened, dtype)
        d_hidden = (tl.dot(tl.trans(narrow), tl.trans(d_out), None, PRECISION) * slope).to(dtype)
        d_narrow = tl.dot(activation.to(dtype), d_out, d_narrow, PRECISION)
        d_widen = tl.dot(d_hidden, normal, d_widen, PRECISION)
        d_widen_bias = tl.dot(d_hidden, ones, d_widen_bias, PRECISION)
        d_narrow_bias = tl.dot(tl.trans(d_out), ones, d_narrow_bias, PRECISION)
    partial += part * (2 * HIDDEN * C + HIDDEN + C)
    store_outer_products(partial, (d_widen, d_widen_bias), hidden, c, HIDDEN, C)
    partial += HIDDEN * (C + 1)
    store_columns(partial, (c, c < C), hidden, tl.trans(d_narrow), HIDDEN, HIDDEN)
    if tl.program_id(0) % CHUNKS == 0:  # every chunk finds the narrowing bias's whole gradient
        tl.store(partial + C * HIDDEN + c, tl.sum(d_narrow_bias, 1) / 16, c < C)
