"""The residual dense block of MarsSQE and iPASSR."""

import torch
from torch import Tensor, nn

from stereo_accel.kernels.runtime.checks import check_positive
from stereo_accel.nn.stock import Stock
from stereo_accel.ops import dense_block


class ResidualDenseBlock(nn.Module):
    """Densely connected 3x3 convolutions, a 1x1 convolution, and a residual connection.

    A call takes `[B, channels, H, W]`, and returns the same shape and layout.

    Args:
        channels: Of the input and the result.
        layers: How many 3x3 layers there are.
        growth: The channels that each of them adds.
        negative_slope: Above 0, it makes `activation` a LeakyReLU in place of a ReLU.

    Example:
        >>> sa.nn.ResidualDenseBlock(8, layers=2, growth=4)(torch.rand(1, 8, 5, 6)).shape
        torch.Size([1, 8, 5, 6])
    """

    def __init__(
        self, channels: int, layers: int = 4, growth: int = 24, *, negative_slope: float = 0.0
    ) -> None:
        super().__init__()
        check_positive(channels=channels, layers=layers, growth=growth)
        self.layers = nn.ModuleList(
            nn.Conv2d(channels + i * growth, growth, 3, padding=1) for i in range(layers)
        )
        self.negative_slope = negative_slope
        self.fuse = nn.Conv2d(channels + layers * growth, channels, 1)
        self._stock = Stock(self, tensors=[name for name, _ in self.named_parameters()])
        self._stock_slope = negative_slope  # changing it turns the fused path off

    @property
    def negative_slope(self) -> float:
        """The slope of `activation`. Setting it replaces `activation`."""
        return getattr(self.activation, "negative_slope", 0.0)

    @negative_slope.setter
    def negative_slope(self, slope: float) -> None:
        if slope < 0:
            raise ValueError(f"negative_slope must not be negative, got {slope}")
        self.activation: nn.Module = nn.LeakyReLU(slope) if slope else nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        if (tensors := self._stock.read(self)) is None:
            return self._layer_by_layer(x)
        weights, biases = tensors[:-2:2], tensors[1:-2:2]
        return dense_block(x, weights, biases, *tensors[-2:], negative_slope=self._stock_slope)

    def _layer_by_layer(self, x: Tensor) -> Tensor:
        stack = x
        for layer in self.layers:
            stack = torch.cat([stack, self.activation(layer(stack))], 1)
        return x + self.fuse(stack)
