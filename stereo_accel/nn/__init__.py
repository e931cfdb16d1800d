"""Thin modules over the operators."""

from stereo_accel.nn.bilevel import PatchAttention, PixelAttention
from stereo_accel.nn.convolution import ConvNorm2d, ConvNorm3d
from stereo_accel.nn.dense_block import ResidualDenseBlock
from stereo_accel.nn.fusion import FusedSequential
from stereo_accel.nn.naf import SCAM, NAFBlock
from stereo_accel.nn.parallax import ParallaxAttention
from stereo_accel.nn.position import PositionBias
from stereo_accel.nn.volume import CostVolume, SoftArgmin

__all__ = [
    "SCAM",
    "ConvNorm2d",
    "ConvNorm3d",
    "CostVolume",
    "FusedSequential",
    "NAFBlock",
    "ParallaxAttention",
    "PatchAttention",
    "PixelAttention",
    "PositionBias",
    "ResidualDenseBlock",
    "SoftArgmin",
]
