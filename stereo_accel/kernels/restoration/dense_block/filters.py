"""Rearranges a block's filters for `dense_layer`, and their gradients back, in one launch each."""

from itertools import pairwise

import torch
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
        filters=filters, matrix=matrix, SIZE=size, GROUPS=groups, CHUNK=chunk, BACKWARD=backward,
        **_describe(weights),
    )  # fmt: skip
    return filters, matrix


def unpack(wide: Tensor, matrix: Tensor, weights: list[Tensor]) -> list[Tensor]:
    """Cut tensors like `weights` out of one channels-last filter for all layers, and the 1x1's."""
    gradients = [torch.empty_like(weight) for weight in weights]
    _unpack(wide=wide, matrix=matrix, **_describe(gradients))
    return gradients


def _describe(weights: list[Tensor]) -> dict:
    """`weights` are dense and in one layout. ENDS has the channels that each of them reads."""
    return {
        "weights": tuple(weights),
        "ENDS": tuple([weight.shape[1] for weight in weights]),
        "CHANNELS_LAST": not weights[0].is_contiguous(),
    }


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
    CHANNELS_LAST: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHUNK: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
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
            index = _index(output - ENDS[owner], source, tap, ENDS[owner], CHANNELS_LAST)
            live = (output >= ENDS[owner]) & (output < ENDS[owner + 1]) & (source < ENDS[layer])
            values += tl.load(weights[owner] + index, live, 0.0).to(tl.float32)
        tl.store(filters + layer * SIZE + element, values, element < SIZE)
    live = element < ENDS[0] * ENDS[LAYERS]
    tl.store(matrix + element, tl.load(weights[LAYERS] + element, live, 0.0).to(tl.float32), live)


@triton.jit
def _index(
    output: tl.tensor,
    source: tl.tensor,
    tap: tl.tensor,
    IN: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    return output * (9 * IN) + (tap * IN + source if CHANNELS_LAST else source * 9 + tap)


@triton_kernel(
    programs=lambda weights: cdiv(max(map(Tensor.numel, weights)), BLOCK.value), writes=("weights",)
)
def _unpack(
    wide: tl.tensor,
    matrix: tl.tensor,
    weights: tl.tuple,
    ENDS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    LAYERS: tl.constexpr = len(weights) - 1
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for layer in tl.static_range(LAYERS):
        source, tap = element % ENDS[layer], element // ENDS[layer] % 9
        output = element // (9 * ENDS[layer])
        row, live = output + (ENDS[layer] - ENDS[0]), output < ENDS[layer + 1] - ENDS[layer]
        values = tl.load(wide + _index(row, source, tap, ENDS[LAYERS], True), live, 0.0)
        index = _index(output, source, tap, ENDS[layer], CHANNELS_LAST)
        tl.store(weights[layer] + index, values.to(tl.float32), live)
    live = element < ENDS[0] * ENDS[LAYERS]
    tl.store(weights[LAYERS] + element, tl.load(matrix + element, live, 0.0).to(tl.float32), live)
