"""PSMNet's 2D feature network: residual stages and a pooling pyramid, at a quarter of the size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stereo_accel.kernels.convolution.activation import LayerOutput, Usage
from stereo_accel.kernels.convolution.resample import average_pool, resize
from stereo_accel.kernels.runtime.backend import exporting
from stereo_accel.models.disparity.layers import AveragePool2d, fusable_window, with_relus
from stereo_accel.nn.convolution import ConvNorm2d
from stereo_accel.nn.fusion import Block, FusedSequential, run, unrolled

CHANNELS = 32
STRIDE = 4
BLOCKS = (3, 16, 3, 3)
STAGES = ("layer1", "layer2", "layer3", "layer4")
WINDOWS = {"branch1": 64, "branch2": 32, "branch3": 16, "branch4": 8}
STAGE_CHANNELS = 64 + 128  # what the last layers read besides the pyramid


class ResidualBlock(Block):
    """Two convolutions, added to the input or to its projection."""

    def __init__(self, inputs: int, width: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv1 = with_relus(ConvNorm2d(inputs, width, 3, stride, dilation))
        self.conv2 = ConvNorm2d(width, width, dilation=dilation)
        projected = stride > 1 or inputs != width
        self.downsample = ConvNorm2d(inputs, width, 1, stride) if projected else None
        # Saving these inputs avoids recomputing them, and still needs under half PyTorch's memory.
        self.usage = Usage(readers=2, saved=projected or dilation > 1)

    def forward_fused(self, x: LayerOutput, usage: Usage) -> LayerOutput:
        downsample = self.downsample
        shortcut = x if downsample is None else run(x, downsample)
        return run(x, self.conv1, self.conv2, shortcut, usage=usage)


class FeatureExtractor(Block):
    """Maps a normalised `[B, 3, H, W]` image to `[B, 32, H / 4, W / 4]` features."""

    def __init__(self, blocks: Sequence[int], pyramid: bool, align_corners: bool) -> None:
        super().__init__()
        self.pyramid, self.align_corners = pyramid, align_corners
        stem = ConvNorm2d(3, 32, stride=2), ConvNorm2d(32, 32), ConvNorm2d(32, 32)
        self.firstconv = with_relus(*stem)
        self.layer1 = _stage(32, 32, blocks[0])
        self.layer2 = _stage(32, 64, blocks[1], stride=2)
        self.layer3 = _stage(64, 128, blocks[2])
        self.layer4 = _stage(128, 128, blocks[3], dilation=2)
        for name, window in WINDOWS.items() if pyramid else ():
            branch = FusedSequential(AveragePool2d(window), ConvNorm2d(128, 32, 1), nn.ReLU())
            self.add_module(name, branch)
        projection = nn.Conv2d(128, CHANNELS, 1, bias=False)
        joined = ConvNorm2d(STAGE_CHANNELS + 32 * len(WINDOWS) * pyramid, 128)
        self.lastconv = FusedSequential(joined, nn.ReLU(), projection)

    def forward_fused(self, x: LayerOutput, usage: Usage) -> LayerOutput:
        shallow = run(x, self.firstconv, self.layer1, self.layer2, usage=Usage(2, saved=True))
        deep = run(shallow, self.layer3, self.layer4)
        contexts = self._contexts(deep) if self.pyramid else []
        x = LayerOutput(torch.cat([shallow.value, deep.value, *contexts], 1), x.views)
        return run(x, self.lastconv, usage=usage)

    def _contexts(self, deep: LayerOutput) -> list[Tensor]:
        """The pyramid's branches, smallest window first, each resized to `deep`'s size."""
        size = deep.value.shape[2:]
        contexts, means, covered = [], deep.value, 1
        for name in reversed(WINDOWS):
            layers, source = unrolled(getattr(self, name)), deep
            if layers and (window := fusable_window(layers[0])):
                # Pool the previous level's means, unless the window is larger than the map.
                if exporting() or size[0] < window or size[1] < window or window % covered:
                    means, covered = deep.value, 1
                means, covered = average_pool(means, window // covered), window
                layers, source = layers[1:], LayerOutput(means, deep.views)
            contexts.append(resize(run(source, *layers).value, size, self.align_corners))
        return contexts


def _stage(
    inputs: int, width: int, blocks: int, stride: int = 1, dilation: int = 1
) -> FusedSequential:
    stage = FusedSequential()
    for _ in range(blocks):
        stage.append(ResidualBlock(inputs, width, stride, dilation))
        inputs, stride = width, 1
    return stage
