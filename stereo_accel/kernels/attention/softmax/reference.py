"""Attention along rows and inside patches, in plain PyTorch."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stereo_accel.kernels.runtime.backend import exporting, tracing
from stereo_accel.kernels.runtime.gradients import wants_gradient
from stereo_accel.kernels.runtime.precision import without_autocast

# A mask is built for this many queries at a time, so that it stays linear in the width.
MASKED_QUERIES = 512
SAVED_SCORES = 1 << 24
# On the CPU, short rows are faster with their scores stored: for up to this many keys, which keeps
# memory linear in the image, and about as many at a time as fit a cache.
FEW_KEYS = 320
CACHED_SCORES = 1 << 18


def along_rows(
    tensors: Sequence[Tensor],
    scale: float,
    band: range | None,
    heads: int = 1,
    bias: Tensor | None = None,
) -> list[Tensor]:
    """A query, a key and a value give one direction. Two queries and two values give both."""
    rows = [t.permute(0, 2, 3, 1) for t in tensors]
    if heads > 1:  # SDPA has two batch axes, and the heads need one of them
        rows = [t.flatten(0, 1).unflatten(2, (heads, -1)).transpose(1, 2) for t in rows]
    if _scores_are_faster(tensors):
        results = _by_scores(rows, scale, band, bias)
    else:
        results = [_one_direction(rows[0], rows[1], rows[-1], scale, band, bias)]
        if len(tensors) == 4:
            band = None if band is None else range(-band[-1], 1 - band[0], band.step)
            bias = None if bias is None else bias.flip(1)
            results.append(_one_direction(rows[1], rows[0], rows[2], scale, band, bias))
    if heads > 1:
        images = tensors[0].shape[0], tensors[0].shape[2]
        results = [out.transpose(1, 2).flatten(2).unflatten(0, images) for out in results]
    return [out.permute(0, 3, 1, 2) for out in results]


def _mask(query: Tensor, offsets: Tensor, band: range | None, bias: Tensor | None) -> Tensor:
    """What is added to the scores at these disparities: the bias, and -inf outside the band."""
    mask = query.new_zeros(()) if bias is None else bias[None, :, offsets + (query.shape[2] - 1)]
    if band is not None:
        allowed = (offsets >= band[0]) & (offsets <= band[-1])
        allowed = allowed if band.step == 1 else allowed & ((offsets - band[0]) % band.step == 0)
        mask = torch.where(allowed, mask, -torch.inf)
    return mask.to(query.dtype)


def _one_direction(
    query: Tensor, key: Tensor, value: Tensor, scale: float, band: range | None, bias: Tensor | None
) -> Tensor:
    if band is None and bias is None:
        return _attend(query, key, value, scale)
    rows, heads, width, _ = query.shape
    x = torch.arange(width, device=query.device)

    def attend(queries: slice, keys: slice) -> Tensor:
        mask = _mask(query, x[queries, None] - x[keys], band, bias)
        has_key = (mask != -torch.inf).any(-1, keepdim=True)
        mask = torch.where(has_key, mask, 0)
        out = _attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], scale, mask)
        return out * has_key

    if tracing() or width == 0:
        return attend(slice(None), slice(None))
    step, run = MASKED_QUERIES, attend
    # SDPA stores the scores to differentiate a mask, so take few at a time and recompute them.
    if bias is not None and wants_gradient(bias) and rows * heads * width**2 > SAVED_SCORES:
        step = max(SAVED_SCORES // (rows * heads * width), 1)
        run = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    lowest, highest = (-width, width) if band is None else (band[0], band[-1])
    chunks = []
    for first in range(0, width, step):
        start = min(max(first - highest, 0), width - 1)
        keys = slice(start, max(first + step - lowest, start + 1))
        chunks.append(run(slice(first, first + step), keys))
    return torch.cat(chunks, 2)


def patch_attention(
    query: Tensor, key: Tensor, value: Tensor, patch: int, heads: int, scale: float
) -> Tensor:
    batch, channels, height, width = value.shape
    down, across = (height + patch - 1) // patch, (width + patch - 1) // patch
    padding = (0, 0, 0, across * patch - width, 0, down * patch - height)
    ragged = exporting() or any(padding)

    def partition(tensor: Tensor, heads: int) -> Tensor:
        count, depth = tensor.shape[0], tensor.shape[1] // heads
        pixels = tensor.permute(0, 2, 3, 1)
        pixels = F.pad(pixels, padding) if ragged else pixels
        tiles = pixels.reshape(count, down, patch, across, patch, heads, depth)
        return tiles.permute(0, 1, 3, 5, 2, 4, 6).reshape(
            count * down * across, heads, patch * patch, depth
        )

    real = partition(torch.ones_like(value[:, :1]), 1).mT > 0 if ragged else None
    queries, keys, values = (partition(t, heads) for t in (query, key, value))
    out = _attend(queries, keys, values, scale, real)
    out = out.reshape(batch, down, across, heads, patch, patch, channels // heads)
    out = out.permute(0, 1, 4, 2, 5, 3, 6).reshape(batch, down * patch, across * patch, channels)
    return F.pad(out, [-amount for amount in padding]).permute(0, 3, 1, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None
) -> Tensor:
    # SDPA stores the scores unless all three have the same number of channels, innermost.
    channels = max(query.shape[-1], value.shape[-1])
    if query.is_cuda:
        channels += -channels % 8

    def widened(t: Tensor) -> Tensor:
        t = t if t.shape[-1] == channels else F.pad(t, (0, channels - t.shape[-1]))
        return t if t.stride(-1) == 1 else t.contiguous()

    queries, keys, values = map(widened, (query, key, value))
    out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    return out[..., : value.shape[-1]]


def _scores_are_faster(tensors: Sequence[Tensor]) -> bool:
    """Half precision needs SDPA's wider scores, but its bfloat16 backward pass crawls."""
    query = tensors[0]
    if not query.is_cpu or tracing() or query.shape[3] > FEW_KEYS or not query.numel():
        return False
    if query.dtype == torch.bfloat16:
        return any(tensor.requires_grad for tensor in tensors)
    return query.dtype != torch.float16


