"""The task that turns a pair of images into a disparity map."""

import functools
import operator
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.inference import own_models, preprocessing, readout, tiling
from stereo_accel.inference.confidence import TRUSTED, Confidence
from stereo_accel.inference.pair_check import CoarseSearch, check_pair, find_span
from stereo_accel.inference.running import MAX_SIDE, Runner, WeightsLike
from stereo_accel.inference.search_range import PADDING, DisparitySpan
from stereo_accel.inference.triangulation import calibration_for, triangulate
from stereo_accel.io.calibration import Calibration
from stereo_accel.io.files import PathLike
from stereo_accel.io.point_clouds import write_point_cloud
from stereo_accel.io.views import Pair, View, size_of
from stereo_accel.kernels.runtime.precision import without_autocast
from stereo_accel.kernels.runtime.private import has_hooks
from stereo_accel.models.disparity.features import FeatureExtractor
from stereo_accel.models.disparity.network import CostVolumeNetwork
from stereo_accel.nn.stock import is_plain
from stereo_accel.serialisation import BUNDLED

# Limits on the disparities, so that the smallest tile fits in memory, and on pixels times those.
MAX_LEVELS, MAX_CANDIDATES = 2048, 25_000_000_000
# The whole pair is moved to the GPU only if this many bytes per pixel are free.
_BYTES_TO_MOVE = 400
# A guess at the memory that a user's network needs. The tiles shrink if it is too low.
_OWN_MODEL = tiling.Footprint(bytes_per_pixel=2000, overlap=96)


class MosaicWarning(UserWarning):
    """A pair's views are raw Bayer mosaics, and were matched by their luminance."""


class RangeWarning(UserWarning):
    """A pair has disparities outside the range that is searched."""


class AlignmentWarning(UserWarning):
    """A pair's rows did not line up, and one view's were moved."""


class SwapWarning(UserWarning):
    """A pair's views look as if left and right were swapped."""


class Match(NamedTuple):
    """All that `Matcher.estimate` finds. The maps are `[H, W]`, or `[B, H, W]` for a batch.

    Attributes:
        disparity: In pixels, with a value everywhere.
        confidence: From 0 to 1.
        mask: Where the confidence is at least a half, and the disparity can be trusted.
        range: The disparities that were searched, or None if that is up to a model of your own.
    """

    disparity: Any
    confidence: Any
    mask: Any
    range: range | None


