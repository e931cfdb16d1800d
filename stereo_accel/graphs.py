"""Replays a model or a whole training step as a CUDA graph."""

import gc
import math
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stereo_accel.kernels.runtime import backend, private, recording, tuning
from stereo_accel.kernels.runtime.gradients import wants_gradient
from stereo_accel.kernels.runtime.snapshot import Snapshot

_MAX_SIGNATURES = 256
_one_capture_at_a_time = threading.Lock()


def graphed(
    function: Callable[..., Any],
    *,
    warmup: int = 3,
    limit: int = 8,
    memory: float = math.inf,
    stream: torch.cuda.Stream | None = None,
) -> "Graphed":
    """`function`, a model or a training step, launched all at once instead of kernel by kernel.

    Each call runs `function` exactly once, so a training step loses and repeats nothing. Results
    are detached copies, which later calls leave alone. Tensors that are not on a GPU get eager
    calls.

    A replay repeats the GPU's work and none of Python's: `function` must not read a tensor's value,
    and what changes between calls, such as a learning rate, must be a tensor changed in place.
    Call a model under `torch.no_grad()`; to train, graph the whole step that calls `backward`.
    A model is captured again after an edit, and gets eager calls while it has a hook that was
    added since it was graphed.

    Args:
        function: A module, or any callable whose other arguments than tensors are hashable.
        warmup: How many calls with one set of shapes are eager ones. The next is captured, and
            the rest replay it. `DistributedDataParallel` needs 11. A thread captures only after
            it has made one of the eager calls itself.
        limit: How many graphs are kept. One that has fallen out of use makes way for a new one.
        memory: How many bytes of GPU memory the graphs may hold together between calls.
        stream: The side stream to capture on. `DistributedDataParallel` needs the one that it was
            built on.

    Returns:
        A callable with `function`'s arguments and results. Its `release()` frees the graphs.

    Example:
        >>> fast = sa.graphed(torch.nn.Linear(4, 2))
        >>> with torch.no_grad():
        ...     fast(torch.ones(3, 4)).shape
        torch.Size([3, 2])
        >>> fast.release()
    """
    if warmup < 1 or limit < 1:
        raise ValueError(f"warmup and limit must be at least 1, got {warmup} and {limit}")
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of bytes, got {memory}")
    return Graphed(function, warmup, limit, memory, stream)


class _Graph(NamedTuple):
    cuda: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Any
    constants: list[Tensor]  # the model's tensors, which it reads even if the model drops them


@dataclass(eq=False)
class _Entry:
    """What is known about the calls that have one signature. It outlives their graph."""

    calls: int = 0
    last_call: int = -1
    size: float = 0
    graph: _Graph | None = None
    # cuDNN's and cuBLAS's handles and plans belong to a thread, and cannot be made in a capture.
    thread: threading.local = field(default_factory=threading.local)


