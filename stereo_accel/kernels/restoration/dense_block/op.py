"""The dense block as PyTorch operators. The last of `weights` and `biases` are the 1x1's."""

import math
from typing import Any

from torch import Tensor

from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

passes = LazyModule(f"{__package__}.passes")


def _flops(x: Any, weights: Any, *_: Any) -> int:
    return 2 * x[0] * x[2] * x[3] * sum(math.prod(weight) for weight in weights)


@kernel_op(flops=_flops)
def dense_block(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], negative_slope: float, training: bool
) -> list[Tensor]:
    return passes.forward(x, weights, biases, negative_slope, training)


@kernel_op(
    flops=lambda grad, _, weights, slope, parameters: (1 + parameters) * _flops(grad, weights)
)
def dense_block_backward(
    grad: Tensor, stack: Tensor, weights: list[Tensor], negative_slope: float, parameters: bool
) -> list[Tensor]:
    return passes.backward(grad, stack, weights, negative_slope, parameters)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, weights, _, ctx.negative_slope, _ = inputs
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient for the stack
    ctx.mark_non_differentiable(output[1])
    save(ctx, output[1], *weights)


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    stack, *weights = saved(ctx)
    nothing = [None] * len(weights)
    if grads[0] is None:
        return None, nothing, nothing, None, None
    parameters = any(ctx.needs_input_grad[1]) or any(ctx.needs_input_grad[2])
    d_x, *others = dense_block_backward(grads[0], stack, weights, ctx.negative_slope, parameters)
    if not parameters:
        return d_x, nothing, nothing, None, None
    *d_weights, d_biases, d_fuse_bias = others
    d_biases = d_biases.split_with_sizes([weight.shape[0] for weight in weights[:-1]])
    return d_x, d_weights, [*d_biases, d_fuse_bias], None, None


dense_block.register_autograd(_backward, setup_context=_setup)
