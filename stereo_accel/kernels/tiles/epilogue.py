"""What kernels do to a finished `[pixels, channels]` float32 tile before they store it."""

import triton
import triton.language as tl

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def standardisation(
    norm: tl.tuple, eps: tl.tensor, channel: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """Mean and inverse standard deviation. `norm` is as in `Epilogue`."""
    mean = tl.load(norm[2] + channel, live, 0.0).to(tl.float32)
    if len(norm) == 5:
        mean -= tl.load(norm[4] + channel, live, 0.0).to(tl.float32)
    return mean, tl.rsqrt(tl.load(norm[3] + channel, live, 1.0).to(tl.float32) + eps)


@triton.jit
def affine(
    norm: tl.tuple,
    mean: tl.tensor,
    inverse_std: tl.tensor,
    channel: tl.tensor,
    live: tl.tensor,
) -> tl.tuple:
    """The scale and shift that standardise, and then apply `norm`'s weight and bias."""
    scale = tl.load(norm[0] + channel, live, 0.0).to(tl.float32) * inverse_std
    return scale, tl.load(norm[1] + channel, live, 0.0).to(tl.float32) - mean * scale


@triton.jit
def fold(norm: "tl.tuple | None", eps: tl.tensor, channel: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Scale and shift of a batch norm in eval mode, or of none."""
    scale = tl.full(channel.shape, 1.0, tl.float32)
    shift = tl.zeros(channel.shape, tl.float32)
    if norm is not None:
        mean, inverse_std = standardisation(norm, eps, channel, live)
        scale, shift = affine(norm, mean, inverse_std, channel, live)
    return scale, shift


@triton.jit
def multiply(tile: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """`tile * factor`, except that a factor of 0 gives 0 for infinities too."""
    return tl.where(factor == 0, 0.0, tile * factor)


@triton.jit
def activate(tile: tl.tensor, slope: tl.constexpr, ceiling: tl.constexpr = _INFINITY) -> tl.tensor:
    """ReLU at slope 0, nothing at 1, and otherwise LeakyReLU. NaN stays NaN, as in PyTorch."""
    if slope == 0:
        tile = tl.maximum(tile, 0.0, tl.PropagateNan.ALL)
    elif slope != 1:
        tile = tl.where(tile < 0, tile * slope, tile)
    return tl.minimum(tile, ceiling, tl.PropagateNan.ALL) if ceiling < _INFINITY else tile


@triton.jit
def is_linear(tile: tl.tensor, ceiling: tl.constexpr) -> tl.tensor:
    """Where `activate` passes a gradient unchanged."""
    return (tile > 0) & (tile < ceiling) if ceiling < _INFINITY else tile > 0


@triton.jit
def activation_gradient(grad: tl.tensor, linear: tl.tensor, slope: tl.constexpr) -> tl.tensor:
    """The gradient of `activate`'s input, given where that `is_linear`."""
    if slope != 1:
        grad = tl.where(linear, grad, 0.0 if slope == 0 else grad * slope)
    return grad


@triton.jit
def has_bit(word: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return word.to(tl.int32) & (1 << lane) != 0
