"""Collects the Python state that a call reads, so that a change to any of it is noticed.

Each object is noted before the code can touch it. So state that differs once the call has ended
was changed by the call itself.
"""

import collections
import functools
import operator
import types
from collections.abc import Callable, Collection, Mapping
from itertools import chain, compress
from typing import Any

import numpy as np
from torch import Tensor, nn

from stereo_accel.acceleration import purity
from stereo_accel.acceleration.graph import Unprovable
from stereo_accel.kernels.runtime.private import BUFFERS, CHILDREN, PARAMETERS

UNKNOWN: Any = object()
_CONTAINERS = (list, tuple, set, frozenset, dict, collections.OrderedDict, collections.deque)
_MOST_OBJECTS = 100_000
_FORM = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class Snapshot:
    """Entries, attributes and contents as they were. It is compared before every replay."""

    def __init__(self) -> None:
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._empty: list[Collection] = []  # mostly a module's dicts of hooks
        self._filled: list[Collection] = []
        self._contents: list[Any] = []
        self.note_tensors([])

    def note(self, function: Callable[..., Any], *args: Any) -> Any:
        """What `function(*args)` gives now, and has to give later."""
        self._values.append(function(*args))
        self._readers.append(functools.partial(function, *args))
        return self._values[-1]

    def note_contents(self, container: Collection) -> None:
        if not len(container):
            self._empty.append(container)
        else:
            self.note(len, container)
            self._filled.append(container)
            self._contents += container

    def note_tensors(self, tensors: list[Any]) -> None:
        """Their values are read afresh by each replay, so only their forms count."""
        self._tensors = tensors
        self._forms = self._read_forms()

    def holds(self) -> bool:
        try:
            return (
                not any(map(len, self._empty))
                and same(list(map(operator.call, self._readers)), self._values)
                and same(list(chain.from_iterable(self._filled)), self._contents)
                and self._read_forms() == self._forms
            )
        except (AttributeError, ValueError):  # something was deleted
            return False

    def _read_forms(self) -> list[tuple]:
        return [*map(_FORM, self._tensors), *map(Tensor.stride, self._tensors)]


def same(now: list, before: list) -> bool:
    """Whether they hold the same objects, or equal numbers and strings."""
    others = compress(zip(now, before, strict=True), map(operator.is_not, now, before))
    return all(map(operator.is_, now, before)) or all(
        type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b)
        for a, b in others
    )


