"""Follows the Python instructions that a call executes, and tells `State` what they read."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from stereo_accel.acceleration.graph import Unprovable
from stereo_accel.acceleration.purity import is_library
from stereo_accel.acceleration.recording import Recorder
from stereo_accel.acceleration.state import UNKNOWN

# What the library's own code calls without any bearing on a result.
_PLUMBING = {"torch", "typing_extensions", *sys.stdlib_module_names} - {"unittest"}
_MODULE_CALL = ("_wrapped_call_impl", "_call_impl", "inner")
_REFUSED = {
    "IMPORT_NAME": "it imports a module",
    "LOAD_NAME": "it defines a class or evaluates source code",
    "STORE_GLOBAL": "it assigns to a global variable",
    "DELETE_GLOBAL": "it deletes a global variable",
}


class Watcher:
    """A trace function for `sys.settrace`. It never raises: it makes the recorder give up."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._state = recorder, recorder.state
        self._watched: set[CodeType] = set()
        self._seen: set[Any] = set()
        self._grad = torch.is_grad_enabled()

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.gettrace()
        # Python 3.12 reports instructions only if some frame has asked for them beforehand.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            if sys.gettrace() != self._on_call:
                self._recorder.give_up("a debugger interrupted it")
            else:
                sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Callable | None:
        recorder = self._recorder
        if recorder.busy or recorder.reason is not None:
            return None
        module = frame.f_globals.get("__name__") or ""
        is_cleanup = "weakref" in module and frame.f_code.co_name.endswith("remove")
        if is_cleanup or module.startswith("stereo_accel.acceleration."):
            return None
        with recorder.bookkeeping():
            if module.startswith("stereo_accel."):
                raise Unprovable("it already calls stereo_accel")
            library = is_library(module, frame.f_code)
            watched = not library and not self._is_plumbing(module, frame.f_back)
            if library:
                self._read_names(frame)
            opens = recorder.function is None and self._opens_function(frame)
            if watched or opens:
                return self._follow(frame, watched, opens)
        return None

    def _is_plumbing(self, module: str, caller: FrameType | None) -> bool:
        if caller is None or module.partition(".")[0] not in _PLUMBING:
            return False
        # What a module's `__call__` runs is its `forward` and its hooks, whoever wrote them.
        return caller.f_code not in self._watched and caller.f_code.co_name not in _MODULE_CALL

    def _read_names(self, frame: FrameType) -> None:
        """Assume that library code reads every name in it from its globals and its modules."""
        code, state = frame.f_code, self._state
        if code.co_name == "__getattr__":  # `State.read` finds parameters and children itself
            return
        names = code.co_names
        for owner in list(frame.f_locals.values()):
            if isinstance(owner, nn.Module) and (id(owner), code) not in self._seen:
                state.add(type(owner))
                if owner in state:
                    self._seen.add((id(owner), code))
                for name in names:
                    state.read(owner, name, certain=False)
        if code not in self._seen and frame.f_globals["__name__"].startswith("torch.nn."):
            self._seen.add(code)
            found = [frame.f_globals.get(name) for name in names]
            spaces = [frame.f_globals, *(vars(m) for m in found if isinstance(m, ModuleType))]
            for space, name in ((space, name) for space in spaces for name in names):
                value = state.read_entry(space, name) if name in space else None
                patched = callable(value) and not _is_from_pytorch(value)
                if patched or (isinstance(value, dict) and not name.startswith("__")):
                    state.add(value)

    def _opens_function(self, frame: FrameType) -> bool:
        """Whether this is the `forward` of an `autograd.Function`, which is then one node."""
        code = frame.f_code
        if code.co_name not in ("forward", "decorate_fwd"):
            return False
        named, variables = code.co_varnames[: code.co_argcount], frame.f_locals
        arguments = [variables[name] for name in named]
        if code.co_flags & inspect.CO_VARARGS:
            arguments += variables[code.co_varnames[code.co_argcount + code.co_kwonlyargcount]]
        if not arguments or not isinstance(arguments[0], FunctionCtx):
            return False
        self._recorder.open_function(arguments[0], tuple(arguments[1:]), self._grad)
        return True

    def _follow(self, frame: FrameType, watched: bool, opens: bool) -> Callable:
        recorder, instructions = self._recorder, _instructions(frame.f_code) if watched else {}
        names = [instruction.opname for instruction in instructions.values()]
        handles = names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")
        recorder.handlers += handles
        generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        top, last = UNKNOWN, None  # the top of the frame's stack, where we know it

        def on_event(frame: FrameType, event: str, argument: Any) -> Callable | None:
            nonlocal top, last
            if recorder.reason is not None:
                top = UNKNOWN  # it may be a tensor, which would wait for the garbage collector
                return None
            if event == "opcode" and (instruction := instructions[frame.f_lasti]) is not last:
                last = instruction
                with recorder.bookkeeping():
                    top = self._step(frame, instruction, top)
            elif event == "return":
                recorder.handlers -= handles
                with recorder.bookkeeping():
                    if watched and last is None and not generator:
                        raise Unprovable("this Python does not report its instructions")
                    if opens:
                        recorder.close_function(argument)
            return on_event

        if watched:
            self._watched.add(frame.f_code)
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = on_event, False, watched
        return on_event

    def _step(self, frame: FrameType, instruction: dis.Instruction, top: Any) -> Any:
        """Note what `instruction` is about to read, and return the new top of the stack."""
        operation, name, state = instruction.opname, instruction.argval, self._state
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING:
            self._recorder.place = frame.f_code, frame.f_lineno
        if operation.startswith("LOAD_FAST") or operation == "LOAD_DEREF":
            return frame.f_locals.get(name[-1] if isinstance(name, tuple) else name, UNKNOWN)
        if operation == "LOAD_GLOBAL":
            value = state.read_entry(frame.f_globals, name)
            value = state.read_entry(frame.f_builtins, name) if value is UNKNOWN else value
            state.add(value)
            return value
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if top is not UNKNOWN:
                return state.read(top, name)
            state.read_from_any(name)
        elif operation in ("STORE_ATTR", "DELETE_ATTR"):
            if top is UNKNOWN or isinstance(top, Tensor):
                raise Unprovable(f"it assigns to .{name}")
            state.read(top, name)
        elif operation == "LOAD_SUPER_ATTR":
            state.read_from_any(name)
        elif operation == "MATCH_CLASS":
            state.read_anything()
        elif operation.startswith("CALL"):
            self._grad = torch.is_grad_enabled()
        elif operation in _REFUSED:
            raise Unprovable(_REFUSED[operation])
        return UNKNOWN


