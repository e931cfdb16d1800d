"""Says whether modules have changed since a recording or a CUDA graph was made of their call."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from stereo_accel.kernels.runtime import private

_KNOWN_PACKAGES = ("torch.nn.", "stereo_accel.")
_END = object()


class Snapshot:
    """All that a call of `roots` depends on, besides its arguments and their tensors' values.

    It does not hold the first root, so that it may be kept in a weak dictionary under that one.

    Attributes:
        tensors: The parameters, the buffers and any other tensor among the attributes.
        hooks: Each hook's number, which is unique in the process.
        replayable: Whether a call runs only PyTorch's code and ours, so that a replay, which skips
            all Python code, leaves nothing out.
    """

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        modules = [module for root in roots for module in root.modules()]
        attributes = [vars(module) for module in modules]
        settings = [
            value
            for held in attributes
            for name, value in held.items()
            if "state_dict" not in name  # those hooks do not run in a call
        ]
        # A module's children, parameters, buffers and hooks are all in dicts of its own.
        containers = [each for each in settings if isinstance(each, dict | list)]
        self._below = modules[1:]
        self._empty = [each for each in containers if not each]
        self._filled: list[Iterable[Any]] = [
            each.values() if isinstance(each, dict) else each
            for each in attributes + containers
            if each
        ]
        self._contents = list(self._read(roots))
        self.tensors = list({id(t): t for t in self._contents if isinstance(t, Tensor)}.values())
        ordinary = [
            tensor
            for tensor in self.tensors
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        ]
        self._queries: list[tuple[Any, list[Tensor]]] = [
            (Tensor.data_ptr, ordinary),
            (Tensor.numel, ordinary),
            (Tensor.stride, [tensor for tensor in ordinary if tensor.dim() > 1]),
            (attrgetter("dtype"), ordinary),
            (attrgetter("requires_grad"), ordinary if torch.is_grad_enabled() else []),
        ]
        self._layouts = self._read_layouts()
        self.hooks = {
            key for held in attributes for kind in private.HOOKS for key in held.get(kind, ())
        }
        self.replayable = (
            not any(map(private.has_hooks, modules))
            and all(kind.__module__.startswith(_KNOWN_PACKAGES) for kind in set(map(type, modules)))
            and not any(map(callable, settings))  # such as a method that has been replaced
            and len(ordinary) == len(self.tensors)
        )

    def is_current(self, roots: Sequence[nn.Module]) -> bool:
        """Every replay asks this, so its loops are all in C."""
        return (
            all(map(is_, self._read(roots), self._contents))
            and not any(self._empty)
            and self._read_layouts() == self._layouts  # `.to()` leaves a parameter the same object
        )

    def _read(self, roots: Sequence[nn.Module]) -> Iterable[Any]:
        """`_END` makes a sequence that has grown or shrunk differ from the old one."""
        return chain(map(type, roots[:1]), map(type, self._below), *self._filled, [_END])

    def _read_layouts(self) -> list[list[Any]]:
        return [list(map(query, tensors)) for query, tensors in self._queries]
