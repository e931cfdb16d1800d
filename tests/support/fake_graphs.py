"""CUDA graphs imitated on the CPU: a tape of operators, on the tensors that they first ran on.

As on a GPU, recording changes no data and refuses to read a value, and a replay runs no Python.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stereo_accel import graphs

_SYNCS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.originals, self.replays = [], [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(tag in operator.tags for tag in _SYNCS):
            raise RuntimeError(f"{operator} needs a host sync")
        names = [argument.name for argument in operator._schema.arguments]
        values = dict(zip(names, args, strict=False)) | kwargs
        for argument in operator._schema.arguments:
            # Batch norm's schema does not say that it writes its statistics.
            if (argument.alias_info and argument.alias_info.is_write) or "running" in argument.name:
                self.originals += [(t, t.clone()) for t in _tensors(values.get(argument.name))]
        result = operator(*args, **kwargs)
        aliases = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not aliases and operator.namespace != "profiler":
            self.calls.append((operator, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            with torch.autocast("cpu", enabled=False):
                fresh = operator(*args, **kwargs)
            for slot, value in zip(_tensors(result), _tensors(fresh), strict=True):
                if slot is not value:
                    slot.data.copy_(value)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def imitate_cuda_graphs(monkeypatch):
    """Make `sa.graphed` record CPU tensors. Returns the list that the tapes are added to."""
    tapes = []

    @contextmanager
    def capture(tape, **_):
        with torch.random.fork_rng(devices=[]), tape:
            yield
        for tensor, original in reversed(tape.originals):
            tensor.data.copy_(original)
        tapes.append(tape)

    stream = SimpleNamespace(wait_stream=lambda other: None)
    monkeypatch.setattr(graphs, "_on_one_gpu", bool)
    for name, imitation in {
        "CUDAGraph": Tape,
        "graph": capture,
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "device": nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, imitation)
    return tapes
