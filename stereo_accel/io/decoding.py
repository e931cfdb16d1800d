"""Opens an image file with the right decoder, and names the file in any error."""

import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageMode, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from stereo_accel.io import netpbm, png, tiff
from stereo_accel.io.files import PathLike
from stereo_accel.io.pictures import ColourSpace, Compression, Frame, Picture, UnsupportedError

MAX_PIXELS = 64_000_000
_OVER_THE_LIMIT = f"over the limit of {MAX_PIXELS:,} pixels"
_JPEG = b"\xff\xd8\xff"
_SIGNATURES = (png.SIGNATURE, _JPEG, b"BM", b"GIF8", b"RIFF", b"P5", b"P6", *tiff.SIGNATURES)
# Pillow opens these, and then misreads them, has no decoder, or runs another program.
_NOT_FOR_PILLOW = {"BUFR", "EPS", "FITS", "GRIB", "HDF5", "MPEG", "WMF"}
# A marker, how far after it the bits of a sample are stored, and what to add to them.
_DEPTH_FIELDS = {"JPEG2000": (b"\xff\x4f\xff\x51", 42, 1), "AVIF": (b"pixi", 9, 0)}
_DAMAGE = (OSError, ValueError, LookupError, SyntaxError, EOFError, RuntimeError, TypeError)


@contextmanager
def frames(path: PathLike) -> Iterator[list[Frame]]:
    """The full-size pictures in a file. Only its header is read until one is loaded."""
    with Path(path).open("rb") as file:
        with _naming_errors(path):
            start = file.read(16)
            file.seek(0)
            if start.startswith(tiff.SIGNATURES):
                found = tiff.frames(file)
            elif start.startswith(netpbm.SIGNATURES):
                found = netpbm.frames(file)
            else:
                found = _pillow_frames(file, start)
            if found[0].height * found[0].width > MAX_PIXELS:
                raise UnsupportedError(_OVER_THE_LIMIT)
            if not found[0].height * found[0].width:
                raise ValueError("it has no pixels")
        yield [frame._replace(load=_naming_errors(path)(frame.load)) for frame in found]


@contextmanager
def _naming_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise ValueError(f"{path} is {_OVER_THE_LIMIT}") from None
    except UnsupportedError as error:
        raise ValueError(f"{path} is {error}") from None
    except (*_DAMAGE, struct.error, zlib.error) as error:
        if isinstance(error, NotImplementedError) or "unsupported" in str(error).lower():
            raise ValueError(f"{path} is of a kind that is not supported: {error}") from error
        raise ValueError(f"{path} is cut off or damaged: {error}") from error


def _pillow_frames(file: BinaryIO, start: bytes) -> list[Frame]:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image: Any = Image.open(file)
    except UnidentifiedImageError:
        raise _why_unidentified(file, start) from None
    if image.format in _NOT_FOR_PILLOW:
        raise UnsupportedError(f"a {image.format} file, which is not supported: save it as TIFF")
    chunks = png.header_chunks(file) if image.format == "PNG" else {}
    # Pillow would reduce samples of over 8 bits to 8.
    deep = (chunks[b"IHDR"][8] if chunks else _coded_bits(image, file) or 8) > 8
    dtype = np.dtype(np.uint16) if deep else _pillow_dtype(image)

    def load(index: int, orientation: int | None = None) -> Picture:
        if image.format == "MPO":
            orientation = image.getexif().get(Tag.Orientation, 1)  # later frames may omit it
        if len(indices) > 1:
            image.seek(index)
        picture = _load_deep(image, file, chunks) if deep else _stored(image)
        kept = {name: chunks[name] for name in png.COLOUR_CHUNKS if name in chunks}
        picture = replace(picture, colours=replace(picture.colours, chunks=kept))
        return picture.upright(orientation or _orientation(image, deep))

    animated = image.format in ("GIF", "PNG", "WEBP") and not deep
    indices = _views_in(file) if image.format == "MPO" else range(image.n_frames if animated else 1)
    return [Frame(image.height, image.width, dtype, partial(load, index)) for index in indices]


