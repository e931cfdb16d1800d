"""The tasks that turn a pair of images into a better pair."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stereo_accel.inference import own_models, tiling
from stereo_accel.inference.repair import plan_repairs
from stereo_accel.inference.running import Runner, WeightsLike
from stereo_accel.inference.texture import is_grey
from stereo_accel.io.files import PathLike
from stereo_accel.io.images import write_samples
from stereo_accel.io.views import Pair, View, size_of
from stereo_accel.models import NAFSSR, MarsSQE
from stereo_accel.models.marssqe import WIDTHS
from stereo_accel.serialisation import BUNDLED

_FLIPS = ((2,), (3,), (2, 3))
_LOG = logging.getLogger("stereo_accel")

# Maps a tile of each view, and its slice of the batch, to `[2, B, 3, H, W]` results.
TileFunction = Callable[[Tensor, Tensor, slice], Tensor]


class Restorer(Runner):
    """A model from a pair to a pair that is `scale` times as large."""

    scale = 1

    def __init__(self, weights: Any, *, ensemble: bool = False, **options: Any) -> None:
        super().__init__(weights, **options)
        self.ensemble = ensemble

    def __call__(self, left: View | Pair, right: View | None = None) -> tuple[Any, Any]:
        """Both results, each in the form of its view."""
        pair = self.open(left, right)
        batch, _, height, width = pair.left.shape
        size = batch, self.scale * height, self.scale * width
        results = [kind.empty(*size, pair.left.device) for kind in pair.kinds]
        host_bytes = pair.host_bytes + sum(result.nbytes for result in results)
        what = f"{pair.names[0]}, which is {size_of(pair.left)}"
        self.retry_on_oom(partial(self._fill, results, pair), what, host_bytes)
        return pair.kinds[0].like(results[0]), pair.kinds[1].like(results[1])

    def write(self, pair: Pair, targets: Sequence[PathLike]) -> None:
        """Save both results as PNG or TIFF, with their views' channels, bit depth and profile."""
        first, second = (replace(each, container=np.ndarray, dimensions=3) for each in pair.kinds)
        results = self(replace(pair, kinds=(first, second)))
        for target, samples, kind in zip(targets, results, pair.kinds, strict=True):
            write_samples(target, samples, kind.format.colours)

    def _fill(self, results: list[Any], pair: Pair, budget: int) -> None:
        greys = [is_grey(view) for view in (pair.left, pair.right)]
        function = self._tile_function(pair, budget)
        for tile in tiling.progress(tiling.tiles(pair.left.shape, self._footprint(), budget)):
            left, right = (self.on_device(tile.read(view)) for view in (pair.left, pair.right))
            outputs = function(left, right, tile.items)[tile.keep(self.scale)]
            place = tile.write(self.scale)
            for result, kind, grey, view in zip(results, pair.kinds, greys, outputs, strict=True):
                view = view.mean(1, keepdim=True) if grey else view
                if isinstance(result, Tensor):
                    result[tile.items, :, *place] = view.clamp_(0, 1)
                else:
                    result[place] = kind.format.to_samples(view[0])
            del outputs, view

    def _tile_function(self, pair: Pair, budget: int) -> TileFunction:
        return lambda left, right, _: self._forward(left, right)

    def _footprint(self) -> tiling.Footprint:
        """Measured for our models. For others it is a guess, and tiles shrink if it is too low."""
        if isinstance(self.model, NAFSSR):
            settings = self.model.settings
            working, multiple = 50 * settings["width"], 8
            overlap = 16 if settings["blocks"] <= 16 else 32
        elif isinstance(self.model, MarsSQE):
            working, overlap, multiple = 80 * WIDTHS[self.model.settings["size"]], 16, 16
        else:
            working, overlap, multiple = 4000, 64, 32
        if self.precision != "fp32" and self.device.type == "cuda":
            working //= 2
        # Up to four float32 copies of a tile's two results are alive at once.
        return tiling.Footprint(working + 4 * 24 * self.scale**2, overlap, multiple, 256)

    def _forward(self, left: Tensor, right: Tensor) -> Tensor:
        """`[2, B, 3, H, W]`. With `ensemble`, it is the mean over flips of the pair."""
        total = self._outputs(left, right)
        for axes in _FLIPS if self.ensemble else ():
            # In a mirror the left camera becomes the right one.
            mirrored = 3 in axes
            views = (right, left) if mirrored else (left, right)
            outputs = self._outputs(*(view.flip(axes) for view in views))
            total += outputs.flip([0] * mirrored + [axis + 1 for axis in axes])
        return self.check_finite(total.div_(1 + len(_FLIPS)) if self.ensemble else total)

    def _outputs(self, left: Tensor, right: Tensor) -> Tensor:
        with self.evaluating():
            if not isinstance(self.model, NAFSSR | MarsSQE):
                return own_models.views_of(self.model, left, right, self.scale)
            outputs = self.graphed(self.model)(left, right)
        # Channels last, as files and arrays are.
        return torch.stack([view.movedim(1, -1) for view in outputs]).movedim(-1, 2).float()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"ensemble": self.ensemble}


