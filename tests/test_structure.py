"""The shape of the package: which way imports point, and what it takes from PyTorch."""

import ast
import graphlib
import importlib
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from torch.utils import flop_counter

import stereo_accel as sa
from stereo_accel.kernels.runtime import private

ROOT = Path(sa.__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "stereo_accel").rglob("*.py")
}
LAYERS = ["kernels", "ops", "nn", "models", "training", "cli"]


def imports(module):
    """The package's modules that it names, at the top or inside a function."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else node.module for name in inner}
    return found & SOURCES.keys()


def test_imports_point_one_way_and_form_no_cycle():
    graph = {module: imports(module) for module in SOURCES}
    graphlib.TopologicalSorter(graph).prepare()
    rank = {f"stereo_accel.{layer}": index for index, layer in enumerate(LAYERS)}
    for module, imported in graph.items():
        own, *others = (rank.get(".".join(name.split(".")[:2])) for name in (module, *imported))
        assert own is None or all(other is None or other <= own for other in others), module


def test_importing_loads_only_the_kernels_modules_and_models():
    script = "import sys, stereo_accel; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name.split(".")[1] for name in loaded if name.startswith("stereo_accel.")}
    assert ours - {"_C"} == {"kernels", "ops", "nn", "models"}
    assert not {"PIL", "imagecodecs", "matplotlib", "safetensors", "scipy", "skimage"} & {*loaded}
    assert all(getattr(sa, name) for name in sa.__all__)


def test_no_function_shadows_its_module_and_ops_holds_only_what_is_public():
    for module in SOURCES:
        parent, _, name = module.rpartition(".")
        if parent and name != "__main__":
            found = getattr(importlib.import_module(parent), name, None)
            assert found is None or isinstance(found, ModuleType), module
    assert sorted(name for name in vars(sa.ops) if name[0] != "_") == sorted(sa.ops.__all__)


def test_private_pytorch_names_are_in_one_file():
    pattern = re.compile(
        r"\btorch(\.\w+)*\._[A-Za-z]|from torch[\w.]* import _"
        r"|[.\"']_(modules|parameters|buffers|orig_mod|version|(for|back)ward_\w*hooks)\b"
    )
    using = [name for name, path in SOURCES.items() if pattern.search(path.read_text())]
    assert using == [private.__name__]


def test_importing_changes_none_of_pytorchs_flop_formulas():
    ours = [
        str(operator)
        for operator, formula in flop_counter.flop_registry.items()
        if getattr(formula, "__module__", "").startswith("stereo_accel")
    ]
    assert ours
    assert all(name.startswith("stereo_accel.") for name in ours)
