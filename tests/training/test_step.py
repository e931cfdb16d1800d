import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import stereo_accel as sa
from stereo_accel.data.batches import Batches
from stereo_accel.data.decoded import DecodedScenes
from stereo_accel.training import RECIPES
from stereo_accel.training.muon import _orthogonalise
from stereo_accel.training.optimiser import GuardedOptimiser
from stereo_accel.training.step import TrainingStep
from stereo_accel.training.tasks import TASKS
from tests.support.vgg import random_vgg_folder
from tests.training.recipes import ADVERSARIAL, MARSSQE, NAFSSR, SCENES, SLED_NET


def build(recipe, device="cpu", *, graph=False, bfloat16=False):
    torch.manual_seed(0)
    model = getattr(sa.models, recipe.architecture)(**recipe.model)
    if recipe.quick_start:
        TASKS[recipe.architecture].quick_start(model)
    vgg = random_vgg_folder() if "vgg" in recipe.losses else None
    task = TASKS[recipe.architecture](model.to(device), recipe, vgg)
    scenes = DecodedScenes(SCENES[0], None, 0, with_disparity=True)
    step = TrainingStep(task, recipe, bfloat16=bfloat16, graph=graph)
    return step, Batches([scenes], task.crops, recipe.batch)


def floats(step):
    return {
        f"{part}/{name}": tensor.clone()
        for part, holder in step.parts().items()
        for name, tensor in holder.state_dict().items()
        if tensor.is_floating_point()
    }


def run(recipe, *args, **kwargs):
    step, batches = build(recipe, *args, **kwargs)
    losses = []
    for index in range(6):
        torch.manual_seed(index)
        losses.append(step(batches[index], index, 1e-3 / (index + 1))["total"].item())
    return losses, floats(step)


@pytest.mark.gpu
@pytest.mark.parametrize("bfloat16", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(NAFSSR, id="nafssr"),
        pytest.param(replace(SLED_NET, batch=1, crop=(8, 32)), id="sled-net"),
        pytest.param(ADVERSARIAL, id="adversarial", marks=pytest.mark.slow),
        pytest.param(MARSSQE, id="marssqe", marks=pytest.mark.slow),
    ],
)
def test_a_cuda_graph_reaches_the_same_losses_and_weights(recipe, bfloat16, monkeypatch):
    """A capture also fails if the step waits for the GPU."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    graphed, eager = (run(recipe, "cuda", graph=g, bfloat16=bfloat16) for g in (True, False))
    assert len(replays) == 3
    torch.testing.assert_close(graphed, eager, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("recipe", "poisoned", "poison"),
    [
        (SLED_NET, "left", torch.nan),
        (replace(ADVERSARIAL, losses={"mse": 1}), "left", torch.inf),
        (replace(NAFSSR, losses={"mae": 1}), "target", torch.inf),  # the gradient stays finite
    ],
    ids=["batch-norm-and-muon", "adam", "finite-gradient"],
)
def test_a_non_finite_loss_changes_nothing(recipe, poisoned, poison, device):
    step, batches = build(replace(recipe, ema=0), device)
    assert step(batches[0], 0, 1e-3)["skipped"] == 0
    before, batch = floats(step), batches[1]
    batch[poisoned].view(-1)[5] = poison
    assert step(batch, 1, 1e-3)["skipped"] == 1
    torch.testing.assert_close(floats(step), before, rtol=0, atol=0)
    assert step(batches[2], 2, 1e-3)["skipped"] == 0
    assert all(tensor.isfinite().all() for tensor in floats(step).values())


def test_updates_are_adams_with_clipping():
    ours = torch.nn.Linear(3, 3)
    theirs = copy.deepcopy(ours)
    optimiser = GuardedOptimiser(ours, NAFSSR)
    adam = torch.optim.Adam(theirs.parameters(), 3e-3, (0.9, 0.9))
    for x in torch.rand(4, 3) * torch.tensor([[1], [100], [1], [10]]):
        optimiser.update(ours(x).square().sum())
        adam.zero_grad()
        theirs(x).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.01)
        adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_average_settles_at_the_recipes_decay():
    step, batches = build(NAFSSR)
    before = step.averaged.intro.weight.clone()
    step(batches[0], 50_000, 0.1)
    expected = 0.999 * before + 0.001 * step.task.model.intro.weight
    torch.testing.assert_close(step.averaged.intro.weight, expected, rtol=0, atol=1e-7)


@given(st.integers(16, 40), st.integers(16, 40))
def test_muon_evens_out_singular_values_and_keeps_the_direction(rows, columns):
    matrix = torch.randn(1, rows, columns) * torch.logspace(-5, -4, columns)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.cosine_similarity(_orthogonalise(matrix).flatten(), (u @ vh).flatten(), 0) > 0.9


@pytest.mark.parametrize(
    ("recipe", "rate"),
    [(NAFSSR, 1e-3), (SLED_NET, 1e-3), (MARSSQE, 1e-4)],
    ids=["nafssr", "sled-net", "marssqe"],
)
def test_each_architecture_learns(recipe, rate):
    step, batches = build(recipe)
    losses = [step(batches[0], index, rate)["total"] for index in range(4)]
    assert losses[-1] < 0.97 * losses[0]


@pytest.mark.parametrize("recipe", [NAFSSR, MARSSQE], ids=["nafssr", "marssqe"])
def test_a_quick_start_is_the_image_skip_alone(recipe):
    left, right = torch.rand(2, 1, 3, 8, 8)
    output = build(replace(recipe, quick_start=True))[0].task.model(left, right)[0]
    torch.testing.assert_close(output, F.interpolate(left, output.shape[2:], mode="bilinear"))


def test_the_last_stage_uses_every_loss_of_the_paper(tmp_path):
    sa.save(sa.models.SLEDNet(16), tmp_path / "matcher.safetensors")
    losses = RECIPES["sc-nafssr"][2].losses | {"parallax": 0.1}
    matcher = str(tmp_path / "matcher.safetensors")
    step, batches = build(
        replace(NAFSSR, losses=losses, parallax_model=matcher, batch=1, crop=(16, 16))
    )
    terms = step(batches[0], 0, 1e-3)
    assert terms.pop("skipped") == 0 and terms.keys() == {*losses, "total", "discriminator"}
    assert all(term > 0 for term in terms.values())
    torch.testing.assert_close(terms["total"], sum(w * terms[name] for name, w in losses.items()))


def test_leaving_out_idle_feature_blocks_changes_no_result():
    step, batches = build(SLED_NET)
    step(batches[0], 0, 1e-2)
    whole, thin = step.task.model.eval(), step.task.network.eval()
    assert len(list(thin.parameters())) < len(list(whole.parameters()))
    pair = torch.rand(2, 1, 3, 32, 32)
    torch.testing.assert_close(thin(*pair), whole(*pair))
    with pytest.raises(ValueError, match="blocks of layer1 that are in use"):
        build(replace(SLED_NET, quick_start=False))


def test_frozen_norms_keep_their_statistics_and_still_learn():
    step, batches = build(replace(SLED_NET, freeze_norm=True))
    before = floats(step)
    step(batches[0], 0, 1e-3)
    same = {
        key for key, tensor in floats(step).items() if torch.equal(tensor, before.get(key, -tensor))
    }
    assert all(key in same for key in before if "running" in key)
    assert "model/dres0.0.1.weight" not in same
