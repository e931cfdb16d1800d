"""The residual dense block in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def dense_block(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], negative_slope: float
) -> Tensor:
    """The last of `weights` and `biases` are the 1x1 convolution's."""
    stack = x
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        output = activate_(F.conv2d(stack, weight, bias, padding=1), negative_slope)
        stack = torch.cat([stack, output], 1)
    return x + F.conv2d(stack, weights[-1], biases[-1])


def activate_(x: Tensor, negative_slope: float) -> Tensor:
    return F.leaky_relu_(x, negative_slope) if negative_slope else F.relu_(x)
