"""Scales each group of channels to unit length, which makes a correlation a cosine."""

from typing import Literal

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.precision import at_least_float32

# How `floor` keeps a length away from 0.
Guard = Literal["clamped", "added"]


def unit(
    features: Tensor, groups: int, guard: Guard = "clamped", floor: float = 1e-12, gain: float = 1
) -> Tensor:
    """`[B, C, H, W]` features at length `gain`. The defaults are those of `F.normalize`."""
    grouped = at_least_float32(features).unflatten(1, (groups, features.shape[1] // groups))
    if features.is_cpu:  # where `vector_norm` over an outer axis is several times slower
        squares = grouped.square().sum(2, keepdim=True)
        length = squares.clamp(min=torch.finfo(squares.dtype).tiny).sqrt()
    else:
        length = torch.linalg.vector_norm(grouped, dim=2, keepdim=True)
    length = length.clamp(min=floor) if guard == "clamped" else length + floor
    scaled = grouped / (length if gain == 1 else length / gain)
    return in_layout_of(features, scaled.flatten(1, 2).to(features.dtype))
