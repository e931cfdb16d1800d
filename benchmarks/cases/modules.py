"""`sa.nn` at its models' shapes. `CostVolume` and `SoftArgmin` only call their operators."""

from collections.abc import Callable, Iterator
from functools import partial

import stereo_accel as sa
from benchmarks.case import Case, shapes
from benchmarks.cases.operators import features
from benchmarks.rivals import marssqe, nafssr, parallax, plain, stock


def module(
    build: Callable, width: int, views: int, rivals: tuple[Callable, Callable], *sizes: str
) -> Case:
    """`sizes` are those of the forward pass, of training and of the CPU."""
    obvious, fast = rivals
    return Case(
        f"{getattr(build, 'func', build).__name__}_C{width}",
        "module",
        lambda shape: build(width),
        features(width, views),
        lambda m: partial(obvious, m),
        {"compiled": lambda m: partial(stock.compiled(fast), m)},
        *map(shapes, sizes),
    )


def _cases() -> Iterator[Case]:
    block = partial(sa.nn.NAFBlock, pool_window=(45, 135))
    for width in (48, 64, 96, 128):
        small = "2x30x90" * (width == 64)
        rivals = nafssr.plain_block, nafssr.stock_block
        yield module(block, width, 1, rivals, "2x270x480", "16x30x90", small)
        rivals = nafssr.plain_scam, nafssr.stock_scam
        yield module(sa.nn.SCAM, width, 2, rivals, "1x270x480", "8x30x90", small)
    for width in (32, 48, 64):
        small = "1x32x64" * (width == 32)
        rivals = partial(marssqe.attention, plain), partial(marssqe.attention, stock)
        for build in (sa.nn.PatchAttention, sa.nn.PixelAttention):
            yield module(build, width, 2, rivals, "1x1200x1648", "4x256x256", small)
        rivals = marssqe.dense_block, marssqe.dense_block
        yield module(sa.nn.ResidualDenseBlock, width, 1, rivals, "2x1200x1648", "8x256x256", small)


def _parallax(name: str, rival: Callable, bidirectional: bool) -> Case:
    return Case(
        f"ParallaxAttention_{name}",
        "module",
        lambda shape: sa.nn.ParallaxAttention(64, bidirectional=bidirectional),
        lambda draw: draw.features(64, 2) + draw.features(256, 2 * bidirectional),
        lambda m: partial(rival, m),
        {"compiled": lambda m: partial(stock.compiled(rival), m)},
        *map(shapes, ("1x94x311 1x270x480", "32x30x90", "1x8x90")),
        stock_syncs=not bidirectional,
    )


CASES = [*_cases(), _parallax("PAM", parallax.pam, False), _parallax("biPAM", parallax.bipam, True)]
