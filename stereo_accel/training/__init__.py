"""Trains every architecture with one loop: `train(RECIPES["sled-net"], [scenes], "run")`."""

from stereo_accel.training.environment import Environment
from stereo_accel.training.loop import train
from stereo_accel.training.papers import RECIPES
from stereo_accel.training.recipe import Recipe

__all__ = ["RECIPES", "Environment", "Recipe", "train"]
