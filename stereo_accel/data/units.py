"""Detects disparity that was read with the wrong scale or sign, which no file format records."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from stereo_accel.data.scene import Scene
from stereo_accel.io.disparity import KITTI_SCALE

_WORKING_WIDTH, _SAMPLES = 640, 2000
_COMMON_SCALES = (1, 2, 3, 4, 8, 10, 16, 32, 64, 100, 128, 256, 1000)
# A match score is 0 by chance, and 1 if every edge in the left view meets one in the right.
_POOR_MATCH, _GOOD_MATCH = 0.2, 0.5


def check_truth_scale(scene: Scene) -> None:
    """Raise if the views do not match at the true disparity, but do at a multiple of it.

    Views that match nowhere, or have too little texture to tell, are accepted.
    """
    step = math.ceil(scene.left.shape[-1] / _WORKING_WIDTH)
    if scene.disparity is None or min(scene.disparity.shape) < 16 * step:
        return
    grey = F.avg_pool2d(torch.stack([scene.left, scene.right]).cpu().float().mean(1), step)
    left, right = torch.gradient(F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False), dim=2)[0]
    height, width = left.shape
    truth = scene.disparity.cpu()[step // 2 :: step, step // 2 :: step][:height, :width] / step
    edges = (left.abs() > left.abs().median()) & truth.isfinite() & (truth != 0)
    if (count := int(edges.sum())) < _SAMPLES / 2:
        return
    rows, columns = edges.nonzero()[torch.linspace(0, count - 1, _SAMPLES).long()].T
    signs, truth = left[rows, columns].sign(), truth[rows, columns].float()
    signs -= signs.mean()

    def scores(factors: Tensor) -> Tensor:
        matches = (columns - factors[:, None] * truth).round()
        inside = (matches >= 0) & (matches < width)
        agreement = right.sign()[rows, matches.clamp(0, width - 1).long()] * signs * inside
        return agreement.sum(1) / inside.sum(1).clamp(min=0.75 * _SAMPLES)

    typical = truth.abs().median().item()
    # With a disparity close to the width, the views rightly have little in common.
    if scores(torch.ones(1)) > _POOR_MATCH or width / 2 < typical < 2 * width:
        return
    sweep = torch.arange(2, width / 2, 0.5) / typical
    common = _common_factors()
    factors = torch.cat([common, sweep, -sweep])
    found = scores(factors) * (factors.abs() * typical >= 2)
    found[: len(common)] *= 1.1
    if found.max() > _GOOD_MATCH:
        factor = factors[found.argmax()].item()
        cause = "it is negated, or the views are swapped" if factor < 0 else "its unit is wrong"
        raise ValueError(
            f"the true disparity of {scene.name} fits the views only if it is multiplied by "
            f"{factor:.3g}, so {cause}. Give the scale and sign that its stored values are "
            f"divided by: --truth-scale {_scale_for(factor)}"
        )


def check_result_scale(result: Tensor, truth: Tensor, *, saved: bool) -> None:
    """Raise if `result` is far from `truth`, but a multiple of it is close.

    Either could be the wrong one, as `check_truth_scale` cannot judge every scene.
    """
    known = result.isfinite() & truth.isfinite() & (result != 0) & (truth != 0)
    if not known.any():
        return
    result, truth = result[known], truth[known]
    factor, common = (truth / result).median(), _common_factors()
    nearest = common[(common - factor).abs().argmin()]
    factor = nearest if abs(nearest / factor - 1) < 0.05 else factor
    error, scaled_error = ((each * result - truth).abs().median() for each in (1, factor))
    # A factor brings even a constant map near the truth, so it has to do better than an offset.
    offsets = truth - result
    explains = factor == -1 or scaled_error < (offsets - offsets.median()).abs().median() / 2
    if not explains or scaled_error > error / 5 or 0.75 < factor < 1.33:
        return
    cause = "sign (one of them is negated)" if factor < 0 else "scale"
    fix = f"multiply it by {factor:.3g} in the model's forward"
    if saved:
        fix = f"give --results-scale {_scale_for(float(factor))}"
    raise ValueError(
        f"the result and the truth differ in {cause}. If the result is wrong, {fix}. If the "
        f"truth is, give --truth-scale {_scale_for(1 / float(factor))}"
    )


def _common_factors() -> Tensor:
    factors = torch.tensor([[1 / scale, KITTI_SCALE / scale] for scale in _COMMON_SCALES]).unique()
    return torch.cat([factors, -factors])


def _scale_for(factor: float) -> str:
    """The scale that reads a file as `factor` times what the default scale reads."""
    for_png = f"{KITTI_SCALE / factor:.4g} for a 16-bit PNG, or " if factor > 0 else ""
    return f"{for_png}{1 / factor:.4g} for floats"
