"""The correlation lookup's kernels as PyTorch operators. Levels are `[B, H, W, C, W']`."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

kernels = LazyModule(f"{__package__}.kernels")
LARGEST_RADIUS = 255


def limit(pyramid: Sequence[Tensor], radius: int) -> str | None:
    if radius > LARGEST_RADIUS:
        return f"the kernel takes a radius up to {LARGEST_RADIUS}"
    if any(level.shape[4] != pyramid[0].shape[4] // 2**i for i, level in enumerate(pyramid)):
        return "the kernel needs each level to be half as wide as the one before, rounded down"
    return None


def _shared_arguments(x: Tensor, pyramid: list[Tensor], radius: int) -> dict[str, Any]:
    batch, height, width, channels, length = pyramid[0].shape
    return {
        "columns": x.contiguous(),
        "pyramid": tuple(level.contiguous() for level in pyramid),
        "rows": batch * height * width * channels,
        "area": height * width,
        "width": length,
        "LEVELS": len(pyramid),
        "CHANNELS": channels,
        "RADIUS": radius,
    }


@kernel_op(flops=lambda x, pyramid, r: 3 * math.prod(pyramid[0][:4]) * len(pyramid) * (2 * r + 1))
def correlation_lookup(x: Tensor, pyramid: list[Tensor], radius: int) -> Tensor:
    batch, height, width, channels, _ = pyramid[0].shape
    samples = pyramid[0].new_empty(batch, len(pyramid) * channels * (2 * radius + 1), height, width)
    kernels.correlation_lookup_forward(samples=samples, **_shared_arguments(x, pyramid, radius))
    return samples


@kernel_op(flops=lambda upstream, *_: 6 * math.prod(upstream))
def correlation_lookup_backward(
    upstream: Tensor, x: Tensor, pyramid: list[Tensor], radius: int, to_x: bool
) -> list[Tensor]:
    """Each channel's part of the gradient of `x`, if `to_x`; then each level's gradient."""
    batch, height, width, channels, _ = pyramid[0].shape
    slopes = x.new_empty(batch, channels if to_x else 0, height, width)
    d_pyramid = [level.new_zeros(level.shape) for level in pyramid]
    kernels.correlation_lookup_backward(
        upstream=upstream.contiguous(),
        slopes=slopes if to_x else None,
        d_pyramid=tuple(d_pyramid),
        **_shared_arguments(x, pyramid, radius),
    )
    return [slopes, *d_pyramid]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, pyramid, ctx.radius = inputs
    save(ctx, x, *pyramid)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, list[Tensor], None]:
    (x, *pyramid), to_x = saved(ctx), ctx.needs_input_grad[0]
    slopes, *d_pyramid = correlation_lookup_backward(upstream, x, pyramid, ctx.radius, to_x)
    return slopes.sum(1) if to_x else None, d_pyramid, None


correlation_lookup.register_autograd(_backward, setup_context=_save)
