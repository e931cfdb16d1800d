"""The two ends of a cost-volume network."""

from collections.abc import Sequence

from torch import Tensor, nn

from stereo_accel.kernels.runtime.checks import check_positive, disparity_range
from stereo_accel.ops._cost_volume import check_kind, cost_volume
from stereo_accel.ops._soft_argmin import soft_argmin


class CostVolume(nn.Module):
    """`ops.cost_volume` with its settings held. It maps two `[B, C, H, W]` views to a volume.

    Args:
        disparities: A count, or a range with any start and step. A third argument to a call takes
            its place, and may be a `[B, D, H, W]` tensor of each pixel's own hypotheses.
        kind: How the views are compared, as in `ops.cost_volume`.
        groups: The number of channel groups, for a correlation or a cosine.
        mask_left: Whether the left view is zero too where it has no match.

    Returns:
        `[B, C', D, H, W]`, when called.

    Example:
        >>> sa.nn.CostVolume(6)(*torch.randn(2, 1, 8, 4, 16)).shape
        torch.Size([1, 16, 6, 4, 16])
    """

    def __init__(
        self,
        disparities: int | range | None = None,
        *,
        kind: str = "concat",
        groups: int = 1,
        mask_left: bool = True,
    ) -> None:
        super().__init__()
        check_kind(kind, groups)
        self.disparities = None if disparities is None else disparity_range(disparities)
        self.kind, self.groups, self.mask_left = kind, groups, mask_left

    def forward(
        self, left: Tensor, right: Tensor, disparities: int | range | Tensor | None = None
    ) -> Tensor:
        disparities = self.disparities if disparities is None else disparities
        if disparities is None:
            raise ValueError(
                "pass disparities to CostVolume, when you build it or when you call it"
            )
        return cost_volume(
            left, right, disparities, kind=self.kind, groups=self.groups, mask_left=self.mask_left
        )

    def extra_repr(self) -> str:
        return (
            f"{self.disparities}, kind={self.kind!r}, groups={self.groups}, "
            f"mask_left={self.mask_left}"
        )


class SoftArgmin(nn.Module):
    """`ops.soft_argmin` as a module, called with a cost and optionally `size` and `values`.

    Args:
        align_corners: As in `F.interpolate`.
        top_k: Take the softmax over only this many of the likeliest levels.

    Returns:
        Float32 `[B, H', W']`, when called.

    Example:
        >>> sa.nn.SoftArgmin()(torch.randn(1, 6, 4, 8), (24, 16, 32)).shape
        torch.Size([1, 16, 32])
    """

    def __init__(self, *, align_corners: bool = False, top_k: int | None = None) -> None:
        super().__init__()
        if top_k is not None:
            check_positive(top_k=top_k)
        self.align_corners, self.top_k = align_corners, top_k

    def forward(
        self, cost: Tensor, size: Sequence[int] | None = None, values: Tensor | None = None
    ) -> Tensor:
        return soft_argmin(
            cost, size, align_corners=self.align_corners, values=values, top_k=self.top_k
        )

    def extra_repr(self) -> str:
        return f"align_corners={self.align_corners}, top_k={self.top_k}"
