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
from stereo_accel.kernels.runtime.gradients import may_differentiate, wants_gradient
from stereo_accel.kernels.runtime.layout import channels_last, in_layout_of, is_channels_last
from stereo_accel.kernels.runtime.precision import autocast
from stereo_accel.kernels.runtime.tuning import Contest


def stereo_attention(*tensors: Tensor, scale: float | None = None) -> Sequence[Tensor]:
    """For the layers beside this package, which have checked their two queries and two values."""
    return along_rows("stereo_attention", autocast(*tensors), scale)


def patch_attention(
    query: Tensor, key: Tensor, value: Tensor, patch: int, heads: int, scale: float | None
) -> Tensor:
    scale = _scale(scale, query.shape[1] // heads)
    limit = channel_limit(query, value, heads=heads) or _patch_limit(patch, query, key, value)
    if use_kernel("patch_attention", query, limit=limit):
        (out,) = _by_kernel((query, key, value), scale, heads=heads, patch=patch)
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
        call = {"query": query, "tensors": tensors, "scale": scale, "heads": heads}
        ours = not _OURS_OR_SDPA.library_wins(call | {"training": wants_gradient(*tensors)})
    results = (_by_kernel if ours else reference.along_rows)(tensors, scale, band, heads, bias)
    return tuple([in_layout_of(tensors[index], out) for index, out in enumerate(results)])


def _by_kernel(
    tensors: Sequence[Tensor],
    scale: float,
    band: range | None = None,
    heads: int = 1,
    bias: Tensor | None = None,
    patch: int = 0,
) -> Sequence[Tensor]:
    bounds = None if band is None else [band[0], band[-1], band.step]
    if training := may_differentiate(*tensors, bias):
        # Copy to channels last here, or the backward pass would copy the saved tensors again.
        tensors = [each if is_channels_last(each) else channels_last(each) for each in tensors]
    values = tensors[-1], tensors[2] if len(tensors) == 4 else None
    return op.attention(*tensors[:2], *values, bias, scale, patch, heads, bounds, training)[:-1]


def _trial(
    rows: Callable, query: Tensor, tensors: list[Tensor], scale: float, heads: int, training: bool
) -> Sequence[Tensor]:
    """The faster implementation will run both passes, so in training both are timed."""
    if not training:
        return rows(tensors, scale, None, heads)
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    # The caller's own hooks, such as checkpointing's, must not see a trial's tensors.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        outputs = rows(leaves, scale, None, heads)
    return [*outputs, *torch.autograd.grad(outputs, leaves, [out.detach() for out in outputs])]


def _kind_of_rows(query: Tensor, tensors: list[Tensor], heads: int, training: bool) -> tuple:
    """SDPA does better on long rows, so compare the two again at each doubling of the width."""
    channels = query.shape[1], tensors[-1].shape[1]
    return query.dtype, *channels, heads, len(tensors), training, query.shape[3].bit_length()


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
