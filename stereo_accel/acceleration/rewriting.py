"""Turns the graph of a call into a program in which every proven swap is made."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stereo_accel.acceleration import proof
from stereo_accel.acceleration.graph import Graph, Node, Value, mapped
from stereo_accel.acceleration.program import Replay
from stereo_accel.acceleration.rules import JOINS, RULES
from stereo_accel.acceleration.swap import Finding, Swap, words

# These give the same values for a volume in any layout.
_ANY_LAYOUT = words(
    "add sub mul cat relu leaky_relu hardtanh sigmoid softmax conv3d conv_transpose3d float to"
)
_NO_NORM, _NO_MATCH = "no batch norm is fused with it", "it is no part of anything that we fuse"
# The heavy operators that the report names if they are left.
_HEAVY = {
    **dict.fromkeys(("conv2d", "conv_transpose2d"), ("2D convolution", _NO_NORM)),
    **dict.fromkeys(("conv3d", "conv_transpose3d"), ("3D convolution", _NO_NORM)),
    **dict.fromkeys(("matmul", "bmm", "einsum", "linear"), ("matrix product", _NO_MATCH)),
    **{
        f"{k}_norm": (f"{k} norm", "we have no kernel for it")
        for k in ("instance", "group", "layer")
    },
    "scaled_dot_product_attention": ("attention", "PyTorch fuses it already"),
    "batch_norm": ("batch norm", _NO_MATCH),
    **{name: (name, _NO_MATCH) for name in ("grid_sample", "softmax", "unfold")},
}


def rewrite(graph: Graph, inputs: list[Tensor], result: Any) -> tuple[Replay | None, list[Finding]]:
    """The program, unless nothing could be swapped, and what the report is to say."""
    _drop_unused_constants(graph)
    swaps, findings = _proven(graph, inputs, result)
    findings += [swap.finding() for swap in swaps for _ in range(swap.count)]
    for join in JOINS:
        swaps = join(swaps)

    replaced = {node for swap in swaps for node in swap.nodes if not node.constant}
    for node in graph.named(*_HEAVY):
        if node not in replaced:
            findings.append(Finding(_HEAVY[node.name][0], node.where, _HEAVY[node.name][1]))
    ends = {swap.nodes[-1]: swap for swap in swaps}
    steps = [ends.get(node, node) for node in graph.nodes if node in ends or node not in replaced]
    return Replay(_with_layouts(steps), graph) if swaps else None, findings


def _proven(graph: Graph, inputs: list[Tensor], result: Any) -> tuple[list[Swap], list[Finding]]:
    """Of swaps that differ only in their tensors, the first is checked for all."""
    alike, reasons = defaultdict[str, list[Swap]](list), dict[str, str | None]()
    findings, taken = list[Finding](), set[Node]()
    for swap in (each for rule in RULES for each in _proposals(rule, graph, taken)):
        if isinstance(swap, Finding):
            findings.append(swap)
        elif taken.isdisjoint(own := {node for node in swap.nodes if not node.constant}):
            key, reason = proof.signature(swap), _objection(proof.check_operators, swap)
            if reason is None and key not in reasons:
                reasons[key] = _objection(proof.check_on_random_numbers, swap)
            if reason := reason or reasons[key]:
                findings.append(swap.finding(reason))
            else:
                alike[key].append(swap)
                taken |= own

    firsts, swaps = [group[0] for group in alike.values()], []
    failures = proof.check_on_the_call(graph, firsts, inputs, result) if firsts else {}
    for group in alike.values():
        if reason := failures.get(group[0]):
            findings += [swap.finding(reason) for swap in group]
        else:
            swaps += group
    return sorted(swaps, key=lambda swap: swap.nodes[-1].index), findings


def _proposals(rule: Callable, graph: Graph, taken: set[Node]) -> Iterator[Swap | Finding]:
    """Code that one rule cannot make sense of must not cost the others their swaps."""
    try:
        yield from rule(graph, taken)
    except Exception as error:
        yield Finding(rule.__module__.rpartition(".")[2], "", proof.reason_of(error))


def _objection(check: Callable[[Swap], None], swap: Swap) -> str | None:
    try:
        check(swap)
    except Exception as error:  # such as running out of memory
        return proof.reason_of(error)
    return None


def _drop_unused_constants(graph: Graph) -> None:
    """They only served Python, as in an assertion, and would count as users of their inputs."""
    for node in reversed(graph.nodes):
        used = any(value.users or value.returned for value in node.outputs)
        if node.constant and not node.has_effect and not used:
            for value in node.inputs:
                value.users.remove(node)


def _with_layouts(steps: list[Node | Swap]) -> list[Node]:
    """Volumes stay channels last, the layout of our 3D kernels, while nothing can tell.

    Every other tensor has the strides that it had in the user's own call.
    """
    particular = set[Value]()
    for step in reversed(steps):
        if isinstance(step, Node) and step.name not in _ANY_LAYOUT:
            particular.update(step.inputs)
        elif isinstance(step, Node) and _is_particular(out := step.outputs[0], particular):
            particular.update(value for value in step.inputs if value.memory is out.memory)

    nodes, changed = [], set[Value]()
    for step in steps:
        if isinstance(step, Node) and changed.isdisjoint(step.inputs):
            nodes.append(step)
            continue
        free = not any(_is_particular(value, particular) for value in step.outputs)
        node = _node_of(step, free) if isinstance(step, Swap) else step
        changed.update(node.outputs if free else ())
        nodes.append(replace(node, function=_conformed(node.function, node.outputs, free)))
    return nodes


def _node_of(swap: Swap, any_layout: bool) -> Node:
    function, last = (any_layout and swap.channels_last) or swap.function, swap.nodes[-1]

    def copying(*tensors: Tensor) -> Any:
        return mapped(torch.clone, function(*tensors), Tensor)

    call = copying if _needs_a_copy(swap) else function
    return Node(
        swap.kind, call, (*swap.inputs,), {}, last.mode, last.where, outputs=[*swap.outputs]
    )


def _needs_a_copy(swap: Swap) -> bool:
    """Whether the user may overwrite a result that our backward pass keeps, or that shares memory.

    Only the plain PyTorch versions keep their results.
    """
    outputs, last = swap.outputs, swap.nodes[-1].index
    written = any(write.index > last for value in outputs for write in value.memory.writes)
    if outputs[0].device.type == "cuda":
        return outputs[0].requires_grad and written and len(outputs) > 1
    return outputs[0].requires_grad and (written or any(value.returned for value in outputs))


def _is_particular(value: Value, particular: set[Value]) -> bool:
    return value.ndim != 5 or value.returned or value in particular


def _conformed(function: Callable[..., Any], outputs: list[Value], any_layout: bool) -> Callable:
    def conform(tensor: Tensor, value: Value) -> Tensor:
        if tensor.dtype != value.dtype:
            tensor = tensor.to(value.dtype)
        if any_layout or (strides := tensor.stride()) == value.stride:
            return tensor
        if all(
            n == 1 for a, b, n in zip(strides, value.stride, value.shape, strict=True) if a != b
        ):
            return tensor.as_strided(value.shape, value.stride)
        return tensor.new_empty_strided(value.shape, value.stride).copy_(tensor)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return conform(result, outputs[0])
        return [conform(*pair) for pair in zip(result, outputs, strict=True)]

    return call
