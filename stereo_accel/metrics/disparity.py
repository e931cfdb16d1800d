"""Disparity errors, over every pixel whose truth is finite. With no such pixel, each is NaN."""

import torch
from torch import Tensor


def _errors(disparity: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    if disparity.shape != truth.shape:
        raise ValueError(
            f"disparity and truth differ in size: {list(disparity.shape)} and {list(truth.shape)}"
        )
    known = truth.isfinite()
    errors = (disparity[known].double() - truth[known]).abs()
    # NaN exceeds no threshold, so a pixel with no estimate would otherwise count as right.
    return errors.masked_fill(errors.isnan(), torch.inf), truth[known]


def end_point_error(disparity: Tensor, truth: Tensor) -> Tensor:
    """The mean absolute error, in pixels."""
    return _errors(disparity, truth)[0].mean()


def bad_pixels(disparity: Tensor, truth: Tensor, threshold: float) -> Tensor:
    """The percentage of pixels that are more than `threshold` pixels off."""
    return 100 * (_errors(disparity, truth)[0] > threshold).double().mean()


def d1(disparity: Tensor, truth: Tensor) -> Tensor:
    """KITTI's outliers: the percentage of pixels that are off by over 3 pixels and over 5%."""
    errors, truth = _errors(disparity, truth)
    return 100 * ((errors > 3) & (errors > 0.05 * truth.abs())).double().mean()
