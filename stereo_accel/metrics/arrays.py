"""Lets the metrics take NumPy arrays as well as tensors."""

import numpy as np
import torch
from torch import Tensor

Values = Tensor | np.ndarray
_MAX_CHANNELS = 4


def as_tensors(*values: Values) -> list[Tensor]:
    """Tensors as they are, and arrays in float64 beside them. A masked value becomes NaN."""
    device = next((each.device for each in values if isinstance(each, Tensor)), None)
    return [
        each
        if isinstance(each, Tensor)
        else torch.tensor(np.ma.filled(each.astype(np.float64, "C"), np.nan), device=device)
        for each in values
    ]


def as_levels(*values: Values) -> list[Tensor]:
    """`as_tensors`, with arrays of 8 or 16 bits scaled to [0, 1]."""
    return as_tensors(*map(_scaled, values))


def as_images(*images: Values) -> list[Tensor]:
    """`as_levels`, with `[H, W]` and `[..., H, W, C]` arrays laid out as `[..., C, H, W]`."""
    return as_levels(*map(_channels_first, images))


def _scaled(values: Values) -> Values:
    if isinstance(values, Tensor) or values.dtype.kind == "f":
        return values
    if values.dtype.kind != "u" or values.itemsize > 2:
        raise TypeError(f"images must be uint8, uint16 or floats in [0, 1], got {values.dtype}")
    return values / np.iinfo(values.dtype).max


def _channels_first(image: Values) -> Values:
    if isinstance(image, Tensor) or image.ndim < 2:
        return image
    if image.ndim == 2:
        return image[None]
    return np.moveaxis(image, -1, -3) if image.shape[-1] <= _MAX_CHANNELS else image
