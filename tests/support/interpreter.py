"""Speeds Triton's interpreter up, for the tests."""

from dataclasses import replace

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
