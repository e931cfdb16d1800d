"""Average pooling and linear resizing of images and volumes, channels last."""

from stereo_accel.ops.resample.reference import average_pool, resize

__all__ = ["average_pool", "resize"]
