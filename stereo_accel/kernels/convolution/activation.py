"""The activation functions that kernels apply, and what one fused layer hands to the next."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    """LeakyReLU, which is ReLU at slope 0 and nothing at 1. ReLU6 also has a `ceiling`."""

    slope: float
    ceiling: float = math.inf

    def apply_in_place(self, x: Tensor) -> Tensor:
        if self.slope == 1:
            return x
        if self.slope:
            # In place, backward would need the result, which `nn.LeakyReLU` lets its caller change.
            return F.leaky_relu(x, self.slope, inplace=self.slope > 0 and not x.requires_grad)
        return F.relu_(x) if self.ceiling == math.inf else F.hardtanh_(x, 0.0, self.ceiling)


IDENTITY, RELU = Activation(1.0), Activation(0.0)


class Recomputation(NamedTuple):
    """How to compute a layer's output again, as `activation(scale * raw + shift + base)`.

    Batch norm saves its input `raw` for backward, and the next convolution would save the output:
    two large tensors a layer. It saves this instead, and recomputes the output when it needs it.
    """

    raw: Tensor
    coefficients: Tensor  # the norm's scale and shift
    base: Tensor | None  # a residual
    activation: Activation


class Usage(NamedTuple):
    """How a layer's output will be used in training. This affects speed and memory, not values."""

    readers: int = 1  # how many layers read it
    saved: bool = False  # save it for backward instead of recomputing it


ONCE = Usage()


class LayerOutput:
    """A tensor, with what makes the backward pass of the layers that read it cheaper.

    Its batch is `views` equal parts, such as left and right images, which batch norm keeps apart.
    If several layers read it, each gets one of its `aliases`. Their gradients then arrive
    separately, and our kernel adds them as it loads them, which saves autograd's own addition.
    """

    def __init__(
        self,
        value: Tensor,
        views: int = 1,
        recomputation: Recomputation | None = None,
        aliases: Sequence[Tensor] = (),
    ) -> None:
        self.value, self.views = value, views
        self.recomputation, self.aliases = recomputation, list(aliases)

    def read(self) -> Tensor:
        """The tensor, for an operator that only reads it."""
        return self.aliases.pop() if self.aliases else self.value

    def release(self) -> Tensor:
        """The tensor, for code that may change it in place or hook its gradient."""
        self.recomputation, self.aliases = None, []
        return self.value


def as_layer_output(x: Tensor | LayerOutput) -> LayerOutput:
    return x if isinstance(x, LayerOutput) else LayerOutput(x)
