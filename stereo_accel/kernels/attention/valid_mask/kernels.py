"""The reference's two mask operations as kernels, on dense `[B, H, W]` booleans."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel


def drop_small_regions(mask: Tensor, min_size: int) -> Tensor:
    batch, height, width = mask.shape
    sizes = {"batch": batch, "height": height, "width": width, "min_size": min_size}
    labels = torch.arange(1, height * width + 1, device=mask.device, dtype=torch.int32)
    labels = labels.view(height, width) * mask
    spare, counts = torch.empty_like(labels), labels.new_zeros((batch, height * width + 1))
    for _ in range(min_size - 2):
        _label_regions(labels=labels, out=spare, counts=None, **sizes)
        labels, spare = spare, labels
    _label_regions(labels=labels, out=None, counts=counts, **sizes)
    return (counts.gather(1, labels.flatten(1).long()) >= min_size).view(mask.shape)


def close(mask: Tensor, radius: int) -> Tensor:
    for margin in (radius, -radius):
        batch, height, width = mask.shape[0], *(side + 2 * margin for side in mask.shape[1:])
        out = mask.new_empty((batch, height, width))
        sizes = {"batch": batch, "height": height, "width": width, "margin": margin}
        _clear_in_disc(mask=mask, out=out, RADIUS=radius, **sizes)
        mask = out
    return mask


def _programs(batch: int, height: int, width: int, BLOCK: int) -> int:
    return batch * cdiv(height * width, BLOCK)


@triton.jit
def _find_pixels(height: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's image, and its pixels within that image."""
    tiles = tl.cdiv(height * width, BLOCK)
    pixel = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // tiles).to(tl.int64), pixel


@triton.jit
def _load_or_zero(
    image: tl.tensor, y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.load(image + y * width + x, (y >= 0) & (y < height) & (x >= 0) & (x < width), 0)


@triton_kernel(programs=_programs, writes=("out",), updates=("counts",))
def _label_regions(
    labels: tl.tensor,
    out: "tl.tensor | None",
    counts: "tl.tensor | None",
    height: int,
    width: int,
    min_size: int,
    BLOCK: tl.constexpr = 1024,
) -> None:
    """Give each pixel its largest neighbouring label in `out`, or else count each label."""
    image, pixel = _find_pixels(height, width, BLOCK)
    origin, y, x = image * height * width, pixel // width, pixel % width
    own = _load_or_zero(labels + origin, y, x, height, width)
    largest, weight = own, tl.full((BLOCK,), 1, tl.int32)
    for i in tl.static_range(9):
        neighbour = _load_or_zero(labels + origin, y + i // 3 - 1, x + i % 3 - 1, height, width)
        largest = tl.maximum(largest, neighbour)
        weight = tl.where((neighbour > 0) & (neighbour != own), min_size, weight)
    if out is not None:
        tl.store(out + origin + pixel, tl.where(own > 0, largest, 0), y < height)
    else:  # sums of integers do not depend on their order
        tl.atomic_add(counts + origin + image + own, weight, own > 0, sem="relaxed")


@triton_kernel(programs=_programs, writes=("out",))
def _clear_in_disc(
    mask: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    margin: int,
    RADIUS: tl.constexpr,
    BLOCK: tl.constexpr = 1024,
) -> None:
    """Whether nothing is set in the disc at each pixel; twice in a row, that is a closing.

    `out` is `height` by `width`, which is `margin` larger than `mask` on every side.
    """
    image, pixel = _find_pixels(height, width, BLOCK)
    rows, columns = height - 2 * margin, width - 2 * margin
    y, x = pixel // width - margin, pixel % width - margin
    clear = tl.full((BLOCK,), True, tl.int1)
    for dy in range(-RADIUS, RADIUS + 1):
        for dx in tl.static_range(-RADIUS, RADIUS + 1):
            found = _load_or_zero(mask + image * rows * columns, y + dy, x + dx, rows, columns) != 0
            clear &= ~(found & (dy * dy + dx * dx <= RADIUS * RADIUS))
    tl.store(out + image * height * width + pixel, clear, pixel < height * width)
