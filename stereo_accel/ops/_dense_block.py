"""A residual dense block whose layers write into slices of one buffer."""

from collections.abc import Sequence

from torch import Tensor

from stereo_accel.kernels.pointwise import check_parameters
from stereo_accel.kernels.restoration.dense_block import cpu, op, reference
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.checks import check_rank
from stereo_accel.kernels.runtime.gradients import wants_gradient
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.precision import autocast


def dense_block(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    fuse_weight: Tensor,
    fuse_bias: Tensor,
    *,
    negative_slope: float = 0.0,
) -> Tensor:
    """`x` plus a 1x1 convolution of `x` and the outputs of a run of dense layers.

    Each layer is a 3x3 convolution of `x` and all earlier outputs, with a bias and an activation.

    Args:
        x: `[B, C, H, W]`.
        weights: Each layer's `[growth, C + earlier growths, 3, 3]` filter.
        biases: Each layer's `[growth]` bias.
        fuse_weight: `[C, C + all growths, 1, 1]`.
        fuse_bias: `[C]`.
        negative_slope: 0 for ReLU, or the slope of LeakyReLU.

    Returns:
        `[B, C, H, W]`, in the layout of `x`.

    Example:
        >>> x, layer, fuse = torch.ones(1, 2, 4, 4), torch.ones(3, 2, 3, 3), torch.ones(2, 5, 1, 1)
        >>> sa.ops.dense_block(x, [layer], [torch.zeros(3)], fuse, torch.zeros(2))[0, 0, 1]
        tensor([39., 57., 57., 39.])
    """
    check_rank("BCHW", x=x)
    (x,) = autocast(x)
    weights, biases, slope = [*weights, fuse_weight], [*biases, fuse_bias], float(negative_slope)
    for one_of_each_kind in {(t.dtype, t.device): t for t in (*weights, *biases)}.values():
        check_parameters(x, one_of_each_kind)
    if slope < 0:
        raise ValueError(f"negative_slope must not be negative, got {negative_slope}")
    if x.numel() and use_kernel("dense_block", x):
        return op.dense_block(x, weights, biases, slope, wants_gradient(x, *weights, *biases))[0]
    reference.check_shapes(x, weights, biases)
    if x.is_cpu:
        return cpu.dense_block(x, weights, biases, slope)
    return in_layout_of(x, reference.dense_block(x, weights, biases, slope))
