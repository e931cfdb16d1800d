"""A learned relative position bias for attention along rows."""

import torch
from torch import Tensor, nn

from stereo_accel.kernels.runtime.checks import check_positive


class PositionBias(nn.Module):
    """Called with a width, it gives the `[heads, 2W - 1]` `bias` of the row attention operators.

    Args:
        heads: The number of attention heads.
        max_offset: Offsets up to this far either way have their own entry, which starts at 0.
            Farther ones share the outermost, so one module serves every width.

    Example:
        >>> sa.nn.PositionBias(2, 64)(10).shape
        torch.Size([2, 19])
    """

    def __init__(self, heads: int, max_offset: int) -> None:
        super().__init__()
        check_positive(heads=heads, max_offset=max_offset)
        self.weight = nn.Parameter(torch.zeros(heads, 2 * max_offset + 1))

    def forward(self, width: int) -> Tensor:
        reach = self.weight.shape[1] // 2
        offsets = torch.arange(1 - width, width, device=self.weight.device)
        return self.weight[:, offsets.clamp(-reach, reach) + reach]
