"""Stands in front of a module's `forward`, and decides in each call which code runs.

A call that is unlike any before it runs as written, and is recorded. If it did nothing but compute
its result from tensors, later calls replay its operators with the proven swaps made, for as long as
their arguments' forms, the modes and all that the code read stay the same. Otherwise the module
keeps running as written, and its submodules' gates decide for themselves.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from stereo_accel.acceleration.graph import Mode, Unprovable, leaves
from stereo_accel.acceleration.program import Replay
from stereo_accel.acceleration.proof import reason_of
from stereo_accel.acceleration.purity import IMMUTABLE, TENSORS
from stereo_accel.acceleration.recording import Recorder
from stereo_accel.acceleration.rewriting import rewrite
from stereo_accel.acceleration.state import Snapshot, same
from stereo_accel.acceleration.swap import Finding
from stereo_accel.acceleration.watching import Watcher, keys_read
from stereo_accel.kernels.runtime import private
from stereo_accel.kernels.runtime.backend import exporting, triton_obstacle

_MOST_VERDICTS = 32
# A proof costs several calls. After this many in quick succession, a module earns one more with
# every so many calls, so a setting or a size that changes all the time cannot make it much slower.
_PROOFS, _CALLS_PER_PROOF = 8, 50
_TOO_MANY_SIZES = "its sizes change too often for a proof of each to pay"
_TOO_MANY_SETTINGS = "its settings change too often for a proof of each to pay"
_CHANGES_STATE = "it changes Python objects that outlive the call"
_CHANGES_ARGUMENTS = "it changes a list or a dict that it is given"


@dataclass
class Verdict:
    """What became of one kind of call."""

    findings: list[Finding] = field(default_factory=list)
    program: Replay | None = None
    reason: str | None = None  # why it cannot be replayed
    snapshot: Snapshot | None = None  # None if the call itself changed what it read
    no_kernels: str | None = None  # why our operators run in plain PyTorch
    wait: int = 8  # without a snapshot, the calls before it is recorded again
    calls: int = 0

    def stands(self) -> bool:
        self.calls += 1
        return self.calls <= self.wait if self.snapshot is None else self.snapshot.holds()


class Entry(NamedTuple):
    """A gate's part in a call."""

    module: nn.Module
    verdict: Verdict
    proving: bool


class _Thread(threading.local):
    recorder: Recorder | None = None
    as_written = False  # an outer gate has found that there is nothing to swap
    log: list[Entry] | None = None


_thread = _Thread()


