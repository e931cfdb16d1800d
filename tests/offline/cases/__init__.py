"""Calls whose kernels are compiled for every supported GPU. One module per operator family.

A module defines `CASES`, which every test run compiles, and `MORE_CASES`, which `--exhaustive`
adds. Each maps a name to a function that calls the operator, forward and backward, on small CPU
tensors. Kernels are compiled in place of being launched, so the results are meaningless.
"""

import torch
from torch.utils._pytree import tree_leaves


def features(*shape, dtype=torch.bfloat16):
    tensor = torch.zeros(shape, dtype=dtype)
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()


def backpropagate(outputs):
    outputs = [output for output in tree_leaves(outputs) if output.requires_grad]
    torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])
