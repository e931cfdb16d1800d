"""The classical baseline for disparity."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from stereo_accel.io.images import to_uint8

_BLOCK = 3


def semi_global_matching(left: Tensor, right: Tensor, levels: range) -> Tensor:
    """OpenCV's SGBM on `[3, H, W]` views, with its holes filled: `[H, W]`."""
    import cv2

    count = 16 * math.ceil(len(levels) / 16)
    matcher = cv2.StereoSGBM.create(
        minDisparity=levels.start,
        numDisparities=count,
        blockSize=_BLOCK,
        P1=8 * 3 * _BLOCK**2,
        P2=32 * 3 * _BLOCK**2,
        disp12MaxDiff=1,
        uniquenessRatio=10,
        speckleWindowSize=100,
        speckleRange=2,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    # OpenCV skips every column for which part of the range falls outside the other view.
    before, after = max(levels.start + count, 0), max(-levels.start, 0)
    views = (
        to_uint8(pad(view, (before, after), mode="replicate")).copy() for view in (left, right)
    )
    found = torch.from_numpy(matcher.compute(*views))[:, before : before + left.shape[2]] / 16
    found[found < levels.start] = torch.nan
    return fill_holes(found).nan_to_num(posinf=levels.start)


def fill_holes(disparity: Tensor) -> Tensor:
    """Give each non-finite pixel the smaller of its neighbours in the row, as suits occlusions."""
    disparity = disparity.nan_to_num(torch.inf, torch.inf)

    def from_the_left(rows: Tensor) -> Tensor:
        columns = torch.where(rows.isfinite(), torch.arange(rows.shape[1]), 0)
        return rows.gather(1, columns.cummax(1).values)

    return torch.minimum(from_the_left(disparity), from_the_left(disparity.flip(1)).flip(1))
