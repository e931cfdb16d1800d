"""Writes down a call's PyTorch operators and kernel launches as a straight-line Python function.

For example, a call that launches one kernel on a new tensor becomes:

    def replay(stream, t0):
        t1 = c0((4096,), (1,), dtype=c3, device=c4)
        c1(12, 1, 1, stream, c2, t0.data_ptr() + 0, t1.data_ptr() + 0, 4096)
        return t1

Names that start with `c` are constants. Those with `t` are tensors, deleted after their last use.
"""

import itertools
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stereo_accel.kernels.runtime import private, tuning

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# These bindings take less of the host's time than calling the operators does.
_BINDINGS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.convolution.default: torch.convolution,
    torch.ops.aten.copy_.default: Tensor.copy_,
}


class _Variable(NamedTuple):
    name: str
    base: str  # the variable whose memory it views, or else its own name
    base_offset: int  # where that variable starts in its storage, in bytes


class _Statement(NamedTuple):
    code: str
    reads: Set[str] = frozenset()
    writes: Set[str] = frozenset()
    removable: bool = False  # it only makes views, which launches do not need


class Recorder(private.RecordingMode):
    """Follows one call. It holds none of the call's tensors, so they are freed as usual.

    Args:
        arguments: The tensors that each replay is given.
        fixed: Tensors that are the same in every replay, such as a module's parameters.

    Attributes:
        complete: False once the call has done something that a replay would leave out.
    """

    def __init__(self, arguments: Sequence[Tensor], fixed: Sequence[Tensor]) -> None:
        super().__init__()
        self.complete = not {*map(id, arguments)} & {*map(id, fixed)}
        self._constants: dict[str, Any] = {}
        self._statements: list[_Statement] = []
        self._numbers, self._trials = itertools.count(), tuning.trial_count()
        self._bases: dict[str, str] = {}
        self._variables = WeakIdKeyDictionary()
        for tensor in fixed:
            self.define(tensor, name=self._constant(tensor))
        self._arguments = [self.define(tensor) for tensor in arguments]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, reads = func(*args, **kwargs), set[str]()
        function = _BINDINGS.get(func, func)
        if func.overloadpacket.__name__ in _ALLOCATIONS:
            function, args = torch.empty_strided, (result.shape, result.stride())
            kwargs = {"dtype": result.dtype, "device": result.device}
        values = [self._express(value, reads) for value in args]
        values += [f"{key}={self._express(value, reads)}" for key, value in kwargs.items()]
        code = f"{self._constant(function)}({', '.join(values)})"

        several = isinstance(result, list | tuple)
        outputs = result if several else [result]
        tensors = [output for output in outputs if isinstance(output, Tensor)]
        if not (reads or tensors):  # such as `promote_types`, whose answer is always the same
            return result
        # Python code that has seen a tensor's values may do something else next time.
        self.complete &= result is None or not outputs or any(tensor.is_cuda for tensor in tensors)
        self.complete &= torch.Tag.dynamic_output_shape not in func.tags
        # `reshape` and its like are views by their schema, and may still copy.
        is_view = func.is_view and all(
            tensor.untyped_storage() is args[0].untyped_storage() for tensor in tensors
        )
        names = [self.define(each, args[0] if is_view else None) for each in outputs]
        code = f"[{', '.join(names)}] = {code}" if several else f"{names[0]} = {code}"
        self._statements.append(_Statement(code, reads, set(names), is_view))
        return result

    def add_launch(self, launcher: Callable[..., None], programs: int, values: tuple) -> None:
        """Add a kernel's launch. A replay passes addresses in place of the tensors in `values`."""
        reads: set[str] = set()
        arguments = ", ".join(self._express(value, reads, addresses=True) for value in values)
        code = f"{self._constant(launcher)}({programs}, 1, 1, stream, {arguments})"
        self._statements.append(_Statement(code, reads))

    def finish(self, result: Any) -> Callable[..., Any] | None:
        """A function of the stream and the arguments that repeats the call, if one can."""
        self.complete &= _is_only_tensors(result)
        body, _ = self._body([*self._statements, self._statement("return {}", result)])
        return self._compile(self._arguments, body)

    def end_forward(self, outputs: list[Tensor]) -> None:
        """What comes after this is the backward pass."""
        self._forward, self._statements = self._statements, []
        self._outputs = self._statement("return {}", outputs)

    def finish_backward(self, seeds: list[str], gradients: list[Any], count: int) -> tuple | None:
        """Both passes, and for each of `count` segments the indices of the gradients it completes.

        The forward pass returns its outputs and what it saves. The backward pass is a generator,
        which takes the stream, a list for the gradients, the saved tensors and the `seeds`.
        """
        length, last_use = len(self._statements) // count + 1, dict[str | None, int]()
        for index, statement in enumerate(self._statements):
            last_use |= dict.fromkeys(
                map(self._bases.get, statement.reads | statement.writes), index
            )
        segments: list[list[int]] = [[] for _ in range(count)]
        for index, gradient in enumerate(gradients):
            if gradient is not None:
                base = getattr(self._variables.get(gradient), "base", "")
                segments[last_use.get(base, 0) // length].append(index)
        statements = []
        for number, segment in enumerate(segments):
            statements += self._statements[number * length : (number + 1) * length]
            statements.append(self._statement("ready += {}", [gradients[i] for i in segment]))
            statements.append(_Statement("yield"))
        backward, needed = self._body(statements)
        saved = sorted(needed - {*seeds})
        code = f"{self._outputs.code}, [{', '.join(saved)}]"
        forward, _ = self._body([*self._forward, _Statement(code, self._outputs.reads | {*saved})])
        passes = (
            self._compile(self._arguments, forward),
            self._compile(["ready", *saved, *seeds], backward),
        )
        return (*passes, segments) if all(passes) else None

    def _body(self, statements: list[_Statement]) -> tuple[list[str], set[str]]:
        """Lines of code, and the variables that they have to be given."""
        lines, needed = [], set[str]()
        for code, reads, writes, removable in reversed(statements):
            if not removable or writes & needed:
                variables = {name for name in reads | writes if name not in self._constants}
                lines += [f"del {name}" for name in variables - needed] + [code]
                needed |= variables
                needed -= writes
        return lines[::-1], needed

    def _compile(self, parameters: list[str], body: list[str]) -> Callable[..., Any] | None:
        # A call that wanted to tune something would launch other kernels next time.
        if not self.complete or tuning.trial_count() != self._trials:
            return None
        source = "\n    ".join([f"def replay(stream, {', '.join(parameters)}):", *body])
        exec(compile(source, "<recording>", "exec"), self._constants)
        return self._constants.pop("replay")

    def _statement(self, template: str, value: Any) -> _Statement:
        reads: set[str] = set()
        return _Statement(template.format(self._express(value, reads)), reads)

    def define(self, value: Any, viewed: Tensor | None = None, name: str = "") -> str:
        """A new variable. A tensor that has one already, as after `add_`, keeps that one."""
        name = name or f"t{next(self._numbers)}"
        if isinstance(value, Tensor) and value not in self._variables:
            source = None if viewed is None else self._variables.get(viewed)
            base = source[1:] if source else (name, _offset(value))
            self._variables[value], self._bases[name] = _Variable(name, *base), base[0]
        return name

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{next(self._numbers)}"] = value
        return name

    def _express(self, value: Any, reads: set[str], addresses: bool = False) -> str:
        """Code for `value`. The variables that it uses are added to `reads`."""
        if isinstance(value, Tensor):
            if (variable := self._variables.get(value)) is None:  # such as a global
                self.complete = False
                return "None"
            reads.add(variable.base if addresses else variable.name)
            if not addresses:
                return variable.name
            if not value.numel():
                return "0"
            return f"{variable.base}.data_ptr() + {_offset(value) - variable.base_offset}"
        if isinstance(value, list | tuple):
            items = "".join(f"{self._express(item, reads, addresses)}, " for item in value)
            if hasattr(value, "_fields"):
                return f"{self._constant(type(value))}({items})"
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return repr(value) if value is None or type(value) is int else self._constant(value)


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _is_only_tensors(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_only_tensors, value))
    return value is None or isinstance(value, Tensor)
