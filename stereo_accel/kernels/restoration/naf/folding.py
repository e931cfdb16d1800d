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

from stereo_accel.kernels.restoration.depthwise_gate.op import pack_taps
from stereo_accel.kernels.restoration.naf.weights import CHANNEL_GAIN, VALUE, Kind, Tables
from stereo_accel.kernels.runtime.launch import side, triton_kernel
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


def depthwise_taps(blocks: Tables | None) -> Sequence[Any]:
    """Each NAFBlock's depthwise weights and bias, as the gate's kernels take them."""
    return pack_taps(blocks.taps, blocks.vectors[:, -2:].flatten(1)).unbind() if blocks else ()


def unfold(
    kind: Kind, tables: Tables, d_folded: Tensor, d_taps: Tensor | None = None
) -> list[Tensor]:
    """The tables' gradients from those of the folded layers, `[blocks, layers, C + 1, C]`.

    It works in `d_folded`. `d_taps` is the gradient of `depthwise_taps`.
    """
    rows, vectors, channels = tables.rows, tables.vectors, d_folded.shape[3]
    weights = rows[:, :-2].unflatten(1, (kind.layers, channels))
    d_weights, d_biases = d_folded[:, :, :-1], d_folded[:, :, -1, :, None]
    normed, gained = slice(2 * kind.per_norm), slice(2 * kind.per_norm, 2 * kind.per_norm + 2)

    weight, d_weight, d_bias = (
        each[:, normed].unflatten(1, (2, kind.per_norm)) for each in (weights, d_weights, d_biases)
    )
    d_norms = torch.stack([(d * weight).sum((2, 3)) for d in (d_weight, d_bias)], 2).flatten(1, 2)
    norms = vectors[:, kind.layers : kind.layers + 4, None, None]
    d_weight.mul_(norms[:, 0::2]).addcmul_(d_bias, norms[:, 1::2])

    d_gains = (d_weights[:, gained] * weights[:, gained]).sum(3)
    d_gains.addcmul_(d_biases[:, gained, :, 0], vectors[:, gained])
    d_weights[:, gained].mul_(rows[:, -2:, :, None])
    d_biases[:, gained].mul_(rows[:, -2:, :, None])

    parts = [[*d_weights.unbind(1), d_gains], [d_biases[..., 0], d_norms]]
    if d_taps is not None:
        parts[1].append(d_taps[:, 9].unflatten(1, (2, channels)))
        parts.append([d_taps[:, :9].mT.contiguous()])
    return [torch.cat(part, 1).to(like.dtype) for part, like in zip(parts, tables, strict=False)]  # type: ignore[union-attr]


@triton.jit
def _load(address: tl.tensor, present: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    return tl.load(address, present, absent).to(tl.float32)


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
    normed, norm_at = layer < 2 * PER_NORM, (LAYERS + layer // PER_NORM * 2) * C
    gained, gain_at = (layer // 2 == PER_NORM), (LAYERS * C + layer % 2) * C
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
