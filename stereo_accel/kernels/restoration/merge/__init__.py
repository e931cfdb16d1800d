"""A 1x1 convolution over several tensors without concatenating them, and an optional gate.

Its references are `DenseGroup` and `BilevelAttention` of `models.marssqe` calling their layers.
"""

from collections.abc import Sequence

from torch import Tensor

from stereo_accel.kernels.restoration.merge import op
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.precision import autocast

MAX_CHANNELS = 64  # a program holds every matrix and its gradient


def merge(parts: Sequence[Tensor], layers: Sequence[Tensor], gains: Tensor | None = None) -> Tensor:
    """`u = conv(cat(parts) * gains)`, or with a second layer `u * sigmoid(gate(u))`.

    Args:
        parts: `[B, C, H, W]` tensors.
        layers: The weight and bias of the 1x1 convolution, and then perhaps those of the gate.
        gains: `[B, len(parts) * C]`, or None for ones.
    """
    weight, *others = layers
    if gains is not None:  # each image gets a matrix of its own
        weight = weight.flatten(1) * gains.unsqueeze(1)
    return in_layout_of(parts[0], op.merge(weight, others, autocast(*parts), gains is not None))
