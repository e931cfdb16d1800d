"""`sa.ops` and the consistency loss. Training is a forward and a backward pass."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import stereo_accel as sa
from benchmarks.case import DEVICE, Case, Inputs, shapes
from benchmarks.rivals import plain, stock
from benchmarks.rivals.attention import (
    along_rows,
    as_mask,
    band_mask,
    both_ways,
    both_ways_sharing_scores,
    in_patches,
    with_bias,
)
from benchmarks.rivals.stock import compiled

LEVELS, HYPOTHESES, FACTOR, RADIUS, HEADS = 48, 16, 4, 4, 8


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
    yield operator(
        "epipolar_attention_bias_C128",
        lambda *tensors: sa.ops.epipolar_attention(*tensors[:3], heads=HEADS, bias=tensors[3]),
        lambda draw: [*draw.features(128, 3), draw.tensor(HEADS, 2 * draw.shape.width - 1)],
        partial(with_bias, partial(as_mask, plain.attend)),
        {
            "SDPA": partial(with_bias, partial(as_mask, stock.attend)),
            "FlexAttention": compiled(partial(with_bias, stock.flex_attend_with_bias)),
            "matmul": compiled(partial(with_bias, partial(as_mask, plain.attend))),
        },
        "1x180x320",
        "1x4x128",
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


def _hypotheses(draw: Inputs) -> Tensor:
    """A window around a smooth disparity map, as a cascade's later stages have."""
    noise = torch.rand(draw.shape, device="cpu")[:, None] * draw.shape.width / 4
    steps = torch.arange(HYPOTHESES, device="cpu")[:, None, None] - HYPOTHESES / 2
    values = F.avg_pool2d(noise, 9, 1, 4) + 0.7 * steps
    # The kernels' work depends on these values, and an estimate leaves out copies of larger pieces.
    hypotheses = torch.empty_like(values, device=DEVICE)
    for pieces in zip(*(t.view(-1).split(1 << 16) for t in (hypotheses, values)), strict=True):
        Tensor.copy_(*pieces)
    return hypotheses.requires_grad_(draw.training)


def _sampled_volumes() -> Iterator[Case]:
    for kind, channels, groups in ("concat", 12, 0), ("correlation", 160, 20):
        yield operator(
            f"cost_volume_sampled_{kind}_C{channels}",
            partial(sa.ops.cost_volume, kind=kind, groups=groups or 1, mask_left=False),
            lambda draw, channels=channels: [*draw.features(channels, 2), _hypotheses(draw)],
            partial(plain.sampled_volume, groups=groups),
            {
                "gather": compiled(partial(stock.sampled_volume, groups=groups)),
                "grid_sample": compiled(partial(plain.sampled_volume, groups=groups)),
            },
            "1x192x624",
            "1x8x96",
            also_planar=True,
        )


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
        "soft_argmin_hypotheses",
        lambda cost, values: sa.ops.soft_argmin(cost, values=values),
        lambda draw: [
            draw.tensor(draw.shape.batch, HYPOTHESES, *draw.shape[1:]),
            _hypotheses(draw),
        ],
        plain.mean_of_hypotheses,
        {"compiled": compiled(plain.mean_of_hypotheses)},
        "1x384x1248",
        "1x48x192",
    )
    yield operator(
        "soft_argmin_top2",
        partial(sa.ops.soft_argmin, top_k=2),
        lambda draw: [draw.tensor(draw.shape.batch, LEVELS, *draw.shape[1:])],
        partial(plain.mean_of_likeliest, top_k=2),
        {"max": compiled(partial(stock.mean_of_likeliest, top_k=2))},
        "1x96x312 8x72x144",
        "1x24x96",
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


CASES = [*_attention(), *_volumes(), *_sampled_volumes(), *_disparity_maps()]
