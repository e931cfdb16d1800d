"""SLED-Net: PSMNet's features and volume under a single encoder and decoder.

The paper gives no widths. These are a reconstruction that matches its parameter counts.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

from torch import Tensor, nn

from stereo_accel.kernels.convolution.activation import LayerOutput, Usage
from stereo_accel.kernels.convolution.conv.reference import is_pointwise
from stereo_accel.kernels.convolution.layer import conv_norm_resized, is_convolution, is_norm
from stereo_accel.kernels.convolution.resample import resize
from stereo_accel.models.disparity.features import BLOCKS
from stereo_accel.models.disparity.layers import AveragePool3d, head, pooled, residual_branch
from stereo_accel.models.disparity.network import CostVolumeNetwork
from stereo_accel.nn.convolution import ConvNorm3d
from stereo_accel.nn.fusion import Block, FusedSequential, run, unrolled
from stereo_accel.nn.stock import is_plain

_ENCODER_WIDTHS = (32, 64, 64, 128)
_STACK_WIDTHS = (32, 64, 64, 64, 32)


class VolumeBlock(Block):
    """One convolution, added to the input or to its projection, and rectified."""

    def __init__(self, inputs: int, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.conv = ConvNorm3d(inputs, width, dilation=dilation)
        self.shortcut = ConvNorm3d(inputs, width, 1) if inputs != width else None
        self.relu = nn.ReLU()

    def forward_fused(self, x: LayerOutput, usage: Usage) -> LayerOutput:
        shortcut = self.shortcut
        return run(
            x, self.conv, x if shortcut is None else run(x, shortcut), self.relu, usage=usage
        )


class DecoderStage(nn.Module):
    """Resizes a volume to the size of `skip`, projects it, adds `skip`, and refines the sum."""

    def __init__(self, inputs: int, width: int, align_corners: bool) -> None:
        super().__init__()
        self.align_corners = align_corners
        self.project = ConvNorm3d(inputs, width, 1)
        self.block = VolumeBlock(width, width, dilation=2)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return run(self.merge(LayerOutput(x), LayerOutput(skip)), self.block).value

    def merge(self, x: LayerOutput, skip: LayerOutput) -> LayerOutput:
        layers = unrolled(self.project)
        if len(layers) == 2 and is_plain(layers[0]) and is_plain(layers[1]):
            conv, norm = layers
            if is_convolution(conv, axes=5) and is_norm(norm, axes=5) and is_pointwise(conv):
                return conv_norm_resized(x, conv, norm, skip, self.align_corners)
        large = resize(x.read(), skip.value.shape[2:], self.align_corners)
        return run(LayerOutput(large), *layers, skip)


class SLEDNet(CostVolumeNetwork):
    """A cost-volume network with a single encoder and decoder.

    It is called as `model(left, right, disparities=None)`, with `[B, 3, H, W]` RGB views in [0, 1]
    of any size. `disparities` is a range to search in this call, in place of the model's own.

    Args:
        max_disparity: Results lie below this.
        min_disparity: And at or above this, which may be negative.
        regulariser: `"scc"` is the paper's ablation: stacked convolutions at one scale.
        align_corners: Of every resizing.
        feature_blocks: How many residual blocks each of the four feature stages has.
        pyramid: Whether the features have their pooling pyramid.

    Returns:
        When called, the left view's float32 `[B, H, W]` disparity. In training mode, a tuple with
        a map for each of `loss_weights`, the best last.

    Example:
        >>> model = sa.models.SLEDNet(feature_blocks=(1, 1, 1, 0)).eval()
        >>> model(*torch.rand(2, 1, 3, 32, 40), range(-8, 24)).shape
        torch.Size([1, 32, 40])
    """

    _first_usage = Usage(readers=2, saved=True)

    def __init__(
        self,
        max_disparity: int = 192,
        min_disparity: int = 0,
        *,
        regulariser: Literal["sled", "scc"] = "sled",
        align_corners: bool = False,
        feature_blocks: Sequence[int] = BLOCKS,
        pyramid: bool = True,
    ) -> None:
        if regulariser not in ("sled", "scc"):
            raise ValueError(f'regulariser must be "sled" or "scc", got {regulariser!r}')
        halvings = len(_ENCODER_WIDTHS) - 1 if regulariser == "sled" else 0
        super().__init__(
            max_disparity, min_disparity, align_corners, feature_blocks, pyramid, halvings
        )
        self.regulariser = regulariser
        if regulariser == "sled":
            self.loss_weights = (1.0, 1.0)
            self.encoder: Any = nn.ModuleList(
                FusedSequential(VolumeBlock(inputs, width), VolumeBlock(width, width))
                for inputs, width in pairwise((32, *_ENCODER_WIDTHS))
            )
            self.pool = AveragePool3d(2)
            self.decoder: Any = nn.ModuleList(
                DecoderStage(*widths, align_corners)
                for widths in pairwise(reversed(_ENCODER_WIDTHS))
            )
            self.early_head = head()
        else:
            self.loss_weights = (1.0,)
            self.dres1 = residual_branch()
            self.stack = FusedSequential(
                *(ConvNorm3d(*widths, activation=nn.ReLU()) for widths in pairwise(_STACK_WIDTHS))
            )
        self.head = head()

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"regulariser": self.regulariser}

    def _regularise(self, volume: LayerOutput) -> list[Tensor]:
        if self.regulariser == "scc":
            volume = run(volume, self.dres1, volume)
            return [run(volume, self.stack, self.head).value]

        costs = [run(volume, self.early_head).value] if self.training else []
        skips = []
        for scale, stage in enumerate(self.encoder):
            if scale:
                skips.append(volume)
                volume = pooled(self.pool, volume)
            blocks = unrolled(stage)
            for block in blocks[:-1]:  # one at a time, so that each input is freed
                volume = run(volume, block)
            volume = run(volume, *blocks[-1:], usage=Usage(readers=2))
        for stage in self.decoder:
            if is_plain(stage, DecoderStage):
                volume = stage.merge(volume, skips.pop())
                small = len(skips) > 0
                volume = run(volume, stage.block, usage=Usage(saved=small))
            else:
                volume = LayerOutput(stage(volume.release(), skips.pop().release()))
        return [*costs, run(volume, self.head).value]