class Graphed:
    """What `graphed` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        warmup: int,
        limit: int,
        memory: float = math.inf,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        self.function, self.warmup, self.limit, self.memory = function, warmup, limit, memory
        self._streams = {stream.device_index: stream} if stream else {}
        self._callers: dict[int, torch.cuda.Stream] = {}
        self._models = [function] if isinstance(function, nn.Module) else []
        self._first_hooks = Snapshot(self._models).hooks
        self._snapshot = Snapshot([])  # so that a model which stays on the CPU is not held twice
        self._entries: dict[Hashable, _Entry] = {}  # in the order of their last use
        self._clock = count()
        self._lock = threading.RLock()  # a graph has one set of inputs and outputs

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.warmup, self.limit, self.memory)

    def release(self) -> None:
        """Free every graph and its memory. Later calls warm up and capture again.

        A graph that holds NCCL's work has to be released before `destroy_process_group`.
        """
        with self._lock:
            while self._entries:
                self._entries.popitem()[1].graph = None  # a traceback may still hold the entry

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = private.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if _on_one_gpu(tensors):
            with self._lock, torch.cuda.device(tensors[0].device):
                if not self._snapshot.is_current(self._models):
                    self.release()
                    self._snapshot = Snapshot(self._models)
                if self._may_replay(tensors):
                    return self._run(self._find(leaves, structure), (args, kwargs), tensors)
        return self.function(*args, **kwargs)

    def _may_replay(self, tensors: list[Tensor]) -> bool:
        new_hooks = self._snapshot.hooks - self._first_hooks
        if wants_gradient(*tensors, *self._snapshot.tensors):
            reason = "it needs gradients: use torch.no_grad(), or graph the whole training step"
        elif self._models and (new_hooks or private.has_global_hooks()):
            reason = "the model has gained a hook, which a replay would not run"
        else:
            return True
        warnings.warn(f"this call is not replayed, because {reason}", stacklevel=3)
        return False

    def _find(self, leaves: list[Any], structure: Any) -> _Entry:
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        modes = autocast, torch.is_inference_mode_enabled(), tuning.settings()
        key = repr(structure), *map(_describe, leaves), modes
        self._entries[key] = entry = self._entries.pop(key, None) or _Entry()
        if len(self._entries) > _MAX_SIGNATURES + self.limit:
            del self._entries[next(k for k, each in self._entries.items() if each.graph is None)]
        return entry

    def _run(self, entry: _Entry, arguments: tuple, tensors: list[Tensor]) -> Any:
        current = torch.cuda.current_stream()
        if (previous := self._callers.get(current.device_index, current)) != current:
            current.wait_stream(previous)  # it may still be reading the outputs
        self._callers[current.device_index] = current

        previous_call, entry.last_call = entry.last_call, next(self._clock)
        is_warm = entry.calls >= self.warmup and hasattr(entry.thread, "is_warm")
        if entry.graph is None and is_warm and self._make_room(entry, previous_call):
            self._capture(entry, arguments)
        if entry.graph is None:
            return self._warm_up(entry, arguments)
        for placeholder, tensor in zip(entry.graph.inputs, tensors, strict=True):
            placeholder.copy_(tensor)
        entry.graph.cuda.replay()
        outputs = _on_tensors(Tensor.clone, entry.graph.outputs)
        if not self._make_room(entry, entry.last_call):  # only now is a new graph's size known
            entry.graph = None
        return outputs

    def _make_room(self, entry: _Entry, unused_since: int) -> bool:
        """Release the oldest graphs until `entry` fits, or else release none.

        Those in use stay. Otherwise sizes that take turns would be captured over and over.
        """
        others = [each for each in self._entries.values() if each.graph and each is not entry]
        for first_kept in range(sum(each.last_call < unused_since for each in others) + 1):
            kept = [entry, *others[first_kept:]]
            if len(kept) <= self.limit and sum(each.size for each in kept) <= self.memory:
                for other in others[:first_kept]:
                    other.graph = None
                return True
        return False

    def _side_stream(self) -> torch.cuda.Stream:
        if (device := torch.cuda.current_device()) not in self._streams:
            self._streams[device] = torch.cuda.Stream()
        return self._streams[device]

    def _call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        outputs = _on_tensors(Tensor.detach, self.function(*args, **kwargs))
        if not self._snapshot.is_current(self._models):  # the call itself changed the model
            self._snapshot = Snapshot(self._models)
        return outputs

    def _warm_up(self, entry: _Entry, arguments: tuple) -> Any:
        # Autograd remembers streams, so training warms up on the one that it is captured on.
        # Inference stays on the caller's, because PyTorch caches memory for each stream apart.
        with on_side_stream(self._side_stream()) if torch.is_grad_enabled() else nullcontext():
            outputs = self._call(*arguments)
        entry.calls, entry.thread.is_warm = entry.calls + 1, True
        return outputs

    def _capture(self, entry: _Entry, arguments: tuple) -> None:
        arguments = _on_tensors(Tensor.clone, arguments)
        inputs = [leaf for leaf in private.tree_leaves(arguments) if isinstance(leaf, Tensor)]
        with _capturing(graph := torch.cuda.CUDAGraph(), self._side_stream()):
            before = torch.cuda.memory_reserved()
            outputs = self._call(*arguments)
            entry.size = torch.cuda.memory_reserved() - before + sum(t.nbytes for t in inputs)
        entry.graph = _Graph(graph, inputs, outputs, self._snapshot.tensors)


class AutomaticGraphs(Graphed):
    """A model for inference, replayed from a size's second call wherever that changes nothing.

    For callers who did not ask for a graph. A model gets eager calls while it has a hook, or a
    layer that is neither PyTorch's nor ours. So does a size whose graph needs over `memory` bytes.
    """

    def __init__(
        self, function: nn.Module, warmup: int = 1, limit: int = 8, memory: float = 2**30
    ) -> None:
        super().__init__(function, warmup, limit, memory)

    def _may_replay(self, tensors: list[Tensor]) -> bool:
        return _is_safe_to_capture(self._snapshot) and not torch.is_grad_enabled()

    def _capture(self, entry: _Entry, arguments: tuple) -> None:
        try:
            super()._capture(entry, arguments)
        except RuntimeError as error:  # the eager call that follows raises any real one again
            entry.size = math.inf
            if not isinstance(error, torch.OutOfMemoryError):
                warnings.warn(f"this size runs without a CUDA graph: {error}", stacklevel=2)


def is_safe_to_capture(model: nn.Module) -> bool:
    """Whether `model` may become a graph without the user having asked for one."""
    return _is_safe_to_capture(Snapshot([model]))


def _is_safe_to_capture(snapshot: Snapshot) -> bool:
    return snapshot.replayable and recording.enabled() and not private.has_global_hooks()


@contextmanager
def on_side_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run on `stream`, after the current stream's earlier work and before its later work."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Capture `graph`, and hold off the things that would spoil it.

    A weight that autocast had cast earlier would become a constant, and go stale. The garbage
    collector could destroy another graph, and another thread's tuning would wait for the GPU.
    """
    # Per thread, because a DataLoader pins memory on another one meanwhile.
    options: dict[str, Any] = {"stream": stream, "capture_error_mode": "thread_local"}
    # A capture that fails does not leave its stream by itself.
    with _one_capture_at_a_time, tuning.paused(), on_side_stream(stream):
        caching, collecting = torch.is_autocast_cache_enabled(), gc.isenabled()
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(False)
        gc.disable()
        try:
            # Destroying a graph frees its stream's cuBLAS workspace, even if other graphs use it.
            # So destroy one first. Ours then allocates a workspace in its own memory pool.
            with torch.cuda.graph(torch.cuda.CUDAGraph(), **options):
                torch.zeros(1, device="cuda")
            with torch.cuda.graph(graph, **options):
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)
            if collecting:
                gc.enable()


def _on_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return private.tree_map(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def _on_one_gpu(tensors: list[Tensor]) -> bool:
    """False too inside a caller's own capture or trace, which has to see the real calls."""
    return (
        len({tensor.device for tensor in tensors}) == 1
        and tensors[0].is_cuda
        and not (backend.tracing() or torch.cuda.is_current_stream_capturing())
    )


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    return type(leaf), leaf
