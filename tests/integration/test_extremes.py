"""Sizes and values at the edges, for every operator and module."""

import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stereo_accel as sa
from stereo_accel.kernels.attention.match_statistics import reference as statistics_reference
from stereo_accel.kernels.attention.softmax import reference as attention_reference
from stereo_accel.kernels.runtime import launch
from stereo_accel.kernels.runtime.launch import TritonKernel
from stereo_accel.nn.bilevel import AttentionBlock
from tests.integration.subjects import Subject, assert_close
from tests.support.parity import DEVICE, GPU, randomised, relative_error


@pytest.mark.parametrize("size", [(0, 2, 3), (1, 2, 1)], ids=["empty batch", "width 1"])
def test_the_smallest_sizes(subject, size):
    inputs = subject.inputs(*size)
    with subject.kernels():
        assert_close(subject.results(inputs), subject.expected(inputs))


def test_black_images_with_strides_of_zero(subject):
    inputs = [torch.zeros((), device=DEVICE).expand(x.shape) for x in subject.inputs(height=1)]
    with subject.kernels():
        actual = subject.results(inputs)
    # LayerNorm multiplies the gradient at a constant pixel by 1000, and its rounding with it.
    expected = subject.expected(inputs)
    scale = max(tensor.abs().max().item() for tensor in expected)
    torch.testing.assert_close(actual, expected, atol=1e-4 * scale, rtol=1e-3)


def test_outputs_keep_the_layout_of_their_inputs(subject):
    for channels_last in (False, True):
        with subject.kernels(), torch.no_grad():
            outputs = subject.module(*subject.inputs(channels_last=channels_last))
        for output in outputs:
            if output.dim() >= 4 and subject.name != "correlation_lookup":  # it has no features
                assert (output.movedim(1, -1) if channels_last else output).is_contiguous()


def test_a_new_image_size_compiles_nothing(subject, monkeypatch):
    if subject.name == "CostVolume":
        pytest.skip("compiled when it is installed")

    def record(kernel, programs, arguments):
        """What Triton specialises on: constants, and whether other values divide by 16 or are 1."""
        parameters = inspect.signature(kernel.jit.fn).parameters
        key = [kernel.name]
        for name, argument in arguments.items():
            constant = name not in parameters or "constexpr" in str(parameters[name].annotation)
            for value in tree_leaves(argument):
                if constant or value is None:
                    key.append(value)
                elif name not in kernel.unspecialised and not isinstance(value, float):
                    number = value.data_ptr() if torch.is_tensor(value) else value
                    key.append((number % 16 == 0, number == 1))
        variants[-1].add(tuple(key))

    monkeypatch.setattr(launch, "DIRECT", False)
    monkeypatch.setattr(TritonKernel, "launch", record)
    monkeypatch.setenv("STEREO_ACCEL_REPLAY", "0")
    variants = []
    for size in ((2, 16, 32), (1, 7, 13), (3, 33, 200)):
        variants.append(set())
        with subject.kernels():
            subject.results(subject.inputs(*size))
    assert variants[0]
    assert variants[0] == variants[1] == variants[2]


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [
            t.untyped_storage().nbytes() // t.itemsize
            for t in tree_leaves(result)
            if torch.is_tensor(t)
        ]
        self.elements = max([self.elements, *sizes])
        return result


def test_the_references_memory_grows_with_the_image_not_its_width_squared(subject, monkeypatch):
    monkeypatch.setattr(attention_reference, "MASKED_QUERIES", 32)
    monkeypatch.setattr(statistics_reference, "CHUNK_SCORES", 2**17)
    peaks = []
    for width in (128, 256):
        with LargestTensor() as largest:
            subject.expected(subject.inputs(1, 8, width))
        peaks.append(largest.elements)
    assert peaks[1] < 2.5 * peaks[0]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("size", [(1, 70_000, 4), (70_000, 2, 2)], ids=["rows", "batch"])
def test_more_rows_and_patches_than_a_grid_dimension_holds(subject, size):
    inputs = subject.inputs(*size)
    with subject.kernels():
        actual = subject.results(inputs)
    subject.module.cpu()
    for ours, expected in zip(actual, subject.expected([x.cpu() for x in inputs]), strict=True):
        assert relative_error(ours.cpu(), expected) < 1e-2 or expected.abs().max() < 1e-2


@pytest.mark.parametrize(
    "build",
    [
        lambda: lambda x: sa.ops.stereo_attention(x, x, x, x)[1],
        lambda: lambda x: sa.ops.patch_attention(x, x, x, patch=4),
        lambda: randomised(AttentionBlock(16, patch=4, cross=False)).half(),
        lambda: randomised(sa.nn.NAFBlock(16, pool_window=(2, 2))).half(),
    ],
    ids=["rows", "patches", "attention block", "NAFBlock"],
)
@pytest.mark.unchecked
def test_the_last_image_of_a_batch_past_two_to_the_31_elements(build, monkeypatch):
    if GPU and torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free memory")
    function, last = build(), Subject("SCAM").inputs(1, 4, 8)[0].repeat(1, 2, 1, 1).half()
    if not GPU:
        # Only each launch's last programs run, and memory that they do not touch is never mapped.
        from triton.runtime.interpreter import interpreter_builder as builder

        real_launch, set_index = TritonKernel.launch, builder.set_grid_idx

        def launch_the_end(kernel, programs, arguments):
            def shifted(x, y, z):
                builder.set_grid_dim(programs, 1, 1)
                set_index(max(programs - 8, 0) + x, y, z)

            monkeypatch.setattr(builder, "set_grid_idx", shifted)
            real_launch(kernel, min(programs, 8), arguments)

        monkeypatch.setattr(TritonKernel, "launch", launch_the_end)
    batch = torch.empty(2**31 // last.numel() + 8, 4, 8, 16, device=DEVICE, dtype=torch.half)
    batch = (batch.zero_() if GPU else batch).permute(0, 3, 1, 2)
    batch[-1:] = last
    with torch.no_grad():
        with sa.backend("reference"):
            expected = function(last)
        with sa.backend("kernel"):
            assert relative_error(function(batch)[-1:], expected) < 3e-3
