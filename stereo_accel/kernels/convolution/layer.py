"""PyTorch's own convolution and batch-norm modules, run fused with a residual and an activation.

The modules are read and not called, so the caller has to check that they have no hooks.
Results have the layout that PyTorch would give them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from stereo_accel.kernels.convolution import cpu, passes
from stereo_accel.kernels.convolution.activation import (
    IDENTITY,
    ONCE,
    Activation,
    LayerOutput,
    Recomputation,
    Usage,
    as_layer_output,
)
from stereo_accel.kernels.convolution.batch_norm import reference as plain_norm
from stereo_accel.kernels.convolution.conv import reference as plain_conv
from stereo_accel.kernels.convolution.conv.op import can_march
from stereo_accel.kernels.convolution.conv.reference import geometry_of
from stereo_accel.kernels.convolution.dense import as_filter, dense
from stereo_accel.kernels.convolution.epilogue import Epilogue
from stereo_accel.kernels.convolution.head.op import is_single_output, single_output
from stereo_accel.kernels.convolution.passes import ConvPlan, NormPlan
from stereo_accel.kernels.convolution.resample import resize
from stereo_accel.kernels.runtime import private
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.layout import channels_last
from stereo_accel.kernels.runtime.precision import compute_dtype

# How many axes each class's batched input has.
_CONVOLUTIONS = {nn.Conv2d: 4, nn.Conv3d: 5, nn.ConvTranspose2d: 4, nn.ConvTranspose3d: 5}
_NORMS = {nn.BatchNorm2d: 4, nn.BatchNorm3d: 5}
_apply_conv_norm = private.bare_apply(passes.ConvNorm)


def is_convolution(module: Any, axes: int) -> bool:
    """Whether the functions here take `module`, for an input with so many axes."""
    return (
        _CONVOLUTIONS.get(type(module)) == axes
        and type(module.weight) in private.PLAIN_TENSORS
        and module.padding_mode == "zeros"
        and type(module.stride) is type(module.padding) is type(module.dilation) is tuple
    )


def is_norm(module: Any, axes: int) -> bool:
    """The same for a batch norm, which must have the default parts."""
    return (
        _NORMS.get(type(module)) == axes
        and type(module.weight) in private.PLAIN_TENSORS
        and module.bias is not None
        and module.track_running_stats
        and module.running_mean is not None
        and module.momentum is not None
    )


def convolve(x: Tensor | LayerOutput, conv: Any) -> Tensor:
    """`conv(x)`."""
    x, weight, bias, geometry = as_layer_output(x), conv.weight, conv.bias, geometry_of(conv)
    dtype = compute_dtype(x.value)
    if not use_kernel("convolve", x.value, dtype=dtype):
        if cpu.applies(x.value, conv):
            return cpu.convolve(x.value, weight, bias, geometry)
    elif bias is None:
        x = _checked(x, conv, weight, dtype)
        if not _needs_gradients(x.value, weight) and is_single_output(weight, geometry):
            value = channels_last(x.value)
            return single_output(value, as_filter(weight, value), None, *IDENTITY)
        plan, sources = _plan(x, weight, geometry)
        if plan.own_kernel or sources:
            return passes.Convolution.apply(x.read(), weight, plan, sources)
    return plain_conv.call(conv, x.read())


def conv_norm(
    x: Tensor | LayerOutput,
    conv: Any,
    norm: Any,
    *,
    add: Tensor | LayerOutput | None = None,
    activation: Activation = IDENTITY,
    head: Any = None,
    usage: Usage = ONCE,
    doubled: bool = False,
) -> LayerOutput:
    """`head(activation(norm(conv(x)) + add))`, where `norm` is updated as if it had been called.

    Args:
        x: The input.
        conv: A convolution, or None.
        norm: A batch norm.
        add: A residual.
        activation: What follows the sum.
        head: A further convolution. If it has one output channel, the norm's result is not stored.
        usage: How the norm's result will be used.
        doubled: Take the statistics of the result resized to twice its size: see below.
    """
    residual = None if add is None else as_layer_output(add)
    x = residual if residual is not None and add is x else as_layer_output(x)
    dtype = x.value.dtype if conv is None else compute_dtype(x.value)
    if not use_kernel("conv_norm", x.value, dtype=dtype):
        out = LayerOutput(_in_plain_pytorch(x, conv, norm, residual, activation), x.views)
    elif residual is not None and residual.value.dtype != dtype:  # PyTorch would widen the sum
        value = conv_norm(x, conv, norm).release()
        out = LayerOutput(plain_norm.finish(value, residual.read(), activation), x.views)
    elif conv is None:
        out = _with_gradients(x, None, norm, residual, activation, None, usage, doubled)
    else:
        weight, bias = conv.weight, conv.bias
        x = _checked(x, conv, weight, dtype)
        if epilogue := inference_epilogue(norm, residual, activation, bias, x.value, weight):
            plan, _ = _plan(x, weight, geometry_of(conv))
            filters = passes.filters_for(weight, x.value, plan)
            out = LayerOutput(passes.convolve(x.value, filters, plan, epilogue), x.views)
        elif head is not None and residual is None and bias is None and _can_fuse(head, x, norm):
            return _with_gradients(x, conv, norm, None, activation, head.weight, ONCE, False)
        else:
            out = _with_gradients(x, conv, norm, residual, activation, None, usage, doubled)
    return out if head is None else LayerOutput(convolve(out, head), out.views)


def conv_norm_resized(
    x: LayerOutput, conv: Any, norm: Any, add: LayerOutput, align_corners: bool
) -> LayerOutput:
    """`norm(conv(resize(x))) + add` at the size of `add`, for a convolution with a single tap.

    That commutes with resizing, so it runs on the small input. So does the norm, unless it is
    training and the resizing is not an exact doubling.
    """
    size = list(add.value.shape[2:])
    if not norm.training or (
        not align_corners
        and size == [2 * side for side in x.value.shape[2:]]
        and x.value.stride(1) == 1
        and use_kernel("conv_norm", x.value, dtype=compute_dtype(x.value))
    ):
        small = conv_norm(x, conv, norm, doubled=norm.training)
        return LayerOutput(resize(small.value, size, align_corners, add.read()), x.views)
    large = LayerOutput(resize(convolve(x, conv), size, align_corners), x.views)
    return conv_norm(large, None, norm, add=add)


def inference_epilogue(
    norm: Any,
    add: LayerOutput | None,
    activation: Activation,
    bias: Tensor | None,
    *sources: Tensor,
) -> Epilogue | None:
    """The rest of the layer as an `Epilogue`, or None if it is training or needs gradients."""
    if norm.training:
        return None
    state = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
    if bias is not None:
        state.append(bias)
    added = None if add is None else add.value
    if _needs_gradients(added, *state, *sources):
        return None
    return Epilogue(state, norm.eps, added, *activation)


def _needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _checked(x: LayerOutput, conv: Any, weight: Tensor, dtype: torch.dtype) -> LayerOutput:
    """`x` in the dtype that `conv` computes in, after the checks that kernels do not make."""
    value = x.value
    channels = weight.shape[0] if conv.transposed else weight.shape[1] * conv.groups
    if value.shape[1] != channels:
        raise ValueError(f"x must have {channels} channels, got {list(value.shape)}")
    if value.get_device() != weight.get_device() or (
        weight.dtype != dtype and compute_dtype(weight) != dtype
    ):
        raise TypeError(
            f"x is {value.dtype} on {value.device}, "
            f"but the weight is {weight.dtype} on {weight.device}"
        )
    return x if value.dtype == dtype else LayerOutput(x.read().to(dtype), x.views)


def _plan(x: LayerOutput, weight: Tensor, geometry: tuple) -> tuple[ConvPlan, tuple]:
    """How to convolve `x`, and the tensors from which backward can recompute it."""
    own_kernel, recomputation = can_march(x.value, weight, geometry), x.recomputation
    if recomputation is None:
        return ConvPlan(geometry, own_kernel, None), ()
    sources = recomputation.raw, recomputation.coefficients, recomputation.base
    return ConvPlan(geometry, own_kernel, recomputation.activation), sources


def _can_fuse(head: Any, x: LayerOutput, norm: Any) -> bool:
    return (
        x.views == 1
        and head.bias is None
        and is_single_output(head.weight, geometry_of(head))
        and head.weight.shape[1] == norm.weight.shape[0]
        and compute_dtype(head.weight) == x.value.dtype
    )


def _with_gradients(
    x: LayerOutput,
    conv: Any,
    norm: Any,
    add: LayerOutput | None,
    activation: Activation,
    head: Tensor | None,
    usage: Usage,
    doubled: bool,
) -> LayerOutput:
    if x.value.shape[0] % x.views:
        raise ValueError(f"views ({x.views}) must divide the batch ({x.value.shape[0]})")
    source = x.read()
    weight = bias = conv_plan = None
    sources: tuple = ()
    if conv is None:
        source = dense(source)
    else:
        weight, bias = conv.weight, conv.bias
        if head is not None:  # its one channel is the same in either layout
            x, source = x if source.stride(1) == 1 else LayerOutput(source), channels_last(source)
        conv_plan, sources = _plan(x, weight, geometry_of(conv))
    own_kernel = conv_plan is not None and conv_plan.own_kernel
    adds_input = own_kernel and add is x and source.shape[1] == conv.out_channels == 32
    added = None if add is None or adds_input else add.read()
    if added is source and is_compiling():  # it cannot trace a function that gets one tensor twice
        added = source.view_as(source)
    # `torch.compile` fuses the sums of gradients itself.
    aliased = 1 if is_compiling() else usage.readers
    plan = NormPlan(
        activation, x.views, norm.training, norm.momentum, norm.eps, doubled, adds_input, aliased
    )
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    tensors = source, weight, added, head, norm.weight, norm.bias, bias
    if is_compiling() or private.watched():
        results = passes.ConvNorm.apply(*tensors, running, conv_plan, plan, sources)
    else:
        results = _apply_conv_norm(*tensors, running, conv_plan, plan, sources)

    value, recomputation = results[0], None
    recomputable = add is None or add.recomputation is None  # through one residual sum at most
    if value.requires_grad and head is None and recomputable and not usage.saved:
        raw, base = source if conv is None else results[-1], None if add is None else add.value
        recomputation = Recomputation(raw, results[aliased], base, activation)
    return LayerOutput(value, x.views, recomputation, results[1:aliased])


def _in_plain_pytorch(
    x: LayerOutput, conv: Any, norm: Any, add: LayerOutput | None, activation: Activation
) -> Tensor:
    value, added = x.read(), None if add is None else add.read()
    if conv is not None:
        if not norm.training and cpu.applies(value, conv, added, norm.weight, norm.bias):
            return cpu.conv_norm(value, conv, norm, added, activation)
        value = plain_conv.call(conv, value)
    return plain_norm.batch_norm(value, norm, added, activation, x.views)
