"""Chooses among a kernel's tiles, or between a kernel and a library, by timing them on the GPU.

`STEREO_ACCEL_TUNE=0` always takes the defaults, and `STEREO_ACCEL_TUNE=all` lifts the time limit.
Timing a kernel's tiles, or a `Contest` between a kernel and a library, is called a trial.
Triton's autotuner would not do: it never compares the candidates' results, and has no time limit.
"""

import functools
import inspect
import os
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from stereo_accel.kernels.runtime import backend, private, trials, tuning_cache
from stereo_accel.kernels.runtime.card import card_of
from stereo_accel.kernels.runtime.trials import Results

Arguments = dict[str, Any]

# A process starts no more trials of a kind once they have taken this many seconds.
BUDGET = {"tiles": 20.0, "contests": 10.0}
# With no tensor this large, a launch leaves most of a GPU idle, and its time says little.
SMALL_INPUT = 1 << 20
MAX_INCONCLUSIVE = 100  # trials of one kernel's tiles, after which this process gives up
MAX_LIBRARY_SHAPES = 4  # for each key, if the library compiles again for every shape


class FixedChoice(NamedTuple):
    """A choice that is made without measuring. `library=None` is each contest's own default."""

    tile: int = 0
    library: bool | None = None


class Choice(NamedTuple):
    label: str
    final: bool = True  # False if nothing could be timed just now, so a later call asks again


_DEFAULTS = FixedChoice()
_forced: FixedChoice | None = None
_caches: list[Any] = []
_lock = threading.RLock()  # one trial at a time, or they would time each other
_pauses = _trial_count = 0


def register_cache(cache: Any) -> Any:
    """Have `clear_caches` empty `cache`, whose contents depend on tuning's choices."""
    _caches.append(cache)
    return cache


def clear_caches() -> None:
    """Drop this process's choices and renew its time limit. The choices on disk stay."""
    for cache in _caches:
        cache.clear()


_seconds_spent = register_cache(Counter())
_inconclusive_trials = register_cache(Counter())


@contextmanager
def forced(tile: int = 0, library: bool = False) -> Iterator[None]:
    """For tests: every kernel takes this candidate, and every contest this side."""
    global _forced
    previous, _forced = _forced, FixedChoice(tile, library)
    try:
        yield
    finally:
        _forced = previous


def fixed_choice() -> FixedChoice | None:
    """Deterministic mode takes the defaults, as two runs might time two different winners."""
    deterministic = torch.are_deterministic_algorithms_enabled() or cudnn.deterministic
    return _forced or (_DEFAULTS if deterministic else None)


def settings() -> tuple:
    """The settings of the process that change what a call launches, besides autocast's."""
    return fixed_choice(), backend.selected(), _library_settings()


def _library_settings() -> tuple:
    tf32 = cudnn.conv.fp32_precision, cuda.matmul.fp32_precision  # type: ignore[attr-defined]
    return cudnn.enabled, cudnn.benchmark, *tf32


def trial_count() -> int:
    """How many trials have run or been put off. A call that changes it is not a typical one."""
    return _trial_count


@contextmanager
def paused() -> Iterator[None]:
    """Put off every thread's trials. One that waits for the GPU would spoil a graph's capture."""
    global _pauses
    with _lock:
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1


