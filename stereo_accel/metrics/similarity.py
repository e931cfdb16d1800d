"""Similarity of patches. Each function maps two `[N, ...]` batches to `[N]` values."""

import torch
from torch import Tensor

from stereo_accel.metrics.arrays import Values, as_levels, as_tensors


def correlation(first: Values, second: Values) -> Tensor:
    """Pearson's coefficient for each pair of patches; NaN where a patch is constant.

    Args:
        first: `[N, ...]` patches, as a tensor or an array.
        second: As many patches, of the same size.

    Example:
        >>> round(float(sa.metrics.correlation(np.array([[0.0, 1.0]]), np.array([[1.0, 0.0]]))))
        -1
    """
    x, y = (patches.flatten(1).double() for patches in as_tensors(first, second))
    x, y = x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)
    return (x * y).sum(1) / (x.norm(dim=1) * y.norm(dim=1))


def mutual_information(first: Values, second: Values, bins: int = 32) -> Tensor:
    """Each pair of patches' mutual information in bits, from a histogram of values in [0, 1].

    Args:
        first: `[N, ...]` patches, as a tensor or an array.
        second: As many patches, of the same size.
        bins: Along each side of the histogram.

    Example:
        >>> patch = torch.tensor([[0.0, 1.0]])
        >>> float(sa.metrics.mutual_information(patch, patch))
        1.0
    """
    bins, (first, second) = int(bins), as_levels(first, second)
    x, y = ((patches.flatten(1) * bins).long().clamp(0, bins - 1) for patches in (first, second))
    joint = torch.zeros(len(x), bins * bins, dtype=torch.float64, device=x.device)
    joint = joint.scatter_add(1, x * bins + y, joint.new_ones(x.shape)) / x.shape[1]
    joint = joint.unflatten(1, (bins, bins))
    independent = joint.sum(1, keepdim=True) * joint.sum(2, keepdim=True)
    return (joint * (joint / independent).log2()).nansum((1, 2))
