"""Disparity errors, over every pixel whose truth is finite. With no such pixel, each is NaN."""

import torch
from torch import Tensor

from stereo_accel.metrics.arrays import Values, as_tensors


def _errors(disparity: Values, truth: Values) -> tuple[Tensor, Tensor]:
    disparity, truth = as_tensors(disparity, truth)
    if disparity.shape != truth.shape:
        raise ValueError(
            f"disparity and truth differ in size: {list(disparity.shape)} and {list(truth.shape)}"
        )
    known = truth.isfinite()
    errors = (disparity[known].double() - truth[known]).abs()
    # NaN exceeds no threshold, so a pixel with no estimate would otherwise count as right.
    return errors.masked_fill(errors.isnan(), torch.inf), truth[known]


def end_point_error(disparity: Values, truth: Values) -> Tensor:
    """The mean absolute error in pixels, as a float64 scalar.

    Args:
        disparity: A tensor or array in pixels, such as `[H, W]`. NaN counts as wrong.
        truth: The same shape, NaN or infinite where it is unknown.

    Example:
        >>> float(sa.metrics.end_point_error(np.array([1.0, 9.0]), np.array([3.0, np.nan])))
        2.0
    """
    return _errors(disparity, truth)[0].mean()


def bad_pixels(disparity: Values, truth: Values, threshold: float) -> Tensor:
    """The percentage of pixels that are more than `threshold` pixels off.

    Args:
        disparity, truth: As for `end_point_error`.
        threshold: In pixels.

    Example:
        >>> float(sa.metrics.bad_pixels(np.array([1.0, 9.0]), np.array([1.5, 5.0]), 1))
        50.0
    """
    return 100 * (_errors(disparity, truth)[0] > threshold).double().mean()


def d1(disparity: Values, truth: Values) -> Tensor:
    """KITTI's outliers: the percentage of pixels that are off by over 3 pixels and over 5%.

    Args:
        disparity, truth: As for `end_point_error`.

    Example:
        >>> float(sa.metrics.d1(np.array([14.0, 104.0]), np.array([10.0, 100.0])))
        50.0
    """
    errors, truth = _errors(disparity, truth)
    return 100 * ((errors > 3) & (errors > 0.05 * truth.abs())).double().mean()
