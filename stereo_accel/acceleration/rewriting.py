"""Turns the graph of a call into a program in which every proven swap is made."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stereo_accel.acceleration import proof
from stereo_accel.acceleration.graph import Graph, Node, Value, leaves, mapped
from stereo_accel.acceleration.program import Program
from stereo_accel.acceleration.rules import JOINS, RULES
from stereo_accel.acceleration.swap import Finding, Swap

# These give the same values for a volume in any layout.
_ANY_LAYOUT = {
    *("add", "sub", "mul", "cat", "relu", "leaky_relu", "hardtanh", "sigmoid", "softmax"),
    *("conv3d", "conv_transpose3d", "float", "to"),
}
_NO_KERNEL = "we have no kernel for it"
_NO_MATCH = "it is no part of anything that we fuse"
# The heavy operators that the report names if they are left.
_HEAVY = {
    **dict.fromkeys(
        ("conv2d", "conv_transpose2d"), ("2D convolution", "no batch norm is fused with it")
    ),
    **dict.fromkeys(
        ("conv3d", "conv_transpose3d"), ("3D convolution", "no batch norm is fused with it")
    ),
    **dict.fromkeys(("matmul", "bmm", "einsum", "linear"), ("matrix product", _NO_MATCH)),
    **{f"{kind}_norm": (f"{kind} norm", _NO_KERNEL) for kind in ("instance", "group", "layer")},
    "scaled_dot_product_attention": ("attention", "PyTorch fuses it already"),
    "batch_norm": ("batch norm", _NO_MATCH),
    "grid_sample": ("sampling", _NO_MATCH),
    "softmax": ("softmax", _NO_MATCH),
    "unfold": ("unfolding", _NO_MATCH),
}


def rewrite(
    graph: Graph, inputs: list[Tensor], result: Any
) -> tuple[Program | None, list[Finding]]:
    """The program, unless nothing could be swapped, and what the report is to say."""
    _drop_unused_constants(graph)
    swaps, findings = _proven(graph, inputs, result)
    findings += [
        Finding(swap.kind, swap.nodes[-1].where) for swap in swaps for _ in range(swap.count)
    ]
    for join in JOINS:
        swaps = join(swaps)

    replaced = {node for swap in swaps for node in swap.nodes if not node.constant}
    replaced |= {node for swap in swaps for node in swap.extra}
    findings += [
        Finding(_HEAVY[node.name][0], node.where, _HEAVY[node.name][1])
        for node in graph.named(*_HEAVY)
        if node not in replaced
    ]
    if not swaps:
        return None, findings
    ends = {swap.nodes[-1]: swap for swap in swaps}
    steps = [ends.get(node, node) for node in graph.nodes if node in ends or node not in replaced]
    nodes = _needed(_with_layouts(steps), graph.result)
    return Program(nodes, graph.inputs, graph.result, graph.mode), findings


def _proven(graph: Graph, inputs: list[Tensor], result: Any) -> tuple[list[Swap], list[Finding]]:
    alike: dict[str, list[Swap]] = {}
    reasons: dict[str, str] = {}
    findings, taken = list[Finding](), set[Node]()
    for swap in (each for rule in RULES for each in _proposals(rule, graph, taken)):
        if isinstance(swap, Finding):
            findings.append(swap)
            continue
        own = {node for node in swap.nodes if not node.constant}
        if own & taken:
            continue
        key = proof.signature(swap)
        reason = _objection(proof.check_operators, swap) or reasons.get(key)
        if (
            reason is None
            and key not in alike
            and (reason := _objection(proof.check_on_random_numbers, swap))
        ):
            reasons[key] = reason
        if reason is None:
            alike.setdefault(key, []).append(swap)
            taken |= own
        else:
            findings.append(Finding(swap.kind, swap.nodes[-1].where, reason))

    firsts = [group[0] for group in alike.values()]
    failures = proof.check_on_the_call(graph, firsts, inputs, result) if firsts else {}
    swaps = []
    for group in alike.values():
        if group[0] in failures:
            findings += [Finding(s.kind, s.nodes[-1].where, failures[group[0]]) for s in group]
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


def _needed(nodes: list[Node], result: Any) -> list[Node]:
    """Without the constants that only the replaced nodes used."""
    wanted, kept = set(leaves(result, Value)), []
    for node in reversed(nodes):
        if not node.constant or not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def _with_layouts(steps: list[Node | Swap]) -> list[Node]:
    """Volumes stay channels last, the layout of our 3D kernels, while nothing can tell.

    Every other tensor has the strides that it had in the user's own call.
    """
    particular = set[Value]()
    for step in reversed(steps):
        if isinstance(step, Node):
            in_place = step.has_effect and _is_particular(step.outputs[0], particular)
            if step.name not in _ANY_LAYOUT:
                particular.update(step.inputs)
            elif in_place or (
                step.name in ("float", "to") and step.outputs[0].memory is step.inputs[0].memory
            ):
                particular.add(step.inputs[0])

    nodes, changed = [], set[Value]()
    for step in steps:
        if isinstance(step, Node) and changed.isdisjoint(step.inputs):
            nodes.append(step)
            continue
        free = not any(_is_particular(value, particular) for value in step.outputs)
        if isinstance(step, Swap):
            last, function = step.nodes[-1], (free and step.channels_last) or step.function
            if _needs_a_copy(step):
                function = _copying(function)
            step = Node(
                step.kind,
                function,
                tuple(step.inputs),
                {},
                last.mode,
                last.where,
                outputs=list(step.outputs),
            )
        changed.update(step.outputs if free else ())
        nodes.append(replace(step, function=_conformed(step.function, step.outputs, free)))
    return nodes


def _needs_a_copy(swap: Swap) -> bool:
    """Whether the user may overwrite a result that our backward pass keeps, or that shares memory.

    Only the plain PyTorch versions keep their results.
    """
    on_gpu, last = swap.outputs[0].device.type == "cuda", swap.nodes[-1].index
    written = any(write.index > last for value in swap.outputs for write in value.memory.writes)
    exposed = written or any(value.returned for value in swap.outputs)
    return swap.outputs[0].requires_grad and (
        written and len(swap.outputs) > 1 if on_gpu else exposed
    )


def _copying(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *tensors: mapped(torch.clone, function(*tensors), Tensor)


def _is_particular(value: Value, particular: set[Value]) -> bool:
    return value.ndim != 5 or value.returned or value in particular


def _conformed(function: Callable[..., Any], outputs: list[Value], any_layout: bool) -> Callable:
    def conform(tensor: Tensor, value: Value) -> Tensor:
        if tensor.dtype != value.dtype:
            tensor = tensor.to(value.dtype)
        if any_layout or (strides := tensor.stride()) == value.stride:
            return tensor
        if all(
            a == b or size == 1
            for a, b, size in zip(strides, value.stride, value.shape, strict=True)
        ):
            return tensor.as_strided(value.shape, value.stride)
        return tensor.new_empty_strided(value.shape, value.stride).copy_(tensor)

    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            return conform(result, outputs[0])
        return [conform(*pair) for pair in zip(result, outputs, strict=True)]

    return call
