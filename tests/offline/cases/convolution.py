"""Convolutions, batch norm, resampling, the factorised first layer and the dense block."""

from functools import partial

import torch
from torch import nn

from stereo_accel.ops.convolution import conv_norm, convolve
from tests.offline.cases import backpropagate, features


def layer(dims, channels, dilation, dtype):
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dims == 2 else (nn.Conv3d, nn.BatchNorm3d)
    conv = conv(channels, channels, 3, 1, dilation, dilation, bias=False).to(dtype)
    return features(2, channels, *[4] * dims, dtype=dtype), conv, norm(channels)


def training(dims, channels, dilation, dtype=torch.bfloat16):
    x, conv, norm = layer(dims, channels, dilation, dtype)
    backpropagate(convolve(conv_norm(x, conv, norm, add=x, relu=True), conv))


@torch.no_grad()
def inference(dims, channels, dilation, dtype=torch.bfloat16):
    x, conv, norm = layer(dims, channels, dilation, dtype)
    conv_norm(x, conv, norm.eval(), add=x, relu=True)


def head(dtype=torch.bfloat16):
    conv = nn.Conv3d(32, 1, 3, padding=1, bias=False).to(dtype)
    backpropagate(convolve(features(1, 32, 4, 4, 4, dtype=dtype), conv))


CASES = {
    "3D training": partial(training, 3, 32, 1),
    "3D dilated inference": partial(inference, 3, 32, 2),
    "wide inference": partial(inference, 2, 128, 1),
    "head": head,
}
MORE_CASES = {}
