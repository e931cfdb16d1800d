"""The three checks that every swap has to pass.

Its operators must all be accounted for. It must equal the user's version on random numbers in
float64, which no special value of the real data (such as a gain that starts at zero) can fool. And
it must agree with the user's version on the real call, in its values and its gradients.
"""

import dis
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stereo_accel.acceleration.graph import (
    Graph,
    Mode,
    Node,
    Unprovable,
    Value,
    between,
    leaves,
    mapped,
)
from stereo_accel.acceleration.program import Program
from stereo_accel.acceleration.swap import Swap
from stereo_accel.kernels.runtime.backend import backend

EXACT = 1e-9
# By the bits of a significand, the relative errors that rounding explains in values and gradients.
# Those of gradients are larger, as rounding can move a value across the kink of a ReLU.
_TOLERANCES = {52: (1e-8, 1e-6), 23: (1e-3, 3e-2), 10: (2e-2, 0.2), 7: (0.1, 0.4)}
_BITS = {torch.float64: 52, torch.float32: 23, torch.float16: 10, torch.bfloat16: 7}
_CASTS = ("float", "half", "bfloat16")
_NO_AUTOCAST = (None, None)
_NO_FORMULA = re.compile("JUMP|COMPARE|DEREF|GLOBAL|ATTR|METHOD|STORE_SUBSCR|IMPORT")


def check_operators(swap: Swap) -> None:
    """Refuse a swap whose operators do anything that ours would not."""
    inside, nodes = set(swap.nodes), [node for node in swap.nodes if not node.constant]
    for node in swap.nodes:
        for value in node.outputs:
            is_filled = not inside.isdisjoint(value.memory.writes)
            if value in swap.outputs or (node.constant and not is_filled):
                continue
            # Its gradient would lack our share, or it would have to be computed after all.
            if value.returned or not inside.issuperset(value.users):
                raise Unprovable(f"the result of its {node.name} is also used elsewhere")
    if len({(node.mode.inference, node.mode.grad) for node in nodes}) > 1:
        raise Unprovable("a part of it runs without gradients")
    check_order(swap)
    if swap.accounts_for is None:
        return
    bits = _precision([*swap.inputs, *swap.outputs], nodes)
    for node in nodes:
        _check_node(node, swap.accounts_for, bits)
        if any(value.node is None and value not in swap.inputs for value in node.inputs):
            raise Unprovable(f"its {node.name} reads a further tensor ({node.where})")
    for value in swap.inputs:
        if value.dtype not in _BITS and not value.constant:
            raise Unprovable("it takes a tensor that does not hold floating-point numbers")
        first = min(user.index for user in value.users if user in inside)
        if value.memory.writes and value.memory.writes[-1].index >= first:
            raise Unprovable("one of its inputs is later changed in place")


def _check_node(node: Node, names: frozenset[str], bits: int) -> None:
    if node.inner is not None:
        made = {value for each in node.inner for value in each.outputs}
        for each in node.inner:
            if not each.constant:
                _check_node(each, names, bits)
            if not {*made, *node.inputs}.issuperset(each.inputs):
                raise Unprovable(f"{node.name} reads a further tensor")
        if node.mode.grad:
            _check_backward(node, names)
    elif node.name not in names or node.kwargs.get("rounding_mode"):
        raise Unprovable(f"it also runs {node.name} ({node.where})")
    on_indices = node.name in ("sort", "topk") or node.inputs[0].dtype == torch.long
    if not on_indices and any(_BITS.get(value.dtype, 0) < bits for value in node.outputs):
        raise Unprovable(f"its {node.name} rounds to {node.outputs[0].dtype} ({node.where})")


def _check_backward(node: Node, names: frozenset[str]) -> None:
    """It has not run yet, so its code is read: it may be nothing but a formula."""
    kind = node.function.__self__  # type: ignore[attr-defined]
    saved = {s.argval for s in dis.get_instructions(kind.forward) if s.opname == "STORE_ATTR"}
    attributes = {*names, *saved, "saved_tensors", "saved_variables", "size", "shape"}
    allowed = {"LOAD_GLOBAL": {"torch"}, "LOAD_ATTR": attributes, "LOAD_METHOD": attributes}
    for step in dis.get_instructions(kind.backward):
        if step.opname in allowed and step.argval in allowed[step.opname]:
            continue
        if _NO_FORMULA.search(step.opname) or step.argrepr in ("//", "%"):
            raise Unprovable(f"the backward of {node.name} is more than a formula")


