"""Writes a depth map as a 16-bit PNG, or as coloured points."""

import numpy as np
from torch import Tensor

from stereo_accel.io.calibration import Calibration
from stereo_accel.io.files import PathLike, atomic_write
from stereo_accel.io.images import as_tensor, write_image

_VERTEX = np.dtype([("place", "<f4", 3), ("colour", "u1", 3)])
_HEADER = """ply
format binary_little_endian 1.0
element vertex {count}
property float x
property float y
property float z
property uchar red
property uchar green
property uchar blue
end_header
"""
_ROWS_AT_ONCE = 128


def write_depth_png(path: PathLike, depth: Tensor | np.ndarray, scale: float = 1000) -> None:
    """Save `depth * scale` as 16-bit integers, with 0 where it is unknown or too large to store.

    Args:
        path: The file. A map that is mostly too large or too small for it is refused.
        depth: `[H, W]`, with NaN where it is unknown.
        scale: 1000 turns metres into the millimetres that RGB-D tools read. KITTI uses 256.

    Example:
        >>> sa.io.write_depth_png("depth.png", torch.tensor([[1.5, torch.nan]]))
        >>> sa.io.read_disparity("depth.png", scale=1).tolist()
        [[1500.0, nan]]
    """
    values = (as_tensor(depth).detach().float().cpu() * scale).round()
    fits = (values >= 1) & (values <= 65535)
    if not scale > 0 or fits.sum() < values.isfinite().sum() / 2:
        raise ValueError(
            f"{path} cannot hold most of these depths, since times {scale:g} they are outside 1 to "
            "65535: give another scale, or use .pfm"
        )
    write_image(path, values.masked_fill(~fits, 0).numpy().astype(np.uint16))


def write_point_cloud(
    path: PathLike, depth: Tensor | np.ndarray, image: Tensor | np.ndarray, calibration: Calibration
) -> int:
    """Save a binary PLY file, with x to the right, y down and z ahead of the left camera.

    Args:
        path: The file, which is written atomically.
        depth: `[H, W]`. A pixel that is not finite gets no point.
        image: The left view: a `[3, H, W]` tensor or an `[H, W, 3]` array, or either in grey,
            of uint8 or of floats in [0, 1].
        calibration: For views of this size.

    Returns:
        The number of points.

    Example:
        >>> depth, image = torch.tensor([[2.0, torch.nan]]), torch.rand(3, 1, 2)
        >>> sa.io.write_point_cloud("a.ply", depth, image, sa.io.Calibration(9, 0.1))
        1
    """
    depth = as_tensor(depth).detach().float().cpu().numpy()
    if isinstance(image, Tensor):
        image = (image.movedim(0, -1) if image.dim() == 3 else image).numpy(force=True)
    image = np.atleast_3d(image)[..., :3]
    if depth.ndim != 2 or image.shape not in ((*depth.shape, 1), (*depth.shape, 3)):
        raise ValueError(
            f"depth must be [H, W] and image of that size, got {depth.shape} and {image.shape}"
        )
    white = np.iinfo(image.dtype).max if image.dtype.kind == "u" else 1
    height, width = depth.shape
    centre_x, centre_y = calibration.centre or ((width - 1) / 2, (height - 1) / 2)
    known = np.isfinite(depth)
    count = int(known.sum())
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        file.write(_HEADER.format(count=count).encode())
        for first in range(0, height, _ROWS_AT_ONCE):
            rows, columns = np.nonzero(known[first : first + _ROWS_AT_ONCE])
            rows += first
            z = depth[rows, columns]
            x = (columns - centre_x) * z / calibration.focal
            y = (rows - centre_y) * z / (calibration.focal_y or calibration.focal)
            vertices = np.empty(len(z), _VERTEX)
            vertices["place"] = np.stack([x, y, z], 1)
            vertices["colour"] = (image[rows, columns] * (255 / white)).round().clip(0, 255)
            file.write(vertices.tobytes())
    return count
