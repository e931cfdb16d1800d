"""Records the operators of a call that runs as written, and refuses what a replay would miss."""

import weakref
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stereo_accel.acceleration.graph import Graph, Mode, Node, Unprovable, Value, leaves, mapped
from stereo_accel.acceleration.purity import IMMUTABLE
from stereo_accel.acceleration.state import State
from stereo_accel.acceleration.swap import words
from stereo_accel.kernels.runtime import private

# Questions whose answers are fixed by what the gate compares before a replay.
_QUESTIONS = words(
    "shape size dim ndim ndimension numel nelement len stride dtype device get_device is_cuda "
    "is_cpu is_meta is_nested is_sparse layout requires_grad is_contiguous is_floating_point "
    "is_complex element_size type hash set_grad_enabled assert"
)
_AUTOGRAD = words(
    "grad grad_fn backward register_hook retain_grad base set is_leaf data_ptr untyped_storage "
    "register_post_accumulate_grad_hook numpy array"
)
_FILLS = words("zeros_like ones_like empty_like new_zeros new_ones new_empty")


class _Effects(private.RecordingMode):
    """What the ATen operators under one PyTorch function do besides computing its result."""

    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tensor] = []
        self.random = self.reads_values = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode composite operators arrive whole, and only their parts have tags.
        if torch.is_inference_mode_enabled() and not func.py_kernels:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        for position, formal in enumerate(func._schema.arguments):
            if formal.alias_info is not None and formal.alias_info.is_write:
                given = args[position] if position < len(args) else kwargs.get(formal.name)
                self.written += leaves(given, Tensor)
        sized_by_values = torch.Tag.dynamic_output_shape in func.tags
        if func is torch.ops.aten.index.Tensor:
            masks = (torch.bool, torch.uint8)
            sized_by_values = any(index.dtype in masks for index in leaves(args[1], Tensor))
        self.reads_values |= sized_by_values or torch.Tag.data_dependent_output in func.tags
        self.random |= torch.Tag.nondeterministic_seeded in func.tags
        return func(*args, **kwargs)