def _by_scores(
    rows: list[Tensor], scale: float, band: range | None, bias: Tensor | None
) -> list[Tensor]:
    """Both directions share the stored scores. `rows` are as SDPA takes them."""
    first, second, width, _ = rows[0].shape
    mask = has_partner = None
    if band is not None or bias is not None:
        # Query x meets the window of this table that starts at x, backwards.
        table = _mask(rows[0], torch.arange(1 - width, width, device="cpu"), band, bias)
        if bias is not None or 0 not in (band or ()):
            has_partner = table.detach().unfold(-1, width, 1).amax(-1, keepdim=True) != -torch.inf
        # Finite, so that a pixel with no partner gives no NaN before it is set to 0.
        mask = table.clamp(min=torch.finfo(table.dtype).min / 2).unfold(-1, width, 1).flip(-1)

    def attend(query: Tensor, key: Tensor, *values: Tensor) -> list[Tensor]:
        scores = query @ key.mT
        scores = scores.mul_(scale) if mask is None else mask.add(scores, alpha=scale)
        results = [scores.softmax(3) @ values[-1]]
        return results + [scores.softmax(2).mT @ value for value in values[:-1]]

    axis = int(second > first and (bias is None or len(bias) == 1))
    step = max(CACHED_SCORES // ((second, first)[axis] * width**2), 1)
    with without_autocast(rows[0]):
        if step >= rows[0].shape[axis]:
            results = attend(*rows)
        else:
            chunks = map(attend, *(each.split(step, axis) for each in rows))
            results = [torch.cat(parts, axis) for parts in zip(*chunks, strict=True)]
    if has_partner is None:
        return results
    return [out * (has_partner.flip(-2) if i else has_partner) for i, out in enumerate(results)]
