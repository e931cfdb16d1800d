"""Casts a block's filters and rearranges them for `dense_layer`, in one launch."""

from itertools import pairwise

import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel

BLOCK = tl.constexpr(512)
GROUP = tl.constexpr(32)  # the output channels of one matrix product


def pack(weights: list[Tensor], like: Tensor, *, backward: bool) -> tuple[Tensor, Tensor]:
    """Each layer's filter and the 1x1's matrix, in the dtype of `like`.

    A filter is `[chunks, groups, 9, GROUP, CHUNK]`, where a chunk is 64 bytes of input channels,
    padded with zeros. `backward` gives the filters of the backward pass: each maps the gradients
    of one layer and of all later ones to the gradient of the slice before them.
    """
    ends, chunk = [weight.shape[1] for weight in weights], 64 // like.element_size()
    slices = [end - start for start, end in pairwise([0, *ends])]
    inputs, outputs = (ends[-1] - ends[0], slices[:-1]) if backward else (ends[-2], slices[1:])
    groups = tuple([cdiv(count, GROUP.value) for count in outputs])
    size = cdiv(inputs, chunk) * max(groups) * 9 * GROUP.value * chunk
    filters, matrix = like.new_empty((len(groups), size)), like.new_empty((ends[0], ends[-1]))
    _pack(
        weights=(*weights[:-1], weights[-1].contiguous()), filters=filters, matrix=matrix,
        ENDS=tuple(ends), STRIDES=tuple([weight.stride() for weight in weights[:-1]]),
        SIZE=size, GROUPS=groups, CHUNK=chunk, BACKWARD=backward,
    )  # fmt: skip
    return filters, matrix


@triton.jit
def channel_order(position: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Which of COUNT channels is at each `position` of a matrix operand.

    A thread loads a quarter of them, side by side, but the tensor cores expect it to hold four runs
    that are a quarter apart. Reordering the weights gives the same product with no exchange.
    """
    RUN: tl.constexpr = COUNT // 16
    return position // RUN % 4 * (4 * RUN) + position // (4 * RUN) * RUN + position % RUN


@triton_kernel(
    programs=lambda matrix, SIZE: cdiv(max(SIZE, matrix.numel()), BLOCK.value),
    writes=("filters", "matrix"),
)
def _pack(
    weights: tl.tuple,
    filters: tl.tensor,
    matrix: tl.tensor,
    ENDS: tl.constexpr,
    STRIDES: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHUNK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """ENDS has the number of channels that each of `weights` reads."""
    LAYERS: tl.constexpr = len(weights) - 1
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tap, block = element // (GROUP * CHUNK) % 9, element // (9 * GROUP * CHUNK)
    if BACKWARD:
        tap = 8 - tap
    for layer in tl.static_range(LAYERS):
        row = block % GROUPS[layer] * GROUP + channel_order(element // CHUNK % GROUP, GROUP)
        column = block // GROUPS[layer] * CHUNK + channel_order(element % CHUNK, CHUNK)
        if BACKWARD:
            output, source = column + ENDS[layer], row + (ENDS[layer - 1] if layer else 0)
        else:
            output, source = row + ENDS[layer], column
        values = tl.zeros((BLOCK,), tl.float32)
        for owner in tl.static_range(layer, LAYERS if BACKWARD else layer + 1):
            index = (output - ENDS[owner]) * STRIDES[owner][0] + source * STRIDES[owner][1]
            index += tap // 3 * STRIDES[owner][2] + tap % 3 * STRIDES[owner][3]
            live = (output >= ENDS[owner]) & (output < ENDS[owner + 1]) & (source < ENDS[layer])
            values += tl.load(weights[owner] + index, live, 0.0).to(tl.float32)
        tl.store(filters + layer * SIZE + element, values, element < SIZE)
    live = element < ENDS[0] * ENDS[LAYERS]
    tl.store(matrix + element, tl.load(weights[LAYERS] + element, live, 0.0).to(tl.float32), live)
