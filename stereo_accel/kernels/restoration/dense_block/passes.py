"""The launches of the dense block's forward and backward passes.

The *stack* is the input and every layer's output, side by side in one channels-last buffer. The
backward pass has the same form: the gradient of a slice of the stack is one narrow convolution of
the gradients of all later layers, which also share a buffer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.kernels.pointwise import MAX_FUSED_CHANNELS
from stereo_accel.kernels.pointwise.kernels import split_pixels
from stereo_accel.kernels.restoration.dense_block import conv1x1, filters
from stereo_accel.kernels.restoration.dense_block.layer import GROUP, dense_layer
from stereo_accel.kernels.restoration.dense_block.reference import check_shapes
from stereo_accel.kernels.runtime.card import card_of
from stereo_accel.kernels.runtime.layout import channels_last, empty_channels_last, is_channels_last
from stereo_accel.kernels.runtime.precision import dot_precision
from stereo_accel.kernels.runtime.recording import recorded


@recorded
def forward(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], slope: float, training: bool
) -> list[Tensor]:
    """The result, in the layout of `x`, and in training the stack."""
    check_shapes(x, weights, biases)  # here, so that a replay does not repeat it
    channels_first, x = not is_channels_last(x), channels_last(x)
    biases = [bias.contiguous() for bias in biases]
    images, channels, height, width = x.shape
    ends = [weight.shape[1] for weight in weights]
    # The last layer also applies the 1x1 if the sums of both fit its registers. That crashes
    # Triton's compiler for the GPUs that keep sums in tensor memory, such as the B200.
    fused = channels <= 2 * GROUP.value and ends[-1] - ends[-2] <= GROUP.value
    fused &= not 100 <= card_of(x.device).arch < 120
    # Layers read the first `split` channels from `x` itself, so the stack can leave those out.
    split = channels - channels % GROUP.value if fused and not training else 0
    stride, precision = ends[-1] - split, dot_precision(x.dtype, convolution=True)
    stack = empty_channels_last((images, stride, height, width), x)
    packed, matrix = filters.pack(weights, x, backward=False)
    result = x.new_empty(x.shape) if channels_first and fused else empty_channels_last(x.shape, x)

    for index, inputs in enumerate(ends[:-1]):
        growth, last = ends[index + 1] - inputs, fused and index == len(ends) - 2
        parts: dict[str, Any] = {"x": x, "X_STRIDE": channels}
        if index and split:
            parts |= {"rest": stack.narrow(1, 0, inputs - split), "SPLIT": split}
        elif index:
            parts = {"x": stack.narrow(1, 0, inputs), "X_STRIDE": stride}
        elif split < channels:
            parts |= {"copy": stack.narrow(1, 0, channels - split), "SPLIT": split, "C": channels}
        if training or not last:
            parts["out"] = stack.narrow(1, inputs - split, growth)
        if last:
            parts |= {"matrix": matrix, "matrix_bias": biases[-1], "result": result}
            parts |= {"C": channels, "CHANNELS_FIRST": channels_first}
        dense_layer(
            filters=packed[index], bias=biases[index], images=images, height=height, width=width,
            IN=inputs, OUT=growth, STACK_STRIDE=stride, SLOPE=slope, PRECISION=precision, **parts,
        )  # fmt: skip
    if not fused:
        conv1x1.dense_1x1(
            stack=stack, matrix=matrix, bias=biases[-1], result=result,
            pixels=images * height * width, C=channels, STACK=stride, PRECISION=precision,
        )  # fmt: skip
        result = result.contiguous() if channels_first else result
    return [result, stack] if training else [result]


@recorded
def backward(
    grad: Tensor, stack: Tensor, weights: list[Tensor], slope: float, parameters: bool
) -> list[Tensor]:
    """The gradient of `x` and, if `parameters`, of each weight, the 3x3 biases and the 1x1's."""
    grad, stack = channels_last(grad), channels_last(stack)
    images, channels, height, width = grad.shape
    ends = [weight.shape[1] for weight in weights]
    stride, grown = ends[-1], ends[-1] - channels
    packed, matrix = filters.pack(weights, grad, backward=True)
    precision = dot_precision(grad.dtype, convolution=True)
    method = _1x1_backward if channels <= MAX_FUSED_CHANNELS else _wide_1x1_backward
    d_x, d_grown, d_1x1 = method(grad, stack, matrix, ends[-2], slope)
    for index in reversed(range(len(ends) - 1)):
        # Layer `index` and all after it read the slice that ends where its own input does.
        start, end = ends[index - 1] if index else 0, ends[index]
        dense_layer(
            x=d_grown.narrow(1, end - channels, stride - end),
            total=d_grown.narrow(1, start - channels, end - start) if index else d_x,
            activated=stack.narrow(1, start, end - start) if index else None,
            filters=packed[index], images=images, height=height, width=width,
            IN=stride - end, OUT=end - start, SLOPE=slope, PRECISION=precision,
            X_STRIDE=grown, STACK_STRIDE=stride, TOTAL_STRIDE=grown if index else channels,
        )  # fmt: skip
    if not parameters:
        return [d_x]
    # cuDNN would copy a slice, and narrow outputs suit it badly. So one wide call finds every
    # layer's gradient for the whole stack, of which each layer keeps the channels that it read.
    wide = _filter_gradient(d_grown, stack, 3).tensor_split([end - channels for end in ends[1:-1]])
    d_weights = [
        torch.empty_like(weight).copy_(found[:, : weight.shape[1]])
        for weight, found in zip(
            weights, [*wide, d_1x1[channels:].view(-1, stride, 1, 1)], strict=True
        )
    ]
    return [d_x, *d_weights, d_grown.sum((0, 2, 3), dtype=torch.float32), d_1x1[:channels]]


