"""setuptools' build backend, which also asks for NVIDIA's compiler if the machine needs one."""

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

NVIDIA_COMPILER = "cuda-toolkit[nvcc,cudart,cccl]==13.0.*"
OLDEST_CUDA = 12
TOOLKITS = Path("/usr/local")


def find_nvcc() -> str | None:
    """The one that `CUDACXX` names, or else the machine's own, or else PyPI's."""
    if chosen := os.environ.get("CUDACXX"):
        return shutil.which(chosen)
    from_pypi = (shutil.which(Path(entry, "nvidia/cu13/bin/nvcc")) for entry in sys.path)
    return _own_nvcc() or next(filter(None, from_pypi), None)


def _own_nvcc() -> str | None:
    """The first that can build the extension. One whose code the driver can run comes first."""
    home = os.environ.get("CUDA_HOME")
    places = [home and f"{home}/bin/nvcc", "nvcc", TOOLKITS / "cuda/bin/nvcc"]
    places += sorted(TOOLKITS.glob("cuda-*/bin/nvcc"), reverse=True)
    found = [shutil.which(str(place)) for place in places if place]
    versions = {nvcc: _version_if_it_works(nvcc) for nvcc in found if nvcc}
    usable = [nvcc for nvcc, version in versions.items() if version >= OLDEST_CUDA]
    driver = _driver_version()
    return min(usable, key=lambda nvcc: 0 < driver < versions[nvcc], default=None)


def _version_if_it_works(nvcc: str) -> int:
    """Its CUDA's major version, or 0. An old nvcc refuses a newer C++ compiler."""
    try:
        banner = subprocess.check_output([nvcc, "--version"], text=True)
        preprocess = [nvcc, "-arch=sm_90", "-x", "cu", "-E", os.devnull]
        if host_compiler := os.environ.get("CUDAHOSTCXX"):
            preprocess += ["-ccbin", host_compiler]
        subprocess.run(preprocess, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return 0
    return int(release[1]) if (release := re.search(r"release (\d+)", banner)) else 0


def _driver_version() -> int:
    """The newest major version of CUDA that the driver runs, or 0 if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def missing_compiler() -> list[str]:
    """Nothing where NVIDIA has no wheel, or where it would have no host compiler to work with."""
    has_wheel = (
        sys.platform == "linux"
        and platform.machine() in ("x86_64", "aarch64")
        and platform.libc_ver()[0] == "glibc"
    )
    usable = has_wheel and shutil.which(os.environ.get("CXX") or "c++")
    return [NVIDIA_COMPILER] if usable and not os.environ.get("CUDACXX") and not _own_nvcc() else []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + missing_compiler()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + missing_compiler()
