"""The convolution to one channel as PyTorch operators.

cuDNN is not tried: on an H100 it took 15 times as long as the memory traffic needs.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.convolution.conv.reference import Geometry, keeping_size
from stereo_accel.kernels.runtime.card import multiprocessors
from stereo_accel.kernels.runtime.layout import channels_last
from stereo_accel.kernels.runtime.precision import dot_precision
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op

kernels = LazyModule(f"{__package__}.kernels")
_SHAPES = tuple((1, inputs, 3, 3, 3) for inputs in (16, 24, 32))
_GEOMETRY = keeping_size(3)
_BACKWARD_PROGRAMS = 12  # for each multiprocessor, which holds 6 of one kernel or 4 of the other


def is_single_output(weight: Tensor, geometry: Geometry) -> bool:
    return weight.shape in _SHAPES and geometry == _GEOMETRY


def _shared_arguments(x: Tensor, weight: Tensor, slope: float, ceiling: float) -> dict[str, Any]:
    _, channels, depth, height, width = x.shape
    sizes = {"depth": depth, "height": height, "width": width, "C": channels}
    settings = {"slope": slope, "ceiling": ceiling, "weight": channels_last(weight)}
    return sizes | settings | {"PRECISION": dot_precision(x.dtype, convolution=True)}


@kernel_op(flops=lambda x, *_: 2 * 27 * math.prod(x))
def single_output(
    x: Tensor, weight: Tensor, coefficients: Tensor | None, slope: float, ceiling: float
) -> Tensor:
    """The convolution of `x` or, with `coefficients`, of `activate(scale * x + shift)`."""
    out = x.new_empty((x.shape[0], 1, *x.shape[2:]))
    shared = _shared_arguments(x, weight, slope, ceiling) | {"coefficients": coefficients}
    kernels.single_output(out=out, x=channels_last(x), batch=x.shape[0], **shared)
    return out


@kernel_op(flops=lambda raw, *_: 4 * 27 * math.prod(raw))
def single_output_backward(
    raw: Tensor,
    weight: Tensor,
    grad: Tensor,
    coefficients: Tensor,
    from_batch: bool,
    slope: float,
    ceiling: float,
) -> tuple[Tensor, Tensor]:
    """The gradient of `raw`, and `[29, C]`: those of the taps, the norm's weight and its bias."""
    raw, lines = channels_last(raw), raw.shape[0] * raw.shape[2] * raw.shape[3]
    parts = torch.sym_min(lines, _BACKWARD_PROGRAMS * multiprocessors(raw.device))
    shared = _shared_arguments(raw, weight, slope, ceiling) | {"lines": lines, "parts": parts}
    shared |= {"raw": raw, "grad": grad.contiguous(), "coefficients": coefficients.contiguous()}
    partial = raw.new_empty((parts, 29, raw.shape[1]), dtype=torch.float32)
    kernels.sum_head_gradients(partial=partial, **shared)
    grad_raw, sums = torch.empty_like(raw), partial.sum(0)
    share = 1 / (lines * raw.shape[4]) if from_batch else 0.0
    kernels.head_input_gradient(grad_raw=grad_raw, sums=sums, share=share, **shared)
    return grad_raw, sums
