"""Which compiled functions and classes a call may use and still be replayed.

Python code is watched as it runs, but compiled code cannot be. So it is refused unless it is known
to depend on nothing but its arguments. That rules out random numbers, clocks, files and printing.
"""

import abc
import collections
import functools
import itertools
import types
import typing
from typing import Any

import numpy as np
import torch

from stereo_accel.acceleration.graph import Unprovable
from stereo_accel.kernels.runtime import private

TENSORS = (torch.Tensor, torch.nn.Parameter)
IMMUTABLE = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, types.CodeType),
    *(torch.dtype, torch.device, torch.memory_format, torch.layout, torch.Size, np.generic),
)
# What a class that is written in C has in place of methods and properties.
_COMPILED_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_TUPLE_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
DESCRIPTORS = (*_COMPILED_METHODS, types.GetSetDescriptorType, _TUPLE_FIELD)

# Instances of these hold nothing that `State` cannot see.
_TRANSPARENT = {
    *(object, list, tuple, set, frozenset, dict, types.SimpleNamespace, typing.Generic, abc.ABC),
    *(collections.OrderedDict, collections.defaultdict, collections.deque),
    *torch.Tensor.__mro__[1:],
}
# These may also be called and tested for, but an instance that outlives a call may hide a state.
CLASSES = {
    *_TRANSPARENT,
    *IMMUTABLE,
    *(type, super, slice, zip, map, filter, enumerate, reversed, functools.partial),
    *(types.FunctionType, types.MethodType, types.ModuleType, types.GeneratorType),
    *(kind for kind in vars(itertools).values() if isinstance(kind, type)),
    *(torch.finfo, torch.iinfo, torch.FloatTensor, torch.LongTensor, torch.cuda.FloatTensor),  # type: ignore[attr-defined]
    *(*torch.autograd.Variable.__mro__, *torch.autograd.Function.__mro__),
    *(np.ndarray, np.float32, np.float64, np.int32, np.int64),
}
_BUILTINS = {
    *(abs, all, any, callable, divmod, format, isinstance, issubclass, iter, len, max, min, next),
    *(pow, repr, round, sorted, sum, functools.reduce, torch.from_numpy),
    *(np.arange, np.array, np.asarray, np.linspace, np.ones, np.zeros, np.prod, np.reshape),
    # The gate proves a call again when one of these gives another answer.
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype),
    *(torch.is_autocast_enabled, torch.get_autocast_dtype),
}
_MODULES = ("math", "_operator", *private.OPERATOR_MODULES)
# Python code that is not watched instruction by instruction. All that it names counts as read.
_LIBRARY = (
    *("torch.nn.modules.", "torch.nn.functional", "torch.functional", "torch.nn.parameter"),
    *("torch.autograd.grad_mode", "torch.autograd.function", "torch.autograd.variable"),
    *("torch.overrides", "torch.amp.", "torch.cuda.amp.", *private.WRAPPER_MODULES),
    *("typing_extensions.", "numpy.", "abc.", "stereo_accel.acceleration."),
)
_LIBRARY_FUNCTIONS = {("torch", "_assert"), (torch.jit.is_tracing.__module__, "is_tracing")}


def is_library(module: str | None, code: types.CodeType) -> bool:
    return f"{module}.".startswith(_LIBRARY) or (module, code.co_name) in _LIBRARY_FUNCTIONS


def is_pure_builtin(item: Any) -> bool:
    """PyTorch's operators count, as they are recorded."""
    if isinstance(item, np.ufunc) or any(item is known for known in _BUILTINS):
        return True
    if not isinstance(item, types.BuiltinFunctionType | types.MethodDescriptorType):
        return False
    owner = getattr(item, "__self__", None) or getattr(item, "__objclass__", None)
    return (
        item.__qualname__.startswith(("_VariableFunctionsClass.", "TensorBase."))
        or getattr(item, "__module__", None) in _MODULES
        or (isinstance(owner, type) and owner in CLASSES)
    )


def check_function(function: types.FunctionType) -> None:
    if str(function.__module__).startswith("numpy") and function not in _BUILTINS:
        raise Unprovable(f"it calls NumPy's {function.__name__}")


def check_class(kind: type) -> None:
    if kind in CLASSES or issubclass(kind, BaseException):
        return
    for member in vars(kind).values():
        compiled = isinstance(member, (*_COMPILED_METHODS, types.MemberDescriptorType))
        if compiled and member.__objclass__ is kind:
            raise Unprovable(f"it uses a {kind.__name__}, whose state cannot be watched")


def check_instance(item: Any) -> None:
    if isinstance(item, torch.Tensor):
        if type(item) not in TENSORS or item.layout != torch.strided:
            raise Unprovable(f"it uses a tensor of a special kind ({type(item).__name__})")
        return
    try:
        for kind in type(item).__mro__:
            if kind in CLASSES and kind not in _TRANSPARENT:
                raise Unprovable(f"it uses a {kind.__name__}, whose state cannot be watched")
            check_class(kind)
    except Unprovable:
        if callable(item) and hasattr(item, "__qualname__"):
            raise Unprovable(f"it calls {item.__qualname__}, which cannot be replayed") from None
        raise
