"""Convolutions, batch norm, resampling and the factorised first layer."""

from functools import partial

import torch
from torch import nn

import stereo_accel as sa
from stereo_accel.kernels.convolution.resample import average_pool, resize
from tests.offline.cases import backpropagate, features


def layer(dims, channels, training, dtype=torch.bfloat16, planar=False):
    kind = sa.nn.ConvNorm2d if dims == 2 else sa.nn.ConvNorm3d
    module = kind(channels, channels, activation=nn.ReLU()).to(dtype).train(training)
    x = features(2, channels, *[4] * dims, dtype=dtype)
    x = x.contiguous() if planar else x
    with torch.set_grad_enabled(training):
        backpropagate(module(x, x))


def own_layers(planar, dtype):
    """As another program has them: with biases, any width, and norms that may be frozen."""
    for channels in 20, 96:
        for training in True, False:
            runs = [
                (nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels), nn.ReLU6())
                for _ in range(2)
            ]
            module = sa.nn.FusedSequential(*runs[0], *runs[1]).to(dtype).train(training)
            x = features(2, channels, 4, 4, dtype=dtype)
            backpropagate(module(x.contiguous() if planar else x))


def head(dtype=torch.bfloat16):
    last = nn.Conv3d(32, 1, 3, padding=1, bias=False)
    module = sa.nn.FusedSequential(sa.nn.ConvNorm3d(8, 32, 1), nn.ReLU(), last).to(dtype)
    backpropagate(module(features(1, 8, 4, 4, 4, dtype=dtype)))


def first_layer(dtype=torch.bfloat16):
    view, weight = features(1, 32, 4, 4, dtype=dtype), features(32, 64, 3, 3, 3, dtype=dtype)
    backpropagate(sa.ops.cost_volume_conv(view, view, weight, 4))


def resampling(dtype=torch.bfloat16):
    backpropagate(resize(average_pool(features(1, 32, 4, 4, 4, dtype=dtype), 2), (4, 4, 4)))


def model(kind, training, dtype):
    network = kind(32, feature_blocks=(3, 2, 1, 1)).to(dtype).train(training)
    with torch.set_grad_enabled(training):
        backpropagate(network(*torch.zeros(2, 2, 3, 32, 32)))


CASES = {
    "3D training": partial(layer, 3, 32, True),
    "3D inference": partial(layer, 3, 32, False),
    "2D training": partial(layer, 2, 64, True),
    "planar float32": partial(layer, 2, 64, True, torch.float32, planar=True),
    "head": head,
    "first layer": first_layer,
    "resampling": resampling,
}
MORE_CASES = {}
for label, dtype in ("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32):
    for planar in False, True:
        name = f"own layers {'planar ' * planar}{label}"
        MORE_CASES[name] = partial(own_layers, planar, dtype)
    for kind in sa.models.SLEDNet, sa.models.PSMNet:
        for mode in "training", "inference":
            case = partial(model, kind, mode == "training", dtype)
            MORE_CASES[f"{kind.__name__} {mode} {label}"] = case
