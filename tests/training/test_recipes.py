import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from stereo_accel.training import RECIPES, Environment


def test_sc_nafssr_falls_along_a_cosine():
    stage = RECIPES["sc-nafssr"][0]
    rates = [stage.learning_rate_at(step, scenes=800) for step in (0, 50_000, 100_000)]
    assert rates == pytest.approx([3e-3, 1.5e-3, 1e-7], rel=1e-4)


def test_kitti_drops_after_600_of_1000_epochs():
    (stage,) = RECIPES["sled-net-kitti"]
    assert stage.length(scenes=120) == 10_000
    rates = [stage.learning_rate_at(step, scenes=120) for step in (0, 5999, 6000, 9999)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])


def test_marssqe_loses_a_tenth_every_three_epochs():
    (stage,) = RECIPES["marssqe"]
    rates = [stage.learning_rate_at(step, scenes=800) for step in (599, 600, 1200)]
    assert rates == pytest.approx([4e-4, 3.6e-4, 3.24e-4])


def test_warmup_then_a_linear_fall():
    stage = replace(RECIPES["sled-net"][0], steps=10, warmup=1, schedule="linear")
    rates = [stage.learning_rate_at(step, scenes=1) for step in (0, 1, 5)]
    assert rates == pytest.approx([5e-4, 9e-4, 5e-4], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0),
        ("crop", (30, -1)),
        ("learning_rate", float("nan")),
        ("ema", 1.0),
        ("quality", (30, 101)),
        ("schedule", "exponential"),
        ("losses", {"mse": 0}),
        ("losses", {"mse": "high"}),
    ],
)
def test_a_bad_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must .* got"):
        replace(RECIPES["nafssr"][0], **{name: value})


def test_a_bad_environment_is_named():
    with pytest.raises(ValueError, match="save_every must be at least 1, got 0"):
        Environment(save_every=0)


def test_fine_tuning_is_gentle_unless_told_otherwise():
    (stage,) = RECIPES["sled-net-kitti"]
    new, tuned = stage.resolved(fine_tuning=False), stage.resolved(fine_tuning=True)
    assert (new.learning_rate, new.warmup, new.freeze_norm) == (1e-3, 0, False)
    assert (tuned.learning_rate, tuned.warmup, tuned.freeze_norm) == (1e-4, 20, True)
    assert replace(stage, batch=2).resolved(True).learning_rate == pytest.approx(5e-5)
    assert new.resolved(fine_tuning=True) == new


def test_numpy_numbers_become_ones_that_json_can_store():
    stage = replace(
        RECIPES["nafssr"][0], steps=np.int64(3), crop=np.array([4, 6]), model={"scale": np.int8(2)}
    )
    assert json.dumps([stage.steps, stage.crop, stage.model]) == '[3, [4, 6], {"scale": 2}]'


@pytest.mark.parametrize(("steps", "pct_start"), [(300, 0.01), (40, 0.3), (7, 0.05)])
def test_one_cycle_is_pytorchs(steps, pct_start):
    stage = replace(RECIPES["sled-net"][0], steps=steps, schedule="one-cycle", pct_start=pct_start)
    stage = stage.resolved(fine_tuning=True)
    adam = torch.optim.AdamW([torch.zeros(1)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 1e-4, steps, pct_start=pct_start)
    for step in range(steps):
        assert stage.learning_rate_at(step, 1) == pytest.approx(schedule.get_last_lr()[0])
        adam.step()
        schedule.step()
