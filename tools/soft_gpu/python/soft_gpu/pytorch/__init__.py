"""Gives PyTorch's own CUDA operators their values.

An operator's real CUDA host code runs first, with launches that do nothing. That gives the real
errors, dtypes and strides. Its CPU kernel then computes the values in the same memory: at once, or
at each replay of a graph.
"""

import warnings

import torch

from soft_gpu.pytorch.draws import follow_replays
from soft_gpu.pytorch.libraries import LIBRARY_CALLS
from soft_gpu.pytorch.memory import IDLE
from soft_gpu.pytorch.operators import copy, emulate

# These launch nothing, or only copy.
NATIVE = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "_local_scalar_dense"),
    *("is_set_to", "_reshape_alias", "as_strided", "view", "unfold", "view_as_real"),
    *("view_as_complex", "_fused_sdp_choice", "_efficientzerotensor"),
}


def install() -> None:
    follow_replays()
    replacements = LIBRARY_CALLS | {"copy_": copy}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding registered kernels
        for full_name in torch._C._dispatch_get_all_op_names():
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            replacement = None if overload else replacements.get(name)
            if IDLE:  # no values are needed, so only the calls of cuDNN are replaced
                wanted = replacement and not any(w in name for w in ("copy_", "flash", "efficient"))
            else:
                wanted = replacement or _launches_kernels(full_name, name)
            if wanted:
                emulate(getattr(getattr(torch.ops.aten, name), overload or "default"), replacement)


def _launches_kernels(full_name: str, name: str) -> bool:
    return (
        full_name.startswith("aten::")
        and name not in NATIVE
        and torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
    )
