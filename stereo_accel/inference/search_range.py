"""Finds which disparities a pair holds, by matching patches in small copies of its views.

A network that searches too narrow a range gives a smooth, plausible and wrong map.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, normalize, unfold

_WIDTH, _ROWS, _PATCH = 192, 48, 9
_MIN_SIMILARITY, _MIN_LEAD = 0.8, 0.1
# Unrelated views still match in a few places; a rectified pair does in a fifth or more.
_MIN_CONFIDENT = 0.12
# Fewer matches than this count, or than this share of all, may be chance or repeating texture.
_MIN_MATCHES, _MIN_SHARE = 40, 0.03
_STEP = 16


def covering_range(left: Tensor, right: Tensor, levels: range) -> range:
    """`levels`, widened if a fair share of any pair's confident matches lies outside it."""
    low, high = levels.start, levels.stop
    # A match is only known to the nearest pixel of the small copy.
    slack = max(left.shape[3] / _WIDTH, 1)
    for pair in zip(left, right, strict=True):
        matches = _confident_matches(torch.stack(pair)).sort().values
        strays = max(_MIN_MATCHES, int(_MIN_SHARE * len(matches)))
        if len(matches) <= 2 * strays:
            continue
        smallest, largest = matches[strays].item(), matches[-strays].item()
        # The nearest objects are often among the strays, so leave room beyond what was found.
        margin = 0.25 * (largest - smallest) + 2 * slack
        if smallest < levels.start - slack:
            low = min(low, _STEP * math.floor((smallest - margin) / _STEP))
        if largest > levels.stop + slack:
            high = max(high, _STEP * math.ceil((largest + margin) / _STEP))
    return range(low, high)


def _confident_matches(views: Tensor) -> Tensor:
    """Full-size disparities of patches that match well, mutually, and at one place only."""
    height, width = views.shape[2:]
    shrink = max(width / _WIDTH, 1)
    size = min(max(round(height / shrink), _PATCH), 4 * _WIDTH), round(width / shrink)
    grey = interpolate(views.mean(1, keepdim=True), size, mode="bilinear", antialias=True)
    # Without their shading, smooth surfaces do not all look alike.
    grey = grey - avg_pool2d(grey, 5, 1, 2, count_include_pad=False)
    patches = unfold(grey, _PATCH, stride=(max(size[0] // _ROWS, 1), 1))
    patches = normalize(patches, dim=1, eps=0.01).unflatten(2, (-1, size[1] - _PATCH + 1))
    similarity = torch.einsum("cyl,cyr->ylr", *patches).float()
    best, partner = similarity.max(2)
    columns = torch.arange(similarity.shape[1], device=views.device)
    mutual = similarity.argmax(1).gather(1, partner) == columns
    runner_up = similarity.masked_fill((columns - partner[..., None]).abs() <= 1, -1).amax(2)
    confident = mutual & (best > _MIN_SIMILARITY) & (best - runner_up > _MIN_LEAD)
    if confident.float().mean() < _MIN_CONFIDENT:
        return views.new_empty(0)
    return (columns - partner)[confident] * (width / size[1])
