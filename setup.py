"""Builds the CUDA extension with CMake and ninja. Everything else is in pyproject.toml.

The package works without the extension, so a missing or failing nvcc only warns, unless
STEREO_ACCEL_REQUIRE_CUDA=1.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()
REQUIRED = os.environ.get("STEREO_ACCEL_REQUIRE_CUDA") == "1"
find_nvcc = runpy.run_path(str(ROOT / "csrc" / "build_backend.py"))["find_nvcc"]


class CMakeBuild(build_ext):
    def run(self) -> None:
        # A failed rebuild must not leave the previous extension to be imported.
        for extension in self.extensions:
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).resolve()
        output.unlink(missing_ok=True)
        nvcc = find_nvcc()
        if nvcc is None:
            raise CompileError("nvcc was not found, so cost_volume will use its Triton kernel")
        import pybind11

        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": nvcc,
            "CMAKE_CUDA_FLAGS_RELEASE": "-DNDEBUG",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output.parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        # --fresh, because pip's isolated build tools are somewhere else every time.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", ROOT, "-B", self.build_temp]
        configure += [f"-D{name}={value}" for name, value in settings.items()]
        # PyPI's nvcc looks for its runtime in lib64, and ships it in lib.
        libraries = [str(Path(nvcc).parents[1] / "lib"), os.environ.get("LIBRARY_PATH")]
        environment = os.environ | {"LIBRARY_PATH": os.pathsep.join(filter(None, libraries))}
        try:
            subprocess.check_call(configure, env=environment)
            subprocess.check_call(["cmake", "--build", self.build_temp], env=environment)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


setup(
    ext_modules=[Extension("stereo_accel._C", sources=[], optional=not REQUIRED)],
    cmdclass={"build_ext": CMakeBuild},
)
