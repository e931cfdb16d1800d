"""SC-NAFSSR's U-Net discriminator and its losses. Pairs are `[B, 2, 3, H, W]` in [0, 1]."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

_WIDTHS = (64, 128, 256, 512)
_SLOPE = 0.2
_CUTMIX_PROBABILITY = 0.5


class UNetDiscriminator(nn.Module):
    """Maps a pair to logits of being real: one for each 8x8 cell, and one for each pixel.

    Args:
        pair: `[B, 2, 3, H, W]` in [0, 1].

    Returns:
        `[B, 1, H / 8, W / 8]` and `[B, 1, H, W]`.

    Example:
        >>> cells, pixels = sa.losses.UNetDiscriminator()(torch.rand(1, 2, 3, 8, 8))
        >>> pixels.shape
        torch.Size([1, 1, 8, 8])
    """

    def __init__(self) -> None:
        super().__init__()
        width = _WIDTHS[0]
        self.first = nn.Conv2d(6, width, 3, padding=1)
        self.encoder = nn.ModuleList(_normalised(*widths, 4, 2) for widths in pairwise(_WIDTHS))
        self.encoder_head = nn.Conv2d(_WIDTHS[-1], 1, 3, padding=1)
        self.decoder = nn.ModuleList(_normalised(*widths) for widths in pairwise(_WIDTHS[::-1]))
        self.refiner = nn.ModuleList(_normalised(width, width) for _ in range(2))
        self.decoder_head = nn.Conv2d(width, 1, 3, padding=1)

    def forward(self, pair: Tensor) -> tuple[Tensor, Tensor]:
        x = pair.flatten(1, 2).contiguous(memory_format=torch.channels_last)
        x, skips = F.leaky_relu(self.first(x), _SLOPE), []
        for layer in self.encoder:
            skips.append(x)
            x = F.leaky_relu(layer(x), _SLOPE)
        cells = self.encoder_head(x)
        for layer, skip in zip(self.decoder, reversed(skips), strict=True):
            x = F.interpolate(x, skip.shape[2:], mode="bilinear")
            x = F.leaky_relu(layer(x), _SLOPE) + skip
        for layer in self.refiner:
            x = F.leaky_relu(layer(x), _SLOPE)
        return cells.float(), self.decoder_head(x).float()


def _normalised(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return spectral_norm(nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False))


class AdversarialLoss(nn.Module):
    """Relativistic average losses, summed over both heads. Calling it gives the discriminator's.

    Args:
        output: In a call or in `generator_loss`, restored `[B, 2, 3, H, W]` pairs in [0, 1].
        target: The true pairs.

    Example:
        >>> output, target = torch.rand(2, 1, 2, 3, 8, 8)
        >>> sa.losses.AdversarialLoss().generator_loss(output, target).shape
        torch.Size([])
    """

    def __init__(self) -> None:
        super().__init__()
        self.discriminator = UNetDiscriminator()

    def generator_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Small if `output` looks real. Its gradient reaches `output` only."""
        frozen = {name: weight.detach() for name, weight in self.discriminator.named_parameters()}
        fakes, reals = (
            torch.func.functional_call(self.discriminator, frozen, pair)
            for pair in (output, target)
        )
        return _relativistic(fakes[0], reals[0]) + _relativistic(fakes[1], reals[1])

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        output = output.detach()
        box = cutmix_box(output.shape[-2], output.shape[-1], output.device)
        mixed = torch.where(box, target, output)
        cells, pixels = self.discriminator(torch.cat([output, target, mixed]))
        (fake_cells, real_cells, _), (fake, real, of_mix) = cells.chunk(3), pixels.chunk(3)
        # Multiply instead of branching, so that each replay of a CUDA graph draws a new number.
        chosen = torch.rand((), device=output.device) < _CUTMIX_PROBABILITY
        cutmix = chosen * F.mse_loss(of_mix, torch.where(box, real, fake))
        return _relativistic(real_cells, fake_cells) + _relativistic(real, fake) + cutmix


def _relativistic(higher: Tensor, lower: Tensor) -> Tensor:
    """Small where each of `higher` is above the mean of `lower`, and the other way round."""
    return (F.softplus(lower.mean() - higher).mean() + F.softplus(lower - higher.mean()).mean()) / 2


def cutmix_box(height: int, width: int, device: torch.device) -> Tensor:
    """An `[H, W]` mask of a random box, whose fraction of the area is uniform before clipping."""
    area, centre_y, centre_x = torch.rand(3, device=device)
    rows, columns = (
        ((torch.arange(length, device=device) + 0.5) / length - centre).abs() < area.sqrt() / 2
        for length, centre in ((height, centre_y), (width, centre_x))
    )
    return rows[:, None] & columns
