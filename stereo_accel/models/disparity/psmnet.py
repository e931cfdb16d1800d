"""PSMNet (Chang and Chen, 2018), with its published parameter names."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from stereo_accel.kernels.convolution.activation import ONCE, LayerOutput, Usage
from stereo_accel.models.disparity.features import BLOCKS
from stereo_accel.models.disparity.layers import head, residual_branch, with_relus
from stereo_accel.models.disparity.network import CostVolumeNetwork
from stereo_accel.nn.convolution import ConvNorm3d
from stereo_accel.nn.fusion import FusedSequential, run
from stereo_accel.nn.stock import is_plain

Maybe = LayerOutput | None


class Hourglass(nn.Module):
    """Halves a 32-channel volume twice, and doubles it twice.

    It returns the result, and the 64-channel volumes at half size on the way down and on the way
    up. A later hourglass takes those as `skip`, in place of its own, and as `decoded`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = with_relus(ConvNorm3d(32, 64, stride=2))
        self.conv2 = ConvNorm3d(64, 64)
        self.conv3 = with_relus(ConvNorm3d(64, 64, stride=2))
        self.conv4 = with_relus(ConvNorm3d(64, 64))
        self.conv5, self.conv6 = _doubling(64), _doubling(32)
        self.relu = nn.ReLU()

    def forward(
        self, x: Tensor, skip: Tensor | None = None, decoded: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        down, up = (None if each is None else LayerOutput(each) for each in (skip, decoded))
        return tuple(each.value for each in self.forward_fused(LayerOutput(x), down, up))

    def forward_fused(
        self,
        x: LayerOutput,
        skip: Maybe,
        decoded: Maybe,
        base: Maybe = None,
        usages: tuple[Usage, Usage, Usage] = (ONCE, ONCE, ONCE),
    ) -> tuple[LayerOutput, LayerOutput, LayerOutput]:
        """`base` is added to the result. `usages` say how the three results will be used."""
        encoded = run(x, self.conv1, self.conv2, decoded, self.relu, usage=usages[1])
        bottom = self.conv3, self.conv4, self.conv5
        decoded = run(
            encoded, *bottom, encoded if skip is None else skip, self.relu, usage=usages[2]
        )
        return run(decoded, self.conv6, base, usage=usages[0]), encoded, decoded


class PSMNet(CostVolumeNetwork):
    """Stacked hourglasses on a concatenation volume. It is called as `SLEDNet` is.

    Args:
        max_disparity: Results lie below this.
        min_disparity: And at or above this, which may be negative.
        hourglasses: Fewer than three are SLED-Net's ablations.
        align_corners: Checkpoints that were trained before PyTorch 0.4 need it.
        feature_blocks: How many residual blocks each of the four feature stages has.
        pyramid: Whether the features have their pooling pyramid.
        chained_skips: Each hourglass takes its skip from the one before, as in OpenStereo's
            PSMNet, and not from the first.

    Returns:
        When called, the left view's float32 `[B, H, W]` disparity. In training mode, a tuple with
        a map for each hourglass.

    Example:
        >>> model = sa.models.PSMNet(16, hourglasses=1, feature_blocks=(1, 1, 1, 0)).eval()
        >>> model(*torch.rand(2, 1, 3, 16, 32)).shape
        torch.Size([1, 16, 32])
    """

    def __init__(
        self,
        max_disparity: int = 192,
        min_disparity: int = 0,
        *,
        hourglasses: int = 3,
        align_corners: bool = False,
        feature_blocks: Sequence[int] = BLOCKS,
        pyramid: bool = True,
        chained_skips: bool = False,
    ) -> None:
        if hourglasses not in (1, 2, 3):
            raise ValueError(f"hourglasses must be 1, 2 or 3, got {hourglasses!r}")
        super().__init__(
            max_disparity, min_disparity, align_corners, feature_blocks, pyramid, halvings=2
        )
        self.hourglasses, self.chained_skips = hourglasses, bool(chained_skips)
        self.loss_weights = (0.5, 0.7, 1.0) if hourglasses == 3 else (1.0,) * hourglasses
        self.dres1 = residual_branch()
        for index in range(hourglasses):
            self.add_module(f"dres{index + 2}", Hourglass())
        for index in range(hourglasses):
            self.add_module(f"classif{index + 1}", head())

    @property
    def settings(self) -> dict[str, Any]:
        chained = {"chained_skips": True} if self.chained_skips else {}
        return super().settings | {"hourglasses": self.hourglasses} | chained

    def _regularise(self, volume: LayerOutput) -> list[Tensor]:
        count = self.hourglasses
        volume = base = run(volume, self.dres1, volume, usage=Usage(1 + count))
        skip = decoded = None
        costs: list[Tensor] = []
        for index in range(count):
            hourglass, has_next = getattr(self, f"dres{index + 2}"), int(index < count - 1)
            if is_plain(hourglass, Hourglass):
                later_skips = (
                    has_next + (index == 0) if self.chained_skips else count * (index == 0)
                )
                usages = (
                    Usage(1 + has_next, saved=bool(has_next)),
                    Usage(1 + later_skips),
                    Usage(1 + has_next),
                )
                volume, encoded, decoded = hourglass.forward_fused(
                    volume, skip, decoded, base, usages
                )
            else:
                given = [
                    None if each is None else each.release() for each in (volume, skip, decoded)
                ]
                volume, encoded, decoded = (LayerOutput(each) for each in hourglass(*given))
                volume = run(volume, base)
            skip = encoded if skip is None or self.chained_skips else skip
            cost = run(volume, getattr(self, f"classif{index + 1}")).value
            costs.append(cost + costs[-1] if costs else cost)
        return costs if self.training else costs[-1:]


def _doubling(outputs: int) -> FusedSequential:
    conv = nn.ConvTranspose3d(64, outputs, 3, 2, padding=1, output_padding=1, bias=False)
    return FusedSequential(conv, nn.BatchNorm3d(outputs))
