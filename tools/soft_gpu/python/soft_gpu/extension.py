"""Builds the checkout's `csrc/` again, as plain PTX, so that the emulator can run it."""

import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path


def spec(name: str, package_path: Sequence[str]) -> ModuleSpec | None:
    sources = Path(package_path[0]).parent / "csrc"
    if not sources.is_dir():
        return None
    files = sorted(
        path for path in sources.iterdir() if path.suffix in (".cu", ".cuh", ".cpp", ".h")
    )
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files) + sys.version.encode())
    library = Path(os.environ["SOFT_GPU_BUILD"], f"extension-{digest.hexdigest()[:16]}.so")
    if not library.exists():
        _build([path for path in files if path.suffix in (".cu", ".cpp")], library)
    return importlib.util.spec_from_file_location(name, library)


def _build(files: list[Path], library: Path) -> None:
    import torch

    pybind11 = Path(torch.__file__).parent / "include"
    draft = library.with_suffix(f".{os.getpid()}")  # other processes may be building it too
    command = ["nvcc", "-std=c++17", "-shared", "-Xcompiler=-fPIC,-fno-strict-aliasing"]
    command += ["-cudart=none", "--no-compress", "-gencode=arch=compute_80,code=compute_80"]
    command += ["-lineinfo", f"-I{sysconfig.get_path('include')}", f"-I{pybind11}"]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run([*command, *files, "-o", draft], check=True, env=environment)
    draft.rename(library)