class Recorder(TorchFunctionMode):
    """Builds the graph of a call. It never disturbs the call: if it gives up, it sets `reason`."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.state, self.graph = State(), Graph(Mode.current())
        self.reason: str | None = None
        self.place: tuple[CodeType, int] | None = None  # the user's latest line
        self.busy = False  # our own code or an operator is running, and is not to be watched
        self.handlers = 0  # running functions that catch exceptions
        self._values: dict[int, tuple[weakref.ref, Value]] = {}
        self._memories: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()
        self.function: Node | None = None  # the `autograd.Function` that is running
        for tensor in inputs:
            self.graph.inputs.append(self._bind(tensor, None))
            self.graph.inputs[-1].memory.outside = True

    @property
    def where(self) -> str:
        return f"{Path(self.place[0].co_filename).name}:{self.place[1]}" if self.place else ""

    def give_up(self, reason: str) -> None:
        self.reason = self.reason or reason + (f" ({self.where})" if self.place else "")

    def bookkeeping(self) -> "_Bookkeeping":
        return _Bookkeeping(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.busy or self.reason is not None:
            return func(*args, **kwargs)
        with self.bookkeeping():
            given = mapped(self.value_of, (args, kwargs), Tensor)
        effects, self.busy = _Effects(), True
        try:
            with effects:
                result = func(*args, **kwargs)
        except BaseException:
            self.give_up("an operator raised an error")
            raise
        finally:
            self.busy = False
        if self.reason is None:
            with self.bookkeeping():
                self._record(func, given, leaves((args, kwargs), Tensor), result, effects)
        return result

    def value_of(self, tensor: Tensor) -> Value:
        reference, value = self._values.get(id(tensor), (None, None))
        if reference is None or value is None or reference() is not tensor:
            return self._first_sight(tensor)
        writes = value.memory.writes
        if writes and value.node is not None and writes[-1].index > value.node.index:
            # It was changed through another view, so it depends on that write as well.
            node = self._add("updated", lambda view, _: view, (value, writes[-1].outputs[0]), {})
            return self._bind(tensor, node)
        if tensor.requires_grad != value.requires_grad:
            raise Unprovable("it changes whether a tensor needs a gradient")
        return value

    def open_function(self, ctx: Any, args: tuple, grad: bool) -> None:
        kind = ctx._forward_cls
        if kind.__module__.startswith("torch."):
            raise Unprovable(f"it runs PyTorch's {kind.__name__}, which cannot be replayed")
        self.state.add(kind)
        self.state.read(kind, "forward"), self.state.read(kind, "backward")
        given = self._checked(mapped(self.value_of, args, Tensor))
        mode = Mode.current()._replace(grad=grad)
        self.function = Node(kind.__name__, kind.apply, given, {}, mode, self.where)
        self.function.index = len(self.graph.nodes)

    def close_function(self, result: Any) -> None:
        """Replace what its `forward` ran by one node, as its own `backward` has to be kept."""
        assert self.function is not None
        node, self.function = self.function, None
        node.inner, self.graph.nodes[node.index :] = self.graph.nodes[node.index :], []
        inner, outputs = set(node.inner), leaves(result, Tensor)
        for value in {value for each in node.inner for value in each.inputs}:
            value.users = [user for user in value.users if user not in inner]
            value.memory.reads = [user for user in value.memory.reads if user not in inner]
            if value.node not in inner and inner.intersection(value.memory.writes):
                raise Unprovable(f"{node.name} changes a tensor in place")
        if not outputs or any(self.value_of(tensor).node not in inner for tensor in outputs):
            raise Unprovable(f"{node.name} returns something that it did not compute")
        node.has_effect = any(each.has_effect for each in node.inner)
        self._append(node)
        needs_gradient = node.mode.grad and any(value.requires_grad for value in node.inputs)
        for tensor in outputs:
            value = self._bind(tensor, node)
            value.requires_grad = needs_gradient and tensor.is_floating_point()
            value.memory.writes = [each for each in value.memory.writes if each not in inner]

    def finish(self, module: nn.Module, arguments: Any, result: Any) -> None:
        given = set(map(id, _mutable_containers(arguments)))
        if any(each in self.state or id(each) in given for each in _mutable_containers(result)):
            raise Unprovable("it returns a list or a dict that existed before the call")
        if Mode.current() != self.graph.mode:
            raise Unprovable("it leaves autograd or autocast in another mode")
        if any(tensor in self.state for tensor in leaves(arguments, Tensor)):
            raise Unprovable("the model also holds one of its arguments")
        self.graph.result = self._checked(mapped(self.value_of, result, Tensor))
        for value in (outputs := leaves(self.graph.result, Value)):
            value.returned = True
        self.graph.calls.append((module, self.graph.inputs, outputs))

    def _record(
        self, func: Any, given: tuple, tensors: list[Tensor], result: Any, effects: _Effects
    ) -> None:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        values, results = leaves(given, Value), leaves(result, Tensor)
        if name in _AUTOGRAD or func.__name__ in ("requires_grad_", "detach_"):
            raise Unprovable(f"it uses a tensor's {func.__name__ if name == 'set' else name}")
        if not str(getattr(func, "__module__", None) or "torch").startswith("torch"):
            raise Unprovable(f"it calls {name}, which cannot be replayed")
        storages = [tensor.untyped_storage() for tensor in effects.written]
        written = {self._memories[each] for each in storages if each in self._memories}
        if not results and not written:
            is_question = name in _QUESTIONS and not effects.reads_values
            if is_question or (values and all(value.constant for value in values)):
                return
            raise Unprovable(f"it reads a tensor's values in Python, with {name}")
        if self.handlers:  # a replay could not run the handler if a later call failed
            raise Unprovable("it computes in a function that has a try statement")
        if effects.reads_values and not all(value.constant for value in values):
            raise Unprovable(f"it uses {name} in a way that depends on a tensor's values")
        if not written and any(result is tensor for tensor in tensors):
            return  # such as `contiguous()` on a tensor that is so already
        if any(memory.outside for memory in written) and not _counts_batches(name, given[0]):
            raise Unprovable(f"it changes an argument or a buffer in place, with {name}")
        if "batch_norm" in name or "instance_norm" in name:  # their schemas leave these writes out
            statistics = [v for v in values if v.ndim == 1 and not v.requires_grad]
            written |= {v.memory for v in statistics if given[1].get("training", True)}

        func, args, kwargs = _without_templates(name, func, given[0], given[1], result)
        if not values and leaves(args, np.ndarray):  # the array may be changed afterwards
            func, args, kwargs = result.clone().clone, (), {}
        name = "to" if name == "type_as" else name.removesuffix("_as")
        node = self._add(name, func, self._checked(args), self._checked(kwargs), effects.random)
        node.has_effect = effects.random or bool(written)
        self.graph.random |= effects.random
        if not results:  # `x[index] = y`, whose result is taken to be `x`
            fills = name == "setitem" and _is_fill(*args[1:])
            node.function, results = _returning_target(_fill if fills else func), tensors[:1]
        for memory in written:
            memory.writes.append(node)
        for tensor in results:
            self._bind(tensor, node)
            if held := self.graph.held.get(id(tensor)):  # a norm's counter stays the model's own
                self._values[id(tensor)] = weakref.ref(tensor), held
        _keep_constants_through_cat(node)

    def _add(
        self, name: str, function: Callable, args: tuple, kwargs: dict, random: bool = False
    ) -> Node:
        node = Node(name, function, args, kwargs, Mode.current(), self.where)
        node.constant = not random and all(value.constant for value in node.inputs)
        return self._append(node)

    def _append(self, node: Node) -> Node:
        node.index = len(self.graph.nodes)
        self.graph.nodes.append(node)
        for value in node.inputs:
            value.users.append(node)
            value.memory.reads.append(node)
        return node

    def _bind(self, tensor: Tensor, node: Node | None) -> Value:
        value = Value(tensor, self._memories.get(tensor.untyped_storage()), node)
        self._memories[tensor.untyped_storage()] = value.memory
        self._values[id(tensor)] = weakref.ref(tensor), value
        if node is not None:
            node.outputs.append(value)
        return value

    def _first_sight(self, tensor: Tensor) -> Value:
        if tensor in self.state:
            value = self.graph.held[id(tensor)] = self._bind(tensor, None)
            value.tensor, value.memory.outside = tensor, True
            return value
        # Old constructors, such as `torch.FloatTensor` and `Variable`, are not reported to us.
        storage = tensor.untyped_storage()
        held = [each for each in self.state.objects.values() if isinstance(each, Tensor)]
        if not tensor.requires_grad and all(storage is not t.untyped_storage() for t in held):
            if (memory := self._memories.get(storage)) is None:
                return self._bind(tensor, self._add("literal", tensor.clone().clone, (), {}))
            whole = memory.writes[-1].outputs[0] if memory.writes else memory.first
            if tensor.nbytes == storage.nbytes() and Value(tensor, memory, None).form == whole.form:
                return self._bind(tensor, self._add("detach", Tensor.detach, (whole,), {}))
        raise Unprovable("it uses a tensor whose origin is unknown")

    def _checked(self, item: Any) -> Any:
        """`item`, if it holds only what a replay can rebuild."""
        if isinstance(item, slice):
            self._checked((item.start, item.stop, item.step))
        elif type(item) in (tuple, list, dict) or hasattr(item, "_make"):
            for part in item.values() if type(item) is dict else item:
                self._checked(part)
        elif not isinstance(item, (Value, type, *IMMUTABLE)):
            raise Unprovable(f"it passes or returns a {type(item).__name__}")
        return item


class _Bookkeeping:
    """A block whose calls are not watched, and whose errors only make the recorder give up."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        self._before, self._recorder.busy = self._recorder.busy, True

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, Exception):
            known = isinstance(error, Unprovable)
            self._recorder.give_up(str(error) if known else f"it could not be followed: {error!r}")
        self._recorder.busy = self._before
        return isinstance(error, Exception)


