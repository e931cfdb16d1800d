from functools import partial

import torch

from stereo_accel.nn.bilevel import AttentionBlock
from tests.offline.cases import backpropagate, features


def block(channels, dtype, patch):
    module = AttentionBlock(channels, patch=patch, cross=True).to(dtype)
    backpropagate(module(features(2, channels, 3, 9, dtype=dtype)))


CASES = {"patch 64 bfloat16": partial(block, 64, torch.bfloat16, 16)}
MORE_CASES = {"rows 64 bfloat16": partial(block, 64, torch.bfloat16, None)} | {
    f"patch {channels} {str(dtype)[6:]}": partial(block, channels, dtype, 16)
    for channels in (32, 48, 128)
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
}
