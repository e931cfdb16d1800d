"""The two layouts that batch norm takes: channels last and channels first."""

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.layout import channels_last


def dense(x: Tensor) -> Tensor:
    """`x` contiguous: channels last if its channels are innermost, and otherwise first."""
    return channels_last(x) if x.stride(1) == 1 else x.contiguous()


def is_channels_first(x: Tensor) -> bool:
    """Whether a dense `x` has its channels first. One that is in both layouts counts as last."""
    return not x.is_contiguous(memory_format=innermost_channels(x))


def innermost_channels(x: Tensor) -> torch.memory_format:
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d


def in_layout(x: Tensor, channels_first: bool) -> Tensor:
    return x.contiguous() if channels_first else channels_last(x)


def like(model: Tensor, x: Tensor) -> Tensor:
    """`x` with the shape, dtype and strides of a dense `model`, copied only if it lacks them."""
    if x.stride() == model.stride() and x.shape == model.shape and x.dtype == model.dtype:
        return x
    return torch.empty_like(model).copy_(x)


def as_filter(weight: Tensor, x: Tensor) -> Tensor:
    """`weight` in the dtype and layout of `x`, by at most one copy."""
    if x.stride(1) != 1:
        return weight.to(x.dtype)
    layout = innermost_channels(weight)
    if weight.dtype == x.dtype and weight.is_contiguous(memory_format=layout):
        return weight
    return weight.to(x.dtype, memory_format=layout)


def channel_groups(channels: int) -> dict[str, int]:
    """`channels` as `groups` of `VECTOR`, which tells a kernel that it may load vectors."""
    vector = 1 if channels % 8 else 8
    return {"groups": channels // vector, "VECTOR": vector}