def choose(
    kind: str, key: str, labels: list[str], device: torch.device, trial: Callable[[], Results]
) -> Choice:
    """The fastest of `labels`, whose first is the default: from the cache, or else from `trial`."""
    global _trial_count
    mode, default = os.environ.get("STEREO_ACCEL_TUNE") or "1", labels[0]
    if mode not in ("0", "1", "all"):
        raise ValueError(f"STEREO_ACCEL_TUNE must be 0, 1 or all, got {mode!r}")
    if mode == "0" or len(labels) == 1 or device.type != "cuda":
        return Choice(default)
    card, key = card_of(device), f"{key}: {' | '.join(labels)}"
    # A trial's backward pass stays on this thread: autograd's own would wait for the lock forever.
    with _lock, torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
        if (known := tuning_cache.load(card, key)) and known.winner in labels:
            return Choice(known.winner)
        if mode != "all" and _seconds_spent[kind] >= BUDGET[kind]:
            return Choice(default)  # nothing is cached, so the next process goes on from here
        _trial_count += 1
        watched = private.dispatch_modes() or private.watched()  # which slows the host
        if _pauses or watched or torch.cuda.is_current_stream_capturing():
            return Choice(default, final=False)
        # A contest may hold trials of its kernels' tiles, whose time counts only once.
        start = time.monotonic() - _seconds_spent.total()
        try:
            results = trial()
        except trials.Inconclusive:
            # A contest's sides save different tensors, and checkpointing needs the same ones twice.
            _inconclusive_trials[key] += 1
            gives_up = _inconclusive_trials[key] >= MAX_INCONCLUSIVE
            return Choice(default, final=gives_up or kind == "contests")
        except torch.OutOfMemoryError:  # a trial needs copies; a later process may have room
            return Choice(default)
        finally:
            _seconds_spent[kind] += time.monotonic() - _seconds_spent.total() - start
        if (winner := trials.winner(results, default)) is not None:
            medians = {
                k: r if isinstance(r, str) else statistics.median(r) for k, r in results.items()
            }
            tuning_cache.save(card, tuning_cache.Record(key, winner, medians))
        return Choice(winner or default)


def by_name(function: Callable[..., Any]) -> Callable[[Arguments], Any]:
    """`function`, called with the entries of a dictionary that its parameters name."""
    names = list(inspect.signature(function).parameters)
    if len(names) < 2:
        return lambda arguments: function(*[arguments[name] for name in names])
    pick = itemgetter(*names)
    return lambda arguments: function(*pick(arguments))


class Contest:
    """Runs a kernel of ours or a library's, whichever is faster on this GPU.

    Both take the same keywords, of which the first tensor gives the input's size. They change none,
    and return the same tensors. `key` and `library_by_default` take the keywords that they name.
    The library's values are the reference.

    If `library_compiles_per_shape`, as cuDNN's attention does, the library gets only the first few
    shapes of a key. On images of many sizes it would lose more by compiling than it gains.
    """

    def __init__(
        self,
        name: str,
        *,
        kernel: Callable[..., Any],
        library: Callable[..., Any],
        key: Callable[..., Hashable],
        library_by_default: Callable[..., bool] = lambda: False,
        library_compiles_per_shape: bool = False,
    ) -> None:
        self.name, self.kernel, self.library = name, kernel, library
        self._key, self._library_by_default = by_name(key), by_name(library_by_default)
        self._compiles_per_shape = library_compiles_per_shape
        self._winners, self._library_shapes = register_cache({}), register_cache({})

    def __call__(self, **arguments: Any) -> Any:
        return (self.library if self.library_wins(arguments) else self.kernel)(**arguments)

    def library_wins(self, arguments: Arguments) -> bool:
        fixed = fixed_choice()
        if fixed is not None and fixed.library is not None:
            return fixed.library
        if backend.selected() == "kernel":
            return False
        first = next(value for value in arguments.values() if isinstance(value, Tensor))
        if fixed is not None or first.numel() < SMALL_INPUT:
            return self._library_by_default(arguments)
        key = first.device, self._key(arguments), _library_settings()
        winner = self._winners.get(key) or self._choose(key, arguments)
        if winner == "kernel" or not self._compiles_per_shape:
            return winner == "library"
        if len(shapes := self._library_shapes.setdefault(key, set())) < MAX_LIBRARY_SHAPES:
            shapes.add(first.shape)
        return first.shape in shapes

    def _choose(self, key: tuple, arguments: Arguments) -> str:
        runs: trials.Runs = {
            "library": functools.partial(self.library, **arguments),
            "kernel": functools.partial(self.kernel, **arguments),
        }
        labels = list(runs)[:: 1 if self._library_by_default(arguments) else -1]
        trial = functools.partial(trials.check_and_time, runs, trials.Buffers())
        choice = choose("contests", f"{self.name} {key[1:]}", labels, key[0], trial)
        if choice.final:
            self._winners[key] = choice.label
        return choice.label
