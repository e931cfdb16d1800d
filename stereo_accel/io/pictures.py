"""An image's samples as they were stored, and their conversion to and from floats in [0, 1]."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Resizing overshoots [0, 1] a little. Values in [0, 255] or [-1, 1] miss it by far more.
OVERSHOOT = 0.5
# A file's floats may be radiances, whose highlights must not be clipped silently.
_OVERSHOOT_IN_FILES = 0.02
# For each EXIF orientation: whether to swap the axes, and then which of them to reverse.
_TURNS: dict[int, tuple[bool, tuple[int, ...]]] = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


class UnsupportedError(ValueError):
    """A valid file of a kind that is not read. The message completes "FILE is ..."."""


@dataclass(frozen=True)
class Compression:
    """How a JPEG encoder treated a picture.

    The tables hold `[8, 8]` quantisation steps, and `chroma` is None where it is not known. One
    chroma sample covers `subsampling` rows and columns. A block starts at the pixel `origin`.
    """

    luma: np.ndarray
    chroma: np.ndarray | None
    subsampling: tuple[int, int] = (1, 1)
    origin: tuple[int, int] = (0, 0)

    def cropped(self, top: int, left: int) -> "Compression":
        return replace(self, origin=((self.origin[0] - top) % 16, (self.origin[1] - left) % 16))

    def turned(self, swap: bool, flips: tuple[int, ...], size: Sequence[int]) -> "Compression":
        row, column = (size[axis] % 16 if axis in flips else 0 for axis in (0, 1))
        if not swap:
            return replace(self, origin=(row, column))
        chroma = None if self.chroma is None else self.chroma.T
        return Compression(self.luma.T, chroma, self.subsampling[::-1], (row, column))


@dataclass(frozen=True)
class ColourSpace:
    """A file's colour space: an ICC profile, and PNG's own colour chunks."""

    profile: bytes | None = None
    chunks: dict[bytes, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Picture:
    """`samples` are `[H, W, 1 or 3]`. `white` is the full-scale value, if the file states it."""

    samples: np.ndarray
    white: int | None = None
    colours: ColourSpace = field(default_factory=ColourSpace)
    compression: Compression | None = None
    in_file: bool = True
    is_half: bool = False

    def upright(self, orientation: int) -> "Picture":
        if orientation not in _TURNS:
            return self
        swap, flips = _TURNS[orientation]
        samples = np.flip(self.samples.swapaxes(0, 1) if swap else self.samples, flips)
        compression = self.compression and self.compression.turned(swap, flips, samples.shape)
        return replace(self, samples=samples, compression=compression)

    def halves(self, middle: int) -> tuple["Picture", "Picture"]:
        left = replace(self, samples=self.samples[:, :middle], is_half=True)
        compression = self.compression and self.compression.cropped(0, middle)
        return left, replace(left, samples=self.samples[:, middle:], compression=compression)


class Frame(NamedTuple):
    """One picture in a file, as its header describes it. `load` decodes it."""

    height: int
    width: int
    dtype: np.dtype
    load: Callable[[], Picture]


@dataclass(frozen=True)
class SampleFormat:
    """How a picture was stored, so that a result can be stored in the same way."""

    channels: int = 3
    dtype: np.dtype = field(default_factory=lambda: np.dtype(np.uint8))
    white: int = 255
    colours: ColourSpace = field(default_factory=ColourSpace)

    def to_floats(self, samples: np.ndarray) -> Tensor:
        """`[H, W, C]` samples as `[3, H, W]` float32, channels last."""
        image = torch.from_numpy(samples.astype(np.float32, order="C")).div_(self.white)
        return image.permute(2, 0, 1).expand(3, -1, -1)

    def to_samples(self, image: Tensor) -> np.ndarray:
        """`[C, H, W]` floats as `[H, W, channels]` samples, rounded and clipped."""
        image = image.detach().permute(1, 2, 0)
        if self.channels == 1:
            image = image.mean(2, keepdim=True)
        # float32 would round the largest 32-bit integers up, out of their type.
        exact = torch.float64 if self.white > 1 << 24 else torch.float32
        image = image.to(exact).clamp(0, 1).mul_(self.white)
        image = image if self.dtype.kind == "f" else image.round_()
        return image.cpu().numpy().astype(self.dtype, order="C", copy=False)


def formats_of(
    pictures: Sequence[Picture], names: Sequence[str], bits: int | None, peak: int = 0
) -> list[SampleFormat]:
    """How each picture is stored.

    Pictures that declare no bit depth share the smallest one that holds their values and `peak`.
    """
    ranges = [(each.samples.min().item(), each.samples.max().item()) for each in pictures]
    dtypes = [each.samples.dtype.newbyteorder("=") for each in pictures]
    forms = []
    for picture, name, dtype, (low, high) in zip(pictures, names, dtypes, ranges, strict=True):
        highs = (top for other, (_, top) in zip(dtypes, ranges, strict=True) if other == dtype)
        white = choose_white(dtype, max(peak, *highs), bits, picture.white)
        _check_range(name, picture, low, high, white)
        forms.append(SampleFormat(picture.samples.shape[2], dtype, white, picture.colours))
    return forms


def choose_white(dtype: np.dtype, peak: float, bits: int | None, stated: int | None = None) -> int:
    """The full-scale value: by `bits`, as `stated`, or by the depth that holds `peak`."""
    if bits is not None and not 1 <= operator.index(bits) <= 32:
        raise ValueError(f"bits must be from 1 to 32, got {bits}")
    if dtype.kind == "f":
        return 1 if bits is None else 2 ** int(bits) - 1
    if bits is not None:
        white = 2 ** int(bits) - 1
    elif stated is not None:
        white = stated
    else:  # sensors have an even number of bits
        white = 4 ** max((int(peak).bit_length() + 1) // 2, 4) - 1
    return min(white, np.iinfo(dtype).max)


def _check_range(name: str, picture: Picture, low: float, high: float, white: int) -> None:
    floats = picture.samples.dtype.kind == "f"
    slack = floats * white * (_OVERSHOOT_IN_FILES if picture.in_file else OVERSHOOT)
    if -slack <= low <= high <= white + slack:
        return
    if floats and not picture.in_file:
        raise ValueError(f"{name} must hold floats in [0, {white}], got {low:g} to {high:g}")
    if np.isnan(low + high):
        raise ValueError(f"{name} holds NaN: fill in its missing pixels")
    advice = ": scale it, or give its bit depth" if low >= 0 else ""
    raise ValueError(f"{name} holds values from {low:g} to {high:g}, outside 0 to {white}{advice}")
