"""One stereo pair, with whatever ground truth its dataset has."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Scene:
    """Views are RGB floats `[3, H, W]` in [0, 1]. Maps are `[H, W]` and describe the left view."""

    name: str
    left: Tensor
    right: Tensor
    disparity: Tensor | None = None
    """In pixels, NaN where it is unknown."""
    non_occluded: Tensor | None = None
    """True where the right view sees the same point."""
    foreground: Tensor | None = None
    """True on KITTI 2015's moving objects."""
