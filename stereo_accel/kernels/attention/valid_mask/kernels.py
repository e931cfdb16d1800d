"""`reference.drop_small_regions` with a kernel, on dense `[B, H, W]` booleans."""

import torch
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel


def drop_small_regions(mask: Tensor, min_size: int) -> Tensor:
    batch, height, width = mask.shape
    sizes = {"batch": batch, "height": height, "width": width, "min_size": min_size}
    labels = torch.arange(1, height * width + 1, device=mask.device, dtype=torch.int32)
    labels = labels.view(height, width) * mask
    spare, counts = torch.empty_like(labels), torch.zeros_like(labels)
    for _ in range(min_size - 2):
        _label_regions(labels=labels, out=spare, counts=None, **sizes)
        labels, spare = spare, labels
    _label_regions(labels=labels, out=None, counts=counts, **sizes)
    areas = counts.flatten(1).gather(1, (labels.flatten(1).long() - 1).clamp_(min=0))
    return mask & (areas >= min_size).view(mask.shape)


@triton_kernel(
    candidates=[{"BLOCK": 1024}],
    programs=lambda batch, height, width, BLOCK: batch * cdiv(height * width, BLOCK),
    writes=("out",),
    updates=("counts",),
)
def _label_regions(
    labels: tl.tensor,
    out: "tl.tensor | None",
    counts: "tl.tensor | None",
    height: int,
    width: int,
    min_size: int,
    BLOCK: tl.constexpr,
) -> None:
    """Give each pixel its largest neighbouring label in `out`, or else count each label."""
    tiles = tl.cdiv(height * width, BLOCK)
    origin = (tl.program_id(0) // tiles).to(tl.int64) * height * width
    pixel = tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(labels + origin + pixel, pixel < height * width, 0)
    largest, weight = own, tl.full((BLOCK,), 1, tl.int32)
    for i in tl.static_range(9):
        y, x = pixel // width + i // 3 - 1, pixel % width + i % 3 - 1
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        neighbour = tl.load(labels + origin + y * width + x, inside, 0)
        largest = tl.maximum(largest, neighbour)
        weight = tl.where((neighbour > 0) & (neighbour != own), min_size, weight)
    if out is not None:
        tl.store(out + origin + pixel, tl.where(own > 0, largest, 0), pixel < height * width)
    else:  # sums of integers do not depend on their order
        tl.atomic_add(counts + origin + own - 1, weight, own > 0, sem="relaxed")
