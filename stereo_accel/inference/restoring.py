"""The tasks that turn a pair of images into a better pair."""

from typing import Any

import torch
from torch import Tensor

from stereo_accel.inference.running import Device, Precision, Runner, WeightsLike
from stereo_accel.inference.views import View, like
from stereo_accel.serialisation import BUNDLED

_FLIPS = ((), (2,), (3,), (2, 3))


class Restorer(Runner):
    ensemble: bool

    def __call__(self, left: View, right: View) -> tuple[Any, Any]:
        pair = self.prepare(left, right)
        flips = _FLIPS if self.ensemble else _FLIPS[:1]
        with self.evaluating():
            total = self._run(pair, flips[0])
            for axes in flips[1:]:
                total += self._run(pair, axes)
        views = self.checked(total).div_(len(flips)).clamp_(0, 1)
        return like(left, views[0]), like(right, views[1])

    def _run(self, pair: tuple[Tensor, Tensor], axes: tuple[int, ...]) -> Tensor:
        """`[2, B, 3, H, W]`, computed on the pair flipped along `axes` and then flipped back."""
        if not axes:
            return torch.stack(self.model(*pair)).float()
        # In a mirror the left camera becomes the right one.
        order = -1 if 3 in axes else 1
        outputs = self.model(*(view.flip(axes) for view in pair[::order]))
        return torch.stack([view.flip(axes) for view in outputs[::order]]).float()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"ensemble": self.ensemble}


class Upscaler(Restorer):
    """`sa.upscale` for many pairs."""

    task, architectures, max_pixels = "upscale", ("NAFSSR",), 16_000_000

    def __init__(
        self,
        weights: WeightsLike = None,
        *,
        scale: int | None = None,
        ensemble: bool = False,
        device: Device = None,
        precision: Precision = "auto",
    ) -> None:
        if weights is None:
            weights = f"nafssr-t-x{4 if scale is None else scale}"
            if weights not in BUNDLED:
                raise ValueError(f"scale must be 2 or 4 with the bundled weights, got {scale}")
        super().__init__(weights, device, precision)
        self.scale: int = self.model.scale
        self.ensemble = ensemble
        if scale not in (None, self.scale):
            raise ValueError(f"scale is {scale}, but {self.source} upscales by {self.scale}")


class Enhancer(Restorer):
    """`sa.enhance` for many pairs."""

    task, architectures, max_pixels = "enhance", ("MarsSQE",), 32_000_000

    def __init__(
        self,
        weights: WeightsLike = None,
        *,
        ensemble: bool = False,
        device: Device = None,
        precision: Precision = "auto",
    ) -> None:
        super().__init__("marssqe-s" if weights is None else weights, device, precision)
        self.ensemble = ensemble
