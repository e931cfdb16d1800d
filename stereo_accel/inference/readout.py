"""Runs SLED-Net or PSMNet, and reads disparities and their probabilities from its costs."""

import torch
from torch import Tensor, nn

from stereo_accel.inference.tiling import Footprint
from stereo_accel.kernels.disparity.peak import read_peak
from stereo_accel.models.disparity.network import CostVolumeNetwork
from stereo_accel.models.disparity.sled_net import SLEDNet

# A match outside the right view rests on no evidence, yet can score above a weak true match. Its
# logit is lowered by an amount that grows to this at the far side of the image. It matters when the
# range is about as wide as the image.
_OUT_OF_VIEW = 10.0
# Peak bytes in float32: for each pixel's features, and for each pixel and disparity.
_FEATURE_BYTES, _SLED_BYTES, _HOURGLASS_BYTES = 800, 8, 13
_TILE_OVERLAP = 96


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
        self, left: Tensor, right: Tensor, wanted: range, searched: range, columns: range
    ) -> Tensor:
        """`[2, B, H, len(columns)]`: the disparity within `wanted`, and its probability.

        The views hold whole rows. The cost volume covers the `searched` disparities of `columns`.
        """
        network, (height, width) = self.network, left.shape[2:]
        stride, multiple, device = network.stride, network.multiple, left.device
        # These columns' matches lie as far to each side as the disparities reach.
        first = max(columns.start - max(searched.stop, 0), 0) // multiple * multiple
        last = min(_round_up(columns.stop - min(searched.start, 0), multiple), width)
        image = network.prepare(torch.cat([left[..., first:last], right[..., first:last]]))
        start, stop = columns.start - first, _round_up(columns.stop - first, multiple)
        cells = slice(start // stride, stop // stride)
        tall, wide = image.shape[2:]
        features = network.feature_extraction(image).chunk(2)
        del image
        cost = network.costs(*features, searched, cells)[-1]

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


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
