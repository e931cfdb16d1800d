"""Our 3x3 and 3x3x3 convolution as PyTorch operators, which run cuDNN's where that is faster.

A weight may be float32 under autocast. Our kernels convert it as they load it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.convolution.batch_norm import op as batch_norm
from stereo_accel.kernels.convolution.conv import reference
from stereo_accel.kernels.convolution.conv.reference import Geometry, keeping_size
from stereo_accel.kernels.convolution.dense import as_filter, like
from stereo_accel.kernels.convolution.epilogue import NO_EPILOGUE, Epilogue, epilogue_arguments
from stereo_accel.kernels.runtime.card import card_of, multiprocessors
from stereo_accel.kernels.runtime.layout import channels_last, empty_channels_last
from stereo_accel.kernels.runtime.recording import recorded
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op
from stereo_accel.kernels.runtime.tuning import Contest

kernels = LazyModule(f"{__package__}.kernels")
# By the number of axes, the numbers of channels whose inputs fit in a thread's registers.
_WIDTHS = {4: (16, 24, 32, 40, 48, 56, 64), 5: (16, 24, 32)}
_GEOMETRIES = tuple(keeping_size(axes, dilation) for axes in (2, 3) for dilation in (1, 2))


def can_march(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    widths = _WIDTHS[x.dim()]
    return (
        weight.shape[0] in widths
        and weight.shape[1] in widths
        and weight.shape[2:] in ((3, 3), (3, 3, 3))
        and geometry in _GEOMETRIES
        and x.dtype in (torch.float16, torch.bfloat16)
        and x.stride(1) == 1
    )


def _empty_result(x: Tensor, channels: int) -> Tensor:
    return empty_channels_last((x.shape[0], channels, *x.shape[2:]), x)


def _parts(x: Tensor, outputs: int, views: int) -> int:
    """How many programs share a view's 32 outputs: as many as the card holds at once."""
    resident = (3 if x.dim() == 4 and x.shape[1] <= 32 else 2) * multiprocessors(x.device)
    useful = x.numel() // (x.shape[1] * views * 128)
    return torch.sym_max(1, torch.sym_min(useful, resident // (views * -(-outputs // 32))))


def _march(
    x: Tensor, weight: Tensor, dilation: int, epilogue: Epilogue, views: int = 1, **others: Any
) -> Tensor:
    out = _empty_result(x, weight.shape[1 if "BACKWARD" in others else 0])
    batch, inputs, depth, height, width = (*x.shape, 1)[:5]
    kernels.march(
        out=out,
        x=x.clone() if x.storage_offset() % 2 else x,  # it is read in words of two channels
        weight=channels_last(weight),
        views=views,
        images=batch // views,
        depth=depth,
        height=height,
        width=width,
        parts=_parts(x, out.shape[1], views),
        IN=inputs,
        OUT=out.shape[1],
        ACROSS=3 if x.dim() == 5 else 1,
        DILATION=dilation,
        **epilogue_arguments(out, epilogue),
        **others,
    )
    return out


def _by_cudnn(x: Tensor, weight: Tensor, dilation: int, epilogue: Epilogue) -> Tensor:
    geometry = keeping_size(x.dim() - 2, dilation)
    out = channels_last(reference.convolve(x, as_filter(weight, x), geometry))
    if epilogue.norm:
        batch_norm.normalise_in_place.body(out, *epilogue)
    return out


def _march_backward(
    grad: Tensor, weight: Tensor, dilation: int, add: Any, bits: Tensor | None, slope: float
) -> Tensor:
    epilogue = NO_EPILOGUE._replace(add=add)
    return _march(grad, weight, dilation, epilogue, BACKWARD=True, add_bits=bits, add_slope=slope)


def _by_cudnn_backward(
    grad: Tensor, weight: Tensor, dilation: int, add: Any, bits: Tensor | None, slope: float
) -> Tensor:
    geometry = keeping_size(grad.dim() - 2, dilation, transposed=True)
    out = channels_last(reference.convolve(grad, as_filter(weight, grad), geometry))
    if bits is not None:
        batch_norm.add_residual_gradient.body(out, add, bits, 1, slope)
    elif add is not None:
        out += like(out, add)
    return out


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    (batch, inputs, depth, height, width), outputs = x.shape, grad.shape[1]
    parts = max(1, min(batch * depth * height // 4, multiprocessors(x.device)))
    partial = x.new_empty((parts, outputs, 3, 3, 3, inputs), dtype=torch.float32)
    sizes = {"lines": batch * height, "depth": depth, "height": height, "width": width}
    constants = {"IN": inputs, "OUT": outputs, "DILATION": dilation}
    kernels.weight_gradient(partial=partial, grad=grad, x=x, parts=parts, **sizes, **constants)
    return like(weight, partial.sum(0).movedim(-1, 1))


def _weight_gradient_by_cudnn(grad: Tensor, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    geometry, shaped = keeping_size(x.dim() - 2, dilation), empty_channels_last(weight.shape, x)
    return like(weight, reference.gradients(grad, x, shaped, geometry, False, True)[1])


def _cudnn_is_likely_faster(weight: Tensor) -> bool:
    """By estimate. Before sm_90, products of padded channels cost too much to waste."""
    arch, widths = card_of(weight.device).arch, weight.shape[:2]
    if arch == 80:  # its shared memory cannot feed its tensor cores in so narrow a product
        return widths != (32, 32)
    return arch == 100 or (arch != 90 and any(width % 32 for width in widths))


def _key(weight: Tensor, dilation: int) -> tuple:
    return weight.dtype, *weight.shape, dilation


def _flops(x: Any, weight: Any, *_: Any) -> int:
    return 2 * x[0] * math.prod(x[2:]) * math.prod(weight)


_FORWARD = Contest(
    "convolve",
    kernel=_march,
    library=_by_cudnn,
    key=lambda weight, dilation, epilogue: (*_key(weight, dilation), bool(epilogue.norm)),
    library_by_default=_cudnn_is_likely_faster,
)
_BACKWARD = Contest(
    "convolve_backward",
    kernel=_march_backward,
    library=_by_cudnn_backward,
    key=lambda weight, dilation, add: (*_key(weight, dilation), add is not None),
    library_by_default=_cudnn_is_likely_faster,
)
_OF_WEIGHT = Contest(
    "weight_gradient", kernel=_weight_gradient, library=_weight_gradient_by_cudnn, key=_key
)


@kernel_op(flops=_flops)
def convolve(
    x: Tensor,
    weight: Tensor,
    dilation: int,
    norm: list[Tensor],
    eps: float,
    add: Tensor | None,
    slope: float,
    ceiling: float,
) -> Tensor:
    """A convolution that `can_march`, and an `Epilogue`."""
    epilogue = Epilogue(norm, eps, add, slope, ceiling)
    return _FORWARD(x=channels_last(x), weight=weight, dilation=dilation, epilogue=epilogue)


@kernel_op(flops=_flops)
@recorded
def convolve_and_sum(x: Tensor, weight: Tensor, dilation: int, views: int) -> tuple[Tensor, Tensor]:
    """The convolution, and `[parts, views, 2, C]` sums of it and its square, for batch norm."""
    given = {"x": channels_last(x), "weight": weight, "dilation": dilation, "epilogue": NO_EPILOGUE}
    partial = _empty_sums(x, weight, views)
    if not _FORWARD.library_wins(given):
        return _march(**given, views=views, partial=partial), partial  # type: ignore[arg-type]
    out = _by_cudnn(**given)  # type: ignore[arg-type]
    batch_norm.sum_moments(partial, out)
    return out, partial


def _empty_sums(x: Tensor, weight: Tensor, views: int) -> Tensor:
    outputs = weight.shape[0]
    return x.new_empty((_parts(x, outputs, views), views, 2, outputs), dtype=torch.float32)


@kernel_op(flops=_flops)
@recorded
def convolve_backward(
    grad: Tensor,
    weight: Tensor,
    dilation: int,
    add: Tensor | None,
    bits: Tensor | None,
    slope: float,
) -> Tensor:
    """The input's gradient, plus `add` passed back through the activation of `bits`."""
    grad = channels_last(grad)
    return _BACKWARD(grad=grad, weight=weight, dilation=dilation, add=add, bits=bits, slope=slope)


@kernel_op(flops=lambda grad, x, weight, _: _flops(x, weight))
def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """Our kernel needs sm_90's tensor cores, which read their operands from shared memory."""
    ours = x.dim() == 5 and card_of(x.device).arch == 90
    compute: Any = _OF_WEIGHT if ours else _weight_gradient_by_cudnn
    return compute(grad=channels_last(grad), x=channels_last(x), weight=weight, dilation=dilation)


convolve.register_fake(lambda x, weight, *_: _empty_result(x, weight.shape[0]))
convolve_and_sum.register_fake(
    lambda x, weight, _, views: (_empty_result(x, weight.shape[0]), _empty_sums(x, weight, views))
)
convolve_backward.register_fake(lambda grad, weight, *_: _empty_result(grad, weight.shape[1]))
weight_gradient.register_fake(lambda grad, x, weight, _: torch.empty_like(weight))
