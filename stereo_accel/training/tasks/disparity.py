"""Trains SLED-Net, PSMNet, or any module that maps a pair to disparity."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stereo_accel import io, ops
from stereo_accel.data import Scene
from stereo_accel.data.crops import DisparityCrops, Sample
from stereo_accel.data.decoded import read_scene
from stereo_accel.data.fingerprints import evenly_spaced
from stereo_accel.kernels.runtime.precision import at_least_float32, without_autocast
from stereo_accel.losses.disparity import level_cross_entropy, peak_loss, smooth_l1
from stereo_accel.models.disparity.features import STRIDE
from stereo_accel.models.disparity.network import CostVolumeNetwork, Estimate
from stereo_accel.models.outputs import disparity_maps
from stereo_accel.training.initialisation import quick_start_disparity, without_unused_blocks
from stereo_accel.training.tasks.base import SCENES_CHECKED, Task, views

_SHARPNESS = 12.0  # turns the cosine of two features into a logit
_SMALLEST_STRIDE = 1.5  # a map that is only a little too small has been cropped, not downscaled


class DisparityTask(Task):
    """`smooth_l1` is the papers' loss. The others make a short run learn matching sooner.

    `cost` is a cross-entropy on each head's volume, and `matching` one on the features' cosines.
    `peak` trains the last head for `sa.disparity`, which reads the costs around their peak.
    """

    known_losses = ("smooth_l1", "cost", "matching", "peak")
    builtin_model, internal_losses = CostVolumeNetwork, ("cost", "matching", "peak")
    needs_disparity = True
    quick_start = staticmethod(quick_start_disparity)
    crops: DisparityCrops

    def set_up(self, model: Any, vgg_weights: Path | None) -> None:
        recipe = self.recipe
        self.head_weights = recipe.head_weights or getattr(model, "loss_weights", ())
        if isinstance(model, CostVolumeNetwork):
            self._check_heads(len(model.loss_weights))
        if recipe.feature_blocks:
            self.network = without_unused_blocks(model, recipe.feature_blocks)
        lowest, highest = (
            recipe.model.get(name, getattr(model, name, default))
            for name, default in (("min_disparity", 0), ("max_disparity", 192))
        )
        self.crops = DisparityCrops(recipe.crop, (lowest, highest), recipe.augment == "wide")

    def recipe_losses(self, batch: Sample) -> tuple[dict[str, Tensor], Tensor]:
        truth, terms = batch["target"], {}
        if self.losses == ["smooth_l1"]:
            maps = self._full_size_maps(self.network(*views(batch)), truth)
        else:
            estimate = self.network.estimate(*views(batch))
            maps = list(estimate.maps)
        if "smooth_l1" in self.losses:
            lowest, highest = self.crops.disparities
            terms["smooth_l1"] = self._over_heads(
                [smooth_l1(each, truth, highest, lowest) for each in maps]
            )
        if "cost" in self.losses:
            # Resizing without aligned corners puts a level in the middle of its four disparities.
            offset = 0 if self.network.align_corners else (STRIDE - 1) / 2
            level = (_padded(truth, estimate) - offset) / STRIDE - estimate.levels.start
            terms["cost"] = self._over_heads(
                [level_cross_entropy(cost, level) for cost in estimate.costs]
            )
        if "matching" in self.losses:
            terms["matching"] = _matching(estimate, _padded(truth, estimate))
        if "peak" in self.losses:
            scores = _enlarged(estimate.costs[-1], self.network.align_corners)
            level = _padded(truth, estimate) - STRIDE * estimate.levels.start
            terms["peak"] = peak_loss(scores, level)
        return terms, maps[-1]

    def _full_size_maps(self, output: Any, truth: Tensor) -> list[Tensor]:
        maps = []
        for head in map(at_least_float32, disparity_maps(output)):
            if (ratio := truth.shape[-1] / head.shape[-1]) >= _SMALLEST_STRIDE:
                head = F.interpolate(head[:, None], truth.shape[-2:], mode="bilinear")[:, 0]
                head = head * ratio if self.recipe.scale_heads else head
            maps.append(head)
        return maps

    def _check_heads(self, count: int) -> None:
        if self.head_weights and len(self.head_weights) != count:
            raise ValueError(f"head_weights needs {count} values, got {self.head_weights}")

    def _over_heads(self, losses: list[Tensor]) -> Tensor:
        self._check_heads(len(losses))
        weights = self.head_weights or [1.0] * len(losses)
        return torch.stack([w * x for w, x in zip(weights, losses, strict=True)]).sum()

    def score_sample(self, output: Any, batch: Sample) -> tuple[dict[str, float], Tensor]:
        truth = batch["target"]
        output = self._full_size_maps(output, truth)[-1]
        error = (output - truth).abs()[self.valid(truth)].mean().item()
        maps = [io.colourise(each[0], *self.crops.disparities) for each in (output, truth)]
        return {"epe": error}, torch.cat([batch["left"][0].cpu(), *maps], 1)

    def valid(self, target: Tensor) -> Tensor:
        return (target >= self.crops.disparities[0]) & (target < self.crops.disparities[1])

    def check_truth(self, scenes: Sequence[Scene]) -> None:
        """Also raise if no sampled scene has a pixel within the model's range."""
        super().check_truth(scenes)
        lowest, highest = self.crops.disparities
        extremes: list[Tensor] = []
        for index in evenly_spaced(len(scenes), SCENES_CHECKED):
            if (truth := (scene := read_scene(scenes, index)).disparity) is None:
                raise ValueError(f"scene {scene.name} has no ground-truth disparity to learn from")
            if not len(known := truth[truth.isfinite()]):
                continue
            # Wide augmentation moves large disparities into the range.
            valid = known >= lowest if self.crops.wide else self.valid(known)
            # Among values that are out of range, a zero only marks an unknown pixel.
            if valid.all() or known[valid].any():
                return
            extremes += known.aminmax()
        if not extremes:
            cause = "it is all NaN or infinite"
        elif max(extremes) <= 0 <= lowest:
            cause = (
                "it is all negative: if it is stored with the opposite sign, give --truth-scale "
                "-1, and otherwise lower the model's min_disparity"
            )
        else:
            cause = (
                f"it runs from {min(extremes):.1f} to {max(extremes):.1f}, and the model's "
                f"min_disparity and max_disparity are {lowest} and {highest}: check --truth-scale"
            )
        raise ValueError(
            "the true disparity has no valid pixel in any of the scenes sampled, "
            f"such as {scenes[0].name}: {cause}"
        )


