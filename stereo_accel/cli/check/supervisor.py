"""Starts workers, and goes on past a check that crashes or hangs."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

WORKER = [sys.executable, "-m", "stereo_accel.cli.check.worker"]
SILENCE = 300  # seconds without output, after which a worker counts as hung

Report = dict[str, Any]


def supervised(
    names: Sequence[str], arguments: Sequence[str], tuned: list[Any]
) -> Iterator[tuple[str, Report]]:
    """Each check's report, in order. `tuned` receives the choices that tuning makes."""
    pending = list(names)
    while pending:
        # These workers tune with a short time limit, so keep them out of the user's cache.
        with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
            worker = subprocess.Popen(
                [*WORKER, *arguments, *pending],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"STEREO_ACCEL_CACHE": cache},
            )
            state: Report = {}
            try:
                for message in _messages(worker):
                    state |= message
                    tuned[:] = message.get("tuning", tuned)
                    if "finished" in message:
                        yield pending.pop(0), message["finished"]
                        state = {}
                worker.wait(SILENCE)
            finally:
                worker.kill()
            if pending:
                log.seek(0)
                yield pending.pop(0), _crash(state, worker.wait(), log.read())


def _messages(worker: subprocess.Popen) -> Iterator[Report]:
    assert worker.stdout is not None
    with worker.stdout:
        while True:
            watchdog = threading.Timer(SILENCE, worker.kill)
            watchdog.daemon = True
            watchdog.start()
            line = worker.stdout.readline()
            watchdog.cancel()
            if not line:
                return
            if line.startswith('{"'):  # libraries print here too
                yield json.loads(line)


def _crash(state: Report, status: int, log: str) -> Report:
    cause = state.get("error") or f"the process hung or died, with status {status}"
    where = f" in {state['kernel']}" if state.get("kernel") else ""
    # The report is meant to be shared, and a home folder holds its owner's name.
    texts = {"why": f"crashed{where}: {cause}", "log": log[-4000:]}
    return {"status": "crashed"} | {k: v.replace(f"{Path.home()}/", "~/") for k, v in texts.items()}
