"""Losses that help a restoration model to learn in a short run."""

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.precision import without_autocast
from stereo_accel.losses.disparity import level_cross_entropy

# An error of about 2.5 grey levels. Without a floor, nearly clean crops would swamp the gradient.
_ERROR_FLOOR = 1e-4


def log_mse(output: Tensor, target: Tensor) -> Tensor:
    """The mean over a batch of the logarithm of each item's squared error.

    As in a mean of PSNRs, a decibel counts the same on a lightly and a heavily degraded image.

    Args:
        output: `[B, ...]` images in [0, 1].
        target: The same shape.

    Example:
        >>> sa.losses.log_mse(torch.ones(2, 3, 4, 4), torch.ones(2, 3, 4, 4))
        tensor(0.)
    """
    return ((output - target).square().flatten(1).mean(1) / _ERROR_FLOOR).log1p().mean()


def attention_cross_entropy(query: Tensor, key: Tensor, disparity: Tensor) -> Tensor:
    """The mean cross-entropy between attention along rows and each pixel's true match.

    Args:
        query: The left view's `[B, C, H, W]` queries. Scores are scaled by `C ** -0.5`.
        key: The right view's keys, of the same shape.
        disparity: `[B, H, W]`, NaN where it is unknown. Matches outside the view are left out.

    Example:
        >>> features = 9 * torch.eye(4).view(1, 4, 1, 4)
        >>> sa.losses.attention_cross_entropy(features, features, torch.zeros(1, 1, 4)) < 1e-6
        tensor(True)
    """
    with without_autocast(query):
        rows = query.float().permute(0, 2, 3, 1) * query.shape[1] ** -0.5
        scores = rows @ key.float().transpose(1, 2)
    match = torch.arange(query.shape[-1], device=query.device) - disparity
    return level_cross_entropy(scores.movedim(-1, 1), match)
