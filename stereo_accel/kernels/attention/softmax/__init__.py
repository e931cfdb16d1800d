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
from stereo_accel.kernels.runtime.gradients import wants_gradient
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.precision import autocast
from stereo_accel.kernels.runtime.private import watched
from stereo_accel.kernels.runtime.tuning import SMALL_INPUT, Contest

Rows = Callable[[Sequence[Tensor], float, range | None, int, Tensor | None], Sequence[Tensor]]


def stereo_attention(*tensors: Tensor, scale: float | None = None) -> Sequence[Tensor]:
    """For the layers beside this package, which have checked their two queries and two values."""
    return along_rows("stereo_attention", autocast(*tensors), scale)


def patch_attention(
    query: Tensor, key: Tensor, value: Tensor, patch: int, heads: int, scale: float | None
) -> Tensor:
    scale = _scale(scale, query.shape[1] // heads)
    limit = channel_limit(query, value, heads=heads) or _patch_limit(patch, query, key, value)
    if use_kernel("patch_attention", query, limit=limit):
        training = _may_differentiate(query, key, value)
        out = op.attention(query, key, value, None, None, scale, patch, heads, None, training)[0]
    else:
        out = reference.patch_attention(query, key, value, patch, heads, scale)
    return in_layout_of(query, out)


def _patch_limit(patch: int, *tensors: Tensor) -> str | None:
    """The kernels hold offsets within a patch in 32 bits."""
    widest = max(max(tensor.shape[1], tensor.stride(3)) for tensor in tensors)
    if patch * tensors[0].shape[3] * widest >= 1 << 31:
        return "the kernel takes a row of patches with fewer than 2^31 elements"
    return None


def along_rows(
    name: str,
    tensors: list[Tensor],
    scale: float | None,
    disparities: int | range | None = None,
    heads: int = 1,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """One direction for three tensors, and both for four."""
    query, value = tensors[0], tensors[-1]
    scale, band = _scale(scale, query.shape[1] // heads), _band(disparities)
    ours = use_kernel(name, query, limit=channel_limit(query, value, heads=heads))
    if ours and band is None and bias is None and not torch.compiler.is_compiling():
        training = wants_gradient(*tensors)
        call = {"query": query, "tensors": tensors, "scale": scale, "heads": heads}
        ours = not _OURS_OR_SDPA.library_wins(call | {"training": training})
    results = (_by_kernel if ours else reference.along_rows)(tensors, scale, band, heads, bias)
    return tuple([in_layout_of(tensors[index], out) for index, out in enumerate(results)])


def _by_kernel(
    tensors: Sequence[Tensor], scale: float, band: range | None, heads: int, bias: Tensor | None
) -> Sequence[Tensor]:
    bounds = None if band is None else [band[0], band[-1], band.step]
    training = _may_differentiate(*tensors, *([] if bias is None else [bias]))
    values = tensors[-1], tensors[2] if len(tensors) == 4 else None
    return op.attention(*tensors[:2], *values, bias, scale, 0, heads, bounds, training)[:-1]


def _may_differentiate(*tensors: Tensor) -> bool:
    """Under `torch.func.vmap`, a tensor does not say whether it requires a gradient."""
    return wants_gradient(*tensors) or (not torch.compiler.is_compiling() and watched())


def _trial(
    rows: Rows, query: Tensor, tensors: list[Tensor], scale: float, heads: int, training: bool
) -> Sequence[Tensor]:
    """The faster implementation will run both passes, so in training both are timed."""
    if not training:
        return rows(tensors, scale, None, heads, None)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    # The caller's own hooks, such as checkpointing's, must not see a trial's tensors.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        outputs = rows(leaves, scale, None, heads, None)
    return [*outputs, *torch.autograd.grad(outputs, leaves, [out.detach() for out in outputs])]


def _kind_of_rows(query: Tensor, tensors: list[Tensor], heads: int, training: bool) -> tuple:
    """SDPA does better on long rows, so compare the two again at each doubling of the width."""
    _, channels, _, width = query.shape
    size = width.bit_length(), query.numel() < SMALL_INPUT
    return query.dtype, channels, tensors[-1].shape[1], heads, len(tensors), training, *size


_OURS_OR_SDPA = Contest(
    "row attention",
    kernel=partial(_trial, _by_kernel),
    library=partial(_trial, reference.along_rows),
    key=_kind_of_rows,
    library_compiles_per_shape=True,
)


def _scale(scale: float | None, channels: int) -> float:
    return float(int(channels) ** -0.5 if scale is None else scale)


def _band(disparities: int | range | None) -> range | None:
    """The same disparities in ascending order."""
    if disparities is None:
        return None
    band = disparity_range(disparities)
    return band if band.step > 0 else band[::-1]
