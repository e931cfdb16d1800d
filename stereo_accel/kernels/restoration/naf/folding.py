"""Folds LayerNorm's scale and shift, and the beta and gamma gains, into the neighbouring layers.

A layer becomes `gain * (W (scale * x + shift) + b)`. This happens in every call, for many blocks in
one launch: nothing is cached, so nothing goes stale. `unfold` carries the gradients back.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.restoration.naf.weights import CHANNEL_GAIN, VALUE, Kind, Tables
from stereo_accel.kernels.runtime.launch import Unaligned, side, triton_kernel
from stereo_accel.kernels.tiles.attention import LOG2_E
from stereo_accel.kernels.tiles.pointwise import centred, load_columns, store_columns, tile_order

_ROWS, _VALUE, _CHANNEL_GAIN = tl.constexpr(32), tl.constexpr(VALUE), tl.constexpr(CHANNEL_GAIN)


class Folded(NamedTuple):
    """One block's C x C layers as its kernels read them."""

    matrices: Tensor  # [layers, C, C], in the dtype to compute in
    biases: Tensor  # [layers, C], in float32


def channel_group(channels: int, dtype: torch.dtype) -> int:
    """The GROUP of `tile_order`: 16 bytes for each of four threads, if that divides the width."""
    group = min(channels & -channels, 64 // dtype.itemsize)
    return group if group >= 16 else 0


def fold(
    kind: Kind, tables: Tables | None, dtype: torch.dtype, fold_keys: bool = False
) -> list[Folded]:
    """Each block's layers. `_fold_keys` explains `fold_keys`."""
    if tables is None:
        return []
    count, _, channels = tables.rows.shape
    matrices = tables.rows.new_empty((count, kind.layers, channels, channels), dtype=dtype)
    biases = matrices.new_empty(matrices.shape[:3], dtype=torch.float32)
    _fold(
        rows=tables.rows,
        vectors=tables.vectors,
        matrices=matrices,
        biases=biases,
        count=count,
        C=channels,
        LAYERS=kind.layers,
        PER_NORM=kind.per_norm,
        VECTORS=kind.vectors,
        GROUP=channel_group(channels, dtype),
        FOLD_KEYS=fold_keys,
    )
    return list(map(Folded, matrices, biases))


def unfold(
    kind: Kind,
    tables: Tables,
    gains: Tensor | None,
    d_layers: Tensor,
    d_others: tuple[Tensor, Tensor] | None = None,
) -> list[Tensor]:
    """The tables' gradients from those of the folded layers, each block's scaled by its gain.

    `d_layers` is `[blocks, views, layers, C + 1, C]`, or a slice of its layers. A NAFBlock's views
    share their layers, and a SCAM's have one each. `d_others` are a NAFBlock's gradients of channel
    attention's layer and of the taps. What belongs to a gain of 0 is not read.
    """
    count, views, _, _, channels = d_layers.shape
    d_tables = [torch.empty_like(table) for table in tables if table is not None]
    _unfold(
        rows=tables.rows,
        vectors=tables.vectors,
        d_layers=d_layers,
        d_others=d_others,
        gains=gains,
        d_tables=tuple(d_tables),
        count=count,
        C=channels,
        LAYERS=kind.layers,
        PER_NORM=kind.per_norm,
        VECTORS=kind.vectors,
        VIEWS=views,
        VIEW_STRIDE=d_layers.stride(1),
    )
    return d_tables


@triton.jit
def _load(address: tl.tensor, present: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    return tl.load(address, present, absent).to(tl.float32)


@triton.jit
def _neighbours(
    layer: tl.tensor, C: tl.constexpr, LAYERS: tl.constexpr, PER_NORM: tl.constexpr
) -> tl.tuple:
    """Whether a norm precedes the layer and where that is, and the same for a gain after it."""
    normed, norm_at = layer < 2 * PER_NORM, (LAYERS + layer // PER_NORM * 2) * C
    return normed, norm_at, layer // 2 == PER_NORM, (LAYERS * C + layer % 2) * C


@triton.jit
def _folded_rows(
    rows: tl.tensor,
    vectors: tl.tensor,
    layer: tl.tensor,
    outs: tl.tensor,
    ins: tl.tensor,
    C: tl.constexpr,
    LAYERS: tl.constexpr,
    PER_NORM: tl.constexpr,
) -> tl.tuple:
    """The rows `outs` of a layer's folded matrix and bias, in float32."""
    normed, norm_at, gained, gain_at = _neighbours(layer, C, LAYERS, PER_NORM)
    scale = _load(vectors + norm_at + ins, normed & (ins < C), 1.0)[None, :]
    shift = _load(vectors + norm_at + C + ins, normed & (ins < C), 0.0)[None, :]
    weight = load_columns(rows + layer * C * C, (outs, outs < C), ins, C, C).to(tl.float32)
    gain = _load(rows + gain_at + outs, gained & (outs < C), 1.0)
    bias = _load(vectors + layer * C + outs, outs < C, 0.0) + tl.sum(weight * shift, 1)
    return weight * scale * gain[:, None], bias * gain


@triton.jit
def _fold_keys(
    rows: tl.tensor,
    vectors: tl.tensor,
    view: tl.tensor,
    C: tl.constexpr,
    LAYERS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """A view's query layer, followed by the transpose of the other view's, which makes the keys.

    Such a query is scored against the other view's features themselves. A key's bias shifts all
    scores alike, and drops out. Centring the matrices takes the place of centring the features,
    so that all that is left of LayerNorm is a factor for each pixel.
    """
    c = tl.arange(0, side(C))
    matrix, bias = tl.zeros((side(C), side(C)), tl.float32), tl.zeros((side(C),), tl.float32)
    for first in range(0, C, _ROWS):
        outs, ins = first + tl.arange(0, _ROWS), tile_order(c, GROUP)
        query, query_bias = _folded_rows(rows, vectors, view, outs, ins, C, LAYERS, 1)
        key = _folded_rows(rows, vectors, 1 - view, outs, c, C, LAYERS, 1)[0]
        query, key = centred(query, C), centred(key, C)
        matrix = tl.dot(tl.trans(key), query, matrix, input_precision="tf32x3")
        bias += tl.sum(key * query_bias[:, None], 0)
    return matrix * (C**-0.5 * LOG2_E), bias * (C**-0.5 * LOG2_E)


@triton_kernel(
    programs=lambda count, LAYERS: count * LAYERS,
    candidates=[{"num_warps": 8, "num_stages": 1}],
    writes=("matrices", "biases"),
)
def _fold(
    rows: tl.tensor,
    vectors: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    C: tl.constexpr,
    LAYERS: tl.constexpr,
    PER_NORM: tl.constexpr,
    VECTORS: tl.constexpr,
    GROUP: tl.constexpr,
    FOLD_KEYS: tl.constexpr,
) -> None:
    block, layer = tl.program_id(0) // LAYERS, tl.program_id(0) % LAYERS
    rows, vectors = rows + block * (LAYERS * C + 2) * C, vectors + block * VECTORS * C
    matrices, biases = matrices + tl.program_id(0) * C * C, biases + tl.program_id(0) * C
    c = tl.arange(0, side(C))
    if FOLD_KEYS and layer < _VALUE:
        whole, whole_bias = _fold_keys(rows, vectors, layer, C, LAYERS, GROUP)
        store_columns(matrices, (c, c < C), c, whole, C, C)
        tl.store(biases + c, whole_bias, c < C)
        return
    # Channel attention keeps the ordinary order, as does the average that a value layer takes.
    plain_outs = layer == _CHANNEL_GAIN
    plain_ins = layer >= (_VALUE if PER_NORM == 1 else _CHANNEL_GAIN)
    ins = tl.where(plain_ins, c, tile_order(c, GROUP))
    for first in range(0, C, _ROWS):
        places = first + tl.arange(0, _ROWS)
        outs = tl.where(plain_outs, places, tile_order(places, GROUP))
        matrix, bias = _folded_rows(rows, vectors, layer, outs, ins, C, LAYERS, PER_NORM)
        store_columns(matrices, (places, places < C), c, matrix, C, C)
        tl.store(biases + places, bias, places < C)


@triton_kernel(programs=lambda count, LAYERS: count * LAYERS, writes=("d_tables",))
def _unfold(
    rows: tl.tensor,
    vectors: tl.tensor,
    d_layers: tl.tensor,
    d_others: "tl.tuple | None",
    gains: "Unaligned",
    d_tables: tl.tuple,
    C: tl.constexpr,
    LAYERS: tl.constexpr,
    PER_NORM: tl.constexpr,
    VECTORS: tl.constexpr,
    VIEWS: tl.constexpr,
    VIEW_STRIDE: tl.constexpr,
) -> None:
    block, first_layer = tl.program_id(0) // LAYERS, tl.program_id(0) % LAYERS
    normed, norm_at, gained, gain_at = _neighbours(first_layer, C, LAYERS, PER_NORM)
    if normed & (first_layer % PER_NORM != 0):
        return  # one program takes all the layers of a norm, whose gradient is their sum
    row_origin, vector_origin = block * (LAYERS * C + 2) * C, block * VECTORS * C
    rows, d_rows = rows + row_origin, d_tables[0] + row_origin
    vectors, d_vectors = vectors + vector_origin, d_tables[1] + vector_origin
    factor = tl.full((), 1.0, tl.float32) if gains is None else tl.load(gains + block)
    ran = tl.where(factor == 0, 0, 1)

    c = tl.arange(0, side(C))
    scale = _load(vectors + norm_at + c, normed & (c < C), 1.0)[None, :]
    shift = _load(vectors + norm_at + C + c, normed & (c < C), 0.0)[None, :]
    d_scale, d_shift = tl.full((side(C),), 0.0, tl.float32), tl.full((side(C),), 0.0, tl.float32)
    for layer in range(first_layer, first_layer + tl.where(normed, PER_NORM, 1)):
        source, copies = d_layers + block * VIEWS * VIEW_STRIDE, ran
        if d_others is None:
            source += layer % 2 * VIEW_STRIDE + layer // 2 * (C + 1) * C
        elif layer == _CHANNEL_GAIN:
            source = d_others[0] + block * (C + 1) * C
        else:
            source, copies = source + layer * (C + 1) * C, copies * VIEWS
        for first in range(0, C, _ROWS):
            outs = first + tl.arange(0, _ROWS)
            at = (outs, outs < C)
            d_weight = tl.full((_ROWS, side(C)), 0.0, tl.float32)
            d_bias = tl.full((_ROWS,), 0.0, tl.float32)
            for view in range(copies):
                d_weight += factor * load_columns(source + view * VIEW_STRIDE, at, c, C, C)
                d_bias += factor * _load(source + view * VIEW_STRIDE + C * C + outs, at[1], 0.0)
            weight = load_columns(rows + layer * C * C, at, c, C, C).to(tl.float32)
            gain = _load(rows + gain_at + outs, gained & at[1], 1.0)
            bias = _load(vectors + layer * C + outs, at[1], 0.0)
            unfolded = (d_weight * scale + d_bias[:, None] * shift) * gain[:, None]
            store_columns(d_rows + layer * C * C, at, c, unfolded, C, C)
            tl.store(d_vectors + layer * C + outs, d_bias * gain, at[1])
            d_gain = tl.sum(d_weight * weight, 1) + d_bias * bias
            tl.store(d_rows + gain_at + outs, d_gain, gained & at[1])
            d_scale += tl.sum(d_weight * weight, 0)
            d_shift += tl.sum(d_bias[:, None] * weight, 0)
    tl.store(d_vectors + norm_at + c, d_scale, normed & (c < C))
    tl.store(d_vectors + norm_at + C + c, d_shift, normed & (c < C))

    if d_others is not None and first_layer == _CHANNEL_GAIN:
        i = tl.arange(0, 32 * side(C))  # 18C depthwise weights, and then 2C biases
        d_taps = factor * _load(d_others[1] + block * 20 * C + i, (i < 20 * C) & (ran == 1), 0.0)
        tl.store(d_tables[2] + block * 18 * C + i, d_taps, i < 18 * C)
        tl.store(d_vectors + (VECTORS - 20) * C + i, d_taps, (i >= 18 * C) & (i < 20 * C))
