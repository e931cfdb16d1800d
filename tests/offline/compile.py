"""Compiles kernels for GPUs that are not there, and reports the resources that they need.

python -m tests.offline.compile attention --arch 86 90 --exhaustive --match fp32
"""

import argparse
import importlib
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import stereo_accel as sa
from stereo_accel.kernels.runtime import backend, card, launch, tuning
from tests.offline import loops, wgmma

SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
NO_SPILLS = (80, 89, 90)  # for the default tiles, in half precision
MOST_CANDIDATES = 4


class AbsentDriver:
    """As much of a Triton driver as compiling needs, so arguments specialise as on a GPU."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch  # Triton keeps a cache for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


@contextmanager
def compiling_for(arch, tile=0):
    """Turn every launch into a compilation; yields the distinct compiled kernels by hash."""
    compiled = {}

    def compile_only(kernel, programs, arguments):
        result = kernel.jit.warmup(grid=(programs,), **arguments)
        compiled[result.hash] = result

    triton.runtime.driver.set_active(AbsentDriver(arch))
    with (
        mock.patch.object(launch.TritonKernel, "launch", compile_only),
        mock.patch.object(card, "HOST", card.Card("absent", arch, 132)),
        mock.patch.object(backend, "device_obstacle", lambda device, dtype: None),
        sa.backend("kernel"),
        tuning.forced(tile),
        loops.rejecting_dropped_variables(),
    ):
        yield compiled


def inspect(kernel, arch):
    """Its registers, its spilled bytes, and the signs of a miscompiled tensor-core product."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
        miscompiled = wgmma.check(file.name) if arch == 90 and "wgmma" in kernel.asm["ptx"] else []
    return *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()), miscompiled


def failures_of(name, case, arch, tiles):
    """Prints a line for each kernel. Tuning passes over a later candidate that does not fit."""
    seen = set()
    for tile in range(tiles):
        with compiling_for(arch, tile) as compiled:
            case()
        if not compiled:
            yield f"{name} launched no kernel"
        for kernel in (compiled[key] for key in compiled if key not in seen):
            registers, spilled, miscompiled = inspect(kernel, arch)
            line = (
                f"sm_{arch:<3} {name:28} {kernel.name:26} tile {tile} "
                f"shared {kernel.metadata.shared:6} registers {registers:3} spilled {spilled}"
            )
            print(line, flush=True)
            half = re.search(r"\*(bf|fp)16", str(kernel.src.signature))
            if tile == 0 and kernel.metadata.shared > SHARED_MEMORY[arch]:
                yield f"too much shared memory: {line}"
            if tile == 0 and half and spilled and arch in NO_SPILLS:
                yield f"spills: {line}"
            if miscompiled:
                yield f"miscompiled ({miscompiled[0]}): {line}"
        seen |= compiled.keys()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", help="a module in tests/offline/cases")
    parser.add_argument("--arch", type=int, nargs="+", default=list(SHARED_MEMORY))
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument(
        "--candidates", type=int, nargs="*", help="every tile, on these architectures or on all"
    )
    parser.add_argument("--match", default="", help="only cases whose name matches this pattern")
    arguments = parser.parse_args()

    triton.knobs.cache.dir += "-checked"  # a kernel that was cached elsewhere has not been checked
    family = importlib.import_module(f"tests.offline.cases.{arguments.family}")
    cases = family.CASES | (family.MORE_CASES if arguments.exhaustive else {})
    thorough = arguments.arch if arguments.candidates == [] else arguments.candidates or []
    failures = [
        failure
        for name, case in cases.items()
        if re.search(arguments.match, name)
        for arch in arguments.arch
        for failure in failures_of(name, case, arch, MOST_CANDIDATES if arch in thorough else 1)
    ]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
