"""Computes on the CPU in the emulated GPU's memory, at once or as a node of a CUDA graph."""

import ctypes
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

driver = ctypes.CDLL("libcuda.so.1")
IDLE = os.environ.get("SOFT_GPU_IDLE") == "1"
SAMPLING = "SOFT_GPU_SAMPLE" in os.environ
CPU, HALVES = torch.device("cpu"), (torch.float16, torch.bfloat16)
ILLEGAL_ADDRESS, LAUNCH_FAILURE = 700, 719  # CUDA's error numbers

# Each captured operator, and the addresses that must still be allocated when it is replayed.
graph_nodes: list[tuple[Callable[[], None], list[int]]] = []


def on_gpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cuda


def skipped_when_sampling(x: Any) -> bool:
    """An estimate needs no values, but small tensors may steer the host."""
    return SAMPLING and on_gpu(x) and x.numel() > 1 << 16


def alias(x: Tensor) -> Tensor:
    """The same memory as a CPU tensor. Like a kernel's pointer, it does not keep that alive."""
    address, size = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, CPU, size)
    empty = torch.empty(0, dtype=x.dtype, device=CPU)
    return empty.set_(storage, x.storage_offset(), x.shape, x.stride())


def to_cpu(x: Any) -> Any:
    """An operator's argument, as its CPU kernel takes it."""
    if isinstance(x, Tensor):
        return alias(x) if x.is_cuda else x.clone()
    if isinstance(x, list | tuple):
        return [to_cpu(each) for each in x]
    if isinstance(x, dict):
        return {key: to_cpu(each) for key, each in x.items()}
    if isinstance(x, torch.Generator):
        return None
    return CPU if isinstance(x, torch.device) else x


def to_gpu(x: Any, device: torch.device) -> Any:
    if not isinstance(x, Tensor):
        return x
    result = torch.empty_like(x, device=device)
    with without_modes():
        alias(result).copy_(x)
    return result


def widen(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.dtype in HALVES else x


def tensor_core_operand(x: Tensor, precision: str) -> Tensor:
    """In float32, and rounded to TF32 if PyTorch's switch allows that."""
    if x.dtype != torch.float32 or precision != "tf32":
        return widen(x)
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@contextmanager
def without_modes() -> Iterator[None]:
    """Hides the emulator's own work from autograd, autocast and the program's modes."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(),
        torch._C._DisableAutocast(),
    ):
        yield


def capturing() -> bool:
    stream = torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())
    return bool(driver.soft_gpu_capturing(ctypes.c_void_p(stream)))


def refuse_during_capture(name: str) -> None:
    if capturing():
        driver.soft_gpu_spoil_capture()
        raise RuntimeError(
            "CUDA error: operation not permitted when stream is capturing "
            f"({name} waits for the GPU)"
        )


def submit(compute: Callable[..., Any], inputs: Any, outputs: Any = ()) -> None:
    """Has `compute(*inputs)` fill `outputs`, now or at each replay."""
    if IDLE or (SAMPLING and any(map(skipped_when_sampling, tree_leaves((inputs, outputs))))):
        return
    with without_modes():
        inputs = to_cpu(inputs)
        outputs = [alias(x) if isinstance(x, Tensor) else None for x in tree_leaves(outputs)]

    def node() -> None:
        with without_modes():
            for output, value in zip(outputs, tree_leaves(compute(*inputs)), strict=False):
                if output is None or value is None or output.numel() != value.numel():
                    continue
                overlap = (
                    value.data_ptr() == output.data_ptr() and value.stride() != output.stride()
                )
                value = value.reshape(output.shape)
                output.copy_(value.clone() if overlap else value)

    if not capturing():
        return node()
    addresses = [x.data_ptr() for x in tree_leaves((inputs, outputs)) if isinstance(x, Tensor)]
    graph_nodes.append((node, list(filter(_is_allocated, addresses))))
    driver.soft_gpu_capture_host_node(ctypes.c_long(len(graph_nodes) - 1))


def _is_allocated(address: int) -> bool:
    return bool(driver.soft_gpu_holds(ctypes.c_uint64(address)))


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long)
def _replay(index: int) -> int:
    node, addresses = graph_nodes[index]
    if not all(map(_is_allocated, addresses)):
        return ILLEGAL_ADDRESS
    try:
        node()
    except Exception:
        traceback.print_exc()
        return LAUNCH_FAILURE
    return 0


driver.soft_gpu_set_host_node(_replay)
