import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError
from triton.runtime import JITFunction

from tests.offline.loops import rejecting_dropped_variables


def shifting(x, count, SHARED_START: tl.constexpr):
    above = tl.load(x + tl.arange(0, 16))
    level = above if SHARED_START else tl.load(x + 16 + tl.arange(0, 16))
    for row in range(count):
        above, level = level, tl.load(x + 16 * row + tl.arange(0, 16))
    tl.store(x + tl.arange(0, 16), above + level)


def test_a_dropped_variable_is_named_and_a_carried_one_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")

    def compile_with(shared_start):
        signature = {"x": "*fp32", "count": "i32", "SHARED_START": "constexpr"}
        source = ASTSource(JITFunction(shifting), signature, {"SHARED_START": shared_start})
        with rejecting_dropped_variables():
            return triton.compile(source, GPUTarget("cuda", 89, 32))

    assert "scf.for" in compile_with(False).asm["ttir"]
    with pytest.raises(CompilationError, match="assigns `above`"):
        compile_with(True)