def check_order(swap: Swap) -> None:
    """A swap runs in the place of its last node, so nothing before that may come between."""
    inside, last = set(swap.nodes), swap.nodes[-1].index
    for memory in {value.memory for node in inside for value in node.inputs}:
        for ours, others in ((memory.reads, memory.writes), (memory.writes, memory.reads)):
            first = next((node.index for node in ours if node in inside), last)
            for node in others:
                if first < node.index < last and node not in inside:
                    raise Unprovable(f"{node.name} shares a tensor with it ({node.where})")


def signature(swap: Swap) -> str:
    """Equal for swaps that differ only in their tensors, so that one proof serves them all."""
    numbers: dict[Value, int] = {}

    def describe(value: Value) -> tuple:
        return numbers.setdefault(value, len(numbers)), value.form

    def outline(node: Node) -> tuple:
        origin = node.function if node.inner is not None or not node.args else node.name
        arguments = mapped(describe, (node.args, node.kwargs, node.outputs), Value)
        return origin, node.mode, arguments, [outline(each) for each in node.inner or ()]

    ends = mapped(describe, [list(swap.inputs), list(swap.outputs)], Value)
    settings = is_dataclass(swap.function) and swap.function
    return repr((swap.kind, settings, ends, list(map(outline, swap.nodes))))


@contextmanager
def exactly(grad: bool = False) -> Iterator[None]:
    """The mode for float64, which only our plain PyTorch references compute in."""
    with backend("reference"), Mode(False, grad, _NO_AUTOCAST).entered():
        yield


def in_float64(starts: Sequence[Value], ends: Sequence[Value]) -> Program:
    """The user's operators between these values, without any rounding. Call it `exactly`."""
    mode = Mode(False, False, _NO_AUTOCAST)
    nodes = [replace(node, function=_widened(node), mode=mode) for node in between(starts, ends)]
    return Program(nodes, starts, list(ends), mode)


def _widened(node: Node) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if node.name in _CASTS:
            return args[0].double()
        args, kwargs = mapped(_wide_dtype, (args, kwargs), torch.dtype)
        if node.name in ("mul", "div") and node.outputs[0].dtype.is_floating_point:
            args = mapped(Tensor.double, args, Tensor)  # integers would give float32
        result = leaves(node.function(*args, **kwargs), Tensor)
        return [each.double() if each.is_floating_point() else each for each in result]

    return call


def _wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def draw(values: Sequence[Any], spreads: dict[Value, float], first_seed: int = 0) -> list[Tensor]:
    """Random float64 tensors. The caller's random numbers are not disturbed."""
    drawn = []
    for seed, value in enumerate(values, first_seed):
        tensor = torch.empty(value.shape, dtype=torch.float64, device=value.device)
        source = torch.Generator(value.device).manual_seed(seed)
        drawn.append(tensor.normal_(0, spreads.get(value, 1.0), generator=source))
    return drawn


def check_on_random_numbers(swap: Swap) -> None:
    if swap.accounts_for is None:
        return
    with exactly(swap.nodes[-1].mode.grad):
        tensors = draw(swap.inputs, swap.spreads)
        if any(node.name in ("sort", "topk") for node in swap.nodes):
            tensors[0].round_(decimals=1)  # so that it has to break ties as we do
        written = in_float64(swap.inputs, swap.outputs)
        _compare(swap, written, tensors, (EXACT, EXACT), "on random numbers")


