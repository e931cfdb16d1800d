"""Parallax attention with valid masks: PASSRnet's PAM and iPASSR's biPAM."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from stereo_accel.kernels.attention.maps import Maps, as_image, as_rows
from stereo_accel.kernels.attention.match_statistics import (
    attention_received,
    match_agreement,
    suits_stored_maps,
)
from stereo_accel.kernels.attention.match_statistics.reference import agreement_of
from stereo_accel.kernels.attention.valid_mask import valid_mask
from stereo_accel.kernels.runtime.checks import check_alike, check_positive, check_views
from stereo_accel.kernels.runtime.layout import in_layout_of
from stereo_accel.kernels.runtime.precision import at_least_float32, autocast
from stereo_accel.ops import epipolar_attention, stereo_attention

# biPAM matches on the outputs of this many earlier blocks, which it keeps in separate groups.
LEVELS = 4
# A pixel counts as valid if attention leads back to within this many pixels of it.
REACH = 2
SHARPNESS = 5


class Parallax(NamedTuple):
    """Features with the other view merged in, and `[B, 1, H, W]` masks of what that view sees."""

    left: Tensor
    right: Tensor | None
    valid_left: Tensor
    valid_right: Tensor | None


class ParallaxAttention(nn.Module):
    """PAM, or with `bidirectional`, biPAM, under their published parameter names.

    PAM takes `(left, right)` and gives the left view only, with a mask of 0 and 1. biPAM also
    takes each view's matching features, `[B, 4 * channels, H, W]`, and gives both views, with soft
    masks. The result is a named tuple of `left` and `right`, `[B, channels, H, W]`, and
    `valid_left` and `valid_right`, `[B, 1, H, W]`. Every layer is called, so edits apply.

    Args:
        channels: The width of both views' features, `[B, channels, H, W]`.
        bidirectional: Whether this is biPAM.

    Example:
        >>> result = sa.nn.ParallaxAttention(8)(torch.rand(1, 8, 4, 12), torch.rand(1, 8, 4, 12))
        >>> result.left.shape, result.valid_left.shape
        (torch.Size([1, 8, 4, 12]), torch.Size([1, 1, 4, 12]))
    """

    def __init__(self, channels: int = 64, *, bidirectional: bool = False) -> None:
        super().__init__()
        check_positive(channels=channels)
        self.channels, self.bidirectional = channels, bidirectional
        if not bidirectional:
            self.b1, self.b2, self.b3 = (nn.Conv2d(channels, channels, 1) for _ in range(3))
            self.rb = _Residual(channels, groups=1, bias=False)
            self.fusion = nn.Conv2d(2 * channels + 1, channels, 1)
            return
        if channels % LEVELS:
            raise ValueError(f"channels must be a multiple of {LEVELS} for biPAM, got {channels}")
        wide = LEVELS * channels
        self.bq, self.bs = (nn.Conv2d(wide, channels, 1, groups=LEVELS) for _ in range(2))
        self.rb = _Residual(wide, groups=LEVELS, bias=True)
        self.bn = nn.BatchNorm2d(wide)

    def forward(
        self,
        left: Tensor,
        right: Tensor,
        matching_left: Tensor | None = None,
        matching_right: Tensor | None = None,
    ) -> Parallax:
        check_views(left, right, self.channels)
        if not self.bidirectional:
            if matching_left is not None or matching_right is not None:
                raise ValueError("matching features need ParallaxAttention(bidirectional=True)")
            return self._merge_into_left(left, right)
        if matching_left is None or matching_right is None:
            raise ValueError("biPAM needs matching_left and matching_right")
        check_views(matching_left, matching_right, LEVELS * self.channels)
        check_alike(channels=False, dtype=False, left=left, matching_left=matching_left)
        queries = (
            self.bq(self.rb(self.bn(matching_left))),
            self.bs(self.rb(self.bn(matching_right))),
        )
        return _merge_both(left, right, *(query - query.mean(3, keepdim=True) for query in queries))

    def _merge_into_left(self, left: Tensor, right: Tensor) -> Parallax:
        own, other = self.rb(left), self.rb(right)
        query, key = self.b1(own), self.b2(other)
        valid = valid_mask(attention_received(self.b1(other), self.b2(own), 1.0))
        valid = valid[:, None].to(left.dtype)
        warped = epipolar_attention(query, key, self.b3(right), scale=1.0)
        fused = self.fusion(torch.cat(autocast(warped, left, valid), 1))
        return Parallax(in_layout_of(left, fused), None, valid, None)


class _Residual(nn.Module):
    def __init__(self, channels: int, groups: int, bias: bool) -> None:
        super().__init__()
        first, second = (
            nn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=bias) for _ in range(2)
        )
        self.body = nn.Sequential(first, nn.LeakyReLU(0.1, inplace=True), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def _merge_both(left: Tensor, right: Tensor, query_left: Tensor, query_right: Tensor) -> Parallax:
    if suits_stored_maps(query_left):
        maps = Maps.of(
            as_rows(at_least_float32(query_left)), as_rows(at_least_float32(query_right)), 1.0
        )
        agreement = agreement_of(Maps(*(each.detach() for each in maps)), REACH)
        agreement = agreement.view(2, left.shape[0], *left.shape[2:])
        warped = maps.warp(*(as_rows(view.to(maps.left.dtype)) for view in (left, right)))
        to_left, to_right = (as_image(rows, left) for rows in warped)
    else:
        agreement = match_agreement(query_left, query_right, 1.0, REACH)
        to_left, to_right = stereo_attention(query_left, query_right, left, right, scale=1.0)
    valid_left, valid_right = torch.tanh(SHARPNESS * agreement)[:, :, None].to(left.dtype).unbind()
    left = torch.lerp(left, to_left.to(left.dtype), valid_left)
    right = torch.lerp(right, to_right.to(right.dtype), valid_right)
    return Parallax(left, right, valid_left, valid_right)
