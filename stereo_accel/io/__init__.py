"""Reads and writes images, disparity and depth maps, and reads calibration files."""

from stereo_accel.io.calibration import Calibration, read_calibration
from stereo_accel.io.disparity import colourise, read_disparity, write_disparity
from stereo_accel.io.files import atomic_write
from stereo_accel.io.folders import list_images, pair_folders
from stereo_accel.io.images import read_image, write_image
from stereo_accel.io.point_clouds import write_depth_png, write_point_cloud
from stereo_accel.io.views import read_pair

__all__ = [
    "Calibration",
    "atomic_write",
    "colourise",
    "list_images",
    "pair_folders",
    "read_calibration",
    "read_disparity",
    "read_image",
    "read_pair",
    "write_depth_png",
    "write_disparity",
    "write_image",
    "write_point_cloud",
]
