"""The definition of soft-argmin, in plain PyTorch.

Trilinear resizing is separable. Resizing the rows first leaves every output row independent of
the others, so the large volume can be made a few rows at a time.
"""

from collections.abc import Sequence
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stereo_accel.kernels.runtime.backend import tracing
from stereo_accel.kernels.runtime.gradients import wants_gradient
from stereo_accel.kernels.runtime.layout import channels_last, is_channels_last
from stereo_accel.kernels.runtime.precision import at_least_float32, without_autocast

# Elements of the large volume: how many fit a CPU's cache, and how many may exist at once.
CACHED_ELEMENTS = 1 << 20
STORED_ELEMENTS = 1 << 26
_FEWEST_ALONG_A_VECTOR = 32  # levels, for a softmax over the innermost axis to be quick


def soft_argmin(
    cost: Tensor,
    size: Sequence[int] | None,
    align_corners: bool,
    values: Tensor | None = None,
    top_k: int | None = None,
) -> Tensor:
    with without_autocast(cost):
        cost = at_least_float32(cost)
        count = size[0] if size else cost.shape[1]
        if values is None:
            values = torch.arange(count, dtype=cost.dtype, device=cost.device)
        values = values.to(cost.dtype)
        if size is None:
            return _expectation(cost, values, top_k)
        depth, height, width = size
        rows = _resize(channels_last(cost), (height, cost.shape[3]), align_corners)
        spread = _resizing_matrix(cost, depth, align_corners)

        def regress(rows: Tensor, values: Tensor) -> Tensor:
            pixels = _resize(channels_last(rows), (rows.shape[2], width), align_corners)
            return _expectation((pixels.movedim(1, -1) @ spread).movedim(-1, 1), values, top_k)

        if tracing():
            return regress(rows, values)
        per_row = max(cost.shape[0], 1) * depth * width
        step = max((CACHED_ELEMENTS if cost.is_cpu else STORED_ELEMENTS) // per_row, 1)
        if step >= height:
            return regress(rows, values)
        their_values = repeat(values) if values.dim() == 1 else values.split(step, 2)
        chunks = zip(rows.split(step, 2), their_values, strict=False)
        if wants_gradient(rows, values) and per_row * height > STORED_ELEMENTS:
            return torch.cat([checkpoint(regress, *c, use_reentrant=False) for c in chunks], 1)
        return torch.cat([regress(*chunk) for chunk in chunks], 1)


def _resize(planes: Tensor, size: tuple[int, int], align_corners: bool) -> Tensor:
    return F.interpolate(planes, size, mode="bilinear", align_corners=align_corners)


def _resizing_matrix(cost: Tensor, depth: int, align_corners: bool) -> Tensor:
    """The `[D, depth]` matrix that resizes linearly along disparity."""
    index = torch.arange(cost.shape[1], device=cost.device)
    identity = (index[:, None] == index).to(cost.dtype)
    return F.interpolate(identity[None], depth, mode="linear", align_corners=align_corners)[0]


def _likeliest(logits: Tensor, count: int) -> Tensor:
    """The indices that `topk` gives, but with ties going to the lower level on every device."""
    remaining = logits.detach().clamp(min=torch.finfo(logits.dtype).min)
    levels = [remaining.max(1, keepdim=True).indices]
    for _ in range(count - 1):
        levels.append(remaining.scatter_(1, levels[-1], -torch.inf).max(1, keepdim=True).indices)
    return torch.cat(levels, 1)


def _expectation(logits: Tensor, values: Tensor, top_k: int | None) -> Tensor:
    """Reduce dimension 1 where it lies in memory, because softmax would copy it into place."""
    if top_k is not None:
        levels = _likeliest(logits, top_k)
        logits = logits.gather(1, levels)
        values = values[levels] if values.dim() == 1 else values.gather(1, levels)
    if values.dim() == 4:
        return (logits.softmax(1) * values).sum(1)
    if is_channels_last(logits) and (tracing() or logits.shape[1] >= _FEWEST_ALONG_A_VECTOR):
        return logits.movedim(1, -1).softmax(-1) @ values
    batch, _, height, width = logits.shape
    return torch.bmm(values.expand(batch, 1, -1), logits.softmax(1).flatten(2)).view(
        batch, height, width
    )
