"""The operators that one call ran, as a graph."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_DEVICES = ("cpu", "cuda")


class Unprovable(Exception):
    """Says why code has to run as it was written."""


class Mode(NamedTuple):
    """The switches that change what an operator does."""

    inference: bool
    grad: bool
    autocast: tuple[torch.dtype | None, ...]  # for each of `_DEVICES`

    @staticmethod
    def current() -> "Mode":
        autocast = [
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in _DEVICES
        ]
        return Mode(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), tuple(autocast))

    def entered(self) -> ExitStack:
        """Switch to this mode until the result is closed."""
        now, stack = Mode.current(), ExitStack()
        if now.inference != self.inference:
            stack.enter_context(torch.inference_mode(self.inference))
        stack.enter_context(torch.set_grad_enabled(self.grad))
        for device, dtype, before in zip(_DEVICES, self.autocast, now.autocast, strict=True):
            if dtype != before:
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        return stack


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    first: "Value"
    outside: bool = False  # it belongs to an argument, a parameter or a buffer
    reads: list["Node"] = field(default_factory=list)
    writes: list["Node"] = field(default_factory=list)


class Value:
    """One tensor, between two writes to its memory.

    Attributes:
        node: What made it, or None for an argument or a tensor that the model holds.
        tensor: The tensor itself, if the model holds it or it is a constant that we keep.
        constant: Whether it is the same in every call, like the result of `arange`.
    """

    def __init__(self, like: Tensor, memory: Memory | None, node: "Node | None") -> None:
        self.shape, self.stride, self.ndim = tuple(like.shape), like.stride(), like.ndim
        self.dtype, self.device, self.requires_grad = like.dtype, like.device, like.requires_grad
        self.memory, self.node = memory or Memory(self), node
        self.constant = node is not None and node.constant
        self.tensor: Tensor | None = None
        self.users: list[Node] = []
        self.returned = False

    @property
    def form(self) -> tuple:
        return self.shape, self.stride, self.dtype, self.device, self.requires_grad

    @property
    def made_by(self) -> str | None:
        return None if self.node is None else self.node.name

    @property
    def is_statistic(self) -> bool:
        """A norm's running statistics are all that a replay may change outside itself."""
        return self.memory.outside and bool(self.memory.writes)

    @property
    def where(self) -> str:
        return "" if self.node is None else self.node.where

    @property
    def only_user(self) -> "Node | None":
        return self.users[0] if len(set(self.users)) == 1 and not self.returned else None

    def next_node(self, *names: str) -> "Node | None":
        """Its only user, if that has one of these names."""
        return user if (user := self.only_user) is not None and user.name in names else None

    def onwards(self, names: Iterable[str]) -> list["Value"]:
        """It, and the results of such operators for as long as each has a single user."""
        values = [self]
        while (user := values[-1].next_node(*names)) is not None and len(user.outputs) == 1:
            values.append(user.outputs[0])
        return values

    def backwards(self, names: Iterable[str]) -> list["Value"]:
        """It, and what such operators made it from."""
        values = [self]
        while (node := values[-1].node) and node.name in names and len(node.varying) == 1:
            values += node.varying
        return values


@dataclass(eq=False)
class Node:
    """One call of a PyTorch function, with a `Value` in place of each tensor."""

    name: str  # without underscores at its ends, so `x += y` and `x.add_(y)` are both "add"
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    mode: Mode
    where: str  # the user's file and line
    index: int = 0
    outputs: list[Value] = field(default_factory=list)
    constant: bool = False
    has_effect: bool = False  # it writes to a tensor or draws random numbers
    inner: list["Node"] | None = None  # what the `forward` of an `autograd.Function` ran

    def __post_init__(self) -> None:
        self.inputs: list[Value] = leaves((self.args, self.kwargs), Value)

    @property
    def varying(self) -> list[Value]:
        """The inputs that are not constants, or all of them if there are no others."""
        return [value for value in self.inputs if self.constant or not value.constant]

    def other_operand(self, known: Value) -> Any:
        """Of a sum or a product of two things, the one that is not `known`."""
        if len(self.args) != 2 or self.kwargs:
            return None
        return self.args[1] if self.args[0] is known else self.args[0]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass
class Graph:
    mode: Mode
    inputs: list[Value] = field(default_factory=list)
    held: dict[int, Value] = field(default_factory=dict)  # by the `id` of the model's tensor
    nodes: list[Node] = field(default_factory=list)
    # Each submodule that was called, with the tensors that it took and those that it gave.
    calls: list[tuple[nn.Module, list[Value], list[Value]]] = field(default_factory=list)
    result: Any = None
    random: bool = False

    def named(self, *names: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.name in names and not node.constant)


def mapped(function: Callable[[Any], Any], item: Any, kind: type) -> Any:
    """A copy of nested tuples, lists and dicts, with `function` applied to each `kind` in them."""
    if isinstance(item, kind):
        return function(item)
    container = type(item)
    if container is tuple or container is list:
        return container([mapped(function, each, kind) for each in item])
    if container is dict:
        return {key: mapped(function, each, kind) for key, each in item.items()}
    if isinstance(item, tuple) and hasattr(item, "_make"):  # a named tuple
        return item._make([mapped(function, each, kind) for each in item])
    return item


def leaves(item: Any, kind: type) -> list[Any]:
    """Each `kind` in nested tuples, lists and dicts."""
    if isinstance(item, kind):
        return [item]
    if not isinstance(item, tuple | list | dict):
        return []
    parts = item.values() if isinstance(item, dict) else item
    return [leaf for part in parts for leaf in leaves(part, kind)]


def between(starts: Iterable[Value], ends: Iterable[Value]) -> list[Node]:
    """The nodes that compute `ends` once `starts` are known, in the order in which they ran."""
    known, waiting, found = set(starts), list(ends), set[Node]()
    while waiting:
        value = waiting.pop()
        if value not in known and value.node is not None and value.node not in found:
            found.add(value.node)
            waiting += value.node.inputs
    return sorted(found, key=lambda node: node.index)
