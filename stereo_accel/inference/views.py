"""Turns whatever a caller holds into a batch of RGB floats, and results back into that form."""

import os
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from stereo_accel.io.files import PathLike
from stereo_accel.io.images import from_pillow, read_image

View = PathLike | Image.Image | np.ndarray | Tensor

# Resizing overshoots [0, 1] a little. Values in [0, 255] or [-1, 1] miss it by far more.
_OVERSHOOT = 0.5


def as_pair(left: View, right: View) -> tuple[Tensor, Tensor]:
    """Two `[B, 3, H, W]` float32 batches of one size."""
    names = name_of(left, "left"), name_of(right, "right")
    pair = _as_batch(left, names[0]), _as_batch(right, names[1])
    if pair[0].shape != pair[1].shape:
        first, second = (
            f"{name} is {size_of(view)}" for name, view in zip(names, pair, strict=True)
        )
        raise ValueError(f"the views differ in size: {first}, {second}")
    return pair


def name_of(view: View, otherwise: str) -> str:
    return os.fspath(view) if isinstance(view, str | os.PathLike) else otherwise


def size_of(batch: Tensor) -> str:
    size = f"{batch.shape[3]}x{batch.shape[2]}"
    return size if len(batch) == 1 else f"a batch of {len(batch)} at {size}"


def like(view: View, result: Tensor) -> Any:
    """A batch of images `[B, 3, H, W]` or of maps `[B, H, W]`, in the form that `view` came in."""
    if isinstance(view, Tensor):
        return (result if view.dim() == 4 else result[0]).to(view.device)
    single = result[0].cpu()
    if not isinstance(view, np.ndarray):
        return single
    if single.dim() == 2:
        return single.numpy()
    pixels = single.permute(1, 2, 0).numpy()
    if view.dtype.kind == "u":
        pixels = (pixels * np.iinfo(view.dtype).max).round()
    return np.ascontiguousarray(pixels, dtype=view.dtype)


def _as_batch(view: View, name: str) -> Tensor:
    if isinstance(view, str | os.PathLike):
        return read_image(view)[None]
    if isinstance(view, Image.Image):
        return from_pillow(ImageOps.exif_transpose(view), name)[None]
    if isinstance(view, np.ndarray):
        layout = "an array of [H, W] or [H, W, C]"
        pixels = torch.from_numpy(np.atleast_3d(view).astype(view.dtype.newbyteorder("=")))
        batch = pixels.movedim(-1, 0)[None] if view.ndim in (2, 3) else None
    elif isinstance(view, Tensor):
        layout = "a tensor of [H, W], [C, H, W] or [B, C, H, W]"
        batch = view[(None,) * (4 - view.dim())] if view.dim() in (2, 3, 4) else None
    else:
        raise TypeError(f"{name} must be a path, image, array or tensor, got {type(view).__name__}")
    if batch is None or batch.shape[1] not in (1, 3, 4) or batch.numel() == 0:
        raise ValueError(f"{name} must be {layout} with C of 1, 3 or 4, got {list(view.shape)}")
    return _as_floats(batch[:, :3], name).expand(-1, 3, -1, -1)


def _as_floats(batch: Tensor, name: str) -> Tensor:
    if batch.dtype in (torch.uint8, torch.uint16):
        return batch.float() / torch.iinfo(batch.dtype).max
    if not batch.is_floating_point():
        raise TypeError(f"{name} must hold uint8, uint16 or floats, got {batch.dtype}")
    low, high = batch.min().item(), batch.max().item()
    if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        raise ValueError(f"{name} must hold floats in [0, 1], got {low:g} to {high:g}")
    return batch.detach().float()
