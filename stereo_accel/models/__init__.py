"""The architectures. Each records its constructor arguments in `settings`."""

from stereo_accel.models.disparity import PSMNet, SLEDNet
from stereo_accel.models.marssqe import MarsSQE
from stereo_accel.models.nafssr import NAFSSR

__all__ = ["NAFSSR", "MarsSQE", "PSMNet", "SLEDNet"]
