"""Disparity maps as files and as colours. In memory, NaN marks a pixel with no value."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stereo_accel.io.files import PathLike, atomic_write
from stereo_accel.io.images import decode

KITTI_SCALE = 256
SUFFIXES = (".pfm", ".png")


def read_disparity(path: PathLike, scale: float | None = None) -> Tensor:
    """Disparity in pixels, `[H, W]`, with NaN where the file marks a pixel as invalid.

    The file's values are divided by `scale`: by default 1 for PFM and 256 for 16-bit PNG (KITTI).
    8-bit files follow no one convention, so they need it to be given.
    """
    image = decode(path)
    if image.mode == "F":
        values = torch.from_numpy(np.array(image))
        return values.masked_fill(values.isinf(), torch.nan) / (scale or 1)
    if image.mode.startswith("I"):
        values, scale = torch.from_numpy(np.array(image, dtype=np.float32)), scale or KITTI_SCALE
    else:
        colours = torch.from_numpy(np.array(image.convert("RGBA")))[..., :3].float()
        values = colours[..., 0]
        if (colours != values[..., None]).any():
            raise ValueError(f"{path} is a colour picture, not a disparity map")
    if scale is None:
        raise ValueError(
            f"{path} has 8 bits a pixel, so its unit is unknown: give the scale that its values "
            "are divided by, or store it as PFM or as a 16-bit KITTI PNG"
        )
    return values.masked_fill(values == 0, torch.nan) / scale


def write_disparity(path: PathLike, disparity: Tensor) -> None:
    """Save an `[H, W]` map as `.pfm`, or as KITTI's 16-bit `.png`, which holds 0 to 255.99 px."""
    if disparity.dim() != 2:
        raise ValueError(f"disparity must be [H, W], got {list(disparity.shape)}")
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} must end in {' or '.join(SUFFIXES)}")
    disparity = disparity.detach().float().cpu()
    if suffix == ".pfm":
        values = disparity.masked_fill(~disparity.isfinite(), torch.inf).numpy()
    else:
        values = _kitti_values(path, disparity)
    with atomic_write(path) as temporary:
        Image.fromarray(values).save(temporary, format="PPM" if suffix == ".pfm" else "PNG")


def _kitti_values(path: PathLike, disparity: Tensor) -> np.ndarray:
    valid = disparity.isfinite()
    steps = (disparity * KITTI_SCALE).round()
    if (valid & ((steps < 0) | (steps > 65535))).any():
        raise ValueError(
            f"{path} was not written: a KITTI PNG holds disparities from 0 to 255.99, and these "
            f"run from {disparity[valid].min():.2f} to {disparity[valid].max():.2f}; use .pfm"
        )
    # Zero means invalid, so a true zero becomes the smallest step.
    return torch.where(valid, steps.clamp(min=1), 0).numpy().astype(np.uint16)


def colourise(
    disparity: Tensor, low: float | None = None, high: float | None = None, colours: str = "turbo"
) -> Tensor:
    """An `[H, W]` map as a `[3, H, W]` picture on the CPU, black where it has no value.

    `low` and `high` are the ends of the Matplotlib colour map, by default the map's own range.
    """
    from matplotlib import colormaps

    disparity = disparity.detach().float().cpu()
    valid = disparity.isfinite()
    known = disparity[valid] if valid.any() else torch.zeros(1)
    low = known.min().item() if low is None else low
    high = known.max().item() if high is None else high
    shades = ((disparity - low) / max(high - low, 1e-6)).nan_to_num().clamp(0, 1)
    palette = torch.from_numpy(colormaps[colours](np.linspace(0, 1, 256))[:, :3]).float()
    return palette[(shades * 255).round().long()].permute(2, 0, 1) * valid
