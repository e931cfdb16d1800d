"""Every case, and the settings that it is timed at."""

import random
from collections.abc import Iterator
from itertools import product

from benchmarks.case import DTYPES, GPU, Case, Setting, Shape, shapes
from benchmarks.cases import accelerated, convolution, models, modules, operators

CASES = [*operators.CASES, *modules.CASES, *convolution.CASES, *models.CASES, *accelerated.CASES]

# The most telling first.
HEADLINES = """
    model-NAFSSR-S 1x270x480 forward
    model-SLED-Net 1x384x1248 forward
    model-MarsSQE-L 1x1200x1648 forward
    operator-stereo_attention_C64 32x30x90 forward
    operator-patch_attention_C64 8x256x256 forward
    operator-cost_volume_correlation_C320 1x96x312 forward
    model-NAFSSR-S 8x30x90 training
    model-SLED-Net 3x256x512 training
    model-MarsSQE-L 4x256x256 training
    operator-stereo_attention_C64 32x30x90 training
    operator-patch_attention_C64 8x256x256 training
    operator-cost_volume_correlation_C320 1x96x312 training
"""
# A KITTI pair, which for NAFSSR is the result's size.
HEADLINES_ON_CPU = """
    model-NAFSSR-T 1x94x311 forward
    model-SLED-Net 1x375x1242 forward
    model-PSMNet 1x375x1242 forward
    model-MarsSQE-S 1x375x1242 forward
"""

# Sizes that no tile was chosen for: tiny crops, odd widths, large batches and 4K.
UNTUNED = shapes(
    "1x33x47 2x37x129 64x32x32 16x45x77 5x64x200 3x100x332 2x272x400 1x187x621 2x375x1242 "
    "1x1080x1920 1x2160x3840"
)
UNTUNED_ON_CPU = shapes("1x33x47 2x37x65 4x32x32 1x32x161")
SMALL = {
    "operator": Shape(1, 16, 64),
    "module": Shape(2, 16, 32),
    "model": Shape(2, 32, 32),
    "accelerated": Shape(2, 64, 128),
}


def standard_settings() -> Iterator[Setting]:
    for case in CASES:
        for mode in modes(case):
            sizes = getattr(case, mode) if GPU else case.small
            # The CPU gets the layout that PyTorch gives by default, as its rival does.
            layouts = ([True, False] if case.also_planar else [True]) if GPU else [False]
            for shape, last in product(sizes, layouts):
                yield Setting(case, shape, mode, "bf16" if GPU else "fp32", last)
            if GPU and case.group == "accelerated":  # as their authors run them
                yield from (Setting(case, shape, mode, "fp32", False) for shape in sizes)


def named_setting(line: str) -> Setting:
    """Such as "model-NAFSSR-S 1x270x480 forward"."""
    name, size, mode = line.split()
    (case,) = (case for case in CASES if f"{case.group}-{case.name}" == name)
    return Setting(case, *shapes(size), mode, "bf16" if GPU else "fp32", GPU)


def headline_settings() -> Iterator[Setting]:
    return map(named_setting, (HEADLINES if GPU else HEADLINES_ON_CPU).strip().splitlines())


def small_settings() -> Iterator[Setting]:
    """One tiny setting of each case, in its last mode, to show that every contestant runs."""
    for case in CASES:
        shape = case.tiny or SMALL[case.group]
        yield Setting(case, shape, modes(case)[-1], "bf16" if GPU else "fp32", GPU)


def swept_settings(count: int) -> Iterator[Setting]:
    """A seeded sample of `count` settings for each case. A larger count extends a smaller one."""
    for case in CASES:
        if GPU or case.small:
            settings = list(_untuned_settings(case))
            random.Random(case.name).shuffle(settings)
            yield from settings[:count]


def modes(case: Case) -> list:
    return [mode for mode in ("forward", "training") if getattr(case, mode)]


def _untuned_settings(case: Case) -> Iterator[Setting]:
    sizes, dtypes = (UNTUNED, DTYPES) if GPU else (UNTUNED_ON_CPU, ["fp32"])
    for mode, shape, dtype, last in product(modes(case), sizes, dtypes, [True, False]):
        # Far past a case's own sizes a call takes minutes, or fits on no card.
        too_large = _pixels(shape) > 18 * max(map(_pixels, getattr(case, mode)))
        if not too_large and case.accepts(shape, mode):
            yield Setting(case, shape, mode, dtype, last)


def _pixels(shape: Shape) -> int:
    return shape.batch * shape.height * shape.width
