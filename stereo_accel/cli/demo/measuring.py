"""The time and the memory that one call takes."""

import os
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

_GPU_REPEATS = 5


class Measurement(NamedTuple):
    result: Tensor
    seconds: float
    peak_bytes: int
    """Of tensors, beyond the weights and the inputs."""


def measure(call: Callable[[], Tensor], device: torch.device) -> Measurement:
    return _on_gpu(call, device) if device.type == "cuda" else _on_cpu(call)


def _on_gpu(call: Callable[[], Tensor], device: torch.device) -> Measurement:
    result = call().cpu()  # Compiles the kernels, so it is not timed.
    torch.cuda.reset_peak_memory_stats(device)
    before, times = torch.cuda.memory_allocated(device), []
    for _ in range(_GPU_REPEATS):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated(device) - before
    return Measurement(result, statistics.median(times), peak)


def _on_cpu(call: Callable[[], Tensor]) -> Measurement:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs each start and stop.
    # The CPU's allocator keeps no statistics, but reports every change to the profiler.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        start = time.perf_counter()
        result = call().cpu()
        seconds = time.perf_counter() - start
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return Measurement(result, seconds, max(accumulate(event.nbytes() for event in changes)))
