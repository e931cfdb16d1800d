"""Operators written the obvious way, as papers' code does: loops, stored scores, interpolate."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    scores = query @ key.mT * query.shape[-1] ** -0.5
    if mask is not None and mask.is_floating_point():
        return (scores + mask).softmax(-1) @ value
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ value


def _looped_volume(left: Tensor, right: Tensor, depth: int, channels: int, combine) -> Tensor:
    batch, _, height, width = left.shape
    volume = left.new_zeros(batch, channels, depth, height, width)
    for d in range(min(depth, width)):
        volume[:, :, d, :, d:] = combine(left[..., d:], right[..., : width - d])
    return volume


def concat_volume(left: Tensor, right: Tensor, depth: int) -> Tensor:
    return _looped_volume(left, right, depth, 2 * left.shape[1], lambda a, b: torch.cat([a, b], 1))


def difference_volume(left: Tensor, right: Tensor, depth: int) -> Tensor:
    return _looped_volume(left, right, depth, left.shape[1], torch.sub)


def correlation_volume(left: Tensor, right: Tensor, depth: int, groups: int) -> Tensor:
    def correlate(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).unflatten(1, (groups, -1)).mean(2)

    return _looped_volume(left, right, depth, groups, correlate)


def sampled_volume(left: Tensor, right: Tensor, disparities: Tensor, groups: int = 0) -> Tensor:
    """A correlation in `groups`, or else a concatenation."""
    _, depth, height, width = disparities.shape
    x = torch.arange(width, device=left.device) - disparities
    y = torch.linspace(-1, 1, height, device=left.device)[:, None].expand_as(x)
    grid = torch.stack([2 * x / (width - 1) - 1, y], -1).flatten(1, 2)
    warped = F.grid_sample(right.float(), grid, align_corners=True).to(right.dtype)
    warped = warped.unflatten(2, (depth, height))
    if groups:
        return (left[:, :, None] * warped).unflatten(1, (groups, -1)).mean(2)
    return torch.cat([left[:, :, None].expand_as(warped), warped], 1)


def mean_of_hypotheses(cost: Tensor, values: Tensor) -> Tensor:
    return (cost.float().softmax(1) * values).sum(1)


def mean_of_likeliest(cost: Tensor, top_k: int) -> Tensor:
    logits, levels = cost.float().sort(dim=1, descending=True, stable=True)
    return mean_of_hypotheses(logits[:, :top_k], levels[:, :top_k])


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, size, mode="bilinear" if len(size) == 2 else "trilinear")


def soft_argmin(cost: Tensor, size: Sequence[int] | None = None) -> Tensor:
    cost = cost.float() if size is None else resize(cost.float()[:, None], size)[:, 0]
    return (cost.softmax(1) * torch.arange(cost.shape[1], device=cost.device)[:, None, None]).sum(1)


def correlation_lookup(pyramid: Sequence[Tensor], x: Tensor, radius: int) -> Tensor:
    offsets, samples = torch.arange(-radius, radius + 1, device=x.device), []
    for index, level in enumerate(pyramid):
        columns = (2 * (x.reshape(-1, 1, 1) / 2**index + offsets) + 1) / level.shape[3] - 1
        grid = torch.stack([columns, torch.zeros_like(columns)], -1)
        rows = level.float().reshape(-1, 1, 1, level.shape[3])
        samples.append(F.grid_sample(rows, grid, align_corners=False).view(*x.shape, -1))
    return torch.cat(samples, 3).permute(0, 3, 1, 2).contiguous()


def convex_upsample(disparity: Tensor, weights: Tensor, factor: int) -> Tensor:
    batch, height, width = disparity.shape
    shares = weights.reshape(batch, 9, factor, factor, height, width).softmax(1)
    around = F.unfold(factor * disparity[:, None], 3, padding=1).view(batch, 9, 1, 1, height, width)
    fine = (shares * around).sum(1).permute(0, 3, 1, 4, 2)
    return fine.reshape(batch, factor * height, factor * width)


def local_mean(x: Tensor, window: Sequence[int]) -> Tensor:
    """Window means of `[B, C, H, W]` from a summed-area table, repeated towards the borders."""
    height, width = x.shape[2:]
    tall, wide = min(window[0], height), min(window[1], width)
    if (tall, wide) == (height, width):
        return x.mean((2, 3), keepdim=True)
    table = F.pad(x.cumsum(3).cumsum(2), (1, 0, 1, 0))
    strips = table[:, :, tall:] - table[:, :, :-tall]
    means = (strips[..., wide:] - strips[..., :-wide]) / (tall * wide)
    return F.pad(means, ((wide - 1) // 2, wide // 2, (tall - 1) // 2, tall // 2), mode="replicate")


def _without_small_regions(mask: np.ndarray, least: int) -> np.ndarray:
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    return mask & (np.bincount(labels.ravel())[labels] >= least)


@torch.compiler.disable
def valid_mask(received: Tensor) -> Tensor:
    """Thresholded on the device, and cleaned up on the CPU."""
    y, x = np.ogrid[-3:4, -3:4]
    masks = []
    for invalid in (received <= 0.1).cpu().numpy():
        invalid = ~_without_small_regions(~_without_small_regions(invalid, 20), 10)
        masks.append(~ndimage.binary_closing(np.pad(invalid, 3), x * x + y * y <= 9)[3:-3, 3:-3])
    return torch.from_numpy(np.stack(masks)).to(received.device)[..., None]


def stereo_consistency(q_left: Tensor, q_right: Tensor, left: Tensor, right: Tensor) -> Tensor:
    q_left, q_right, left, right = (t.permute(0, 2, 3, 1) for t in (q_left, q_right, left, right))
    scores = q_left @ q_right.mT * q_left.shape[-1] ** -0.5
    forth, back = scores.softmax(-1), scores.mT.softmax(-1)
    identity, total = torch.eye(scores.shape[-1], device=scores.device), 0
    for there, home, own, other in (forth, back, left, right), (back, forth, right, left):
        valid = valid_mask(home.detach().sum(2))
        photometric = (valid * (own - there @ other)).abs().mean()
        vertical = (there[:, 1:] - there[:, :-1]).abs().mean()
        diagonal = (there[:, :, 1:, 1:] - there[:, :, :-1, :-1]).abs().mean()
        cycle = ((there @ home - identity) * valid.mT).abs().mean()
        total = total + photometric + 0.1 * (vertical + diagonal) + cycle
    return total
