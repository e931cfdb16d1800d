"""Attention along image rows and inside patches. The scores are never stored."""

from typing import Any

import torch
from torch import Tensor

from stereo_accel.kernels.attention import softmax
from stereo_accel.kernels.runtime.checks import check_alike, check_positive, check_rank
from stereo_accel.kernels.runtime.precision import autocast


def epipolar_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    disparities: int | range | None = None,
    heads: int = 1,
    bias: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q k^T + bias) v` along each image row.

    Args:
        query: `[B, C, H, W]`.
        key: `[B, C, H, W]`.
        value: `[B, CV, H, W]`.
        scale: Multiplies the scores. The default is `(C / heads) ** -0.5`.
        disparities: A count or a range that limits query `x` to the keys `x - d`. A query with no
            key gives 0.
        heads: How many equal groups the channels form. Each attends on its own.
        bias: A relative position bias, `[heads, 2W - 1]`, indexed by `x_query - x_key + W - 1`.
            It gets a gradient, and an entry of `-inf` excludes that offset.

    Returns:
        `[B, CV, H, W]`, in the query's layout.

    Example:
        >>> left, right = torch.randn(2, 1, 16, 4, 32)
        >>> sa.ops.epipolar_attention(left, right, right, disparities=8).shape
        torch.Size([1, 16, 4, 32])
    """
    tensors = _checked(heads, bias, query=query, key=key, value=value)
    (out,) = softmax.along_rows("epipolar_attention", tensors, scale, disparities, int(heads), bias)
    return out


def stereo_attention(
    query_left: Tensor,
    query_right: Tensor,
    value_left: Tensor,
    value_right: Tensor,
    *,
    scale: float | None = None,
    disparities: int | range | None = None,
    heads: int = 1,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Row attention in both directions, from one matrix of scores `S = scale * q_l q_r^T`.

    Args:
        query_left: `[B, C, H, W]`.
        query_right: `[B, C, H, W]`.
        value_left: `[B, CV, H, W]`.
        value_right: `[B, CV, H, W]`.
        scale: Multiplies the scores. The default is `(C / heads) ** -0.5`.
        disparities: A count or a range that limits left pixel `x` to the right pixels `x - d`, in
            both directions.
        heads: How many equal groups the channels form. Each attends on its own.
        bias: A relative position bias, `[heads, 2W - 1]`, that is added to `S` and gets a gradient.
            In both directions it is indexed by the disparity: `x_left - x_right + W - 1`.

    Returns:
        `(softmax(S) v_r, softmax(S^T) v_l)`: what the left and the right view gather, each
        `[B, CV, H, W]`.

    Example:
        >>> left, right = torch.randn(2, 1, 16, 4, 32)
        >>> for_left, for_right = sa.ops.stereo_attention(left, right, left, right)
    """
    tensors = _checked(
        heads,
        bias,
        query_left=query_left,
        query_right=query_right,
        value_left=value_left,
        value_right=value_right,
    )
    results = softmax.along_rows("stereo_attention", tensors, scale, disparities, int(heads), bias)
    return results[0], results[1]


def patch_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    patch: int = 16,
    heads: int = 1,
    scale: float | None = None,
) -> Tensor:
    """Attention inside each square tile. A partial tile attends to its real pixels.

    Args:
        query: `[B, C, H, W]`.
        key: `[B, C, H, W]`. For attention across views, pass the other view's key and value.
        value: `[B, CV, H, W]`.
        patch: A tile's side, in pixels.
        heads: How many equal groups the channels form.
        scale: Multiplies the scores. The default is `(C / heads) ** -0.5`.

    Returns:
        `[B, CV, H, W]`, in the query's layout.

    Example:
        >>> query, key, value = torch.randn(1, 48, 20, 20).chunk(3, 1)
        >>> sa.ops.patch_attention(query, key, value, patch=8, heads=2).shape
        torch.Size([1, 16, 20, 20])
    """
    query, key, value = _checked(heads, None, query=query, key=key, value=value)
    check_positive(patch=patch)
    return softmax.patch_attention(query, key, value, int(patch), int(heads), scale)


def _checked(heads: int, bias: Tensor | None, **tensors: Tensor) -> list[Tensor]:
    """Check the two tensors that give the scores, followed by the values, and autocast them."""
    check_positive(heads=heads)
    check_rank("BCHW", **tensors)
    given = autocast(*tensors.values())
    kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in given]
    if torch.compiler.is_compiling() or kinds.count(kinds[0]) < len(kinds):
        cast: list[Any] = list(zip(tensors, given, strict=True))
        check_alike(**dict(cast[:2]))
        check_alike(**dict(cast[2:]))
        check_alike(channels=False, **dict(cast[1:3]))
    for name, (shape, _, _) in zip(tensors, kinds, strict=True):
        if shape[1] == 0:
            raise ValueError(f"{name} has no channels: {list(shape)}")
        if shape[1] % heads:
            raise ValueError(f"heads={heads} must divide {name}'s {shape[1]} channels")
    if bias is not None:
        _check_bias(bias, (heads, 2 * given[0].shape[3] - 1), given[0].device)
    return given


def _check_bias(bias: Tensor, shape: tuple[int, int], device: torch.device) -> None:
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        got = bias.dtype if isinstance(bias, Tensor) else type(bias).__name__
        raise TypeError(f"bias must be a floating-point tensor, got {got}")
    if bias.shape != shape or bias.device != device:
        raise ValueError(
            f"bias must be [heads, 2W - 1] = {list(shape)} on {device}, "
            f"got {list(bias.shape)} on {bias.device}"
        )
