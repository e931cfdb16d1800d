"""A convolution's settings, and the convolution in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.precision import autocast

# `torch.convolution`'s stride, padding, dilation, transposed, output padding and groups.
Geometry = tuple[Any, ...]


def geometry_of(conv: Any) -> Geometry:
    return (
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.transposed,
        conv.output_padding,
        conv.groups,
    )


def keeping_size(dimensions: int, dilation: int = 1, transposed: bool = False) -> Geometry:
    """The geometry of a kernel of size 3 whose output has the size of its input."""
    reach = (dilation,) * dimensions
    return (1,) * dimensions, reach, reach, transposed, (0,) * dimensions, 1


def convolve(x: Tensor, weight: Tensor, geometry: Geometry, bias: Tensor | None = None) -> Tensor:
    return torch.convolution(x, weight, bias, *geometry)


def call(conv: Any, x: Tensor) -> Tensor:
    """`conv(x)`, without its hooks. The CPU's autocast does not cover `torch.convolution`."""
    bias = conv.bias
    x, weight, *biases = autocast(x, conv.weight, *([] if bias is None else [bias]))
    return convolve(x, weight, geometry_of(conv), *biases)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, of_input: bool, of_weight: bool
) -> tuple[Any, Any]:
    wanted = [of_input, of_weight, False]
    return torch.ops.aten.convolution_backward.default(grad, x, weight, None, *geometry, wanted)[:2]


def is_pointwise(conv: Any) -> bool:
    return all(n == 1 for n in (*conv.kernel_size, *conv.stride)) and not any(conv.padding)
