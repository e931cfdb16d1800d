"""Batch norm, a residual and an activation, applied by the kernel that computes their input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stereo_accel.kernels.convolution.activation import IDENTITY
from stereo_accel.kernels.convolution.dense import like


class Epilogue(NamedTuple):
    """For inference. Kernels fold `norm` as they run, so nothing is cached that could go stale.

    `norm` is empty, or the weight, bias, running mean and running variance, and then the
    convolution's bias if it has one.
    """

    norm: list[Tensor]
    eps: float
    add: Tensor | None
    slope: float
    ceiling: float


NO_EPILOGUE = Epilogue([], 0.0, None, *IDENTITY)


def epilogue_arguments(out: Tensor, epilogue: Epilogue) -> dict[str, Any]:
    """The arguments of a kernel that ends in `tiles.epilogue`'s functions and writes `out`."""
    norm, eps, add, slope, ceiling = epilogue
    return {
        "norm": checked_norm(norm, out) if norm else None,
        "eps": eps,
        "add": None if add is None else like(out, add),
        "slope": slope,
        "ceiling": ceiling,
    }


def checked_norm(norm: Sequence[Tensor], x: Tensor) -> tuple[Tensor, ...]:
    """`norm`'s tensors, dense. Kernels do not check that they fit `x`, so this does."""
    channels = x.shape[1]
    for tensor in norm:
        if tensor.numel() != channels:
            raise ValueError(f"norm has {tensor.numel()} channels, and its input {list(x.shape)}")
    return tuple([tensor.contiguous() for tensor in norm])
