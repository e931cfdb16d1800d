"""The answer that every contestant must give before it is timed, and the work that it takes."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import stereo_accel as sa
from benchmarks.case import GPU, OURS, Setting
from benchmarks.entry import Entry

# The relative error that always passes. On a GPU, float32 means TF32.
TOLERANCE = {torch.float32: 1e-2 if GPU else 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
# Rivals round sums that we keep in float32, such as NAFSSR's residual stream.
RIVAL_ALLOWANCE = 4


class Truth(NamedTuple):
    results: list[Tensor]
    """The reference backend's, in float32."""
    rounding: float
    """How far the reference backend is from that in the setting's own dtype."""
    flops: int
    least_bytes: int
    """Inputs, weights and outputs, each moved once."""


def _cpu_attention_flops(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _results(entry: Entry) -> list[Tensor]:
    if not entry.whole_step:
        return entry.results()
    entry.function = torch.no_grad()(entry.function)  # a model's graph may not fit in float32
    return entry.results()


@functools.lru_cache(maxsize=1)
def truth(setting: Setting) -> Truth:
    with sa.backend("reference"):
        results = _results(Entry(setting._replace(dtype="fp32")))
        rounding = 0.0 if setting.dtype == "fp32" else _error(_results(Entry(setting)), results)
    entry = Entry(setting)
    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _cpu_attention_flops}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        outputs = entry.forward()
    size = sum(tensor.nbytes for tensor in (*entry.inputs, *entry.parameters, *outputs))
    if entry.training:  # by convention, so that recomputing does not count as useful work
        return Truth(results, rounding, 3 * counter.get_total_flops(), 2 * size)
    return Truth(results, rounding, counter.get_total_flops(), size)


def _error(results: list[Tensor], expected: list[Tensor]) -> float:
    errors = []
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.shape == wanted.shape, f"{actual.shape} should be {wanted.shape}"
        errors.append((actual.float() - wanted).norm() / wanted.norm().clamp(min=1e-30))
    return torch.stack(errors).max().item()  # unlike Python's max, this keeps a NaN


def checked_error(entry: Entry, setting: Setting, contestant: str) -> float:
    expected = truth(setting)
    error = _error(entry.results(), expected.results)
    allowed = max(TOLERANCE[entry.dtype], 3 * expected.rounding)
    allowed *= 1 if contestant == OURS else RIVAL_ALLOWANCE
    assert error <= allowed, f"{contestant} is off by {error:.3g}, with {allowed:.3g} allowed"
    return error
