"""A PyTorch that has dropped our private names costs speed, and nothing else."""

import importlib.util
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stereo_accel.kernels.runtime import private

# They are hidden from us alone, as PyTorch itself needs them.
WITHOUT = """
import pkgutil, sys, torch
hidden, resolve = sys.argv[1:], pkgutil.resolve_name
pkgutil.resolve_name = lambda name: resolve("torch:gone" if name in hidden else name)
import stereo_accel as sa
from stereo_accel.kernels.runtime import launch, private
from tests.support.parity import OperatorLog, randn, randomised
assert {*private.MISSING} == {*hidden}
launch.KNOWN_LAUNCHER = False

layer = randomised(sa.nn.ConvNorm2d(3, 4)).eval()
def results(x):
    out = sa.ops.soft_argmin(layer(x))
    with torch.no_grad():
        inferred = layer(x)
    return out, inferred, torch.autograd.grad(out.square().sum(), [*layer.parameters()])
for _ in range(3):
    with sa.backend("kernel"):
        ours = results(x := randn(1, 3, 2, 3))
    with sa.backend("reference"):
        torch.testing.assert_close(ours, results(x), atol=1e-2, rtol=1e-2)
with sa.backend("kernel"), OperatorLog() as log:
    results(x)
assert "soft_argmin" in log.names
"""


@pytest.fixture
def fallbacks(monkeypatch):
    """A second copy of `private`, which finds none of its names."""
    spec = importlib.util.spec_from_file_location("copy", private.__file__)
    with monkeypatch.context() as patch:
        patch.setattr(pkgutil, "resolve_name", lambda name: torch.gone)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_this_pytorch_still_has_them():
    assert [name for name in private.MISSING if torch.version.cuda or "cuda" not in name] == []
    module = torch.nn.Linear(1, 1)
    assert not (private.has_hooks(module) or private.has_global_hooks())
    assert private.uncompiled(torch.compile(module, backend="eager")) is module
    marked = torch.compiler.assume_constant_result(lambda: None)
    assert vars(marked).items() >= vars(private.constant_while_compiling(lambda: None)).items()


def test_the_fallbacks_give_the_same_values(fallbacks):
    def results(names):
        first, second = [torch.ones(2), torch.ones(3)], [torch.arange(2.0), torch.arange(3.0)]
        names.foreach_mul_(first, 3), names.foreach_add_(first, second)
        names.foreach_sub_(second, first), names.foreach_copy_(first[:1], second[:1])
        tree = {"a": (1, [2, 3]), "b": torch.ones(1, requires_grad=True)}
        needs = names.any_requires_grad(1, [tree["b"]]), names.any_requires_grad(first)
        return names.foreach_sub(first, second), names.tree_map(lambda x: 2 * x, tree), needs

    torch.testing.assert_close(results(fallbacks), results(private))


def test_the_fallbacks_take_no_shortcut(fallbacks):
    assert fallbacks.watched() and not fallbacks.CAN_RECORD
    assert fallbacks.has_hooks(torch.nn.ReLU()) and fallbacks.has_global_hooks()


@pytest.mark.gpu
@pytest.mark.parametrize("hooks_too", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_kernels_run_without_them_and_without_tritons_launcher(hooks_too, fallbacks):
    """Without PyTorch's tables of hooks no layer is fused, which would leave less to test."""
    hidden = [name for name in fallbacks.MISSING if hooks_too or not name.endswith("hooks")]
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", WITHOUT, *hidden], check=True, cwd=root)
