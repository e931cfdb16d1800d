"""Makes Triton's interpreter several times faster on kernels that are built from small functions."""

from triton.runtime import interpreter


def patch_the_language_once_per_function():
    """Each call of a `@triton.jit` function rescans all of `triton.language` for things to patch.

    A launch has patched what its kernel uses, so only a function's first call can find anything.
    """
    first_call, seen = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn in seen:
            return function.rewrite()(*args, **kwargs)
        seen.add(function.fn)
        return first_call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
