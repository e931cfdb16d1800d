"""Attention with its maps stored. On a CPU's short rows, that beats recomputing them.

Both directions share the scores, and neither they nor the features are transposed in memory.
"""

from typing import NamedTuple

from torch import Tensor

from stereo_accel.kernels.runtime.precision import without_autocast


class Maps(NamedTuple):
    """Each is `[rows, left pixels, right pixels]`: that view's attention weights."""

    left: Tensor
    right: Tensor

    @staticmethod
    def of(left: Tensor, right: Tensor, scale: float) -> "Maps":
        """From `[rows, W, C]` queries, in their dtype."""
        with without_autocast(left):
            scores = left.bmm(right.mT).mul_(scale)
            return Maps(scores.softmax(2), scores.softmax(1))

    def warp(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """What each view gathers of the other's values."""
        return _gather(self.left, right), _gather(self.right.mT, left)


def _gather(weights: Tensor, value: Tensor) -> Tensor:
    """`weights @ value`, in the layout of `value`."""
    with without_autocast(value):
        return weights.bmm(value) if value.stride(2) == 1 else value.mT.bmm(weights.mT).mT


def as_rows(image: Tensor) -> Tensor:
    """`[B, C, H, W]` as `[B * H, W, C]`."""
    if image.stride(1) == 1:
        return image.permute(0, 2, 3, 1).flatten(0, 1)
    return image.transpose(1, 2).flatten(0, 1).mT


def as_image(rows: Tensor, like: Tensor) -> Tensor:
    """Undo `as_rows`, for the batch and height of `like`."""
    return rows.unflatten(0, (like.shape[0], like.shape[2])).permute(0, 3, 1, 2)
