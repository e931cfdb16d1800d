"""Batch norm as PyTorch operators, from which `passes.py` builds forward and backward.

`norm` is as in `Epilogue`. `coefficients` is float32 `[views, 4, C]`. `smooth`, if given, makes the
statistics those of `raw` after doubling: see `resample.op.smooth_by_doubling`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.convolution.dense import (
    channel_groups,
    dense,
    in_layout,
    is_channels_first,
    like,
)
from stereo_accel.kernels.convolution.epilogue import Epilogue, checked_norm, epilogue_arguments
from stereo_accel.kernels.runtime.card import multiprocessors
from stereo_accel.kernels.runtime.recording import recorded
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op

kernels = LazyModule(f"{__package__}.kernels")
# The channels that a program takes, by whether they come first. Then a thread holds the
# coefficients of them all, so they have to be few.
_BLOCKS = {False: 32, True: 8}
_PROGRAMS = 2  # for each multiprocessor: with loads two tiles ahead, they saturate the memory
_FEWEST_PIXELS = 256  # that are worth a program


def empty_bits(raw: Tensor, channels_first: bool) -> Tensor:
    """Room for a bit for each value, which says whether the activation was linear there."""
    words = raw.numel() // raw.shape[1] * -(-raw.shape[1] // _BLOCKS[channels_first])
    return raw.new_empty(words, dtype=torch.uint8 if channels_first else torch.int32)


def _sizes(raw: Tensor, views: int) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    (batch, channels, *sides), channels_first = raw.shape, is_channels_first(raw)
    images, area, block = batch // views, math.prod(sides), _BLOCKS[channels_first]
    enough = -(-_PROGRAMS * multiprocessors(raw.device) // (views * -(-channels // block)))
    return {
        "views": views,
        "images": images if channels_first else 1,
        "area": area if channels_first else images * area,
        "parts": torch.sym_max(1, torch.sym_min(enough, -(-images * area // _FEWEST_PIXELS))),
        "CHANNELS_FIRST": channels_first,
        "BLOCK": block,
        **channel_groups(channels),
    }


def _empty_sums(coefficients: Tensor, sizes: dict[str, Any]) -> Tensor:
    return coefficients.new_empty((sizes["parts"], sizes["views"], 2, coefficients.shape[2]))


def sum_moments(partial: Tensor, raw: Tensor) -> None:
    """Fill `[parts, views, 2, C]` with sums of channels-last `raw` and of its square."""
    sizes = _sizes(raw, partial.shape[1]) | {"parts": len(partial)}
    kernels.sum_moments(partial=partial, raw=raw, pivots=None, smooth=None, **sizes)


@kernel_op(mutates=("coefficients", "out", "bits", "running_mean", "running_var", "batches"))
@recorded
def normalise_by_batch(
    raw: Tensor,
    sums: Tensor | None,
    smooth: Tensor | None,
    add: Tensor | None,
    coefficients: Tensor,
    out: Tensor | None,
    bits: Tensor | None,
    parameters: list[Tensor],
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor,
    momentum: float,
    eps: float,
    slope: float,
    ceiling: float,
) -> None:
    """Fill `coefficients`, `out` and `bits`, and update the running statistics view by view.

    `parameters` are the weight, the bias and any convolution's bias. `sums` are as from
    `sum_moments`, if the convolution has made them.
    """
    sizes = _sizes(raw, coefficients.shape[0])
    state = checked_norm([running_mean, running_var, *parameters], raw)
    count = sizes["images"] * sizes["area"] * (1 if smooth is None else 2 ** (raw.dim() - 2))
    pivots = raw if sums is None else None
    if sums is None:
        sums = _empty_sums(coefficients, sizes)
        kernels.sum_moments(partial=sums, raw=raw, pivots=pivots, smooth=smooth, **sizes)
    kernels.normalise_by_batch(
        coefficients=coefficients,
        out=out,
        bits=bits,
        raw=raw,
        add=None if add is None else like(raw, add),
        partial=sums,
        summed=sums.shape[0],
        pivots=pivots,
        norm=state[2:],
        running=state[:2],
        batches=batches,
        momentum=momentum,
        unbiasing=count / (count - 1),
        eps=eps,
        slope=slope,
        ceiling=ceiling,
        **sizes,
    )
    for statistic, updated in (running_mean, state[0]), (running_var, state[1]):
        if updated is not statistic:  # it is not contiguous, so the kernel had a copy
            statistic.copy_(updated)


@kernel_op(mutates=("coefficients", "out", "bits"))
@recorded
def normalise_by_running(
    raw: Tensor,
    add: Tensor | None,
    coefficients: Tensor,
    out: Tensor,
    bits: Tensor | None,
    norm: list[Tensor],
    eps: float,
    slope: float,
    ceiling: float,
) -> None:
    """Fill `coefficients`, `out` and `bits` for a frozen norm."""
    results = {"coefficients": coefficients, "out": out, "bits": bits}
    arguments = epilogue_arguments(raw, Epilogue(norm, eps, add, slope, ceiling))
    kernels.normalise(raw=raw, **results, **arguments, **_sizes(raw, 1))


@kernel_op(mutates=("raw",))
@recorded
def normalise_in_place(
    raw: Tensor, norm: list[Tensor], eps: float, add: Tensor | None, slope: float, ceiling: float
) -> None:
    """An `Epilogue`, for inference."""
    arguments = epilogue_arguments(raw, Epilogue(norm, eps, add, slope, ceiling))
    kernels.normalise(raw=raw, **arguments, **_sizes(raw, 1))


@kernel_op
@recorded
def recompute(
    raw: Tensor, coefficients: Tensor, base: Tensor | None, slope: float, ceiling: float
) -> Tensor:
    """The value of a `Recomputation`."""
    raw, coefficients = dense(raw), coefficients.contiguous()
    out, sizes = torch.empty_like(raw), _sizes(raw, coefficients.shape[0])
    arguments = epilogue_arguments(raw, Epilogue([], 0.0, base, slope, ceiling))
    kernels.normalise(raw=raw, out=out, coefficients=coefficients, **arguments, **sizes)
    return out


@kernel_op
@recorded
def normalise_backward(
    raw: Tensor,
    grads: list[Tensor],
    parameters: list[Tensor],
    keep_grad_sum: bool,
    channels_first: bool,
    smooth: Tensor | None,
    coefficients: Tensor,
    bits: Tensor | None,
    from_batch: bool,
    slope: float,
    ceiling: float,
) -> list[Tensor]:
    """Gradients of `raw` and `parameters`, from those of each of the result's readers.

    With `keep_grad_sum`, which several readers need, the last result is their sum, passed back
    through the activation.
    """
    raw, coefficients = in_layout(raw, channels_first), coefficients.contiguous()
    results = [torch.empty_like(each) for each in (raw, *parameters, *[raw] * keep_grad_sum)]
    readers = tuple([like(raw, grad) for grad in grads])
    sizes = _sizes(raw, coefficients.shape[0])
    partial, grad_sum = _empty_sums(coefficients, sizes), results[-1] if keep_grad_sum else None
    kernels.sum_gradients(
        partial=partial,
        grad_sum=grad_sum,
        grads=readers,
        readers=len(readers),
        raw=raw,
        coefficients=coefficients,
        bits=bits,
        slope=slope,
        ceiling=ceiling,
        **sizes,
    )
    kernels.input_gradient(
        grad_raw=results[0],
        grad_norm=tuple(results[1 : 1 + len(parameters)]),
        partial=partial,
        grad=grad_sum if keep_grad_sum else readers[0],
        raw=raw,
        smooth=None if smooth is None else in_layout(smooth, channels_first),
        coefficients=coefficients,
        bits=None if keep_grad_sum else bits,
        share=1 / (sizes["images"] * sizes["area"]) if from_batch else 0.0,
        slope=1.0 if keep_grad_sum else slope,
        ceiling=ceiling,
        **sizes,
    )
    return results
