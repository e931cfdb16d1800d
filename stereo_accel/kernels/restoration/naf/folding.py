"""Folds LayerNorm's scale and shift, and the beta and gamma gains, into the neighbouring layers.

A layer becomes `gain * (W (scale * x + shift) + b)`. This happens in every call, for many blocks in
one launch: nothing is cached, so nothing goes stale. `unfold` carries the gradients back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.restoration.naf.weights import BLOCK, SCAM, VALUE, Kind, Tables, by_kind
from stereo_accel.kernels.runtime.launch import Unaligned, side, triton_kernel
from stereo_accel.kernels.tiles.attention import LOG2_E
from stereo_accel.kernels.tiles.pointwise import centred, load_columns, store_columns, tile_order

_ROWS, _VALUE = tl.constexpr(32), tl.constexpr(VALUE)


class Folded(NamedTuple):
    """One block as its kernels read it."""

    matrices: Tensor  # [layers, C, C], in the dtype to compute in
    biases: Tensor  # [layers, C], in float32
    taps: Any = None  # a NAFBlock's [10, 2C], in float32


def channel_group(channels: int, dtype: torch.dtype) -> int:
    """The GROUP of `tile_order`: 16 bytes for each of four threads, if that divides the width."""
    group = min(channels & -channels, 64 // dtype.itemsize)
    return group if group >= 16 else 0


def fold_tables(
    tables: Sequence[Tensor], dtype: torch.dtype, fold_keys: bool = False
) -> tuple[list[Folded], list[Folded]]:
    """The NAFBlocks and the SCAMs of a chain's tables. `_fold_keys` explains `fold_keys`."""
    blocks, fusions = by_kind(tables)
    return _fold_kind(BLOCK, blocks, dtype, False), _fold_kind(SCAM, fusions, dtype, fold_keys)


def _fold_kind(
    kind: Kind, tables: Tables | None, dtype: torch.dtype, fold_keys: bool
) -> list[Folded]:
    if tables is None:
        return []
    rows, vectors, taps = tables
    count, _, channels = rows.shape
    stacks = [
        rows.new_empty((count, kind.layers, channels, channels), dtype=dtype),
        rows.new_empty((count, kind.layers, channels), dtype=torch.float32),
    ]
    if taps is not None:
        stacks.append(rows.new_empty((count, 10, 2 * channels), dtype=torch.float32))
    matrices, biases, packed_taps = Folded(*stacks)
    _fold(
        rows=rows,
        vectors=vectors,
        taps=taps,
        matrices=matrices,
        biases=biases,
        packed_taps=packed_taps,
        count=count,
        C=channels,
        LAYERS=kind.layers,
        TO_A_NORM=kind.to_a_norm,
        VECTORS=kind.vectors,
        GROUP=channel_group(channels, dtype),
        FOLD_KEYS=fold_keys,
    )
    return [Folded(*block) for block in zip(*(stack.unbind() for stack in stacks), strict=True)]


def unfold(
    kind: Kind,
    tables: Tables,
    d_layers: Tensor,
    gains: Tensor | None,
    d_tables: Tables,
    d_channel_gain: Tensor | None = None,
    d_packed_taps: Tensor | None = None,
) -> None:
    """Fill `d_tables` from the folded layers' gradients, each block's scaled by its gain.

    `d_layers` is `[blocks, views, layers, C + 1, C]`, or a slice of its layers. A NAFBlock's views
    share their layers, and a SCAM's have one each. What belongs to a gain of 0 is not read.
    """
    count, views, _, _, channels = d_layers.shape
    _unfold(
        rows=tables.rows,
        vectors=tables.vectors,
        d_layers=d_layers,
        d_channel_gain=d_channel_gain,
        d_packed_taps=d_packed_taps,
        gains=gains,
        d_rows=d_tables.rows,
        d_vectors=d_tables.vectors,
        d_taps=d_tables.taps,
        count=count,
        C=channels,
        LAYERS=kind.layers,
        TO_A_NORM=kind.to_a_norm,
        VECTORS=kind.vectors,
        VIEWS=views,
        VIEW_STRIDE=d_layers.stride(1),
    )


