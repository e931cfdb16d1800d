"""Replays a model or a whole training step as a CUDA graph."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


def graphed(
    function: Callable[..., Any],
    *,
    warmup: int = 3,
    limit: int = 8,
    stream: torch.cuda.Stream | None = None,
) -> "Graphed":
    """`function`, a model or a training step, launched all at once instead of kernel by kernel.

    Each call runs `function` exactly once, so a training step loses and repeats nothing. For each
    set of shapes, the first `warmup` calls are ordinary ones, the next is recorded and the rest
    replay it. Results are detached copies, which later calls leave alone. Shapes beyond the first
    `limit`, and tensors that are not on a GPU, get ordinary calls.

    A replay repeats the GPU's work and none of Python's: `function` must not read a tensor's value,
    and what changes between calls, such as a learning rate, must be a tensor changed in place.
    Call a model under `torch.no_grad()`; to train, graph the whole step that calls `backward`.
    `DistributedDataParallel` needs `warmup=11`, and the side `stream` that it was built on.
    """
    if warmup < 1 or limit < 1:
        raise ValueError(f"warmup and limit must be at least 1, got {warmup} and {limit}")
    return Graphed(function, warmup, limit, stream)


@dataclass
class _Recording:
    calls: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    inputs: list[Any] = field(default_factory=list)
    outputs: Any = None


class Graphed:
    """What `graphed` returns."""

    def __init__(
        self,
        function: Callable[..., Any],
        warmup: int,
        limit: int,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self.function, self.warmup, self.limit = function, warmup, limit
        self._streams = {stream.device: stream} if stream else {}
        self._modules = list(function.modules()) if isinstance(function, nn.Module) else []
        self._addresses: list[int] = []
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        recording = self._find(leaves, structure, tensors) if _on_one_gpu(tensors) else None
        if recording is None:
            return self.function(*args, **kwargs)

        def call(inputs: list[Any]) -> Any:
            args, kwargs = pytree.tree_unflatten(inputs, structure)
            return pytree.tree_map_only(Tensor, Tensor.detach, self.function(*args, **kwargs))

        device = tensors[0].device
        with torch.cuda.device(device):
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream()
            stream = self._streams[device]
            if recording.calls < self.warmup:
                with on_side_stream(stream):
                    outputs = call(leaves)
                recording.calls += 1
                return outputs
            if recording.graph is None:
                inputs = pytree.tree_map_only(Tensor, Tensor.clone, leaves)
                graph = torch.cuda.CUDAGraph()
                # Per thread, because a DataLoader pins memory on another one meanwhile.
                capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
                with _without_cached_casts(), capture:
                    recording.outputs = call(inputs)
                recording.graph, recording.inputs = graph, inputs
            for slot, leaf in zip(recording.inputs, leaves, strict=True):
                if isinstance(slot, Tensor):
                    slot.copy_(leaf)
            recording.graph.replay()
            return pytree.tree_map_only(Tensor, Tensor.clone, recording.outputs)

    def _find(self, leaves: list[Any], structure: Any, tensors: list[Tensor]) -> _Recording | None:
        """The recording for this call, or None if it has to be an ordinary one."""
        state = [
            tensor
            for module in self._modules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        ]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors + state):
            warnings.warn(
                "this call is not replayed, because it has to record gradients: use "
                "torch.no_grad(), or graph the whole step that calls backward",
                stacklevel=3,
            )
            return None
        addresses = [tensor.data_ptr() for tensor in state]
        if addresses != self._addresses:  # as after `.to()`: the graphs would read freed memory
            self._addresses, self._recordings = addresses, {}
        key = (
            structure,
            *(_describe(leaf) for leaf in leaves),
            tuple(module.training for module in self._modules),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.is_inference_mode_enabled(),
        )
        if key not in self._recordings and len(self._recordings) < self.limit:
            self._recordings[key] = _Recording()
        return self._recordings.get(key)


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
def _without_cached_casts() -> Iterator[None]:
    """A weight that autocast had cast earlier would be recorded as a constant, and go stale."""
    enabled = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)


def _on_one_gpu(tensors: list[Tensor]) -> bool:
    return len({tensor.device for tensor in tensors}) == 1 and tensors[0].is_cuda


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    return type(leaf), leaf
