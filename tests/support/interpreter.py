"""Changes to Triton's interpreter, for the tests."""

from dataclasses import replace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def speed_up_the_interpreter():
    """Take out work that checks nothing."""
    # Every integer operation is repeated in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # Every call of a `@triton.jit` function scans `triton.language` for things to patch. A launch
    # has patched what its kernel uses, so only a function's first call can find anything.
    first_call, seen = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn in seen:
            return function.rewrite()(*args, **kwargs)
        seen.add(function.fn)
        return first_call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call


def teach_the_interpreter_bfloat16():
    """It holds bfloat16 as integers, adds and multiplies them as such, and rounds towards 0."""
    from ml_dtypes import bfloat16

    numpy_dtype, builder = interpreter._get_np_dtype, interpreter.InterpreterBuilder

    def with_bfloat16(dtype):
        return np.dtype(bfloat16) if dtype.scalar == tl.bfloat16 else numpy_dtype(dtype)

    def cast(self, source, dtype):
        return interpreter.TensorHandle(source.data.astype(with_bfloat16(dtype)), dtype.scalar)

    interpreter._get_np_dtype, builder.cast_impl = with_bfloat16, cast
    builder.get_bf16 = lambda self, value: cast(self, self.get_fp32(value), tl.bfloat16)
