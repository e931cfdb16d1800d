"""Counts what the kernel path launches, moves, computes and keeps. It needs no GPU.

python -m benchmarks.count --match "NAFSSR-S|SLED"

The models run on fake tensors, which have shapes and no data, and launches are recorded instead of
made. A launch's bytes are those of its tensors, each taken once, or twice if it is updated in
place: no halo is read twice, and no cache keeps anything for the next launch.
"""

import argparse
import re
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import stereo_accel as sa
from benchmarks.case import OURS, PLAIN, Setting
from benchmarks.cases import CASES, modes
from benchmarks.entry import Entry
from stereo_accel.kernels.runtime import backend, card, launch

H100 = card.Card("H100", 90, 132)
NO_LAUNCH = re.compile(r"(new_)?empty.*|_unsafe_view|detach_?|lift_fresh|unsafe_(split|chunk).*")
WRITES_ONLY = re.compile(r"new_.*|.*_like")
OVERWRITES = ("copy_", "fill_", "zero_", "bernoulli_", "uniform_")
# What `torch.compile` leaves to cuDNN and cuBLAS, however well it fuses all the rest.
UNFUSED = re.compile(r"aten\.(convolution.*|(add|badd)?b?mm|_scaled_dot_product.*)")
NATIVE = ("cost_volume", "cost_volume_backward")


def _bytes(tensor: Tensor) -> int:
    """Without the repeats of an expanded tensor."""
    distinct = [size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step]
    return torch.Size(distinct).numel() * tensor.element_size()


def _in_cudnn_layout(result: Any, x: Tensor, weight: Tensor) -> Any:
    """cuDNN returns channels last if either operand is. On a CPU that depends on the processor."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    layout = last if last in map(suggest_memory_format, (x, weight)) else torch.contiguous_format
    return tree_map_only(
        Tensor, lambda t: torch.empty_like(t, memory_format=layout) if t.dim() > 1 else t, result
    )


class Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.live = self.peak = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def launch(self, name: str, read: Any, written: Any) -> None:
        self.launches[name] += 1
        for side in (read, written):
            tensors = {id(leaf): leaf for leaf in tree_leaves(side) if isinstance(leaf, Tensor)}
            self.bytes[name] += sum(map(_bytes, tensors.values()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.namespace == "stereo_accel" and name not in NATIVE:
            with self:  # run its real body, not its fake kernel, and watch that too
                return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        result = func(*args, **kwargs)
        if name.startswith("convolution"):
            result = _in_cudnn_layout(result, *args[name == "convolution_backward" :][:2])
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if func.is_view or func.namespace == "prim":
            return result
        if not NO_LAUNCH.fullmatch(name):
            sources = args[1:] if name in OVERWRITES else args
            sources = sources, {key: value for key, value in kwargs.items() if key != "out"}
            read = () if WRITES_ONLY.fullmatch(name) else sources
            self.launch(f"{func.namespace}.{name}", read, outputs)
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        for storage in (output.untyped_storage() for output in outputs):
            if storage not in self._known and all(storage is not other for other in given):
                self._known.add(storage)
                self._grow(storage.nbytes())
                weakref.finalize(storage, self._grow, -storage.nbytes())
        return result

    def _grow(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


@contextmanager
def _recording_launches(ledger: Ledger) -> Iterator[None]:
    def record(kernel: launch.TritonKernel, programs: int, arguments: Any) -> None:
        filled = {*kernel.writes, *kernel.sums}
        read = [value for name, value in arguments.items() if name not in filled]
        ledger.launch(kernel.name, read, [arguments[name] for name in (*filled, *kernel.updates)])

    with (
        mock.patch.object(launch.TritonKernel, "launch", record),
        mock.patch.object(card, "HOST", H100),
        mock.patch.object(backend, "device_obstacle", lambda device, dtype: None),
        mock.patch.object(backend, "_missing_compiler", lambda: None),
        mock.patch.object(backend, "interpreting", lambda: False),
        sa.backend("kernel"),
    ):
        yield


def count(setting: Setting, contestant: str = OURS) -> tuple[dict[str, Any], Ledger]:
    """A forward pass, or a forward and a backward pass without the optimiser."""
    entry, ledger, fake = (
        Entry(setting, contestant),
        Ledger(),
        FakeTensorMode(allow_non_fake_inputs=True),
    )
    if setting.case.group == "accelerated" and contestant == OURS:  # it swaps for real tensors only
        entry.prove(with_values=False)
    else:
        entry.inputs = [fake.from_tensor(x) for x in entry.inputs]
    with ExitStack() as stack:
        for context in (_recording_launches(ledger), fake, ledger):
            stack.enter_context(context)
        flops = stack.enter_context(FlopCounterMode(display=False))
        outputs = entry.forward()
        saved = ledger.live
        if entry.training:
            outputs = [output for output in outputs if output.requires_grad]
            leaves = [x for x in entry.inputs if x.requires_grad] + entry.parameters
            upstream = [torch.empty_like(output) for output in outputs]
            torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
    row = {
        "Case": setting.case.name
        + {OURS: "", PLAIN: " as published"}.get(contestant, " stock, uncompiled"),
        "BxHxW": str(setting.shape),
        "Pass": setting.mode,
        "Launches": ledger.launches.total(),
        "GB moved": ledger.bytes.total() / 1e9,
        "GFLOP": flops.get_total_flops() / 1e9,
        "Peak MiB": round(ledger.peak / 2**20),
        "Saved MiB": round(saved / 2**20) if entry.training else None,
    }
    return row, ledger


def stock_rows(setting: Setting) -> list[dict[str, Any]]:
    """Compiled stock PyTorch lies between these two."""
    row, ledger = count(setting, next(iter(setting.case.stock)))
    names = list(filter(UNFUSED.fullmatch, ledger.launches))
    least = {key: row[key] for key in ("BxHxW", "Pass")} | {
        "Case": f"{setting.case.name} stock, at least",
        "Launches": sum(ledger.launches[name] for name in names),
        "GB moved": sum(ledger.bytes[name] for name in names) / 1e9,
    }
    return [row, least]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--match", default="^model-", help="a pattern for the settings' names")
    parser.add_argument("--plain", action="store_true", help="count the eager float32 rival too")
    parser.add_argument("--stock", action="store_true", help="and bound the compiled rival")
    parser.add_argument("--launches", action="store_true", help="list each setting's launches")
    arguments = parser.parse_args()
    rows = []
    for case in CASES:
        for mode in modes(case):
            for shape in getattr(case, mode):
                setting = Setting(case, shape, mode, "bf16", True)
                if not re.search(arguments.match, str(setting)):
                    continue
                row, ledger = count(setting)
                rows.append(row)
                if arguments.launches:
                    lines = [
                        (k, ledger.launches[k], v / 1e6) for k, v in ledger.bytes.most_common()
                    ]
                    print(tabulate(lines, [str(setting), "Launches", "MB"], floatfmt=".1f"), "\n")
                # Rivals that clean up masks on the host need real tensors.
                if arguments.plain and case.stock and not case.stock_syncs:
                    rows.append(count(setting, PLAIN)[0])
                if arguments.stock and case.stock and not case.stock_syncs:
                    rows += stock_rows(setting)
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