def _padded(truth: Tensor, estimate: Estimate) -> Tensor:
    """The volumes also cover the padding that the model adds, on the top and right."""
    features = estimate.left_features
    top, side = (STRIDE * features.shape[axis] - truth.shape[axis] for axis in (-2, -1))
    return F.pad(truth, (0, side, top, 0), value=torch.nan)


def _enlarged(cost: Tensor, align_corners: bool) -> Tensor:
    """`[B, D, h, w]` costs at full size. On a CPU, trilinear resizing is much slower."""
    with without_autocast(cost):
        cost = at_least_float32(cost).contiguous(memory_format=torch.channels_last)
        levels = torch.eye(cost.shape[1], dtype=cost.dtype, device=cost.device)[None]
        along_depth = F.interpolate(levels, None, STRIDE, "linear", align_corners)[0]
        pixels = F.interpolate(cost, None, STRIDE, "bilinear", align_corners).movedim(1, -1)
        return (pixels @ along_depth).movedim(-1, 1)


def _matching(estimate: Estimate, truth: Tensor) -> Tensor:
    features, levels = (estimate.left_features, estimate.right_features), estimate.levels
    left, right = (F.normalize(each.float(), dim=1, eps=1e-6) for each in features)
    cosines = ops.cost_volume(left, right, levels, kind="correlation")[:, 0] * left.shape[1]
    match = torch.arange(truth.shape[-1], device=truth.device) - truth
    truth = torch.where((match >= 0) & (match < truth.shape[-1]), truth, torch.nan)
    # A feature is centred on the first pixel of its cell.
    level = truth[:, ::STRIDE, ::STRIDE] / STRIDE - levels.start
    return level_cross_entropy(_SHARPNESS * cosines, level)
