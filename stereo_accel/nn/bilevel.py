"""MarsSQE's two levels of attention: inside patches, and along rows of pixels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stereo_accel.kernels.attention.transformer import Block, attention_blocks
from stereo_accel.kernels.attention.transformer.shapes import EPS, EXPANSION
from stereo_accel.kernels.pointwise import MAX_FUSED_CHANNELS, check_parameters
from stereo_accel.kernels.restoration.onednn import linear, worth_convolving
from stereo_accel.kernels.restoration.tiling import TILE_PIXELS, in_tiles, worth_tiling
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.checks import (
    check_channels,
    check_heads,
    check_positive,
    check_rank,
    check_views,
)
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.precision import compute_dtype
from stereo_accel.nn.pairs import join_views, split_views
from stereo_accel.nn.position import PositionBias
from stereo_accel.nn.stock import Stock, is_plain
from stereo_accel.ops import epipolar_attention, patch_attention


def _call(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)


class AttentionBlock(nn.Module):
    """Attention and an MLP, each after a LayerNorm and added to its input.

    A call takes `[B, channels, H, W]`, and returns the same shape and layout.

    Args:
        channels: Of the input and the result.
        patch: The side of the tiles that attention runs in, or None for rows.
        cross: Whether keys and values come from the other view. The batch is then the left views
            followed by the right.
        heads: The number of attention heads.
        max_offset: For rows, adds a `PositionBias`. Across views, it is indexed by the disparity.

    Example:
        >>> block = sa.nn.PixelAttention(8).blocks[0]
        >>> block(torch.rand(2, 8, 3, 5)).shape
        torch.Size([2, 8, 3, 5])
    """

    def __init__(
        self,
        channels: int,
        *,
        patch: int | None,
        cross: bool,
        heads: int = 1,
        max_offset: int | None = None,
    ) -> None:
        super().__init__()
        check_heads(channels, heads)
        self.channels, self.patch, self.cross, self.heads = channels, patch, cross, heads
        self.position_bias = None if max_offset is None else PositionBias(heads, max_offset)
        self.norm1 = nn.LayerNorm(channels, EPS)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.out = nn.Linear(channels, channels)
        self.norm2 = nn.LayerNorm(channels, EPS)
        self.widen = nn.Linear(channels, EXPANSION * channels)
        self.activation = nn.GELU()
        self.narrow = nn.Linear(EXPANSION * channels, channels)
        names = [name for name, _ in self.named_parameters()]
        self._stock = Stock(self, tensors=names, live=("patch", "cross"))

    def forward(self, both: Tensor) -> Tensor:
        check_rank("BCHW", x=both)
        block = self._unedited(both)
        if block is None:
            return self._layer_by_layer(both)
        if self._fuses(both):
            return attention_blocks(both, [block])
        run = partial(self._layer_by_layer, apply=linear if worth_convolving(both) else _call)
        if worth_tiling(both, *block.parameters):
            return in_tiles(run, [both], *self._tile(both))
        return run(both)

    def _unedited(self, both: Tensor) -> Block | None:
        """Check the input, and describe the block for the kernels if its layers are stock."""
        check_channels(self.channels, x=both)
        if self.cross and both.shape[0] % 2:
            raise ValueError(f"x must hold both views, so an even batch, got {list(both.shape)}")
        if self.patch is not None:
            check_positive(patch=self.patch)
        fusable = self.heads == 1 and self.position_bias is None
        if not fusable or (parameters := self._stock.read(self)) is None:
            return None
        check_parameters(both, parameters[2])
        return Block(parameters, self.patch, self.cross)

    def _fuses(self, x: Tensor) -> bool:
        """Blocks too wide to fuse call their layers, and so still use the attention kernels."""
        name = "PatchAttention" if self.patch else "PixelAttention"
        fits = self.channels <= MAX_FUSED_CHANNELS and x.numel() > 0
        return fits and use_kernel(name, x, dtype=compute_dtype(x))

    def _layer_by_layer(self, both: Tensor, apply: Callable[..., Tensor] = _call) -> Tensor:
        x = both.permute(0, 2, 3, 1)
        query, key, value = apply(self.qkv, self.norm1(x)).permute(0, 3, 1, 2).chunk(3, 1)
        half = x.shape[0] // 2
        if self.cross:
            key, value = (torch.cat([t[half:], t[:half]]) for t in (key, value))
        rows = partial(epipolar_attention, heads=self.heads)
        bias = None if self.position_bias is None else self.position_bias(x.shape[2])
        if self.patch is not None:
            attended = patch_attention(query, key, value, patch=self.patch, heads=self.heads)
        elif self.cross and bias is not None:  # a disparity is the opposite offset in each view
            left = rows(query[:half], key[:half], value[:half], bias=bias)
            right = rows(query[half:], key[half:], value[half:], bias=bias.flip(1))
            attended = torch.cat([left, right])
        else:
            attended = rows(query, key, value, bias=bias)
        x = x + apply(self.out, attended.permute(0, 2, 3, 1))
        x = x + apply(self.narrow, self.activation(apply(self.widen, self.norm2(x))))
        return in_layout_of(both, x.permute(0, 3, 1, 2))

    def _tile(self, both: Tensor) -> tuple[int, int]:
        """Whole rows or patches, of about TILE_PIXELS in all of the batch."""
        batch, _, _, width = both.shape
        if self.patch is None:
            return math.ceil(TILE_PIXELS / (batch * width)), width
        patches = math.ceil(TILE_PIXELS / (batch * self.patch**2))
        across = min(patches, math.ceil(width / self.patch))
        return patches // across * self.patch, across * self.patch

    def extra_repr(self) -> str:
        return f"patch={self.patch}, cross={self.cross}"


class AttentionBlocks(nn.Sequential):
    """A `Sequential` in which each fused block also normalises its result for the next."""

    def forward(self, both: Tensor) -> Tensor:
        modules: list[Any] = list(self)
        plain = modules and all(is_plain(module, AttentionBlock) for module in modules)
        check_rank("BCHW", x=both)
        if plain and modules[0]._fuses(both):
            blocks = [module._unedited(both) for module in modules]
            if all(block is not None for block in blocks):
                return attention_blocks(both, blocks)
        return super().forward(both)


class _TwoBlocks(nn.Module):
    def __init__(self, channels: int, crosses: tuple[bool, bool], **options: Any) -> None:
        super().__init__()
        self.channels = channels
        self.blocks = AttentionBlocks(
            *(AttentionBlock(channels, cross=cross, **options) for cross in crosses)
        )

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        check_views(left, right, self.channels)
        return split_views(self.blocks(join_views(left, right)), left)


class PatchAttention(_TwoBlocks):
    """Two transformer blocks that attend inside each patch: within a view, and then across.

    A call takes `left` and `right`, each `[B, channels, H, W]`, and returns two such tensors.

    Args:
        channels: Of each view.
        patch: A patch's side. One that the image's edge cuts attends to its real pixels.
        heads: The number of attention heads. With several, the per-pixel layers are not fused.

    Example:
        >>> left, right = sa.nn.PatchAttention(8, patch=4)(*torch.rand(2, 1, 8, 5, 6))
        >>> left.shape
        torch.Size([1, 8, 5, 6])
    """

    def __init__(self, channels: int, patch: int = 16, *, heads: int = 1) -> None:
        check_positive(patch=patch)
        super().__init__(channels, (False, True), patch=patch, heads=heads)


class PixelAttention(_TwoBlocks):
    """Two transformer blocks that attend along each row: across the views, and then within.

    A call takes `left` and `right`, each `[B, channels, H, W]`, and returns two such tensors.

    Args:
        channels: Of each view.
        heads: The number of attention heads.
        max_offset: Gives each block a `PositionBias` over offsets up to this. With it or with
            several heads, the per-pixel layers are not fused.

    Example:
        >>> left, right = sa.nn.PixelAttention(8)(*torch.rand(2, 1, 8, 5, 6))
        >>> left.shape
        torch.Size([1, 8, 5, 6])
    """

    def __init__(self, channels: int, *, heads: int = 1, max_offset: int | None = None) -> None:
        super().__init__(channels, (True, False), patch=None, heads=heads, max_offset=max_offset)
