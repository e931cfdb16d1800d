"""TIFF as cameras, microscopes and mapping programs write it."""

import math
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from stereo_accel.io.pictures import ColourSpace, Frame, Picture, UnsupportedError

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_BANDS = 4


def frames(file: BinaryIO) -> list[Frame]:
    """The largest pictures in the file, and so neither thumbnails nor a pyramid's other levels."""
    import tifffile

    tiff = tifffile.TiffFile(file)
    if not tiff.pages:
        raise ValueError("it holds no picture")
    if _lacks_pages(tiff):
        raise ValueError("some of its pages are missing")
    if tiff.is_dng:
        raise UnsupportedError("a raw camera file: develop it first")
    levels = [level for series in tiff.series for level in series.levels]
    largest = max(map(_area, levels))
    return [frame for each in levels if _area(each) == largest for frame in _frames(tiff, each)]


def _lacks_pages(tiff: Any) -> bool:
    """tifffile reads what is left, which may be a thumbnail or one colour of three."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if any(tiff.filehandle.read(tiff.tiff.offsetsize)):
        return True
    stated = (tiff.imagej_metadata or {}).get("images", 1)
    return sum(series.size for series in tiff.series) < stated * _area(tiff.series[0])


def _area(series: Any) -> int:
    return series.keyframe.imagelength * series.keyframe.imagewidth


def _frames(tiff: Any, series: Any) -> list[Frame]:
    page, sizes = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
    # ImageJ and OME keep each colour on a page of its own.
    composite = page.samplesperpixel == 1 and sizes.get("C") == 3
    bands = 3 if composite else page.samplesperpixel
    count = math.prod(series.shape) // max(_area(series) * bands, 1)
    if bands > _MAX_BANDS + (page.photometric == 5):
        raise UnsupportedError(f"a TIFF of {bands} bands: choose one, or three")
    if count > 2:
        raise UnsupportedError(f"a stack of {count} pictures: save the one that you want")
    if page.dtype is None or page.dtype.kind not in "buif":
        raise UnsupportedError("a TIFF whose samples are not real numbers")

    @cache
    def stack() -> np.ndarray:
        samples, axis = series.asarray(), series.axes.find("C" if composite else "S")
        samples = samples if axis < 0 else np.moveaxis(samples, axis, -1)
        samples = samples.reshape(count, page.imagelength, page.imagewidth, bands)
        return samples[..., _colour_order(tiff)] if composite else samples

    def load(index: int) -> Picture:
        _check_decodable(tiff, series)
        return _interpret(page, stack()[index]).upright(page.tags.valueof("Orientation", 1))

    dtype = np.dtype(np.uint8) if page.dtype == bool or page.photometric == 3 else page.dtype
    return [Frame(page.imagelength, page.imagewidth, dtype, partial(load, i)) for i in range(count)]


def _check_decodable(tiff: Any, series: Any) -> None:
    from tifffile import TIFF

    if (compression := series.keyframe.compression) not in TIFF.DECOMPRESSORS:
        raise UnsupportedError(
            f"a TIFF with compression {getattr(compression, 'name', compression)}"
        )
    # Some decoders pad what is missing with zeros.
    for page in series.pages:
        ends = page and map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if page is None or max(ends) > tiff.filehandle.size:
            raise ValueError("part of its data is missing")


def _colour_order(tiff: Any) -> list[int]:
    """The channels that an ImageJ composite shows in red, green and blue."""
    tables = (tiff.imagej_metadata or {}).get("LUTs", ())
    shown = [int(np.argmax(table[:, -1])) for table in tables]
    return np.argsort(shown).tolist() if sorted(shown) == [0, 1, 2] else [0, 1, 2]


def _interpret(page: Any, samples: np.ndarray) -> Picture:
    colours = ColourSpace(page.iccprofile)
    kind = getattr(page.photometric, "name", page.photometric)
    samples = samples.view(np.uint8) if samples.dtype == bool else samples
    full = 1 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
    if kind == "PALETTE":
        table = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        return Picture(table.T.astype(np.uint8)[samples[..., 0]], colours=colours)
    if kind == "YCBCR" and "JPEG" in page.compression.name:
        kind = "RGB"  # its decoder has converted it
    if (mode := {"SEPARATED": "CMYK", "YCBCR": "YCbCr"}.get(kind)) and full == 255:
        bands = samples[..., : Image.getmodebands(mode)].tobytes()
        return Picture(
            np.asarray(Image.frombytes(mode, samples.shape[1::-1], bands).convert("RGB"))
        )
    if kind not in ("MINISBLACK", "MINISWHITE", "RGB"):
        raise UnsupportedError(f"a {page.bitspersample}-bit {kind} TIFF: save it as RGB or grey")
    samples = samples[..., : 3 if samples.shape[2] > 2 else 1]
    if samples.dtype.kind == "f" and page.nodata:  # mapping programs' mark, such as -9999
        samples = np.where(samples == samples.dtype.type(page.nodata), np.nan, samples)
    if page.bitspersample < 8:
        samples, full = (samples * (255 / full)).round().astype(np.uint8), 255
    if kind == "MINISWHITE":
        return Picture((full - samples).astype(samples.dtype), full, colours)
    return Picture(samples, _declared_white(page, samples), colours)


def _declared_white(page: Any, samples: np.ndarray) -> int | None:
    if samples.dtype.kind == "f" or samples.itemsize == 1:
        return None
    if page.bitspersample < 8 * samples.itemsize:
        return 2**page.bitspersample - 1
    # Programs also use this tag for the type's limit, and for the brightest pixel.
    stated = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    is_depth = stated & (stated + 1) == 0 and 255 <= stated < 65535
    return stated if is_depth and samples.max() <= stated else None


def write(path: Path, samples: np.ndarray, colours: ColourSpace) -> None:
    import tifffile

    samples, kind = (samples, "rgb") if samples.shape[2] == 3 else (samples[..., 0], "minisblack")
    tifffile.imwrite(path, samples, photometric=kind, iccprofile=colours.profile, metadata=None)
