"""The definition of a cost volume over per-pixel hypotheses, in plain PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stereo_accel.kernels.runtime.backend import tracing
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.precision import at_least_float32

# How many samples fit a CPU's cache, and how many may be saved for the backward pass.
CACHED_SAMPLES, SAVED_SAMPLES = 1 << 19, 1 << 25
# A sample with a smaller squared length has no direction, so its cosine and gradient are 0.
SMALLEST_SQUARE = 1e-24


def sampled_volume(
    left: Tensor, right: Tensor, disparities: Tensor, kind: str, groups: int, mask_left: bool
) -> Tensor:
    """For a cosine, each group of `left` must already have unit length."""
    own, other = (at_least_float32(view).permute(0, 2, 3, 1) for view in (left, right))
    padded = F.pad(other, (0, 0, 2, 2)).contiguous().flatten(0, 2)
    compare = partial(_compare, kind, groups, mask_left, own[:, None], padded)
    if tracing():
        return in_layout_of(left, compare(disparities).to(left.dtype))
    if left.numel() * disparities.shape[1] > SAVED_SAMPLES and torch.is_grad_enabled():
        compare = partial(checkpoint, compare, use_reentrant=False, preserve_rng_state=False)
    chunks = disparities.split(max(CACHED_SAMPLES // max(left.numel(), 1), 1), 1)
    parts = [compare(chunk).to(left.dtype) for chunk in chunks]
    return in_layout_of(left, parts[0] if len(parts) == 1 else torch.cat(parts, 2))


def _compare(
    kind: str, groups: int, mask_left: bool, left: Tensor, padded: Tensor, disparities: Tensor
) -> Tensor:
    """`padded` is the right view with two zeros at each end of every row, as `[pixels, C]`."""
    batch, _, height, width, channels = left.shape
    # Splitting the disparity before adding x keeps the fraction exact in wide images.
    shift = (-disparities[..., None]).clamp(-width - 1, width + 1)
    whole = shift.detach().floor()
    fraction, column = shift - whole, whole + torch.arange(width, device=left.device)[:, None]
    inside = (column >= 0) & (column + fraction.ceil() < width)
    if kind == "cosine":  # beside the border, the fraction changes only the sample's length
        fraction = torch.where(inside, fraction, (fraction.detach() * (column < 0)).ceil())
    rows = torch.arange(batch * height, device=left.device).view(batch, 1, height, 1, 1)
    index = (column.long().clamp(-2, width) + (rows * (width + 4) + 2)).flatten()
    shape = *disparities.shape, channels
    before, after = (padded.index_select(0, index + step).view(shape) for step in (0, 1))
    sample = torch.lerp(before, after, fraction.to(left.dtype))

    if kind in ("concat", "difference"):
        left = torch.where(inside, left, 0) if mask_left else left.expand(shape)
        left, sample = left.movedim(4, 1), sample.movedim(4, 1)
        return torch.cat([left, sample], 1) if kind == "concat" else left - sample
    grouped = groups, channels // groups
    products = (left * sample).unflatten(4, grouped).sum(5).movedim(4, 1)
    if kind == "correlation":
        return products / grouped[1]
    squares = sample.square().unflatten(4, grouped).sum(5).movedim(4, 1)
    cosines = products * squares.clamp(min=SMALLEST_SQUARE).rsqrt()
    return cosines.masked_fill(squares <= SMALLEST_SQUARE, 0)
