"""The definition of convex upsampling, in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor


def convex_upsample(disparity: Tensor, weights: Tensor, factor: int, normalised: bool) -> Tensor:
    batch, channels, height, width = disparity.shape
    shares = weights.to(disparity.dtype).unflatten(1, (1, 9, weights.shape[1] // 9))
    if not normalised:
        shares = shares.softmax(2)
    around = F.unfold(factor * disparity, 3, padding=1).view(batch, channels, 9, 1, height, width)
    if weights.shape[1] == 9:  # a coarse pixel's rows share a neighbour; its columns get copies
        around = around.repeat_interleave(factor, 5).transpose(3, 4)
        fine = (shares[:, :, :, 0].unflatten(3, (height, factor)) * around).sum(2)
    else:
        fine = (shares * around).sum(2).unflatten(2, (factor, factor)).permute(0, 1, 4, 2, 5, 3)
    return fine.reshape(batch, channels, factor * height, factor * width).contiguous()
