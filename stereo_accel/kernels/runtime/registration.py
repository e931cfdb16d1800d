"""Registers kernels as PyTorch operators, and calls them directly while nothing is watching."""

import functools
import importlib
import threading
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.flop_counter import register_flop_formula

from stereo_accel.kernels.runtime import private
from stereo_accel.kernels.runtime.layout import with_strides

Function = Callable[..., Any]

_ORDINARY = (Tensor, torch.nn.Parameter)


class _ShapeInference(threading.local):
    active = False  # while an operator runs on fake tensors, and so launches nothing


shape_inference = _ShapeInference()


class LazyModule:
    """A module of kernels that is imported at its first use, so that Triton stays optional."""

    def __init__(self, name: str) -> None:
        self._import = functools.cache(lambda: importlib.import_module(name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as doctest's and Dynamo's questions
            raise AttributeError(name)
        return getattr(self._import(), name)


class Operator:
    """`stereo_accel::<name>`, which compilers, fake tensors and dispatch modes see as one operator.

    PyTorch's dispatcher costs a Python operator tens of microseconds, so an eager call goes
    around it. Backward passes are operators too, with no gradient of their own, so that a second
    derivative raises instead of being silently wrong.

    Args:
        function: Its first argument is a tensor. Unless `register_fake` gives another function,
            it also infers the outputs' shapes and strides, by running without its launches.
        mutates: The arguments that it changes.
        flops: For `FlopCounterMode`. It takes the same arguments, with shapes in place of tensors.
    """

    def __init__(
        self, function: Function, mutates: Sequence[str] = (), flops: Function | None = None
    ) -> None:
        @functools.wraps(function)
        def body(first: Tensor, *others: Any) -> Any:
            device = "cuda" if first.is_cuda else "cpu"
            if not torch.is_autocast_enabled(device):
                return function(first, *others)
            torch.set_autocast_enabled(device, False)  # the caller has chosen the dtypes already
            try:
                return function(first, *others)
            finally:
                torch.set_autocast_enabled(device, True)

        self.name, self.body = function.__name__, body
        self.definition = torch.library.custom_op(
            f"stereo_accel::{self.name}", body, mutates_args=mutates
        )
        self.registered = getattr(torch.ops.stereo_accel, self.name).default
        self.register_fake = self.definition.register_fake
        self._with_gradients: Function = self.registered
        self.register_fake(self._infer_shapes)
        if flops:
            register_flop_formula(self.registered.overloadpacket)(
                lambda *shapes, **_: flops(*shapes)
            )

    def _infer_shapes(self, *args: Any) -> Any:
        previous, shape_inference.active = shape_inference.active, True
        try:
            return self.body(*args)
        finally:
            shape_inference.active = previous

    def __call__(self, *args: Any) -> Any:
        if is_compiling() or type(args[0]) not in _ORDINARY or private.watched():
            return self.registered(*args)
        if torch.is_grad_enabled() and private.any_requires_grad(*args):
            return self._with_gradients(*args)
        return self.body(*args)

    def register_autograd(self, backward: Function, *, setup_context: Callable[..., None]) -> None:
        """As `torch.library.register_autograd`."""
        self.definition.register_autograd(backward, setup_context=setup_context)
        self._with_gradients = _differentiable(self.name, self.body, backward, setup_context)


def kernel_op(function: Function | None = None, **options: Any) -> Any:
    """A decorator that makes a function an `Operator`, with or without options."""
    return Operator(function, **options) if function else functools.partial(Operator, **options)


def _differentiable(
    name: str, body: Function, backward: Function, setup: Callable[..., None]
) -> Function:
    """`body` as an autograd function, which takes and gives tensors but not lists of them."""
    hints = typing.get_type_hints(body)
    returns_list = typing.get_origin(hints.pop("return")) is list
    lists = [i for i, hint in enumerate(hints.values()) if _is_tensor_list(hint)]
    count = len(hints)

    def forward(ctx: Any, *flat: Any) -> Any:
        args = flat[:count]
        output = body(*args)
        setup(ctx=ctx, inputs=args, output=output)
        if lists:
            ctx.list_lengths = [len(args[index] or ()) for index in lists]
        return tuple(output) if returns_list else output

    def gradients(ctx: Any, *grads: Tensor) -> Any:
        grads = (list(grads),) if returns_list else grads  # type: ignore[assignment]
        if not lists:
            return backward(ctx, *grads)
        flat_needs = ctx.needs_input_grad
        needs, start = list(flat_needs[:count]), count
        for index, length in zip(lists, ctx.list_lengths, strict=True):
            needs[index], start = list(flat_needs[start : start + length]), start + length
        ctx.needs_input_grad = tuple(needs)
        try:
            results = list(backward(ctx, *grads))
        finally:
            ctx.needs_input_grad = flat_needs
        for index, length in zip(lists, ctx.list_lengths, strict=True):
            results += results[index] or [None] * length
            results[index] = None
        return tuple(results)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    apply = private.bare_apply(type(name, (torch.autograd.Function,), methods))
    if not lists and not returns_list:
        return apply

    def call(*args: Any) -> Any:
        # A list's tensors are passed again at the end, where autograd sees them.
        output = apply(*args, *[tensor for index in lists for tensor in args[index] or ()])
        return list(output) if returns_list else output

    return call


def _is_tensor_list(hint: Any) -> bool:
    text = str(hint)
    return "Tensor" in text and ("list[" in text.lower() or "Sequence[" in text)


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward`, for `saved`."""
    ctx.save_for_backward(*tensors)
    ctx.saved_strides = [None if tensor is None else tensor.stride() for tensor in tensors]


def saved(ctx: Any) -> list[Any]:
    """The saved tensors in their own strides, which hooks such as `save_on_cpu` do not keep."""
    return [
        tensor if tensor is None or tensor.stride() == strides else with_strides(tensor, strides)
        for tensor, strides in zip(ctx.saved_tensors, ctx.saved_strides, strict=True)
    ]
