"""How alike two sets of patches are. Each takes `[N, ...]` twice and gives `[N]`."""

import torch
from torch import Tensor


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's coefficient over each patch's values; NaN where a patch is constant."""
    x, y = first.flatten(1).double(), second.flatten(1).double()
    x, y = x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)
    return (x * y).sum(1) / (x.norm(dim=1) * y.norm(dim=1))


def mutual_information(first: Tensor, second: Tensor, bins: int = 32) -> Tensor:
    """Mutual information in bits, from a joint histogram of values in [0, 1]."""
    x, y = ((patches.flatten(1) * bins).long().clamp(0, bins - 1) for patches in (first, second))
    joint = torch.zeros(len(x), bins * bins, dtype=torch.float64, device=x.device)
    joint = joint.scatter_add(1, x * bins + y, joint.new_ones(x.shape)) / x.shape[1]
    joint = joint.unflatten(1, (bins, bins))
    independent = joint.sum(1, keepdim=True) * joint.sum(2, keepdim=True)
    return (joint * (joint / independent).log2()).nansum((1, 2))
