"""The expansion of two `[B, 9C, H, W]` maps of taps into a `[B, C, D, H, W]` volume.

`span` is the first disparity, the step and the depth, then the first column and how many to make.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.kernels.convolution.epilogue import NO_EPILOGUE, Epilogue, epilogue_arguments
from stereo_accel.kernels.runtime.layout import channels_last, empty_channels_last
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op

kernels = LazyModule(f"{__package__}.kernels")


def _expand(left: Tensor, right: Tensor, span: list[int], epilogue: Epilogue) -> Tensor:
    start, step, depth, first_column, columns = span
    (batch, _, height, width), channels = left.shape, left.shape[1] // 9
    out = empty_channels_last((batch, channels, depth, height, columns), left)
    maps = {"left": channels_last(left), "right": channels_last(right)}
    sums = out.new_empty((batch * height, width, 2, channels), dtype=torch.float32)
    shared = {"lines": batch * height, "width": width, "step": step, "C": channels}
    kernels.sum_taps(sums=sums, **maps, **shared)
    shared |= {"depth": depth, "height": height, "start": start, "columns": columns}
    shared |= {"first_column": first_column, **epilogue_arguments(out, epilogue)}
    del shared["add"]  # a volume's first layer has no residual
    kernels.expand_sums(out=out, sums=sums, **shared)
    kernels.correct_edges(out=out, **maps, **shared)
    return out


@kernel_op
def expand_taps(left: Tensor, right: Tensor, span: list[int]) -> Tensor:
    return _expand(left, right, span, NO_EPILOGUE)


@kernel_op
def expand_taps_folded(
    left: Tensor,
    right: Tensor,
    span: list[int],
    norm: list[Tensor],
    eps: float,
    add: Tensor | None,
    slope: float,
    ceiling: float,
) -> Tensor:
    """The expansion and an `Epilogue`, for inference."""
    return _expand(left, right, span, Epilogue(norm, eps, add, slope, ceiling))


@kernel_op
def expand_taps_backward(grad: Tensor, start: int, step: int) -> tuple[Tensor, Tensor]:
    batch, channels, depth, height, width = grad.shape
    grad, shape = channels_last(grad), (batch, 9 * channels, height, width)
    gradients = empty_channels_last(shape, grad), empty_channels_last(shape, grad)
    sizes = {"lines": batch * height, "depth": depth, "height": height, "width": width}
    for shear, taps in enumerate(gradients):
        kernels.collect_taps(
            taps=taps, grad=grad, start=start, step=step, shear=shear, C=channels, **sizes
        )
    return gradients


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.span, ctx.width = inputs[2], inputs[0].shape[3]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    start, step, _, first_column, columns = ctx.span
    if columns != ctx.width:
        grad = F.pad(grad, (first_column, ctx.width - first_column - columns))
    return *expand_taps_backward(grad, start, step), None


expand_taps.register_autograd(_backward, setup_context=_setup)
