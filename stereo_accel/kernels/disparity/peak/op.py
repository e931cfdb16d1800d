"""The peak read-out's kernel as a PyTorch operator."""

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.registration import kernel_op


@kernel_op
def read_peak(cost: Tensor, prior: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    from stereo_accel.kernels.disparity.peak import kernels

    result = cost.new_empty((2, cost.shape[0], *rows.shape, *columns.shape), dtype=torch.float32)
    kernels.read_peak_forward(
        cost=cost.contiguous(),
        prior=prior.contiguous(),
        rows=rows.contiguous(),
        columns=columns.contiguous(),
        result=result,
        pixels=result.numel() // 2,
        depth=cost.shape[1],
        height=cost.shape[2],
        width=cost.shape[3],
        out_height=rows.shape[0],
        out_width=columns.shape[0],
    )
    return result
