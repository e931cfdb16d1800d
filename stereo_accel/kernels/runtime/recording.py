"""Replays a call's operators and launches without the Python code that chose them.

Most of an eager call's time on the host goes into checks, slices and kernel arguments. They come
out the same whenever the tensors have the same shapes, strides and dtypes, so the second such call
is recorded and later ones replay it. Unlike a CUDA graph, a recording holds no memory and takes
any tensors. `STEREO_ACCEL_REPLAY=0` turns all this off.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stereo_accel.kernels.runtime import backend, private, training_replay, tuning
from stereo_accel.kernels.runtime.gradients import wants_gradient
from stereo_accel.kernels.runtime.private import Function
from stereo_accel.kernels.runtime.recorder import Recorder
from stereo_accel.kernels.runtime.snapshot import Snapshot

MAX_SIGNATURES = 512  # remembered for one function
MAX_MODULE_SIGNATURES = 32  # and for one module, whose recordings are far longer
# Which calls with one signature try to record. Not the first, which tunes and may be the only one.
_ATTEMPTS = (2, 4, 16, 256)


class _Recording(NamedTuple):
    replay: Callable[..., Any]
    snapshot: Snapshot | None


# For each signature, its recording or else how many calls it has had.
Recordings = dict[tuple, _Recording | int]
_by_module: Any = tuning.register_cache(weakref.WeakKeyDictionary())


def enabled() -> bool:
    return os.environ.get("STEREO_ACCEL_REPLAY") != "0"


def recorded(function: Function) -> Function:
    """Replay `function` once its arguments' signature repeats on a GPU.

    It takes positional arguments: a tensor, and then tensors, hashable values, and lists or tuples
    of those. What it does may depend only on those values and on the tensors' shapes, strides and
    dtypes. It returns tensors or None, alone or in lists and tuples. A call that reads a tensor's
    values, or uses a tensor that it was not given, is not recorded.
    """
    recordings: Recordings = tuning.register_cache({})

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not _may_replay(args):
            return function(*args)
        if len(recordings) > MAX_SIGNATURES:
            recordings.clear()
        return _call(function, args, recordings, [])

    return call  # type: ignore[return-value]


def replayed(
    function: Callable[..., Any],
    modules: Sequence[nn.Module],
    *args: Any,
    with_backward: bool = False,
) -> Any:
    """`recorded(function)(*args)`, for a function that also uses `modules`.

    It is not recorded while they have a hook, or a layer that is neither PyTorch's nor ours.
    Outside `no_grad` it needs `with_backward`, which gives up second derivatives.
    """
    if (
        (torch.is_grad_enabled() and not with_backward)
        or not (modules and _may_replay(args))
        or backend.selected() == "reference"
        or private.has_global_hooks()
        or private.has_saved_tensors_hooks()  # checkpointing saves the same tensors twice
    ):
        return function(*args)
    recordings = _by_module.setdefault(modules[0], {})
    if len(recordings) > MAX_MODULE_SIGNATURES:
        recordings.clear()
    signature = [function.__code__, torch.is_grad_enabled(), *map(id, modules)]
    return _call(function, args, recordings, signature, modules)


def _may_replay(args: tuple) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(first := args[0]) in (Tensor, nn.Parameter)
        and first.is_cuda
        and first.get_device() == private.current_device()
        and not (private.dispatch_modes() or private.watched() or torch.jit.is_tracing())
        and enabled()
    )


def _call(
    function: Callable[..., Any],
    args: tuple,
    recordings: Recordings,
    signature: list[Any],
    modules: Sequence[nn.Module] = (),
) -> Any:
    tensors: list[Tensor] = []
    _describe(args, signature, tensors)
    if torch.is_grad_enabled() and private.any_requires_grad(*tensors):
        return function(*args)
    if len({*map(id, tensors)}) < len(tensors):  # which of them are the same tensor
        signature += map([*map(id, tensors)].index, map(id, tensors))
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    known = recordings.get(key := (*signature, autocast, tuning.settings()), 0)

    if isinstance(known, _Recording):
        if known.snapshot is None or known.snapshot.is_current(modules):
            stream = private.current_stream(tensors[0].get_device())
            if not autocast:
                return known.replay(stream, *tensors)
            with torch.autocast("cuda", enabled=False):  # its casts are in the recording
                return known.replay(stream, *tensors)
        recordings.clear()  # a module has changed
        known = 0
    recordings[key] = calls = known + 1
    if not (calls in _ATTEMPTS or calls % _ATTEMPTS[-1] == 0) or not _may_record(tensors[0]):
        return function(*args)
    snapshot = Snapshot(modules) if modules else None
    fixed = snapshot.tensors if snapshot else []
    parameters = [tensor for tensor in fixed if wants_gradient(tensor)]
    # A backward pass is recorded inside the user's own, so a gradient's hook would run twice.
    hooked = any(not each.is_leaf or private.has_gradient_hooks(each) for each in parameters)
    if hooked or (snapshot and not snapshot.replayable):
        return function(*args)

    def keep(replay: Callable[..., Any] | None) -> None:
        recordings[key] = _Recording(replay, snapshot) if replay else calls

    with (recorder := Recorder(tensors, fixed)):
        result = function(*args)
    if parameters:
        return training_replay.record_backward(recorder, result, parameters, keep)
    keep(recorder.finish(result))
    return result


def _may_record(first: Tensor) -> bool:
    usable = not backend.interpreting() and not backend.triton_obstacle(first.device, torch.float32)
    return private.CAN_RECORD and usable and not torch.cuda.is_current_stream_capturing()


def _describe(values: Iterable[Any], signature: list[Any], tensors: list[Tensor]) -> None:
    """Add what a recording depends on to `signature`, and what it is given to `tensors`."""
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            signature += type(value), value.shape, value.stride(), value.dtype
            signature += value.get_device(), value.data_ptr() & 15
        elif isinstance(value, (list, tuple)):
            signature += type(value), len(value)
            _describe(value, signature, tensors)
        else:
            signature.append(value)
