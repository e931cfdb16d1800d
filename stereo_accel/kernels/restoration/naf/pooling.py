"""The pooling behind NAFBlock's channel attention, on `[B, H, W, C]` tensors.

A window's sum is a product with a band of ones, in float32 on the tensor cores. With no running
sum, nothing overflows or cancels in half precision.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.pointwise.kernels import WARP_GROUPS, chunked_tiles
from stereo_accel.kernels.restoration.naf import weights
from stereo_accel.kernels.runtime.launch import Tile, Unaligned, cdiv, side, triton_kernel
from stereo_accel.kernels.tiles.pointwise import (
    find_layer,
    load_matrix,
    load_tile,
    pixel_tile,
    some_outputs,
    store_columns,
    store_tile,
    tile_order,
)

CHANNEL_GAIN = tl.constexpr(weights.CHANNEL_GAIN)


def window_mean(
    x: Tensor,
    dim: int,
    size: int,
    precision: str,
    *,
    transposed: bool = False,
    layers: Sequence[Tensor] | None = None,
    group: int = 0,
    gain: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Means over windows of `size` along H (`dim` 1) or W (`dim` 2), or their gradient.

    Windows shift to stay inside the image, so entries near an edge share theirs. Given a block's
    folded `layers`, each window is written only once, at the index of its first entry, after the
    layer of channel attention. That layer is linear, so it can precede pooling along the rows. Its
    channels are stored in the `tile_order` of `group`.
    """
    batch, height, width, channels = x.shape
    lines, length, inner = (batch, height, width) if dim == 1 else (batch * height, width, 1)
    out, size = torch.empty_like(x) if out is None else out, min(size, length)
    _window_mean(
        x=x,
        matrices=layers and layers[0],
        biases=layers and layers[1],
        out=out,
        gain=gain,
        lines=lines,
        length=length,
        inner=inner,
        size=size,
        count=length - size + 1 if layers else length,
        offset=(size - 1) // 2 if layers else 0,
        C=channels,
        GROUP=group,
        TRANSPOSED=transposed,
        PRECISION=precision,
    )
    return out