class State:
    """The objects that existed before the call and that it may have got hold of.

    An object that is not among them was made by the call, and so needs no watching.
    """

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.objects: dict[int, Any] = {}
        self._owners: list[Any] = []  # those of them that have attributes
        self._noted: dict[tuple[int, str], Any] = {}
        self._names: set[str] = set()  # read from an object that we could not identify
        self._all_names = False

    def __contains__(self, item: Any) -> bool:
        return id(item) in self.objects

    def add(self, *items: Any) -> None:
        """Note these, and all that can be had from them without naming an attribute."""
        for item in items:
            if id(item) not in self.objects and not isinstance(item, purity.IMMUTABLE):
                self._add_new(item)

    def _add_new(self, item: Any) -> None:
        self.objects[id(item)] = item
        if len(self.objects) > _MOST_OBJECTS:
            raise Unprovable("it can reach too many objects to watch")
        if isinstance(item, types.FunctionType):
            self._add_function(item)
        elif isinstance(item, types.MethodType):
            self.add(item.__func__, item.__self__)
        elif isinstance(item, functools.partial):
            self.add(item.func, item.args, item.keywords)
        elif isinstance(item, staticmethod | classmethod):
            self.add(item.__func__)
        elif isinstance(item, property):
            self.add(item.fget, item.fset)
        elif type(item) in _CONTAINERS:
            self._add_contents(item)
        elif item is getattr or item is hasattr:
            self.read_anything()
        elif type(item).__module__ == "stereo_accel.acceleration.gate":
            self.add(item.module)
            self.read(type(item.module), "forward")
        elif isinstance(item, type | types.ModuleType) or not purity.is_pure_builtin(item):
            self._add_owner(item)

    def read_entry(self, namespace: Mapping, name: str, owner: Any = None) -> Any:
        """Note `namespace[name]`, or that it is absent. `owner` is the class that it belongs to."""
        key = id(namespace if owner is None else owner), name
        if key not in self._noted:
            self._noted[key] = self.snapshot.note(namespace.get, name, UNKNOWN)
        return self._noted[key]

    def read(self, owner: Any, name: str, certain: bool = True) -> Any:
        """Note what `owner.name` depends on, and return it if no code has to run to find it.

        If it is not `certain` that the attribute is read, its absence is not noted.
        """
        existed, places = owner in self, _namespaces(owner)
        if not existed and not isinstance(owner, type):
            self.add(type(owner))
        if name == "__dict__" and existed:
            self.add(vars(owner))
        if not certain and not any(name in namespace for namespace, _ in places):
            return UNKNOWN
        for namespace, kind in places:
            watched = existed or kind is not None
            value = (
                self.read_entry(namespace, name, kind) if watched else namespace.get(name, UNKNOWN)
            )
            if value is UNKNOWN:
                continue
            if kind is not None and isinstance(value, purity.DESCRIPTORS):
                return UNKNOWN
            if watched:
                self.add(value)
            if type(value).__module__ == "stereo_accel.acceleration.gate":
                return UNKNOWN
            return UNKNOWN if kind is not None and hasattr(type(value), "__get__") else value
        return UNKNOWN

    def read_from_any(self, name: str) -> None:
        """The attribute of some object, such as the result of a call, is about to be read."""
        if name not in self._names:
            self._names.add(name)
            for owner in list(self._owners):
                self._read_if_present(owner, name)

    def read_anything(self) -> None:
        """An attribute is about to be read by a name that is computed."""
        if not self._all_names:
            self._all_names = True
            for owner in list(self._owners):
                self._read_everything(owner)

    def _add_function(self, function: types.FunctionType) -> None:
        purity.check_function(function)
        if purity.is_library(function.__globals__.get("__name__"), function.__code__):
            # A decorator such as `torch.no_grad()` keeps the user's function in its closure.
            if hasattr(function, "__wrapped__"):
                self.add(function.__wrapped__)
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self.add(self.snapshot.note(getattr, function, name))
        for cell in function.__closure__ or ():
            self.add(self.snapshot.note(getattr, cell, "cell_contents"))
        self._owners.append(function)
        self._catch_up(function)

    def _add_owner(self, item: Any) -> None:
        if isinstance(item, types.ModuleType):
            if item.__name__.partition(".")[0] in ("torch", "math"):
                return  # nothing there has both a tensor method's name and a state of its own
        elif isinstance(item, type):
            purity.check_class(item)
            if item in purity.CLASSES:
                return
            self.add(*item.__bases__)
            self.snapshot.note(len, vars(item))
            for name, member in vars(item).items():  # Python calls these without naming them
                if name.startswith("__") and callable(member) and not name.startswith("__torch"):
                    self.read(item, name)
        else:
            self._add_instance(item)
            if not hasattr(item, "__dict__"):
                return
        self._owners.append(item)
        self._catch_up(item)

    def _add_instance(self, item: Any) -> None:
        purity.check_instance(item)
        self.add(type(item))
        if hasattr(item, "__dict__") and not isinstance(item, Tensor):
            self.snapshot.note(getattr, item, "__class__")
            self.snapshot.note(len, self.snapshot.note(getattr, item, "__dict__"))
        elif isinstance(item, Tensor):
            self.snapshot.note(len, vars(item))
        if isinstance(item, types.SimpleNamespace):  # its `==` and `repr` read every attribute
            self.snapshot.note_contents(vars(item).values())
        if isinstance(item, _CONTAINERS):
            self._add_contents(item)

    def _add_contents(self, item: Any) -> None:
        for part in (
            (item.keys(), item.values()) if isinstance(item, dict) and len(item) else (item,)
        ):
            if not isinstance(item, tuple):
                self.snapshot.note_contents(part)
            self.add(*part)

    def _catch_up(self, owner: Any) -> None:
        if self._all_names:
            self._read_everything(owner)
        elif self._names:
            for namespace, _ in _namespaces(owner):
                for name in self._names.intersection(namespace):
                    self._read_if_present(owner, name)

    def _read_if_present(self, owner: Any, name: str) -> None:
        if not (owner is np and hasattr(Tensor, name)):  # `(a * b).mean` is not NumPy's `mean`
            self.read(owner, name, certain=False)

    def _read_everything(self, owner: Any) -> None:
        if isinstance(owner, types.ModuleType):
            raise Unprovable(f"it uses getattr or hasattr, and can reach all of {owner.__name__}")
        if isinstance(owner, type) and owner.__module__.partition(".")[0] == "torch":
            return
        for namespace, kind in _namespaces(owner):
            if kind is None or kind is owner:
                self.snapshot.note(len, namespace)
                for name in [name for name in namespace if not name.startswith("__")]:
                    self.read(owner, name)


def _namespaces(owner: Any) -> list[tuple[Mapping, type | None]]:
    """Where Python looks for an attribute, in turn, each with its class if it is a class's."""
    own = [] if isinstance(owner, type) or not hasattr(owner, "__dict__") else [(vars(owner), None)]
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    places: list = [*own, *((vars(kind), kind) for kind in kinds if kind not in purity.CLASSES)]
    if isinstance(owner, nn.Module):
        state = vars(owner)
        places += [(state[key], None) for key in (PARAMETERS, BUFFERS, CHILDREN) if key in state]
    return places
