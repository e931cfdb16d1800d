"""Converts a pair of files, images, arrays or tensors to RGB float batches, and results back."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stereo_accel.io import images
from stereo_accel.io.decoding import from_pillow
from stereo_accel.io.files import PathLike
from stereo_accel.io.pictures import Compression, Picture, SampleFormat, formats_of

View = PathLike | Image.Image | np.ndarray | Tensor

_INTEGERS: dict[torch.dtype, np.dtype] = {
    torch.uint8: np.dtype(np.uint8),
    torch.uint16: np.dtype(np.uint16),
}


@dataclass(frozen=True)
class InputFormat:
    """How a view was given: its storage, and the type and rank of its array or tensor, if any."""

    format: SampleFormat
    compression: Compression | None
    container: type[np.ndarray] | type[Tensor] | None
    dimensions: int

    def empty(self, batch: int, height: int, width: int, device: torch.device) -> Any:
        """An empty result: `[H, W, C]` samples if the view was an array, else `[B, C, H, W]`."""
        if self.container is np.ndarray:
            return np.empty((height, width, self.format.channels), self.format.dtype)
        channels = self.format.channels if self.container else 3
        return torch.empty(batch, channels, height, width, dtype=torch.float32, device=device)

    def like(self, result: Any) -> Any:
        """A result that was made by `empty`, with as many dimensions as the view had."""
        if self.container is np.ndarray:
            return result if self.dimensions == 3 else result[..., 0]
        return result[(0,) * (4 - self.dimensions)]


@dataclass(frozen=True)
class Pair:
    """Two `[B, 3, H, W]` float32 batches in [0, 1], on the CPU unless they came from elsewhere."""

    left: Tensor
    right: Tensor
    names: tuple[str, str]
    kinds: tuple[InputFormat, InputFormat]

    def like(self, maps: Tensor) -> Any:
        """`[B, H, W]` maps as an array or a tensor, batched or not, as the left view was."""
        kind = self.kinds[0]
        if kind.container is np.ndarray:
            return maps[0].cpu().numpy()
        return (maps if kind.dimensions == 4 else maps[0]).to(self.left.device)

    @property
    def host_bytes(self) -> int:
        views = self.left, self.right
        return sum(v.nbytes // (1 if v.stride(1) else 3) for v in views if v.is_cpu)


def read_pair(
    left: PathLike, right: PathLike | None = None, bits: int | None = None
) -> tuple[Tensor, Tensor]:
    """Read two views of equal size as `read_image` does, on one scale of brightness.

    Args:
        left: The left view's file, or one that holds both: an MPO, a TIFF of two pages or a
            side-by-side image. Halves of at least 32x32 that do not match are refused.
        right: The right view's file, unless `left` holds both.
        bits: As for `read_image`. If it is inferred, both views' values count.

    Example:
        >>> sa.io.write_image("side-by-side.png", torch.rand(3, 4, 12))
        >>> left, right = sa.io.read_pair("side-by-side.png")
        >>> right.shape
        torch.Size([3, 4, 6])
    """
    pair = open_pair(left, right, bits, lambda *_: None, compare_from=32)
    return pair.left[0].clamp(0, 1), pair.right[0].clamp(0, 1)


def open_pair(
    left: View,
    right: View | None,
    bits: int | None,
    check: images.SizeCheck,
    peak: int = 0,
    compare_from: int = 0,
) -> Pair:
    """Both views, from `left` alone if there is no `right`. `check` sees sizes before decoding.

    An inferred bit depth is large enough for the sample value `peak` too. The halves of one image
    must match, unless their shorter side is under `compare_from`.
    """
    if right is None:
        whole = name_of(left, "the image")
        names, given = (f"{whole} (left view)", f"{whole} (right view)"), (left, left)
        stored = _load_both(left, check)
    else:
        names, given = (name_of(left, "left"), name_of(right, "right")), (left, right)
        stored = [_load(view, name, check) for view, name in zip(given, names, strict=True)]
    pictures = [each if isinstance(each, Picture) else _extremes(each) for each in stored]
    views, kinds = [], []
    formats = formats_of(pictures, names, bits, peak)
    for view, each, form in zip(given, stored, formats, strict=True):
        if isinstance(each, Picture):
            views.append(form.to_floats(each.samples)[None])
        else:
            floats = each.detach().float()
            views.append((floats if form.white == 1 else floats / form.white).expand(-1, 3, -1, -1))
        container = next((kind for kind in (np.ndarray, Tensor) if isinstance(view, kind)), None)
        compression = each.compression if isinstance(each, Picture) else None
        kinds.append(InputFormat(form, compression, container, getattr(view, "ndim", 3)))
    if (first := size_of(views[0])) != (second := size_of(views[1])):
        raise ValueError(f"the views differ in size: {names[0]} is {first}, {names[1]} is {second}")
    halved = right is None and (isinstance(stored[0], Tensor) or stored[0].is_half)
    if halved and min(views[0].shape[2:]) >= compare_from:
        from stereo_accel.inference.pair_check import halves_match  # that package imports this one

        if not halves_match(views[0][:1], views[1][:1]):
            raise ValueError(
                f"{whole} does not hold two views of one scene, as its halves do not match: "
                "give the left and right views separately"
            )
    return Pair(views[0], views[1].to(views[0].device), names, (kinds[0], kinds[1]))


def name_of(view: object, otherwise: str) -> str:
    return os.fspath(view) if isinstance(view, str | os.PathLike) else otherwise


def size_of(batch: Tensor) -> str:
    size = f"{batch.shape[3]}x{batch.shape[2]}"
    return size if len(batch) == 1 else f"a batch of {len(batch)} at {size}"


def _load(view: View, name: str, check: images.SizeCheck) -> Picture | Tensor:
    """A picture, or for a tensor a `[B, 1 or 3, H, W]` view of it."""
    if isinstance(view, str | os.PathLike):
        return images.read_picture(view, check)
    if isinstance(view, Image.Image):
        check(name, view.height, view.width)
        # It may have been edited since it was opened, so its JPEG tables prove nothing.
        return replace(from_pillow(view), compression=None)
    if isinstance(view, np.ndarray):
        layout = "an array of [H, W] or [H, W, C]"
        batch: Any = np.moveaxis(np.atleast_3d(view), -1, 0)[None] if view.ndim in (2, 3) else None
        known = view.dtype.kind == "f" or view.dtype.newbyteorder("=") in _INTEGERS.values()
    elif isinstance(view, Tensor):
        layout = "a tensor of [H, W], [C, H, W] or [B, C, H, W]"
        batch = view[(None,) * (4 - view.dim())] if view.dim() in (2, 3, 4) else None
        known = view.is_floating_point() or view.dtype in _INTEGERS
    else:
        raise TypeError(f"{name} must be a path, image, array or tensor, got {type(view).__name__}")
    if batch is None or batch.shape[1] not in (1, 3, 4) or 0 in batch.shape:
        raise ValueError(f"{name} must be {layout} with C of 1, 3 or 4, got {list(view.shape)}")
    if not known:
        raise TypeError(f"{name} must hold uint8, uint16 or floats, got {view.dtype}")
    check(name, *batch.shape[2:])
    if isinstance(view, Tensor):
        return batch[:, :3]
    return Picture(np.moveaxis(batch[0, :3], 0, -1), in_file=False)


def _load_both(view: View, check: images.SizeCheck) -> Sequence[Picture | Tensor]:
    if isinstance(view, str | os.PathLike):
        return images.read_both(view, check)
    if isinstance(view, Image.Image) and getattr(view, "n_frames", 1) > 1:
        raise ValueError("the image has several frames: give its path, or give two of its frames")

    def check_half(name: str, height: int, width: int) -> None:
        check(f"each half of {name}", height, width // 2)

    both = _load(view, "the image", check_half)
    if isinstance(both, Tensor):
        return both.split(images.middle_of("the image", both.shape[3]), 3)
    return both.halves(images.middle_of("the image", both.samples.shape[1]))


def _extremes(batch: Tensor) -> Picture:
    """A tensor's range is checked by its extremes, so that only two values leave its device."""
    values = batch.detach() if batch.is_floating_point() else batch.int()
    ends = torch.stack([values.min(), values.max()]).float().cpu().numpy()
    ends = ends.astype(_INTEGERS.get(batch.dtype, np.dtype(np.float32)))
    return Picture(np.broadcast_to(ends[:, None, None], (2, 1, batch.shape[1])), in_file=False)
