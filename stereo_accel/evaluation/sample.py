"""The one real scene that needs no download."""

import torch

from stereo_accel.data import Scene


def motorcycle() -> Scene:
    """Middlebury 2014's Motorcycle (Scharstein et al.), which scikit-image ships at 741x500.

    Example:
        >>> sa.evaluation.motorcycle().left.shape
        torch.Size([3, 500, 741])
    """
    from skimage.data import stereo_motorcycle

    left, right, truth = map(torch.from_numpy, stereo_motorcycle())
    return Scene(
        "Motorcycle",
        left.permute(2, 0, 1) / 255,
        right.permute(2, 0, 1) / 255,
        truth.masked_fill(truth.isinf(), torch.nan),
    )
