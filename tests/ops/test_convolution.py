import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stereo_accel as sa
from stereo_accel.kernels.convolution.activation import (
    IDENTITY,
    RELU,
    Activation,
    LayerOutput,
    Usage,
)
from stereo_accel.kernels.convolution.layer import conv_norm, convolve
from stereo_accel.kernels.runtime import card, tuning
from tests.support.parity import (
    DEVICE,
    DTYPES,
    OperatorLog,
    assert_matches_reference,
    outputs_and_gradients,
    randn,
    randomised,
    relative_error,
)

HALF = DTYPES[1:]
MARCHING = ["convolve_backward", "weight_gradient"]
TRAINING = ["normalise_by_batch", "normalise_backward"]
ACTIVATIONS = [IDENTITY, RELU, Activation(0.2), Activation(0.0, 0.5)]


def make_conv(dims, inputs, outputs, kernel=3, stride=1, dilation=1):
    kind = nn.Conv2d if dims == 2 else nn.Conv3d
    return kind(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, bias=False)


def make_norm(dims, channels):
    norm = randomised((nn.BatchNorm2d if dims == 2 else nn.BatchNorm3d)(channels))
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.5, 1.5)
    return norm


class Calls(nn.Module):
    """`function(*modules, *inputs)` as a module, so that parameters and buffers are compared."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules).to(DEVICE)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def plain_convolution(conv):
    return Calls(lambda conv, x: convolve(x, conv), conv)


def residual_layer(conv, norm, x):
    return conv_norm(x, conv, norm, add=x, activation=RELU).value


def head_layer(conv, norm, head, x):
    return conv_norm(x, conv, norm, activation=RELU, head=head).value


def normalise(x, norm, views=1, **options):
    return conv_norm(LayerOutput(x, views), None, norm, **options).value


def assert_inference_matches(module, *inputs, ran):
    with torch.no_grad():
        assert_matches_reference(module.eval(), *inputs, ran=ran)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize(
    ("shape", "outputs", "dilation"),
    [
        ((1, 32, 2, 9, 9), 32, 1),
        ((1, 16, 5, 3, 5), 24, 2),
        ((1, 32, 1, 1, 1), 32, 2),
        ((2, 24, 3, 130), 32, 1),
        ((1, 16, 20, 14), 16, 1),  # several marches
        ((2, 40, 3, 1), 64, 2),
    ],
)
def test_marching_convolution(shape, outputs, dilation, dtype):
    conv = make_conv(len(shape) - 2, shape[1], outputs, dilation=dilation).to(dtype)
    assert_matches_reference(plain_convolution(conv), randn(*shape, dtype=dtype), ran=MARCHING)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 32, 5, 3, 15), (1, 24, 2, 15, 1), (1, 16, 1, 2, 66)])
def test_a_head_never_stores_its_normalised_volume(shape, dtype):
    layers = make_conv(3, 4, shape[1], kernel=1), make_norm(3, shape[1]), make_conv(3, shape[1], 1)
    module, x = Calls(head_layer, *layers).to(dtype), randn(shape[0], 4, *shape[2:], dtype=dtype)
    assert_matches_reference(module, x, ran=["single_output", "single_output_backward"])


def test_a_frozen_head_on_a_channels_first_volume():
    layers = make_conv(3, 4, 16, kernel=1), make_norm(3, 16), make_conv(3, 16, 1)
    module, x = Calls(head_layer, *layers).eval(), randn(1, 4, 2, 3, 4, channels_last=False)
    assert_matches_reference(module, x, ran=["single_output_backward"])
    assert_inference_matches(module, x, ran=["single_output"])


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("library", [False, True])
def test_our_kernel_and_cudnn_add_the_residual_gradient(library, dtype):
    def layers(conv, norm, conv_of_head, norm_of_head, head, x):
        return head_layer(conv_of_head, norm_of_head, head, residual_layer(conv, norm, x))

    parts = make_conv(3, 32, 32), make_norm(3, 32), make_conv(3, 32, 16, 1), make_norm(3, 16)
    module, x = Calls(layers, *parts, make_conv(3, 16, 1)), randn(1, 32, 2, 2, 5, dtype=dtype)
    with tuning.forced(library=library):
        assert_matches_reference(module, x, ran=MARCHING + TRAINING, autocast=dtype)
        assert_inference_matches(module.to(dtype), x, ran=["convolve"])


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv3d(6, 5, 3, stride=2),
        nn.Conv2d(6, 6, (1, 4), padding=(0, 2), groups=6),
        nn.ConvTranspose3d(6, 9, 4, 2, 1, groups=3, bias=False),
    ],
)
def test_any_geometry_and_a_bias_keep_the_layout(conv, last):
    dims = conv.weight.dim() - 2
    module = Calls(
        lambda conv, norm, x: conv_norm(x, conv, norm, activation=ACTIVATIONS[2]).value,
        conv,
        make_norm(dims, conv.out_channels),
    )
    x = randn(2, 6, *(3, 4, 5)[-dims:], channels_last=last)
    assert_matches_reference(module, x, ran=TRAINING)
    assert_matches_reference(module.eval(), x, ran=["normalise_by_running", "normalise_backward"])
    assert_inference_matches(module, x, ran=["normalise_in_place"])
    with sa.backend("kernel"):
        assert module(x).is_contiguous() != last


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [((1, 3, 3), 1, 1), ([3, 1, 5], (1, 2, 2), (2, 1, 1)), ((3, 3), 1, (1, 2))],
)
def test_a_module_takes_a_size_for_each_axis(kernel, stride, dilation):
    kind = sa.nn.ConvNorm3d if len(kernel) == 3 else sa.nn.ConvNorm2d
    module = kind(16, 16, kernel, stride, dilation, activation=nn.ReLU()).to(DEVICE).half()
    x = randn(2, 16, *(3, 4, 6)[-len(kernel) :], dtype=torch.half)
    assert module(x).shape[2:] == (x.shape[2:] if stride == 1 else (3, 2, 3))
    assert_matches_reference(module, x, ran=TRAINING)
    with pytest.raises(ValueError, match="stride must be one integer or"):
        kind(16, 16, stride=(1,) * 4)
    with pytest.raises(ValueError, match="kernel_size must be a positive integer, got 0"):
        kind(16, 16, [0] * len(kernel))


@pytest.mark.parametrize("dtype", HALF)
def test_operations_are_counted_as_pytorch_counts_them(dtype):
    layers = make_conv(3, 16, 16), make_norm(3, 16), make_conv(3, 16, 1)
    module, x, counts = Calls(head_layer, *layers).to(dtype), randn(1, 16, 1, 2, 3, dtype=dtype), []
    for backend in ("reference", "kernel"):
        with sa.backend(backend), FlopCounterMode(display=False) as counter:
            module(x.requires_grad_()).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@settings(max_examples=20)
@given(
    channels=st.sampled_from([1, 5, 32, 70]),
    size=st.lists(st.integers(2, 7), min_size=2, max_size=3),
    views=st.integers(1, 2),
    activation=st.sampled_from(ACTIVATIONS),
    readers=st.integers(1, 3),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_batch_norm_property(channels, size, views, activation, readers, options):
    with_add, training, layout = options

    def layer(norm, x, add):
        options = {"add": add if with_add else None, "usage": Usage(readers)}
        out = conv_norm(LayerOutput(x, views), None, norm, activation=activation, **options)
        return [out.read() for _ in range(readers)]

    module = Calls(layer, make_norm(len(size), channels)).train(training)
    inputs = [randn(2 * views, channels, *size, channels_last=last) for last in (layout, True)]
    assert_matches_reference(module, *inputs, ran=TRAINING[1 - training :])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("last", [True, False])
def test_each_view_has_its_own_statistics_and_updates_in_turn(last, dtype):
    norm = make_norm(2, 9)
    twin = copy.deepcopy(norm)
    x = randn(4, 9, 23, 29, channels_last=last)
    x[2:] = 3 * x[2:] + 5
    x = x.to(dtype)
    with sa.backend("kernel"):
        out = normalise(x, norm, views=2)
    expected = torch.cat([twin(view.float()) for view in x.chunk(2)])
    assert relative_error(out, expected) < 2 * torch.finfo(dtype).eps + 1e-5
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())
    assert norm.num_batches_tracked == 2


def test_a_convolution_sums_its_result_for_each_views_statistics():
    def layer(conv, norm, x):
        return conv_norm(LayerOutput(x, 2), conv, norm, add=x).value

    module, x = Calls(layer, make_conv(2, 40, 40), make_norm(2, 40)).half(), randn(4, 40, 3, 5)
    x[2:] = 3 * x[2:] + 5
    assert_matches_reference(module, x.half(), ran=["convolve_and_sum"])


@pytest.mark.parametrize("library", [False, True])
@pytest.mark.parametrize(("channels", "readers"), [(32, 1), (32, 2), (64, 1)])
def test_a_layers_own_input_gets_the_residual_gradient_in_each_view(channels, readers, library):
    conv, norm = make_conv(2, channels, channels).to(DEVICE), make_norm(2, channels)
    x, upstream = randn(2, 2, channels, 3, 5, dtype=torch.half).unbind()
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    views, options = LayerOutput(x, 2), {"activation": RELU, "usage": Usage(readers)}
    with sa.backend("kernel"), tuning.forced(library=library):
        out = conv_norm(views, conv.half(), norm.half(), add=views, **options)
        torch.autograd.backward([out.read() for _ in range(readers)], [upstream] * readers)
    # With our result's mask, so that a value that rounds across zero changes nothing.
    exact = x.detach().double().requires_grad_()
    total = torch.cat([norm.double()(conv.double()(view)) for view in exact.chunk(2)]) + exact
    total.backward(readers * upstream.double() * (out.value > 0))
    assert relative_error(out.value, total.relu()) < 2e-3
    assert relative_error(x.grad, exact.grad) < 2e-3


def test_an_input_may_start_between_two_words():
    module = plain_convolution(make_conv(2, 16, 16)).half()
    x = randn(97, dtype=torch.half)[1:].view(1, 2, 3, 16).movedim(-1, 1)
    with sa.backend("kernel"), torch.no_grad():
        torch.testing.assert_close(module(x), module(x.clone()), rtol=0, atol=0)


def test_many_programs_share_a_view(monkeypatch):
    monkeypatch.setattr(card, "HOST", card.HOST._replace(multiprocessors=33))
    module = Calls(lambda norm, x: normalise(x, norm, activation=RELU), make_norm(2, 2))
    assert_matches_reference(module, randn(1, 2, 130, 131), ran=TRAINING)


def test_a_large_mean_does_not_swamp_the_variance():
    x, norm = randn(2, 4, 20, 20) + 3000, nn.BatchNorm2d(4).to(DEVICE)
    with sa.backend("kernel"):
        out = normalise(x, norm)
    assert relative_error(out, norm.double()(x.double())) < 1e-3


@pytest.mark.parametrize("backend", ["reference", "kernel"])
def test_a_single_value_a_channel_uses_the_running_statistics(backend):
    norm, x = make_norm(2, 4), randn(2, 4, 1, 1)
    with sa.backend(backend):
        out = normalise(x, norm, views=2)
    assert norm.num_batches_tracked == 0
    torch.testing.assert_close(out, norm.eval()(x))


@pytest.mark.parametrize("mode", ["training", "frozen", "inference"])
def test_parameters_and_statistics_may_have_gaps(mode):
    conv, norm, x = nn.Conv2d(4, 4, 1).to(DEVICE), make_norm(2, 4), randn(2, 4, 3, 3)
    dense = Calls(residual_layer, conv, norm).train(mode == "training")
    gapped = copy.deepcopy(dense)
    for tensor in gapped.state_dict(keep_vars=True).values():
        tensor.data = torch.stack([tensor.data * 0 + 7, tensor.data], -1)[..., 1]
    with sa.backend("kernel"), torch.set_grad_enabled(mode != "inference"):
        torch.testing.assert_close(*(outputs_and_gradients(m, [x]) for m in (gapped, dense)))


def chain(*arguments):
    """Its outputs are recomputed, recomputed from a saved residual, and saved."""
    *layers, last, x = arguments
    x = conv_norm(LayerOutput(x, 2), *layers[:2], activation=RELU)
    for index in range(2, len(layers), 2):
        activation = ACTIVATIONS[index // 2 % 4]
        x = conv_norm(x, *layers[index : index + 2], add=x, activation=activation)
    return convolve(x, last)


def make_chain(dims, channels, length):
    pairs = [
        (make_conv(dims, channels, channels), make_norm(dims, channels)) for _ in range(length)
    ]
    return Calls(
        chain, *(part for pair in pairs for part in pair), make_conv(dims, channels, channels)
    )


@pytest.mark.parametrize(("frozen", "last"), [(False, True), (True, True), (False, False)])
def test_recomputed_activations_give_the_same_gradients(frozen, last):
    module = make_chain(3, 12, 5)
    if frozen:
        module.parts[5].eval()
        module.parts[6].requires_grad_(False)
    x = randn(2, 12, 2, 3, 4, channels_last=last)
    assert_matches_reference(module, x, ran=[*TRAINING, "recompute"])


@pytest.mark.parametrize("dtype", HALF)
def test_fused_layers_under_autocast(dtype):
    module = make_chain(2, 16, 2)
    assert_matches_reference(module, randn(2, 16, 4, 6), ran=MARCHING + TRAINING, autocast=dtype)
    wider = Calls(residual_layer, *module.parts[:2])  # a float32 residual makes a float32 sum
    assert_matches_reference(wider, randn(2, 16, 2, 6), ran=TRAINING, autocast=dtype)


def test_a_retained_graph_serves_twice():
    module, x = make_chain(2, 4, 3), randn(2, 4, 3, 5).requires_grad_()
    with sa.backend("kernel"):
        loss = module(x).square().sum()
        first = torch.autograd.grad(loss, x, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(loss, x), first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [32, 40])
def test_inference_is_one_kernel_of_ours_that_never_goes_stale(channels, dtype):
    conv, norm = make_conv(3, channels, channels), make_norm(3, channels)
    module, x = Calls(residual_layer, conv, norm).eval().to(dtype), randn(1, channels, 2, 3, 4)
    for _ in range(2):
        with torch.no_grad(), sa.backend("kernel"), OperatorLog() as log:
            out = module(x.to(dtype))
        own_kernel = channels == 32 and dtype in HALF
        assert log.names == ["convolve" if own_kernel else "normalise_in_place"]
        exact = copy.deepcopy(module).double()
        with sa.backend("reference"):
            assert relative_error(out, exact(x.double())) < 2 * torch.finfo(dtype).eps + 1e-5
        for tensor in (conv.weight, norm.weight, norm.running_var):
            tensor.data.mul_(2)  # through .data, so no version counter tells of it


@pytest.mark.parametrize(("channels", "dtype"), [(4, torch.float32), (32, torch.float16)])
def test_compiled_training_matches_eager_at_two_sizes(channels, dtype):
    eager = make_chain(2, channels, 2).to(dtype)
    compiled = copy.deepcopy(eager)
    compiled.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (3, 5), (6, 7):
        x = randn(2, channels, *size, dtype=dtype)
        with sa.backend("kernel"):
            results = [outputs_and_gradients(module, [x]) for module in (eager, compiled)]
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("last", [True, False])
def test_saved_tensors_may_come_back_in_another_layout(last):
    def transposed(saved):
        backwards = list(reversed(range(saved.dim())))
        return saved.permute(backwards).contiguous().permute(backwards)

    layers = make_conv(3, 4, 16, kernel=1), make_norm(3, 16), make_conv(3, 16, 1)
    x = randn(2, 4, 2, 3, 5, channels_last=last)
    with torch.autograd.graph.saved_tensors_hooks(transposed, lambda saved: saved):
        assert_matches_reference(make_chain(3, 4, 3), x, ran=TRAINING)
        assert_matches_reference(Calls(head_layer, *layers), x, ran=["single_output_backward"])


@pytest.mark.parametrize("dtype", HALF)
def test_empty_batch(dtype):
    layers = make_conv(3, 16, 16), make_norm(3, 16), make_conv(3, 16, 1)
    x = randn(0, 16, 2, 3, 4, dtype=dtype).requires_grad_()
    for module in Calls(head_layer, *layers), Calls(residual_layer, *layers[:2]):
        with sa.backend("kernel"):
            out = module.to(dtype)(x)
            out.sum().backward()
        assert (len(out), *out.shape[2:]) == (0, 2, 3, 4)
        assert not any(p.grad.any() for p in module.parameters())


def test_operators_are_well_registered():
    ops, x, grad = torch.ops.stereo_accel, randn(1, 16, 1, 2, 3), randn(1, 16, 1, 2, 3)
    weight, state = randn(16, 16, 3, 3, 3), [randn(16).abs() for _ in range(4)]
    coefficients, batches = randn(1, 4, 16), torch.tensor(0, device=DEVICE)
    outputs = coefficients, torch.empty_like(x), None
    half = x.half(), weight.half(), 1
    for operator, arguments in [
        (ops.convolve, (*half, state, 0.1, None, *RELU)),
        (ops.convolve_and_sum, (*half, 1)),
        (ops.weight_gradient, (half[0], *half)),
        (ops.convolve_backward, (*half, None, None, 1.0)),
        (
            ops.normalise_by_batch,
            (x, None, None, None, *outputs, state[:2], *state[2:], batches, 0.1, 0.1, *RELU),
        ),
        (
            ops.normalise_backward,
            (x, [grad], state[:2], True, False, None, coefficients, None, True, *RELU),
        ),
        (ops.single_output_backward, (x, weight[:1], grad[:, :1], coefficients, True, *RELU)),
    ]:
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("training", [False, True])
def test_bad_input_is_named(training):
    conv, norm, x = make_conv(2, 4, 4).to(DEVICE), make_norm(2, 4), randn(2, 4, 3, 3)
    with sa.backend("kernel"), torch.set_grad_enabled(training):
        with pytest.raises(ValueError, match="x must have 4 channels"):
            convolve(x[:, :3], conv)
        with pytest.raises(TypeError, match=r"x is torch\.float16"):
            convolve(x.half(), conv)
        with pytest.raises(ValueError, match=r"views \(3\) must divide"):
            normalise(x, norm, views=3)
        with pytest.raises(RuntimeError, match="size of tensor"):
            conv_norm(x, conv, norm.train(training), add=x[..., :2])
        with pytest.raises(ValueError, match="norm has 5 channels"):
            conv_norm(x, conv, make_norm(2, 5).train(training))
