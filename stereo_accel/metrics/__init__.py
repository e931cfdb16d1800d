"""Scores for restored images and disparity maps, and measures of how alike two patches are."""

from stereo_accel.metrics.disparity import bad_pixels, d1, end_point_error
from stereo_accel.metrics.images import psnr, score, ssim
from stereo_accel.metrics.similarity import correlation, mutual_information

__all__ = [
    "bad_pixels",
    "correlation",
    "d1",
    "end_point_error",
    "mutual_information",
    "psnr",
    "score",
    "ssim",
]
