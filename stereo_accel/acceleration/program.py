"""Runs the nodes of a graph again, without the Python that called them."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from stereo_accel.acceleration.graph import Graph, Mode, Node, Value, between, leaves, mapped
from stereo_accel.kernels.runtime.recording import replayed

Pool = dict[Value, Tensor]
_LARGEST_CONSTANT = 1 << 20


class Program:
    """`program(tensors)` computes `result` from the tensors of `inputs` and the model's own.

    It is called in `mode`, and frees each tensor after its last use.
    """

    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Value], result: Any, mode: Mode
    ) -> None:
        self._inputs, self._result, kept = list(inputs), result, set(leaves(result, Value))
        last_use = {value: node for node in nodes for value in (*node.outputs, *node.inputs)}
        self.held = {v: v.tensor for v in (*last_use, *kept) if v.tensor is not None}
        freed: dict[Node, list[Value]] = {node: [] for node in nodes}
        for value, node in last_use.items():
            if value not in kept:
                freed[node].append(value)
        self._sections = [
            (None if own == mode else own, [(_prepared(node), freed[node], node) for node in group])
            for own, group in itertools.groupby(nodes, lambda node: node.mode)
        ]

    def __call__(self, tensors: Iterable[Tensor]) -> Any:
        pool = self.held.copy()
        pool.update(zip(self._inputs, tensors, strict=True))
        for mode, steps in self._sections:
            if mode is None:
                _run(steps, pool)
            else:
                with mode.entered():
                    _run(steps, pool)
        return mapped(pool.__getitem__, self._result, Value)


class Replay:
    """The program of a whole call. On a GPU, its launches are recorded in turn."""

    def __init__(self, nodes: list[Node], graph: Graph) -> None:
        self._result, self._outputs = graph.result, list(dict.fromkeys(leaves(graph.result, Value)))
        _compute_constants(nodes, graph)
        self._program = Program(
            _needed(nodes, self._outputs), graph.inputs, self._outputs, graph.mode
        )
        holder = nn.Module()  # which tells the recorder what tensors it may find
        holder.tensors = list(self._program.held.values())  # type: ignore[assignment]
        # A recording would skip the user's own backward code, and any switch to gradients.
        skips = any(node.mode.grad and (node.inner or not graph.mode.grad) for node in nodes)
        gpus = {value.device.index for node in nodes for value in node.outputs} - {None}
        self._holders = [] if skips or len(gpus) > 1 else [holder]

    def __call__(self, tensors: list[Tensor]) -> Any:
        found = replayed(self._run, self._holders, *tensors, with_backward=True)
        return mapped(dict(zip(self._outputs, found, strict=True)).__getitem__, self._result, Value)

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        return self._program(tensors)


def _compute_constants(nodes: list[Node], graph: Graph) -> None:
    """Keep the small ones that nothing can change. Many are otherwise copied from the host."""
    returned = {value.memory for value in leaves(graph.result, Value)}
    constants = [
        value
        for value in {value for node in nodes if not node.constant for value in node.inputs}
        if value.constant
        and not (value.requires_grad or value.memory in returned)
        and all(write.index <= value.node.index for write in value.memory.writes)  # type: ignore[union-attr]
        and all(node.constant for node in between([], [value]))
        and math.prod(value.memory.first.shape) <= _LARGEST_CONSTANT
    ]
    tensors = Program(between([], constants), [], constants, graph.mode)([])
    for value, tensor in zip(constants, tensors, strict=True):
        value.tensor = tensor


def _needed(nodes: list[Node], outputs: list[Value]) -> list[Node]:
    """Without the constants that are known already, or that only replaced nodes used."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not node.constant or not wanted.isdisjoint(node.outputs):
            wanted.update(value for value in node.inputs if value.tensor is None)
            kept.append(node)
    return kept[::-1]


def _run(steps: list[tuple[Callable[[Pool], None], list[Value], Node]], pool: Pool) -> None:
    for step, freed, node in steps:
        try:
            step(pool)
        except Exception as error:
            error.add_note(f"stereo_accel was replaying {node.name} from {node.where}")
            raise
        for value in freed:
            del pool[value]


def _prepared(node: Node) -> Callable[[Pool], None]:
    function, outputs, template, options = node.function, node.outputs, list(node.args), node.kwargs
    slots = [(place, item) for place, item in enumerate(template) if isinstance(item, Value)]
    nested = len(slots) < len(node.inputs)

    def step(pool: Pool) -> None:
        if nested:
            args, kwargs = mapped(pool.__getitem__, (template, options), Value)
        else:
            args, kwargs = template.copy(), options
            for place, value in slots:
                args[place] = pool[value]
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            pool[outputs[0]] = result
        else:
            pool.update(zip(outputs, leaves(result, Tensor), strict=True))

    return step
