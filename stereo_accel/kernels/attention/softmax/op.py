"""The attention kernels as PyTorch operators.

With an `own_value`, the keys also attend to the queries, and gather that. Rows if `patch` is 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.attention.limits import attention_flops
from stereo_accel.kernels.runtime.layout import channels_last
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

passes = LazyModule("stereo_accel.kernels.attention.passes")


def _flops(query: Any, key: Any, value: Any, own_value: Any, *rest: Any) -> int:
    return attention_flops(query, value, rest[2]) * (1 if own_value is None else 2)


@kernel_op(flops=_flops)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    own_value: Tensor | None,
    bias: Tensor | None,
    scale: float,
    patch: int,
    heads: int,
    band: list[int] | None,
    training: bool,
) -> list[Tensor]:
    """Each direction's result, and then the log-sum-exps, which are empty unless in training."""
    results = _like(value, own_value)
    shape = len(results), query.shape[0], *query.shape[2:], heads * training
    logsumexp = query.new_empty(shape, dtype=torch.float32)
    own, other = _readable_sides(query, key, value, own_value)
    sums = logsumexp.unbind() if training else (None, None)
    own += results[0], sums[0]
    other += () if own_value is None else (results[1], sums[1])
    pattern = passes.Pattern(scale, patch, heads, band, 1, passes.bias_tables(bias))
    passes.forward(passes.Side(*own), passes.Side(*other), pattern)
    return [*results, logsumexp]


@kernel_op(flops=lambda *shapes: 2 * _flops(*shapes))
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    own_value: Tensor | None,
    bias: Tensor | None,
    scale: float,
    patch: int,
    heads: int,
    band: list[int] | None,
    grads: list[Tensor],
    outputs: list[Tensor],
    to_bias: bool,
) -> list[Tensor]:
    """The gradients of the features that were given, and with `to_bias`, of the bias."""
    gradients = _like(query, key, value, own_value)
    own, other = _readable_sides(query, key, value, own_value)
    sides = [
        passes.Side(
            *own, d_scored=gradients[0], d_value=None if own_value is None else gradients[3]
        ),
        passes.Side(*other, d_scored=gradients[1], d_value=gradients[2]),
    ]
    for index, logsumexp in enumerate(outputs[-1].contiguous().unbind()):
        sides[index] = sides[index]._replace(
            out=channels_last(grads[index]),
            logsumexp=logsumexp,
            delta=torch.empty_like(logsumexp),
            result=channels_last(outputs[index]),
        )
    pattern = passes.Pattern(scale, patch, heads, band, 1, passes.bias_tables(bias))
    passes.backward(*sides, pattern)
    if own_value is None:
        passes.backward(*sides[::-1], pattern.mirrored())
    return [*gradients, passes.bias_gradient(*sides, pattern)] if to_bias else gradients


def _readable_sides(query: Tensor, key: Tensor, value: Tensor, own_value: Tensor | None) -> Any:
    """Each side's scored tensor and value. Sides that swap roles need the same strides."""
    if own_value is None:
        return (*_readable(query), None), (*_readable(key), *_readable(value))
    return zip(_readable(query, key), _readable(own_value, value), strict=True)


def _readable(*tensors: Tensor) -> Sequence[Tensor]:
    """Channels last with one stride between pixels. Slices of a fused qkv are not copied."""
    _, _, height, width = tensors[0].shape
    stride = tensors[0].stride()[3]
    evenly_spaced = (height * width * stride, 1, width * stride, stride)
    for tensor in tensors:
        if tensor.stride() != evenly_spaced:
            return [channels_last(each) for each in tensors]
    return tensors


def _like(*tensors: Tensor | None) -> list[Tensor]:
    return [
        torch.empty_like(t, memory_format=torch.channels_last) for t in tensors if t is not None
    ]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    save(ctx, *inputs[:5], *output)
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)  # or the log-sum-exp would get a tensor of zeros
    ctx.settings = inputs[5:-1]


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    tensors, to_bias = saved(ctx), ctx.needs_input_grad[4]
    inputs, outputs = tensors[:5], tensors[5:]
    pairs = zip(grads[:-1], outputs[:-1], strict=True)
    filled = [torch.zeros_like(out) if grad is None else grad for grad, out in pairs]
    found = attention_backward(*inputs, *ctx.settings, filled, outputs, to_bias)
    d_own_value = None if inputs[3] is None else found[3]
    return *found[:3], d_own_value, found[-1] if to_bias else None, *[None] * 5


attention.register_autograd(_backward, setup_context=_save)
