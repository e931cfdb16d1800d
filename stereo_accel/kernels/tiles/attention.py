"""The one attention body, for rows and for patches, which differ only in addressing.

A sequence is an image row (PATCH is 0) or a patch. Its `span` is its real rows, its real columns
and the image's width. A `band` is the lowest and highest disparity and the step between them;
BAND is 0 for no band, 1 for a step of one, and 2 for any step.
"""

import triton
import triton.language as tl

from stereo_accel.kernels.tiles.loads import load_without_conversion
from stereo_accel.kernels.tiles.pointwise import load_columns, side, store_tile

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def find_tile(
    height: tl.tensor,
    width: tl.tensor,
    COPIES: tl.constexpr,
    PATCH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """This program's sequence (its first pixel and span), first token, and one of COPIES.

    The tiles of a sequence, for every head and both views, run together and so share the cache.
    """
    tiles = tl.cdiv(width if PATCH == 0 else PATCH * PATCH, BLOCK)
    first, rest = tl.program_id(0) % tiles * BLOCK, tl.program_id(0) // tiles
    copy, sequence = rest % COPIES, rest // COPIES
    if PATCH == 0:
        origin, span = sequence.to(tl.int64) * width, (tl.full((), 1, tl.int32), width, width)
    else:
        down, across = tl.cdiv(height, PATCH), tl.cdiv(width, PATCH)
        image, y, x = sequence // (down * across), sequence // across % down, sequence % across
        origin = (image.to(tl.int64) * height + y * PATCH) * width + x * PATCH
        span = (tl.minimum(height - y * PATCH, PATCH), tl.minimum(width - x * PATCH, PATCH), width)
    return origin, span, first, copy


@triton.jit
def token_tile(
    origin: tl.tensor, span: tl.tuple, first: tl.tensor, PATCH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """BLOCK tokens as `(base pixel, offsets from it, which are real, whether all are real)`.

    The offsets do not depend on `first` where that can be avoided, so a loop only moves the base.
    """
    token = tl.arange(0, BLOCK)
    if PATCH == 0:
        base, offsets, real = origin + first, token, token < span[1] - first
        whole = first + BLOCK <= span[1]
    else:
        if BLOCK % PATCH == 0:
            top = first // PATCH
        else:
            top, token = 0, first + token
        y, x = token // PATCH, token % PATCH
        base, offsets = origin + top * span[2], y * span[2] + x
        real = (y < span[0] - top) & (x < span[1])
        whole = (first + BLOCK <= span[0] * PATCH) & (span[1] == PATCH)
    return base, offsets, real, whole


@triton.jit
def tokens(
    origin: tl.tensor, span: tl.tuple, first: tl.tensor, PATCH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The pixels of BLOCK tokens, and which of them are real."""
    tile = token_tile(origin, span, first, PATCH, BLOCK)
    return tile[0] + tile[1].to(tl.int64), tile[2]


@triton.jit
def load_tokens(
    tensor: tl.tensor, tile: tl.tuple, C: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """The first C channels of a `token_tile`."""
    c = tl.arange(0, side(C))[None, :]
    pointers = tensor + tile[0] * STRIDE + (tile[1][:, None] * STRIDE + c)
    return tl.load(pointers, tile[2][:, None] & (c < C), 0)


@triton.jit
def partner_tokens(
    span: tl.tuple,
    first: tl.tensor,
    band: tl.tuple,
    PATCH: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The range of tokens that a tile meets. A band skips the rest."""
    if BAND == 0:
        bounds = (tl.full((), 0, tl.int32), span[1] if PATCH == 0 else span[0] * PATCH)
    else:
        bounds = (tl.maximum(first - band[1], 0), tl.minimum(first + BLOCK - band[0], span[1]))
    return bounds


@triton.jit
def masked_scores(
    products: tl.tensor,
    partners: "tl.tuple | None",
    offset: tl.tensor,
    scale: tl.tensor,
    bias: "tl.tensor | None",
    band: tl.tuple,
    BAND: tl.constexpr,
) -> tl.tensor:
    """Scores in base 2, with -inf where a pair is excluded.

    `partners` is the columns' `token_tile`, or None if padding columns do no harm. `offset` is the
    disparity of the first pair, and `bias` points at the entry for disparity 0, in base 2.
    """
    own_x, other_x = tl.arange(0, products.shape[0]), tl.arange(0, products.shape[1])
    # An explicit fma rounds the scores alike in every pass. A plain product might be fused with
    # the subtraction of the peak, and its rounding error would then overflow for huge scores.
    added = 0.0
    if bias is not None:
        added = load_without_conversion((bias + offset + own_x)[:, None] - other_x[None, :])
    scores = products if scale is None else tl.fma(products, scale * LOG2_E, added)
    # Most tiles lie wholly inside the image and the band, and branch past the masks.
    if partners is not None:  # noqa: SIM102 (only this test is made at compile time)
        if not partners[3]:
            scores = tl.where(partners[2][None, :], scores, float("-inf"))
    if BAND != 0:
        lowest, highest = offset - products.shape[1] + 1, offset + products.shape[0] - 1
        if (lowest < band[0]) | (highest > band[1]) | (BAND == 2):
            above_lowest = (own_x + (offset - band[0]))[:, None] - other_x[None, :]
            allowed = above_lowest.to(tl.uint32) <= (band[1] - band[0]).to(tl.uint32)
            if BAND == 2:
                allowed &= above_lowest % band[2] == 0
            scores = tl.where(allowed, scores, float("-inf"))
    return scores


@triton.jit
def attend(
    query: "tl.tensor | tl.tuple",
    keys: tl.tensor,
    values: "tl.tensor | None",
    origin: tl.tensor,
    span: tl.tuple,
    first: tl.tensor,
    scale: "tl.tensor | None",
    C: tl.constexpr,
    PATCH: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    CV: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    band: "tl.tuple | None" = None,
    BAND: tl.constexpr = 0,
    CHUNK: tl.constexpr = 0,
    bias: "tl.tensor | None" = None,
    key_scales: "tl.tensor | None" = None,
) -> tl.tuple:
    """Attention for a tile of queries: the result and its log2-sum-exp. Values default to the keys.

    With a CHUNK, `query` is `(address, at)` in the keys' layout, and is read again for every tile
    of keys, CHUNK channels at a time, because three TF32 products would hold it twice in registers.
    `key_scales` replaces `scale` by a factor for each key, which gives scores in base 2.

    Subtracting a running maximum takes half of the loop's instructions, and only scores beyond
    about 50 need it. So a first pass goes without, and is repeated with it if a sum left its range.
    """
    BLOCK: tl.constexpr = query.shape[0] if CHUNK == 0 else query[1][0].shape[0]
    # float16 has no room for such weights, and a band may leave a query with no key.
    FIRST: tl.constexpr = int(keys.dtype.element_ty == tl.float16 or BAND != 0)
    start, stop = partner_tokens(span, first, band, PATCH, BAND, BLOCK)
    peak, mass = tl.full((BLOCK,), 0.0, tl.float32), tl.full((BLOCK,), 0.0, tl.float32)
    total = tl.full((BLOCK, side(CV)), 0.0, tl.float32)
    for SHIFTED in tl.static_range(FIRST, 2):
        if SHIFTED == FIRST or tl.max(tl.abs(tl.log2(mass)), 0) > 80:
            # A finite start keeps inf - inf out of a query that meets no key.
            peak = tl.full((BLOCK,), -3e38 * SHIFTED, tl.float32)
            masses = tl.full((BLOCK, 8), 0.0, tl.float32)  # each thread adds up its own columns
            total = tl.full((BLOCK, side(CV)), 0.0, tl.float32)
            # Optimising a second pass, which is rare, would take registers from the first.
            for key_first in tl.range(
                start, stop, KEYS,
                num_stages=1 if SHIFTED > FIRST else None, disable_licm=SHIFTED > FIRST,
            ):  # fmt: skip
                partners = token_tile(origin, span, key_first, PATCH, KEYS)
                if CHUNK == 0:
                    key = load_tokens(keys, partners, C, KEY_STRIDE)
                    products = tl.dot(query, tl.trans(key), input_precision=PRECISION)
                else:
                    products = tl.full((BLOCK, KEYS), 0.0, tl.float32)
                    at = tokens(origin, span, key_first, PATCH, KEYS)
                    for channel in range(0, C, CHUNK):
                        c = channel + tl.arange(0, CHUNK)
                        own = load_columns(query[0], query[1], c, C, KEY_STRIDE)
                        other = load_columns(keys, at, c, C, KEY_STRIDE)
                        products = tl.dot(own, tl.trans(other), products, input_precision=PRECISION)
                if key_scales is not None:
                    products *= tl.load(key_scales + partners[0] + partners[1], partners[2], 0.0)
                offset = first - key_first
                scores = masked_scores(products, partners, offset, scale, bias, band, BAND)
                if SHIFTED:
                    new_peak = tl.maximum(peak, tl.max(scores, 1))
                    shrink, peak = tl.exp2(peak - new_peak)[:, None], new_peak
                    scores, masses, total = scores - peak[:, None], masses * shrink, total * shrink
                weights = tl.exp2(scores)
                masses += tl.sum(weights.reshape(BLOCK, KEYS // 8, 8), 1)
                value = key if values is None else load_tokens(values, partners, CV, VALUE_STRIDE)
                weights, value = weights.to(keys.dtype.element_ty), value.to(keys.dtype.element_ty)
                total = tl.dot(weights, value, total, input_precision=PRECISION)
            mass = tl.sum(masses, 1)
    mass = tl.where(mass == 0, 1.0, mass)
    return total * (1 / mass)[:, None], peak + tl.log2(mass)


@triton.jit
def store_attention_gradient(
    d_average: tl.tensor,
    average: tl.tensor,
    grad_out: tl.tensor,
    delta_out: tl.tensor,
    at: tl.tuple,
    C: tl.constexpr,
) -> None:
    """Store the gradient of attention's result, and the delta that goes with it as rounded."""
    d_average = d_average.to(grad_out.dtype.element_ty)
    store_tile(grad_out, at, d_average, C)
    tl.store(delta_out + at[0], tl.sum(d_average.to(tl.float32) * average, 1), at[1])
