import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from stereo_accel.data import GeneratedScenes, Scene, degrade, open_dataset
from stereo_accel.data.batches import Batches
from stereo_accel.data.crops import DisparityCrops, JpegCrops, UpscalingCrops
from stereo_accel.data.decoded import DecodedScenes

SEEDS = st.integers(0, 1000)


def decoded(scenes, folder=None, budget=1e9):
    return DecodedScenes(scenes, folder, budget, with_disparity=True)


def generated(seed):
    return decoded(GeneratedScenes(1, (96, 192), seed))[0]


def warping_error(left, right, disparity):
    """Per pixel, NaN where the match is outside the right view."""
    height, width = disparity.shape
    x = (torch.arange(width) - disparity) / (width - 1) * 2 - 1
    y = torch.linspace(-1, 1, height)[:, None].expand_as(x)
    warped = F.grid_sample(right[None], torch.stack([x, y], -1)[None], align_corners=True)[0]
    return (warped - left).abs().mean(0).where(x.abs() <= 1, torch.nan)


@given(SEEDS)
def test_generated_disparity_is_exact(seed):
    scene = GeneratedScenes(1, (96, 192), seed)[0]
    errors = [
        warping_error(scene.left, scene.right, scene.disparity + offset)[scene.non_occluded]
        for offset in (0, -0.25, 0.25)
    ]
    assert errors[0].nanmean() < min(errors[1].nanmean(), errors[2].nanmean(), 0.025)
    assert 0 <= scene.disparity.min() < scene.disparity.max() < 64
    assert 0.4 < scene.non_occluded.float().mean() < 1


def test_generated_splits_differ_and_repeat():
    test, again, train = (open_dataset("generated", split=s)[1] for s in ("test", "test", "train"))
    assert torch.equal(test.left, again.left) and not torch.equal(test.left, train.left)
    assert len(list(GeneratedScenes(2, (8, 8)))) == 2


@given(SEEDS, st.booleans())
def test_augmented_disparity_still_matches_the_views(seed, wide):
    texture = F.interpolate(torch.rand(1, 3, 24, 56), (96, 224), mode="bilinear")[0]
    scene = Scene("plane", texture[..., :200], texture[..., 24:], torch.full((96, 200), 24.0))
    crops = DisparityCrops((32, 96), (-8, 16), wide)
    sample = crops(decoded([scene])[0], np.random.default_rng(seed))
    left, right = (sample[k] - sample[k].mean((1, 2), keepdim=True) for k in ("left", "right"))
    errors = [warping_error(left, right, sample["target"] + d).nanmean() for d in (0, -1, 1)]
    assert errors[0] < min(errors[1:])


@given(SEEDS, st.sampled_from([2, 4]), st.booleans())
def test_a_low_resolution_crop_is_its_target_shrunk(seed, scale, wide):
    sample = UpscalingCrops((12, 20), scale, wide)(generated(0), np.random.default_rng(seed))
    low = torch.stack([sample["left"], sample["right"]])
    assert low.shape == (2, 3, 12, 20)
    inner = (..., slice(2, -2), slice(2, -2))
    assert torch.equal(degrade.downscale(sample["target"], scale)[inner], low[inner])


@given(SEEDS)
def test_flips_keep_the_left_camera_on_the_left(seed):
    texture = torch.randint(256, (3, 64, 70)) / 255
    scene = decoded([Scene("plane", texture[..., :64], texture[..., 6:], torch.zeros(64, 64))])[0]
    left, right = JpegCrops((16, 32), (30,))(scene, np.random.default_rng(seed))["target"]
    assert torch.equal(left[..., 6:], right[..., :-6])


def test_jpeg_crops_line_up_with_their_targets():
    def error(quality):
        sample = JpegCrops((32, 32), (quality,))(generated(0), np.random.default_rng(0))
        return (sample["left"] - sample["target"][0]).mean(0).abs().mean()

    assert 0 == error(100) < error(99) < 0.005 < error(10)


def test_a_scene_smaller_than_the_crop_is_enlarged_with_its_disparity():
    scene = Scene("small", torch.rand(3, 16, 32), torch.rand(3, 16, 32), torch.full((16, 32), 3.0))
    sample = DisparityCrops((32, 64), (0, 64))(decoded([scene])[0], np.random.default_rng(0))
    assert sample["left"].shape == (3, 32, 64) and (sample["target"] == 6).all()


def test_processes_split_a_batch_and_the_cache_changes_nothing(tmp_path):
    scenes, crops = GeneratedScenes(3, (40, 64)), DisparityCrops((16, 32), (0, 64), wide=True)
    whole = Batches([decoded(scenes)], crops, 4)[5]
    for rank in (0, 1):
        share = Batches([decoded(scenes, tmp_path)], crops, 4, rank=rank, processes=2)[5]
        assert torch.equal(share["right"], whole["right"][rank::2])
        assert torch.equal(share["target"], whole["target"][rank::2])
    assert any(tmp_path.iterdir())


def test_a_dataset_over_the_budget_is_not_cached(tmp_path):
    decoded(GeneratedScenes(100, (40, 64)), tmp_path, budget=1e6)[0]
    assert not any(tmp_path.iterdir())


def test_a_pass_visits_every_scene_once():
    scenes = [Scene("", *torch.zeros(2, 3, 4, 4), torch.full((4, 4), float(n))) for n in range(6)]
    batches = Batches([decoded(scenes)], DisparityCrops((4, 4), (0, 8)), 6)
    first, second = (batches[step]["target"][:, 0, 0].tolist() for step in (0, 1))
    assert sorted(first) == sorted(second) == list(range(6)) and first != second


def test_missing_disparity_names_the_scene():
    with pytest.raises(ValueError, match="scene porch has no ground-truth disparity"):
        decoded([Scene("porch", *torch.zeros(2, 3, 4, 4))])[0]
