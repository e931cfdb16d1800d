"""Logs the work of PyTorch's own operators for the estimator."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from soft_gpu.pytorch.memory import on_gpu

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "addmv", "dot"}


def log_library_call(folder: str, name: str, args: Sequence[Any], result: Any) -> None:
    read = args[1:] if name in ("copy_", "fill_", "zero_") else args
    tensors = list(filter(on_gpu, tree_leaves((read, result))))
    flops, side = _products(name, args, result)
    entry = {"library": name, "bytes": sum(map(_bytes, tensors)), "flops": flops, "side": side}
    entry["size"] = tensors[0].element_size() if tensors else 4
    with Path(folder, "launches.jsonl").open("a") as file:
        print(json.dumps(entry), file=file)


def _bytes(x: Tensor) -> int:
    """Without the repeats of an expanded tensor."""
    sizes = (size for size, step in zip(x.shape, x.stride(), strict=True) if step)
    return x.element_size() * math.prod(sizes)


def _products(name: str, args: Sequence[Any], result: Any) -> tuple[int, int]:
    """The operations of a call's matrix products, and their narrowest side."""
    backward = name.endswith("backward")
    if name.startswith("convolution"):
        y, x, weight = args[:3] if backward else (result, *args[:2])
        coarse = x if args[7 if backward else 6] else y  # the input, if it is transposed
        passes = sum(args[-1][:2]) if backward else 1
        flops = 2 * coarse.numel() // coarse.shape[1] * weight.numel() * passes
        return flops, min(x.shape[1], y.shape[1])
    if name in PRODUCTS:
        a, b = list(filter(on_gpu, args))[-2:]
        return 2 * a.numel() * b.shape[-1], min(*a.shape[-2:], b.shape[-1])
    if "attention" in name:
        query, key = args[1:3] if backward else args[:2]
        return (10 if backward else 4) * query.numel() * key.shape[-2], query.shape[-1]
    return 0, 0
