"""Registers the attention kernels with PyTorch."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.attention.limits import attention_flops
from stereo_accel.kernels.runtime.layout import channels_last
from stereo_accel.kernels.runtime.registration import Operator, flop_formula, kernel_op, save, saved


@kernel_op
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    patch: int,
    heads: int,
    band: list[int] | None,
    training: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and in training each query's log-sum-exp. Rows if `patch` is 0."""
    kernels = _kernels()
    out, logsumexp = _attention_outputs(
        query, key, value, bias, scale, patch, heads, band, training
    )
    kernels.forward(
        kernels.Side(*_readable(query), out=out, logsumexp=logsumexp if training else None),
        kernels.Side(*_readable(key), *_readable(value)),
        _pattern(bias, scale, patch, heads, band),
    )
    return out, logsumexp


@kernel_op
def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    scale: float,
    patch: int,
    heads: int,
    band: list[int] | None,
    to_bias: bool,
) -> list[Tensor]:
    kernels, pattern = _kernels(), _pattern(bias, scale, patch, heads, band)
    d_query, d_key, d_value = gradients = _like(query, key, value)
    queries = _queries(*_readable(query), None, grad, out, logsumexp, d_query, None)
    keys = kernels.Side(*_readable(key), *_readable(value), d_scored=d_key, d_value=d_value)
    kernels.backward(queries, keys, pattern)
    kernels.backward(keys, queries, pattern.mirrored())
    return [*gradients, kernels.bias_gradient(queries, keys, pattern)] if to_bias else gradients


@kernel_op
def stereo_attention(
    query_left: Tensor,
    query_right: Tensor,
    value_left: Tensor,
    value_right: Tensor,
    bias: Tensor | None,
    scale: float,
    heads: int,
    band: list[int] | None,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels = _kernels()
    queries, values = _readable(query_left, query_right), _readable(value_left, value_right)
    outputs = _stereo_outputs(*queries, *values, bias, scale, heads, band, training)
    logsumexps = outputs[2].unbind() if training else (None, None)
    left, right = map(kernels.Side, queries, values, outputs[:2], logsumexps)
    kernels.forward(left, right, _pattern(bias, scale, 0, heads, band))
    return outputs


@kernel_op
def stereo_attention_backward(
    grad_left: Tensor,
    grad_right: Tensor,
    query_left: Tensor,
    query_right: Tensor,
    value_left: Tensor,
    value_right: Tensor,
    bias: Tensor | None,
    out_left: Tensor,
    out_right: Tensor,
    logsumexp: Tensor,
    scale: float,
    heads: int,
    band: list[int] | None,
    to_bias: bool,
) -> list[Tensor]:
    kernels, pattern = _kernels(), _pattern(bias, scale, 0, heads, band)
    gradients = _like(query_left, query_right, value_left, value_right)
    inputs = _readable(query_left, query_right), _readable(value_left, value_right)
    results = (grad_left, grad_right), (out_left, out_right), logsumexp.unbind()
    left, right = map(_queries, *inputs, *results, gradients[:2], gradients[2:])
    kernels.backward(left, right, pattern)
    return [*gradients, kernels.bias_gradient(left, right, pattern)] if to_bias else gradients


def _pattern(bias: Tensor | None, *settings: Any) -> Any:
    return _kernels().Pattern(*settings, channel_axis=1, bias=_kernels().bias_tables(bias))


def _queries(
    query: Tensor,
    value: Tensor | None,
    grad: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    d_query: Tensor,
    d_value: Tensor | None,
) -> Any:
    """A side of the backward pass that has attended, with room for its deltas."""
    softmax = channels_last(grad), logsumexp.contiguous(), logsumexp.new_empty(logsumexp.shape)
    return _kernels().Side(query, value, *softmax, d_query, d_value, channels_last(out))


@functools.cache
def _kernels() -> Any:
    """Imported at the first call, so that the package works without Triton."""
    from stereo_accel.kernels.attention import passes

    return passes


def _readable(*tensors: Tensor) -> Sequence[Tensor]:
    """Channels last with one stride between pixels. Slices of a fused qkv are not copied."""
    _, _, height, width = tensors[0].shape
    stride = tensors[0].stride()[3]
    evenly_spaced = (height * width * stride, 1, width * stride, stride)
    for tensor in tensors:
        if tensor.stride() != evenly_spaced:
            return [channels_last(each) for each in tensors]
    return tensors


def _like(*tensors: Tensor) -> list[Tensor]:
    return [torch.empty_like(tensor, memory_format=torch.channels_last) for tensor in tensors]


def _empty_logsumexp(query: Tensor, heads: int, training: bool, *sides: int) -> Tensor:
    batch, _, height, width = query.shape
    return query.new_empty((*sides, batch, height, width, heads * training), dtype=torch.float32)


@attention.register_fake
def _attention_outputs(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, heads, _, training = rest
    return *_like(value), _empty_logsumexp(query, heads, training)


@stereo_attention.register_fake
def _stereo_outputs(query: Tensor, other_query: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *values, _, _, heads, _, training = rest
    return *_like(*values), _empty_logsumexp(query, heads, training, 2)


def _empty_gradients(inputs: Sequence[Any], to_bias: bool) -> list[Tensor]:
    *features, bias = inputs
    return _like(*features) + ([bias.new_empty(bias.shape, dtype=torch.float32)] if to_bias else [])


attention_backward.register_fake(lambda *given: _empty_gradients(given[1:5], given[-1]))
stereo_attention_backward.register_fake(lambda *given: _empty_gradients(given[2:7], given[-1]))


def _register_gradients(forward: Operator, backward: Operator, count: int) -> None:
    """The first `count` inputs are tensors, and the last of those is the bias."""

    def setup(ctx: Any, inputs: tuple, output: tuple) -> None:
        save(ctx, *inputs[:count], *output)
        ctx.mark_non_differentiable(output[-1])
        ctx.set_materialize_grads(False)  # or the log-sum-exp would get a tensor of zeros
        ctx.settings = inputs[count:-1]

    def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = saved(ctx)
        pairs = zip(grads[:-1], tensors[count:-1], strict=True)
        filled = [torch.zeros_like(out) if grad is None else grad for grad, out in pairs]
        d_inputs = backward(*filled, *tensors, *ctx.settings, ctx.needs_input_grad[count - 1])
        return *d_inputs, *[None] * (len(ctx.needs_input_grad) - len(d_inputs))

    forward.register_autograd(gradients, setup_context=setup)


_register_gradients(attention, attention_backward, 4)
_register_gradients(stereo_attention, stereo_attention_backward, 5)


flop_formula("attention")(lambda q, k, v, *rest, **_: attention_flops(q, v, rest[2]))
flop_formula("attention_backward")(
    lambda _g, q, k, v, *rest, **_: 2 * attention_flops(q, v, rest[4])
)
flop_formula("stereo_attention")(lambda q, _q, v, *_, **__: 2 * attention_flops(q, v))
flop_formula("stereo_attention_backward")(lambda v, _v, q, *_, **__: 4 * attention_flops(q, v))