def check_on_the_call(
    graph: Graph, swaps: list[Swap], inputs: list[Tensor], result: Any
) -> dict[Swap, str]:
    """Repeat the call's operators, and try each swap where it comes. Returns those that fail."""
    failures: dict[Swap, str] = {}

    def trial(swap: Swap) -> Node:
        mode = swap.nodes[-1].mode

        def run(*tensors: Tensor) -> list[Tensor]:
            written = Program(swap.nodes, swap.inputs, list(swap.outputs), mode)
            tolerances = _TOLERANCES[_precision([*swap.inputs, *swap.outputs], swap.nodes, True)]
            try:
                with mode.entered():
                    _compare(swap, written, tensors, tolerances, "on the real call")
            except Exception as error:  # such as running out of memory
                failures[swap] = reason_of(error)
            return []

        return Node("a check", run, tuple(swap.inputs), {}, mode, swap.nodes[-1].where)

    after = {swap.nodes[-1]: trial(swap) for swap in swaps}
    nodes = [each for node in graph.nodes for each in (node, after.get(node)) if each is not None]
    nodes = [replace(node, mode=node.mode._replace(grad=False)) for node in nodes]
    held, mode = list(graph.held.values()), graph.mode._replace(grad=False)
    gpus = {value.device for node in nodes for value in node.outputs if value.device.type == "cuda"}
    with mode.entered(), torch.random.fork_rng(gpus, enabled=graph.random):
        state = [_private_copy(value.tensor, value) for value in held]  # type: ignore[arg-type]
        program = Program(nodes, [*graph.inputs, *held], graph.result, mode)
        again = leaves(program([*(tensor.detach() for tensor in inputs), *state]), Tensor)
        bits = _precision([value for node in nodes for value in node.outputs], nodes, True)
        if not graph.random and not agree(again, leaves(result, Tensor), _TOLERANCES[bits][0]):
            raise Unprovable("repeating its operators does not give its result")
    return failures


def reason_of(error: Exception) -> str:
    if isinstance(error, Unprovable):
        return str(error)
    return f"checking it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _private_copy(tensor: Tensor, value: Value) -> Tensor:
    return tensor.detach().clone() if value.is_statistic else tensor.detach()


def _results(
    function: Callable[[list[Tensor]], Any], tensors: Sequence[Tensor], values: Sequence[Value]
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs with any running statistics, and the gradients."""
    given = {value: _private_copy(t, value) for t, value in zip(tensors, values, strict=True)}
    wanted = [t.requires_grad_() for v, t in given.items() if v.requires_grad]
    outputs, gradients = leaves(function([given[value] for value in values]), Tensor), []
    if wanted and torch.is_grad_enabled():
        seeds = draw(outputs, {}, len(values))
        seeds = [seed.to(output.dtype) for seed, output in zip(seeds, outputs, strict=True)]
        with Mode.current()._replace(autocast=_NO_AUTOCAST).entered():
            gradients = list(torch.autograd.grad(outputs, wanted, seeds, materialize_grads=True))
    changed = [t for v, t in given.items() if v.is_statistic]
    return [each.detach() for each in (*outputs, *changed)], gradients


def _compare(
    swap: Swap, written: Program, tensors: Sequence[Tensor], tolerances: tuple, occasion: str
) -> None:
    theirs = _results(written, tensors, swap.inputs)
    ours = _results(lambda given: swap.function(*given), tensors, swap.inputs)
    if not agree(ours[0], theirs[0], tolerances[0]):
        raise Unprovable(f"its values differ from ours {occasion}")
    # A gradient that should be zero, such as that of a bias before a norm, is all rounding.
    floor = max((_norm(each) for each in theirs[1]), default=0.0)
    if not agree(ours[1], theirs[1], tolerances[1], floor):
        raise Unprovable(f"its gradients differ from ours {occasion}")


def agree(
    actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float, floor: float = 0.0
) -> bool:
    """Whether each error is small beside the expected tensor, or beside `floor`."""
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape != theirs.shape or (ours.isfinite() != theirs.isfinite()).any():
            return False
        wide = torch.promote_types(theirs.dtype, torch.float32)
        if _norm(ours.to(wide) - theirs.to(wide)) > tolerance * max(_norm(theirs), floor):
            return False
    return True


def _norm(tensor: Tensor) -> float:
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
    return torch.linalg.vector_norm(wide.nan_to_num(0.0, 0.0, 0.0)).item()


def _precision(values: Sequence[Value], nodes: Sequence[Node], tf32: bool = False) -> int:
    """The fewest significand bits among these values and the autocast of these nodes."""
    dtypes = {value.dtype for value in values} | {d for node in nodes for d in node.mode.autocast}
    if tf32 and any(v.device.type == "cuda" and v.dtype == torch.float32 for v in values):
        dtypes.add(torch.float16)  # convolutions may use TF32, which has as many bits
    return min((_BITS[dtype] for dtype in dtypes if dtype in _BITS), default=52)