class Upscaler(Restorer):
    """`sa.upscale` for many pairs: it takes the same options, and loads the weights once."""

    task, architectures, max_pixels = "upscale", ("NAFSSR",), 16_000_000

    def __init__(
        self, weights: WeightsLike = None, *, scale: int | None = None, **options: Any
    ) -> None:
        if weights is None:
            weights = f"nafssr-t-x{4 if scale is None else scale}"
            if weights not in BUNDLED:
                raise ValueError(f"scale must be 2 or 4 with the bundled weights, got {scale}")
        super().__init__(weights, **options)
        with self.evaluating():
            blank = self.on_device(torch.zeros(1, 3, 64, 64, dtype=torch.float32))
            self.scale = own_models.scale_of(self.model, blank)
        if scale not in (None, self.scale):
            raise ValueError(f"scale is {scale}, but {self.source} upscales by {self.scale}")


class Enhancer(Restorer):
    """`sa.enhance` for many pairs: it takes the same options, and loads the weights once."""

    task, architectures, max_pixels = "enhance", ("MarsSQE",), 32_000_000

    def __init__(
        self, weights: WeightsLike = None, *, guard: bool | None = None, **options: Any
    ) -> None:
        super().__init__("marssqe-s" if weights is None else weights, **options)
        self.guard = isinstance(self.model, MarsSQE) if guard is None else guard

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"guard": self.guard}

    def _tile_function(self, pair: Pair, budget: int) -> TileFunction:
        if not self.guard:
            return super()._tile_function(pair, budget)

        def trial(left: Tensor, right: Tensor) -> Tensor:
            most = max(int(budget / self._footprint().bytes_per_pixel / left[0, 0].numel()), 1)
            parts = zip(left.split(most), right.split(most), strict=True)
            return torch.cat([self._forward(*map(self.on_device, views)) for views in parts], 1)

        # Under a caller's autocast, the JPEG analysis would lose the precision that it needs.
        with torch.autocast("cpu", enabled=False), torch.autocast(self.device.type, enabled=False):
            repairs = [
                plan_repairs(views, pair.kinds, trial, self.device)
                for views in zip(pair.left, pair.right, strict=True)
            ]
        for name, sides in zip(pair.names, zip(*repairs, strict=True), strict=True):
            if not any(sides):
                _LOG.info("%s has no JPEG damage that the model can repair: left as it is", name)

        def repaired(left: Tensor, right: Tensor, items: slice) -> Tensor:
            views, plans = torch.stack([left, right]), repairs[items]
            if any(map(any, plans)):
                outputs = self._forward(left, right)
                with torch.autocast(self.device.type, enabled=False):
                    for side, item in product(range(2), range(len(left))):
                        if plan := plans[item][side]:
                            views[side, item] = plan.apply(views[side, item], outputs[side, item])
            return views

        return repaired