class Gate:
    """It is the `forward` attribute of one instance, whose class is not touched."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.log: list[Entry] = []  # of the latest call in which this gate was the outermost
        self.on_settled: Callable[[], None] | None = None
        self._verdicts: dict[tuple, Verdict] = {}
        self._captured: list[Verdict] = []  # a CUDA graph reads their constants for ever
        self._sizes: set[tuple] = set()
        self._credit = float(_PROOFS)
        self._changes_arguments = False  # then a batch's new file names need bring no new proof

    def __reduce__(self) -> tuple:
        return Gate, (self.module,)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The user's own `forward`, which is also where `inspect` finds the signature."""
        return type(self.module).forward.__get__(self.module)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__func__", "__self__", "__globals__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or _thread.as_written:
            return type(self.module).forward(self.module, *args, **kwargs)
        if _thread.recorder is not None and _thread.recorder.reason is None:
            return self._as_part_of(_thread.recorder, args, kwargs)
        if exporting():
            return self.__wrapped__(*args, **kwargs)
        if _thread.log is not None:
            return self._decide(_thread.log, args, kwargs)
        _thread.log = log = list[Entry]()
        try:
            result = self._decide(log, args, kwargs)
        finally:
            _thread.log = None
        self.log = log
        if self.on_settled is not None and not any(entry.proving for entry in log):
            announce, self.on_settled = self.on_settled, None
            announce()
        return result

    def _decide(self, log: list[Entry], args: tuple, kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        self._credit = min(self._credit + 1 / _CALLS_PER_PROOF, _PROOFS)
        try:
            if self._changes_arguments:
                raise Unprovable(_CHANGES_ARGUMENTS)
            key = self._describe(args, kwargs, tensors), self.module.training, _switches(tensors)
            verdict = self._verdicts.get(key)
            if verdict is None or not verdict.stands():
                verdict = self._reason_to_wait(tensors)
        except Unprovable as reason:
            verdict = Verdict(reason=str(reason))
        if verdict is None:
            place = len(log)
            result, verdict = self._prove(args, kwargs, tensors)
            self._keep(key, verdict)
            log.insert(place, Entry(self.module, verdict, True))
            return result

        log.append(Entry(self.module, verdict, False))
        if verdict.program is not None:
            if _capturing(tensors):
                self._captured.append(verdict)
            return verdict.program(tensors)
        _thread.as_written = verdict.reason in (None, _TOO_MANY_SIZES)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _thread.as_written = False

    def _describe(self, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor]) -> tuple:
        """A batch's dict often holds file names too, which must not bring a proof in each call."""
        code = getattr(type(self.module).forward, "__code__", None)
        if args and type(args[0]) is dict and code and (keys := keys_read(code)) is not None:
            args = {key: args[0][key] for key in keys if key in args[0]}, *args[1:]
        return _describe(args, tensors), _describe(kwargs, tensors) if kwargs else None

    def _reason_to_wait(self, tensors: list[Tensor]) -> Verdict | None:
        """None if this call may be proved, which uses up a credit."""
        if _capturing(tensors):
            return Verdict(reason="a CUDA graph captured it before it was proved; warm it up first")
        sizes = tuple(tensor.shape for tensor in tensors)
        if self._credit < 1:  # a changing setting need not affect the submodules, but a size does
            return Verdict(reason=_TOO_MANY_SETTINGS if sizes in self._sizes else _TOO_MANY_SIZES)
        self._credit -= 1
        self._sizes.add(sizes)
        return None

    def _keep(self, key: tuple, verdict: Verdict) -> None:
        if (earlier := self._verdicts.pop(key, None)) and earlier.snapshot is None:
            verdict.wait = 4 * earlier.wait
        self._verdicts[key] = verdict
        if len(self._verdicts) > _MOST_VERDICTS:
            self._verdicts.pop(next(iter(self._verdicts)), None)

    def _prove(
        self, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> tuple[Any, Verdict]:
        recorder, arguments = Recorder(tensors), self._describe(args, kwargs, [])
        with recorder.bookkeeping():
            recorder.state.add(self)
        forward, outer, _thread.recorder = self.__wrapped__, _thread.recorder, recorder
        try:
            with recorder, Watcher(recorder).watching():
                result = forward(*args, **kwargs)
        finally:
            _thread.recorder = outer

        snapshot, recorder.place = recorder.state.snapshot, None
        with recorder.bookkeeping():
            snapshot.note_tensors([value.tensor for value in recorder.graph.held.values()])
            after: list[Tensor] = []
            if self._describe(args, kwargs, after) != arguments or not same(after, tensors):
                self._changes_arguments = True
                raise Unprovable(_CHANGES_ARGUMENTS)
            if recorder.reason is None:
                recorder.finish(self.module, (args, kwargs), result)
        if not snapshot.holds():
            return result, Verdict(reason=recorder.reason or _CHANGES_STATE)
        if recorder.reason is not None:
            return result, Verdict(reason=recorder.reason, snapshot=snapshot)
        try:
            program, findings = rewrite(recorder.graph, tensors, result)
        except Exception as error:  # such as running out of memory
            return result, Verdict(reason=reason_of(error), snapshot=snapshot)
        obstacle = triton_obstacle(tensors[0].device, torch.float32)
        return result, Verdict(findings, program, snapshot=snapshot, no_kernels=obstacle)

    def _as_part_of(self, recorder: Recorder, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run as written, and tell the recorder where this module begins and ends."""
        ends: list[list] = []

        def note(item: Any) -> None:
            if recorder.reason is None and not recorder.busy:
                with recorder.bookkeeping():
                    ends.append([recorder.value_of(tensor) for tensor in leaves(item, Tensor)])

        note((args, kwargs))
        result = self.__wrapped__(*args, **kwargs)
        note(result)
        if len(ends) == 2:
            recorder.graph.calls.append((self.module, ends[0], ends[1]))
        return result


def _describe(item: Any, tensors: list[Tensor]) -> Any:
    """All about an argument but its tensors' values. Each new tensor is appended to `tensors`."""
    kind = type(item)
    if kind in TENSORS and item.layout is torch.strided and not (item.is_nested or vars(item)):
        for place, other in enumerate(tensors):
            if other is item:
                return place
        tensors.append(item)
        return kind, item.shape, item.stride(), item.dtype, item.device, item.requires_grad
    if kind is tuple or kind is list or (isinstance(item, tuple) and hasattr(item, "_make")):
        return kind, *[_describe(part, tensors) for part in item]
    if kind is dict:
        return kind, *[_describe(pair, tensors) for pair in item.items()]
    if isinstance(item, IMMUTABLE):
        return kind, repr(item)
    raise Unprovable(f"it is given a {kind.__name__}, which is not a plain tensor or setting")


def _switches(tensors: list[Tensor]) -> tuple:
    """The switches that code may ask about, or that change what it does."""
    if not tensors:
        raise Unprovable("it is given no tensor")
    in_users_mode = _thread.recorder is None and torch.overrides.has_torch_function(tensors)
    if in_users_mode or private.transforming():
        raise Unprovable("it is called under a torch function mode or a torch.func transform")
    if unpack_dual(tensors[0]).primal is not tensors[0]:  # which it is outside `dual_level`
        raise Unprovable("it is called under forward-mode differentiation")
    if private.has_global_hooks():
        raise Unprovable("a hook is registered for all modules")
    # Checkpointing needs both of its passes to save the same tensors, and a proof runs others.
    if torch.is_grad_enabled() and private.has_saved_tensors_hooks():
        raise Unprovable("it is called under checkpointing or other saved-tensor hooks")
    processes = dist.is_available() and dist.is_initialized() and dist.get_world_size()
    device = torch.cuda.current_device() if tensors[0].is_cuda else None
    return Mode.current(), torch.get_default_dtype(), processes, device


def _capturing(tensors: list[Tensor]) -> bool:
    return tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()


def gate_of(module: nn.Module) -> Gate | None:
    gate = vars(module).get("forward")
    return gate if isinstance(gate, Gate) else None


def install(module: nn.Module) -> nn.Module:
    """A copy of the module must not keep this gate, which would go on calling the original."""
    vars(module)["forward"] = Gate(module)
    vars(module)["__reduce_ex__"] = partial(_reduce, module)
    vars(module)["_replicate_for_data_parallel"] = partial(_replicate, module)
    return module


def remove(module: nn.Module) -> nn.Module:
    for name, item in list(vars(module).items()):
        if _is_ours(item):
            del vars(module)[name]
    return module


def _is_ours(item: Any) -> bool:
    return isinstance(item, Gate) or getattr(item, "func", None) in (_reduce, _replicate)


def _reduce(module: nn.Module, protocol: int) -> Any:
    """For `copy` and `pickle`: the module without its gate, and a step that gives it a new one."""
    reduced: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    build, arguments, state, *rest = reduced
    if isinstance(state, dict):
        state = {name: item for name, item in state.items() if not _is_ours(item)}
    return (_rebuild, (build, *arguments), state, *rest)


def _rebuild(build: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    return install(build(*arguments))


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` makes new replicas for every call, so a proof could never pay."""
    return remove(type(module)._replicate_for_data_parallel(module))
