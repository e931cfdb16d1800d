"""Runs an ATen operator's CUDA host code, and then its CPU kernel."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

from soft_gpu.pytorch import draws, memory
from soft_gpu.pytorch.memory import CPU, HALVES, driver, on_gpu, submit, to_cpu, widen
from soft_gpu.pytorch.profiling import PRODUCTS, log_library_call

# These wait for the GPU, as their result's size or a Python value depends on the data.
SYNCHRONISING = {
    *("nonzero", "masked_select", "equal", "_unique", "_unique2", "unique_dim"),
    *("unique_consecutive", "bincount", "histc", "repeat_interleave", "_linalg_svd"),
    *("_linalg_eigh", "linalg_lstsq", "linalg_qr", "_linalg_solve_ex", "linalg_inv_ex"),
}

CpuKernel = Callable[[Sequence[Any], dict[str, Any]], Any]


class _Thread(threading.local):
    in_host_code = False


_thread, _registrations = _Thread(), torch.library.Library("aten", "IMPL")


def emulate(op: OpOverload, replacement: Callable[..., Any] | None = None) -> None:
    """A replacement is given a function that runs the host code, and then the arguments."""
    name, original = op.overloadpacket.__name__, torch.library.get_kernel(op, "CUDA")
    cpu_kernel, random = _cpu_kernel(op, name), torch.Tag.nondeterministic_seeded in op.tags

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.in_host_code:
            return _run_host_code(original, keys, op, args, kwargs)
        if replacement:
            result = replacement(
                lambda: _run_host_code(original, keys, op, args, kwargs), *args, **kwargs
            )
        elif _synchronises(name, args):
            result = _run_synchronously(name, cpu_kernel, args, kwargs)
        else:
            compute = draws.seeded(cpu_kernel, kwargs.get("generator")) if random else cpu_kernel
            result = _run_host_code(original, keys, op, args, kwargs)
            submit(compute, (args, kwargs), result)
        if (folder := os.environ.get("SOFT_GPU_PROFILE")) and not name.startswith("cudnn_"):
            log_library_call(folder, name, args, result)
        return result

    skip = eval_frame._FrameAction.SKIP  # torch.compile must not trace the emulator
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    _registrations.impl(op, kernel, "CUDA", with_keyset=True)


def copy(
    host_code: Callable[[], Any], to: Tensor, source: Any, non_blocking: bool = False
) -> Tensor:
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=to.dtype, device=CPU)
    if to.is_cuda and source.is_cuda:
        host_code()
    elif not (non_blocking and (source if to.is_cuda else to).is_pinned()):
        memory.refuse_during_capture("a copy to or from the host")
    if to.numel() and not memory.skipped_when_sampling(to):
        with memory.without_modes():
            pair = memory.alias(to), memory.alias(source)
        submit(lambda: pair[0].copy_(pair[1]), ())
    return to


def _wrap_numbers(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    """The dispatcher hands Python a plain number where the operator takes a scalar tensor."""
    first = next((each for each in args if isinstance(each, Tensor)), None)

    def wrap(value: Any, declared: Any) -> Any:
        if not (isinstance(value, int | float) and isinstance(declared.type, torch.TensorType)):
            return value
        dtype = torch.float32 if first is None else torch.result_type(first, value)
        return torch.tensor(value, dtype=dtype, device=CPU)  # which may overflow to infinity

    return list(map(wrap, args, op._schema.arguments))


def _run_host_code(original: Any, keys: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
    with torch._C._DisableTorchDispatch():
        args = _wrap_numbers(op, args)
    if _thread.in_host_code:
        return original.call_boxed(keys, *args, **kwargs)
    _thread.in_host_code = True
    driver.soft_gpu_in_pytorch(1)
    try:
        return original.call_boxed(keys, *args, **kwargs)
    finally:
        _thread.in_host_code = False
        driver.soft_gpu_in_pytorch(0)


def _cpu_kernel(op: OpOverload, name: str) -> CpuKernel:
    def compute(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in PRODUCTS:
            return _product(name, args, kwargs)
        if name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float
            args = [args[0].float(), args[1], False]
        if not torch._C._should_allow_numbers_as_tensors(name):
            args = _wrap_numbers(op, args)
        try:
            return op(*args, **kwargs)
        except (RuntimeError, NotImplementedError):  # the CPU lacks this mixture of dtypes
            return _in_float32(op, args, kwargs)

    return compute


def _product(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    precision = torch._C._get_fp32_precision_getter("cuda", "matmul")
    count = sum(isinstance(each, Tensor) for each in args)
    operands = [
        memory.tensor_core_operand(x, precision) if count - 2 <= index < count else widen(x)
        for index, x in enumerate(args)
        if not isinstance(x, torch.dtype)
    ]
    options = {key: value for key, value in kwargs.items() if key != "out"}
    return getattr(torch.ops.aten, name)(*operands, **options)


def _in_float32(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def convert(x: Any) -> Any:
        return torch.float32 if isinstance(x, torch.dtype) and x in HALVES else widen(x)

    wide_args, wide_kwargs = tree_map(convert, (args, kwargs))
    result = op(*wide_args, **wide_kwargs)
    for given, declared, changed in zip(args, op._schema.arguments, wide_args, strict=False):
        if declared.alias_info or "running" in declared.name:  # written in place
            for old, new in zip(tree_leaves(given), tree_leaves(changed), strict=True):
                if old is not new:
                    old.copy_(new)
    return result


def _synchronises(name: str, args: Sequence[Any]) -> bool:
    if name not in ("index", "_index_put_impl_"):
        return name in SYNCHRONISING
    masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
    if name != "index" and len(masks) == 1 and isinstance(args[2], Tensor):
        return not (args[2].is_cpu and args[2].numel() == 1)  # else it is a masked fill
    return bool(masks)


def _run_synchronously(name: str, cpu_kernel: CpuKernel, args: Any, kwargs: Any) -> Any:
    memory.refuse_during_capture(name)
    first, *others = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
    if first.is_cpu or (name == "equal" and first.device != others[0].device):
        raise RuntimeError(f"Expected all tensors to be on the same device ({name})")
    options = {key: value for key, value in kwargs.items() if not on_gpu(value)}
    with memory.without_modes():
        result = cpu_kernel(to_cpu(args), to_cpu(options))
    if outputs := list(filter(on_gpu, kwargs.values())):
        pairs = zip(outputs, tree_leaves(result), strict=False)
        filled = [output.resize_(value.shape).copy_(value) for output, value in pairs]
        return filled[0] if len(filled) == 1 else tuple(filled)
    if name.endswith("_"):
        return args[0]
    return tree_map(lambda value: memory.to_gpu(value, first.device), result)
