"""Image files as RGB tensors in [0, 1]."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from torch import Tensor

from stereo_accel.io.files import PathLike, atomic_write

MAX_PIXELS = 64_000_000


def decode(path: PathLike) -> Image.Image:
    """The whole of an image file, turned upright, or an error that names the file."""
    with Path(path).open("rb") as file:
        try:
            image = Image.open(file)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _load_tiff(image) if image.format == "TIFF" else ImageOps.exif_transpose(image)
        except Image.DecompressionBombError:
            raise ValueError(f"{path} is over the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise ValueError(f"{path} is cut off, or is not in a supported format") from None
        except (OSError, ValueError, SyntaxError, EOFError, struct.error) as error:
            raise ValueError(f"{path} is cut off or damaged: {error}") from error


def _load_tiff(image: Any) -> Image.Image:
    """Pillow silently misreads two kinds of 16-bit TIFF."""
    tags = image.tag_v2
    if 16 not in tags.get(Tag.BitsPerSample, ()):
        return ImageOps.exif_transpose(image)
    # It takes uncompressed planes, one for each colour, to be of 8 bits.
    depth = ";16B" if tags.prefix == b"MM" else ";16L"
    image.tile = [
        tile._replace(args=(tile.args[0] + depth, *tile.args[1:]))
        if tile.args[0] in ("R", "G", "B", "A")
        else tile
        for tile in image.tile
    ]
    upright = ImageOps.exif_transpose(image)
    zero_is_white = tags.get(Tag.PhotometricInterpretation) == 0
    return Image.fromarray(~np.array(upright, dtype=np.uint16)) if zero_is_white else upright


def read_image(path: PathLike) -> Tensor:
    """An image file as RGB floats in [0, 1], `[3, H, W]`. Alpha is dropped."""
    return from_pillow(decode(path), str(path))


def from_pillow(image: Image.Image, name: str) -> Tensor:
    if image.mode == "F" or image.mode.startswith("I"):
        white = 1 if image.mode == "F" else 65535
        grey = torch.from_numpy(np.array(image, dtype=np.float32))
        low, high = grey.min().item(), grey.max().item()
        if not 0 <= low <= high <= white:
            raise ValueError(f"{name} holds values from {low:g} to {high:g}, outside 0 to {white}")
        return (grey / white).repeat(3, 1, 1)
    # Through RGBA, because Pillow warns when a palette with transparency goes straight to RGB.
    pixels = np.array(image if image.mode == "RGB" else image.convert("RGBA"))
    return torch.from_numpy(pixels[..., :3]).permute(2, 0, 1) / 255


def read_pair(left: PathLike, right: PathLike) -> tuple[Tensor, Tensor]:
    """Two views of equal size, each `[3, H, W]`."""
    views = read_image(left), read_image(right)
    if views[0].shape != views[1].shape:
        sizes = [f"{view.shape[2]}x{view.shape[1]}" for view in views]
        raise ValueError(f"the views differ in size: {left} is {sizes[0]}, {right} is {sizes[1]}")
    return views


def to_uint8(image: Tensor) -> np.ndarray:
    """`[3, H, W]` floats in [0, 1] as the `[H, W, 3]` bytes that a file would hold."""
    return (image.detach().float().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()


def write_image(path: PathLike, image: Tensor) -> None:
    """Save `[3, H, W]` floats in [0, 1] with 8 bits a channel, in the format of `path`'s suffix."""
    if image.dim() != 3 or len(image) != 3 or not image.is_floating_point():
        raise ValueError(f"image must be [3, H, W] floats, got {list(image.shape)} {image.dtype}")
    if not image.isfinite().all():
        raise ValueError(f"{path} was not written: the image holds NaN or infinite values")
    with atomic_write(path) as temporary:
        Image.fromarray(to_uint8(image)).save(temporary)
