"""Calls that between them launch every kernel, at the widths of the models."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stereo_accel as sa
from stereo_accel.kernels.convolution.resample import resize
from stereo_accel.kernels.disparity.peak import read_peak
from stereo_accel.models.disparity import layers
from stereo_accel.models.disparity.sled_net import DecoderStage
from stereo_accel.models.marssqe import BilevelAttention


class Family(NamedTuple):
    build: Callable[[], Callable[..., Any]]
    channels: tuple[int, ...]  # of each input
    depth: tuple[int, ...] = ()  # of inputs that are volumes
    channels_last: bool = True
    has_relu: bool = False


class Joined(nn.Module):
    """Calls `function(*parts, *inputs)`."""

    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*self.parts, *inputs)


def _operator(function: Callable[..., Any], *channels: int, **options: Any) -> Family:
    return Family(lambda: partial(function, **options), channels)


def _volumes(left: Tensor, right: Tensor) -> list[Tensor]:
    kinds: dict[Any, int] = {"concat": 1, "difference": 1, "correlation": 4}
    return [sa.ops.cost_volume(left, right, 6, kind=k, groups=n) for k, n in kinds.items()]


def _sampled_volumes(left: Tensor, right: Tensor, noise: Tensor) -> list[Tensor]:
    hypotheses = 4 * noise  # exact in every dtype
    kinds: dict[Any, int] = {"concat": 1, "difference": 1, "correlation": 8, "cosine": 4}
    return [sa.ops.cost_volume(left, right, hypotheses, kind=k, groups=n) for k, n in kinds.items()]


def _biased_attention(query: Tensor, key: Tensor, value: Tensor, noise: Tensor) -> list[Tensor]:
    bias = noise[0, :, :2].flatten(1)[:, 1:]
    options: dict[str, Any] = {"heads": len(bias), "bias": bias}
    both = sa.ops.stereo_attention(query, key, key, value, **options)
    return [sa.ops.epipolar_attention(query, key, value, **options), *both]


def _volume_convolution() -> nn.Module:
    layer = nn.Conv3d(64, 32, 3, bias=False)
    return Joined(
        lambda conv, left, right: sa.ops.cost_volume_conv(left, right, conv.weight, 6), layer
    )


def _soft_argmins(cost: Tensor, values: Tensor) -> list[Tensor]:
    size = [4 * side for side in cost.shape[1:]]
    # Resizing to the same size is exact, so rounding cannot change which levels are kept.
    options: dict[str, Any] = {"values": values, "top_k": 3}
    kept = [sa.ops.soft_argmin(cost.contiguous(), s, **options) for s in (None, cost.shape[1:])]
    return [sa.ops.soft_argmin(cost), sa.ops.soft_argmin(cost, size), *kept]


def _peaks(cost: Tensor) -> Tensor:
    _, depth, height, width = cost.shape
    rows, columns = (torch.arange(n, device=cost.device).float() for n in (height, width))
    # Levels that tie in half precision would leave the peak to chance.
    prior = torch.linspace(0, 0.01, depth, device=cost.device)[:, None].repeat(1, width)
    return read_peak(cost, prior, rows, columns)


def _lookup(scores: Tensor) -> Tensor:
    batch, depth, height, width = scores.shape
    x = torch.linspace(-2, depth + 1, width, device=scores.device).expand(batch, height, width)
    level = scores.permute(0, 2, 3, 1)
    return sa.ops.correlation_lookup([level, level[..., ::2]], x.contiguous(), 4)


def _consistency(query_left: Tensor, query_right: Tensor, *images: Tensor) -> Tensor:
    return sa.losses.stereo_consistency(
        query_left, query_right, *(x.detach() for x in images)
    ).total


def _local_and_global_blocks() -> nn.Module:
    return nn.Sequential(sa.nn.NAFBlock(48, pool_window=(3, 15)), sa.nn.NAFBlock(48))


def _bilevel() -> nn.Module:
    return Joined(lambda layer, *views: layer(torch.cat(views)), BilevelAttention(32))


def _residual(kind: Callable[..., nn.Module], width: int) -> nn.Module:
    learning, frozen = kind(width, width, activation=nn.ReLU()), kind(width, width).eval()
    return Joined(lambda first, second, x: second(first(x, x)), learning, frozen)


def _head() -> nn.Module:
    return sa.nn.FusedSequential(sa.nn.ConvNorm3d(32, 32, 1, activation=nn.ReLU()), *layers.head())


def _down_and_up() -> nn.Module:
    parts = layers.AveragePool3d(2), DecoderStage(32, 32, False)

    def both_ways(pool: nn.Module, stage: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
        small = pool(x)
        return stage(small, x), resize(small[:, :, 0], (x.shape[3] + 1, x.shape[4]), False)

    return Joined(both_ways, *parts)


FAMILIES = {
    "row attention": _operator(sa.ops.stereo_attention, 64, 64, 64, 64),
    "banded attention": _operator(sa.ops.epipolar_attention, 64, 64, 64, disparities=24),
    "attention with a bias": _operator(_biased_attention, 32, 32, 32, 2),
    "patch attention": _operator(sa.ops.patch_attention, 32, 32, 32),
    "cost volumes": _operator(_volumes, 32, 32),
    "sampled volumes": _operator(_sampled_volumes, 64, 64, 3),
    "volume convolution": Family(_volume_convolution, (32, 32)),
    "soft-argmin": _operator(_soft_argmins, 12, 12),
    "peak read-out": _operator(_peaks, 12),
    "correlation lookup": _operator(_lookup, 32),
    "convex upsampling": _operator(sa.ops.convex_upsample, 1, 144, factor=4),
    "consistency loss": _operator(_consistency, 48, 48, 3, 3),
    "NAFBlock": Family(_local_and_global_blocks, (48,)),
    "SCAM": Family(partial(sa.nn.SCAM, 48), (48, 48)),
    "MarsSQE attention": Family(_bilevel, (32, 32), has_relu=True),
    "ResidualDenseBlock": Family(partial(sa.nn.ResidualDenseBlock, 64), (64,), has_relu=True),
    "wide dense block": Family(partial(sa.nn.ResidualDenseBlock, 96, 1), (96,), has_relu=True),
    "ConvNorm2d": Family(
        partial(_residual, sa.nn.ConvNorm2d, 64), (64,), channels_last=False, has_relu=True
    ),
    "narrow ConvNorm2d": Family(partial(_residual, sa.nn.ConvNorm2d, 64), (64,), has_relu=True),
    "ConvNorm3d": Family(partial(_residual, sa.nn.ConvNorm3d, 32), (32,), (4,), has_relu=True),
    "cost head": Family(_head, (32,), (4,), has_relu=True),
    "resampling": Family(_down_and_up, (32,), (4,), has_relu=True),
}

# Bundled weights, which run on the Motorcycle pair.
MODELS = {"SLED-Net": "sled-net", "NAFSSR-T": "nafssr-t-x4", "MarsSQE-S": "marssqe-s"}
