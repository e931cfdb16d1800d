"""What SLED-Net and PSMNet share: everything but the 3D layers, which are in `_regularise`.

`forward` calls `estimate`, which applies the feature network, `costs` and `ops.soft_argmin`. Every
layer is applied by `nn.fusion.run`, which fuses convolutions with what follows them.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stereo_accel import ops
from stereo_accel.kernels.convolution.activation import IDENTITY, LayerOutput, Usage
from stereo_accel.kernels.convolution.conv.reference import geometry_of, keeping_size
from stereo_accel.kernels.convolution.layer import is_convolution, is_norm
from stereo_accel.kernels.disparity.cost_volume.reference import cost_volume
from stereo_accel.kernels.runtime.backend import tracing
from stereo_accel.kernels.runtime.checks import check_views
from stereo_accel.kernels.runtime.precision import compute_dtype
from stereo_accel.kernels.runtime.recording import replayed
from stereo_accel.models.disparity.features import (
    BLOCKS,
    CHANNELS,
    STAGE_CHANNELS,
    STAGES,
    STRIDE,
    WINDOWS,
    FeatureExtractor,
)
from stereo_accel.models.disparity.layers import with_relus
from stereo_accel.nn.convolution import ConvNorm3d
from stereo_accel.nn.fusion import activation_of, run, unrolled
from stereo_accel.nn.stock import is_plain
from stereo_accel.ops._cost_volume_conv import cost_volume_conv_norm

_IMAGENET = (0.485, 0.229), (0.456, 0.224), (0.406, 0.225)  # mean and deviation of R, G and B
_FEWEST_BLOCKS = (0, 1, 1, 0)  # the middle stages begin by widening
_MOST_BLOCKS = 64

Disparities = Tensor | tuple[Tensor, ...]


class Estimate(NamedTuple):
    """A network's maps, with what they were made from.

    Attributes:
        maps: `[B, H, W]` disparities: one for each loss weight in training, otherwise the last.
        costs: For each map, `[B, D, h, w]` logits of the first `D` of `levels`. Like the features,
            they are at a quarter of the padded size. The padding is on the top and right.
        left_features: `[B, 32, h, w]`.
        right_features: The same, for the right view.
        levels: The volume's shifts between features. Level `n` stands for the disparities from
            `4n` to `4n + 3`.
    """

    maps: tuple[Tensor, ...]
    costs: tuple[Tensor, ...]
    left_features: Tensor
    right_features: Tensor
    levels: range


class CostVolumeNetwork(nn.Module):
    """Maps RGB views in [0, 1] to the left view's `[B, H, W]` disparity, in float32.

    Disparities lie in `[min_disparity, max_disparity)`, unless a call gives its own range. In
    training mode the result is a tuple, with a map for each of `loss_weights`, the best last.
    """

    loss_weights: tuple[float, ...]
    stride = STRIDE
    _first_usage = Usage(readers=2)  # how the result of `dres0` is used

    def __init__(
        self,
        max_disparity: int,
        min_disparity: int,
        align_corners: bool,
        feature_blocks: Sequence[int],
        pyramid: bool,
        halvings: int,
    ) -> None:
        super().__init__()
        if not all(isinstance(limit, Integral) for limit in (max_disparity, min_disparity)):
            raise TypeError(
                "min_disparity and max_disparity must be integers, "
                f"got {min_disparity!r} and {max_disparity!r}"
            )
        if max_disparity <= min_disparity:
            raise ValueError(
                f"max_disparity must exceed min_disparity, got {max_disparity} and {min_disparity}"
            )
        if not _are_block_counts(feature_blocks):
            raise ValueError(
                f"feature_blocks must be four counts, from {_FEWEST_BLOCKS} up to {_MOST_BLOCKS}, "
                f"got {feature_blocks!r}"
            )
        self.max_disparity, self.min_disparity = int(max_disparity), int(min_disparity)
        self.feature_blocks, self.pyramid = tuple(map(int, feature_blocks)), bool(pyramid)
        self._volume_multiple = 2**halvings
        self.feature_extraction = FeatureExtractor(self.feature_blocks, self.pyramid, align_corners)
        self.dres0 = with_relus(ConvNorm3d(2 * CHANNELS, 32), ConvNorm3d(32, 32))
        self._align_corners = align_corners

    @property
    def align_corners(self) -> bool:
        """Of every resizing. Setting it sets that of the parts too."""
        return self._align_corners

    @align_corners.setter
    def align_corners(self, value: bool) -> None:
        self._align_corners = value
        for part in self.modules():
            if "align_corners" in vars(part):
                part.align_corners = value  # type: ignore[assignment]

    @property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "max_disparity": self.max_disparity,
            "min_disparity": self.min_disparity,
            "align_corners": self.align_corners,
        }
        if self.feature_blocks != BLOCKS or not self.pyramid:
            settings |= {"feature_blocks": list(self.feature_blocks), "pyramid": self.pyramid}
        return settings

    @property
    def multiple(self) -> int:
        """`prepare` pads an image's sides to multiples of this."""
        return STRIDE * self._volume_multiple

    def forward(self, left: Tensor, right: Tensor, disparities: range | None = None) -> Disparities:
        check_views(left, right, 3)
        return replayed(
            self._maps, [self], left, right, self._range(disparities), with_backward=True
        )

    def _maps(self, left: Tensor, right: Tensor, disparities: range) -> Disparities:
        maps = self.estimate(left, right, disparities).maps
        return maps if self.training else maps[-1]

    def right_disparity(
        self, left: Tensor, right: Tensor, disparities: range | None = None
    ) -> Disparities:
        """The right view's disparity: right pixel `x` matches left pixel `x + d`.

        Args:
            left: `[B, 3, H, W]` RGB in [0, 1].
            right: The same.
            disparities: What to search, in place of the model's own range.

        Returns:
            As for a call of the model.

        Example:
            >>> model = sa.models.SLEDNet(32, feature_blocks=(1, 1, 1, 0)).eval()
            >>> model.right_disparity(*torch.rand(2, 1, 3, 32, 32)).shape
            torch.Size([1, 32, 32])
        """
        check_views(left, right, 3)
        maps = self(right.flip(-1), left.flip(-1), disparities)
        return tuple(each.flip(-1) for each in maps) if isinstance(maps, tuple) else maps.flip(-1)

    def estimate(self, left: Tensor, right: Tensor, disparities: range | None = None) -> Estimate:
        """The model's maps, with the costs and features behind them.

        Args:
            left: `[B, 3, H, W]` RGB in [0, 1].
            right: The same.
            disparities: What to search, in place of the model's own range.

        Returns:
            An `Estimate`.

        Example:
            >>> model = sa.models.SLEDNet(32, feature_blocks=(1, 1, 1, 0)).eval()
            >>> model.estimate(*torch.rand(2, 1, 3, 32, 64)).costs[-1].shape
            torch.Size([1, 8, 8, 16])
        """
        check_views(left, right, 3)
        (batch, _, height, width), disparities = left.shape, self._range(disparities)
        # The views share every launch, but in training each has its own batch statistics.
        extractor = self.feature_extraction
        both = run(LayerOutput(self.prepare(torch.cat([left, right])), views=2), extractor)
        left, right = both.value.unflatten(0, (2, batch)).unbind()
        costs, levels = self.costs(left, right, disparities), self.levels(disparities)

        padded = [_round_up(side, self.multiple) for side in (height, width)]
        size = (STRIDE * _count(disparities), *padded)
        maps = [ops.soft_argmin(cost, size, align_corners=self.align_corners) for cost in costs]
        if levels.start:
            maps = [each + STRIDE * levels.start for each in maps]
        if not self.training and (disparities.start % STRIDE or disparities.stop % STRIDE):
            maps = [each.clamp(disparities.start, disparities.stop - 1) for each in maps]
        return Estimate(tuple(m[:, -height:, :width] for m in maps), costs, left, right, levels)

    def prepare(self, image: Tensor) -> Tensor:
        """Normalise a view and pad it on the top and right, as `feature_extraction` takes it.

        Args:
            image: `[B, 3, H, W]` RGB in [0, 1].

        Returns:
            Channels last, in the dtype of the first layer, with sides that `multiple` divides.

        Example:
            >>> model = sa.models.SLEDNet(feature_blocks=(1, 1, 1, 0)).eval()
            >>> model.feature_extraction(model.prepare(torch.rand(1, 3, 30, 50))).shape
            torch.Size([1, 32, 8, 16])
        """
        planes = [
            torch.rsub(image[:, c], -mean / deviation, alpha=-1 / deviation)  # in one pass
            for c, (mean, deviation) in enumerate(_IMAGENET)
        ]
        weight = next((each for each in self.parameters() if each.dim() == 4), image)
        image = torch.stack(planes, -1).to(compute_dtype(weight))
        top, right = (_round_up(side, self.multiple) - side for side in image.shape[1:3])
        if tracing() or top or right:
            image = F.pad(image, (0, 0, 0, right, top, 0))
        return image.movedim(-1, 1)

    def levels(self, disparities: range | None = None) -> range:
        """The shifts between features that the volume holds.

        Args:
            disparities: What to search, in place of the model's own range.

        Returns:
            The range in quarter-size pixels, rounded outwards and padded at the top for pooling.

        Example:
            >>> sa.models.SLEDNet().levels(range(-6, 30))
            range(-2, 14)
        """
        disparities = self._range(disparities)
        first = disparities.start // STRIDE
        return range(first, first + _round_up(_count(disparities), self._volume_multiple))

    def costs(
        self,
        left_features: Tensor,
        right_features: Tensor,
        disparities: range | None = None,
        columns: slice = slice(None),
    ) -> tuple[Tensor, ...]:
        """The 3D part of the model alone.

        Args:
            left_features: `[B, 32, h, w]`, from `feature_extraction`.
            right_features: The same.
            disparities: What to search, in place of the model's own range.
            columns: The part of the volume to make, for tiling a large pair. It may match with any
                of the right view's columns. Its width is a multiple of `multiple // stride`.

        Returns:
            As `Estimate.costs`.

        Example:
            >>> model = sa.models.SLEDNet(32).eval()
            >>> model.costs(*torch.randn(2, 1, 32, 8, 24), columns=slice(8, 16))[-1].shape
            torch.Size([1, 8, 8, 8])
        """
        disparities = self._range(disparities)
        levels = self.levels(disparities)
        # The volume has no name here, so that it is freed once it has been read.
        costs = self._regularise(self._first_volume(left_features, right_features, levels, columns))
        return tuple(cost.squeeze(1)[:, : _count(disparities)] for cost in costs)

    def without_idle_parts(self) -> Self:
        """A copy without the feature layers whose batch norm is all zeros, and so adds nothing.

        Returns:
            A model with smaller `feature_blocks` or no `pyramid`, which gives the same results.

        Example:
            >>> model = sa.models.SLEDNet()
            >>> _ = torch.nn.init.zeros_(model.feature_extraction.layer4[2].conv2[1].weight)
            >>> model.without_idle_parts().feature_blocks
            (3, 16, 3, 2)
        """
        features, state = self.feature_extraction, self.state_dict()
        blocks = []
        for name, fewest in zip(STAGES, _FEWEST_BLOCKS, strict=True):
            stage = enumerate(getattr(features, name), 1)
            blocks.append(max([fewest, *(n for n, block in stage if not _is_zero(block.conv2[1]))]))
        pyramid = self.pyramid and not all(_is_zero(getattr(features, n)[1][1]) for n in WINDOWS)
        settings: dict[str, Any] = self.settings | {"feature_blocks": blocks, "pyramid": pyramid}
        with torch.device("meta"):
            copy = type(self)(**settings)
        if not pyramid:
            name = "feature_extraction.lastconv.0.0.weight"
            state[name] = state[name][:, :STAGE_CHANNELS]
        copy.load_state_dict({name: state[name].clone() for name in copy.state_dict()}, assign=True)
        return copy.train(self.training)

    def _range(self, disparities: range | None) -> range:
        if disparities is None:
            return range(self.min_disparity, self.max_disparity)
        if not isinstance(disparities, range):
            raise TypeError(f"disparities must be a range, got {disparities!r}")
        if disparities.step != 1 or disparities.stop <= disparities.start:
            raise ValueError(f"disparities must rise in steps of 1, got {disparities!r}")
        return disparities

    def _regularise(self, volume: LayerOutput) -> list[Tensor]:
        """`[B, 1, D, H, W]` costs: one for each loss weight in training, otherwise the last."""
        raise NotImplementedError

    def _first_volume(
        self, left: Tensor, right: Tensor, levels: range, columns: slice
    ) -> LayerOutput:
        """Apply `dres0` to the concatenation volume, unbuilt unless its first layer was edited."""
        layers = unrolled(self.dres0)
        if not (layers and _takes_views(layers[0])):
            volume = run(LayerOutput(cost_volume(left, right, levels, "concat", 1, True)), *layers)
            return LayerOutput(volume.value[..., columns])
        weight, norm, activation = layers.pop(0).weight, None, IDENTITY
        if layers and is_plain(layers[0]) and is_norm(layers[0], axes=5):
            norm = layers.pop(0)
            if layers and is_plain(layers[0]) and (found := activation_of(layers[0])) is not None:
                activation, layers = found, layers[1:]
        volume = cost_volume_conv_norm(left, right, weight, levels, norm, activation, columns)
        return run(volume, *layers, usage=self._first_usage)


def _takes_views(conv: Any) -> bool:
    """Whether `cost_volume_conv` computes what `conv` makes of the volume."""
    return (
        is_plain(conv)
        and is_convolution(conv, axes=5)
        and geometry_of(conv) == keeping_size(3)
        and conv.kernel_size == (3, 3, 3)
        and conv.bias is None
    )


def _are_block_counts(counts: Any) -> bool:
    return (
        isinstance(counts, Sequence)
        and len(counts) == len(BLOCKS)
        and all(isinstance(count, Integral) and count <= _MOST_BLOCKS for count in counts)
        and all(count >= fewest for count, fewest in zip(counts, _FEWEST_BLOCKS, strict=True))
    )


def _is_zero(norm: Any) -> bool:
    return not (norm.weight.any() or norm.bias.any())


def _count(disparities: range) -> int:
    """How many levels `disparities` touches."""
    return _round_up(disparities.stop, STRIDE) // STRIDE - disparities.start // STRIDE


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple
