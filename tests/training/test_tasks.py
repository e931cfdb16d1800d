from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import stereo_accel as sa
from stereo_accel.data.batches import Batches
from stereo_accel.data.decoded import DecodedScenes
from stereo_accel.kernels.runtime.private import has_hooks
from stereo_accel.training import Recipe
from stereo_accel.training.tasks import TASKS
from stereo_accel.training.tasks.base import views
from stereo_accel.training.tasks.disparity import _enlarged
from tests.training.recipes import SCENES

DISPARITY = Recipe("SLEDNet", losses={"smooth_l1": 1}, steps=1, crop=(16, 32))
UPSCALING = Recipe("NAFSSR", losses={"mse": 1}, steps=1, crop=(8, 16))
ENHANCEMENT = replace(UPSCALING, architecture="MarsSQE")


class Own(nn.Module):
    """A user's model: one layer, and `finish` to give its output a form."""

    def __init__(self, finish):
        super().__init__()
        self.layers, self.finish = nn.Sequential(nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6)), finish

    def forward(self, left, right):
        assert left.is_contiguous()  # as its own calls of view() would need
        return self.finish(self.layers(torch.cat([left, right], 1)))


def first_losses(model, recipe):
    task = TASKS[recipe.architecture](model, recipe)
    scenes = DecodedScenes(SCENES[0], None, 0, with_disparity=task.needs_disparity)
    batch = Batches([scenes], task.crops, 1)[0]
    return task, batch, task(batch)[0]


@pytest.mark.parametrize(
    ("recipe", "finish"),
    [
        (DISPARITY, lambda x: x[:, 0]),
        (DISPARITY, lambda x: [x[:, :1], x[:, 1:2]]),
        (UPSCALING, lambda x: F.interpolate(x, scale_factor=3).chunk(2, 1)),
        (ENHANCEMENT, lambda x: x.chunk(2, 1)),
    ],
)
def test_any_module_with_the_call_gets_a_gradient_and_a_score(recipe, finish):
    model = Own(finish)
    task, batch, losses = first_losses(model, recipe.resolved(fine_tuning=True))
    losses["total"].backward()
    assert model.layers[0].weight.grad.any() and not model.layers[1].running_mean.any()
    scores, picture = task.score_sample(model(*views(batch)), batch)
    assert all(score > 0 for score in scores.values()) and len(picture) == 3


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (replace(DISPARITY, losses={"cost": 1}), "own SLEDNet can train with cost, .* is a Own"),
        (replace(DISPARITY, feature_blocks=(1, 1, 1, 1)), "with feature_blocks"),
        (replace(UPSCALING, losses={"consistency": 1}), "with consistency"),
        (ENHANCEMENT, r"must return two views of size \[1, 3, 8, 16\]"),
    ],
)
def test_what_another_module_cannot_do_is_named(recipe, message):
    with pytest.raises(ValueError, match=message):
        first_losses(Own(lambda x: x.chunk(3, 1)), recipe)


@pytest.mark.parametrize(
    ("recipe", "model", "query"),
    [
        (
            UPSCALING,
            lambda: sa.models.NAFSSR(scale=2, width=8, blocks=2),
            "0.module.fusion.l_proj1",
        ),
        (ENHANCEMENT, lambda: sa.models.MarsSQE("S"), "pixel.0.qkv"),
    ],
)
def test_the_matching_loss_reaches_the_attention_and_leaves_no_hook(recipe, model, query):
    model = model()
    first_losses(model, replace(recipe, losses={"matching": 1}))[2]["matching"].backward()
    assert next(p for name, p in model.named_parameters() if query in name).grad.any()
    assert not any(has_hooks(module) for module in model.modules())


@pytest.mark.parametrize("align_corners", [False, True])
def test_the_peak_loss_sees_the_volume_that_the_heads_read(align_corners):
    cost = torch.randn(2, 5, 3, 4)
    wanted = F.interpolate(cost[:, None], None, 4, "trilinear", align_corners)[:, 0]
    torch.testing.assert_close(_enlarged(cost, align_corners), wanted)


def test_the_peak_loss_adds_the_fine_error_only_where_the_peak_is_right():
    scores = torch.zeros(1, 20, 1, 3, requires_grad=True)
    peaked = scores + 40.0 * (torch.arange(20) == 4)[:, None, None]
    loss = sa.losses.peak_loss(peaked, torch.tensor([[[4.5, 15, torch.nan]]]))
    assert loss.item() == pytest.approx((20 + 0.5 + 40) / 2)
    loss.backward()
    assert scores.grad.isfinite().all() and not scores.grad[..., 2].any()
