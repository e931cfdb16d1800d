"""The forward and backward passes of a convolution, alone or with the batch norm after it.

These are autograd functions, because a differentiable custom operator can neither update running
statistics nor return aliases. `raw` is the convolution's output, which the norm takes as input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from stereo_accel.kernels.convolution.activation import Activation
from stereo_accel.kernels.convolution.batch_norm import op as batch_norm
from stereo_accel.kernels.convolution.conv import op as conv
from stereo_accel.kernels.convolution.conv import reference
from stereo_accel.kernels.convolution.conv.reference import Geometry
from stereo_accel.kernels.convolution.dense import as_filter, dense, is_channels_first, like
from stereo_accel.kernels.convolution.epilogue import NO_EPILOGUE, Epilogue
from stereo_accel.kernels.convolution.head import op as head_op
from stereo_accel.kernels.convolution.resample.op import smooth_by_doubling
from stereo_accel.kernels.runtime.layout import channels_last

_NO_RESIDUAL = None, None, 1.0


class ConvPlan(NamedTuple):
    geometry: Geometry
    own_kernel: bool  # it is one that `conv.op` takes
    recomputed: Activation | None  # that of the input's `Recomputation`, if it has one

    @property
    def dilation(self) -> int:
        return self.geometry[2][0]


class NormPlan(NamedTuple):
    activation: Activation
    views: int
    training: bool
    momentum: float
    eps: float
    doubled: bool  # the statistics are those of the result at twice its size
    adds_input: bool  # the residual is the input of our own kernel, which then adds its gradient
    readers: int  # as in `Usage`


def filters_for(weight: Tensor, x: Tensor, plan: ConvPlan) -> Tensor:
    """`weight` as the convolution reads it. Our own kernel takes any dtype."""
    return weight if plan.own_kernel else as_filter(weight, x)


def convolve(
    x: Tensor, filters: Tensor, plan: ConvPlan, epilogue: Epilogue = NO_EPILOGUE
) -> Tensor:
    """The dense result, in the layout that PyTorch would give."""
    if plan.own_kernel:
        return conv.convolve(x, filters, plan.dilation, *epilogue)
    raw = reference.convolve(x, filters, plan.geometry)
    raw = channels_last(raw) if x.stride(1) == 1 else dense(raw)
    if epilogue.norm:
        batch_norm.normalise_in_place(raw, *epilogue)
    return raw


def _convolve_backward(
    grad: Tensor,
    saved: Sequence[Any],
    plan: ConvPlan,
    wanted: Sequence[bool],
    residual: tuple[Tensor | None, Tensor | None, float] = _NO_RESIDUAL,
) -> tuple[Any, Any]:
    """Gradients of the input and the weight. `residual` is for our own kernel to add."""
    weight, filters, x, coefficients, base = saved
    if plan.recomputed is not None and wanted[1]:  # otherwise only its shape matters
        x = batch_norm.recompute(x, coefficients, base, *plan.recomputed)
    if not plan.own_kernel and any(wanted[:2]):
        grad_x, grad_weight = reference.gradients(grad, x, filters, plan.geometry, *wanted[:2])
        return grad_x, like(weight, grad_weight) if wanted[1] else None
    grad_weight = conv.weight_gradient(grad, x, weight, plan.dilation) if wanted[1] else None
    del x
    grad_x = conv.convolve_backward(grad, weight, plan.dilation, *residual) if wanted[0] else None
    return grad_x, grad_weight


class Convolution(torch.autograd.Function):
    """`sources` is the input's `Recomputation`, as `(raw, coefficients, base)`, or else empty."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, plan: ConvPlan, sources: tuple) -> Tensor:
        filters, ctx.plan = filters_for(weight, x, plan), plan
        ctx.save_for_backward(weight, filters, *(sources or (x, None, None)))
        return convolve(x, filters, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        gradients = _convolve_backward(grad, ctx.saved_tensors, ctx.plan, ctx.needs_input_grad)
        return *gradients, None, None


class ConvNorm(torch.autograd.Function):
    """Returns the result for each of its readers, the coefficients, and any convolution's result.

    Without `weight`, `x` is what is normalised. With `head`, the result is its convolution's.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        add: Tensor | None,
        head: Tensor | None,
        norm_weight: Tensor,
        norm_bias: Tensor,
        conv_bias: Tensor | None,
        running: tuple[Tensor, Tensor, Tensor],
        conv_plan: ConvPlan | None,
        plan: NormPlan,
        sources: tuple,
    ) -> tuple[Tensor, ...]:
        raw, filters, sums = x, None, None
        if weight is not None and conv_plan is not None:
            filters = filters_for(weight, x, conv_plan)
            if conv_plan.own_kernel and plan.training:
                raw, sums = conv.convolve_and_sum(x, filters, conv_plan.dilation, plan.views)
            else:
                raw = convolve(x, filters, conv_plan)
        parameters = [norm_weight, norm_bias] + ([] if conv_bias is None else [conv_bias])
        added = x if plan.adds_input else add
        channels_first, channels = is_channels_first(raw), raw.shape[1]
        # One value for each channel has no variance, so use the running statistics then.
        from_batch = plan.training and raw.numel() > (0 if plan.doubled else plan.views * channels)

        coefficients = raw.new_empty(
            (plan.views if from_batch else 1, 4, channels), dtype=torch.float32
        )
        out: Any = torch.empty_like(raw) if head is None else None
        bits = None
        if added is not None and plan.activation.slope != 1:
            bits = batch_norm.empty_bits(raw, channels_first)
        smooth = smooth_by_doubling(raw) if plan.doubled and from_batch else None
        if from_batch:
            tensors = raw, sums, smooth, added, coefficients, out, bits, parameters, *running
            batch_norm.normalise_by_batch(*tensors, plan.momentum, plan.eps, *plan.activation)
        else:
            norm = [*parameters[:2], *running[:2], *parameters[2:]]
            # A head needs only the coefficients.
            source, target = (raw, out) if head is None else (raw[:0], raw.new_empty(0))
            frozen = source, added, coefficients, target, bits, norm
            batch_norm.normalise_by_running(*frozen, plan.eps, *plan.activation)
        taps = None
        if head is not None:
            taps = as_filter(head, raw)
            out = head_op.single_output(raw, taps, coefficients, *plan.activation)

        ctx.settings = conv_plan, plan, channels_first, from_batch, add is not None
        of_norm = raw, coefficients, bits, smooth, head, taps
        of_convolution = weight, filters, *(sources or (None if weight is None else x, None, None))
        ctx.save_for_backward(*of_norm, *of_convolution, *parameters)
        extras = (coefficients,) if weight is None else (coefficients, raw)
        ctx.mark_non_differentiable(*extras)
        if not is_compiling():
            ctx.set_materialize_grads(False)
        return out, *[out.detach() for _ in range(plan.readers - 1)], *extras

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        conv_plan, plan, channels_first, from_batch, has_add = ctx.settings
        grads = [grad for grad in upstream[: plan.readers] if grad is not None]
        if not grads:
            return (None,) * 11
        wanted, activation = ctx.needs_input_grad, plan.activation
        raw, coefficients, bits, smooth, head, taps, *others = ctx.saved_tensors
        of_convolution, parameters = others[:5], others[5:]
        if not is_compiling():
            ctx.maybe_clear_saved_tensors()  # frees `raw` before the convolution runs

        grad_head, grad_sum = None, grads[0]
        if head is None:
            keep_sum = len(grads) > 1 or (has_add and bits is not None)
            settings = keep_sum, channels_first, smooth, coefficients, bits, from_batch, *activation
            grad_x, *grad_norm = batch_norm.normalise_backward(raw, grads, parameters, *settings)
            if keep_sum:
                grad_sum, bits = grad_norm.pop(), None
        else:
            settings = coefficients, from_batch, *activation
            grad_x, sums = head_op.single_output_backward(raw, taps, grad_sum, *settings)
            grad_head = like(head, sums[:27].view(1, 3, 3, 3, -1).movedim(-1, 1))
            grad_norm = [sums[27], sums[28]]
        del raw

        grad_weight = None
        if conv_plan is not None:
            add = (grad_sum, bits, activation.slope) if plan.adds_input else _NO_RESIDUAL
            grad_x, grad_weight = _convolve_backward(grad_x, of_convolution, conv_plan, wanted, add)
        grad_add = grad_sum if has_add else None
        return grad_x, grad_weight, grad_add, grad_head, *grad_norm, *[None] * (7 - len(grad_norm))
