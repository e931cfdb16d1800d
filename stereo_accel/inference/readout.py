"""Runs SLED-Net or PSMNet, and reads disparities and their probabilities from its costs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stereo_accel.inference.tiling import Footprint, tiles
from stereo_accel.kernels.convolution.resample import resize
from stereo_accel.kernels.disparity.peak import read_peak
from stereo_accel.models.disparity.features import WINDOWS
from stereo_accel.models.disparity.network import CostVolumeNetwork
from stereo_accel.models.disparity.sled_net import SLEDNet

# A disparity that points outside the right view can score above a weak true match. Its logit gets
# a penalty that grows with the pixel's distance from that edge, up to this. That matters when the
# range is about as wide as the image.
_OUT_OF_VIEW = 10.0
# Peak bytes in float32: for each pixel's features, and for each pixel and disparity.
_FEATURE_BYTES, _SLED_BYTES, _HOURGLASS_BYTES = 800, 8, 13
_TILE_OVERLAP = 96
# For `pyramid_features`: the bytes kept per pixel, and the footprints before and after the pyramid.
_PYRAMID_BYTES = 120
_STAGES, _LAST_LAYERS = Footprint(400, 224, 4, 224), Footprint(3000, 1, 1, 1)


def footprint(network: CostVolumeNetwork, searched: range, half_precision: bool) -> Footprint:
    each = _SLED_BYTES if isinstance(network, SLEDNet) else _HOURGLASS_BYTES
    needed = max(_FEATURE_BYTES, each * len(searched)) / (2 if half_precision else 1)
    return Footprint(needed, _TILE_OVERLAP, network.multiple, _TILE_OVERLAP, pads_top=True)


class PeakReader(nn.Module):
    """Never waits for a value from the GPU, so it can be captured in a CUDA graph."""

    def __init__(self, network: CostVolumeNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(
        self,
        left: Tensor,
        right: Tensor,
        wanted: range,
        searched: range,
        columns: range,
        features: Tensor | None,
    ) -> Tensor:
        """`[2, B, H, len(columns)]`: the disparity within `wanted`, and its probability.

        The views hold whole rows. The cost volume covers the `searched` disparities of `columns`.
        `features` are those of both views, if they have been computed already.
        """
        network, (height, width) = self.network, left.shape[2:]
        stride, multiple, device = network.stride, network.multiple, left.device
        # These columns' matches lie as far to each side as the disparities reach.
        first = max(columns.start - max(searched.stop, 0), 0) // multiple * multiple
        last = min(_round_up(columns.stop - min(searched.start, 0), multiple), width)
        if features is None:
            views = left[..., first:last], right[..., first:last]
            features = network.feature_extraction(network.prepare(torch.cat(views)))
        else:
            features = features[..., first // stride : _round_up(last, multiple) // stride]
        start, stop = columns.start - first, _round_up(columns.stop - first, multiple)
        cells = slice(start // stride, stop // stride)
        tall, wide = (stride * side for side in features.shape[2:])
        cost = network.costs(features[: len(left)], features[len(left) :], searched, cells)[-1]

        x = torch.arange(columns.start, columns.stop, device=device)
        y = torch.arange(tall - height, tall, device=device)
        scale, offset = self._upsampling(tall)
        cost_rows = ((y - offset) / scale).clamp(0, cost.shape[2] - 1)
        scale, offset = self._upsampling(wide)
        cost_columns = ((x - first - offset) / scale - cells.start).clamp(0, cost.shape[3] - 1)

        shifts = torch.arange(searched.start, searched.stop, stride, device=device)[:, None]
        beyond = torch.where(shifts > x, x, torch.where(x - shifts >= width, width - x, 0))
        unwanted = (shifts + stride <= wanted.start) | (shifts >= wanted.stop)
        prior = (beyond * (-_OUT_OF_VIEW / width)).masked_fill(unwanted, -torch.inf)

        result = read_peak(cost, prior, cost_rows, cost_columns)
        scale, offset = self._upsampling(len(searched))
        result[0].mul_(scale).add_(searched.start + offset).clamp_(wanted.start, wanted.stop - 1)
        return result

    def _upsampling(self, length: int) -> tuple[float, float]:
        """On an axis that the network upsamples to `length`, cell n is at `n * scale + offset`."""
        stride = self.network.stride
        if self.network.align_corners:
            return (length - 1) / (length // stride - 1), 0.0
        return stride, (stride - 1) / 2


def pyramid_features(network: Any, view: Tensor, budget: float) -> Tensor:
    """`network`'s features of one whole view, computed in tiles before and after its pyramid."""
    layers, image = network.feature_extraction, network.prepare(view)
    budget -= _PYRAMID_BYTES * image[0, 0].numel()

    def stages(crop: Tensor) -> Tensor:
        shallow = layers.layer2(layers.layer1(layers.firstconv(crop)))
        return torch.cat([shallow, layers.layer4(layers.layer3(shallow))], 1)

    def joined(*crops: Tensor) -> Tensor:
        return layers.lastconv(torch.cat(crops, 1))

    staged = _in_tiles(stages, [image], network.stride, _STAGES, budget)
    deep, size = staged[:, -128:], staged.shape[2:]
    pooled = (getattr(layers, name)(deep) for name in reversed(WINDOWS))
    contexts = [resize(each, size, layers.align_corners) for each in pooled]
    return _in_tiles(joined, [staged, *contexts], 1, _LAST_LAYERS, budget)


def feature_rows(network: CostVolumeNetwork, rows: slice, height: int) -> slice:
    """The feature map's rows for a tile's `rows`. The network pads a view on top."""
    top, stride = -height % network.multiple, network.stride
    return slice(rows.start and (rows.start + top) // stride, (rows.stop + top) // stride)


def _in_tiles(
    function: Callable, sources: list[Tensor], stride: int, needs: Footprint, budget: float
) -> Tensor:
    """`function(*sources)`, whose result is `stride` times smaller than they are."""
    size, result = [side // stride for side in sources[0].shape[2:]], None
    for tile in tiles(sources[0].shape, needs, budget):
        part = function(*map(tile.read, sources))
        if result is None:
            result = part.new_empty(1, *size, part.shape[1]).movedim(-1, 1)
        result[..., *tile.write(1 / stride)] = part[tile.keep(1 / stride)]
    assert result is not None
    return result


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
