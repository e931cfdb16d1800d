"""Losses against ground-truth disparity, which is `[B, H, W]` with NaN where it is unknown."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from stereo_accel.kernels.runtime.precision import at_least_float32


def smooth_l1(
    disparity: Tensor, truth: Tensor, max_disparity: float = 192, min_disparity: float = 0
) -> Tensor:
    """The mean smooth L1 error where the truth is known and in range, or 0 if it never is.

    Args:
        disparity: `[B, H, W]`, in pixels.
        truth: The same shape, NaN where it is unknown.
        max_disparity: Truth from here up is left out.
        min_disparity: Truth below this is left out.

    Example:
        >>> sa.losses.smooth_l1(torch.tensor([[[1.0, 1.0]]]), torch.tensor([[[4.0, torch.nan]]]))
        tensor(2.5000)
    """
    if disparity.shape != truth.shape:
        raise ValueError(
            f"disparity and truth must have one shape, got {list(disparity.shape)} "
            f"and {list(truth.shape)}"
        )
    valid = (truth >= min_disparity) & (truth < max_disparity)
    errors = F.smooth_l1_loss(disparity, torch.where(valid, truth, 0), reduction="none")
    return (errors * valid).sum() / valid.sum().clamp(min=1)


def level_cross_entropy(scores: Tensor, level: Tensor) -> Tensor:
    """Cross-entropy of `[B, D, h, w]` scores against each pixel's fractional `level` in D.

    `level` may be a whole multiple of `h` by `w`: a cell on a depth edge is then trained on
    both disparities. Levels that are NaN or outside the volume are left out.
    """
    batch, depth, height, width = scores.shape
    cells = level.reshape(batch, height, level.shape[1] // height, width, level.shape[2] // width)
    cells = cells.transpose(2, 3).flatten(3)
    valid = (cells > -0.5) & (cells < depth - 0.5)
    cells = torch.where(valid, cells, 0).clamp(0, depth - 1)
    likelihood = at_least_float32(scores).movedim(1, -1).log_softmax(-1)
    below, above = (likelihood.gather(-1, side.long()) for side in (cells.floor(), cells.ceil()))
    return -(below.lerp(above, cells.frac()) * valid).sum() / valid.sum().clamp(min=1)


def peak_loss(scores: Tensor, level: Tensor, reach: int = 6) -> Tensor:
    """Trains a cost volume to peak at the true disparity, for a soft argmin around the peak.

    It is the cross-entropy, plus that soft argmin's L1 error where the peak is near the truth.
    With a soft argmin over all levels, the gradient would be dominated by outliers.

    Args:
        scores: `[B, D, H, W]` logits, one for each pixel of disparity.
        level: `[B, H, W]`, the truth as a fractional index into D. It is ignored if out of range.
        reach: How many levels on each side of the peak count as near.

    Example:
        >>> scores = torch.tensor([0.0, 50.0, 0.0]).view(1, 3, 1, 1)
        >>> float(sa.losses.peak_loss(scores, torch.ones(1, 1, 1))) < 1e-6
        True
    """
    scores, depth = at_least_float32(scores), scores.shape[1]
    peak = scores.detach().max(1, keepdim=True).indices
    around = peak + torch.arange(-reach, reach + 1, device=scores.device)[:, None, None]
    inside = around.clamp(0, depth - 1)
    weights = scores.gather(1, inside).masked_fill(inside != around, -torch.inf).softmax(1)
    valid = (level > -0.5) & (level < depth - 0.5)
    near = valid & ((peak[:, 0] - level).abs() < reach)
    errors = ((weights * around).sum(1) - torch.where(near, level, 0)).abs() * near
    return level_cross_entropy(scores, level) + errors.sum() / valid.sum().clamp(min=1)


def parallax(
    estimate: Callable[[Tensor, Tensor], Tensor],
    left: Tensor,
    right: Tensor,
    true_left: Tensor,
    true_right: Tensor,
) -> Tensor:
    """L1 between a frozen disparity model's maps of a restored pair and of the true pair.

    Args:
        estimate: Maps two views to `[B, H, W]` disparities.
        left, right: The restored views, `[B, 3, H, W]`. The gradient reaches only these.
        true_left, true_right: The true views.

    Example:
        >>> pair = torch.rand(2, 1, 3, 4, 4)
        >>> sa.losses.parallax(lambda left, right: (left - right).mean(1), *pair, *pair)
        tensor(0.)
    """
    with torch.no_grad():
        target = estimate(true_left, true_right)
    return F.l1_loss(estimate(left, right), target)
