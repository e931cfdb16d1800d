"""`sa.models`. Training is a whole step, with the optimiser."""

from collections.abc import Iterator
from functools import partial

import stereo_accel as sa
from benchmarks.case import Case, Inputs, Shape, shapes
from benchmarks.rivals import disparity, marssqe, nafssr, plain, stock


def max_disparity(shape: Shape) -> int:
    return 192 if shape.width >= 256 else 32


def _super_resolution() -> Iterator[Case]:
    for size, batches in ("T", (8, 32)), ("S", (8, 32)), ("B", (8,)), ("L", (2, 8)):
        yield Case(
            f"NAFSSR-{size}",
            "model",
            lambda shape, size=size: sa.models.NAFSSR(size),
            Inputs.images,
            plain=lambda m: partial(nafssr.plain_model, m),
            stock={"compiled": nafssr.stock_model},
            forward=shapes("1x94x311 1x270x480"),
            training=[Shape(batch, 30, 90) for batch in batches],
            small=shapes("1x16x48" * (size == "T")),
        )
    yield Case(
        "NAFSSR-S_with_consistency",
        "model",
        lambda shape: sa.models.NAFSSR("S"),
        Inputs.images,
        ours=lambda m: partial(m, return_consistency=True),
        plain=lambda m: partial(nafssr.plain_model, m, return_consistency=True),
        stock={},
        forward=(),
        training=shapes("8x30x90"),
    )


def _disparity() -> Iterator[Case]:
    for name, build in ("SLED-Net", sa.models.SLEDNet), ("PSMNet", sa.models.PSMNet):
        yield Case(
            name,
            "model",
            lambda shape, build=build: build(max_disparity(shape)),
            Inputs.images,
            plain=partial(disparity.model, plain),
            stock={"compiled": partial(disparity.model, stock)},
            forward=shapes("1x384x1248 1x540x960"),
            training=shapes("3x256x512"),
            small=shapes("2x32x96"),
            # Batch norm refuses the single value that the pyramid pools one small image into.
            accepts=lambda shape, mode: mode == "forward" or shape.batch > 1,
        )


def _enhancement() -> Iterator[Case]:
    for size in "SML":
        yield Case(
            f"MarsSQE-{size}",
            "model",
            lambda shape, size=size: sa.models.MarsSQE(size),
            Inputs.images,
            plain=lambda m: partial(marssqe.model, plain, m),
            stock={"compiled": lambda m: partial(stock.compiled(marssqe.model), stock, m)},
            forward=shapes("1x1200x1648"),
            training=shapes("4x256x256"),
            small=shapes("1x32x48" * (size == "S")),
        )


CASES = [*_super_resolution(), *_disparity(), *_enhancement()]
