"""The host's time for one eager call, beside eager stock PyTorch's: python -m benchmarks.host_time

It is a floor under the call's time on any card. On the soft GPU, PyTorch's CUDA host code and
Triton's launcher run as they would, and no kernel does. cuDNN is left out on both sides, so a
convolution only allocates its result. Each time is the least processor time of 100 calls.
"""

import functools
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

import stereo_accel as sa
from benchmarks import soft_gpu_process
from benchmarks.case import OURS
from benchmarks.cases import named_setting
from benchmarks.entry import Entry

SETTINGS = """
    operator-stereo_attention_C48 1x94x311 forward
    model-NAFSSR-S 1x94x311 forward
    model-NAFSSR-S 8x30x90 training
    model-SLED-Net 1x384x1248 forward
    model-SLED-Net 3x256x512 training
    model-PSMNet 1x384x1248 forward
    model-MarsSQE-L 1x1200x1648 forward
"""


def _empty(shape: Any, like: Tensor) -> Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _convolution(x: Tensor, weight: Tensor, bias: Any, stride: list[int], *rest: Any) -> Tensor:
    """Cheaper than the soft GPU's own stand-in, for layers that are padded to keep their size."""
    transposed, steps = rest[2], stride * (x.dim() - 2) if len(stride) == 1 else stride
    size = [
        n * step if transposed else (n - 1) // step + 1
        for n, step in zip(x.shape[2:], steps, strict=True)
    ]
    return _empty((x.shape[0], weight.shape[int(transposed)], *size), x)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple:
    for_input, for_weight, for_bias = rest[-1]
    return (
        _empty(x.shape, x) if for_input else None,
        _empty(weight.shape, weight) if for_weight else None,
        grad.new_empty(grad.shape[1]) if for_bias else None,
    )


def milliseconds(*calls: Callable[[], object]) -> list[float]:
    """The calls take turns, so that a change in the processor's speed reaches all of them."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(20):
        for call, own in zip(calls, times, strict=True):
            for _ in range(5):
                start = time.process_time()
                call()
                own.append(time.process_time() - start)
    return [1e3 * min(own) for own in times]


@functools.cache
def idle_gpu() -> torch.library.Library:
    """Move to a soft GPU that runs nothing. The stand-ins last as long as the result."""
    soft_gpu_process.enter(SOFT_GPU_IDLE="1")
    os.environ["STEREO_ACCEL_TUNE"] = "0"  # with no values, no trial could end
    torch.set_num_threads(1)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda.init()
    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", _convolution, "CUDA")
    library.impl("convolution_backward", _convolution_backward, "CUDA")
    return library


def main() -> None:
    idle_gpu()
    torch.compiler.set_stance("force_eager")
    rows = []
    for line in SETTINGS.strip().splitlines():
        if re.search("".join(sys.argv[1:]), line):
            setting = named_setting(line)
            entries = (Entry(setting, each) for each in (OURS, next(iter(setting.case.stock))))
            calls = [each.gradients if each.training else each.forward for each in entries]
            with sa.backend("kernel"):
                ours, stock = milliseconds(*calls)
            rows.append((line.strip(), ours, stock, ours / stock))
    print(tabulate(rows, ["Call", "Ours, ms", "Eager stock, ms", "Ratio"], "github", ".3g"))


if __name__ == "__main__":
    main()
