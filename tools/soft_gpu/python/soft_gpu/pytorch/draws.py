"""Makes the CPU's random values follow the CUDA generator's seed and offset, in graphs too."""

from collections.abc import Callable
from typing import Any

import torch

from soft_gpu.pytorch import memory

_STEP = 4  # by which a draw moves the offset, unless it has over a million elements or so
_replay_offsets: dict[torch.Generator, int] = {}


def seeded(cpu_kernel: Callable[..., Any], generator: torch.Generator | None) -> Callable[..., Any]:
    source = generator or torch.cuda.default_generators[torch._C._cuda_getDevice()]
    if memory.capturing():
        offset = None
        _replay_offsets.setdefault(source, 0)
    else:
        offset = source.get_offset()

    def draw(*arguments: Any) -> Any:
        position = offset
        if position is None:
            position = _replay_offsets[source]
            _replay_offsets[source] += _STEP
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(hash((source.initial_seed(), position)) % 2**63)
        try:
            return cpu_kernel(*arguments)
        finally:
            torch.default_generator.set_state(before)

    return draw


def follow_replays() -> None:
    """A replay moves the offset past all its draws at once, so note where they start."""
    original = torch.cuda.CUDAGraph.replay

    def replay(graph: torch.cuda.CUDAGraph) -> None:
        _replay_offsets.update({source: source.get_offset() for source in _replay_offsets})
        original(graph)

    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign, assignment]
