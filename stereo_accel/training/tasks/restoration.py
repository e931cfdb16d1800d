"""Trains NAFSSR, MarsSQE, or any module that restores a pair."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stereo_accel.data.crops import JpegCrops, Sample, UpscalingCrops
from stereo_accel.inference.own_models import scale_of
from stereo_accel.inference.running import eval_mode
from stereo_accel.losses.adversarial import AdversarialLoss
from stereo_accel.losses.disparity import parallax
from stereo_accel.losses.perceptual import VGGLoss, load_lpips
from stereo_accel.losses.restoration import attention_cross_entropy, log_mse
from stereo_accel.models import NAFSSR, MarsSQE
from stereo_accel.models.outputs import restored_views
from stereo_accel.nn import SCAM
from stereo_accel.serialisation import load
from stereo_accel.training.initialisation import quick_start_restoration
from stereo_accel.training.tasks.base import Task, views

_LOSSES = ("mse", "mae", "log_mse", "matching", "vgg", "lpips", "parallax", "adversarial")


class RestorationTask(Task):
    """Pixel losses are means over both views; VGG and LPIPS are sums of the two views' losses.

    `matching` supervises cross-view attention with the true match, so it needs true disparity.
    """

    internal_losses = ("consistency", "matching")
    quick_start = staticmethod(quick_start_restoration)

    def set_up(self, model: Any, vgg_weights: Path | None) -> None:
        if self.recipe.feature_blocks:
            raise ValueError("feature_blocks is for the disparity models")
        self.needs_disparity = "matching" in self.losses
        if "vgg" in self.losses:
            self.helpers["vgg"] = VGGLoss(vgg_weights)
        if "lpips" in self.losses:
            self.helpers["lpips"] = load_lpips(vgg_weights)
        if "parallax" in self.losses:
            name = self.recipe.parallax_model
            self.helpers["parallax"] = load(name).requires_grad_(False)
            if not hasattr(self.helpers["parallax"], "max_disparity"):
                raise ValueError(f"parallax_model must estimate disparity, got {name}")
        if "adversarial" in self.losses:
            self.helpers["adversarial"] = AdversarialLoss()

    def recipe_losses(self, batch: Sample) -> tuple[dict[str, Tensor], Tensor]:
        terms, target = {}, batch["target"]
        matching: list[Tensor] = []

        def supervise(attention: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            scored = _queries_and_keys(attention, *inputs)
            matching.append(attention_cross_entropy(*scored, batch["disparity"]))

        with ExitStack() as hooks:
            for attention in _supervised(self.network) if self.needs_disparity else ():
                hooks.enter_context(attention.register_forward_pre_hook(supervise))
            if "consistency" in self.losses:
                *pair, terms["consistency"] = self.network(*views(batch), return_consistency=True)
            else:
                pair = restored_views(self.network(*views(batch)))
        if matching:
            terms["matching"] = torch.stack(matching).mean()
        output = torch.stack(pair, 1)
        if output.shape != target.shape:
            raise ValueError(
                f"the model must return two views of size {list(target[:, 0].shape)}, "
                f"got {[list(view.shape) for view in pair]}"
            )
        for name in self.losses:
            if name not in ("consistency", "matching"):
                terms[name] = self._loss(name, output, target)
        return terms, output

    def _loss(self, name: str, output: Tensor, target: Tensor) -> Tensor:
        if name in ("mse", "mae"):
            return (F.mse_loss if name == "mse" else F.l1_loss)(output, target)
        if name == "log_mse":
            return log_mse(output, target)
        if name == "adversarial":
            return self.helpers[name].generator_loss(output, target)
        if name == "parallax":
            return parallax(self.helpers[name], *output.unbind(1), *target.unbind(1))
        return 2 * self.helpers[name](output.flatten(0, 1), target.flatten(0, 1)).float().mean()

    def score_sample(self, output: Any, batch: Sample) -> tuple[dict[str, float], Tensor]:
        output, target = torch.stack(restored_views(output), 1).clamp(0, 1), batch["target"]
        given = F.interpolate(batch["left"], target.shape[-2:])
        picture = torch.cat([given[0], output[0, 0], target[0, 0]], 1).cpu()
        return {"psnr": -10 * F.mse_loss(output, target).log10().item()}, picture


class UpscalingTask(RestorationTask):
    builtin_model, known_losses = NAFSSR, (*_LOSSES, "consistency")

    def set_up(self, model: Any, vgg_weights: Path | None) -> None:
        super().set_up(model, vgg_weights)
        with torch.no_grad(), eval_mode(model):
            scale = scale_of(model, next(model.parameters()).new_zeros(1, 3, *self.recipe.crop))
        self.crops = UpscalingCrops(self.recipe.crop, scale, self.recipe.augment == "wide")


class EnhancementTask(RestorationTask):
    builtin_model, known_losses = MarsSQE, _LOSSES

    def set_up(self, model: Any, vgg_weights: Path | None) -> None:
        super().set_up(model, vgg_weights)
        if self.needs_disparity and not model.settings["attention"]:
            raise ValueError("the matching loss trains attention, and this MarsSQE has none")
        self.crops = JpegCrops(self.recipe.crop, self.recipe.quality, self.recipe.augment == "wide")


def matching_scams(model: NAFSSR) -> list[SCAM]:
    """Up to four SCAMs that are deep enough to have good features, and have blocks after them."""
    scams = [module for module in model.modules() if isinstance(module, SCAM)]
    return scams[len(scams) // 5 :: max(len(scams) // 8, 1)][:4]


def _supervised(model: Any) -> list[Any]:
    """The cross-view attention layers that the `matching` loss trains."""
    return matching_scams(model) if isinstance(model, NAFSSR) else [model.match.pixel[0]]


def _queries_and_keys(attention: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The left view's queries and the right view's keys, as `attention` forms them."""
    if isinstance(attention, SCAM):
        left, right = inputs
        return attention.l_proj1(attention.norm_l(left)), attention.r_proj1(attention.norm_r(right))
    projected = attention.qkv(attention.norm1(inputs[0].movedim(1, -1))).movedim(-1, 1)
    query, key, _ = projected.chunk(3, 1)
    return query.chunk(2)[0], key.chunk(2)[1]
