"""NAFSSR's two blocks, with the published parameter names and call signatures."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stereo_accel.kernels.restoration.naf import naf_chain
from stereo_accel.kernels.restoration.naf.reference import local_mean
from stereo_accel.kernels.restoration.naf.weights import BLOCK_TENSORS, EPS, SCAM_TENSORS
from stereo_accel.kernels.runtime.checks import check_heads, check_positive, check_rank, check_views
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.nn.norm import LayerNorm2d
from stereo_accel.nn.pairs import join_views, split_views
from stereo_accel.nn.position import PositionBias
from stereo_accel.nn.stock import Stock
from stereo_accel.ops import stereo_attention

Window = tuple[int, int] | None


class Queries(NamedTuple):
    """The queries of `depth` SCAMs, each view's stacked as `[depth * B, C, H, W]`."""

    left: Tensor
    right: Tensor
    depth: int = 1
    kept: Tensor | None = None  # 0 for each SCAM that stochastic depth skipped, and 1 otherwise


class SimpleGate(nn.Module):
    """The product of the two halves of the channels."""

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return first * second


class LocalPool(nn.Module):
    """The mean over a `window` around each pixel, or with None, each image's mean."""

    def __init__(self, window: Window) -> None:
        super().__init__()
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        return local_mean(x.permute(0, 2, 3, 1), self.window).permute(0, 3, 1, 2).to(x.dtype)

    def extra_repr(self) -> str:
        return f"window={self.window}"


class NAFBlock(nn.Module):
    """NAFNet's block: `block(x)` keeps the shape of `x`, `[B, channels, H, W]`.

    It runs fused while its layers are the ones that it was built with, and otherwise calls them.

    Args:
        channels: The width of the features.
        pool_window: The `(height, width)` that channel attention pools over. None pools over the
            whole image.

    Example:
        >>> block = sa.nn.NAFBlock(8, pool_window=(3, 9))
        >>> block(torch.rand(1, 8, 4, 12)).shape
        torch.Size([1, 8, 4, 12])
    """

    def __init__(self, channels: int, *, pool_window: Window = None) -> None:
        super().__init__()
        check_positive(channels=channels)
        self.conv1 = nn.Conv2d(channels, 2 * channels, 1)
        self.conv2 = nn.Conv2d(2 * channels, 2 * channels, 3, padding=1, groups=2 * channels)
        self.conv3 = nn.Conv2d(channels, channels, 1)
        pool = LocalPool(checked_window(pool_window))
        self.sca: Any = nn.Sequential(pool, nn.Conv2d(channels, channels, 1))
        self.sg = SimpleGate()
        self.conv4 = nn.Conv2d(channels, 2 * channels, 1)
        self.conv5 = nn.Conv2d(channels, channels, 1)
        self.norm1, self.norm2 = LayerNorm2d(channels, EPS), LayerNorm2d(channels, EPS)
        self.beta, self.gamma = _zero_gain(channels), _zero_gain(channels)
        self._stock = Stock(self, BLOCK_TENSORS, live=("window",))

    @property
    def pool_window(self) -> Window:
        return self.sca[0].window

    @pool_window.setter
    def pool_window(self, window: Window) -> None:
        self.sca[0].window = checked_window(window)

    def fused_tensors(self) -> list[Tensor] | None:
        """What `naf_chain` takes of this block, or None if its layers have been edited."""
        return self._stock.read(self)

    def forward(self, inp: Tensor) -> Tensor:
        if (tensors := self.fused_tensors()) is not None:
            return naf_chain(inp, [tensors], window=self.pool_window)[0]
        check_rank("BCHW", x=inp)
        gated = self.sg(self.conv2(self.conv1(self.norm1(inp))))
        x = inp + self.beta * self.conv3(gated * self.sca(gated))
        x = x + self.gamma * self.conv5(self.sg(self.conv4(self.norm2(x))))
        return in_layout_of(inp, x)


class SCAM(nn.Module):
    """NAFSSR's stereo cross-attention: `scam(x_l, x_r)` merges each view into the other.

    Both views, and both results, are `[B, channels, H, W]`. It runs fused while its layers are the
    ones that it was built with, and otherwise calls them.

    Args:
        channels: The width of the features.
        heads: The number of attention heads.
        max_offset: Adds a `PositionBias` over disparities up to this. With it or with several
            heads, the per-pixel layers are called around `stereo_attention`'s kernels.

    Example:
        >>> left, right = sa.nn.SCAM(8)(torch.rand(1, 8, 4, 12), torch.rand(1, 8, 4, 12))
        >>> left.shape
        torch.Size([1, 8, 4, 12])
    """

    def __init__(self, channels: int, *, heads: int = 1, max_offset: int | None = None) -> None:
        super().__init__()
        check_heads(channels, heads)
        self.channels, self.heads = channels, heads
        self.position_bias = None if max_offset is None else PositionBias(heads, max_offset)
        self.norm_l, self.norm_r = LayerNorm2d(channels, EPS), LayerNorm2d(channels, EPS)
        self.l_proj1, self.r_proj1 = (nn.Conv2d(channels, channels, 1) for _ in range(2))
        self.beta, self.gamma = _zero_gain(channels), _zero_gain(channels)
        self.l_proj2, self.r_proj2 = (nn.Conv2d(channels, channels, 1) for _ in range(2))
        self._stock = Stock(self, SCAM_TENSORS)

    def fused_tensors(self) -> list[Tensor] | None:
        """What `naf_chain` takes of this SCAM, or None if its layers have been edited."""
        return self._stock.read(self) if self.heads == 1 and self.position_bias is None else None

    def forward(
        self, x_l: Tensor, x_r: Tensor, *, queries: list[Queries] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Both views' results. Their queries are appended to `queries`, if that is given."""
        check_views(x_l, x_r, self.channels)
        if (tensors := self.fused_tensors()) is not None:
            both, pair = naf_chain(
                join_views(x_l, x_r),
                fusions=[tensors],
                return_queries=queries is not None,
                overwrite=True,
            )
            views = split_views(both, x_l)
        else:
            pair = [self.l_proj1(self.norm_l(x_l)), self.r_proj1(self.norm_r(x_r))]
            values = self.l_proj2(x_l), self.r_proj2(x_r)
            bias = None if self.position_bias is None else self.position_bias(x_l.shape[3])
            if queries is not None and (self.heads > 1 or bias is not None):
                raise ValueError("the consistency loss needs SCAMs with one head and no bias")
            to_left, to_right = stereo_attention(
                pair[0], pair[1], *values, heads=self.heads, bias=bias
            )
            views = (
                in_layout_of(x_l, x_l + self.beta * to_left),
                in_layout_of(x_l, x_r + self.gamma * to_right),
            )
        if queries is not None:
            queries.append(Queries(pair[0], pair[1]))
        return views


def checked_window(window: Window) -> Window:
    if window is None:
        return None
    if len(window) != 2 or any(not isinstance(side, int) or side < 1 for side in window):
        raise ValueError(f"pool_window must be a positive (height, width) or None, got {window!r}")
    return window[0], window[1]


def _zero_gain(channels: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(1, channels, 1, 1))