def _mutable_containers(item: Any) -> list[Any]:
    if not isinstance(item, tuple | list | dict):
        return []
    parts = item.values() if isinstance(item, dict) else item
    inside = [found for part in parts for found in _mutable_containers(part)]
    return inside if isinstance(item, tuple) else [item, *inside]


def _returning_target(func: Callable) -> Callable:
    def call(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        func(target, *args, **kwargs)
        return target

    return call


def _is_fill(index: Any, value: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return type(value) in (int, float) and all(type(p) in (int, slice, type(...)) for p in parts)


def _fill(target: Tensor, index: Any, value: float) -> None:
    """`target[index] = value` would make a CPU tensor, and its launches could not be recorded."""
    target[index].fill_(value)


def _filled(shape: tuple, stride: tuple, fill: float, **options: Any) -> Tensor:
    return torch.empty_strided(shape, stride, **options).fill_(fill)


def _counts_batches(name: str, args: tuple) -> bool:
    return name == "add" and args[1:] == (1,) and (args[0].shape, args[0].dtype) == ((), torch.long)


def _without_templates(name: str, func: Any, args: tuple, kwargs: dict, result: Any) -> tuple:
    """The same call without the tensors that only lend it a shape, a dtype or a device."""
    if (name in _FILLS and not result.requires_grad) or (name == "new" and not result.numel()):
        options = {"dtype": result.dtype, "device": result.device}
        return _filled, (tuple(result.shape), result.stride(), int("ones" in name)), options
    if len(args) == 2 and isinstance(args[1], Value) and not kwargs:
        if name in ("to", "type_as"):
            return Tensor.to, (args[0], result.device, result.dtype), {}
        if name in ("expand_as", "view_as", "reshape_as"):
            return getattr(Tensor, name.removesuffix("_as")), (args[0], args[1].shape), {}
    return func, args, kwargs


def _keep_constants_through_cat(node: Node) -> None:
    """RAFT joins its columns with rows of zeros, splits them again, and asserts on the rows."""
    if node.name not in ("split", "chunk") or node.inputs[0].made_by != "cat":
        return
    parts = node.inputs[0].node.inputs  # type: ignore[union-attr]
    if [part.shape for part in parts] == [piece.shape for piece in node.outputs]:
        for part, piece in zip(parts, node.outputs, strict=True):
            piece.constant = part.constant
