"""Attention's forward and backward kernels, on `[B, H, W, C]` tensors.

Inputs may be channel slices of a wider tensor; everything else is dense.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.attention.limits import score_precision
from stereo_accel.kernels.runtime.card import multiprocessors
from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, side, tiles_of, triton_kernel
from stereo_accel.kernels.runtime.layout import pixel_stride
from stereo_accel.kernels.tiles.attention import (
    LOG2_E,
    attend,
    find_tile,
    load_tokens,
    masked_scores,
    partner_tokens,
    token_tile,
)
from stereo_accel.kernels.tiles.pointwise import load_tile, store_columns

# Zeros at each end of a bias table, so that a tile which overhangs its row needs no mask.
BIAS_MARGIN = tl.constexpr(128)
# What the backward kernels call the first five fields of each side.
_BACKWARD_INPUTS = [
    role + field
    for role in ("own", "other")
    for field in ("", "_value", "_grad", "_logsumexp", "_delta")
]


class Pattern(NamedTuple):
    """Which pixels attend to which: rows if `patch` is 0. `band` is (lowest, highest, step)."""

    scale: float
    patch: int = 0
    heads: int = 1
    band: list[int] | None = None
    channel_axis: int = -1  # or 1, for `[B, C, H, W]` tensors with the same memory
    bias: tuple[Any, Any] = (None, None)  # from `bias_tables`

    def mirrored(self) -> "Pattern":
        """The same pairs, seen from the keys."""
        band = self.band and [-self.band[1], -self.band[0], self.band[2]]
        return self._replace(band=band, bias=self.bias[::-1])


def bias_tables(bias: Tensor | None) -> tuple[Any, Any]:
    """A `[heads, 2W - 1]` bias in base 2, as the queries see it and as the keys do."""
    if bias is None:
        return None, None
    heads, length = bias.shape[0], bias.shape[1] + 2 * BIAS_MARGIN.value
    tables = bias.new_empty((2, heads, length), dtype=torch.float32)
    _fill_tables(bias=bias.contiguous(), tables=tables, heads=heads, length=length)
    return tables[0], tables[1]


class Side(NamedTuple):
    """One side of a score matrix. It has the fields that its roles, query or key or both, need."""

    scored: Tensor
    value: Tensor | None = None  # for a key; None means the keys themselves
    out: Tensor | None = None  # for a query: its result, or in the backward pass that gradient
    logsumexp: Tensor | None = None
    delta: Tensor | None = None  # for a query: its result times that result's gradient
    d_scored: Tensor | None = None
    d_value: Tensor | None = None
    result: Tensor | None = None  # if given, the backward pass fills `delta` from it


def count_tiles(shape: tuple[int, ...], patch: int, block: int) -> int:
    batch, height, width = shape[:3]
    if patch == 0:
        return batch * height * cdiv(width, block)
    return batch * cdiv(height, patch) * cdiv(width, patch) * cdiv(patch * patch, block)


def forward(queries: Side, keys: Side, pattern: Pattern) -> None:
    """Fill `queries.out`, and in the same launch `keys.out` if there is one."""
    _forward(
        own=queries.scored,
        own_value=queries.value,
        out=queries.out,
        logsumexp=queries.logsumexp,
        other=keys.scored,
        other_value=keys.value,
        other_out=keys.out,
        other_logsumexp=keys.logsumexp,
        SIDES=1 if keys.out is None else 2,
        **_geometry(queries, keys, pattern),
    )


def backward(own: Side, other: Side, pattern: Pattern, gain: Tensor | None = None) -> None:
    """Fill `own`'s gradients, and in the same launch `other`'s if both sides are queries.

    A program owns its tokens' whole gradient, so there are no atomics. When both directions share
    the scores, one pass serves both roles, in 10 products where two separate passes take 14.
    Where `gain` holds 0, nothing is done: stochastic depth has skipped the block.
    """
    both, shared = own.out is not None and other.out is not None, _geometry(own, other, pattern)
    if both and own.result is not None:  # each side needs the other's deltas before it starts
        _deltas(
            tensors=(own.result, own.out, other.result, other.out),
            delta=own.delta,
            other_delta=other.delta,
            count=shared["batch"] * shared["height"] * shared["width"] * pattern.heads,
            C=shared["CV"],
        )
    _backward(
        own_result=None if both else own.result,
        d_own=own.d_scored,
        d_own_value=own.d_value,
        d_other=other.d_scored if both else None,
        d_other_value=other.d_value if both else None,
        gain=gain,
        SIDES=1 + both,
        **_backward_inputs(own, other),
        **shared,
    )


def bias_gradient(queries: Side, keys: Side, pattern: Pattern) -> Tensor:
    """The gradient of the bias in float32, after `backward` has filled the deltas."""
    shared = _geometry(queries, keys, pattern)
    rows, width = shared["batch"] * shared["height"], shared["width"]
    # Enough groups of rows to fill the card several times, as the diagonals differ in length.
    wanted = cdiv(256 * multiprocessors(queries.scored.device), pattern.heads * max(width, 1))
    shape = torch.sym_min(rows, wanted), 2, pattern.heads, 2 * width - 1
    sums = queries.scored.new_zeros(shape, dtype=torch.float32)
    for unused in ("batch", "height", "other_bias", "PATCH"):
        del shared[unused]
    _bias_gradient(
        sums=sums, rows=rows, groups=shape[0], **_backward_inputs(queries, keys), **shared
    )
    return sums.sum((0, 1))


def _backward_inputs(own: Side, other: Side) -> dict[str, Tensor | None]:
    return dict(zip(_BACKWARD_INPUTS, own[:5] + other[:5], strict=True))


def _sizes(tensor: Tensor, channel_axis: int) -> tuple[int, int, int, int]:
    batch, second, third, last = tensor.shape
    return (batch, third, last, second) if channel_axis == 1 else (batch, second, third, last)


def _geometry(own: Side, other: Side, pattern: Pattern) -> dict[str, Any]:
    """The arguments that both passes take."""
    scale, patch, heads, band, axis, (bias, other_bias) = pattern
    value = other.value if other.value is not None else own.value
    value = own.scored if value is None else value
    batch, height, width, channels = _sizes(own.scored, axis)
    channels, value_channels = channels // heads, value.shape[axis] // heads
    lowest, highest, step = band or (0, 0, 1)
    return {
        "batch": batch,
        "height": height,
        "width": width,
        "lowest": lowest,
        "highest": highest,
        "step": step,
        "scale": scale,
        "bias": bias,
        "other_bias": other_bias,
        "C": channels,
        "CV": value_channels,
        "HEADS": heads,
        "OWN_STRIDE": pixel_stride(own.scored, axis),
        "OTHER_STRIDE": pixel_stride(other.scored, axis),
        "VALUE_STRIDE": pixel_stride(value, axis),
        "PATCH": patch,
        "BAND": 0 if band is None else min(step, 2),
        "PRECISION": score_precision(max(channels, value_channels), value.dtype),
    }


def _programs(
    batch: int, height: int, width: int, PATCH: int, BLOCK: int, HEADS: int, SIDES: int
) -> int:
    return count_tiles((batch, height, width), PATCH, BLOCK) * HEADS * SIDES


def _tiles(*rows: tuple[int, int, int, int]) -> list[Tile]:
    return tiles_of(("BLOCK", "KEYS", "num_warps", "num_stages"), *rows)


def _forward_tiles(
    own: Tensor, C: int, CV: int, BAND: int, PATCH: int, PRECISION: str, bias: Any, arch: int
) -> list[Tile]:
    """Tall tiles halve how often a row's keys are read, and short ones follow a band closely."""
    widest = max(C, CV)
    if own.dtype == torch.float32:
        if widest > 64:
            return _tiles((32, 32, 4, 1) if widest <= 128 else (16, 16, 4, 1))
        has_room = arch == 90 and PRECISION == "tf32" and not BAND
        return _tiles(*[(128, 32, 8, 2)] * has_room, (64, 32, 4, 2), (32, 32, 4, 1))
    if widest > 128:
        return _tiles((32, 32, 8, 2), (64, 32, 4, 2))
    square, narrow, tall = _tiles((64, 64, 4, 3), (64, 32, 4, 3), (128, 32, 4, 3))
    if arch != 90:
        if arch == 80 and (BAND or widest > 64):
            return [narrow, square]
        if arch == 80 and widest == 48 and own.dtype == torch.bfloat16 and not PATCH:
            tall |= {"maxnreg": 168}  # one more program fits
        is_tall = not BAND and bias is None and (widest in (32, 64) or arch == 80)
        return [tall, square, narrow] if is_tall else [square, narrow, tall]
    if BAND or (PATCH and widest > 64):
        return [narrow, square, tall]
    if bias is not None or side(widest) != widest:
        return [square | {"maxnreg": 96} if widest <= 16 else square, narrow, tall]
    limits = {64: {"maxnreg": 168}, 128: {"num_warps": 8, "maxnreg": 128}}  # one more program fits
    return [tall | limits.get(widest, {}), square, narrow]


