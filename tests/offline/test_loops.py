from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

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


def compiled_or_error(shared_start):
    signature = {"x": "*fp32", "count": "i32", "SHARED_START": "constexpr"}
    source = ASTSource(JITFunction(shifting), signature, {"SHARED_START": shared_start})
    try:
        with rejecting_dropped_variables():
            return triton.compile(source, GPUTarget("cuda", 89, 32)).asm["ttir"]
    except CompilationError as error:
        return str(error)


def test_a_dropped_variable_is_named_and_a_carried_one_compiles(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    # In a process of its own, as the interpreter leaves Triton's language patched.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        carried, dropped = pool.map(compiled_or_error, [False, True])
    assert "scf.for" in carried
    assert "assigns `above`" in dropped
