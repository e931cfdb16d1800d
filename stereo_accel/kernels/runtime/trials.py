"""Checks and times candidates on a call's own tensors, and leaves those as they were."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stereo_accel.kernels.runtime.private import tree_leaves

Runs = dict[str, Callable[[], Any]]
Results = dict[str, list[float] | str]  # milliseconds in each round, or why it cannot win

WARM_UP_SECONDS = 0.1  # an idle GPU needs a moment to raise its clocks
ROUNDS = 10
# To replace the default, a candidate has to take at most this share of its time in so many rounds.
MARGIN, ROUNDS_TO_WIN = 0.97, 8
FLUSHED_BYTES = 256 << 20
# Candidates round differently, by a few steps of bfloat16. A miscompiled one is far further off.
TOLERANCE = {2: 0.02, torch.inf: 0.1}  # for each norm, as a share of the expected values' norm
DISAGREES = "disagrees"


class Inconclusive(Exception):
    """The call does no work, or its values are all zeros or have overflowed. It proves nothing."""


class Buffers(NamedTuple):
    """The tensors of a call, by what it does to them."""

    read: Sequence[Tensor] = ()
    written: Sequence[Tensor] = ()
    updated: Sequence[Tensor] = ()
    summed: Sequence[Tensor] = ()  # written, and equal only once their first axis is added up


def check_and_time(runs: Runs, buffers: Buffers) -> Results:
    """Time the runs whose values agree with those of the first that works."""
    # Through `.data`, as autograd would take a restored tensor for a changed one.
    stored = [tensor.data for tensor in (*buffers.written, *buffers.updated)]
    summed = [tensor.data for tensor in buffers.summed]
    originals = [(tensor, tensor.clone()) for tensor in stored + summed]
    inputs = {t.untyped_storage().data_ptr() for t in (*buffers.read, *buffers.updated)}

    def values_of(run: Callable[[], Any]) -> list[Tensor]:
        for tensor, original in originals:
            if tensor.is_floating_point() and tensor.untyped_storage().data_ptr() not in inputs:
                tensor.fill_(torch.nan)  # so that an element which is not written shows
            else:
                tensor.copy_(original)
        returned = [leaf.detach() for leaf in tree_leaves(run()) if isinstance(leaf, Tensor)]
        values = [*returned, *stored, *(tensor.sum(0) for tensor in summed)]
        if expected is None and not _is_conclusive(returned, values):
            raise Inconclusive
        return values

    failures: Results = {}
    expected = None
    try:
        for label, run in runs.items():
            try:
                if expected is None:
                    expected = [tensor.clone() for tensor in values_of(run)]
                elif not agree(values_of(run), expected):
                    failures[label] = DISAGREES
            except (torch.OutOfMemoryError, Inconclusive):
                raise
            except Exception as error:  # it does not compile, or does not fit this GPU
                failures[label] = f"{type(error).__name__}: {error}"[:200]
        expected = None
        return failures | time_in_turns({k: run for k, run in runs.items() if k not in failures})
    finally:
        for tensor, original in originals:
            tensor.copy_(original)


def time_in_turns(runs: Runs) -> dict[str, list[float]]:
    """Each round times every run once, in the opposite order to the round before."""
    flushed = torch.empty(FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
    warm = time.monotonic() + WARM_UP_SECONDS
    while time.monotonic() < warm:
        for run in runs.values():
            run()
        torch.cuda.synchronize()
    events: dict[str, list[Any]] = {label: [] for label in runs}
    for index in range(ROUNDS):
        for label in reversed(runs) if index % 2 else runs:
            # This empties the L2 cache, and keeps the GPU busy while the host queues the run.
            flushed.zero_().zero_()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            runs[label]()
            end.record()
            events[label].append((start, end))
    torch.cuda.synchronize()
    return {label: [a.elapsed_time(b) for a, b in pairs] for label, pairs in events.items()}


def winner(results: Results, default: str) -> str | None:
    """The fastest of those that clearly beat the default, else the default. None if all failed."""
    times = {label: each for label, each in results.items() if not isinstance(each, str)}
    if default in times:
        times = {
            label: own
            for label, own in times.items()
            if sum(a < MARGIN * b for a, b in zip(own, times[default], strict=True))
            >= ROUNDS_TO_WIN
        } or {default: times[default]}
    return min(times, key=lambda label: statistics.median(times[label]), default=None)


def _is_conclusive(returned: Sequence[Tensor], values: Sequence[Tensor]) -> bool:
    """Whether a wrong candidate would show. Output buffers keep NaN where nothing writes them."""
    floats = [tensor for tensor in values if tensor.is_floating_point()]
    return all(tensor.isfinite().all() for tensor in returned) and (
        not floats or any(tensor.nan_to_num(0, 0, 0).any() for tensor in floats)
    )


def agree(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    pairs = list(zip(actual, expected, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        return False
    # Beside floats, integers hold their low bits or signs, which a rounding may change entirely.
    floats = [(a, b) for a, b in pairs if b.is_floating_point() and b.numel()]
    if not floats:
        return all(torch.equal(a, b) for a, b in pairs)
    return all(_close(a, b) for a, b in floats)


def _close(actual: Tensor, expected: Tensor) -> bool:
    if not torch.equal(actual.isfinite(), expected.isfinite()):
        return False
    expected = expected.nan_to_num(0, 0, 0)
    error = actual.nan_to_num(0, 0, 0).sub_(expected)
    for order, tolerance in TOLERANCE.items():
        norms = [torch.linalg.vector_norm(t, order, dtype=torch.float32) for t in (error, expected)]
        if norms[0] > tolerance * norms[1]:
            return False
    return True