def _backward_tiles(
    own: Tensor, C: int, CV: int, BAND: int, SIDES: int, PRECISION: str, bias: Any, arch: int
) -> list[Tile]:
    widest = max(C, CV)
    if own.dtype == torch.float32:
        if widest > 64:
            return _tiles((16, 16, 4 if widest <= 128 else 8, 1))
        first = (64, 32, 4, 2 if PRECISION == "tf32" else 1) if arch == 90 else (32, 32, 4, 1)
        return _tiles(first, (32, 16, 4, 1))
    if widest > 128:
        return _tiles((16, 32, 8, 1), (32, 16, 8, 1))
    stages = 3 if widest <= 64 else 2
    tall, narrow, short = _tiles((64, 32, 4, stages), (64, 16, 4, 3), (32, 32, 4, stages))
    if arch == 90 and widest <= 16 and SIDES == 1 and not BAND:
        return [tall | {"KEYS": 64}, tall]
    if arch == 90:
        limit = {"maxnreg": 168} if widest <= 64 else {}  # three programs on a multiprocessor
        return [each | limit for each in (tall, narrow)[:: -1 if BAND and widest > 32 else 1]]
    # Only sm_90's products read operands from shared memory. Elsewhere a tall tile spills sooner.
    if widest > 64:
        return _tiles((32, 16, 2, 2)) * (SIDES == 2 and not BAND and bias is None) + [short, tall]
    return [tall, short] if SIDES == 1 else [*_tiles((32, 32, 2, 2)), tall]