@triton.jit
def _load(address: tl.tensor, present: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    return tl.load(address, present, absent).to(tl.float32)


@triton.jit
def _neighbours(
    layer: tl.tensor, C: tl.constexpr, LAYERS: tl.constexpr, TO_A_NORM: tl.constexpr
) -> tl.tuple:
    """Whether a norm precedes the layer and where that is, and the same for a gain after it."""
    normed, gain = layer < 2 * TO_A_NORM, layer - 2 * TO_A_NORM
    norm_at = (LAYERS + layer // TO_A_NORM * 2) * C
    return normed, norm_at, (gain >= 0) & (gain < 2), (LAYERS * C + gain) * C


@triton.jit
def _tap_places(block: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Where a block's depthwise weights and bias lie, as parameters and packed."""
    channel, tap = tl.arange(0, 2 * side(C)), tl.arange(0, 16)[None, :]
    weights = (block * 2 * C + channel[:, None]) * 9 + tap
    packed = block * 20 * C + channel
    real = channel < 2 * C
    return (
        (weights, packed[:, None] + tap * 2 * C, real[:, None] & (tap < 9)),
        (channel, packed + 18 * C, real),
    )


@triton.jit
def _folded_rows(
    rows: tl.tensor,
    vectors: tl.tensor,
    layer: tl.tensor,
    outs: tl.tensor,
    ins: tl.tensor,
    C: tl.constexpr,
    LAYERS: tl.constexpr,
    TO_A_NORM: tl.constexpr,
) -> tl.tuple:
    """The rows `outs` of a layer's folded matrix and bias, in float32."""
    normed, norm_at, gained, gain_at = _neighbours(layer, C, LAYERS, TO_A_NORM)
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
    writes=("matrices", "biases", "packed_taps"),
)
def _fold(
    rows: tl.tensor,
    vectors: tl.tensor,
    taps: "tl.tensor | None",
    matrices: tl.tensor,
    biases: tl.tensor,
    packed_taps: "tl.tensor | None",
    C: tl.constexpr,
    LAYERS: tl.constexpr,
    TO_A_NORM: tl.constexpr,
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
    plain_outs = (layer == LAYERS - 1) & (taps is not None)
    plain_ins = layer >= _VALUE if taps is None else plain_outs
    ins = tl.where(plain_ins, c, tile_order(c, GROUP))
    for first in range(0, C, _ROWS):
        places = first + tl.arange(0, _ROWS)
        outs = tl.where(plain_outs, places, tile_order(places, GROUP))
        matrix, bias = _folded_rows(rows, vectors, layer, outs, ins, C, LAYERS, TO_A_NORM)
        store_columns(matrices, (places, places < C), c, matrix, C, C)
        tl.store(biases + places, bias, places < C)
    if taps is not None and layer == LAYERS - 1:
        weights, last = _tap_places(block, C)
        tl.store(packed_taps + weights[1], _load(taps + weights[0], weights[2], 0.0), weights[2])
        depthwise_bias = _load(vectors + (LAYERS + 4) * C + last[0], last[2], 0.0)
        tl.store(packed_taps + last[1], depthwise_bias, last[2])


@triton_kernel(
    programs=lambda count, LAYERS: count * LAYERS, writes=("d_rows", "d_vectors", "d_taps")
)
def _unfold(
    rows: tl.tensor,
    vectors: tl.tensor,
    d_layers: tl.tensor,
    d_channel_gain: "tl.tensor | None",
    d_packed_taps: "tl.tensor | None",
    gains: "Unaligned",
    d_rows: tl.tensor,
    d_vectors: tl.tensor,
    d_taps: "tl.tensor | None",
    C: tl.constexpr,
    LAYERS: tl.constexpr,
    TO_A_NORM: tl.constexpr,
    VECTORS: tl.constexpr,
    VIEWS: tl.constexpr,
    VIEW_STRIDE: tl.constexpr,
) -> None:
    block, first_layer = tl.program_id(0) // LAYERS, tl.program_id(0) % LAYERS
    normed, norm_at, gained, gain_at = _neighbours(first_layer, C, LAYERS, TO_A_NORM)
    if normed & (first_layer % TO_A_NORM != 0):
        return  # one program takes all the layers of a norm, whose gradient is their sum
    row_origin, vector_origin = block * (LAYERS * C + 2) * C, block * VECTORS * C
    rows, d_rows = rows + row_origin, d_rows + row_origin
    vectors, d_vectors = vectors + vector_origin, d_vectors + vector_origin
    factor = tl.full((), 1.0, tl.float32) if gains is None else tl.load(gains + block)
    ran = tl.where(factor == 0, 0, 1)

    c = tl.arange(0, side(C))
    scale = _load(vectors + norm_at + c, normed & (c < C), 1.0)[None, :]
    shift = _load(vectors + norm_at + C + c, normed & (c < C), 0.0)[None, :]
    d_scale, d_shift = tl.full((side(C),), 0.0, tl.float32), tl.full((side(C),), 0.0, tl.float32)
    for layer in range(first_layer, first_layer + tl.where(normed, TO_A_NORM, 1)):
        source, copies = d_layers + block * VIEWS * VIEW_STRIDE, tl.full((), 1, tl.int32)
        if d_channel_gain is None:
            source += layer % 2 * VIEW_STRIDE + layer // 2 * (C + 1) * C
        elif layer == LAYERS - 1:
            source = d_channel_gain + block * (C + 1) * C
        else:
            source, copies = source + layer * (C + 1) * C, copies * VIEWS
        for first in range(0, C, _ROWS):
            outs = first + tl.arange(0, _ROWS)
            at = (outs, outs < C)
            d_weight = tl.full((_ROWS, side(C)), 0.0, tl.float32)
            d_bias = tl.full((_ROWS,), 0.0, tl.float32)
            for view in range(ran * copies):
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

    if d_taps is not None and first_layer == LAYERS - 1:
        weights, last = _tap_places(block, C)
        d_weights = _load(d_packed_taps + weights[1], weights[2] & (ran == 1), 0.0)
        tl.store(d_taps + weights[0], factor * d_weights, weights[2])
        d_last = _load(d_packed_taps + last[1], last[2] & (ran == 1), 0.0)
        tl.store(d_vectors + (LAYERS + 4) * C + last[0], factor * d_last, last[2])
