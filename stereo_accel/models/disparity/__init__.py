"""Cost-volume networks.

Layers sit in plain containers under PSMNet's published names, and functions run them. So the same
functions can run the layers of a PSMNet that was built elsewhere.
"""

from stereo_accel.models.disparity.psmnet import PSMNet
from stereo_accel.models.disparity.sled_net import SLEDNet

__all__ = ["PSMNet", "SLEDNet"]
