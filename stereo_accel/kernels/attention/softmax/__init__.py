"""Softmax attention on checked tensors, by our kernels, SDPA or the reference.

`sa.ops` describes the arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stereo_accel.kernels.attention.limits import channel_limit
from stereo_accel.kernels.attention.softmax import op, reference
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.checks import disparity_range
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.precision import autocast
from stereo_accel.kernels.runtime.tuning import SMALL_INPUT, Contest

Rows = Callable[[Sequence[Tensor], float, range | None], Sequence[Tensor]]


def epipolar_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    disparities: int | range | None = None,
    heads: int = 1,
    bias: Tensor | None = None,
) -> Tensor:
    tensors = autocast(query, key, value)
    (out,) = _along_rows("epipolar_attention", tensors, scale, disparities, heads, bias)
    return in_layout_of(query, out)


def stereo_attention(
    query_left: Tensor,
    query_right: Tensor,
    value_left: Tensor,
    value_right: Tensor,
    *,
    scale: float | None = None,
    disparities: int | range | None = None,
    heads: int = 1,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    tensors = autocast(query_left, query_right, value_left, value_right)
    left, right = _along_rows("stereo_attention", tensors, scale, disparities, heads, bias)
    return in_layout_of(query_left, left), in_layout_of(query_right, right)


def patch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    patch: int = 16,
    heads: int = 1,
    scale: float | None = None,
) -> Tensor:
    query, key, value = autocast(query, key, value)
    scale = _scale(scale, query.shape[1] // heads)
    if use_kernel("patch_attention", query, limit=channel_limit(query, value, heads=heads)):
        out = op.attention(query, key, value, scale, patch, heads, None)[0]
    else:
        out = reference.patch_attention(query, key, value, patch, heads, scale)
    return in_layout_of(query, out)


def _along_rows(
    name: str,
    tensors: list[Tensor],
    scale: float | None,
    disparities: int | range | None,
    heads: int,
    bias: Tensor | None,
) -> Sequence[Tensor]:
    """One direction for three tensors, and both for four."""
    query, value = tensors[0], tensors[-1]
    scale, band = _scale(scale, query.shape[1] // heads), _band(disparities)
    if heads > 1 or bias is not None:
        return reference.along_rows(tensors, scale, band, heads, bias)
    ours = use_kernel(name, query, limit=channel_limit(query, value))
    if ours and band is None and not torch.compiler.is_compiling():
        training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        call = {"query": query, "tensors": tensors, "scale": scale, "training": training}
        ours = not _OURS_OR_SDPA.library_wins(call)
    return (_by_kernel if ours else reference.along_rows)(tensors, scale, band)


def _by_kernel(tensors: Sequence[Tensor], scale: float, band: range | None) -> Sequence[Tensor]:
    bounds = None if band is None else [band[0], band[-1], band.step]
    if len(tensors) == 3:
        return op.attention(*tensors, scale, 0, 1, bounds)[:1]
    return op.stereo_attention(*tensors, scale, bounds)[:2]


def _trial(
    rows: Rows, query: Tensor, tensors: list[Tensor], scale: float, training: bool
) -> Sequence[Tensor]:
    """Whichever wins runs both passes, so training times both."""
    if not training:
        return rows(tensors, scale, None)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    # The caller's own hooks, such as checkpointing's, must not see a trial's tensors.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        outputs = rows(leaves, scale, None)
    return [*outputs, *torch.autograd.grad(outputs, leaves, [out.detach() for out in outputs])]


def _kind_of_rows(query: Tensor, tensors: list[Tensor], training: bool) -> tuple:
    """SDPA gains on long rows, so each doubling of the width has a contest of its own."""
    _, channels, _, width = query.shape
    size = width.bit_length(), query.numel() < SMALL_INPUT
    return query.dtype, channels, tensors[-1].shape[1], len(tensors), training, *size


_OURS_OR_SDPA = Contest(
    "row attention",
    kernel=partial(_trial, _by_kernel),
    library=partial(_trial, reference.along_rows),
    key=_kind_of_rows,
)


def _scale(scale: float | None, channels: int) -> float:
    return float(int(channels) ** -0.5 if scale is None else scale)


def _band(disparities: int | range | None) -> range | None:
    """The same disparities in ascending order."""
    if disparities is None:
        return None
    band = disparity_range(disparities)
    return band if band.step > 0 else band[::-1]
