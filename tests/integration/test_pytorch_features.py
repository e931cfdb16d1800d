"""Every operator and module under the parts of PyTorch that training code uses."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stereo_accel as sa
from tests.integration.subjects import Call, assert_close
from tests.support.parity import DEVICE, GPU, randn, randomised, relative_error

# Inductor compiles the backward pass of PyTorch's own convolutions anew for each size.
WITH_CONVOLUTIONS = ("cost_volume_conv", "ParallaxAttention", "ConvNorm2d")


def test_one_full_graph_serves_every_size(subject, pytestconfig):
    # On the CPU, Inductor adds a C++ compilation to each case.
    compiler = "inductor" if GPU or pytestconfig.getoption("exhaustive") else "aot_eager"
    recompiles = compiler == "inductor" and subject.name in WITH_CONVOLUTIONS
    torch.compiler.reset()
    compiled = torch.compile(subject.module, fullgraph=True, dynamic=True, backend=compiler)
    for size, first in (((2, 4, 6), True), ((2, 2, 9), False)):
        stance = "default" if first or recompiles else "fail_on_recompile"
        inputs = subject.inputs(*size)
        with subject.kernels(), torch.compiler.set_stance(stance):
            actual = subject.results(inputs, compiled)
        assert_close(actual, subject.expected(inputs))


def operators_compiled(module, inputs, dynamic):
    """The names of our operators in the graphs that `torch.compile` traces."""
    names = []

    def record(graph, _):
        for part in graph.modules():  # an autograd function is a graph of its own
            if isinstance(part, torch.fx.GraphModule):
                names.extend(str(node.target) for node in part.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.compile(module, fullgraph=True, dynamic=dynamic, backend=record)(*inputs)
    return {name for name in names if name.startswith("stereo_accel.")}


def test_dynamic_shapes_keep_the_fused_kernels(subject):
    inputs = subject.inputs(2, 4, 6)
    with subject.kernels():
        static = operators_compiled(subject.module, inputs, dynamic=False)
        assert operators_compiled(subject.module, inputs, dynamic=True) == static
    assert static or not subject.has_kernel


def test_a_dynamic_graph_sees_a_changed_float_setting():
    block = randomised(sa.nn.NAFBlock(8))
    x = randn(2, 8, 4, 6)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    with sa.backend("kernel"):
        before = compiled(x)
        block.norm1.eps = 0.5
        after = compiled(x)
    with sa.backend("reference"):
        assert_close(after, block(x))
    assert relative_error(after, before) > 1e-3


def test_the_reference_traces_into_one_graph_too(subject):
    torch.compiler.reset()
    compiled = torch.compile(subject.module, fullgraph=True, dynamic=True, backend="eager")
    inputs = subject.inputs(2, 4, 6)
    with sa.backend("reference"):
        assert_close(compiled(*inputs), subject.module(*inputs))


def test_checkpointing_and_counting_operations(subject):
    inputs, counter = subject.inputs(channels_last=False), FlopCounterMode(display=False)
    with subject.kernels(), counter:
        actual = subject.results(
            inputs, lambda *x: checkpoint(subject.module, *x, use_reentrant=False)
        )
    assert_close(actual, subject.expected(inputs))
    counted = [str(op) for op, n in counter.get_flop_counts().get("Global", {}).items() if n]
    in_pytorchs_convolutions = subject.name in ("cost_volume_conv", "ConvNorm2d")
    expected = "aten.convolution" if in_pytorchs_convolutions else "stereo_accel."
    assert any(op.startswith(expected) for op in counted) or not subject.has_kernel


@pytest.mark.parametrize("channels_last", [False, True])
def test_saved_tensors_may_return_in_another_layout(subject, channels_last):
    def reverse_the_strides(tensor):
        axes = list(reversed(range(tensor.dim())))
        return tensor.detach().permute(axes).contiguous().permute(axes)

    inputs = subject.inputs(2, channels_last=channels_last)
    offloading = torch.autograd.graph.save_on_cpu(pin_memory=True)
    reversing = torch.autograd.graph.saved_tensors_hooks(reverse_the_strides, lambda t: t)
    with subject.kernels(), offloading if channels_last else reversing:
        actual = subject.results(inputs)
    assert_close(actual, subject.expected(inputs))


def test_a_copy_in_inference_mode_under_autocast(subject):
    inputs = subject.inputs()
    with subject.kernels(), torch.inference_mode(), torch.autocast(DEVICE, torch.float16):
        outputs = copy.deepcopy(subject.module)(*inputs)
    for actual, expected in zip(outputs, subject.expected(inputs), strict=False):
        assert relative_error(actual, expected) < 5e-3


def test_a_second_derivative_is_right_or_raises(subject):
    inputs = subject.inputs(height=1)

    def second_derivative():
        leaves = [x.detach().requires_grad_() for x in inputs]
        total = sum(output.square().sum() for output in subject.module(*leaves))
        first = torch.autograd.grad(total, leaves[0], create_graph=True)[0]
        return torch.autograd.grad(first.square().sum(), leaves[0])

    with (
        sa.backend("reference"),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        expected = second_derivative()
    try:
        with subject.kernels():
            actual = second_derivative()
    except RuntimeError as error:
        assert "no autograd formula" in str(error)
    else:
        assert_close(actual, expected)


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("error:Grad strides do not match")
def test_ddp_receives_every_gradient(subject, process_group):
    if subject.name == "ParallaxAttention":
        # PyTorch's own 1x1 convolutions give other strides to their gradients' axes of length 1.
        warnings.filterwarnings("ignore", "Grad strides do not match")
    if not list(subject.module.parameters()):
        subject.module = Call(
            lambda layer, inner, x, *rest: tuple(inner(layer(x), *rest)),
            torch.nn.PReLU().to(DEVICE),
            subject.module,
        )
    inputs = subject.inputs(height=1)
    wrapped = torch.nn.parallel.DistributedDataParallel(subject.module)
    with subject.kernels():
        sum(output.sum() for output in wrapped(*inputs)).backward()
        wrapped(*inputs)  # raises if the first step left a parameter without a gradient
    gradients = [parameter.grad for parameter in subject.module.parameters()]
    assert_close(gradients, subject.expected(inputs)[-len(gradients) :])


@pytest.mark.parametrize(
    "build",
    [
        lambda: sa.models.NAFSSR(width=8, blocks=2, drop_path=0.1),
        lambda: sa.models.MarsSQE("S"),
        lambda: sa.models.SLEDNet(32),
        lambda: sa.models.PSMNet(16, hourglasses=1),
    ],
    ids=["NAFSSR", "MarsSQE", "SLEDNet", "PSMNet"],
)
def test_models_trace_into_one_graph_on_the_kernels(build):
    class Traced(Exception):
        pass

    def stop(graph, example_inputs):
        def run(*_):
            raise Traced(graph.code)

        return run

    torch.compiler.reset()
    compiled = torch.compile(randomised(build()).eval(), fullgraph=True, dynamic=True, backend=stop)
    with sa.backend("kernel"), torch.no_grad(), pytest.raises(Traced, match=r"ops\.stereo_accel"):
        compiled(*(torch.rand(1, 3, 40, 72, device=DEVICE) for _ in range(2)))


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes_on_a_side_stream(subject):
    replay = sa.graphed(lambda *inputs: subject.results(inputs), warmup=1)
    with subject.kernels():
        for _ in range(3):
            inputs = subject.inputs(2, 5, 40)
            assert_close(replay(*inputs), subject.expected(inputs))


@pytest.mark.gpu
@pytest.mark.slow
def test_nothing_waits_for_the_gpu_and_gradients_repeat(subject):
    inputs = subject.inputs(4, 33, 150)
    with subject.kernels(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        first = subject.results(inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            second = subject.results(inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_other_than_the_current_one(subject):
    subject.module.to("cuda:1")
    inputs = [x.to("cuda:1") for x in subject.inputs()]
    with subject.kernels():
        assert_close(subject.results(inputs), subject.expected(inputs))
