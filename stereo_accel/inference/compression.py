"""JPEG's DCT and codec, and the detection of earlier JPEG compression from an image's pixels.

Images here are `[..., 3, H, W]` RGB floats from 0 to 255.
"""

import io
import itertools
import math
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from stereo_accel.io.pictures import Compression


def as_floats(values: ArrayLike) -> Tensor:
    """float32 on the CPU, whatever PyTorch's default dtype and device are."""
    return torch.from_numpy(np.array(values, np.float32))


_YCBCR = as_floats(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)
_RGB = as_floats(np.linalg.inv(_YCBCR.numpy()))
_COSINES = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * math.pi / 8)
_COSINES /= np.linalg.norm(_COSINES, axis=1, keepdims=True)
_DCT = as_floats(np.kron(_COSINES, _COSINES))
# Pillow's names for the subsamplings that it can write.
_SUBSAMPLINGS = {(1, 1): "4:4:4", (1, 2): "4:2:2", (2, 2): "4:2:0"}

# Rounding the decoded pixels moves a coefficient by about _NOISE; clipping them makes outliers.
_NOISE, _OUTLIERS, _ZERO = 0.4, 0.1, 1.75
# Steps of 1 and 2 are lost in that noise.
_STEPS = as_floats(range(3, 256))
_BINS_PER_LEVEL, _BINS = 4, 4096
# The log-likelihood ratio, against no quantisation, at which a frequency's step is accepted.
_EVIDENCE = 12
# These frequencies only add and subtract pixels, so they look quantised in any drawing.
_SUMS = [0, 4, 32, 36]


def to_blocks(image: Tensor, origin: tuple[int, int] = (0, 0)) -> Tensor:
    """`[..., 3, rows, columns, 64]` coefficients of Y, Cb and Cr. A block starts at `origin`."""
    top, left = (-start % 8 for start in origin)
    bottom, right = -(top + image.shape[-2]) % 8, -(left + image.shape[-1]) % 8
    planes = torch.einsum("kc,...chw->...khw", _YCBCR.to(image.device), image)
    if top or left or bottom or right:
        planes = pad(planes, (left, right, top, bottom), "replicate")
    return _transform(planes)


def from_blocks(blocks: Tensor, size: tuple[int, ...], origin: tuple[int, int] = (0, 0)) -> Tensor:
    """Undo `to_blocks` of an image of `size`."""
    top, left = (-start % 8 for start in origin)
    planes = (blocks @ _DCT.to(blocks.device)).unflatten(-1, (8, 8)).transpose(-3, -2)
    planes = planes.flatten(-4, -3).flatten(-2)[..., top : top + size[0], left : left + size[1]]
    return torch.einsum("ck,...khw->...chw", _RGB.to(blocks.device), planes)


def _transform(planes: Tensor) -> Tensor:
    return planes.unfold(-2, 8, 8).unfold(-2, 8, 8).flatten(-2) @ _DCT.T.to(planes.device)


def compress(images: Tensor, compression: Compression) -> Tensor:
    """`[N, 3, H, W]` images after JPEG. Unknown settings take their mildest value."""
    chroma = np.ones((8, 8), int) if compression.chroma is None else compression.chroma
    down, across = (min(step, 2) for step in compression.subsampling)
    # Encode them as one tall image, since Pillow's overhead exceeds the work on a tile.
    column = images.round().clamp_(0, 255).byte().permute(0, 2, 3, 1).flatten(0, 1)
    Image.fromarray(column.cpu().numpy()).save(
        file := io.BytesIO(),
        "JPEG",
        qtables=[table.clip(1, 255).ravel().tolist() for table in (compression.luma, chroma)],
        subsampling=_SUBSAMPLINGS.get((down, across), "4:4:4"),
    )
    decoded = torch.from_numpy(np.array(Image.open(file))).to(images.device)
    return decoded.unflatten(0, (len(images), -1)).permute(0, 3, 1, 2).float()


def detect(tiles: Tensor) -> Compression | None:
    """The JPEG settings that `[N, 3, H, W]` tiles, cut at multiples of 16, went through, if any.

    JPEG rounds each block's coefficients to multiples of a step, and they are still there after
    decoding, cropping and lossless saving. Resizing or retouching erases them.
    """
    luma = torch.einsum("c,nchw->nhw", _YCBCR[0], tiles) - 128
    shades = luma.histc(256, -128.5, 127.5).nonzero()
    if len(shades) < (luma.max() - luma.min()) / 4:  # a drawing: ringing would fill in the gaps
        return None
    clipped = ((tiles < 0.5) | (tiles > 254.5)).any(1)
    for top, left in _likely_grids(luma[:3]):
        blocks = _transform(luma[:, top:, left:]).flatten(0, 2)
        has_clipping = clipped[:, top:, left:].unfold(1, 8, 8).unfold(2, 8, 8).any((3, 4)).flatten()
        for sample in (blocks[~has_clipping], blocks)[: 1 + bool(has_clipping.any())]:
            if found := _find_tables(sample):
                return _with_chroma(tiles, *found, (top, left))
    return None


