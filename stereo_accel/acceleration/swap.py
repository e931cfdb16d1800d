"""What a rule proposes, and the operators that rules can account for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from stereo_accel.acceleration.graph import Node, Value, between


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only change how a tensor's elements are arranged or stored.
VIEWS = words(
    "view reshape flatten unflatten squeeze unsqueeze permute transpose swapaxes movedim mT "
    "contiguous clone getitem select narrow updated to float double half bfloat16"
)
# These are smooth functions of their inputs, with no case that depends on a value. If two formulas
# that are made of them agree on random numbers, they agree on all numbers.
SMOOTH = VIEWS | words(
    "setitem copy cat concat stack chunk split unbind expand repeat repeat_interleave flip roll "
    "pad unfold pixel_shuffle interpolate masked_fill where add radd sub rsub neg mul rmul div "
    "truediv rdiv rtruediv pow square sqrt rsqrt sum mean var var_mean cumsum softmax matmul bmm "
    "einsum linear conv2d conv3d layer_norm adaptive_avg_pool2d avg_pool2d"
)


@dataclass(eq=False)
class Swap:
    """A proposal to compute `outputs` as `function(*inputs)`.

    Attributes:
        kind: What the report calls it.
        accounts_for: The operators that the user's version may consist of. None means that the rule
            has read every argument of every operator, so that no test on random numbers is needed.
        spreads: The standard deviation of an input in that test, where it is not 1.
        extra: Nodes that it also replaces, although no output depends on them.
        channels_last: A version of `function` for when the next operators take any layout.
        count: How many of its kind it stands for.
    """

    kind: str
    function: Callable[..., Any]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    accounts_for: frozenset[str] | None = SMOOTH
    spreads: dict[Value, float] = field(default_factory=dict)
    extra: Sequence[Node] = ()
    channels_last: Callable[..., Any] | None = None
    count: int = 1

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that it replaces."""
        found = {*between(self.inputs, self.outputs), *self.extra}
        return sorted(found, key=lambda node: node.index)

    def finding(self, reason: str | None = None) -> "Finding":
        return Finding(self.kind, self.nodes[-1].where, reason)


class Finding(NamedTuple):
    """A line of the report. Without a `reason`, the work runs on our operators."""

    kind: str
    where: str
    reason: str | None = None
