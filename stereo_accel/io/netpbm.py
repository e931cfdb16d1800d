"""PGM, PPM and PFM. Pillow cuts their colour to 8 bits, and misplaces the start of data."""

import os
import re
from typing import BinaryIO

import numpy as np

from stereo_accel.io.pictures import Frame, Picture

_CHANNELS = {b"P2": 1, b"P3": 3, b"P5": 1, b"P6": 3, b"Pf": 1, b"PF": 3}
SIGNATURES = tuple(_CHANNELS)
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
_HEADER = re.compile(rb"(P.)%b(\d+)%b(\d+)%b([-+.\deE]+)(\s+)" % (_GAP, _GAP, _GAP))
_LONGEST_HEADER = 1 << 16


def frames(file: BinaryIO) -> list[Frame]:
    header = _HEADER.match(file.read(_LONGEST_HEADER))
    if header is None:
        raise ValueError("its header is incomplete")
    kind, width, height, scale = header[1], int(header[2]), int(header[3]), float(header[4])
    floats = kind in (b"Pf", b"PF")
    dtype: np.dtype
    if floats and scale:
        dtype = np.dtype("<f4" if scale < 0 else ">f4")
    elif 1 <= scale <= 65535:
        dtype = np.dtype("u1" if scale < 256 else ">u2")
    else:
        raise ValueError(f"its header gives a scale of {scale:g}")

    def load() -> Picture:
        read = _read_text if kind in (b"P2", b"P3") else _read_binary
        samples = read(file, header, height * width * _CHANNELS[kind], dtype)
        samples = samples.reshape(height, width, -1)
        if floats:
            return Picture(samples[::-1])
        # Most programs write 65535 whatever their data's depth.
        return Picture(samples, None if scale == 65535 else int(scale))

    return [Frame(height, width, dtype.newbyteorder("="), load)]


def _read_text(file: BinaryIO, header: re.Match[bytes], count: int, dtype: np.dtype) -> np.ndarray:
    file.seek(header.end())
    numbers = np.fromstring(re.sub(rb"#[^\r\n]*", b"", file.read()), np.int32, sep=" ")
    if len(numbers) != count or not 0 <= numbers.min() <= numbers.max() <= int(header[4]):
        raise ValueError(f"it should hold {count:,} numbers from 0 to {int(header[4])}")
    return numbers.astype(dtype)


def _read_binary(
    file: BinaryIO, header: re.Match[bytes], count: int, dtype: np.dtype
) -> np.ndarray:
    length = count * dtype.itemsize
    spare = file.seek(0, os.SEEK_END) - header.start(5) - length
    if spare < 1:
        raise ValueError(f"{1 - spare:,} bytes are missing")
    file.seek(header.start(5) + _ending_length(header, spare))
    return np.frombuffer(file.read(length), dtype)


def _ending_length(header: re.Match[bytes], spare: int) -> int:
    """How many whitespace bytes after the header's last number belong to the header.

    The format allows one, but programs write CR LF and trailing spaces, and data can look blank
    too. The file's length settles it: `spare` is how many bytes it has besides the data.
    """
    blanks = header[5]
    line = re.match(rb"[ \t]*\r*\n", blanks)
    if spare <= len(blanks) and blanks[spare - 1 : spare] == b"\n":
        return spare
    if line and line.end() > spare and line[0] in header[0].rstrip():
        raise ValueError("its last bytes are missing")
    return line.end() if line and line.end() <= spare else 1


def encode_pfm(values: np.ndarray) -> bytes:
    """An `[H, W]` map as a little-endian PFM file."""
    return b"Pf\n%d %d\n-1.0\n" % values.shape[::-1] + values[::-1].astype("<f4").tobytes()
