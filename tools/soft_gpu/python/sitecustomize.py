"""Sets the soft GPU up in every Python that `run` starts, once that imports PyTorch."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class Finder:
    finding_torch = False

    def find_spec(self, name: str, path: Sequence[str], target: object = None) -> ModuleSpec | None:
        if name == "stereo_accel._C":
            from soft_gpu import extension

            return extension.spec(name, path)
        if name != "torch" or self.finding_torch:
            return None
        self.finding_torch = True
        spec = importlib.util.find_spec(name)
        self.finding_torch = False
        load = spec.loader.exec_module

        def load_and_emulate(torch: ModuleType) -> None:
            load(torch)
            torch.cuda._device_count_nvml = lambda: -1  # so that PyTorch asks the runtime instead
            torch.cuda._lazy_call(lambda: importlib.import_module("soft_gpu.pytorch").install())

        spec.loader.exec_module = load_and_emulate
        return spec


sys.meta_path.insert(0, Finder())
