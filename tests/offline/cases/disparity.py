"""Volumes over per-pixel hypotheses, soft-argmin, the correlation lookup and convex upsampling."""

from functools import partial

import torch

import stereo_accel as sa
from tests.offline.cases import backpropagate, features


def soft_argmin(size, dtype=torch.bfloat16, align_corners=False, layout=torch.channels_last):
    cost = features(1, 6, 3, 5, dtype=dtype).contiguous(memory_format=layout)
    backpropagate(sa.ops.soft_argmin(cost, size, align_corners=align_corners))


def hypotheses(size, top_k, dtype=torch.bfloat16, layout=torch.contiguous_format):
    cost = features(1, 6, 3, 5, dtype=dtype).contiguous(memory_format=layout)
    values = features(1, *(size or (6, 3, 5)), dtype=torch.float32)
    backpropagate(sa.ops.soft_argmin(cost, size, values=values, top_k=top_k))


def sampled(kind, channels, groups, dtype=torch.bfloat16, layout=torch.channels_last):
    view = features(1, channels, 2, 9, dtype=dtype).contiguous(memory_format=layout)
    disparities = features(1, 3, 2, 9, dtype=torch.float32)
    backpropagate(sa.ops.cost_volume(view, view, disparities, kind=kind, groups=groups))


def lookup(radius, dtype=torch.bfloat16, channels=1, moves=False):
    pyramid = [features(1, 2, 16, channels, 16 >> level, dtype=dtype) for level in range(4)]
    x = torch.zeros(1, 2, 16, requires_grad=moves)
    backpropagate(sa.ops.correlation_lookup(pyramid, x, radius))


def upsample(factor, channels=1, dtype=torch.bfloat16, layout=torch.channels_last):
    weights = features(1, 9 * factor**2, 3, 5, dtype=dtype).contiguous(memory_format=layout)
    backpropagate(sa.ops.convex_upsample(torch.zeros(1, channels, 3, 5), weights, factor))


def upsample_at_full_size(normalised, layout):
    weights = features(1, 9, 12, 20, dtype=torch.float16).contiguous(memory_format=layout)
    backpropagate(sa.ops.convex_upsample(torch.zeros(1, 3, 5), weights, 4, normalised=normalised))


CASES = {
    "soft_argmin x4": partial(soft_argmin, (24, 12, 20)),
    "soft_argmin": partial(soft_argmin, None),
    "soft_argmin values top 2": partial(hypotheses, None, 2),
    "sampled correlation 64": partial(sampled, "correlation", 64, 8),
    "lookup radius 4": partial(lookup, 4),
    "upsample x4": partial(upsample, 4),
}
MORE_CASES = {
    "soft_argmin aligned": partial(soft_argmin, (24, 12, 20), align_corners=True),
    "soft_argmin x32": partial(soft_argmin, (192, 12, 20)),
    "soft_argmin x4 fp32": partial(soft_argmin, (24, 12, 20), torch.float32),
    "soft_argmin planar fp16": partial(
        soft_argmin, None, torch.float16, layout=torch.contiguous_format
    ),
    "soft_argmin values x2": partial(hypotheses, (12, 6, 10), None),
    "soft_argmin values x2 top 2": partial(hypotheses, (12, 6, 10), 2, torch.float16),
    "soft_argmin values last fp32": partial(
        hypotheses, None, 2, torch.float32, torch.channels_last
    ),
    "lookup radius 0 fp32": partial(lookup, 0, torch.float32),
    "lookup radius 255 fp16": partial(lookup, 255, torch.float16),
    "lookup in 8 channels fp32": partial(lookup, 4, torch.float32, 8, moves=True),
    "upsample full size": partial(upsample_at_full_size, False, torch.channels_last),
    "upsample normalised": partial(upsample_at_full_size, True, torch.contiguous_format),
    "upsample x1 fp16": partial(upsample, 1, dtype=torch.float16),
    "upsample x8 planar": partial(upsample, 8, 2, layout=torch.contiguous_format),
    "upsample x16 fp32": partial(upsample, 16, 4, torch.float32),
    "sampled planar fp16": partial(
        sampled, "correlation", 96, 8, torch.half, torch.contiguous_format
    ),
} | {
    f"sampled {kind} {channels} {str(dtype)[6:]}": partial(sampled, kind, channels, groups, dtype)
    for kind, channels, groups in (
        ("concat", 12, 1),
        ("difference", 320, 1),
        ("correlation", 320, 40),
        ("correlation", 512, 1),
        ("cosine", 160, 20),
        ("cosine", 512, 1),
    )
    for dtype in (torch.bfloat16, torch.float32)
}
