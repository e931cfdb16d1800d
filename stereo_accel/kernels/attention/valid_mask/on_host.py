"""The reference's two mask operations for a CPU, which can label regions directly."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from stereo_accel.kernels.attention.valid_mask.reference import close as close

_WITHIN_A_SAMPLE = np.pad(np.ones((1, 3, 3), bool), ((1, 1), (0, 0), (0, 0)))


def drop_small_regions(mask: Tensor, min_size: int) -> Tensor:
    labels = ndimage.label(mask.numpy(), _WITHIN_A_SAMPLE)[0]
    return mask & torch.from_numpy((np.bincount(labels.ravel()) >= min_size)[labels])
