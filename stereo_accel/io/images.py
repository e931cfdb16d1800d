"""Image files as RGB tensors in [0, 1]."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stereo_accel.io import png, tiff
from stereo_accel.io.decoding import frames
from stereo_accel.io.files import PathLike, atomic_write
from stereo_accel.io.pictures import ColourSpace, Picture, SampleFormat, choose_white, formats_of

# Called with a view's name, height and width before it is decoded. It may raise.
SizeCheck = Callable[[str, int, int], None]

# Stereo JPEG and stereo PNG are made for viewing cross-eyed.
_RIGHT_VIEW_FIRST = (".jps", ".pns")
_WRITERS = {".png": png.write, ".tif": tiff.write, ".tiff": tiff.write}


def read_image(path: PathLike, bits: int | None = None) -> Tensor:
    """Read an image as `[3, H, W]` RGB float32 in [0, 1], upright and without its alpha.

    Args:
        path: The file. Its content, not its name, gives its format.
        bits: The data's bit depth, such as 12 for values up to 4095. By default the depth that the
            file declares, or else the smallest of 8, 10, 12, 14 and 16 that holds its values.

    Example:
        >>> sa.io.write_image("ten-bit.png", np.array([[0, 1023]], dtype=np.uint16))
        >>> sa.io.read_image("ten-bit.png")[0]
        tensor([[0., 1.]])
    """
    picture = read_picture(path)
    [form] = formats_of([picture], [str(path)], bits)
    return form.to_floats(picture.samples).clamp(0, 1)


def read_picture(path: PathLike, check: SizeCheck | None = None) -> Picture:
    """A file's main picture: the first frame of an MPO or an animation."""
    with frames(path) as (frame, *others), Path(path).open("rb") as file:
        if others and file.read(4) in tiff.SIGNATURES:
            raise ValueError(
                f"{path} is a stack of {1 + len(others)} pictures, where one is needed"
            )
        if check:
            check(str(path), frame.height, frame.width)
        return frame.load()


def read_both(path: PathLike, check: SizeCheck | None = None) -> tuple[Picture, Picture]:
    """The left and right views in one file: its two frames, or else its two halves."""
    with frames(path) as found:
        if len(found) > 2:
            raise ValueError(f"{path} holds {len(found)} views: save the two that you want")
        if check:
            # Which side is halved depends on an orientation that may follow the pixels.
            short, long = sorted(found[0][:2])
            halved = (short, long // 2) if found[0].width == long else (long // 2, short)
            check(f"each view in {path}", *(found[0][:2] if len(found) == 2 else halved))
        pictures = [frame.load() for frame in found]
    if len(pictures) == 2:
        return pictures[0], pictures[1]
    halves = pictures[0].halves(middle_of(str(path), pictures[0].samples.shape[1]))
    return halves[::-1] if Path(path).suffix.lower() in _RIGHT_VIEW_FIRST else halves


def middle_of(name: str, width: int) -> int:
    """Where the right view starts in a side-by-side image."""
    if width % 2:
        raise ValueError(
            f"{name} is {width} pixels wide, so it is not two views side by side: "
            "give the right view too"
        )
    return width // 2


def peak_sample(paths: Iterable[PathLike]) -> int:
    """The largest sample in those files whose bit depth has to be inferred from their values."""
    peak = 0
    for path in paths:
        # A damaged file is reported when it is read for use.
        with suppress(ValueError, OSError), frames(path) as found:
            deep = (each for each in found if each.dtype.kind in "iu" and each.dtype.itemsize > 1)
            for picture in (each.load() for each in deep):
                peak = max(peak, 0 if picture.white else picture.samples.max().item())
    return peak


def to_uint8(image: Tensor) -> np.ndarray:
    """`[3, H, W]` floats in [0, 1] as the `[H, W, 3]` bytes that a file would hold."""
    return SampleFormat().to_samples(image)


def write_image(path: PathLike, image: Tensor | np.ndarray, bits: int | None = None) -> None:
    """Save an image atomically, in the format of `path`'s suffix.

    Args:
        path: The file. More than 8 bits need `.png` or `.tif`.
        image: A tensor of `[C, H, W]` or `[H, W]`, or an array of `[H, W, C]` or `[H, W]`, with C
            of 1 or 3. uint8 and uint16 are stored as they are; floats are clipped to [0, 1].
        bits: The depth to give floats, 8 by default. 12 stores values up to 4095 in 16 bits.

    Example:
        >>> sa.io.write_image("grey.png", torch.rand(1, 4, 6), bits=16)
        >>> sa.io.read_image("grey.png").shape
        torch.Size([3, 4, 6])
    """
    write_samples(path, _as_samples(path, image, bits), ColourSpace())


def write_samples(path: PathLike, samples: np.ndarray, colours: ColourSpace) -> None:
    """Save `[H, W, 1 or 3]` samples unchanged."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS and samples.dtype != np.uint8:
        raise ValueError(f"{path} must end in .png or .tif to hold more than 8 bits")
    with atomic_write(path) as temporary:
        if suffix in _WRITERS:
            _WRITERS[suffix](temporary, np.ascontiguousarray(samples), colours)
        else:
            Image.fromarray(samples if samples.shape[2] == 3 else samples[..., 0]).save(temporary)


def _as_samples(path: PathLike, image: Tensor | np.ndarray, bits: int | None) -> np.ndarray:
    if isinstance(image, Tensor):
        layout, planes = "a tensor of [C, H, W]", image[None] if image.dim() == 2 else image
    else:
        layout, planes = "an array of [H, W, C]", as_tensor(np.atleast_3d(image)).movedim(-1, 0)
    if image.ndim not in (2, 3) or len(planes) not in (1, 3) or not planes.numel():
        raise ValueError(f"image must be {layout} with C of 1 or 3, got {list(image.shape)}")
    if planes.dtype in (torch.uint8, torch.uint16):
        return planes.permute(1, 2, 0).cpu().numpy()
    if not planes.is_floating_point():
        raise ValueError(f"image must hold uint8, uint16 or floats, got {image.dtype}")
    if not np.isfinite([bound.item() for bound in planes.aminmax()]).all():
        raise ValueError(f"{path} was not written: the image holds NaN or infinite values")
    dtype = np.dtype(np.uint8 if bits is None or bits <= 8 else np.uint16)
    return SampleFormat(len(planes), dtype, choose_white(dtype, 0, bits)).to_samples(planes)


def as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """A tensor as it is, or a copy of an array, whatever its strides and byte order."""
    if isinstance(values, Tensor):
        return values
    values = np.asarray(values)
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
