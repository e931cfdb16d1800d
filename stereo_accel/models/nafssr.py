"""NAFSSR and SC-NAFSSR: stereo super-resolution."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from stereo_accel.kernels.runtime.checks import check_positive, check_views
from stereo_accel.kernels.runtime.precision import at_least_float32
from stereo_accel.kernels.runtime.private import has_global_hooks
from stereo_accel.kernels.runtime.recording import replayed
from stereo_accel.nn.naf import LocalPool, Queries, Window, checked_window
from stereo_accel.nn.naf_body import Body, Stage, StochasticDepth, call_on_views, consistency_of
from stereo_accel.nn.pairs import join_views, split_views
from stereo_accel.nn.stock import is_plain

SIZES = {"T": (48, 16), "S": (64, 32), "B": (96, 64), "L": (128, 128)}  # width, blocks


class NAFSSR(nn.Module):
    """Stereo super-resolution: `model(left, right)` gives both views `scale` times as large.

    Its parts are `intro`, `body` and `up`. `body[i].module` holds a NAFBlock, `blk`, and a SCAM,
    `fusion`. Editing one of them leaves the blocks on either side of it fused and chained.

    Args:
        size: `"T"`, `"S"`, `"B"` or `"L"`.
        scale: The factor of enlargement.
        width: The features' channels, in place of those of `size`.
        blocks: The number of blocks, in place of that of `size`.
        drop_path: The chance that a training step skips a block.
        pool_window: The `(height, width)` that channel attention pools over, which should be 1.5
            times the training crop. None pools over the whole image.

    Example:
        >>> model = sa.models.NAFSSR(scale=2, width=8, blocks=2)
        >>> left, right = model(torch.rand(1, 3, 4, 12), torch.rand(1, 3, 4, 12))
        >>> left.shape
        torch.Size([1, 3, 8, 24])
    """

    def __init__(
        self,
        size: str = "S",
        scale: int = 4,
        *,
        width: int | None = None,
        blocks: int | None = None,
        drop_path: float = 0.0,
        pool_window: Window = (45, 135),
    ) -> None:
        super().__init__()
        if size not in SIZES:
            raise ValueError(f"size must be one of {', '.join(SIZES)}, got {size!r}")
        width = SIZES[size][0] if width is None else width
        blocks = SIZES[size][1] if blocks is None else blocks
        check_positive(scale=scale, width=width, blocks=blocks)
        self.scale = scale
        self.settings: dict[str, Any] = {"scale": scale, "width": width, "blocks": blocks}
        self.intro = nn.Conv2d(3, width, 3, padding=1)
        # Nested to give the published keys, such as `body.0.module.blk.beta`.
        self.body: Any = Body(*(StochasticDepth(Stage(width, None), 0.0) for _ in range(blocks)))
        self.up = nn.Sequential(
            nn.Conv2d(width, 3 * scale**2, 3, padding=1), nn.PixelShuffle(scale)
        )
        self.drop_path, self.pool_window = drop_path, pool_window

    @property
    def drop_path(self) -> float:
        """Setting this sets every block's."""
        return self.settings["drop_path"]

    @drop_path.setter
    def drop_path(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"drop_path must be at least 0 and under 1, got {rate}")
        self.settings["drop_path"] = rate
        for layer in self.modules():
            if isinstance(layer, StochasticDepth):
                layer.drop_rate = rate

    @property
    def pool_window(self) -> Window:
        """Setting this sets every block's."""
        return checked_window(self.settings["pool_window"])

    @pool_window.setter
    def pool_window(self, window: Window) -> None:
        window = checked_window(window)
        self.settings["pool_window"] = None if window is None else list(window)
        for layer in self.modules():
            if isinstance(layer, LocalPool):
                layer.window = window

    def forward(
        self, left: Tensor, right: Tensor, *, return_consistency: bool = False
    ) -> tuple[Tensor, ...]:
        """Enlarge a pair.

        Args:
            left: `[B, 3, H, W]`, RGB in [0, 1].
            right: The other view, alike.
            return_consistency: Whether to add a third result: the stereo consistency loss, summed
                over the SCAMs that ran.

        Returns:
            Both views as `[B, 3, scale * H, scale * W]`, in float32 or wider.
        """
        check_views(left, right, 3)
        return replayed(self._enlarge, [self], left, right, return_consistency)

    def _enlarge(self, left: Tensor, right: Tensor, return_consistency: bool) -> tuple[Tensor, ...]:
        images = join_views(left, right)
        queries: list[Queries] | None = [] if return_consistency else None
        detail = self.up(self._features(images, queries))
        enlarged = F.interpolate(at_least_float32(images), scale_factor=self.scale, mode="bilinear")
        views = split_views(enlarged + detail, left)
        return views if queries is None else (*views, consistency_of(queries, left, right))

    def _features(self, images: Tensor, queries: list[Queries] | None) -> Tensor:
        intro, body = self.intro, self.body
        first = next(self.parameters(), None)  # `DataParallel`'s replicas list none
        both = intro(images.to((intro.weight if first is None else first).dtype))
        # The body may work in the first layer's result only if nobody else has seen that.
        if is_plain(intro, nn.Conv2d) and is_plain(body, Body) and not has_global_hooks():
            return body.on_joined_views(both, queries)
        return join_views(*call_on_views(body, *split_views(both), queries))
