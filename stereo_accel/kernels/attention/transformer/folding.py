"""Folds a block's parameters into the layers that its kernels read, and takes gradients back.

A LayerNorm's scale and shift move into the layer after it. With one head, the key projection moves
onto the query (its bias shifts every score of a query alike), and the value projection commutes
with the softmax average. Both keys and values are then the normalised pixels themselves.

Each direction is one launch, because it runs in every call. The result cannot be cached: fused
optimisers change a parameter without increasing its version counter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.attention.transformer import shapes
from stereo_accel.kernels.runtime.launch import Tile, cdiv, side, triton_kernel
from stereo_accel.kernels.tiles.pointwise import load_matrix, store_columns

QUERY, OUT, WIDEN, NARROW, EXPANSION = map(
    tl.constexpr, (shapes.QUERY, shapes.OUT, shapes.WIDEN, shapes.NARROW, shapes.EXPANSION)
)
STRIP = tl.constexpr(16)  # the rows or columns that a program owns


def fold(parameters: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    norm, channels = parameters[0], parameters[0].shape[0]
    matrices = norm.new_empty((shapes.MATRICES, channels, channels), dtype=dtype)
    biases = norm.new_empty((shapes.BIASES, channels), dtype=torch.float32)
    dense = tuple([parameter.contiguous() for parameter in parameters])
    _fold(parameters=dense, matrices=matrices, biases=biases, C=channels)
    return matrices, biases


def unfold(d_layers: Tensor, d_mlp: Tensor, parameters: list[Tensor]) -> tuple[Tensor, ...]:
    """The gradients of `parameters`, from the folded layers': each a matrix and then its bias."""
    dense = tuple([parameter.contiguous() for parameter in parameters])
    out = tuple(map(torch.empty_like, dense))
    _unfold(parameters=dense, d_layers=d_layers, d_mlp=d_mlp, gradients=out, C=d_layers.shape[2])
    return out


def _options(C: int) -> list[Tile]:
    return [{"num_warps": 4 if C <= 64 else 8, "num_stages": 1}]


def _strips(C: int) -> int:
    return cdiv(C, STRIP.value)


