from functools import partial

import torch

import stereo_accel as sa
from tests.offline.cases import backpropagate, features


def stereo(channels, dtype, disparities=None):
    inputs = [features(1, channels, 2, 9, dtype=dtype) for _ in range(4)]
    backpropagate(sa.ops.stereo_attention(*inputs, disparities=disparities))


def biased(channels, dtype):
    inputs = [features(1, 2 * channels, 2, 9, dtype=dtype) for _ in range(4)]
    backpropagate(sa.ops.stereo_attention(*inputs, heads=2, bias=features(2, 17)))


def patches(channels, dtype):
    qkv = features(1, 3 * channels, 2, 9, dtype=dtype)
    backpropagate(sa.ops.patch_attention(*qkv.chunk(3, 1)))


CASES = {
    "stereo band 64 bfloat16": partial(stereo, 64, torch.bfloat16, range(4)),
    "biased 32 bfloat16": partial(biased, 32, torch.bfloat16),
}
MORE_CASES = {
    f"{case.__name__} {channels} {str(dtype)[6:]}": partial(case, channels, dtype)
    for case in (stereo, biased, patches)
    for channels in (16, 48, 128, 256)
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
}
