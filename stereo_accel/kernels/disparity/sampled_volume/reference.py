"""The definition of a cost volume over per-pixel hypotheses, in plain PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stereo_accel.kernels.runtime.backend import tracing
from stereo_accel.kernels.runtime.layout import in_layout_of, is_channels_last
from stereo_accel.kernels.runtime.precision import at_least_float32

# How many samples fit a CPU's cache, and how many may be saved for the backward pass.
CACHED_SAMPLES, SAVED_SAMPLES = 1 << 19, 1 << 25
# A sample with a smaller squared length has no direction, so its cosine and gradient are 0.
SMALLEST_SQUARE = 1e-24


def sampled_volume(
    left: Tensor, right: Tensor, disparities: Tensor, kind: str, groups: int, mask_left: bool
) -> Tensor:
    """For a cosine, each group of `left` must already have unit length."""
    padded = in_layout_of(left, F.pad(at_least_float32(right), (2, 2)))
    compare = partial(_compare, kind, groups, mask_left, at_least_float32(left)[:, :, None], padded)
    if tracing():
        return in_layout_of(left, compare(disparities).to(left.dtype))
    if left.numel() * disparities.shape[1] > SAVED_SAMPLES and torch.is_grad_enabled():
        compare = partial(checkpoint, compare, use_reentrant=False, preserve_rng_state=False)
    chunks = disparities.split(max(CACHED_SAMPLES // max(left.numel(), 1), 1), 1)
    parts = [compare(chunk).to(left.dtype) for chunk in chunks]
    return in_layout_of(left, parts[0] if len(parts) == 1 else torch.cat(parts, 2))


def _neighbours(padded: Tensor, columns: Tensor) -> list[Tensor]:
    """The pixels at `[B, 1, D, H, W]` columns and just after them, in the layout of `padded`."""
    batch, channels, height, width = padded.shape
    index = columns + width * torch.arange(height, device=padded.device)[:, None]
    if not is_channels_last(padded):
        index, planes = index.flatten(2).expand(-1, channels, -1), padded.flatten(2)
        shape = batch, channels, *columns.shape[2:]
        return [planes[..., step:].gather(2, index).view(shape) for step in (0, 1)]
    images = torch.arange(batch, device=padded.device).view(batch, 1, 1, 1, 1)
    index, pixels = (index + images * height * width).flatten(), padded.movedim(1, 3).flatten(0, 2)
    shape = batch, *columns.shape[2:], channels
    return [pixels[step:].index_select(0, index).view(shape).movedim(4, 1) for step in (0, 1)]


def _compare(
    kind: str, groups: int, mask_left: bool, left: Tensor, padded: Tensor, disparities: Tensor
) -> Tensor:
    """`padded` is the right view with two zeros at each end of every row."""
    width = left.shape[4]
    # Splitting the disparity before adding x keeps the fraction exact in wide images.
    shift = (-disparities[:, None]).clamp(-width - 1, width + 1)
    whole = shift.detach().floor()
    fraction, column = shift - whole, whole + torch.arange(width, device=left.device)
    if mask_left or kind == "cosine":
        inside = (column >= 0) & (column + fraction.ceil() < width)
    if kind == "cosine":  # beside the border, the fraction changes only the sample's length
        fraction = torch.where(inside, fraction, (fraction.detach() * (column < 0)).ceil())
    before, after = _neighbours(padded, column.long().clamp(-2, width) + 2)
    sample = torch.lerp(before, after, fraction.to(left.dtype))

    if kind in ("concat", "difference"):
        left = torch.where(inside, left, 0) if mask_left else left.expand_as(sample)
        return torch.cat([left, sample], 1) if kind == "concat" else left - sample
    grouped = groups, left.shape[1] // groups
    products = (sample * left).unflatten(1, grouped).sum(2)
    if kind == "correlation":
        return products / grouped[1]
    squares = sample.square().unflatten(1, grouped).sum(2)
    cosines = products * squares.clamp(min=SMALLEST_SQUARE).rsqrt()
    return cosines.masked_fill(squares <= SMALLEST_SQUARE, 0)
