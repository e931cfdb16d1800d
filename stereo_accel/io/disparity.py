"""Disparity maps as files and as colours. In memory, NaN marks a pixel with no value."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stereo_accel.io.decoding import MAX_PIXELS
from stereo_accel.io.files import PathLike, atomic_write
from stereo_accel.io.images import as_tensor, read_picture, write_image, write_samples
from stereo_accel.io.netpbm import encode_pfm
from stereo_accel.io.pictures import ColourSpace

KITTI_SCALE = 256
SUFFIXES = (".pfm", ".png", ".npy", ".tif", ".tiff")


def read_disparity(path: PathLike, scale: float | None = None) -> Tensor:
    """Read a disparity map from PFM, `.npy`, TIFF or PNG.

    Args:
        path: The file. Floats are invalid where they are NaN or infinite, and integers where 0.
        scale: What the file's values are divided by: by default 1 for floats, and KITTI's 256 for
            16-bit images. Other integers have no default. It is negative for a negated map.

    Returns:
        Disparity in pixels, float32 `[H, W]`, with NaN where it is invalid.

    Example:
        >>> sa.io.write_disparity("map.png", torch.tensor([[1.5, torch.nan]]))
        >>> sa.io.read_disparity("map.png")
        tensor([[1.5000,    nan]])
    """
    if scale is not None and not 0 < abs(scale) < np.inf:
        raise ValueError(f"scale must be a finite number other than 0, got {scale}")
    is_array = Path(path).suffix.lower() == ".npy"
    stored = _read_array(path) if is_array else read_picture(path).samples
    if stored.shape[2] > 1 and not np.array_equal(stored[..., 1:], stored[..., :-1], True):
        raise ValueError(f"{path} is a colour picture, not a disparity map")
    values = torch.from_numpy(stored[..., 0].astype(np.float32, order="C"))
    if stored.dtype.kind == "f":
        return values.masked_fill_(values.isinf(), torch.nan).div_(scale or 1)
    if scale is None and (is_array or stored.dtype.newbyteorder("=") != np.uint16):
        raise ValueError(
            f"{path} holds {stored.dtype.name}, so its unit is unknown: give the scale that its "
            "values are divided by (--truth-scale or --results-scale), or store it as floats"
        )
    return values.masked_fill_(values == 0, torch.nan).div_(scale or KITTI_SCALE)


def _read_array(path: PathLike) -> np.ndarray:
    """`[H, W, 1]`, memory-mapped, so that a corrupt header cannot cause a huge allocation."""
    try:
        stored = np.lib.format.open_memmap(Path(path), mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is not a complete .npy file of numbers: {error}") from error
    # Networks' outputs often keep a batch or a channel of one.
    shape = stored.shape if stored.ndim == 2 else stored.squeeze().shape
    if len(shape) != 2 or stored.dtype.kind not in "fiu":
        raise ValueError(f"{path} must hold [H, W] numbers, got {list(shape)} of {stored.dtype}")
    if stored.size > MAX_PIXELS:
        raise ValueError(f"{path} is over the limit of {MAX_PIXELS:,} pixels")
    return stored.reshape(*shape, 1)


def write_disparity(path: PathLike, disparity: Tensor | np.ndarray) -> None:
    """Save a map in the format that `path`'s suffix names. A failed write leaves no file.

    Args:
        path: A `.pfm`, `.npy` or `.tif` file for float32, or a `.png` for KITTI's 16 bits, which
            hold 0 to 255.99 px.
        disparity: A tensor or array of `[H, W]`, with NaN where it is invalid.

    Example:
        >>> sa.io.write_disparity("map.npy", np.array([[-2.0, 7.25]]))
        >>> np.load("map.npy").tolist()
        [[-2.0, 7.25]]
    """
    disparity = _as_map(disparity)
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} must end in {' or '.join(SUFFIXES)}")
    if suffix == ".png":
        return write_image(path, _kitti_values(path, disparity))
    invalid = torch.inf if suffix == ".pfm" else torch.nan
    values = disparity.masked_fill(~disparity.isfinite(), invalid).contiguous().numpy()
    if suffix in (".tif", ".tiff"):
        return write_samples(path, values[..., None], ColourSpace())
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        if suffix == ".npy":
            np.save(file, values)
        else:
            file.write(encode_pfm(values))


def _as_map(disparity: Tensor | np.ndarray) -> Tensor:
    if np.ma.isMaskedArray(disparity):
        disparity = np.ma.filled(disparity.astype(np.float32), np.nan)  # type: ignore[union-attr]
    values = as_tensor(disparity)
    if values.dim() != 2 or not values.numel():
        raise ValueError(f"disparity must be [H, W], got {list(values.shape)}")
    return values.detach().float().cpu()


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
    disparity: Tensor | np.ndarray,
    low: float | None = None,
    high: float | None = None,
    colours: str = "turbo",
) -> Tensor:
    """Turn a map into a colour image, black where it has no value.

    Args:
        disparity: A tensor or array of `[H, W]`.
        low: The value at the start of the colour map, by default the map's smallest.
        high: The value at its end, by default the map's largest.
        colours: The name of a Matplotlib colour map.

    Returns:
        RGB float32 in [0, 1], `[3, H, W]`, on the CPU.

    Example:
        >>> sa.io.colourise(np.ones((4, 6)), 0, 64).shape
        torch.Size([3, 4, 6])
    """
    from matplotlib import colormaps

    disparity = _as_map(disparity)
    valid = disparity.isfinite()
    known = disparity[valid] if valid.any() else torch.zeros(1)
    low = known.min().item() if low is None else low
    high = known.max().item() if high is None else high
    shades = ((disparity - low) / max(high - low, 1e-6)).nan_to_num().clamp(0, 1)
    palette = torch.from_numpy(colormaps[colours](np.linspace(0, 1, 256))[:, :3]).float()
    return palette[(shades * 255).round().long()].permute(2, 0, 1) * valid
