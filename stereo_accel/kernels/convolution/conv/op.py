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


def _parts(x: Tensor, outputs: int, views: int) -> Any:
    """How many programs share a view's 32 outputs: as many as the card holds at once."""
    resident = (3 if x.dim() == 4 and x.shape[1] <= 32 else 2) * multiprocessors(x.device)
    useful = x.numel() // (x.shape[1] * views * 128)
    return torch.sym_max(1, torch.sym_min(useful, resident // (views * -(-outputs // 32))))


def _march(
    x: Tensor, weight: Tensor, dilation: int, epilogue: Epilogue, backward: bool, **others: Any
) -> Tensor:
    out = _empty_result(x, weight.shape[1 if backward else 0])
    views = others["partial"].shape[1] if "partial" in others else 1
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
        BACKWARD=backward,
        **epilogue_arguments(out, epilogue),
        **others,
    )
    return out


def _by_cudnn(
    x: Tensor, weight: Tensor, dilation: int, epilogue: Epilogue, backward: bool
) -> Tensor:
    geometry = keeping_size(x.dim() - 2, dilation, transposed=backward)
    out = channels_last(reference.convolve(x, as_filter(weight, x), geometry))
    if epilogue.norm:
        batch_norm.normalise_in_place.body(out, *epilogue)
    elif epilogue.add is not None:
        out += epilogue.add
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


def _layer_key(weight: Tensor, dilation: int, epilogue: Epilogue, backward: bool) -> tuple:
    """After cuDNN, an epilogue costs a pass of its own."""
    return *_key(weight, dilation), backward, bool(epilogue.norm) or epilogue.add is not None


def _flops(x: Any, weight: Any, *_: Any) -> int:
    return 2 * x[0] * math.prod(x[2:]) * math.prod(weight)


_CONVOLUTION = Contest(
    "convolve",
    kernel=_march,
    library=_by_cudnn,
    key=_layer_key,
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
    x, epilogue = channels_last(x), Epilogue(norm, eps, add, slope, ceiling)
    return _CONVOLUTION(x=x, weight=weight, dilation=dilation, epilogue=epilogue, backward=False)


@kernel_op(flops=_flops)
@recorded
def convolve_and_sum(x: Tensor, weight: Tensor, dilation: int, views: int) -> tuple[Tensor, Tensor]:
    """The convolution, and `[parts, views, 2, C]` sums of it and its square, for batch norm."""
    x, partial = channels_last(x), _empty_sums(x, weight, views)
    given: dict[str, Any] = {"x": x, "weight": weight, "dilation": dilation}
    given |= {"epilogue": NO_EPILOGUE, "backward": False}
    if not _CONVOLUTION.library_wins(given):
        return _march(**given, partial=partial), partial
    out = _by_cudnn(**given)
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
    x, epilogue = channels_last(grad), NO_EPILOGUE._replace(add=add)
    if bits is not None:  # only our kernel can read them
        return _march(x, weight, dilation, epilogue, True, add_bits=bits, add_slope=slope)
    return _CONVOLUTION(x=x, weight=weight, dilation=dilation, epilogue=epilogue, backward=True)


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
