"""MarsSQE: stereo JPEG enhancement. The blocks are reconstructed from the paper."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stereo_accel.kernels.pointwise import check_parameters
from stereo_accel.kernels.restoration.merge import MAX_CHANNELS, merge
from stereo_accel.kernels.restoration.tiling import TILE_PIXELS, in_tiles, worth_tiling
from stereo_accel.kernels.runtime.backend import use_kernel
from stereo_accel.kernels.runtime.checks import check_views
from stereo_accel.kernels.runtime.precision import at_least_float32, compute_dtype
from stereo_accel.kernels.runtime.recording import replayed
from stereo_accel.nn import PatchAttention, PixelAttention, ResidualDenseBlock
from stereo_accel.nn.pairs import join_views, split_views
from stereo_accel.nn.stock import Stock, is_plain

WIDTHS = {"S": 32, "M": 48, "L": 64}


class MarsSQE(nn.Module):
    """Reduces JPEG artefacts in both views of a pair.

    A call takes `left` and `right`, each `[B, 3, H, W]` RGB in [0, 1] and of any size, and returns
    two such tensors, in float32 or wider.

    Args:
        size: `"S"`, `"M"` or `"L"`, which are 32, 48 and 64 channels wide.
        attention: False is the paper's ablation, which has neither level of attention.

    Example:
        >>> left, right = sa.models.MarsSQE("S")(*torch.rand(2, 1, 3, 8, 12))
        >>> left.shape
        torch.Size([1, 3, 8, 12])
    """

    def __init__(self, size: str = "L", *, attention: bool = True) -> None:
        super().__init__()
        if size not in WIDTHS:
            raise ValueError(f"size must be one of {', '.join(WIDTHS)}, got {size!r}")
        self.settings: dict[str, Any] = {"size": size, "attention": attention}
        width = WIDTHS[size]
        self.head = nn.Conv2d(3, width, 3, padding=1)
        self.extract = DenseGroup(width)
        self.match = BilevelAttention(width) if attention else nn.Identity()
        self.middle = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            ResidualDenseBlock(width, 6, 32),
            ResidualDenseBlock(width, 6, 32),
        )
        self.refine = PatchAttention(width).blocks if attention else nn.Identity()
        self.rebuild = DenseGroup(width)
        self.tail = nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        check_views(left, right, 3)
        return replayed(self._enhance, [self], left, right)

    def _enhance(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        images = join_views(left, right)
        x = images.to(self._dtype(images))
        for stage in (self.head, self.extract, self.match, self.middle, self.refine, self.rebuild):
            x = stage(x)
        return split_views(at_least_float32(images) + self.tail(x), left)

    def _dtype(self, images: Tensor) -> torch.dtype:
        """The dtype of `head`, which the user may have replaced."""
        for parameter in self.head.parameters():
            return parameter.dtype
        return getattr(self.head, "weight", images).dtype  # a replica has no parameters()


class DenseGroup(nn.Module):
    """Four dense blocks in a row, and a 1x1 convolution over all four of their outputs.

    A call takes `[B, width, H, W]`, and returns the same shape.

    Args:
        width: The channels of the input and the result.

    Example:
        >>> sa.models.MarsSQE("S").extract(torch.rand(1, 32, 4, 6)).shape
        torch.Size([1, 32, 4, 6])
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ResidualDenseBlock(width, 4, 24) for _ in range(4))
        self.fuse = nn.Conv2d(4 * width, width, 1)
        self._stock = Stock(self.fuse, tensors=("weight", "bias"))

    def forward(self, x: Tensor) -> Tensor:
        outputs = []
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        return _merged(self._fuse, outputs, _read(self._stock, self.fuse))

    def _fuse(self, *outputs: Tensor) -> Tensor:
        return self.fuse(torch.cat(outputs, 1))


class BilevelAttention(nn.Module):
    """Patch attention, a gated merge with its input, and pixel attention.

    A call takes the left views followed by the right, `[2B, width, H, W]`, and returns the same.

    Args:
        width: The channels of the input and the result.

    Example:
        >>> sa.models.MarsSQE("S").match(torch.rand(2, 32, 4, 6)).shape
        torch.Size([2, 32, 4, 6])
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.patch = PatchAttention(width).blocks
        self.squeeze = nn.Linear(2 * width, 2 * width // 16)
        self.activation = nn.ReLU()
        self.excite = nn.Linear(2 * width // 16, 2 * width)
        self.merge = nn.Conv2d(2 * width, width, 1)
        self.gate = nn.Conv2d(width, width, 1)
        self.pixel = PixelAttention(width).blocks
        self._stocks = [Stock(conv, tensors=("weight", "bias")) for conv in (self.merge, self.gate)]

    def forward(self, x: Tensor) -> Tensor:
        return self.pixel(self._mix([x, self.patch(x)]))

    def _mix(self, parts: list[Tensor]) -> Tensor:
        means = torch.cat([part.mean((2, 3)) for part in parts], 1)
        gains = self.excite(self.activation(self.squeeze(means))).sigmoid()
        merging, gating = _read(self._stocks[0], self.merge), _read(self._stocks[1], self.gate)
        layers = merging + gating if merging and gating else None
        return _merged(partial(self._merge_and_gate, gains), parts, layers, gains)

    def _merge_and_gate(self, gains: Tensor, *parts: Tensor) -> Tensor:
        x = self.merge(torch.cat(parts, 1) * gains[:, :, None, None])
        return x * self.gate(x).sigmoid()


def _read(stock: Stock, conv: nn.Module) -> list[Tensor] | None:
    return stock.read(conv) if is_plain(conv, nn.Conv2d) else None


def _merged(
    layer_by_layer: Callable[..., Tensor],
    parts: list[Tensor],
    layers: list[Tensor] | None,
    gains: Tensor | None = None,
) -> Tensor:
    """`layer_by_layer(*parts)`, fused or tiled if `layers` has the unedited layers' parameters."""
    if layers is None or not _fit(parts, layers[0], gains):
        return layer_by_layer(*parts)
    first = parts[0]
    if first.shape[1] <= MAX_CHANNELS and use_kernel("MarsSQE", first, dtype=compute_dtype(first)):
        check_parameters(first, layers[0])
        return merge(parts, layers, gains)
    if worth_tiling(*parts, *layers, *([] if gains is None else [gains])):
        batch, _, _, width = first.shape
        return in_tiles(layer_by_layer, parts, 1 + TILE_PIXELS // (batch * width), width)
    return layer_by_layer(*parts)


def _fit(parts: list[Tensor], weight: Tensor, gains: Tensor | None) -> bool:
    """Whether the kernel takes these shapes and dtypes, which an edited block may have changed."""
    shape, dtype, (outputs, inputs) = parts[0].shape, compute_dtype(parts[0]), weight.shape[:2]
    return (
        len(shape) == 4
        and 0 not in shape
        and (outputs, inputs) == (shape[1], len(parts) * shape[1])
        and all(part.shape == shape and compute_dtype(part) == dtype for part in parts)
        and (gains is None or gains.shape == (shape[0], inputs))
    )
