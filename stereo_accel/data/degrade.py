"""The degradations that the restoration models undo, on 8-bit `[..., H, W]` images in [0, 1]."""

import io
import operator
from typing import Literal

import numpy as np
import torch
from PIL import Image, features
from torch import Tensor
from torch.nn import functional as F

Chroma = Literal["4:2:0", "4:2:2", "4:4:4"]


def to_bytes(image: Tensor) -> Tensor:
    """Round to `uint8`, halves upwards as MATLAB does."""
    return image.mul(255).add_(0.5).clamp_(0, 255).to(torch.uint8)


def crop_to_multiple(image: Tensor, scale: int) -> Tensor:
    """Drop the last rows and columns that `scale` does not divide."""
    height, width = image.shape[-2:]
    return image[..., : height - height % scale, : width - width % scale]


def downscale(image: Tensor, scale: int) -> Tensor:
    """MATLAB's antialiased bicubic `imresize` of an 8-bit image, after `crop_to_multiple`."""
    if scale < 1 or min(image.shape[-2:]) < scale:
        raise ValueError(f"cannot shrink an image of size {tuple(image.shape[-2:])} by {scale}")
    image = crop_to_multiple(image, scale)
    return _resize(image, image.shape[-2] // scale, image.shape[-1] // scale)


def upscale_bicubic(image: Tensor, scale: int) -> Tensor:
    """MATLAB's bicubic `imresize` of an 8-bit image: the super-resolution baseline."""
    return _resize(image, image.shape[-2] * scale, image.shape[-1] * scale)


def jpeg(image: Tensor, quality: int, chroma: Chroma = "4:2:0") -> tuple[Tensor, int]:
    """A `[3, H, W]` image after Pillow's JPEG at a `quality` up to 100, and its size in bytes."""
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
    """PyTorch's antialiased bicubic filter is MATLAB's, except that MATLAB mirrors the borders."""
    levels = to_bytes(image).float().reshape(1, -1, *image.shape[-2:])
    for target in (height, width):  # each pass resizes the height, rounds and transposes
        source = levels.shape[2]
        before, after = (2 * length // min(source, target) for length in (source, target))
        rows = torch.arange(-before, source + before, device=image.device) % (2 * source)
        # With a spare column, since PyTorch gives wrong values for an image that is one pixel wide.
        mirrored = F.pad(levels[:, :, torch.minimum(rows, 2 * source - 1 - rows)], (0, 1))
        size = target + 2 * after, mirrored.shape[3]
        resized = F.interpolate(mirrored, size, mode="bicubic", antialias=True)
        levels = resized[..., after:-after, :-1].add_(0.5).floor_().clamp_(0, 255).mT
    return (levels / 255).to(image.dtype).reshape(*image.shape[:-2], height, width).contiguous()