@triton.jit
def window_start(centre: tl.tensor, length: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(centre - (size - 1) // 2, 0), length - size)


@triton.jit
def row_window_means(
    row: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """The window means of BLOCK pixels from `first` on, in a row of `length` pixels.

    Each sum is the first window's, plus what has entered since and minus what has left. That takes
    one triangular matrix, whatever the size of the window.
    """
    start, zero = window_start(first, length, size), first * 0
    moves = pixel_tile(zero, start, window_start(first + BLOCK - 1, length, size), BLOCK)
    lost, gained = load_tile(row, moves, C), load_tile(row + size * C, moves, C)
    total, ones = tl.full((16, side(C)), 0.0, tl.float32), tl.full((16, STEP), 1.0, lost.dtype)
    for part in range(start, start + size, STEP):
        values = load_tile(row, pixel_tile(zero, part, start + size, STEP), C)
        total = tl.dot(ones, values, total, input_precision=PRECISION)
    along, held = tl.arange(0, BLOCK), start - (first - (size - 1) // 2)  # by the row's left end
    earlier = (along[None, :] < along[:, None] - held).to(lost.dtype)
    sums = (tl.sum(total, 0) / 16)[None, :] - tl.dot(earlier, lost, input_precision=PRECISION)
    return tl.dot(earlier, gained, sums, input_precision=PRECISION) * (1 / size)


def _window_tiles(C: int, x: Tensor, arch: int) -> list[Tile]:
    names = ("BLOCK", "CHUNK", "num_warps", "num_stages")
    if x.dtype == torch.float32:  # sm_90's 64-row products would transpose it in shared memory
        return chunked_tiles(C, names, (32 if arch in WARP_GROUPS else 64, 32, 4, 3))
    warps = 2 if C <= 64 and arch not in WARP_GROUPS else 4
    return chunked_tiles(C, names, (64, 128, warps, 4), (32, 128, warps, 4))


@triton_kernel(
    candidates=_window_tiles,
    programs=lambda lines, count, inner, BLOCK: lines * inner * cdiv(count, BLOCK),
    writes=("out",),
    skipped_by="gain",
)
def _window_mean(
    x: tl.tensor,
    matrices: "tl.tensor | None",
    biases: "tl.tensor | None",
    out: tl.tensor,
    gain: "Unaligned",
    length: int,
    inner: int,
    size: int,
    count: int,
    offset: int,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Entry `i` of the `count` results in a line is the mean around entry `i + offset`."""
    if gain is not None and tl.load(gain) == 0:
        return
    tiles = tl.cdiv(count, BLOCK)
    first, line = tl.program_id(0) % tiles * BLOCK, tl.program_id(0) // tiles
    origin = (line // inner).to(tl.int64) * length * inner + line % inner
    own = first + tl.arange(0, BLOCK)
    if TRANSPOSED:
        start, stop = tl.maximum(first - size, 0), tl.minimum(first + BLOCK + size, length)
    else:
        start = window_start(first + offset, length, size)
        stop = window_start(first + offset + BLOCK - 1, length, size) + size
    total = tl.full((BLOCK, side(C)), 0.0, tl.float32)
    for other_first in range(start, stop, 16):
        other = other_first + tl.arange(0, 16)
        values = load_tile(x, (origin + other.to(tl.int64) * inner, other < stop), C)
        if TRANSPOSED:
            place = own[:, None] - window_start(other, length, size)[None, :]
        else:
            place = other[None, :] - window_start(own + offset, length, size)[:, None]
        band = place.to(tl.uint32) < tl.cast(size, tl.uint32)
        total = tl.dot(band.to(values.dtype), values, total, input_precision=PRECISION)
    total, at = total * (1 / size), (origin + own.to(tl.int64) * inner, own < count)
    if matrices is None:
        store_tile(out, at, total, C)
    else:
        layer = find_layer(matrices, biases, CHANNEL_GAIN, C, False)
        for chunk in tl.static_range((C + CHUNK - 1) // CHUNK):
            places = chunk * CHUNK + tl.arange(0, CHUNK)
            gains = some_outputs(total, layer, tile_order(places, GROUP), C, PRECISION)
            store_columns(out, at, places, gains, C, C)


@triton_kernel(
    candidates=[{"BLOCK": 64, "num_warps": 8}],
    programs=lambda images: images,
    writes=("totals", "out"),
    skipped_by="gain",
)
def through_image_gains(
    parts: tl.tensor,
    matrices: tl.tensor,
    biases: "tl.tensor | None",
    totals: "tl.tensor | None",
    out: tl.tensor,
    gain: "Unaligned",
    count: int,
    share: float,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Global channel attention, from `count` partial sums of each image; `share` is 1 / pixels.

    With `biases`, `totals` are the images' means and `out` their gains. Without, `parts` are of the
    gains' gradient, `totals` are that gradient, and `out` is what each pixel gets of it.
    """
    if gain is not None and tl.load(gain) == 0:
        return
    image, c = tl.program_id(0).to(tl.int64), tl.arange(0, side(C))
    sums = tl.full((BLOCK, side(C)), 0.0, tl.float32)
    for first in range(0, count, BLOCK):
        part = first + tl.arange(0, BLOCK)
        sums += load_tile(parts + image * count * C, (part, part < count), C)
    total = tl.sum(sums, 0)
    weight = load_matrix(matrices + CHANNEL_GAIN * C * C, c, c, C, C).to(tl.float32)
    if biases is None:
        result = tl.sum(weight * total[:, None], 0) * share
    else:
        total *= share
        result = tl.sum(weight * total[None, :], 1) + tl.load(
            biases + CHANNEL_GAIN * C + c, c < C, 0.0
        )
    if totals is not None:
        tl.store(totals + image * C + c, total, c < C)
    tl.store(out + image * C + c, result, c < C)
