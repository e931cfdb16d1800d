"""Which pixels the other view sees, from the attention that they receive."""

from typing import Any

from torch import Tensor

from stereo_accel.kernels.attention.valid_mask import reference
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.registration import LazyModule, kernel_op
from stereo_accel.kernels.runtime.values import readable

_kernels = LazyModule(f"{__package__}.kernels")
_on_host = LazyModule(f"{__package__}.on_host")  # SciPy is slow to import
MIN_ATTENTION = 0.1
MIN_REGION, MIN_HOLE, CLOSING_RADIUS = 20, 10, 3


def valid_mask(received: Tensor) -> Tensor:
    """PASSRnet's cleaned mask, `[B, H, W]` booleans, from `received` attention of that shape.

    Specks are dropped from the occluded set, its small holes are filled, and it is closed with a
    disc. Each sample is cleaned on its own, on its device, with no synchronisation.
    """
    occluded = ~(received > MIN_ATTENTION)
    if use_kernel("valid_mask", received):
        return ~clean_occlusions(occluded)
    if readable(occluded) and occluded.numel():
        return ~_clean(occluded, _on_host)
    return ~_clean(occluded, reference)


@kernel_op
def clean_occlusions(occluded: Tensor) -> Tensor:
    return _clean(occluded.contiguous(), _kernels)


def _clean(occluded: Tensor, steps: Any) -> Tensor:
    occluded = steps.drop_small_regions(occluded, MIN_REGION)
    occluded = ~steps.drop_small_regions(~occluded, MIN_HOLE)
    return steps.close(occluded, CLOSING_RADIUS)
