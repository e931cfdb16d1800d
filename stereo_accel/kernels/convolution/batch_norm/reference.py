"""Batch norm, a residual and an activation in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.kernels.convolution.activation import Activation


def batch_norm(
    x: Tensor, norm: Any, add: Tensor | None, activation: Activation, views: int
) -> Tensor:
    # One value for each channel has no variance, so the running statistics are used then.
    if not norm.training or x.numel() <= views * x.shape[1]:
        mean, variance = norm.running_mean, norm.running_var
        x = F.batch_norm(x, mean, variance, norm.weight, norm.bias, eps=norm.eps)
    elif views > 1:
        x = torch.cat([norm.forward(view) for view in x.chunk(views)])
    else:
        x = norm.forward(x)
    return finish(x, add, activation)


def finish(x: Tensor, add: Tensor | None, activation: Activation) -> Tensor:
    """`activation(x + add)`, in place if the dtypes allow."""
    if add is not None:
        x = x.add_(add) if add.dtype == x.dtype else x + add
    return activation.apply_in_place(x)
