"""Registers MarsSQE's attention block as one PyTorch operator, on `[B, H, W, C]` tensors."""

from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.attention.limits import attention_flops
from stereo_accel.kernels.attention.transformer.shapes import EXPANSION
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

kernels = LazyModule(f"{__package__}.kernels")
SAVED = 4  # how many outputs, at the end, are for the backward pass


def _flops(x: Any, patch: int) -> int:
    """What the unfolded layers cost."""
    batch, height, width, channels = x
    shape = (batch, channels, height, width)
    layers = 2 * batch * height * width * channels**2 * (4 + 2 * EXPANSION)
    return layers + attention_flops(shape, shape, patch)


@kernel_op(flops=lambda x, normal, parameters, patch, *_: _flops(x, patch))
def attention_block(
    x: Tensor,
    normal: Tensor | None,
    parameters: list[Tensor],
    patch: int,
    cross: bool,
    dtype: torch.dtype,
    followed: bool,
    training: bool,
) -> list[Tensor]:
    """The result and, if another block follows, the result normalised, as that block's `normal`.

    In training, the folded layers and attention's output and log-sum-exp come next. Attention runs
    along rows if `patch` is 0.
    """
    return kernels.forward(x, normal, parameters, patch, cross, dtype, followed, training)


@kernel_op(flops=lambda grad, x, parameters, kept, patch, _: 2 * _flops(x, patch))
def attention_block_backward(
    grad: Tensor, x: Tensor, parameters: list[Tensor], kept: list[Tensor], patch: int, cross: bool
) -> list[Tensor]:
    """The gradients of `x` and of each of `parameters`."""
    return kernels.backward(grad, x, parameters, kept, patch, cross)


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, _, parameters, ctx.patch, ctx.cross, *_ = inputs
    save(ctx, x, *parameters, *output[-SAVED:])
    # The next block differentiates its own norm, so its `normal` needs no gradient.
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple:
    x, *tensors = saved(ctx)
    grad = torch.zeros_like(x) if grads[0] is None else grads[0]
    d_x, *d_parameters = attention_block_backward(
        grad, x, tensors[:-SAVED], tensors[-SAVED:], ctx.patch, ctx.cross
    )
    return d_x, None, d_parameters, None, None, None, None, None


attention_block.register_autograd(_backward, setup_context=_save)
