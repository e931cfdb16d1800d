"""Scores models and their baselines on datasets. Each function returns its report as a dict."""

from stereo_accel.evaluation.analysis import analyse
from stereo_accel.evaluation.disparity import evaluate_disparity
from stereo_accel.evaluation.restoration import Perceptual, evaluate_enhance, evaluate_upscale
from stereo_accel.evaluation.sample import motorcycle
from stereo_accel.evaluation.saved import SavedResults

__all__ = [
    "Perceptual",
    "SavedResults",
    "analyse",
    "evaluate_disparity",
    "evaluate_enhance",
    "evaluate_upscale",
    "motorcycle",
]
