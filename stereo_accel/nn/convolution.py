"""A convolution and its batch norm as one module."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from stereo_accel.kernels.runtime.checks import check_positive
from stereo_accel.nn.fusion import ConvNorm

Sizes = int | Sequence[int]
_LAYERS: dict[int, Any] = {2: (nn.Conv2d, nn.BatchNorm2d), 3: (nn.Conv3d, nn.BatchNorm3d)}


class _Padded(ConvNorm):
    _axes: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        *,
        groups: int = 1,
        activation: nn.Module | None = None,
    ) -> None:
        kernel_size = _per_axis("kernel_size", kernel_size, self._axes)
        stride = _per_axis("stride", stride, self._axes)
        dilation = _per_axis("dilation", dilation, self._axes)
        padding = tuple(d * (k // 2) for k, d in zip(kernel_size, dilation, strict=True))
        conv, norm = _LAYERS[self._axes]
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(conv(in_channels, out_channels, *geometry, bias=False), norm(out_channels))
        if activation is not None:
            self.append(activation)


class ConvNorm2d(_Padded):
    """`activation(norm(conv(x)) + add)`, fused. It is called as `module(x, add=None)`.

    It is a sequence of an `nn.Conv2d` without a bias, an `nn.BatchNorm2d` and the activation, and
    has that sequence's state-dict keys. It is fastest on channels-last tensors.

    Args:
        in_channels: Of `x`, which is `[B, in_channels, H, W]`.
        out_channels: Of the result, and of `add`.
        kernel_size: One size, or one for each axis. The input is padded so that an odd kernel
            gives the input's size divided by `stride`.
        stride: One, or one for each axis.
        dilation: One, or one for each axis.
        groups: As in PyTorch's convolutions.
        activation: Any module. `ReLU`, `LeakyReLU` and `ReLU6` are fused.

    Returns:
        `[B, out_channels, H', W']`, when called.

    Example:
        >>> layer, x = sa.nn.ConvNorm2d(8, 8, activation=torch.nn.ReLU()), torch.randn(2, 8, 4, 6)
        >>> layer(x, add=x).shape
        torch.Size([2, 8, 4, 6])
    """

    _axes = 2


class ConvNorm3d(_Padded):
    """`ConvNorm2d` for `[B, C, D, H, W]` volumes, with an `nn.Conv3d` and an `nn.BatchNorm3d`.

    Args:
        in_channels: Of `x`.
        out_channels: Of the result, and of `add`.
        kernel_size: One size, or one for each axis. The input is padded so that an odd kernel
            gives the input's size divided by `stride`.
        stride: One, or one for each axis.
        dilation: One, or one for each axis.
        groups: As in PyTorch's convolutions.
        activation: Any module. `ReLU`, `LeakyReLU` and `ReLU6` are fused.

    Returns:
        `[B, out_channels, D', H', W']`, when called.

    Example:
        >>> sa.nn.ConvNorm3d(8, 16, (1, 3, 3), (1, 2, 2))(torch.randn(1, 8, 4, 4, 6)).shape
        torch.Size([1, 16, 4, 2, 3])
    """

    _axes = 3


def _per_axis(name: str, sizes: Sizes, axes: int) -> tuple[int, ...]:
    each = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * axes
    if len(each) != axes:
        raise ValueError(f"{name} must be one integer or {axes} of them, got {sizes!r}")
    for size in each:
        check_positive(**{name: size})
    return each
