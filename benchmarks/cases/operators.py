"""`sa.ops` and the consistency loss. Training is a forward and a backward pass."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import stereo_accel as sa
from benchmarks.case import Case, Inputs, shapes
from benchmarks.rivals import plain, stock
from benchmarks.rivals.attention import (
    along_rows,
    band_mask,
    both_ways,
    both_ways_sharing_scores,
    in_patches,
)
from benchmarks.rivals.stock import compiled

LEVELS, FACTOR, RADIUS = 48, 4, 4


def operator(
    name: str,
    ours: Callable,
    inputs: Callable[[Inputs], list[Tensor]],
    obvious: Callable,
    rivals: Mapping[str, Callable],
    sizes: str,
    small: str = "",
    **options: Any,
) -> Case:
    return Case(
        name,
        "operator",
        subject=lambda shape: ours,
        inputs=inputs,
        plain=lambda _: obvious,
        stock={label: lambda _, rival=rival: rival for label, rival in rivals.items()},
        forward=shapes(sizes),
        training=shapes(sizes),
        small=shapes(small),
        **options,
    )


def features(channels: int, count: int) -> Callable[[Inputs], list[Tensor]]:
    return lambda draw: draw.features(channels, count)


def _quarter(view: Tensor) -> range:
    return range(max(view.shape[3] // 4, 1))


def _banded(attend: Callable, make_mask: Callable) -> Callable:
    """Both directions within a quarter of the width. Masks are made once, outside the timing."""
    attend_both_ways = compiled(partial(both_ways, attend))

    def call(*views: Tensor) -> tuple[Tensor, Tensor]:
        band, width, device = _quarter(views[0]), views[0].shape[3], views[0].device
        masks = [(make_mask(width, each, device),) for each in (band, range(-band[-1], 1))]
        return attend_both_ways(*views, masks=masks)

    return call


def _banded_plainly(*views: Tensor) -> tuple[Tensor, Tensor]:
    mask = band_mask(views[0].shape[3], _quarter(views[0]), views[0].device)
    return both_ways_sharing_scores(*views, mask=mask)


def _attention() -> Iterator[Case]:
    for channels, sizes, small in (
        (48, "1x94x311", ""),
        (64, "32x30x90 1x270x480", "1x24x256"),
        (128, "8x30x90 1x540x960", ""),
    ):
        rivals = {
            "SDPA": partial(both_ways, stock.attend),
            "matmul": compiled(both_ways_sharing_scores),
        }
        shared = {"inputs": features(channels, 4), "sizes": sizes, "small": small}
        yield operator(
            f"stereo_attention_C{channels}",
            sa.ops.stereo_attention,
            obvious=both_ways_sharing_scores,
            rivals=rivals,
            **shared,
        )
        yield operator(
            f"stereo_attention_band_C{channels}",
            lambda *views: sa.ops.stereo_attention(*views, disparities=_quarter(views[0])),
            obvious=_banded_plainly,
            rivals={
                "FlexAttention": _banded(stock.flex_attend, stock.band_blocks),
                "masked_SDPA": _banded(stock.attend, cache(band_mask)),
            },
            **shared | {"sizes": sizes.removeprefix("32x30x90").removeprefix("8x30x90")},
        )
    yield operator(
        "epipolar_attention_C64",
        sa.ops.epipolar_attention,
        features(64, 3),
        partial(along_rows, plain.attend),
        {"SDPA": partial(along_rows, stock.attend)},
        "32x30x90 1x270x480",
        "1x24x256",
    )
    for channels, sizes, small in (64, "8x256x256", "1x64x96"), (32, "2x1200x1648", ""):
        yield operator(
            f"patch_attention_C{channels}",
            sa.ops.patch_attention,
            features(channels, 3),
            partial(in_patches, plain.attend),
            {"SDPA": compiled(partial(in_patches, stock.attend))},
            sizes,
            small,
        )
    yield operator(
        "stereo_consistency_C64",
        lambda *tensors: sa.losses.stereo_consistency(*tensors).total,
        lambda draw: draw.features(64, 2) + draw.images(),
        plain.stereo_consistency,
        {},  # stock PyTorch cannot label connected regions
        "8x30x90",
        "2x30x90",
    )


def _convolved(volume: Callable, left: Tensor, right: Tensor, weight: Tensor) -> Tensor:
    return F.conv3d(volume(left, right, LEVELS), weight, padding=1)


def _volume_inputs(draw: Inputs) -> list[Tensor]:
    weight = draw.tensor(32, 3, 3, 3, 64, scale=0.02).detach().movedim(-1, 1)
    weight = weight if draw.channels_last else weight.contiguous()
    return [*draw.features(32, 2), weight.requires_grad_(draw.training)]


def _volumes() -> Iterator[Case]:
    for kind, channels, options in (
        ("concat", 32, {}),
        ("difference", 32, {}),
        ("correlation", 320, {"groups": 40}),
        ("correlation", 128, {"groups": 1}),
    ):
        ways = {"gather": getattr(stock, f"{kind}_volume")}
        if kind == "correlation":
            ways["unfold"] = stock.unfolded_correlation_volume
        yield operator(
            f"cost_volume_{kind}_C{channels}",
            partial(sa.ops.cost_volume, disparities=LEVELS, kind=kind, **options),
            features(channels, 2),
            partial(getattr(plain, f"{kind}_volume"), depth=LEVELS, **options),
            {name: compiled(partial(way, depth=LEVELS, **options)) for name, way in ways.items()},
            "1x96x312",
            "1x8x96",
            also_planar=True,
        )
    yield operator(
        "cost_volume_conv",
        lambda *tensors: sa.ops.cost_volume_conv(*tensors, LEVELS),
        _volume_inputs,
        partial(_convolved, plain.concat_volume),
        {"gather": compiled(partial(_convolved, stock.concat_volume))},
        "1x96x312",
        "1x4x64",
    )


def _enlarged(soft_argmin: Callable, cost: Tensor) -> Tensor:
    return soft_argmin(cost, [FACTOR * side for side in cost.shape[1:]])


def _looked_up(lookup: Callable, *tensors: Tensor) -> Tensor:
    return lookup(tensors[:-1], tensors[-1], RADIUS)


def _pyramid_inputs(draw: Inputs) -> list[Tensor]:
    pyramid = [draw.tensor(*draw.shape, draw.shape.width >> level) for level in range(4)]
    return [*pyramid, draw.coordinates(gradient=False)]  # RAFT detaches them


def _disparity_maps() -> Iterator[Case]:
    yield operator(
        "soft_argmin_x4",
        partial(_enlarged, sa.ops.soft_argmin),
        lambda draw: [draw.tensor(draw.shape.batch, LEVELS, *draw.shape[1:])],
        partial(_enlarged, plain.soft_argmin),
        {"matmul": compiled(partial(_enlarged, stock.soft_argmin))},
        "1x96x312",
        "1x12x48",
    )
    yield operator(
        "soft_argmin",
        sa.ops.soft_argmin,
        features(FACTOR * LEVELS, 1),
        plain.soft_argmin,
        {"compiled": compiled(stock.soft_argmin)},
        "1x384x1248",
        "1x48x192",
        also_planar=True,
    )
    yield operator(
        "correlation_lookup",
        partial(_looked_up, sa.ops.correlation_lookup),
        _pyramid_inputs,
        partial(_looked_up, plain.correlation_lookup),
        {"gather": compiled(partial(_looked_up, stock.correlation_lookup))},
        "1x96x312 4x80x180",
        "1x48x128",
    )
    upsample = partial(plain.convex_upsample, factor=FACTOR)
    yield operator(
        "convex_upsample",
        partial(sa.ops.convex_upsample, factor=FACTOR),
        lambda draw: [draw.coordinates(gradient=True), *draw.features(9 * FACTOR**2)],
        upsample,
        {"compiled": compiled(upsample)},
        "1x96x312 4x80x180",
        "1x48x128",
        also_planar=True,
    )


CASES = [*_attention(), *_volumes(), *_disparity_maps()]
