"""The first 3D convolution of a concatenation volume, without the volume.

The volume only shifts and masks its two views, and neither depends on the row. So each of the 3x3
(disparity, column) taps of the weight is a 3x1 convolution of a view, and the result is a masked
sum of those 18 maps, shifted.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from stereo_accel.kernels.convolution.activation import RELU, Activation, LayerOutput
from stereo_accel.kernels.convolution.layer import conv_norm, inference_epilogue
from stereo_accel.kernels.disparity.cost_volume_conv import cpu, op, reference
from stereo_accel.kernels.runtime.backend import selected, tracing, use_kernel
from stereo_accel.kernels.runtime.checks import check_alike, check_rank, disparity_range
from stereo_accel.kernels.runtime.layout import channels_last, in_layout_of
from stereo_accel.kernels.runtime.precision import autocast


def cost_volume_conv(
    left: Tensor, right: Tensor, weight: Tensor, disparities: int | range
) -> Tensor:
    """`conv3d(cost_volume(left, right, disparities), weight, padding=1)`, without the volume.

    Args:
        left: `[B, C, H, W]` features.
        right: The same, for the right view.
        weight: `[C', 2C, 3, 3, 3]`.
        disparities: A count, or a range with any start and step.

    Returns:
        `[B, C', D, H, W]`, channels last if `left` is.

    Example:
        >>> left, right = torch.randn(2, 1, 8, 4, 16)
        >>> sa.ops.cost_volume_conv(left, right, torch.randn(4, 16, 3, 3, 3), 6).shape
        torch.Size([1, 4, 6, 4, 16])
    """
    volume = cost_volume_conv_norm(left, right, weight, disparities, None)
    return in_layout_of(left, volume.value)


def cost_volume_conv_norm(
    left: Tensor,
    right: Tensor,
    weight: Tensor,
    disparities: int | range,
    norm: Any,
    activation: Activation = RELU,
    columns: slice = slice(None),
) -> LayerOutput:
    """`activation(norm(cost_volume_conv(...)[..., columns]))`, or with no `norm` only that."""
    left, right, weight = _prepare(left, right, weight)
    levels, (first, stop) = disparity_range(disparities), _bounds(columns, left.shape[3])
    depth = -((levels.start - levels.stop) // levels.step)
    if use_kernel("cost_volume_conv", left):
        taps = _taps(left, right, weight)
        arguments = *taps, [levels.start, levels.step, depth, first, stop - first]
        if norm is not None and (
            epilogue := inference_epilogue(norm, None, activation, None, left, right, weight)
        ):
            return LayerOutput(op.expand_taps_folded(*arguments, *epilogue))
        volume = op.expand_taps(*arguments)
    elif _suits_the_cpu(left, weight, depth):
        left_taps, right_taps = _taps(left, right, weight)
        volume = cpu.expand_taps(left_taps, right_taps, levels, range(first, stop))
    else:
        volume = reference.cost_volume_conv(left, right, weight, levels)[..., columns]
    out = LayerOutput(volume)
    return out if norm is None else conv_norm(out, None, norm, activation=activation)


def _bounds(columns: slice, width: int) -> tuple[int, int]:
    if columns == slice(None):
        return 0, width
    first, stop, step = columns.indices(width)
    if step != 1 or stop <= first:
        raise ValueError(f"columns must be a run of the {width} columns, got {columns}")
    return first, stop


def _suits_the_cpu(left: Tensor, weight: Tensor, depth: int) -> bool:
    if not left.is_cpu or selected() == "reference" or tracing():
        return False
    products = depth * left[:, 0].numel() * weight.numel()
    return depth >= cpu.FEWEST_LEVELS and products >= cpu.FEWEST_PRODUCTS


def _prepare(left: Tensor, right: Tensor, weight: Tensor) -> list[Tensor]:
    check_rank("BCHW", left=left, right=right)
    check_rank("OIDHW", weight=weight)
    left, right, weight = autocast(left, right, weight)
    check_alike(left=left, right=right)
    if weight.shape[1:] != (2 * left.shape[1], 3, 3, 3):
        expected = f"[outputs, {2 * left.shape[1]}, 3, 3, 3]"
        raise ValueError(f"weight must be {expected}, got {list(weight.shape)}")
    if (weight.dtype, weight.device) != (left.dtype, left.device):
        raise TypeError(
            f"weight is {weight.dtype} on {weight.device}, "
            f"but the views are {left.dtype} on {left.device}"
        )
    return [left, right, weight]


def _taps(left: Tensor, right: Tensor, weight: Tensor) -> list[Tensor]:
    # From [output, view, input, disparity, row, column]
    # to [view, (disparity, column, output), row, input]
    filters = weight.unflatten(1, (2, -1)).permute(1, 3, 5, 0, 4, 2).flatten(1, 3).contiguous()
    return [
        F.conv2d(channels_last(view), part.unsqueeze(2).movedim(-1, 1), padding=(1, 0))
        for view, part in zip((left, right), filters.unbind(), strict=True)
    ]
