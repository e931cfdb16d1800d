"""Argument checks whose errors name the argument and its value."""

from numbers import Integral

from torch import Tensor


def check_rank(layout: str, **tensors: Tensor) -> None:
    """Each tensor is floating point, with one dimension per letter of `layout`, such as "BCHW"."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dim() != len(layout):
            raise ValueError(f"{name} must be [{', '.join(layout)}], got {list(tensor.shape)}")
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must be floating point, got {tensor.dtype}")


def check_alike(*, channels: bool = True, dtype: bool = True, **tensors: Tensor) -> None:
    """The tensors share a device and a shape; `channels` and `dtype` say if those must match."""
    (first_name, first), *others = tensors.items()
    for name, other in others:
        pair = f"{first_name} and {name}"
        same_size = first.shape[0] == other.shape[0] and first.shape[2:] == other.shape[2:]
        if not same_size or (channels and first.shape[1] != other.shape[1]):
            raise ValueError(f"{pair} differ in size: {list(first.shape)} and {list(other.shape)}")
        if first.device != other.device:
            raise ValueError(f"{pair} are on different devices: {first.device} and {other.device}")
        if dtype and first.dtype != other.dtype:
            raise TypeError(f"{pair} differ in dtype: {first.dtype} and {other.dtype}")


def check_channels(channels: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape[1] != channels:
            raise ValueError(f"{name} must have {channels} channels, got {list(tensor.shape)}")


def check_views(left: Tensor, right: Tensor, channels: int) -> None:
    """`left` and `right` are a stereo pair of `[B, channels, H, W]` tensors."""
    check_rank("BCHW", left=left, right=right)
    check_alike(left=left, right=right)
    check_channels(channels, left=left)


def check_positive(**values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, (int, Integral)) or value < 1:
            raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_heads(channels: int, heads: int) -> None:
    check_positive(channels=channels, heads=heads)
    if channels % heads:
        raise ValueError(f"heads={heads} must divide the {channels} channels")


def disparity_range(disparities: int | range) -> range:
    """The non-empty range that a count or a range stands for."""
    if not isinstance(disparities, int | range | Integral):
        raise TypeError(f"disparities must be a count or a range, got {disparities!r}")
    levels = disparities if isinstance(disparities, range) else range(disparities)
    if (levels.stop - levels.start) * levels.step <= 0:
        raise ValueError(f"disparities must not be empty, got {disparities!r}")
    return levels
