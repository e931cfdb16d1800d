"""From a pair's disparity to its depth."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from stereo_accel.inference.texture import is_grey
from stereo_accel.io.calibration import Calibration, read_calibration
from stereo_accel.io.files import PathLike
from stereo_accel.io.views import Pair

# In pixels. A disparity this close to that of infinity says only that a point is far.
_MIN_DISPARITY = 0.5
# In pixels. Noise does not put a point this far beyond infinity.
_BEYOND_INFINITY = -2.0
# How far a principal point usually is from the middle, as fractions of the width and the height.
_OFF_CENTRE = 0.04, 0.1
# KITTI's principal points are in these columns and rows, and its images have these widths.
_KITTI_COLUMNS, _KITTI_ROWS, _KITTI_WIDTHS = range(600, 610), range(172, 186), range(1224, 1243)


class CalibrationWarning(UserWarning):
    """A calibration was scaled to fit a pair, or may not be the pair's own."""


def choose_calibration(
    focal: float | None,
    baseline: float | None,
    offset: float | None,
    centre: tuple[float, float] | None,
    calibration: Calibration | PathLike | None,
) -> Calibration | PathLike:
    """The calibration, from whichever of the two ways to give it was used."""
    if calibration is None:
        if focal is None or baseline is None:
            raise ValueError("depth needs both focal and baseline, or else a calibration file")
        return Calibration(focal, baseline, offset or 0.0, centre)
    if any(each is not None for each in (focal, baseline, offset, centre)):
        raise ValueError(
            "give either a calibration or focal, baseline, offset and centre, not both"
        )
    return calibration


def calibration_for(
    pair: Pair, given: Calibration | PathLike, size: tuple[int, int] | None = None
) -> Calibration:
    """`given`, read if it is a file, and scaled to the pair from `size` or else its own size."""
    if isinstance(given, Calibration):
        calibration, source = given, "the calibration"
    else:
        calibration, source = read_calibration(given, grey=is_grey(pair.left)), str(given)
    calibration = replace(calibration, size=size or calibration.size)
    height, width = pair.left.shape[2:]
    found = f"{pair.names[0]} is {width}x{height}, and {source}"
    if calibration.size is None:
        if calibration.centre and not _is_plausible(*calibration.centre, width, height):
            _warn(
                "{} has its centre at column {:.0f}, row {:.0f}: if the views were resized, the "
                "depth is wrong by that factor. Give the size that was calibrated, as "
                "--calibration-size or calibration_size".format(found, *calibration.centre)
            )
        return replace(calibration, size=(width, height))
    found += " is for {}x{}".format(*calibration.size)
    scale = width / calibration.size[0]
    if abs(scale * calibration.size[1] - height) > 1 + 0.01 * height:
        raise ValueError(f"{found}: for cropped views, give focal, baseline and offset instead")
    if scale != 1 and not size:
        _warn(f"{found}, so it was scaled by {scale:.4g}")
    return calibration.resized(width, height)


def _is_plausible(x: float, y: float, width: int, height: int) -> bool:
    """Whether a principal point is plausible for images of this size."""
    if int(x) in _KITTI_COLUMNS and int(y) in _KITTI_ROWS:
        return width in _KITTI_WIDTHS
    return abs(x / width - 0.5) < _OFF_CENTRE[0] and abs(y / height - 0.5) < _OFF_CENTRE[1]


def triangulate(
    disparity: Tensor, mask: Tensor, calibration: Calibration, names: tuple[str, str]
) -> Tensor:
    """The depth, in the baseline's unit, with NaN outside `mask` and at infinity."""
    parallax = disparity + calibration.offset
    impossible = ((parallax < _BEYOND_INFINITY) & mask).sum().item() / max(mask.sum().item(), 1)
    if impossible > 0.02:
        message = (
            f"{impossible:.0%} of what {names[0]} and {names[1]} show would lie beyond infinity: "
            "the views are swapped, or the cameras converge and their offset is needed"
        )
        if impossible > 0.9:
            raise ValueError(message)
        _warn(message)
    depth = calibration.focal * calibration.baseline / parallax
    return depth.masked_fill_(~mask | (parallax < _MIN_DISPARITY), torch.nan)


def _warn(message: str) -> None:
    warnings.warn(message, CalibrationWarning, stacklevel=2)
