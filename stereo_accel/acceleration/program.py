"""Runs the nodes of a graph again, without the Python that called them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from stereo_accel.acceleration.graph import Mode, Node, Value, leaves, mapped

Pool = dict[Value, Tensor]


class Program:
    """`program(tensors)` computes `result` from the tensors of `inputs` and the model's own.

    It is called in `mode`, and frees each tensor after its last use.
    """

    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Value], result: Any, mode: Mode
    ) -> None:
        self._inputs, self._result, kept = list(inputs), result, set(leaves(result, Value))
        last_use = {value: node for node in nodes for value in (*node.outputs, *node.inputs)}
        self._held = {v: v.tensor for v in (*last_use, *kept) if v.tensor is not None}
        freed: dict[Node, list[Value]] = {node: [] for node in nodes}
        for value, node in last_use.items():
            if value not in kept:
                freed[node].append(value)
        self._sections = [
            (None if own == mode else own, [(_prepared(node), freed[node], node) for node in group])
            for own, group in itertools.groupby(nodes, lambda node: node.mode)
        ]

    def __call__(self, tensors: Iterable[Tensor]) -> Any:
        pool = self._held.copy()
        pool.update(zip(self._inputs, tensors, strict=True))
        for mode, steps in self._sections:
            if mode is None:
                _run(steps, pool)
            else:
                with mode.entered():
                    _run(steps, pool)
        return mapped(pool.__getitem__, self._result, Value)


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
