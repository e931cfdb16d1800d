"""Initialisations for short runs, with which a network is useful from its first step."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import nn

from stereo_accel.models.disparity.features import STAGES, WINDOWS


@torch.no_grad()
def quick_start_restoration(model: nn.Module) -> None:
    """Zero the last convolution, and make the first respond to detail more than to brightness."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    first = next(conv for conv in convolutions if conv.in_channels == 3)
    last = [conv for conv in convolutions if conv.kernel_size == (3, 3)][-1]
    brightness = first.weight.mean((2, 3), keepdim=True)
    first.weight.copy_(6 * (first.weight - brightness) + 1.5 * brightness)
    for conv in convolutions:
        if conv.bias is not None and conv.kernel_size == (3, 3) and conv.groups == 1:
            conv.bias.zero_()
    assert first.bias is not None
    first.bias.copy_(-0.45 * first.weight.sum((1, 2, 3)))
    last.weight.zero_()


@torch.no_grad()
def quick_start_disparity(model: Any) -> None:
    """Make the residual blocks identities, and the first 3D convolution compare the two views.

    The pooling pyramid is disabled permanently (ReLU passes no gradient at zero): what it would
    learn from small crops does not hold on whole images.
    """
    features = model.feature_extraction
    for block in chain(*(getattr(features, stage) for stage in STAGES)):
        block.conv2[1].weight.zero_()
    for name in WINDOWS if model.pyramid else ():
        getattr(features, name)[1][1].weight.zero_()
    for blocks in getattr(model, "encoder", []):
        for block in blocks:
            block.conv[1].weight.fill_(0.3)
    for stage in getattr(model, "decoder", []):
        stage.project[1].weight.fill_(0.3)
        stage.block.conv[1].weight.fill_(0.3)
    # After the ReLU, each pair of channels holds the absolute difference of one projection.
    weight = model.dres0[0][0].weight
    projections = 0.2 * nn.init.orthogonal_(torch.empty(len(weight) // 2, weight.shape[1] // 2))
    difference = torch.cat([projections, -projections], 1)
    weight.mul_(0.2)[:, :, 1, 1, 1] += torch.cat([difference, -difference])


def without_unused_blocks(model: Any, kept: tuple[int, ...]) -> nn.Module:
    """A network that shares `model`'s tensors, with only the first `kept` blocks of each stage.

    The others must add nothing, as after `quick_start_disparity`, so the two compute the same.
    """
    shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
    network = copy.deepcopy(model, shared)
    for name, count in zip(STAGES, kept, strict=True):
        stage = getattr(network.feature_extraction, name)
        fewest = sum(getattr(block, "downsample", None) is not None for block in stage)
        if not fewest <= count <= len(stage):
            raise ValueError(f"feature_blocks: {name} takes {fewest} to {len(stage)}, got {count}")
        for block in list(stage)[count:]:
            if block.conv2[1].weight.any() or block.conv2[1].bias.any():
                raise ValueError(
                    f"feature_blocks leaves out blocks of {name} that are in use: it needs "
                    "quick_start, or weights that were trained with no more blocks than this"
                )
            block.requires_grad_(False)
        del stage[count:]
    return network
