"""The papers' recipes, shrunk until a step takes a moment."""

from dataclasses import replace

from stereo_accel.data import GeneratedScenes
from stereo_accel.training import RECIPES

SCENES = [list(GeneratedScenes(3, (48, 96)))]
NAFSSR = replace(
    RECIPES["nafssr"][0],
    model={"width": 16, "blocks": 2, "scale": 2, "drop_path": 0.2},
    steps=6,
    batch=2,
    crop=(8, 12),
)
ADVERSARIAL = replace(NAFSSR, losses={"mse": 1, "adversarial": 0.005}, batch=1, crop=(4, 8))
SLED_NET = replace(
    RECIPES["sled-net"][0],
    model={"max_disparity": 24, "min_disparity": -8},
    losses={"smooth_l1": 1, "cost": 1, "matching": 1},
    steps=4,
    batch=2,
    crop=(30, 32),
    augment="wide",
    optimiser="muon",
    weight_decay=0.05,
    quick_start=True,
    feature_blocks=(0, 1, 1, 0),
    ema=0.9,
)
MARSSQE = replace(RECIPES["marssqe"][0], model={"size": "S"}, steps=2, batch=1, crop=(16, 16))
