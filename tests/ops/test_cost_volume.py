"""Without a GPU, the CUDA kernels' own thread functions run on the host, in all three dtypes."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import stereo_accel as sa
from stereo_accel.kernels.disparity.cost_volume import extension, op
from stereo_accel.kernels.runtime import backend
from stereo_accel.kernels.runtime.backend import KERNEL_DTYPES
from stereo_accel.ops._cost_volume import cuda_obstacle
from tests.support.parity import (
    DEVICE,
    OperatorLog,
    assert_matches_reference,
    outputs_and_gradients,
    randn,
)

KINDS = ("concat", "difference", "correlation")  # a cosine is a correlation to the kernels
RAN = ["cost_volume", "cost_volume_backward"]
REQUIRED = os.environ.get("STEREO_ACCEL_REQUIRE_CUDA") == "1"
needs_extension = pytest.mark.skipif(
    bool(extension.build_obstacle()) and not REQUIRED, reason=str(extension.build_obstacle())
)


def volume_of(levels, kind, groups=1, mask_left=True):
    groups = groups if kind in ("correlation", "cosine") else 1
    return partial(
        sa.ops.cost_volume, disparities=levels, kind=kind, groups=groups, mask_left=mask_left
    )


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("mask_left", [True, False])
@pytest.mark.parametrize("kind", [*KINDS, "cosine"])
def test_reference_follows_the_definition_pixel_by_pixel(kind, mask_left, recorded):
    left, right, levels = torch.randn(2, 4, 2, 5), torch.randn(2, 4, 2, 5), range(-6, 7, 2)
    volume = volume_of(levels, kind, 2, mask_left)(left.requires_grad_(recorded), right)
    for level, d in enumerate(levels):
        for x in range(5):
            inside = 0 <= x - d < 5
            a = left[..., x] * (inside or not mask_left)
            b = right[..., x - d] if inside else torch.zeros_like(a)
            expected = {
                "concat": torch.cat([a, b], 1),
                "difference": a - b,
                "correlation": (a * b).view(2, 2, 2, 2).mean(2),
                "cosine": torch.cosine_similarity(a.view(2, 2, 2, 2), b.view(2, 2, 2, 2), dim=2),
            }[kind]
            torch.testing.assert_close(volume[:, :, level, :, x], expected)


@needs_extension
@pytest.mark.parametrize("lanes", [8, 4, 1])
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kernel_matches_the_reference(kind, dtype, last, lanes):
    # Three packs to a group and to a row, and levels that end partway through a tile.
    views = [randn(2, 9 * lanes, 2, 3 * lanes, dtype=dtype, channels_last=last) for _ in range(2)]
    for mask_left in (True, False):
        function = volume_of(range(-lanes, 19), kind, 3, mask_left)
        assert_matches_reference(function, *views, ran=RAN)


@needs_extension
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("last", [True, False])
def test_a_cosine_volume_runs_the_kernel_and_survives_zero_features(last, dtype):
    left, right = (randn(2, 24, 2, 12, dtype=dtype, channels_last=last) for _ in range(2))
    assert_matches_reference(volume_of(9, "cosine", 3), left, right, ran=RAN)
    assert volume_of(9, "cosine", 3)(0 * left, right).count_nonzero() == 0


@needs_extension
@settings(max_examples=150)
@given(
    kind=st.sampled_from(KINDS),
    dtype=st.sampled_from(KERNEL_DTYPES),
    batch=st.integers(0, 2),
    groups=st.integers(1, 3),
    group_size=st.sampled_from([1, 3, 4, 8, 12, 16]),
    width=st.sampled_from([1, 2, 4, 7, 8, 12, 24]),
    start=st.sampled_from([0, -8, 8, -4, 3, -30, 30]),
    step=st.sampled_from([1, 1, -1, 2, -3]),
    count=st.integers(1, 35),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_shape_range_and_mix_of_layouts(
    kind, dtype, batch, groups, group_size, width, start, step, count, flags
):
    shape = (batch, groups * group_size, 2, width)
    views = [randn(*shape, dtype=dtype, channels_last=last) for last in flags[:2]]
    function = volume_of(range(start, start + step * count, step), kind, groups, flags[2])
    assert_matches_reference(function, *views, ran=RAN)


@needs_extension
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("last", [True, False])
def test_unaligned_and_cropped_views_and_an_expanded_gradient(kind, last):
    def function(storage, wide):
        left = storage[1:].view(1, 2, 8, 8).movedim(-1, 1) if last else storage[1:].view(1, 8, 2, 8)
        return volume_of(5, kind)(left, wide[..., ::2]).sum(2)

    assert_matches_reference(function, randn(129), randn(1, 8, 2, 16), ran=RAN)


@pytest.mark.parametrize("backend", ["reference", pytest.param("kernel", marks=needs_extension)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("kind", KINDS)
def test_layout_is_kept_and_infinities_stay_out_of_masked_cells(kind, layout, backend):
    left = torch.full((1, 8, 2, 8), torch.inf, device=DEVICE).contiguous(memory_format=layout)
    with sa.backend(backend):
        volume = volume_of(range(8, 12), kind, 2)(left, left)
    assert volume.count_nonzero() == 0
    assert volume.stride(1 if layout == torch.channels_last else -1) == 1


@needs_extension
@pytest.mark.parametrize("kind", KINDS)
def test_registration_compiling_and_flops(kind):
    left, right = (randn(1, 8, 2, 8).requires_grad_() for _ in range(2))
    torch.library.opcheck(op.cost_volume.registered, (left, right, -1, 1, 4, kind, 1, True))
    module = sa.nn.CostVolume(range(-1, 3), kind=kind)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    with sa.backend("kernel"):
        with FlopCounterMode(display=False) as counter:
            module(left, right).sum().backward()
        torch.testing.assert_close(compiled(left, right), module(left, right))
    assert counter.get_total_flops() == (6 * left.numel() * 4 if kind == "correlation" else 0)


def test_autocast_sets_the_dtype():
    with torch.autocast(DEVICE, torch.bfloat16):
        volume = sa.ops.cost_volume(randn(1, 2, 2, 4), randn(1, 2, 2, 4).bfloat16(), 2)
    assert volume.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"right": torch.zeros(1, 6, 2, 5)}, r"left and right differ in size.*\[1, 6, 2, 5\]"),
        ({"right": torch.zeros(1, 6, 2, 4).half()}, "differ in dtype.*float16"),
        ({"right": torch.zeros(1, 6, 2, 4, device="meta")}, "different devices: cpu and meta"),
        ({"disparities": range(3, 3)}, r"disparities must not be empty, got range\(3, 3\)"),
        ({"kind": "sum"}, "kind must be one of .* got 'sum'"),
        ({"kind": "correlation", "groups": 4}, r"groups \(4\) must divide the channels \(6\)"),
        ({"groups": 2}, r"groups \(2\) applies to kind 'correlation'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    view = torch.zeros(1, 6, 2, 4)
    with pytest.raises((ValueError, TypeError), match=message):
        sa.ops.cost_volume(**{"left": view, "right": view, "disparities": 2} | changes)


def not_built():
    raise ModuleNotFoundError


@pytest.mark.parametrize(
    ("loader", "message"),
    [(not_built, "was not built"), (lambda: SimpleNamespace(INTERFACE_VERSION=0), "interface 0")],
)
def test_a_missing_or_stale_extension_is_explained(monkeypatch, loader, message):
    monkeypatch.setattr(extension, "extension", loader)
    monkeypatch.setattr(extension, "build_obstacle", extension.build_obstacle.__wrapped__)
    monkeypatch.setattr(backend, "_usable", set())  # what earlier calls on a GPU have found
    assert message in cuda_obstacle(torch.device(DEVICE), torch.float32)
    with sa.backend("kernel"), pytest.raises(RuntimeError, match=f"{message}.*nvcc"):
        sa.ops.cost_volume(randn(1, 2, 2, 4), randn(1, 2, 2, 4), 2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options", [{}, {"kind": "difference", "mask_left": False}, {"kind": "cosine", "groups": 2}]
)
def test_a_driver_too_old_for_the_extension_gets_tritons_kernel(options, monkeypatch):
    monkeypatch.setattr(extension, "_driver_obstacle", lambda device: "the driver is too old")
    volume = partial(sa.ops.cost_volume, disparities=range(8, -4, -3), **options)
    views = [randn(2, 4, 2, 7) for _ in range(2)]
    with OperatorLog() as log:
        actual = outputs_and_gradients(volume, views)
    assert log.names[0] == "sampled_volume"
    with sa.backend("reference"):
        torch.testing.assert_close(actual, outputs_and_gradients(volume, views))


@needs_extension
@pytest.mark.skipif(not REQUIRED or "CUDAARCHS" in os.environ, reason="checks CI's full build")
def test_the_extension_is_compiled_for_every_supported_gpu():
    assert set(extension.extension().ARCHITECTURES) >= {80, 90, 120}  # 86 and 89 run 80's code


@pytest.mark.gpu
@needs_extension
@pytest.mark.parametrize("last", [True, False])
def test_a_volume_past_two_to_the_31_elements(last):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    views = [randn(1, 32, 520, 1024, dtype=torch.float16, channels_last=last) for _ in range(2)]
    strips = [view[:, :, -1:].clone().requires_grad_() for view in views]
    with sa.backend("kernel"):
        volume = sa.ops.cost_volume(*(view.requires_grad_() for view in views), 64)
    with sa.backend("reference"):
        strip = sa.ops.cost_volume(*strips, 64)
    assert volume.numel() > 2**31
    assert torch.equal(volume[:, :, :, -1:], strip)
    gradients = torch.autograd.grad(volume, views, volume.detach())
    expected = torch.autograd.grad(strip, strips, strip.detach())
    torch.testing.assert_close([g[:, :, -1:] for g in gradients], list(expected))


@pytest.mark.gpu
@needs_extension
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_finds_nothing():
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    ours = ["--kernel-name", "kns=cost_volume"]
    tests = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "every_kernel or unaligned"]
    result = subprocess.run(
        sanitizer + ours + tests,
        cwd=Path(__file__).parents[2],
        # PyTorch's allocator would hide an overrun inside one of its large blocks.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
