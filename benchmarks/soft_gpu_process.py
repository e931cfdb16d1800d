"""Restarts the running command on the soft GPU."""

import os
import sys
from pathlib import Path

RUN = Path(__file__).resolve().parents[1] / "tools" / "soft_gpu" / "run"


def enter(**settings: str) -> None:
    """Returns once this process is on a soft GPU with these settings, and an H100's memory."""
    settings["SOFT_GPU_MIB"] = "80000"
    if "SOFT_GPU_REAL_PTXAS" not in os.environ or not settings.items() <= os.environ.items():
        os.execve(RUN, [RUN, sys.executable, *sys.orig_argv[1:]], os.environ | settings)