@triton_kernel(
    programs=_programs,
    candidates=_forward_tiles,
    writes=("out", "logsumexp", "other_out", "other_logsumexp"),
)
def _forward(
    own: tl.tensor,
    own_value: "tl.tensor | None",
    out: tl.tensor,
    logsumexp: "Unaligned",
    other: tl.tensor,
    other_value: tl.tensor,
    other_out: "tl.tensor | None",
    other_logsumexp: "Unaligned",
    bias: "Unaligned",
    other_bias: "Unaligned",
    height: int,
    width: int,
    lowest: int,
    highest: int,
    step: int,
    scale: float,
    C: tl.constexpr,
    CV: tl.constexpr,
    HEADS: tl.constexpr,
    OWN_STRIDE: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PATCH: tl.constexpr,
    BAND: tl.constexpr,
    SIDES: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    origin, span, first, copy = find_tile(height, width, SIDES * HEADS, PATCH, BLOCK)
    head = copy % HEADS
    if SIDES == 2 and copy >= HEADS:
        own, other, other_value, bias = other, own, own_value, other_bias
        out, logsumexp, lowest, highest = other_out, other_logsumexp, -highest, -lowest
    if bias is not None:
        bias = _middle(bias, head, width)
    tile = token_tile(origin, span, first, PATCH, BLOCK)
    query = load_tokens(own + head * C, tile, C, OWN_STRIDE)
    average, normaliser = attend(
        query, other + head * C, other_value + head * CV, origin, span, first, scale,
        C, PATCH, KEYS, PRECISION, CV, OTHER_STRIDE, VALUE_STRIDE, (lowest, highest, step), BAND,
        bias=bias,
    )  # fmt: skip
    _store_head(out, tile, head, average, CV, HEADS)
    if logsumexp is not None:
        tl.store(_per_token(logsumexp, tile, head, HEADS), normaliser, tile[2])


@triton_kernel(programs=lambda heads, length: cdiv(heads * length, 256), writes=("tables",))
def _fill_tables(bias: "Unaligned", tables: tl.tensor, heads: int, length: int) -> None:
    index, given = tl.program_id(0) * 256 + tl.arange(0, 256), length - 2 * BIAS_MARGIN
    head, entry, live = index // length, index % length - BIAS_MARGIN, index < heads * length
    value = tl.load(bias + head * given + entry, live & (entry >= 0) & (entry < given), 0.0)
    value = value.to(tl.float32) * LOG2_E
    tl.store(tables + index, value, live)
    tl.store(tables + (heads + head + 1) * length - 1 - index % length, value, live)


@triton.jit
def _middle(table: tl.tensor, head: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The address of a head's bias for disparity 0."""
    reach = width - 1 + BIAS_MARGIN
    return table + head * (2 * reach + 1) + reach


@triton.jit
def _per_token(
    tensor: tl.tensor, tile: tl.tuple, head: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """A tile's addresses in a tensor that has one number for each pixel and head."""
    return tensor + (tile[0] * HEADS + head) + tile[1] * HEADS


@triton.jit
def _store_head(
    tensor: tl.tensor,
    tile: tl.tuple,
    head: tl.tensor,
    values: tl.tensor,
    C: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    first, c = tensor + (tile[0] * HEADS + head) * C, tl.arange(0, side(C))
    store_columns(first, (tile[1], tile[2]), c, values, C, HEADS * C)


@triton.jit
def _load_query(
    grad: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,
    tile: tl.tuple,
    head: tl.tensor,
    CV: tl.constexpr,
    HEADS: tl.constexpr,
    result: "tl.tensor | None" = None,
) -> tl.tuple:
    """What the backward pass needs of a tile of queries, with zeros for padding.

    Given the forward pass's `result`, it computes `delta` and stores it.
    """
    grads = load_tokens(grad + head * CV, tile, CV, HEADS * CV)
    normalisers = tl.load(_per_token(logsumexp, tile, head, HEADS), tile[2], 0.0)
    if result is None:
        deltas = tl.load(_per_token(delta, tile, head, HEADS), tile[2], 0.0)
    else:
        results = load_tokens(result + head * CV, tile, CV, HEADS * CV)
        deltas = tl.sum(results.to(tl.float32) * grads, 1)
        tl.store(_per_token(delta, tile, head, HEADS), deltas, tile[2])
    return grads, normalisers, deltas


@triton.jit
def _load_value(
    values: "tl.tensor | None",
    key: tl.tensor,
    tile: tl.tuple,
    head: tl.tensor,
    CV: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    value = key if values is None else load_tokens(values + head * CV, tile, CV, STRIDE)
    return value.to(key.dtype)


@triton.jit
def _through_rows(
    scores: tl.tensor, query: tl.tuple, value: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """The scores' gradient from the softmax along each row. `query` is from `_load_query`."""
    d_weights = tl.dot(query[0], tl.trans(value), input_precision=PRECISION)
    return tl.exp2(scores - query[1][:, None]) * (d_weights - query[2][:, None])


@triton.jit
def _through_columns(
    scores: tl.tensor, query: tl.tuple, value: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    """The same from the softmax along each column, and that softmax."""
    d_weights = tl.dot(value, tl.trans(query[0]), input_precision=PRECISION)
    weights = tl.exp2(scores - query[1][None, :])
    return weights * (d_weights - query[2][None, :]), weights


@triton_kernel(
    programs=_programs,
    candidates=_backward_tiles,
    writes=("d_own", "d_own_value", "d_other", "d_other_value"),
    updates=("own_delta",),
    skipped_by="gain",
)
def _backward(
    own: tl.tensor,
    own_value: "tl.tensor | None",
    own_grad: "tl.tensor | None",
    own_logsumexp: "Unaligned",
    own_delta: "Unaligned",
    d_own: tl.tensor,
    d_own_value: "tl.tensor | None",
    other: tl.tensor,
    other_value: "tl.tensor | None",
    other_grad: "tl.tensor | None",
    other_logsumexp: "Unaligned",
    other_delta: "Unaligned",
    d_other: "tl.tensor | None",
    d_other_value: "tl.tensor | None",
    own_result: "tl.tensor | None",
    gain: "Unaligned",
    bias: "Unaligned",
    other_bias: "Unaligned",
    height: int,
    width: int,
    lowest: int,
    highest: int,
    step: int,
    scale: float,
    C: tl.constexpr,
    CV: tl.constexpr,
    HEADS: tl.constexpr,
    OWN_STRIDE: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    PATCH: tl.constexpr,
    BAND: tl.constexpr,
    SIDES: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    if gain is not None:  # noqa: SIM102 (only this test is made at compile time)
        if tl.load(gain) == 0:
            return
    origin, span, first, copy = find_tile(height, width, SIDES * HEADS, PATCH, BLOCK)
    head = copy % HEADS
    if SIDES == 2 and copy >= HEADS:
        own, other, own_value, other_value = other, own, other_value, own_value
        own_grad, other_grad, own_delta, other_delta = other_grad, own_grad, other_delta, own_delta
        own_logsumexp, other_logsumexp, bias = other_logsumexp, own_logsumexp, other_bias
        d_own, d_own_value, lowest, highest = d_other, d_other_value, -highest, -lowest
    band = (lowest, highest, step)
    if bias is not None:
        bias = _middle(bias, head, width)

    tile = token_tile(origin, span, first, PATCH, BLOCK)
    scored = load_tokens(own + head * C, tile, C, OWN_STRIDE)
    d_scored = tl.full((BLOCK, side(C)), 0.0, tl.float32)
    if own_grad is not None:
        query = _load_query(own_grad, own_logsumexp, own_delta, tile, head, CV, HEADS, own_result)
    if other_grad is not None:
        value = _load_value(own_value, scored, tile, head, CV, VALUE_STRIDE)
        d_value = tl.full((BLOCK, side(CV)), 0.0, tl.float32)

    start, stop = partner_tokens(span, first, band, PATCH, BAND, BLOCK)
    # With both roles, there are no registers to spare for values hoisted out of the loop.
    for other_first in tl.range(start, stop, KEYS, disable_licm=SIDES == 2):
        partners = token_tile(origin, span, other_first, PATCH, KEYS)
        offset = first - other_first
        partner = load_tokens(other + head * C, partners, C, OTHER_STRIDE)
        products = tl.dot(scored, tl.trans(partner), input_precision=PRECISION)
        if own_grad is None and bias is None:  # a padding query has weight 1 and no gradient
            scores = masked_scores(products, None, offset, scale, bias, band, BAND)
        else:
            scores = masked_scores(products, partners, offset, scale, bias, band, BAND)
        if own_grad is not None:
            its_value = _load_value(other_value, partner, partners, head, CV, VALUE_STRIDE)
            d_scores = _through_rows(scores, query, its_value, PRECISION)
        if other_grad is not None:
            its = _load_query(other_grad, other_logsumexp, other_delta, partners, head, CV, HEADS)
            more, weights = _through_columns(scores, its, value, PRECISION)
            d_scores = more if own_grad is None else d_scores + more
            d_value = tl.dot(weights.to(value.dtype), its[0], d_value, input_precision=PRECISION)
        d_scored = tl.dot(d_scores.to(partner.dtype), partner, d_scored, input_precision=PRECISION)

    d_scored *= scale
    if other_grad is not None:
        if own_value is None:
            d_scored += d_value
        else:
            _store_head(d_own_value, tile, head, d_value, CV, HEADS)
    _store_head(d_own, tile, head, d_scored, C, HEADS)


@triton_kernel(
    programs=lambda count, BLOCK: 2 * cdiv(count, BLOCK),
    candidates=lambda C: [{"BLOCK": 4096 // side(C)}],
    writes=("delta", "other_delta"),
)
def _deltas(
    tensors: tl.tuple,
    delta: "Unaligned",
    other_delta: "Unaligned",
    count: tl.int64,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each query's result times its gradient, which the softmax's gradient subtracts."""
    result, grad = tensors[0], tensors[1]
    if tl.program_id(0) % 2 == 1:
        result, grad, delta = tensors[2], tensors[3], other_delta
    first, index = (tl.program_id(0) // 2).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    at = (index, index < tl.minimum(count - first, BLOCK).to(tl.int32))
    product = load_tile(result + first * C, at, C).to(tl.float32) * load_tile(
        grad + first * C, at, C
    )
    tl.store(delta + first + index, tl.sum(product, 1), at[1])


def _diagonal_tiles(own: Tensor, C: int, CV: int, arch: int) -> list[Tile]:
    size = max(C, CV) * own.element_size()
    block = 64 if size <= 128 else 32 if size <= 256 else 16
    stages = 1 if own.element_size() == 4 else 3 if size <= 32 and arch == 90 else 2
    return [{"BLOCK": block, "num_warps": 4, "num_stages": stages}]


@triton_kernel(
    programs=lambda groups, width, HEADS, BLOCK: groups * HEADS * (2 * cdiv(width, BLOCK) - 1),
    candidates=_diagonal_tiles,
    updates=("sums",),
)
def _bias_gradient(
    own: tl.tensor,
    own_value: "tl.tensor | None",
    own_grad: tl.tensor,
    own_logsumexp: "Unaligned",
    own_delta: "Unaligned",
    other: tl.tensor,
    other_value: tl.tensor,
    other_grad: "tl.tensor | None",
    other_logsumexp: "Unaligned",
    other_delta: "Unaligned",
    bias: "Unaligned",
    sums: "Unaligned",
    rows: int,
    groups: int,
    width: int,
    lowest: int,
    highest: int,
    step: int,
    scale: float,
    C: tl.constexpr,
    CV: tl.constexpr,
    HEADS: tl.constexpr,
    OWN_STRIDE: tl.constexpr,
    OTHER_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    BAND: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum the scores' gradient over one diagonal of tiles, in a group of image rows.

    Those tiles all use the same entries of the bias, so they are added up in registers, and only
    their total is summed along its own diagonals.
    """
    tiles, program = tl.cdiv(width, BLOCK), tl.program_id(0)
    head, group = program % HEADS, program // HEADS // (2 * tiles - 1)
    diagonal = program // HEADS % (2 * tiles - 1) - (tiles - 1)
    offset, length = diagonal * BLOCK, tiles - tl.abs(diagonal)
    if BAND != 0:  # noqa: SIM102 (only this test is made at compile time)
        if (offset + BLOCK <= lowest) | (offset - BLOCK >= highest):
            return
    total, span = tl.zeros((BLOCK, BLOCK), tl.float32), (1, width, width)
    band = (lowest, highest, step)
    biases = masked_scores(total, None, offset, scale, _middle(bias, head, width), band, BAND)
    for index in range(tl.cdiv(rows - group, groups) * length):
        origin = (group + index // length * groups).to(tl.int64) * width
        first = tl.maximum(offset, 0) + index % length * BLOCK
        tile = token_tile(origin, span, first, 0, BLOCK)
        partners = token_tile(origin, span, first - offset, 0, BLOCK)
        scored = load_tokens(own + head * C, tile, C, OWN_STRIDE)
        partner = load_tokens(other + head * C, partners, C, OTHER_STRIDE)
        products = tl.dot(scored, tl.trans(partner), input_precision=PRECISION)
        scores = tl.fma(products, scale * LOG2_E, biases)
        if not (tile[3] & partners[3]):
            scores = tl.where(tile[2][:, None] & partners[2][None, :], scores, float("-inf"))
        query = _load_query(own_grad, own_logsumexp, own_delta, tile, head, CV, HEADS)
        its_value = load_tokens(other_value + head * CV, partners, CV, VALUE_STRIDE)
        total += _through_rows(scores, query, its_value, PRECISION)
        if other_grad is not None:
            its = _load_query(other_grad, other_logsumexp, other_delta, partners, head, CV, HEADS)
            value = load_tokens(own_value + head * CV, tile, CV, VALUE_STRIDE)
            total += _through_columns(scores, its, value, PRECISION)[0]

    # Rotate each row, so that column m holds diagonal m and, above it, diagonal m - BLOCK.
    m = tl.arange(0, BLOCK)
    rotated = tl.gather(total, (m[:, None] - m[None, :]) & (BLOCK - 1), 1)
    for part in tl.static_range(2):
        entry = offset + m - part * BLOCK + width - 1
        on_it = (m[:, None] < m[None, :]) if part else (m[:, None] >= m[None, :])
        line = sums + ((2 * group + part) * HEADS + head) * (2 * width - 1)
        live = (entry >= 0) & (entry < 2 * width - 1)
        tl.store(line + entry, tl.sum(tl.where(on_it, rotated, 0.0), 0), live)
