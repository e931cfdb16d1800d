"""Registers a whole chain of NAFBlocks and SCAMs as one PyTorch operator, on `[B, H, W, C]`.

`parameters` are the tensors of `blocks` NAFBlocks and then those of the SCAMs, all in a row.
"""

from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.attention.limits import attention_flops
from stereo_accel.kernels.restoration.naf.weights import BLOCK, SCAM, Parameters, by_kind
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op, save, saved

chain = LazyModule(f"{__package__}.chain")
chain_backward = LazyModule(f"{__package__}.chain_backward")
_STACKS = 9  # the fields of `chain.Saved`


def _flops(x: Any, blocks: int, fusions: int) -> int:
    """What the published layers cost, without channel attention's one product for each window."""
    batch, height, width, channels = x
    shape, pixels = (batch, channels, height, width), batch * height * width
    block = pixels * channels * (12 * channels + 36)
    return blocks * block + fusions * (4 * pixels * channels**2 + attention_flops(shape, shape))


def _forward_flops(x: Any, parameters: Any, blocks: int, *_: Any) -> int:
    return _flops(x, blocks, Parameters(parameters, blocks).fusions)


def _backward_flops(grad: Any, _d: Any, x: Any, _s: Any, tables: Any, *_: Any) -> int:
    return 2 * _flops(x, *(kind.rows[0] if kind else 0 for kind in by_kind(tables)))


@kernel_op(flops=_forward_flops)
def naf_chain(
    x: Tensor,
    parameters: list[Tensor],
    blocks: int,
    window: list[int] | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    gains: Tensor | None,
    keep_queries: bool,
    training: bool,
) -> list[Tensor]:
    """The result and, if they are kept, each view's queries.

    In training the other fields of `chain.Saved` follow, and then the parameters' tables.
    """
    settings = window, dtype, out_dtype, gains, keep_queries, training
    out, *rest = _outputs(x, parameters, blocks, *settings)
    layers, stacks, tables = Parameters(parameters, blocks), rest[:_STACKS], rest[_STACKS:]
    if keep_queries and gains is not None:  # nothing writes those of a skipped block
        stacks[0].zero_(), stacks[1].zero_()
    if x.numel():
        dense, local = x.contiguous(), _local(x, window)
        chain.forward(dense, out, layers, local, dtype, gains, stacks, tables, dense is not x)
    return [out, *stacks, *tables]


@kernel_op(mutates=("x", "out"), flops=lambda x, _, *others: _forward_flops(x, *others))
def naf_chain_in_place(
    x: Tensor,
    out: Tensor | None,
    parameters: list[Tensor],
    blocks: int,
    window: list[int] | None,
    dtype: torch.dtype,
) -> None:
    """Inference that works in a dense `x`, and leaves its result there unless `out` is given."""
    if x.numel():
        layers, local = Parameters(parameters, blocks), _local(x, window)
        chain.forward(x, x if out is None else out, layers, local, dtype, overwrite=True)


@kernel_op(flops=_backward_flops)
def naf_chain_backward(
    grad: Tensor,
    d_queries: list[Tensor],
    x: Tensor,
    stacks: list[Tensor],
    tables: list[Tensor],
    window: list[int] | None,
    dtype: torch.dtype,
    gains: Tensor | None,
) -> list[Tensor]:
    """The gradients of `x` and of the tables."""
    if not x.numel():
        return [torch.zeros_like(each) for each in _gradients(grad, d_queries, x, stacks, tables)]
    dense = grad.contiguous(), [d.contiguous() for d in d_queries], x.contiguous()
    return chain_backward.backward(*dense, stacks, tables, gains, _local(x, window), dtype)


def _local(x: Tensor, window: list[int] | None) -> tuple[int, ...] | None:
    """A window that covers the image is its global mean, which needs no pooling kernel."""
    if window is None or (window[0] >= x.shape[1] and window[1] >= x.shape[2]):
        return None
    return tuple(window)


def _outputs(x: Tensor, parameters: list[Tensor], blocks: int, *settings: Any) -> list[Tensor]:
    _, dtype, out_dtype, _, keep_queries, training = settings
    layers, (batch, *pixel) = Parameters(parameters, blocks), x.shape
    outputs, fusions = [x.new_empty(x.shape, dtype=out_dtype)], layers.fusions
    if training or keep_queries:
        outputs += [x.new_empty((fusions, batch // 2, *pixel), dtype=dtype) for _ in range(2)]
    if training:
        counts = (layers.depth - 1, blocks, min(blocks, fusions), fusions)
        outputs += [x.new_empty((count, batch, *pixel), dtype=dtype) for count in counts]
        floats = ((fusions, batch, *pixel[:2]), *[(blocks, batch, pixel[2])] * 2)
        outputs += [x.new_empty(shape, dtype=torch.float32) for shape in floats]
        outputs += layers.tables(0, layers.depth)
    return outputs


def _gradients(
    grad: Tensor, d_queries: Any, x: Tensor, stacks: Any, tables: list[Tensor], *_: Any
) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in (x, *tables)]


naf_chain.register_fake(_outputs)
naf_chain_in_place.register_fake(lambda *_: None)
naf_chain_backward.register_fake(_gradients)


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    x, parameters, blocks, ctx.window, ctx.dtype, _, gains, ctx.keep_queries, _ = inputs
    ctx.shapes = Parameters(parameters, blocks).shapes()
    save(ctx, x, gains, *output[1:])
    ctx.mark_non_differentiable(*output[3 if ctx.keep_queries else 1 :])
    ctx.set_materialize_grads(False)  # or each saved stack gets a gradient of zeros


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple:
    x, gains, *rest = saved(ctx)
    stacks, tables = rest[:_STACKS], rest[_STACKS:]
    grad = torch.zeros_like(x) if grads[0] is None else grads[0]
    d_queries = []
    if ctx.keep_queries and any(d is not None for d in grads[1:3]):
        pairs = zip(grads[1:3], stacks, strict=False)
        d_queries = [torch.zeros_like(query) if d is None else d for d, query in pairs]
    d_x, *d_tables = naf_chain_backward(
        grad, d_queries, x, stacks, tables, ctx.window, ctx.dtype, gains
    )
    d_parameters = []
    for kind, d_kind, shapes in zip((BLOCK, SCAM), by_kind(d_tables), ctx.shapes, strict=True):
        d_parameters += kind.scatter(d_kind, shapes) if d_kind else []
    return d_x, d_parameters, *[None] * 7


naf_chain.register_autograd(_backward, setup_context=_save)
