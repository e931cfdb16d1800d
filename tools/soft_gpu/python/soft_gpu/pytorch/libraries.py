"""Stands in for cuDNN and the fused forms of SDPA, with their layouts and roundings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_map_only

from soft_gpu.pytorch.memory import submit, tensor_core_operand, widen

aten = torch.ops.aten
HostCode = Callable[[], Any]


def _empty_like_cudnn(shape: Sequence[int], x: Tensor, weight: Tensor) -> Tensor:
    """cuDNN returns channels last if either operand is."""
    last = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    either = x.dtype != torch.float64 and last in map(suggest_memory_format, (x, weight))
    layout = last if either and len(shape) > 3 else torch.contiguous_format
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _check_same_kind(*tensors: Tensor | None) -> None:
    kinds = [(x.device, x.dtype) for x in tensors if x is not None]
    if len(set(kinds)) > 1:
        raise RuntimeError(f"a convolution's tensors should be the same: {kinds}")


def convolution(
    _: HostCode, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Tensor:
    _check_same_kind(x, weight, bias)
    stride, padding, dilation, transposed, output_padding, groups = settings
    per_axis = [
        list(each) * (x.dim() - 2 if len(each) == 1 else 1)
        for each in (stride, padding, dilation, output_padding)
    ]
    size = [
        (n - 1) * s - 2 * p + d * (k - 1) + extra + 1
        if transposed
        else (n + 2 * p - d * (k - 1) - 1) // s + 1
        for n, k, s, p, d, extra in zip(x.shape[2:], weight.shape[2:], *per_axis, strict=False)
    ]
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    output = _empty_like_cudnn((x.shape[0], channels, *size), x, weight)
    precision = torch._C._get_fp32_precision_getter("cuda", "conv")

    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        operands = (tensor_core_operand(each, precision) for each in (x, weight))
        return aten.convolution(*operands, widen(bias), *settings)

    submit(compute, (x, weight, bias), output)
    return output


def convolution_backward(
    _: HostCode, grad: Tensor, x: Tensor, weight: Tensor, *settings: Any
) -> tuple:
    _check_same_kind(grad, x, weight)
    shapes = zip((x.shape, weight.shape, grad.shape[1:2]), settings[-1], strict=True)
    outputs = [_empty_like_cudnn(shape, x, weight) if wanted else None for shape, wanted in shapes]
    precision = torch._C._get_fp32_precision_getter("cuda", "conv")

    def compute(*tensors: Tensor) -> tuple:
        # oneDNN overruns a buffer for a strided 1x1 filter with few channels, if they are last.
        # `contiguous` would leave such a filter's strides as they are.
        operands = (
            tensor_core_operand(each, precision).clone(memory_format=torch.contiguous_format)
            for each in tensors
        )
        return aten.convolution_backward(*operands, *settings)

    submit(compute, (grad, x, weight), outputs)
    return tuple(outputs)


def attention(name: str) -> Callable[..., Any]:
    """One of the fused forms of SDPA, forward or backward."""
    op = getattr(aten, name).default

    def replacement(host_code: HostCode, *args: Any, **kwargs: Any) -> tuple:
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        assert not given.get("dropout_p"), "the soft GPU has no attention dropout"
        inputs = [given.get(each) for each in ("query", "key", "value", "attn_bias")]
        scale = given.get("scale") or inputs[0].shape[-1] ** -0.5
        outputs = _empty_outputs(op, args, kwargs) if "cudnn" in name else host_code()
        sums_shape = () if name.endswith("backward") or outputs[1] is None else outputs[1].shape

        def scores(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
            s = widen(q) @ widen(k).mT * scale + (0 if bias is None else widen(bias))
            if causal:
                return s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(1), -torch.inf)
            return s

        def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple:
            s = scores(q, k, bias)
            padding = max(sums_shape[2] - s.shape[2], 0) if len(sums_shape) > 2 else 0
            return s.softmax(-1).to(v.dtype).float() @ widen(v), F.pad(
                s.logsumexp(-1), (0, padding)
            )

        def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple:
            p = scores(q, k, bias).softmax(-1)
            d_p = widen(grad) @ widen(v).mT
            d_scores = p * (d_p - (d_p * p).sum(-1, keepdim=True))
            scaled = d_scores.to(q.dtype).float() * scale
            d_v = p.to(q.dtype).float().mT @ widen(grad)
            return scaled @ widen(k), scaled.mT @ widen(q), d_v, d_scores

        causal = given.get("is_causal")  # a graph's node must not keep `given`'s tensors alive
        if name.endswith("backward"):
            submit(backward, (args[0], *inputs), outputs)
        else:
            submit(forward, inputs, outputs[:2])
        return outputs

    return replacement


def _empty_outputs(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple:
    """From the operator's meta kernel, as its host code needs cuDNN itself."""

    def empty_on(device: Any, values: Any) -> Any:
        return tree_map_only(
            Tensor,
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device),
            values,
        )

    with torch._C._DisableTorchDispatch():
        shapes = op(*empty_on("meta", args), **kwargs)
    return tuple(empty_on(args[0].device, shapes))


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Sequence[Any]) -> Tensor:
    return aten.convolution(x, weight, bias, *settings[:3], False, [0], settings[3])


LIBRARY_CALLS: dict[str, Callable[..., Any]] = {
    "convolution": convolution,
    "convolution_backward": convolution_backward,
    "cudnn_batch_norm": lambda _, x, *rest: (
        *aten.native_batch_norm(x, *rest),
        x.new_empty(0, dtype=torch.uint8),
    ),
    "cudnn_batch_norm_backward": lambda _, x, grad, *rest: aten.native_batch_norm_backward(
        grad, x, *rest[:5], True, rest[5], [True] * 3
    ),
    "cudnn_grid_sampler": lambda _, x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": lambda _, x, grid, grad: aten.grid_sampler_2d_backward(
        grad, x, grid, 0, 0, True, [True, True]
    ),
    "cudnn_convolution_relu": lambda _, x, weight, bias, *rest: _convolve(
        x, weight, bias, rest
    ).relu_(),
    "cudnn_convolution_add_relu": lambda _, x, weight, z, alpha, bias, *rest: (
        _convolve(x, weight, bias, rest).add_(z, alpha=alpha or 1).relu_()
    ),
} | {
    name: attention(name)
    for kind in ("flash", "efficient", "cudnn")
    for suffix in ("", "_backward")
    for name in [f"_scaled_dot_product_{kind}_attention{suffix}"]
}