def _views_in(file: BinaryIO) -> list[int]:
    """An MPO's other frames may be previews, depth maps or gain maps, which differ in form."""
    image: Any = Image.open(file)
    forms = []
    with suppress(*_DAMAGE, struct.error):  # editors drop those frames and leave their index
        for index, entry in enumerate(image.mpinfo[0xB002]):
            image.seek(index)
            forms.append((image.size, image.mode, "Thumbnail" in entry["Attribute"]["MPType"]))
    return [index for index, form in enumerate(forms) if form == forms[0]] or [0]


def _why_unidentified(file: BinaryIO, start: bytes) -> ValueError:
    if start.startswith(_JPEG):
        file.seek(0)
        content = file.read()
        if content.rfind(b"\xff\xd9") > content.rfind(b"\xff\xda") > 0:
            return UnsupportedError("a kind of JPEG that is not supported, such as 12-bit")
    foreign_riff = start.startswith(b"RIFF") and not b"WEBP".startswith(start[8:12])
    if not foreign_riff and any(start[: len(s)] == s[: len(start)] for s in _SIGNATURES):
        return ValueError("its header is incomplete" if start else "it is empty")
    return UnsupportedError("not in a supported format: save it as PNG, TIFF or JPEG")


def _coded_bits(image: Any, file: BinaryIO) -> int | None:
    """The depth in a JPEG 2000's SIZ marker or an AVIF's `pixi` box."""
    if image.format not in _DEPTH_FIELDS:
        return None
    marker, offset, bias = _DEPTH_FIELDS[image.format]
    file.seek(0)
    content = file.read(1 << 20)
    return (content[content.index(marker) + offset] & 127) + bias if marker in content else None


def _load_deep(image: Any, file: BinaryIO, chunks: dict[bytes, bytes]) -> Picture:
    if (image.format, image.mode) == ("PNG", "I;16"):
        samples = _without_alpha(np.asarray(image))
    else:
        import imagecodecs

        codec = {"PNG": "png", "JPEG2000": "jpeg2k", "AVIF": "avif"}[image.format]
        file.seek(0)
        samples = _without_alpha(getattr(imagecodecs, f"{codec}_decode")(file.read()))
    bits = _coded_bits(image, file)
    white = 2**bits - 1 if bits and bits != 16 else png.declared_white(chunks, samples)
    return Picture(samples, white, ColourSpace(image.info.get("icc_profile")))


def _orientation(image: Any, deep: bool) -> int:
    # For a PNG that it has not decoded, Pillow would do so now, only to look for a late tag.
    exif = Image.Image.getexif(image) if deep else image.getexif()
    return exif.get(Tag.Orientation, 1)


def _pillow_dtype(image: Image.Image) -> np.dtype:
    dtype = np.dtype(ImageMode.getmode(image.mode).typestr).newbyteorder("=")
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def from_pillow(image: Image.Image) -> Picture:
    """A Pillow image's samples, turned upright."""
    return _stored(image).upright(_orientation(image, deep=False))


def _stored(image: Image.Image) -> Picture:
    # A profile of inks or of Lab does not describe the RGB that they become.
    profile = None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile")
    plain = image
    if image.mode not in ("L", "LA", "RGB", "RGBA", "F") and not image.mode.startswith("I"):
        # Through RGBA, because Pillow warns when a palette with transparency goes straight to RGB.
        plain = image.convert("L" if image.mode == "1" else "RGBA")
    samples = _without_alpha(np.asarray(plain))
    return Picture(samples, None, ColourSpace(profile), _compression(image))


def _without_alpha(samples: np.ndarray) -> np.ndarray:
    samples = np.atleast_3d(samples)
    return samples[..., : 3 if samples.shape[2] > 2 else 1]


def _compression(image: Any) -> Compression | None:
    """The compression settings in the header of a grey or YCbCr JPEG."""
    if image.format not in ("JPEG", "MPO") or image.mode == "CMYK":
        return None
    names, across, down, tables = zip(*image.layer, strict=True)
    if (image.info.get("adobe_transform") == 0 and len(names) == 3) or bytes(names) == b"RGB":
        return None
    if not set(tables) <= image.quantization.keys():
        return None
    steps = [np.reshape(image.quantization[table], (8, 8)) for table in tables]
    if len(steps) == 1:
        return Compression(steps[0], None)
    return Compression(
        steps[0], np.minimum(*steps[1:]), (down[0] // down[1], across[0] // across[1])
    )
