# mypy: disable-error-code="assignment"
# Triton builds tuples by adding to them, and has no annotation for one of any length.
"""The merge's kernels. A program loads the matrices once, and loops over tiles of one image."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stereo_accel.kernels.runtime.card import multiprocessors
from stereo_accel.kernels.runtime.launch import Tile, cdiv, side, triton_kernel
from stereo_accel.kernels.runtime.layout import channels_last, empty_channels_last
from stereo_accel.kernels.runtime.precision import dot_precision
from stereo_accel.kernels.runtime.recording import recorded
from stereo_accel.kernels.tiles.pointwise import (
    add_outer_products,
    load_columns,
    load_tile,
    load_vector,
    no_outer_products,
    pixel_tile,
    store_columns,
    store_outer_products,
    store_tile,
)

SHORTEST_RUN = 128


@recorded
def forward(weight: Tensor, others: list[Tensor], parts: list[Tensor], per_image: bool) -> Tensor:
    out = empty_channels_last(parts[0].shape, parts[0])
    _merge(out=out, **_arguments([weight, *others], parts, per_image, waves=8))
    return out


@recorded
def backward(
    grad: Tensor, layers: list[Tensor], parts: list[Tensor], per_image: bool
) -> list[Tensor]:
    arguments = _arguments(layers, parts, per_image, waves=2)
    d_parts = [empty_channels_last(grad.shape, grad) for _ in parts]
    size = len(parts) * grad.shape[1] ** 2 + sum(layer.numel() for layer in layers[1:])
    partial = grad.new_empty((arguments["runs"], grad.shape[0], size), dtype=torch.float32)
    _merge_backward(grad=channels_last(grad), d_parts=tuple(d_parts), partial=partial, **arguments)
    return [partial.sum(0 if per_image else (0, 1)), *d_parts]


def _arguments(
    layers: list[Tensor], parts: list[Tensor], per_image: bool, waves: int
) -> dict[str, Any]:
    """`waves` is how many programs a multiprocessor gets."""
    first = parts[0]
    images, channels, height, width = first.shape
    wanted = max(waves * multiprocessors(first.device) // images, 1)
    return {
        "parts": tuple(map(channels_last, parts)),
        "layers": tuple([layer.contiguous() for layer in layers]),
        "images": images,
        "length": height * width,
        "runs": min(wanted, cdiv(height * width, SHORTEST_RUN)),
        "C": channels,
        "PER_IMAGE": per_image,
        "PRECISION": dot_precision(first.dtype, convolution=True),
    }


def _programs(images: int, runs: int) -> int:
    return images * runs


@triton.jit
def _load_matrices(
    weight: tl.tensor, dtype: tl.constexpr, COUNT: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """The square blocks of a `[C, COUNT * C]` matrix. In float32, only their addresses fit."""
    matrices = ()
    for part in tl.static_range(COUNT):
        square = weight + part * C
        if dtype != tl.float32:
            square = _load_square(square, COUNT, C).to(dtype)
        matrices += (square,)
    return matrices


@triton.jit
def _load_square(square: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    if square.dtype.is_ptr():
        c = tl.arange(0, side(C))
        square = load_columns(square, (c, c < C), c, C, COUNT * C).to(tl.float32)
    return square


@triton.jit
def _load_parts(parts: tl.tuple, at: tl.tuple, C: tl.constexpr) -> tl.tuple:
    tiles = ()
    for part in tl.static_range(len(parts)):
        tiles += (load_tile(parts[part], at, C),)
    return tiles


@triton.jit
def _project(
    tiles: tl.tuple, matrices: tl.tuple, bias: tl.tensor, C: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(tiles[0].shape, tl.float32)
    for part in tl.static_range(len(tiles)):
        square = _load_square(matrices[part], len(tiles), C)
        total = tl.dot(tiles[part], tl.trans(square), total, PRECISION)
    return total + load_vector(bias, tl.arange(0, side(C)), C)


def _forward_tiles(out: Tensor, PRECISION: str) -> list[Tile]:
    if out.element_size() == 4:
        blocks = (32, 64) if PRECISION == "tf32" else (16, 32)
        return [{"BLOCK": block, "num_warps": 4, "num_stages": 1} for block in blocks]
    return [{"BLOCK": 64, "num_warps": 4, "num_stages": stages} for stages in (2, 3)]


@triton_kernel(candidates=_forward_tiles, programs=_programs, writes=("out",))
def _merge(
    out: tl.tensor,
    parts: tl.tuple,
    layers: tl.tuple,
    length: tl.int64,
    runs: int,
    C: tl.constexpr,
    PER_IMAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = len(parts)
    image, run = tl.program_id(0) // runs, tl.program_id(0) % runs
    dtype: tl.constexpr = out.dtype.element_ty
    matrices = _load_matrices(layers[0] + image * (PER_IMAGE * PARTS * C * C), dtype, PARTS, C)
    if len(layers) > 2:
        gate = _load_matrices(layers[2], dtype, 1, C)
    for first in range(run * BLOCK, length, runs * BLOCK):
        at = pixel_tile(image, first, length, BLOCK)
        merged = _project(_load_parts(parts, at, C), matrices, layers[1], C, PRECISION)
        if len(layers) > 2:
            merged *= tl.sigmoid(_project((merged.to(dtype),), gate, layers[3], C, PRECISION))
        store_tile(out, at, merged, C)


def _backward_tiles(grad: Tensor, layers: tuple, C: int, arch: int) -> list[Tile]:
    """The matrices' gradients take most of the registers."""
    if grad.element_size() == 4:
        block, warps = (32, 4) if arch == 90 else (16, 8)
        return [{"BLOCK": block, "num_warps": warps, "num_stages": 1}]
    if arch == 90 and C > 32 and len(layers) > 2:  # with a gate, 64 pixels would spill
        return [{"BLOCK": 32, "num_warps": warps, "num_stages": 2} for warps in (4, 8)]
    blocks = (64, 32) if C <= 32 or arch == 90 else (16, 32)
    return [{"BLOCK": block, "num_warps": 8, "num_stages": 3} for block in blocks]


