"""Turns Ctrl-C and SIGTERM into a request to stop between two steps, where a run can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from stereo_accel.training.environment import Process

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_STEPS_BETWEEN_GPU_POLLS = 10  # asking the other processes makes the host wait for its GPU
_DUPLICATE_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that has already come from the terminal
_LOADER_GRACE_SECONDS = 25.0


class StopRequest:
    """Records a signal, so that it can be raised again once the run has been saved."""

    def __init__(self) -> None:
        self._signal, self._time = 0, 0.0
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            self._handlers = {number: signal.signal(number, self._record) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record(self, number: int, frame: object) -> None:
        if not self._signal:
            self._signal, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > _DUPLICATE_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step

    def requested(self, process: Process, done: int = 0) -> bool:
        """Whether to stop after `done` steps. Every process must ask, and all get one answer."""
        if process.count == 1:
            return bool(self._signal)
        if process.device.type == "cuda" and done % _STEPS_BETWEEN_GPU_POLLS:
            return False
        highest = torch.tensor(self._signal, device=process.device)
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        agreed = int(highest)
        self._signal = self._signal or agreed
        return bool(agreed)

    def reraise(self) -> None:
        """Raise `KeyboardInterrupt` or `SystemExit` if a signal came."""
        if not self._signal:
            return
        if callable(handler := self._handlers.get(self._signal)):
            handler(self._signal, None)
        raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + self._signal)


def delay_worker_exit(worker: int) -> None:
    """Loader workers get signals too. If one exited at once, PyTorch would raise mid-step."""

    def end_later(number: int, frame: object) -> None:
        timer = threading.Timer(_LOADER_GRACE_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, end_later)
