"""The cards that can be estimated for. Only the H100 was checked against measurements."""

from typing import NamedTuple


class Card(NamedTuple):
    arch: int
    multiprocessors: int
    mhz: float
    dram_rate: float  # bytes per microsecond that a copy reaches
    l2_rate: float  # the H100's was fitted to the calibration timings
    l2_bytes: float  # what stays in it from one launch to the next
    tensor_rate: int  # half-precision FLOP per clock and multiprocessor
    fp32_rate: int  # warp instructions per clock and multiprocessor
    shared_bytes: int
    warps: int


CARDS = {
    "H100": Card(90, 132, 1850, 2.85e6, 8.5e6, 25e6, 4096, 4, 233472, 64),
    "A100": Card(80, 108, 1410, 1.7e6, 5e6, 20e6, 2048, 2, 167936, 64),
    "4090": Card(89, 128, 2600, 0.92e6, 6e6, 50e6, 512, 4, 102400, 48),
}
