"""Rows and patches of `[B, C, H, W]` tensors, arranged for either style's `attend`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PATCH = 16


def band_mask(width: int, band: range, device: torch.device) -> Tensor:
    columns = torch.arange(width, device=device)
    disparity = columns[:, None] - columns
    return (disparity >= band[0]) & (disparity <= band[-1])


def along_rows(attend: Callable, query: Tensor, key: Tensor, value: Tensor, *mask: Any) -> Tensor:
    return attend(*(t.movedim(1, -1) for t in (query, key, value)), *mask).movedim(-1, 1)


def both_ways(attend: Callable, *views: Tensor, masks: tuple = ((), ())) -> tuple[Tensor, Tensor]:
    q_left, q_right, v_left, v_right = views
    return (
        along_rows(attend, q_left, q_right, v_right, *masks[0]),
        along_rows(attend, q_right, q_left, v_left, *masks[1]),
    )


def both_ways_sharing_scores(*views: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    q_left, q_right, v_left, v_right = (view.movedim(1, -1) for view in views)
    scores = q_left @ q_right.mT * q_left.shape[-1] ** -0.5
    scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
    to_left, to_right = scores.softmax(-1) @ v_right, scores.mT.softmax(-1) @ v_left
    return to_left.movedim(-1, 1), to_right.movedim(-1, 1)


def as_mask(attend: Callable, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    mask = bias.float().unfold(1, query.shape[2], 1).flip(2)[None]
    return attend(query, key, value, mask.to(query.dtype))


def with_bias(attend: Callable, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Rows with a relative position bias, `[heads, 2W - 1]`, which `attend` takes last."""
    batch, _, height, width = query.shape
    rows = (
        t.movedim(1, -1).flatten(0, 1).unflatten(2, (len(bias), -1)) for t in (query, key, value)
    )
    out = attend(*(t.transpose(1, 2) for t in rows), bias)
    return out.transpose(1, 2).reshape(batch, height, width, -1).movedim(-1, 1)


def to_patches(pixels: Tensor) -> Tensor:
    """`[B, H, W, C]` to `[B, patches, PATCH^2, C]`."""
    _, height, width, _ = pixels.shape
    if height % PATCH or width % PATCH:
        pixels = F.pad(pixels, (0, 0, 0, -width % PATCH, 0, -height % PATCH))
    tiles = pixels.unflatten(2, (-1, PATCH)).unflatten(1, (-1, PATCH)).transpose(2, 3)
    return tiles.flatten(3, 4).flatten(1, 2)


def from_patches(patches: Tensor, height: int, width: int) -> Tensor:
    tiles = patches.unflatten(2, (PATCH, PATCH)).unflatten(1, (-(-height // PATCH), -1))
    return tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)[:, :height, :width]


def real_keys(height: int, width: int, device: torch.device) -> Tensor | None:
    if height % PATCH == width % PATCH == 0:
        return None
    return to_patches(torch.ones(1, height, width, 1, device=device)).mT.contiguous() > 0


def in_patches(attend: Callable, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    size = query.shape[2:]
    patches = (to_patches(t.movedim(1, -1)) for t in (query, key, value))
    return from_patches(attend(*patches, real_keys(*size, query.device)), *size).movedim(-1, 1)
