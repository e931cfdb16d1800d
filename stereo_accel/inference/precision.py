"""Which precision a model runs in."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch

Precision = Literal["auto", "fp32", "fp16", "bf16"]

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

# PyTorch's TF32 flags are global, so the last block to exit, in any thread, restores them.
_lock, _restore, _open_blocks = threading.Lock(), ExitStack(), 0


def choose_precision(precision: Precision, device: torch.device) -> str:
    """`precision`, checked. "auto" is bf16 on a GPU that has it, and fp32 elsewhere."""
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
        return "bf16" if has_bf16 else "fp32"
    if precision not in DTYPES:
        raise ValueError(f"precision must be auto, {', '.join(DTYPES)}, got {precision!r}")
    return precision


@contextmanager
def true_float32(enabled: bool = True) -> Iterator[None]:
    """Keep a GPU from rounding float32 to TF32's 10 bits, as its convolutions do by default."""
    global _open_blocks
    if not enabled:
        yield
        return
    with _lock:
        if not _open_blocks:
            _turn_off_tf32()
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _restore.close()


def _turn_off_tf32() -> None:
    cudnn: Any = torch.backends.cudnn
    switches = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn]
    for switch in (*switches, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
        _restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    # The legacy flags must agree with `fp32_precision`, or reading them raises. If that raises
    # already, the program does not use them.
    with suppress(RuntimeError):
        _restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
    with suppress(RuntimeError):
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for switch in switches:
        switch.fp32_precision = "ieee"
