"""The dense block on the CPU: channels last, and in inference in tiles that stay in the cache."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.kernels.restoration.dense_block import reference
from stereo_accel.kernels.restoration.onednn import pointwise, worth_convolving
from stereo_accel.kernels.restoration.tiling import in_tiles, worth_tiling
from stereo_accel.kernels.runtime.gradients import wants_gradient
from stereo_accel.kernels.runtime.layout import channels_last, in_layout_of

TILE_SIDE = 160


def dense_block(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], negative_slope: float
) -> Tensor:
    block: Callable[[Tensor], Tensor] = partial(
        reference.dense_block, weights=weights, biases=biases, negative_slope=negative_slope
    )
    # Not in half precision, where `_BySlice` would round each partial sum.
    convolving = worth_convolving(x)
    if convolving and not wants_gradient(x, *weights, *biases):
        block = _BySlice(weights, biases, negative_slope)
    if worth_tiling(x, *weights, *biases):
        return in_tiles(block, [x], TILE_SIDE, TILE_SIDE, halo=len(weights) - 1, images=1)
    return in_layout_of(x, block(channels_last(x) if convolving else x))


class _BySlice:
    """Convolves the input, and each layer's output, once for all the layers that read it.

    Nothing is concatenated, and the outputs are wide enough to fill the vector units.
    """

    def __init__(self, weights: list[Tensor], biases: list[Tensor], negative_slope: float) -> None:
        *layers, fuse = weights
        ends = [weight.shape[1] for weight in weights]
        self.filters = [
            channels_last(torch.cat([weight[:, start:end] for weight in layers[index:]]))
            for index, (start, end) in enumerate(pairwise([0, *ends[:-1]]))
        ]
        self.growths = [weight.shape[0] for weight in layers]
        self.bias, self.fuse_bias = torch.cat(biases[:-1]), biases[-1]
        self.fuse_x, self.fuse_grown = map(channels_last, fuse.tensor_split(ends[:1], 1))
        self.negative_slope = negative_slope

    def __call__(self, x: Tensor) -> Tensor:
        pending = grown = F.conv2d(x, self.filters[0], self.bias, padding=1)
        for growth, weight in zip(self.growths, self.filters[1:], strict=False):
            source = reference.activate_(channels_last(pending[:, :growth]), self.negative_slope)
            pending[:, :growth] = source
            pending = pending[:, growth:].add_(F.conv2d(source, weight, padding=1))
        reference.activate_(pending, self.negative_slope)
        result = pointwise(x, self.fuse_x, self.fuse_bias)
        return result.add_(pointwise(grown, self.fuse_grown)).add_(x)
