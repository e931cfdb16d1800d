"""Reads and writes images and disparity maps."""

from stereo_accel.io.disparity import colourise, read_disparity, write_disparity
from stereo_accel.io.files import atomic_write
from stereo_accel.io.folders import list_images, pair_folders
from stereo_accel.io.images import read_image, read_pair, write_image

__all__ = [
    "atomic_write",
    "colourise",
    "list_images",
    "pair_folders",
    "read_disparity",
    "read_image",
    "read_pair",
    "write_disparity",
    "write_image",
]