def _likely_grids(luma: Tensor) -> Iterator[tuple[int, int]]:
    """Where blocks may start: at the corner, or else where their coefficients are sparsest."""
    yield 0, 0
    height, width = ((side - 7) // 8 * 8 for side in luma.shape[1:])

    def density(start: tuple[int, int]) -> float:
        window = luma[:, start[0] : start[0] + height, start[1] : start[1] + width]
        return _transform(window)[..., 1:].abs_().add_(_NOISE).log_().sum().item()

    yield min(itertools.product(range(8), range(8)), key=density)


def _find_tables(blocks: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """The luma table that `[N, 64]` coefficients show, and the usual chroma table to go with it."""
    # Count identical blocks once: a drawing has many, and they are not independent evidence.
    shapes = blocks[:, 1:].abs().round().numpy() @ np.sqrt(np.arange(2, 65))
    sizes = blocks[np.unique(shapes, return_index=True)[1]].abs().T
    bins = (sizes * _BINS_PER_LEVEL).round().long().clamp(max=_BINS - 1)
    counts = sizes.new_zeros(64, _BINS).scatter_add_(1, bins, torch.ones_like(sizes))
    evidence, best = (counts.to_sparse() @ _log_odds()).max(1)
    steps, known = _STEPS[best], evidence > _EVIDENCE
    if known.sum() - known[_SUMS].sum() < 2:
        return None
    usual = _usual_tables()
    nearest = usual[(usual[:, 0, known] / steps[known]).log().abs().sum(1).argmin()]
    # An undetected step is either so coarse that most coefficients are 0, or too fine to detect.
    busy = (sizes > _ZERO).float().mean(1) > 0.25
    steps = torch.where(known, steps, torch.where(busy, nearest[0].clamp(max=2), nearest[0]))
    misses = (sizes - (sizes / steps[:, None]).round() * steps[:, None]).abs()
    informative = (sizes > 2 * _ZERO) & (steps[:, None] > 4)
    if (misses[informative] > 3 * _NOISE).float().mean() > 0.4:
        return None
    return steps.reshape(8, 8).int().numpy(), nearest[1].reshape(8, 8).int().numpy()


@cache
def _log_odds() -> Tensor:
    """The log-likelihood ratio of each step (columns) for each coefficient magnitude (rows)."""
    sizes = as_floats(range(_BINS))[:, None] / _BINS_PER_LEVEL
    multiples = (sizes / _STEPS).round()
    density = (-0.5 * ((sizes - multiples * _STEPS) / _NOISE) ** 2).exp()
    density = density / (_NOISE * math.sqrt(2 * math.pi))
    odds = ((1 - _OUTLIERS) * density * _STEPS + _OUTLIERS).log()
    # Any picture has coefficients near zero.
    return odds * ((sizes > _ZERO) | (multiples > 0))


@cache
def _usual_tables() -> Tensor:
    """`[100, 2, 64]`: libjpeg's luma and chroma steps at each quality."""
    tables = []
    for quality in range(1, 101):
        Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=quality)
        tables.append(list(Image.open(file).quantization.values()))  # type: ignore[attr-defined]
    return as_floats(tables)


def _with_chroma(
    tiles: Tensor, luma: np.ndarray, chroma: np.ndarray, origin: tuple[int, int]
) -> Compression:
    """Finds the chroma subsampling: compressing again with the true one changes the least."""
    tile = max(tiles, key=lambda each: (each[0] - each[2]).std().item())

    def change(subsampling: tuple[int, int], top: int, left: int) -> float:
        before = tile[None, :, top:, left:]
        after = compress(before, Compression(luma, chroma, subsampling))
        return torch.einsum("kc,nchw->nkhw", _YCBCR[1:], after - before).abs().mean().item()

    changes = {
        (down, across): min(
            change((down, across), origin[0] + 8 * row, origin[1] + 8 * column)
            for row, column in itertools.product(range(down), range(across))
        )
        for down, across in _SUBSAMPLINGS
    }
    best = min(changes, key=changes.__getitem__)
    if changes[best] < 0.6 * change(best, (origin[0] + 3) % 8, (origin[1] + 3) % 8):
        return Compression(luma, chroma, best, origin)
    return Compression(luma, None, origin=origin)
