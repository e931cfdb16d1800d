"""Sets the estimator beside the H100's measured times, which are of Triton 3.6's code.

SOFT_GPU_ARCH=90 SOFT_GPU_SAMPLE=8 tools/soft_gpu/run python -m soft_gpu.calibration [KERNEL...]
"""

import csv
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
from triton import cdiv

from soft_gpu import estimator
from soft_gpu.calibration import convolutions, naf_block


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, device="cuda", dtype=dtype)


def launch(kernel: str, size: list[int], tile: list[int]) -> None:
    c, h, w = size  # for a volume, `c` is its depth
    if kernel == "soft_argmin":
        out = empty(4 * h, 4 * w, dtype=torch.float32)
        convolutions.soft_argmin[cdiv(4 * w, 128), 4 * h](empty(c, h, w), out, c, h, w, 128)
        return
    if kernel in ("gate", "pool"):
        (*tile, warps), stages = tile, 3
    else:
        *tile, warps, stages = tile
    options = {"num_warps": warps, "num_stages": stages}
    if kernel == "dense":
        rows, columns, step = tile
        tensors = empty(2, h, w, 160), empty(3, 3, cdiv(c, step) * step, 32), empty(32)
        grid = cdiv(w, columns), cdiv(h, rows), 2
        convolutions.dense_layer[grid](*tensors, h, w, 160, c, 24, *tile, **options)
    elif kernel == "conv3d":
        slab, rows, columns = tile
        tensors = empty(c, h, w, 32), empty(27, 32, 32), empty(32), empty(c, h, w, 32)
        grid = cdiv(w, columns), cdiv(h, rows), cdiv(c, slab)
        convolutions.conv3d[grid](*tensors, c, h, w, slab, 32, rows, columns, **options)
    else:
        x, u, v, z, q = (empty(2, h, w, c) for _ in range(5))
        t, taps = empty(2, h, w, 2 * c), empty(10, 2 * c, dtype=torch.float32)
        weights = empty(11, c, c), empty(11, c, dtype=torch.float32)
        if kernel == "gate":
            grid = cdiv(w * c, tile[1]), cdiv(h, tile[0]), 2
            naf_block.gate[grid](t, taps, u, h, w, c, *tile, **options)
        elif kernel == "pool":
            grid = cdiv(h, tile[0]), cdiv(w * c, tile[1]), 2
            naf_block.pool_columns[grid](u, v, h, w * c, min(45, h), *tile, **options)
        elif kernel == "mix":
            grid = cdiv(w, tile[0]), 2 * h
            naf_block.mix[grid](x, u, v, *weights, z, q, 2 * h, w, min(135, w), c, *tile, **options)
        else:
            grid = cdiv(w, tile[0]), 2 * h
            naf_block.attend[grid](z, q, *weights, *weights, x, t, 2 * h, w, c, *tile, **options)


def main() -> None:
    errors = []
    with Path(__file__).with_name("h100.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for row in rows:
        if sys.argv[1:] and row["kernel"] not in sys.argv[1:]:
            continue
        size, tile = ([int(n) for n in row[column].split()] for column in ("size", "tile"))
        (found,) = estimator.estimate(estimator.profile(partial(launch, row["kernel"], size, tile)))
        ratio = found.microseconds / float(row["microseconds"])
        errors.append(abs(ratio - 1))
        print(*row.values(), f"estimate {found.microseconds:.1f}", f"ratio {ratio:.2f}", sep="\t")
    median, most = statistics.median(errors), sorted(errors)[len(errors) * 9 // 10]
    print(f"{len(errors)} timings: median error {median:.0%}, nine in ten within {most:.0%}")


main()
