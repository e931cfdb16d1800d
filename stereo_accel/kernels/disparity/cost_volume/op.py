"""The CUDA cost volumes as PyTorch operators."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.disparity.cost_volume.extension import extension
from stereo_accel.kernels.disparity.cost_volume.reference import empty_volume
from stereo_accel.kernels.runtime import private
from stereo_accel.kernels.runtime.layout import channels_last, empty_channels_last, is_channels_last
from stereo_accel.kernels.runtime.registration import kernel_op, save, saved

# Keeps a column plus a disparity within the kernels' 32 bits, some levels past the last included.
LARGEST_DISPARITY = 1 << 24


def limit(levels: range) -> str | None:
    if max(abs(levels.start), abs(levels.stop), abs(levels.step)) > LARGEST_DISPARITY:
        return f"the kernel takes disparities up to {LARGEST_DISPARITY}, got {levels}"
    return None


def _launch(name: str, view: Tensor, last: bool, settings: tuple, **given: Tensor | None) -> None:
    """Run one of the extension's functions, in one dense layout. `view` has the views' shape."""
    dense = channels_last if last else Tensor.contiguous
    tensors = [None if tensor is None else dense(tensor) for tensor in given.values()]
    native = extension()
    start, step, levels, kind, groups, mask_left = settings
    dtype = getattr(native.Dtype, str(view.dtype).removeprefix("torch."))
    problem = native.Problem(
        dtype, getattr(native.Kind, kind), last, mask_left, *view.shape, groups, start, step, levels
    )
    device, names = view.get_device(), list(given)  # -1 for the CPU

    def launch(_x: int, _y: int, _z: int, stream: int, *addresses: int | None) -> None:
        """Called like a Triton kernel's launcher, so that a recording can repeat it."""
        pointers = native.Pointers(**{n: at or 0 for n, at in zip(names, addresses, strict=True)})
        getattr(native, name)(problem, pointers, native.Target(device < 0, stream))

    if recorder := private.active_recorder():
        recorder.add_launch(launch, 1, tuple(tensors))
    stream = private.current_stream(device) if view.is_cuda else 0
    elsewhere = view.is_cuda and device != private.current_device()
    with torch.cuda.device(device) if elsewhere else nullcontext():
        launch(1, 1, 1, stream, *[None if t is None else t.data_ptr() for t in tensors])


def _empty_volume(left: Tensor, right: Tensor, *settings: Any) -> Tensor:
    _, _, levels, kind, groups, _ = settings
    return empty_volume(left, levels, kind, groups)


def _flops(left: Sequence[int], right: Sequence[int], *settings: Any) -> int:
    _, _, levels, kind, _, _ = settings
    return 2 * math.prod(left) * levels if kind == "correlation" else 0


@kernel_op(flops=_flops)
def cost_volume(
    left: Tensor,
    right: Tensor,
    start: int,
    step: int,
    levels: int,
    kind: str,
    groups: int,
    mask_left: bool,
) -> Tensor:
    settings = (start, step, levels, kind, groups, mask_left)
    volume, last = _empty_volume(left, right, *settings), is_channels_last(left)
    _launch("cost_volume_forward", left, last, settings, left=left, right=right, volume=volume)
    return volume


def _backward_is_channels_last(gradient: Tensor, left: Tensor | None) -> bool:
    """The large tensor decides, unless it has one channel and so is in both layouts at once."""
    return is_channels_last(left if left is not None and gradient.shape[1] == 1 else gradient)


def _empty_gradients(gradient: Tensor, left: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, wide, _, height, width = gradient.shape
    *_, kind, _, _ = rest
    channels = left.shape[1] if left is not None else wide // 2 if kind == "concat" else wide
    shape, last = (batch, channels, height, width), _backward_is_channels_last(gradient, left)
    of_left = empty_channels_last(shape, gradient) if last else gradient.new_empty(shape)
    return of_left, torch.empty_like(of_left)


@kernel_op(flops=lambda gradient, *shapes: 2 * _flops(*shapes))
def cost_volume_backward(
    gradient: Tensor,
    left: Tensor | None,
    right: Tensor | None,
    start: int,
    step: int,
    levels: int,
    kind: str,
    groups: int,
    mask_left: bool,
) -> tuple[Tensor, Tensor]:
    """Only a correlation needs the views."""
    settings = (start, step, levels, kind, groups, mask_left)
    of_left, of_right = _empty_gradients(gradient, left, right, *settings)
    last = _backward_is_channels_last(gradient, left)
    tensors = {"left": left, "right": right, "left_gradient": of_left, "right_gradient": of_right}
    _launch("cost_volume_backward", of_left, last, settings, volume=gradient, **tensors)
    return of_left, of_right


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    left, right, *ctx.settings = inputs
    *_, kind, _, _ = ctx.settings
    save(ctx, *((left, right) if kind == "correlation" else (None, None)))


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradients = cost_volume_backward(gradient, *saved(ctx), *ctx.settings)
    return *gradients, *(None for _ in ctx.settings)


cost_volume.register_fake(_empty_volume)
cost_volume_backward.register_fake(_empty_gradients)
cost_volume.register_autograd(_backward, setup_context=_save)