class Matcher(Runner):
    """`sa.disparity` for many pairs: it takes the same options, and loads the weights once."""

    task, architectures, max_pixels, min_side = "disparity", ("SLEDNet", "PSMNet"), 16_000_000, 32

    def __init__(
        self,
        weights: WeightsLike = None,
        *,
        min_disparity: int | None = None,
        max_disparity: int | None = None,
        align: bool = True,
        **options: Any,
    ) -> None:
        self._given = (
            _integer("min_disparity", min_disparity),
            _integer("max_disparity", max_disparity),
        )
        super().__init__("sled-net" if weights is None else weights, **options)
        self.align = align
        self._search, self._confidence = CoarseSearch(), Confidence()
        self._reader = readout.PeakReader(self.model)
        self.range: range | None = None
        if _is_ours(self.model):
            self.range = self._with_given(range(self.model.min_disparity, self.model.max_disparity))
        elif max_disparity is not None:
            self.range = self._with_given(range(0))
        if self.range is not None and not self.range:
            raise ValueError(
                f"max_disparity ({self.range.stop}) must exceed min_disparity ({self.range.start})"
            )

    def __call__(self, left: View | Pair, right: View | None = None, view: str = "left") -> Any:
        """The `[H, W]` disparity of the left or right `view`, as an array if it was one."""
        return self.estimate(left, right, view).disparity

    def estimate(self, left: View | Pair, right: View | None = None, view: str = "left") -> Match:
        """The disparity of the left or right `view`, with its confidence and its mask."""
        pair = self.open(left, right)
        found = self._estimate(pair, view)
        disparity, confidence, mask = map(pair.like, found[:3])
        return Match(disparity, confidence, mask, found.range)

    def _estimate(self, pair: Pair, view: str) -> Match:
        """`estimate`, with `[B, H, W]` tensors whatever the views were."""
        if view not in ("left", "right"):
            raise ValueError(f"view must be left or right, got {view!r}")
        left, right, names = pair.left, pair.right, pair.names
        if view == "right":  # in a mirror, it is the left view
            left, right, names = right.flip(-1), left.flip(-1), names[::-1]
        with torch.no_grad(), without_autocast(left):
            left, right, border = self._preprocess(left, right, names)
            left, right, spans, shared = self._check_pairs(left, right, border, names)
            wanted = self._cover([span for span in spans if span], pair.names)
            host_bytes = pair.host_bytes + 2 * left.nbytes * (left.is_cpu and left is not pair.left)
            found = self._run(left, right, wanted, spans, pair.names[0], host_bytes)
            if self.range is None:
                _check_max_disparity(found[0], spans, pair.names[0])
            if border is not None:
                found[1].masked_fill_(border.to(found.device), 0)
            for index, pixels in shared.items():
                found[1, index] *= pixels[0]
            length = len(wanted) if wanted else MAX_SIDE
            maps = found[0].clone(), self.graphed(self._confidence)(left, right, found, length)
        disparity, confidence = (each.flip(-1) if view == "right" else each for each in maps)
        return Match(disparity, confidence, confidence >= TRUSTED, self.range and wanted)

    def depth(
        self,
        left: View | Pair,
        right: View | None,
        calibration: Calibration | PathLike,
        ply: PathLike | None = None,
    ) -> Any:
        """The left view's `[H, W]` depth, NaN where it is not trusted. See `sa.depth`."""
        pair = self.open(left, right)
        if ply is not None and len(pair.left) > 1:
            raise ValueError(
                f"a PLY file holds one pair's points, and this is {size_of(pair.left)}"
            )
        if ply is not None and Path(ply).suffix.lower() != ".ply":
            raise ValueError(f"ply must end in .ply, got {ply}")
        calibration = calibration_for(pair, calibration)
        found = self._estimate(pair, "left")
        depth = triangulate(found.disparity, found.mask, calibration, pair.names)
        if ply is not None:
            write_point_cloud(ply, depth[0], pair.left[0], calibration)
        return pair.like(depth)

    def match(self, left: Tensor, right: Tensor, wanted: range | None) -> Tensor:
        """The `[B, H, W]` disparity of prepared views within `wanted`, with no preprocessing."""
        pairs = zip(left.split(1), right.split(1), strict=True)
        measurable = _is_ours(self.model) and min(left.shape[2:]) >= self.min_side
        spans = [find_span(*pair) if measurable else None for pair in pairs]
        return self._run(left, right, wanted, spans, "left", 2 * left.nbytes)[0]

    def _with_given(self, wanted: range) -> range:
        start, stop = self._given
        start = wanted.start if start is None else start
        if stop is None:
            stop = wanted.stop if wanted.stop > start else start + len(wanted)
        return range(start, stop)

    def _preprocess(
        self, left: Tensor, right: Tensor, names: tuple[str, str]
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The views as they are to be matched, and the mask of the left one's border."""
        if preprocessing.is_mosaic(left) or preprocessing.is_mosaic(right):
            _warn(
                f"{names[0]} and {names[1]} look like raw Bayer mosaics, so they were matched by "
                "their luminance: demosaic them to match in colour",
                MosaicWarning,
            )
            left, right = map(preprocessing.luminance_of_mosaic, (left, right))
        (left, border), (right, _) = map(preprocessing.without_borders, (left, right))
        if self.source in BUNDLED:  # other weights may have been trained on dim views
            left, right = preprocessing.stretch_contrast(left, right)
        needed = _BYTES_TO_MOVE * left[:, 0].numel()
        if self.device.type != "cpu" and needed < tiling.memory_budget(self.device):
            left, right = self.on_device(left), self.on_device(right)
        return left, right, border

    def _check_pairs(
        self, left: Tensor, right: Tensor, border: Tensor | None, names: tuple[str, str]
    ) -> tuple[Tensor, Tensor, list[DisparitySpan | None], dict[int, Tensor]]:
        """The aligned views, each pair's disparity span, and realigned pairs' overlap masks."""
        search = self.graphed(self._search)
        borders = [None] * len(left) if border is None else border
        pairs = zip(left.split(1), right.split(1), borders, strict=True)
        checked = [check_pair(a, b, names, search, self.align, mask) for a, b, mask in pairs]
        if moved := [each.offsets for each in checked if each.offsets]:
            left = torch.cat([each.left for each in checked])
            right = torch.cat([each.right for each in checked])
            largest = max(each.largest for each in moved)
            residual = max(each.residual for each in moved)
            _warn(
                f"moved the rows of {names[1]} by up to {largest:.1f} px to line up with "
                f"{names[0]}, which leaves them {residual:.1f} px apart. Metric depth needs "
                "rectified views",
                AlignmentWarning,
            )
        shared = {at: each.shared for at, each in enumerate(checked) if each.shared is not None}
        return left, right, [each.span for each in checked], shared

    def _cover(self, spans: list[DisparitySpan], names: tuple[str, str]) -> range | None:
        """The range that covers every pair. A limit that the user gave is never changed."""
        if any(span.looks_swapped for span in spans):
            _warn(
                f"{names[0]} and {names[1]} look swapped, since near things seem far: "
                "give the left camera's view first",
                SwapWarning,
            )
        needed = least = self.range or self._with_given(range(MAX_SIDE))
        for span in spans:
            needed = span.covering(needed)
        wanted = self._with_given(needed)
        if missed := next((span for span in spans if span.exceeds(wanted)), None):
            _warn(
                f"{names[0]} seems to need disparities from {missed.low:.0f} to {missed.high:.0f}, "
                f"and only {wanted.start} to {wanted.stop} are searched: widen the range",
                RangeWarning,
            )
        unbounded = self.range is None and self._given == (None, None) and wanted == least
        return None if unbounded else wanted

    def _run(
        self,
        left: Tensor,
        right: Tensor,
        wanted: range | None,
        spans: list[DisparitySpan | None],
        name: str,
        host_bytes: int,
    ) -> Tensor:
        """`[2, B, H, W]` on the views' device: the disparity, and the model's probability of it."""
        model, footprint, searched = self.model, _OWN_MODEL, None
        what = f"{name}, which is {size_of(left)}"
        if _is_ours(model):
            wanted = wanted or range(model.min_disparity, model.max_disparity)
            _check_cost_volume_size(left, wanted, name)
            searched = _searched(model, wanted, spans)
            halved = self.device.type != "cpu" and self.precision != "fp32"
            footprint = readout.footprint(model, searched, halved)
            what += f" with {len(wanted)} disparities"
        # Reading the costs bypasses `forward`, so a hook on it would not run.
        reads_costs = searched and not has_hooks(model)
        if not reads_costs:
            footprint = footprint._replace(column_overlap=None)

        def in_tiles(budget: int) -> Tensor:
            @functools.lru_cache(1)
            def whole_features(item: int) -> Tensor:
                views = (self.on_device(view[item, None]) for view in (left, right))
                return torch.cat([readout.pyramid_features(model, view, budget) for view in views])

            found = left.new_empty(2, len(left), *left.shape[2:])
            for tile in tiling.progress(tiling.tiles(left.shape, footprint, budget)):
                views = [self.on_device(v[tile.items, :, tile.rows.read]) for v in (left, right)]
                if reads_costs:
                    columns, features = range(left.shape[3])[tile.columns.read], None
                    # A pooling pyramid depends on the whole view, so it cannot run on a tile.
                    if tile.read(left).shape[2:] != left.shape[2:] and _has_pyramid(model):
                        rows = readout.feature_rows(model, tile.rows.read, left.shape[2])
                        features = whole_features(tile.items.start)[:, :, rows]
                    part = self.graphed(self._reader)(*views, wanted, searched, columns, features)
                else:
                    part = self._forward(views[0], views[1], wanted, searched)
                found[:, tile.items, *tile.write()] = part[tile.keep()]
            return found

        with self.evaluating():
            return self.check_finite(self.retry_on_oom(in_tiles, what, host_bytes))

    def _forward(
        self, left: Tensor, right: Tensor, wanted: range | None, searched: range | None
    ) -> Tensor:
        """The map from the model's own `forward`, with a probability of 1."""
        if searched:
            found = self.model(left, right, searched)
        else:
            # A user's model searches from 0, so for negative disparities the views are slid apart.
            slide = -min(wanted.start, 0) if wanted else 0
            left = F.pad(left, (slide, 0, 0, 0), "replicate")
            right = F.pad(right, (0, slide, 0, 0), "replicate")
            found = own_models.disparity_of(self.model, left, right)[..., slide:] - slide
        if wanted:
            found = found.clamp(wanted.start, wanted.stop - 1)
        return torch.stack([found, torch.ones_like(found)])


def _is_ours(model: torch.nn.Module) -> bool:
    """Whether `model` is one of our networks, with its `forward` unchanged."""
    return getattr(model.forward, "__func__", None) is CostVolumeNetwork.forward


def _has_pyramid(network: CostVolumeNetwork) -> bool:
    return is_plain(network.feature_extraction, FeatureExtractor) and network.pyramid


def _searched(
    network: CostVolumeNetwork, wanted: range, spans: list[DisparitySpan | None]
) -> range:
    """`wanted`, padded at each end that a pair comes close to, in whole cost-volume levels."""
    both = range(wanted.start - PADDING, wanted.stop + PADDING)
    needs = [span.padded(wanted) if span else both for span in spans]
    whole = network.levels(range(min(r.start for r in needs), max(r.stop for r in needs)))
    return range(whole.start * network.stride, whole.stop * network.stride)


def _check_cost_volume_size(left: Tensor, wanted: range, name: str) -> None:
    if len(wanted) > MAX_LEVELS or left[0, 0].numel() * len(wanted) > MAX_CANDIDATES:
        raise ValueError(
            f"{name} is {size_of(left)} with {len(wanted):,} disparities, and there may be at most "
            f"{MAX_LEVELS:,}, and {MAX_CANDIDATES:,} pixels times disparities: shrink the pair or "
            "the range"
        )


def _check_max_disparity(disparity: Tensor, spans: list[DisparitySpan | None], name: str) -> None:
    """Warn if a user's model, whose range is unknown, found no disparity as large as needed."""
    reached = disparity.max().item()
    nearest = max(filter(None, spans), key=lambda span: span.high, default=None)
    if nearest and reached < nearest.high - 0.2 * abs(nearest.high) - 2 * nearest.shrink:
        _warn(
            f"{name} seems to need disparities up to {nearest.high:.0f}, and the given model found "
            f"none over {reached:.0f}: widen its range, or shrink the pair",
            RangeWarning,
        )


def _integer(name: str, value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def _warn(message: str, kind: type[Warning]) -> None:
    warnings.warn(message, kind, stacklevel=2)