def _is_from_pytorch(value: Any) -> bool:
    # A wrapper may have copied the name of PyTorch's function, but not its globals.
    module = getattr(value, "__globals__", {}).get("__name__", getattr(value, "__module__", None))
    package = (module or "torch").partition(".")[0]
    return package in _PLUMBING and not isinstance(value, functools.partial)


@functools.lru_cache(maxsize=4096)
def keys_read(code: CodeType) -> list[str] | None:
    """The keys, if all that a method does with its first argument is to look up constant keys."""
    if code.co_argcount < 2 or (name := code.co_varnames[1]) in code.co_cellvars:
        return None
    steps, keys = list(dis.get_instructions(code)), []
    for index, step in enumerate(steps):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "FAST" in step.opname and name in names:
            if len(steps) < index + 3 or name in names[:-1] or "LOAD" not in step.opname:
                return None
            key, use = steps[index + 1 : index + 3]
            looks_up = use.opname == "BINARY_SUBSCR" or use.argrepr == "[]"
            if key.opname == "CONTAINS_OP":  # `"key" in argument`
                key, looks_up = steps[index - 1], not step.is_jump_target and len(names) == 1
            if key.opname != "LOAD_CONST" or not looks_up:
                return None
            keys.append(key.argval)
    return keys


@functools.lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> dict[int, dis.Instruction]:
    """By offset. A prefix stands for the instruction that it extends."""
    table, following = {}, None
    for instruction in reversed(list(dis.get_instructions(code))):
        following = following if instruction.opname == "EXTENDED_ARG" else instruction
        table[instruction.offset] = following
    return table  # type: ignore[return-value]
