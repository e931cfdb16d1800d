"""Small parts that the networks share."""

from typing import Any

from torch import Tensor, nn

from stereo_accel.kernels.convolution.activation import LayerOutput
from stereo_accel.kernels.convolution.resample import average_pool
from stereo_accel.nn.convolution import ConvNorm3d
from stereo_accel.nn.fusion import FusedSequential, call
from stereo_accel.nn.stock import is_plain


class AveragePool2d(nn.AvgPool2d):
    """A window that is larger than the map shrinks to it."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        window = whole_window(self)
        return super().forward(x) if window is None else average_pool(x, window)


class AveragePool3d(nn.AvgPool3d):
    """A window that is larger than the volume shrinks to it."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        window = whole_window(self)
        return super().forward(x) if window is None else average_pool(x, window)


def whole_window(pool: Any) -> int | None:
    """The side of `pool`'s windows, if they are plain means that tile the input."""
    window = pool.kernel_size
    tiles = isinstance(window, int) and pool.stride == window and pool.padding == 0
    return window if tiles and not pool.ceil_mode and pool.divisor_override is None else None


def fusable_window(pool: Any) -> int | None:
    """The same, or None if `pool` has been replaced or has a hook."""
    ours = type(pool) in (AveragePool2d, AveragePool3d) and is_plain(pool)
    return whole_window(pool) if ours else None


def pooled(pool: nn.Module, x: LayerOutput) -> LayerOutput:
    window = fusable_window(pool)
    return call(pool, x) if window is None else LayerOutput(average_pool(x.read(), window), x.views)


def with_relus(*pairs: nn.Module) -> FusedSequential:
    return FusedSequential(*(layer for pair in pairs for layer in (pair, nn.ReLU())))


def residual_branch() -> FusedSequential:
    """What a residual block adds to a volume."""
    return FusedSequential(ConvNorm3d(32, 32), nn.ReLU(), ConvNorm3d(32, 32))


def head() -> FusedSequential:
    """Maps a volume to its `[B, 1, D, H, W]` cost."""
    return FusedSequential(
        ConvNorm3d(32, 32), nn.ReLU(), nn.Conv3d(32, 1, 3, padding=1, bias=False)
    )