@triton_kernel(
    candidates=_backward_tiles, programs=_programs, writes=("d_parts",), sums=("partial",)
)
def _merge_backward(
    grad: tl.tensor,
    parts: tl.tuple,
    layers: tl.tuple,
    d_parts: tl.tuple,
    partial: tl.tensor,
    images: int,
    length: tl.int64,
    runs: int,
    C: tl.constexpr,
    PER_IMAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`partial` gets, for each run and image, the gradients of `layers` in a row."""
    PARTS: tl.constexpr = len(parts)
    GATED: tl.constexpr = len(layers) > 2
    image, run = tl.program_id(0) // runs, tl.program_id(0) % runs
    dtype: tl.constexpr = grad.dtype.element_ty
    matrices = _load_matrices(layers[0] + image * (PER_IMAGE * PARTS * C * C), dtype, PARTS, C)
    d_first, d_others = no_outer_products(side(C), side(C)), ()
    for _ in tl.static_range(1, PARTS):
        d_others += (d_first[0],)
    if GATED:
        gate, d_gate = _load_matrices(layers[2], dtype, 1, C), d_first

    for first in range(run * BLOCK, length, runs * BLOCK):
        at = pixel_tile(image, first, length, BLOCK)
        tiles, d_merged = _load_parts(parts, at, C), load_tile(grad, at, C)
        if GATED:
            merged = _project(tiles, matrices, layers[1], C, PRECISION)
            share = tl.sigmoid(_project((merged.to(dtype),), gate, layers[3], C, PRECISION))
            d_logit = (d_merged * merged * share * (1 - share)).to(dtype)
            d_gate = add_outer_products(d_gate, d_logit, merged.to(dtype), PRECISION)
            d_merged = tl.dot(d_logit, _load_square(gate[0], 1, C), d_merged * share, PRECISION)
            d_merged = d_merged.to(dtype)
        d_first, updated = add_outer_products(d_first, d_merged, tiles[0], PRECISION), ()
        for part in tl.static_range(1, PARTS):
            updated += (tl.dot(tl.trans(d_merged), tiles[part], d_others[part - 1], PRECISION),)
        d_others = updated
        for part in tl.static_range(PARTS):
            d_part = tl.dot(d_merged, _load_square(matrices[part], PARTS, C), None, PRECISION)
            store_tile(d_parts[part], at, d_part, C)

    c = tl.arange(0, side(C))
    LAYER: tl.constexpr = (PARTS * C + 1) * C
    partial += (run * images + image).to(tl.int64) * (LAYER + GATED * (C + 1) * C)
    d_matrices = (d_first[0],) + d_others  # noqa: RUF005 (Triton has no starred expressions)
    for part in tl.static_range(PARTS):
        store_columns(partial + part * C, (c, c < C), c, d_matrices[part], C, PARTS * C)
    tl.store(partial + PARTS * C * C + c, tl.sum(d_first[1], 1) / 16, c < C)
    if GATED:
        store_outer_products(partial + LAYER, d_gate, c, c, C, C)
