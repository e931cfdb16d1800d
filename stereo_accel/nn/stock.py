"""Says whether the layers under a fused module are still the ones that it was built with.

A fused path reads its layers' tensors without calling the layers. That is right only while calling
them would do nothing else, so a module asks in every call, and otherwise calls its children.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from stereo_accel.kernels.runtime.private import (
    BUFFERS,
    CHILDREN,
    PARAMETERS,
    PLAIN_TENSORS,
    has_global_hooks,
    has_hooks,
)

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_plain(module: Any, kind: Any = None) -> bool:
    """Whether calling `module` runs its class's `forward` and nothing else.

    If `kind` is given, the module has to be of exactly that class.
    """
    return (
        (kind is None or type(module) is kind)
        and "forward" not in module.__dict__
        and not (has_hooks(module) or has_global_hooks())
    )


class _Layer(NamedTuple):
    parent: int  # the index of an earlier layer
    name: str  # empty for the fused module itself, which may be subclassed and hooked
    kind: type
    settings: list[tuple[str, Any]]
    children: tuple[str, ...] | None  # only of a container, which calls all that it has
    tensors: list[tuple[str, str, Any]]  # where each is kept, its name, and its shape or None


class Stock:
    """A description of `module`'s layers as they are now, which holds none of them.

    A hook, parametrisation, pruning, wrapper, patched `forward`, layer or tensor of another class
    (as quantising makes), or changed setting or shape is an edit. New values, and a new layer like
    the old one, are not.

    Args:
        module: The fused module, once it is built.
        tensors: Dotted names of the parameters and buffers for `read` to return.
        live: Settings that the fused path reads in each call, and so may change. `training` is one.
    """

    def __init__(
        self, module: nn.Module, tensors: Sequence[str] = (), live: Sequence[str] = ()
    ) -> None:
        places: dict[str, int] = {}
        paths: list[str] = []
        self._layers: list[_Layer] = []
        for path, layer in module.named_modules(remove_duplicate=False):
            parent, _, name = path.rpartition(".")
            places[path] = len(places)
            self._layers.append(_describe(layer, places[parent], name, {"training", *live}))
            paths += [f"{path}.{each[1]}".lstrip(".") for each in self._layers[-1].tensors]
        self._wanted = [paths.index(name) for name in tensors]

    def read(self, module: nn.Module) -> list[Any] | None:
        """The named tensors of `module`, or None if it has been edited.

        `torch.compile` follows this code, and so guards its graph against the same edits.
        """
        if has_global_hooks():
            return None
        layers: list[Any] = []
        found = []
        for parent, name, kind, settings, children, tensors in self._layers:
            layer = getattr(layers[parent], CHILDREN).get(name) if name else module
            if name and not is_plain(layer, kind):
                return None
            if children is not None and tuple(getattr(layer, CHILDREN)) != children:
                return None
            for key, value in settings:
                # The setting may now be a tensor. `is True` would fail for a float that
                # `torch.compile` has made symbolic.
                same = getattr(layer, key, None) == value
                if not (isinstance(same, bool) and same):
                    return None
            for store, key, shape in tensors:
                if (tensor := getattr(layer, store).get(key)) is None:
                    tensor = getattr(layer, key, None)  # where `DataParallel`'s replicas keep it
                if tensor is not None and type(tensor) not in PLAIN_TENSORS:
                    return None
                if (None if tensor is None else tensor.shape) != shape:
                    return None
                found.append(tensor)
            layers.append(layer)
        return [found[place] for place in self._wanted]


def _describe(layer: nn.Module, parent: int, name: str, live: set[str]) -> _Layer:
    state = vars(layer)
    settings = [
        (key, list(value) if isinstance(value, list) else value)
        for key, value in state.items()
        if not key.startswith("_") and key not in live and _is_setting(value)
    ]
    tensors = [
        (store, key, None if tensor is None else tuple(tensor.shape))
        for store in (PARAMETERS, BUFFERS)
        for key, tensor in state.get(store, {}).items()
    ]
    children = tuple(state.get(CHILDREN, ())) if isinstance(layer, _CONTAINERS) else None
    return _Layer(parent, name, type(layer), settings, children, tensors)


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, int | float | str | range) or callable(value)
