"""Builds pairs of a convolution and a batch norm, and runs them fused."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A container of layers: ours, or another implementation's with the same names.
Layers = Any


def conv_norm_2d(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    padding = dilation * (kernel // 2)
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def conv_norm_3d(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    padding = dilation * (kernel // 2)
    conv = nn.Conv3d(inputs, outputs, kernel, stride, padding, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm3d(outputs))


def with_relus(*pairs: nn.Module) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairs for layer in (pair, nn.ReLU())))


def run(
    pair: Layers, x: Tensor, *, add: Tensor | None = None, relu: bool = False, views: int = 1
) -> Tensor:
    return finish(pair[1], pair[0](x), add=add, relu=relu, views=views)


def finish(
    norm: Layers, x: Tensor, *, add: Tensor | None = None, relu: bool = False, views: int = 1
) -> Tensor:
    if not norm.training or x.numel() == views * x.shape[1]:
        x = F.batch_norm(
            x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
        )
    else:
        x = norm(x) if views == 1 else torch.cat([norm(view) for view in x.chunk(views)])
    x = x if add is None else x + add
    return F.relu(x) if relu else x
