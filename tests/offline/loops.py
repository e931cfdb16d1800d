"""Rejects a loop that assigns a variable which Triton does not carry to the next iteration.

Triton carries a variable only if one dry run of the loop's body changes it. After
`a, b = zero, zero`, the body `a, b = b, new` leaves `a` unchanged in that run, so the compiled
`a` stays zero for ever. The interpreter gives Python's answer, and cannot show this.
"""

from contextlib import contextmanager
from unittest import mock

from triton.compiler import code_generator
from triton.compiler.code_generator import CodeGenerator


def _handles(value):
    if not code_generator._is_triton_value(value):
        return None
    return code_generator.flatten_values_to_ir([value])


@contextmanager
def rejecting_dropped_variables():
    """Only kernels that miss Triton's cache are looked at, so give it a folder of its own."""
    find_carries, visit = CodeGenerator._find_carries, CodeGenerator.visit_compound_statement
    not_carried = {}  # for each loop body whose real visit comes next

    def note(generator, loop, live, ignore=frozenset()):
        found = find_carries(generator, loop, live, ignore)
        skipped = {*found[0], *ignore}
        not_carried[id(loop.body)] = {k: v for k, v in live.items() if k not in skipped}
        return found

    def visit_and_compare(generator, body):
        before = not_carried.pop(id(body), {})
        visit(generator, body)
        for name, value in before.items():
            if _handles(value) != _handles(generator.lscope[name]):
                raise ValueError(
                    f"the loop assigns `{name}`, but Triton does not carry it to the next "
                    "iteration. Give it a starting value of its own."
                )

    with (
        mock.patch.object(CodeGenerator, "_find_carries", note),
        mock.patch.object(CodeGenerator, "visit_compound_statement", visit_and_compare),
    ):
        yield
