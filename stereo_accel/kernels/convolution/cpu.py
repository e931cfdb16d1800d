"""Float32 inference on the CPU, where arithmetic bounds a convolution.

The norm is folded into the weights in each call. A 3x3x3 convolution takes Winograd's F(4, 3)
along the depth: six 2D convolutions give four planes, in place of twelve. Its planes pass through
in small groups, so that the transforms, the residual and the activation find them in the cache.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stereo_accel.kernels.convolution.activation import IDENTITY, Activation
from stereo_accel.kernels.convolution.batch_norm.reference import finish
from stereo_accel.kernels.convolution.conv.reference import Geometry, geometry_of, keeping_size
from stereo_accel.kernels.runtime.backend import selected, tracing
from stereo_accel.kernels.runtime.layout import channels_last, empty_channels_last
from stereo_accel.kernels.runtime.precision import compute_dtype

# A polynomial's values at these points and at infinity determine it. These round the least.
_POINTS = (1.0, 0.0, -1.0, 0.5, -2.0)
_GROUP_ELEMENTS = 1 << 18  # in each of a group's six inputs
FEWEST_PIXELS = 2048  # that make folding worth its cost, with 16 channels or more


def _evaluation(coefficients: int) -> Tensor:
    rows = [[point**power for power in range(coefficients)] for point in _POINTS]
    return torch.tensor([*rows, [0] * (coefficients - 1) + [1]], dtype=torch.float64, device="cpu")


_OF_INPUTS = _evaluation(6).inverse().T.float().contiguous()
_OF_WEIGHTS = _evaluation(3).float()
_OF_PRODUCTS = _evaluation(4).T.float().contiguous()


def is_small(x: Tensor) -> bool:
    return x.numel() < FEWEST_PIXELS * max(x.shape[1], 16)


def applies(x: Tensor, conv: Any, *others: Tensor | None) -> bool:
    """Whether this is float32 inference on the CPU, on an input that is not tiny."""
    if type(x) is not Tensor or not x.is_cpu or tracing() or is_small(x):
        return False
    weight = conv.weight
    tensors = [each for each in (x, weight, conv.bias, *others) if each is not None]
    return (
        selected() != "reference"
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        and x.shape[1] == conv.in_channels
        and compute_dtype(x) == torch.float32
        and all(each.dtype == torch.float32 for each in tensors)
    )


def conv_norm(
    x: Tensor, conv: Any, norm: Any, add: Tensor | None, activation: Activation
) -> Tensor:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
    weight = conv.weight.unflatten(0, (conv.groups, -1))
    channels = (1, -1) if conv.transposed else (-1, 1)
    weight = (weight * scale.view(conv.groups, *channels, *[1] * (x.dim() - 2))).flatten(0, 1)
    bias = torch.addcmul(norm.bias, mean, scale, value=-1)
    return convolve(x, weight, bias, geometry_of(conv), add, activation)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    add: Tensor | None = None,
    activation: Activation = IDENTITY,
) -> Tensor:
    dilation, last = geometry[2][0], x.stride(1) == 1
    if weight.shape[2:] == (3, 3, 3) and geometry == keeping_size(3, dilation):
        if len(weight) == 1 and dilation == 1:
            return finish(_to_one_channel(channels_last(x), weight, bias), add, activation)
        if suits_winograd(x, weight, dilation):
            out = _by_winograd(channels_last(x), weight, bias, dilation, add, activation)
            return out if last else out.contiguous()
    out = torch.convolution(x, weight, bias, *geometry)
    return finish(channels_last(out) if last else out, add, activation)


def suits_winograd(x: Tensor, weight: Tensor, dilation: int) -> bool:
    batch, channels, depth, height, _ = x.shape
    if min(weight.shape[:2]) < 16 or depth <= 2 * dilation:
        return False
    # PyTorch runs a lone volume this small without oneDNN, several times slower.
    return (batch == 1 and channels * depth * height <= 20480) or (
        depth >= 12 and x.numel() >= 1 << 20
    )


def _to_one_channel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One output would fill one lane of a vector. The three taps along the depth fill three."""
    batch, _, depth, *_ = x.shape
    planes = F.conv2d(x.transpose(1, 2).flatten(0, 1), weight[0].transpose(0, 1), padding=1)
    before, here, after = planes.unflatten(0, (batch, depth)).unbind(2)
    out = here.contiguous() if bias is None else here + bias
    out[:, 1:] += before[:, :-1]
    out[:, :-1] += after[:, 1:]
    return out[:, None]


def _by_winograd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dilation: int,
    add: Tensor | None,
    activation: Activation,
) -> Tensor:
    batch, inputs, depth, height, width = x.shape
    out = empty_channels_last((batch, len(weight), depth, height, width), x)
    filters = torch.tensordot(_OF_WEIGHTS, weight.permute(2, 0, 3, 4, 1), 1).movedim(-1, 2).unbind()
    sources, targets = _as_planes(x), _as_planes(out)
    added = None if add is None else _as_planes(channels_last(add.expand_as(out)))
    # With dilation, planes that are congruent modulo it form a convolution of their own.
    tiles = [
        (image, first + phase)
        for image in range(batch)
        for first in range(0, depth, 4 * dilation)
        for phase in range(min(dilation, depth - first))
    ]
    size = min(max(_GROUP_ELEMENTS // sources.shape[2], 1), len(tiles))
    values, products = (each.new_empty((6, size, each.shape[2])) for each in (sources, targets))
    for start in range(0, len(tiles), size):
        group = tiles[start : start + size]
        for place, (image, first) in enumerate(group):
            padded = int(first < dilation)
            planes = sources[image, first + (padded - 1) * dilation :: dilation][: 6 - padded]
            torch.mm(_OF_INPUTS[:, padded : padded + len(planes)], planes, out=values[:, place])
        for point, part in enumerate(values[:, : len(group)]):
            images = part.view(-1, height, width, inputs).movedim(-1, 1)
            # Every output weighs the first point by 1, so the bias goes there.
            product = F.conv2d(
                images, filters[point], None if point else bias, 1, dilation, dilation
            )
            products[point, : len(group)] = product.movedim(1, -1).flatten(1)
        for place, (image, first) in enumerate(group):
            wanted = slice(first, first + 4 * dilation, dilation)
            planes = targets[image, wanted]
            torch.mm(_OF_PRODUCTS[: len(planes)], products[:, place], out=planes)
            result = finish(planes, None if added is None else added[image, wanted], activation)
            if result is not planes:
                planes.copy_(result)
    return out


def _as_planes(x: Tensor) -> Tensor:
    return x.movedim(1, -1).flatten(2)
