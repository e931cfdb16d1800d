"""Operators as fast as stock PyTorch makes them, once compiled: channels last, SDPA, no loops."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

attend = F.scaled_dot_product_attention


def compiled(function: Callable) -> Callable:
    """Compiled for one shape at a time. The CPU only checks these rivals, and does so eagerly."""
    return torch.compile(function, dynamic=False) if torch.cuda.is_available() else function


@functools.cache
def band_blocks(width: int, band: range, device: torch.device) -> BlockMask:
    lowest, highest = band[0], band[-1]

    def allowed(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query - key >= lowest) & (query - key <= highest)

    return create_block_mask(allowed, None, None, width, width, device=device)


def flex_attend(query: Tensor, key: Tensor, value: Tensor, blocks: BlockMask) -> Tensor:
    return flex_attention(query, key, value, block_mask=blocks)


def flex_attend_with_bias(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    def biased(score: Tensor, batch: Tensor, head: Tensor, x: Tensor, other_x: Tensor) -> Tensor:
        return score + bias[head, x - other_x + (query.shape[2] - 1)]

    return flex_attention(query, key, value, biased)


def _gathered(left: Tensor, right: Tensor, depth: int) -> tuple[Tensor, Tensor, Tensor]:
    """Both views as `[B, D, H, W, C]`, and where they overlap."""
    columns, shifts = (torch.arange(n, device=left.device) for n in (left.shape[3], depth))
    source = columns - shifts[:, None]
    shifted = right.movedim(1, -1)[:, :, source.clamp(min=0)].transpose(1, 2)
    return left.movedim(1, -1)[:, None].expand_as(shifted), shifted, source[:, None, :, None] >= 0


def concat_volume(left: Tensor, right: Tensor, depth: int) -> Tensor:
    left, right, inside = _gathered(left, right, depth)
    return (torch.cat([left, right], -1) * inside).movedim(-1, 1)


def difference_volume(left: Tensor, right: Tensor, depth: int) -> Tensor:
    left, right, inside = _gathered(left, right, depth)
    return ((left - right) * inside).movedim(-1, 1)


def correlation_volume(left: Tensor, right: Tensor, depth: int, groups: int) -> Tensor:
    left, right, inside = _gathered(left, right, depth)
    return ((left * right).unflatten(-1, (groups, -1)).mean(-1) * inside).movedim(-1, 1)


def unfolded_correlation_volume(left: Tensor, right: Tensor, depth: int, groups: int) -> Tensor:
    windows = F.pad(right, (depth - 1, 0)).unfold(3, right.shape[3], 1)
    products = left.unsqueeze(2) * windows.flip(3).movedim(3, 2)
    return products.unflatten(1, (groups, -1)).mean(2)


def sampled_volume(left: Tensor, right: Tensor, disparities: Tensor, groups: int = 0) -> Tensor:
    """Two gathers along the row, where `grid_sample` makes four."""
    batch, channels, height, width = left.shape
    x = (torch.arange(width, device=left.device) - disparities)[..., None]
    rows = right.float().movedim(1, -1)[:, None].expand(batch, x.shape[1], height, width, channels)
    warped = 0
    for column in x.floor(), x.floor() + 1:
        taken = column.clamp(0, width - 1)
        weight = (1 - (x - column).abs()) * (taken == column)
        warped = warped + weight * rows.gather(3, taken.long().expand_as(rows))
    own = left.movedim(1, -1)[:, None].expand_as(rows)
    if groups:
        return (own * warped).unflatten(-1, (groups, -1)).mean(-1).to(left.dtype).movedim(-1, 1)
    return torch.cat([own, warped.to(left.dtype)], -1).movedim(-1, 1)


def mean_of_likeliest(cost: Tensor, top_k: int) -> Tensor:
    """Repeated `max`, which the compiler fuses, and which breaks ties as a stable sort does."""
    rest, index = cost.float(), torch.arange(cost.shape[1], device=cost.device)[:, None, None]
    picks = []
    for _ in range(top_k):
        picks.append(rest.max(1, keepdim=True))
        rest = rest.masked_fill(index == picks[-1].indices, -torch.inf)
    logits, levels = (torch.cat(each, 1) for each in zip(*picks, strict=True))
    return (logits.softmax(1) * levels).sum(1)


def _hats(inputs: int, outputs: int, like: Tensor) -> Tensor:
    """Linear resizing as a matrix, whose gradient, unlike interpolate's, needs no atomics."""
    centres = (torch.arange(outputs, device=like.device) + 0.5) * (inputs / outputs) - 0.5
    distance = centres.clamp(0, inputs - 1)[:, None] - torch.arange(inputs, device=like.device)
    return (1 - distance.abs()).relu().to(like.dtype)


def _mix_along(pixels: Tensor, dim: int, matrix: Tensor) -> Tensor:
    """`matrix` applied along one axis of a contiguous tensor, with no transposing copy."""
    before, after = pixels.shape[:dim], pixels.shape[dim + 1 :]
    stack = pixels.reshape(math.prod(before), pixels.shape[dim], -1)
    return matrix.expand(len(stack), -1, -1).bmm(stack).view(*before, -1, *after)


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    pixels = x.movedim(1, -1)
    for dim in range(len(size), 0, -1):
        pixels = _mix_along(pixels, dim, _hats(pixels.shape[dim], size[dim - 1], x))
    return pixels.movedim(-1, 1)


def soft_argmin(cost: Tensor, size: Sequence[int] | None = None) -> Tensor:
    with torch.autocast(cost.device.type, enabled=False):
        logits = cost.float()
        if size is not None:
            deep, tall, wide = (_hats(*n, logits) for n in zip(cost.shape[1:], size, strict=True))
            logits = _mix_along(tall @ (logits @ wide.T), 1, deep)
        index = torch.arange(logits.shape[1], device=cost.device)
        return (logits.softmax(1) * index[:, None, None]).sum(1)


def correlation_lookup(pyramid: Sequence[Tensor], x: Tensor, radius: int) -> Tensor:
    offsets, samples = torch.arange(-radius, radius + 2, device=x.device), []
    for index, level in enumerate(pyramid):
        position = x[..., None] / 2**index
        wanted = position.floor().long() + offsets
        taken = wanted.clamp(0, level.shape[3] - 1)
        row = (level.gather(3, taken) * (taken == wanted)).float()
        samples.append(row[..., :-1].lerp(row[..., 1:], position - position.floor()))
    return torch.cat(samples, 3).movedim(3, 1).to(pyramid[0].dtype)


def local_mean(pixels: Tensor, window: Sequence[int]) -> Tensor:
    """Window means of `[B, H, W, C]`, as products with banded matrices on the tensor cores."""
    if pixels.shape[1] <= window[0] and pixels.shape[2] <= window[1]:
        return pixels.mean((1, 2), keepdim=True)
    for dim in (1, 2):
        length = pixels.shape[dim]
        size, index = min(window[dim - 1], length), torch.arange(length, device=pixels.device)
        offset = index - (index[:, None] - (size - 1) // 2).clamp(0, length - size)
        pixels = _mix_along(pixels, dim, ((offset >= 0) & (offset < size)).to(pixels.dtype)) / size
    return pixels