@triton.jit
def _vector(base: tl.tensor, index: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    return tl.load(base + index, index < LENGTH, 0.0).to(tl.float32)


@triton.jit
def _block(
    base: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return load_matrix(base, rows, columns, ROWS, COLUMNS).to(tl.float32)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _after_norm(
    layer: tl.tuple, rows: tl.tensor, norm: tl.tuple, ROWS: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """Some rows of a layer's matrix and bias, with the norm before it folded in."""
    c = tl.arange(0, side(C))
    matrix = _block(layer[0], rows, c, ROWS, C)
    bias = _vector(layer[1], rows, ROWS) + tl.sum(matrix * _vector(norm[1], c, C)[None, :], 1)
    return matrix * _vector(norm[0], c, C)[None, :], bias


@triton.jit
def _thirds(qkv: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The query's, key's and value's layers, or their gradients."""
    return qkv, (qkv[0] + C * C, qkv[1] + C), (qkv[0] + 2 * C * C, qkv[1] + 2 * C)


@triton.jit
def _layers(tensors: tl.tuple) -> tl.tuple:
    return (
        (tensors[0], tensors[1]), (tensors[2], tensors[3]), (tensors[4], tensors[5]),
        (tensors[6], tensors[7]), (tensors[8], tensors[9]), (tensors[10], tensors[11]),
    )  # fmt: skip


@triton_kernel(programs=_strips, candidates=_options, writes=("matrices", "biases"))
def _fold(parameters: tl.tuple, matrices: tl.tensor, biases: tl.tensor, C: tl.constexpr) -> None:
    """A program makes a strip of rows of each folded layer."""
    norm1, qkv, out, norm2, widen, narrow = _layers(parameters)
    rows, c = tl.program_id(0) * STRIP + tl.arange(0, STRIP), tl.arange(0, side(C))
    query, key, value = _thirds(qkv, C)
    scoring, scoring_bias = tl.zeros((STRIP, side(C)), tl.float32), tl.zeros((STRIP,), tl.float32)
    output, output_bias = scoring, _vector(out[1], rows, C)
    for first in range(0, C, STRIP):
        inner = first + tl.arange(0, STRIP)
        to_key = tl.trans(_block(key[0], inner, rows, C, C))
        to_key *= _vector(norm1[0], rows, C)[:, None]
        matrix, bias = _after_norm(query, inner, norm1, C, C)
        scoring += _product(to_key, matrix)
        scoring_bias += tl.sum(to_key * bias[None, :], 1)
        to_out = _block(out[0], rows, inner, C, C)
        matrix, bias = _after_norm(value, inner, norm1, C, C)
        output += _product(to_out, matrix)
        output_bias += tl.sum(to_out * bias[None, :], 1)
    store_columns(matrices + QUERY * C * C, (rows, rows < C), c, scoring, C, C)
    tl.store(biases + QUERY * C + rows, scoring_bias, rows < C)
    store_columns(matrices + OUT * C * C, (rows, rows < C), c, output, C, C)
    tl.store(biases + OUT * C + rows, output_bias, rows < C)

    for part in range(EXPANSION):
        layer = (widen[0] + part * C * C, widen[1] + part * C)
        matrix, bias = _after_norm(layer, rows, norm2, C, C)
        store_columns(matrices + (WIDEN + part) * C * C, (rows, rows < C), c, matrix, C, C)
        tl.store(biases + (WIDEN + part) * C + rows, bias, rows < C)
        # The narrowing layer is only cast, so it may be taken in any shape.
        matrix = _block(narrow[0] + part * C * C, rows, c, C, C)
        store_columns(matrices + (NARROW + part) * C * C, (rows, rows < C), c, matrix, C, C)
    tl.store(biases + NARROW * C + rows, _vector(narrow[1], rows, C), rows < C)


@triton.jit
def _before_norm(
    d_norm: tl.tuple,
    d_matrix: tl.tensor,
    d_bias: tl.tensor,
    layer: tl.tuple,
    d_layer: tl.tuple,
    norm: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Go back through `_after_norm` for one block: store into `d_layer`, and add to `d_norm`."""
    scale, shift = _vector(norm[0], columns, C)[None, :], _vector(norm[1], columns, C)[None, :]
    d_weight = d_matrix * scale + d_bias[:, None] * shift
    store_columns(d_layer[0], (rows, rows < ROWS), columns, d_weight, C, C)
    tl.store(d_layer[1] + rows, d_bias, (rows < ROWS) & (tl.program_id(0) == 0))
    matrix = _block(layer[0], rows, columns, ROWS, C)
    return d_norm[0] + matrix * d_matrix, d_norm[1] + matrix * d_bias[:, None]


@triton.jit
def _store_norm(base: tl.tuple, columns: tl.tensor, d_norm: tl.tuple, C: tl.constexpr) -> None:
    tl.store(base[0] + columns, tl.sum(d_norm[0], 0), columns < C)
    tl.store(base[1] + columns, tl.sum(d_norm[1], 0), columns < C)


@triton_kernel(programs=_strips, candidates=_options, writes=("gradients",))
def _unfold(
    parameters: tl.tuple,
    d_layers: tl.tensor,
    d_mlp: tl.tensor,
    gradients: tl.tuple,
    C: tl.constexpr,
) -> None:
    """A program makes a strip of columns of each gradient, so that it holds a norm's whole sum."""
    norm1, qkv, out, norm2, widen, _ = _layers(parameters)
    d_norm1, d_qkv, d_out, d_norm2, d_widen, d_narrow = _layers(gradients)
    query, key, value = _thirds(qkv, C)
    d_query, d_key, d_value = _thirds(d_qkv, C)
    columns, c = tl.program_id(0) * STRIP + tl.arange(0, STRIP), tl.arange(0, side(C))
    d_scoring, d_output = d_layers + QUERY * (C + 1) * C, d_layers + OUT * (C + 1) * C
    zeros = tl.zeros((STRIP, STRIP), tl.float32)

    # The folded query is key.T @ query. One loop for all four would run out of registers.
    sums = (zeros, zeros)
    for first in range(0, C, STRIP):
        rows = first + tl.arange(0, STRIP)
        matrix, bias = _after_norm(key, rows, norm1, C, C)
        d_matrix = _product(matrix, _block(d_scoring, c, columns, C, C))
        d_bias = tl.sum(matrix * _vector(d_scoring + C * C, c, C)[None, :], 1)
        sums = _before_norm(sums, d_matrix, d_bias, query, d_query, norm1, rows, columns, C, C)
    for first in range(0, C, STRIP):
        rows = first + tl.arange(0, STRIP)
        matrix, bias = _after_norm(query, rows, norm1, C, C)
        d_matrix = _product(matrix, tl.trans(_block(d_scoring, columns, c, C, C)))
        d_matrix += bias[:, None] * _vector(d_scoring + C * C, columns, C)[None, :]
        d_bias = tl.zeros((STRIP,), tl.float32)
        sums = _before_norm(sums, d_matrix, d_bias, key, d_key, norm1, rows, columns, C, C)
    # The folded output is out @ value.
    for first in range(0, C, STRIP):
        rows = first + tl.arange(0, STRIP)
        matrix = tl.trans(_block(out[0], c, rows, C, C))
        d_matrix = _product(matrix, _block(d_output, c, columns, C, C))
        d_bias = tl.sum(matrix * _vector(d_output + C * C, c, C)[None, :], 1)
        sums = _before_norm(sums, d_matrix, d_bias, value, d_value, norm1, rows, columns, C, C)
    for first in range(0, C, STRIP):
        rows = first + tl.arange(0, STRIP)
        matrix, bias = _after_norm(value, rows, norm1, C, C)
        d_matrix = _product(_block(d_output, columns, c, C, C), tl.trans(matrix))
        d_matrix += _vector(d_output + C * C, columns, C)[:, None] * bias[None, :]
        store_columns(d_out[0], (columns, columns < C), rows, d_matrix, C, C)
    _store_norm(d_norm1, columns, sums, C)
    tl.store(d_out[1] + columns, _vector(d_output + C * C, columns, C), columns < C)

    HIDDEN: tl.constexpr = EXPANSION * C
    narrowing = d_mlp + HIDDEN * (C + 1)
    sums = (zeros, zeros)
    for first in range(0, HIDDEN, STRIP):
        rows = first + tl.arange(0, STRIP)
        d_matrix = _block(d_mlp, rows, columns, HIDDEN, C)
        d_bias = _vector(d_mlp + HIDDEN * C, rows, HIDDEN)
        sums = _before_norm(sums, d_matrix, d_bias, widen, d_widen, norm2, rows, columns, HIDDEN, C)
        d_matrix = _block(narrowing, columns, rows, C, HIDDEN)
        store_columns(d_narrow[0], (columns, columns < C), rows, d_matrix, HIDDEN, HIDDEN)
    _store_norm(d_norm2, columns, sums, C)
    tl.store(d_narrow[1] + columns, _vector(narrowing + HIDDEN * C, columns, C), columns < C)
