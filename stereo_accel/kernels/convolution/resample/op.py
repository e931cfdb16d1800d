"""Pooling and resizing as PyTorch operators."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stereo_accel.kernels.convolution.dense import channel_groups, like
from stereo_accel.kernels.convolution.resample.reference import pooled_size
from stereo_accel.kernels.runtime.layout import channels_last, empty_channels_last
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op

kernels = LazyModule(f"{__package__}.kernels")
_AXES = "depth", "height", "width"


def _empty_resized(x: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    return empty_channels_last((*x.shape[:2], *size), x)


def _shared_arguments(x: Tensor, size: Sequence[int]) -> dict[str, Any]:
    out = _empty_resized(x, size)
    arguments = {"out": out, "x": channels_last(x), "planes": x.shape[0] * math.prod(size[:-2])}
    for axis, old, new in zip(_AXES, (1, *x.shape[2:])[-3:], (1, *size)[-3:], strict=True):
        arguments |= {axis: old, f"out_{axis}": new}
    return arguments | channel_groups(x.shape[1])


def _filter(
    x: Tensor,
    size: Sequence[int],
    taps: int,
    steps: Sequence[float] = (1.0, 1.0, 1.0),
    centre: float = 0.5,
    add: Tensor | None = None,
) -> Tensor:
    arguments = _shared_arguments(x, size)
    arguments |= {"TAPS": taps, "DEEP": taps if x.dim() == 5 or taps > 2 else 1}
    arguments |= zip(("step_d", "step_y", "step_x"), (1.0, *steps)[-3:], strict=True)
    out = arguments["out"]
    kernels.separable_filter(add=add if add is None else like(out, add), centre=centre, **arguments)
    return out


def _source_step(source: int, target: int, align_corners: bool) -> float:
    """How far the source position moves from one resized pixel to the next."""
    return (source - 1) / max(target - 1, 1) if align_corners else source / target


@kernel_op
def average_pool(x: Tensor, window: int) -> Tensor:
    arguments = _shared_arguments(x, pooled_size(x.shape[2:], window))
    kernels.average_pool(window=window, RUN=2 if window < 8 else 8, **arguments)
    return arguments["out"]


@kernel_op
def average_pool_backward(grad: Tensor, size: list[int], window: int) -> Tensor:
    return _filter(grad, size, 1, [float(min(window, side)) for side in size])


@kernel_op
def resize(x: Tensor, size: list[int], align_corners: bool, add: Tensor | None) -> Tensor:
    steps = [_source_step(*sides, align_corners) for sides in zip(x.shape[2:], size, strict=True)]
    return _filter(x, size, 2, steps, 0.0 if align_corners else 0.5, add)


@kernel_op
def resize_backward(grad: Tensor, size: list[int], align_corners: bool) -> Tensor:
    if len(size) == 3 and not align_corners and grad.shape[2:] == tuple(2 * side for side in size):
        return _filter(grad, size, 4)
    # One axis at a time, so the work is the sum of the axes' factors and not their product.
    for axis, side in enumerate(size, 2):
        out = _empty_resized(grad, [*size[: axis - 1], *grad.shape[axis + 1 :]])
        resized = grad.shape[axis]
        step = _source_step(side, resized, align_corners)
        # A source pixel reaches the targets that sample within one pixel of it.
        span = min(math.ceil(2 / step) + 2, resized) if step else resized
        kernels.resize_axis_backward(
            out=out,
            grad=channels_last(grad),
            planes=grad.shape[0] * math.prod(grad.shape[2:axis]),
            out_height=side,
            out_width=math.prod(grad.shape[axis + 1 :]),
            resized=resized,
            span=span,
            RUN=4 if span <= 16 else 32,
            step=step,
            inverse_step=1 / step if step else 0.0,
            centre=0.0 if align_corners else 0.5,
            **channel_groups(grad.shape[1]),
        )
        grad = out
    return grad


@kernel_op
def smooth_by_doubling(x: Tensor) -> Tensor:
    """Each pixel's weighted mean of the values that it contributes to when `x` is doubled.

    With `R` for the doubling, that is `R'R x`, scaled to keep a constant. It gives the statistics
    of `R x` without making it: the mean is that of `x`, and the mean square that of `x R'R x`.
    """
    return _filter(x, x.shape[2:], 3)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.size, ctx.options = list(inputs[0].shape[2:]), inputs[1:3]


def _resize_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_add = grad if ctx.needs_input_grad[3] else None
    return resize_backward(grad, ctx.size, ctx.options[1]), None, None, grad_add


for _operator in (average_pool_backward, resize, resize_backward):
    _operator.register_fake(_empty_resized)
average_pool.register_autograd(
    lambda ctx, grad: (average_pool_backward(grad, ctx.size, ctx.options[0]), None),
    setup_context=_setup,
)
resize.register_autograd(_resize_backward, setup_context=_setup)