def _1x1_backward(
    grad: Tensor, stack: Tensor, matrix: Tensor, last: int, slope: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The 1x1's share of the gradients of the input and the 3x3 outputs, and its own gradients.

    The last layer's output, from channel `last` on, also goes back through its activation.
    """
    (images, channels, height, width), stride = grad.shape, stack.shape[1]
    d_x = empty_channels_last(grad.shape, grad)
    d_grown = empty_channels_last((images, stride - channels, height, width), grad)
    pixels, groups = images * height * width, conv1x1.column_groups(channels, stride)
    resident = 3 if card_of(grad.device).arch == 90 and channels <= 64 else 2
    runs, run = split_pixels(pixels, conv1x1.RUN_MULTIPLE, groups, grad.device, resident)
    sums = grad.new_empty((runs, (stride + 1) * channels), dtype=torch.float32)
    conv1x1.dense_1x1_backward(
        grad=grad, stack=stack, matrix=matrix, d_x=d_x, d_grown=d_grown, partial=sums,
        pixels=pixels, run=run, C=channels, STACK=stride, LAST=last, SLOPE=slope,
        PRECISION=dot_precision(grad.dtype, convolution=True),
    )  # fmt: skip
    return d_x, d_grown, sums.sum(0)


def _wide_1x1_backward(
    grad: Tensor, stack: Tensor, matrix: Tensor, last: int, slope: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same by cuDNN, where the matrix's gradient does not fit a program's registers."""
    total, channels = F.conv_transpose2d(grad, matrix[:, :, None, None]), grad.shape[1]
    total[:, last:] = total[:, last:].where(stack[:, last:] > 0, total[:, last:] * slope)
    d_1x1 = [grad.sum((0, 2, 3), dtype=torch.float32), _filter_gradient(grad, stack, 1).flatten()]
    d_x, d_grown = grad + total[:, :channels], total[:, channels:].clone()
    return channels_last(d_x), channels_last(d_grown), torch.cat(d_1x1)


def _filter_gradient(grad: Tensor, stack: Tensor, size: int) -> Tensor:
    like = empty_channels_last((grad.shape[1], stack.shape[1], size, size), stack)
    geometry = (1, 1), (size // 2, size // 2), (1, 1), False, (0, 0), 1
    wanted = False, True, False
    return torch.ops.aten.convolution_backward(grad, stack, like, None, *geometry, wanted)[1]
