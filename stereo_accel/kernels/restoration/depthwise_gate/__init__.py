"""NAFNet's depthwise 3x3 convolution on 2C channels, and the product of the two halves."""

from torch import Tensor

from stereo_accel.kernels.restoration.depthwise_gate import op, reference
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.precision import autocast


def depthwise_gate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (x,) = autocast(x)
    if use_kernel("NAFBlock", x):
        return op.depthwise_gate(x, weight.flatten(1).contiguous(), bias.contiguous())
    return reference.depthwise_gate(x, weight, bias)
