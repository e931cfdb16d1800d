"""The PNG metadata that Pillow and imagecodecs leave out: significant bits and colour space."""

import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL.PngImagePlugin import putchunk

from stereo_accel.io.pictures import ColourSpace

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOUR_CHUNKS = (b"cHRM", b"cICP", b"gAMA", b"sRGB")
_END_OF_HEADER = 33


def header_chunks(file: BinaryIO) -> dict[bytes, bytes]:
    """The chunks that say what the samples mean."""
    chunks: dict[bytes, bytes] = {}
    file.seek(len(SIGNATURE))
    while True:
        length, name = struct.unpack(">I4s", file.read(8))
        if name == b"IDAT":
            return chunks
        end = file.tell() + length + 4
        if name in (b"IHDR", b"sBIT", *COLOUR_CHUNKS):
            chunks[name] = file.read(length)
        file.seek(end)


def declared_white(chunks: dict[bytes, bytes], samples: np.ndarray) -> int | None:
    """By the standard, significant bits are the high ones. Many cameras fill the low ones."""
    if b"sBIT" not in chunks:
        return None
    bits = min(max(chunks[b"sBIT"][: samples.shape[2]]), 16)
    scaled_up = samples.max() >= 2**bits or not (samples % 2 ** (16 - bits)).any()
    return 65535 if scaled_up else 2**bits - 1


def write(path: Path, samples: np.ndarray, colours: ColourSpace) -> None:
    import imagecodecs

    # A photograph has few long repeats, so searching for them is not worth the time.
    encoded = memoryview(imagecodecs.png_encode(samples, strategy=zlib.Z_RLE))
    with path.open("wb") as file:
        file.write(encoded[:_END_OF_HEADER])
        for name, content in colours.chunks.items():
            putchunk(file, name, content)
        if colours.profile:
            putchunk(file, b"iCCP", b"ICC profile\0\0", zlib.compress(colours.profile))
        file.write(encoded[_END_OF_HEADER:])
