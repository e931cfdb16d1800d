"""The degradations that the restoration models undo. Images are `[..., 3, H, W]` in [0, 1]."""

import functools
import io
import math
import operator
from typing import Literal

import numpy as np
import torch
from PIL import Image, features
from torch import Tensor

Chroma = Literal["4:2:0", "4:2:2", "4:4:4"]


def to_bytes(image: Tensor) -> Tensor:
    """Round to `uint8`, halves upwards as MATLAB does."""
    return image.mul(255).add_(0.5).clamp_(0, 255).to(torch.uint8)


def crop_to_multiple(image: Tensor, scale: int) -> Tensor:
    """Drop the last rows and columns that `scale` does not divide."""
    height, width = image.shape[-2:]
    return image[..., : height - height % scale, : width - width % scale]


def downscale(image: Tensor, scale: int) -> Tensor:
    """MATLAB's antialiased bicubic `imresize` of an 8-bit image, after `crop_to_multiple`.

    Args:
        image: `[..., H, W]` in [0, 1].
        scale: A whole number.

    Returns:
        `[..., H // scale, W // scale]`, rounded to 8 bits.

    Example:
        >>> from stereo_accel.data import degrade
        >>> degrade.downscale(torch.rand(3, 9, 12), 4).shape
        torch.Size([3, 2, 3])
    """
    if scale < 1 or min(image.shape[-2:]) < scale:
        raise ValueError(f"cannot shrink an image of size {tuple(image.shape[-2:])} by {scale}")
    image = crop_to_multiple(image, scale)
    return _resize(image, image.shape[-2] // scale, image.shape[-1] // scale)


def upscale_bicubic(image: Tensor, scale: int) -> Tensor:
    """MATLAB's bicubic `imresize` of an 8-bit image: the super-resolution baseline.

    Args:
        image: `[..., H, W]` in [0, 1].
        scale: A whole number.

    Returns:
        `[..., H * scale, W * scale]`, rounded to 8 bits.

    Example:
        >>> from stereo_accel.data import degrade
        >>> degrade.upscale_bicubic(torch.rand(3, 2, 3), 4).shape
        torch.Size([3, 8, 12])
    """
    return _resize(image, image.shape[-2] * scale, image.shape[-1] * scale)


def jpeg(image: Tensor, quality: int, chroma: Chroma = "4:2:0") -> tuple[Tensor, int]:
    """Compress an image as Pillow does.

    Args:
        image: `[3, H, W]` in [0, 1].
        quality: From 1 to 100.
        chroma: The subsampling of colour.

    Returns:
        The decoded image, and the file's size in bytes.

    Example:
        >>> from stereo_accel.data import degrade
        >>> decoded, size = degrade.jpeg(torch.rand(3, 16, 16), 30)
        >>> decoded.shape
        torch.Size([3, 16, 16])
    """
    if not 1 <= quality <= 100:
        raise ValueError(f"quality must be from 1 to 100, got {quality}")
    file = io.BytesIO()
    Image.fromarray(to_bytes(image).permute(1, 2, 0).cpu().numpy()).save(
        file, "JPEG", quality=operator.index(quality), subsampling=chroma
    )
    size = file.tell()
    decoded = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)
    return decoded.to(image) / 255, size


def jpeg_encoder() -> str:
    """The library behind `jpeg`. Encoders give different results at the same quality."""
    flavours = [n for n in ("mozjpeg", "libjpeg_turbo") if n in features.get_supported_features()]
    name, feature = (flavours[0].replace("_", "-"), flavours[0]) if flavours else ("libjpeg", "jpg")
    return f"{name} {features.version(feature)} in Pillow {features.version('pil')}"


def _resize(image: Tensor, height: int, width: int) -> Tensor:
    levels = to_bytes(image).float()
    for length in (height, width):  # each pass resizes the rows, rounds and transposes
        rows = levels.movedim(-2, 0)
        with torch.autocast(image.device.type, enabled=False):
            resized = _bicubic_matrix(len(rows), length).to(image.device) @ rows.flatten(1)
        resized = resized.add_(0.5).floor_().clamp_(0, 255)
        levels = resized.unflatten(1, rows.shape[1:]).movedim(0, -1)
    return (levels / 255).to(image.dtype).contiguous()


@functools.lru_cache(maxsize=32)
def _bicubic_matrix(source: int, target: int) -> Tensor:
    """The sparse `[target, source]` resampling matrix, with the image mirrored at its borders."""
    stretch = max(source / target, 1.0)
    centres = (torch.arange(target, dtype=torch.float64) + 0.5) * source / target - 0.5
    taps = (centres - 2 * stretch).floor()[:, None] + torch.arange(math.ceil(4 * stretch) + 2)
    t = (taps - centres[:, None]).abs() / stretch
    weights = torch.where(t <= 1, (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2)
    weights = weights * (t < 2)
    weights = weights / weights.sum(1, keepdim=True)
    columns = taps.long() % (2 * source)
    columns = torch.minimum(columns, 2 * source - 1 - columns)
    rows = torch.arange(target)[:, None].expand_as(columns)
    indices = torch.stack([rows.flatten(), columns.flatten()])
    return torch.sparse_coo_tensor(
        indices, weights.flatten().float(), (target, source), check_invariants=True
    ).coalesce()
