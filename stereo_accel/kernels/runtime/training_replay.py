"""Records and replays a call together with its backward pass.

To autograd, a replayed call is a chain of a few nodes. Each runs one segment of the backward pass
and returns the gradients that it completes, so DDP reduces those while the next segment runs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from stereo_accel.kernels.runtime import private
from stereo_accel.kernels.runtime.recorder import Recorder

SEGMENTS = 8


def record_backward(
    recorder: Recorder, result: Any, parameters: list[Tensor], keep: Callable[[Any], None]
) -> Any:
    """The forward pass's `result`. Its backward pass completes the recording, and calls `keep`."""
    outputs, structure = private.tree_flatten(result)
    if not all(isinstance(output, Tensor) and output.requires_grad for output in outputs):
        return result
    edges = [*map(get_gradient_edge, outputs)]
    sources = [_sources(edge.node) for edge in edges]
    if any((edge.node, edge.output_nr) in found for edge in edges for found in sources):
        return result  # a replay would hide that one output is computed from another
    inputs_of = [{id(getattr(node, "variable", None)) for node, _ in found} for found in sources]
    recorder.end_forward(outputs)

    def backward(stream: int, ready: list[Any], *grads: Any) -> Iterator[None]:
        used = [index for index, grad in enumerate(grads) if grad is not None]
        recorder.complete &= len(used) == len(grads)  # or it would leave out part of the pass
        upstream = [grads[index].detach() for index in used]
        names = [*map(recorder.define, upstream)]
        with recorder:  # the copies give every replay's gradients the same strides
            upstream = [grad.clone(memory_format=torch.contiguous_format) for grad in upstream]
            options: Any = {"retain_graph": private.keeps_graph(), "allow_unused": True}
            ready += torch.autograd.grad([edges[i] for i in used], parameters, upstream, **options)
        if passes := recorder.finish_backward(names, ready, SEGMENTS):
            keep(_replay_of(passes, parameters, inputs_of, structure))
        recorder.complete = False  # a retained graph may come here again
        del grads, upstream  # the paused generator lives as long as the outputs do
        yield

    return _attach(_Call(backward, 0), [parameters], outputs, [], structure)


def _sources(node: Any) -> set[tuple[Any, int]]:
    """Every gradient edge that a backward pass from `node` goes through."""
    found, waiting = set[tuple[Any, int]](), [node]
    while waiting:
        new = {edge for edge in waiting.pop().next_functions if edge[0] is not None} - found
        found |= new
        waiting += [node for node, _ in new]
    return found


def _replay_of(passes: tuple, parameters: list[Tensor], inputs_of: list, tree: Any) -> Callable:
    forward, backward, segments = passes
    groups = [[parameters[index] for index in segment] for segment in segments]

    def replay(stream: int, *tensors: Tensor) -> Any:
        with torch.no_grad():
            outputs, saved = forward(stream, *tensors)
        forms = [(output.shape, output.dtype, output.device) for output in outputs]
        return _attach(_Call(backward, len(saved), inputs_of, forms), groups, outputs, saved, tree)

    return replay


@dataclass
class _Call:
    """What the nodes of one call share."""

    backward: Callable[..., Iterator[None]]  # adds gradients to `ready`, and pauses after a segment
    saved_count: int
    # In a replay, each output's form and the ids of the parameters that it depends on.
    parameters_of: Sequence[set[int]] = ()
    forms: Sequence[tuple] = ()
    reached: set[int] | None = None  # by the loss, if it does not use every output
    ready: list[Any] = field(default_factory=list)
    running: Any = None

    def with_zeros(self, grads: tuple) -> tuple:
        """A replay runs the whole backward pass, so it needs a gradient for every output."""
        self.reached = None
        if not self.forms or all(grad is not None for grad in grads):
            return grads
        used = [ids for ids, g in zip(self.parameters_of, grads, strict=True) if g is not None]
        self.reached = set().union(*used)
        return tuple(
            torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            for grad, (shape, dtype, device) in zip(grads, self.forms, strict=True)
        )


def _attach(call: _Call, groups: list[list[Tensor]], outputs: list, saved: list, tree: Any) -> Any:
    """`outputs`, in the containers of `tree`, at the end of a node for each group of parameters."""
    link = None
    for group in reversed(groups[1:]):
        (link,) = _Segment.apply(call, link, [outputs[0].new_empty(0)], None, *group)
    # The parameters are saved too, so that autograd raises if one is changed before the backward.
    saved += [parameter for group in groups for parameter in group]
    attached = iter(_Segment.apply(call, link, outputs, saved, *groups[0]))
    return private.tree_map(lambda _: next(attached), tree)


class _Segment(torch.autograd.Function):
    """The node with `saved` has the call's outputs, and so starts the backward pass."""

    @staticmethod
    def forward(ctx: Any, call: _Call, link: Any, outputs: list, saved: Any, *group: Tensor) -> Any:
        ctx.call, ctx.starts, ctx.group = call, saved is not None, group
        ctx.save_for_backward(*saved or ())
        ctx.set_materialize_grads(False)
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        call = ctx.call
        if ctx.starts:
            grads = call.with_zeros(grads)
            stream = private.current_stream(private.current_device())
            call.running = call.backward(
                stream, call.ready, *ctx.saved_tensors[: call.saved_count], *grads
            )
            ctx.maybe_clear_saved_tensors()  # so that each is freed after its last use
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            next(call.running)
        gradients = tuple(
            gradient if call.reached is None or id(parameter) in call.reached else None
            for gradient, parameter in zip(call.ready, ctx.group, strict=True)
        )
        call.ready.clear()  # autograd would copy a gradient that something else still holds
        if torch.is_grad_enabled() and gradients:
            gradients = _NoSecondDerivative.apply(gradients, *ctx.group)
        return None, None, None, None, *gradients


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: tuple, *parameters: Tensor) -> tuple[Any, ...]:
        return tuple(None if each is None else each.detach() for each in gradients)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("fused layers have no autograd formula for a second derivative")
