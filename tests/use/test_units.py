"""Disparity with the wrong scale or sign is refused with its cause, and sound data is not."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import stereo_accel as sa
from stereo_accel import evaluation
from stereo_accel.data import Scene
from stereo_accel.data.units import check_result_scale, check_truth_scale

TRAIN = "train sled-net -o run --data data --steps 1 --batch 1 --crop 32 32 --init sled-net"


def crop(scene, top=200, left=260, height=96, width=256):
    window = (..., slice(top, top + height), slice(left, left + width))
    return Scene("a", scene.left[window], scene.right[window], scene.disparity[window])


@pytest.fixture
def part(scene, here):
    part = crop(scene)
    sa.io.write_image("data/left/a.png", part.left)
    sa.io.write_image("data/right/a.png", part.right)
    sa.io.write_disparity("theirs/a.npy", part.disparity)
    (here / "data/disparity").mkdir()
    return part


def error_in(report):
    return json.loads(report.read_text())["results"]["model"]["EPE"]


@pytest.mark.parametrize(("name", "scale"), [("a.png", 100), ("a.pfm", -1), ("a.npy", 100)])
def test_truth_is_refused_until_its_scale_is_given(cli, here, part, name, scale):
    stored, path = part.disparity * scale, here / "data/disparity" / name
    if name == "a.png":
        Image.fromarray(stored.nan_to_num().round().numpy().astype(np.uint16)).save(path)
    else:
        sa.io.write_disparity(path, stored)
    evaluate = "evaluate disparity data --results theirs -o r.json"
    for line in (evaluate, TRAIN, f"{TRAIN} --augment wide"):
        said = cli(line, status=1).err
        assert f" {scale} for {'a 16-bit PNG' if name == 'a.png' else 'floats'}" in said
        assert "--truth-scale" in said and ("negated" in said) == (scale < 0)
    assert not (here / "run").exists() and not (here / "r.json").exists()
    cli(f"{evaluate} --truth-scale {scale}")
    assert error_in(here / "r.json") < 0.01
    if name == "a.png":
        cli(f"{TRAIN} --model max_disparity=64 --truth-scale {scale}")


@pytest.mark.parametrize("scale", [-1, 16])
def test_results_are_refused_until_their_scale_is_given(cli, here, part, scale):
    sa.io.write_disparity("data/disparity/a.pfm", part.disparity)
    sa.io.write_disparity("theirs/a.npy", scale * (part.disparity + 0.25))
    evaluate = "evaluate disparity data --results theirs -o r.json"
    assert f"{scale} for floats" in cli(evaluate, status=1).err
    cli(f"{evaluate} --results-scale {scale}")
    assert error_in(here / "r.json") == pytest.approx(0.25, abs=1e-3)


def test_a_model_with_the_opposite_sign_is_named(scene):
    class Flow(torch.nn.Module):
        def forward(self, left, right):
            return torch.full_like(left[:, 0], -8)

    wall = scene.left[:, 200:264, 300:436]
    pair = Scene("wall", wall[..., :-8], wall[..., 8:], torch.full((64, 128), 8.0))
    with pytest.raises(ValueError, match=r"differ in sign.*multiply it by -1"):
        evaluation.evaluate_disparity([pair], Flow())


@pytest.mark.parametrize("factor", [0.25, 1 / 0.6, 1 / 256])
def test_the_factor_is_measured_on_a_large_scene(scene, factor):
    with pytest.raises(ValueError) as refusal:
        check_truth_scale(replace(scene, disparity=scene.disparity * factor))
    found = float(str(refusal.value).split("multiplied by ")[1].split(",")[0])
    assert found * factor == pytest.approx(1, rel=0.02)


@given(st.integers(0, 400), st.integers(0, 480), st.integers(8, 100), st.integers(8, 260))
def test_sound_truth_is_accepted(scene, top, left, height, width):
    part = crop(scene, top, left, height, width)
    sparse = part.disparity.where(torch.rand_like(part.disparity) < 0.2, torch.nan)
    for sound in (
        part,
        Scene("negative", part.left.flip(-1), part.right.flip(-1), -part.disparity.flip(-1)),
        replace(part, disparity=sparse),
        replace(part, right=0.2 * part.right.roll(3, 1)),
        replace(part, right=torch.zeros_like(part.right)),
    ):
        assert check_truth_scale(sound) is None


def test_a_result_that_is_merely_poor_is_accepted(scene):
    truth = crop(scene).disparity
    constants = [torch.full_like(truth, value) for value in (0, 0.1, -0.1, 190)]
    for result in (*constants, truth + 20, truth - 30, 1.1 * truth, 9 * torch.rand_like(truth)):
        assert check_result_scale(result, truth, saved=True) is None
