"""Which pixels the other view sees, from the attention that they receive."""

from types import ModuleType

from torch import Tensor

from stereo_accel.kernels.attention.valid_mask import reference
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.registration import kernel_op
from stereo_accel.kernels.runtime.values import readable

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
        from stereo_accel.kernels.attention.valid_mask import on_host  # SciPy is slow to import

        return ~_clean(occluded, on_host)
    return ~_clean(occluded, reference)


@kernel_op
def clean_occlusions(occluded: Tensor) -> Tensor:
    from stereo_accel.kernels.attention.valid_mask import kernels

    return _clean(occluded.contiguous(), kernels)


def _clean(occluded: Tensor, steps: ModuleType) -> Tensor:
    occluded = steps.drop_small_regions(occluded, MIN_REGION)
    occluded = ~steps.drop_small_regions(~occluded, MIN_HOLE)
    return steps.close(occluded, CLOSING_RADIUS)
