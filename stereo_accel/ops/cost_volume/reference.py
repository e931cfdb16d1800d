"""The definition of the cost volumes, in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.ops.runtime.layout import in_layout_of, is_channels_last
from stereo_accel.ops.runtime.precision import at_least_float32


def cost_volume(
    left: Tensor, right: Tensor, levels: range, kind: str, groups: int, mask_left: bool
) -> Tensor:
    like, width = left, left.shape[-1]
    left, right = at_least_float32(left), at_least_float32(right)
    disparities = list(levels)

    # Every shifted view is a window into one padded tensor, so no slice depends on the width.
    before, after = max(*disparities, 0), max(-min(disparities), 0)
    padded = F.pad(right, (before, after))
    shifted = [padded.narrow(3, before - d, width) for d in disparities]
    shifts = torch.arange(levels.start, levels.stop, levels.step, device=left.device)
    source = torch.arange(width, device=left.device) - shifts[:, None, None]
    outside = (source < 0) | (source >= width)

    if kind == "correlation":
        planes = [(left * view).unflatten(1, (groups, -1)).mean(2) for view in shifted]
    elif kind == "difference":
        planes = [left - view for view in shifted]
    else:
        planes = [torch.cat([left, view], 1) for view in shifted]
    if is_channels_last(like):
        volume = torch.stack([plane.movedim(1, -1) for plane in planes], 1).movedim(-1, 1)
    else:
        volume = torch.stack(planes, 2)
    if mask_left or kind == "correlation":
        volume.masked_fill_(outside, 0)
    return in_layout_of(like, volume.to(like.dtype))
