"""The residual dense block in plain PyTorch, and the shapes that it takes."""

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


def check_shapes(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
    layers = len(weights) - 1
    if layers < 1 or len(biases) != len(weights):
        raise ValueError(
            "weights and biases must have the same length, of at least 1, "
            f"got {layers} and {len(biases) - 1}"
        )
    channels = known = x.shape[1]
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        names, shape = ("fuse_weight", "fuse_bias"), (channels, known, 1, 1)
        if index < layers:
            names = f"weights[{index}]", f"biases[{index}]"
            shape = weight.shape[0], known, 3, 3
        for name, tensor, expected in zip(names, (weight, bias), (shape, shape[:1]), strict=True):
            if tensor.shape != expected:
                raise ValueError(
                    f"{name} must be {list(expected)} for x of {list(x.shape)}, "
                    f"got {list(tensor.shape)}"
                )
        known += shape[0]
