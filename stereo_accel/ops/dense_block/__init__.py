"""A residual dense block whose layers write into slices of one buffer."""

from collections.abc import Sequence

from torch import Tensor

from stereo_accel.ops.dense_block import reference


def dense_block(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    fuse_weight: Tensor,
    fuse_bias: Tensor,
    *,
    negative_slope: float = 0.0,
) -> Tensor:
    return reference.dense_block(x, weights, biases, fuse_weight, fuse_bias, negative_slope)
