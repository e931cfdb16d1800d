"""Recorded calls, replayed through the real launcher."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.distributed as dist
import triton.language as tl
from torch import nn
from torch.utils.checkpoint import checkpoint

import stereo_accel as sa
from stereo_accel.kernels.runtime import launch, private, snapshot, tuning
from stereo_accel.kernels.runtime.launch import cdiv, triton_kernel
from stereo_accel.kernels.runtime.recorder import Recorder
from stereo_accel.kernels.runtime.recording import recorded, replayed
from tests.support.parity import randn, randomised, relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Grows by one for each replay."""
    seen, finish = [], Recorder.finish

    def counted(recorder, result):
        replay = finish(recorder, result)
        return replay and (lambda *arguments: seen.append(None) or replay(*arguments))

    monkeypatch.setattr(Recorder, "finish", counted)
    tuning.clear_caches()
    yield seen
    tuning.clear_caches()


@triton_kernel(programs=lambda count: cdiv(count, 16), writes=("out",))
def _scaled_sum(terms: tl.tuple, out: tl.tensor, count: int, scale: float) -> None:
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    total = tl.load(terms[0] + at, at < count, 0.0) + tl.load(terms[1] + at, at < count, 0.0)
    tl.store(out + at, total * scale, at < count)


def scaled_sum(first, second, scale=1.0):
    out = torch.empty_like(first)
    _scaled_sum(terms=(first, second), out=out, count=len(first), scale=scale)
    return out


def chain(x, others, scale):
    """Views, a temporary, a list of arguments, and nested results."""
    inner = scaled_sum(x[1:].contiguous(), others[0].narrow(0, 0, len(x) - 1))
    return [scaled_sum(inner, others[1][1:], scale), (inner, None)]


def draw(size=20, step=1, dtype=torch.float32, offset=0):
    return torch.randn(offset + size * step, device="cuda", dtype=dtype)[offset::step]


@pytest.mark.parametrize("known_launcher", [True, False])
def test_a_replay_reads_new_tensors_and_leaves_earlier_results_alone(
    known_launcher, replays, monkeypatch
):
    monkeypatch.setattr(launch, "KNOWN_LAUNCHER", known_launcher and launch.KNOWN_LAUNCHER)
    calls = [(draw(offset=4 * i), [draw(), draw()], 2.0) for i in range(5)]
    function = recorded(chain)
    results = [function(*call) for call in calls]
    assert len(replays) == 3
    for (x, (y, z), _), (outer, (inner, _)) in zip(calls, results, strict=True):
        torch.testing.assert_close([inner, outer], [x[1:] + y[:-1], 2 * (x[1:] + y[:-1] + z[1:])])


@pytest.mark.parametrize(
    ("x", "scale"), [({"size": 19}, 2.0), ({"step": 2}, 2.0), ({"offset": 1}, 2.0), ({}, 3.0)]
)
def test_another_signature_is_not_replayed(x, scale, replays):
    function, other = recorded(chain), (draw(**x), [draw(), draw()], scale)
    for _ in range(2):
        function(draw(), [draw(), draw()], 2.0)
    torch.testing.assert_close(function(*other), chain(*other))
    assert not replays


OUTSIDE = {}
FUNCTIONS = {
    "in place": (lambda x, y: scaled_sum(x, y).mul_(2), True),
    "operator": (lambda x, y: scaled_sum(torch.cat([x[10:], y[:10]]), y), True),
    "copy": (lambda x, y: scaled_sum(x.view(4, 5).T.reshape(-1), y), True),
    "several results": (lambda x, y: scaled_sum(*x.view(2, 10).sort(0)[0].unbind()), True),
    "view": (lambda x, y: scaled_sum(x, y)[1:], True),
    "out": (lambda x, y: torch.add(x, y, alpha=2, out=torch.empty_like(x)), True),
    "dtype": (lambda x, y: x.to(torch.promote_types(x.dtype, torch.float64)), True),
    "value": (lambda x, y: scaled_sum(x, y, x[0].item()), False),
    "values": (lambda x, y: scaled_sum(x, y, x.tolist()[0]), False),
    "size from values": (lambda x, y: y[: len(x.relu().nonzero())], False),
    "global": (lambda x, y: scaled_sum(x, OUTSIDE["y"]), False),
    "dictionary": (lambda x, y: {"sum": scaled_sum(x, y)}, False),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_call_is_replayed_only_if_that_leaves_nothing_out(name, mode, replays):
    function, is_replayed = FUNCTIONS[name]
    wrapped = recorded(function)
    for _ in range(5):
        x, y, OUTSIDE["y"] = draw(), draw(), draw()
        with mode():
            torch.testing.assert_close(wrapped(x, y), function(x, y))
    assert len(replays) == 3 * is_replayed


def test_a_tensor_that_was_given_twice_may_be_two_next_time():
    function, x, y = recorded(scaled_sum), draw(), draw()
    for _ in range(3):
        torch.testing.assert_close(function(x, x), 2 * x)
    torch.testing.assert_close(function(x, y), x + y)


def test_a_replay_frees_each_temporary_after_its_last_use(replays):
    @recorded
    def function(x):
        for _ in range(8):
            x = scaled_sum(x, x)
        return x

    x = draw(128)
    function(x), function(x)
    torch.cuda.reset_peak_memory_stats()
    function(x)
    assert replays
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == 2 * x.nbytes


def test_a_call_that_wanted_to_tune_is_recorded_later(replays, monkeypatch):
    function = recorded(scaled_sum)
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "trial_count", iter(range(99)).__next__)
        for _ in range(3):
            function(draw(), draw())
    assert not replays
    function(draw(), draw()), function(draw(), draw())
    assert len(replays) == 1


def test_recorders_in_two_threads_are_apart():
    both_inside, results = threading.Barrier(2, timeout=60), []

    def work(scale):
        function = recorded(lambda x: (both_inside.wait(), scaled_sum(x, x, scale))[1])
        results.append([function(torch.ones(4, device="cuda")) for _ in range(3)][-1][0].item())

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (1.0, 3.0)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(results) == [2, 6]
    assert private.active_recorder() is None
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def layers():
    parts = sa.nn.ConvNorm2d(3, 4, activation=nn.ReLU()), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
    return randomised(sa.nn.FusedSequential(*parts, nn.Tanh())).eval()


def plain(module):
    """The same layers and tensors, called by PyTorch."""
    parts = (plain(part) if isinstance(part, nn.Sequential) else part for part in module)
    return nn.Sequential(*parts)


def image():
    return randn(2, 3, 2, 3)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_switch_turns_replays_off_and_keeps_the_kernels(replays, monkeypatch):
    monkeypatch.setenv("STEREO_ACCEL_REPLAY", "0")
    launches, real = [], launch.TritonKernel.__call__
    monkeypatch.setattr(
        launch.TritonKernel, "__call__", lambda *a, **k: launches.append(1) or real(*a, **k)
    )
    module = layers()
    for _ in range(4):
        launches.clear()
        assert_close(module(x := image()), plain(module)(x))
        assert launches
    assert not replays


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_a_module_replays_with_new_inputs_and_new_weights(training, replays):
    module = layers().train(training)
    twin = plain(copy.deepcopy(module))
    for _ in range(4):
        replays.clear()
        x = image()
        assert_close((module(x), [*module.buffers()]), (twin(x), [*twin.buffers()]))
        for parameter in *module.parameters(), *twin.parameters():
            parameter.data.mul_(0.9)
    assert len(replays) == 1


def set_data(module):
    module[2].running_var.data = module[2].running_var * 3


EDITS = {
    "hook": lambda m: m[0][2].register_forward_hook(lambda _, x, out: out + 1),
    "setting": lambda m: setattr(m[2], "eps", 0.5),
    "layer": lambda m: m.__setitem__(3, nn.Sigmoid()),
    "further layer": lambda m: m[0].append(nn.Sigmoid()),
    "parameter": lambda m: setattr(m[1], "bias", nn.Parameter(m[1].bias + 1)),
    "data": set_data,
    "mode": lambda m: m[2].train(),
    "forward": lambda m: setattr(m[3], "forward", torch.cos),
    "parametrisation": lambda m: nn.utils.parametrize.register_parametrization(
        m[1], "weight", nn.Tanh()
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_an_edit_discards_the_recording(edit, replays):
    module = layers()
    for _ in range(3):
        module(image())
    assert replays
    EDITS[edit](module)
    for _ in range(3):
        assert_close(module(x := image()), plain(module)(x))


@torch.no_grad()
def test_a_hook_runs_in_every_call():
    module, seen = layers(), []
    module[1].register_forward_hook(lambda *_: seen.append(1))
    for _ in range(6):
        module(image())
    assert len(seen) == 6


@torch.no_grad()
def test_an_input_that_is_also_the_residual():
    module = randomised(sa.nn.ConvNorm2d(3, 3, activation=nn.ReLU())).eval()
    for same in True, True, True, False, False, False:
        x = image()
        add = x if same else image()
        assert_close(module(x, add), (plain(module)[:2](x) + add).relu())


@torch.no_grad()
def test_autocast_is_replayed_and_left_as_it_was(replays):
    module = layers()
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            out = module(x := image())
            assert torch.is_autocast_enabled("cuda")
        assert out.dtype == torch.bfloat16 and relative_error(out, plain(module)(x)) < 0.03
    assert replays and module(x).dtype == torch.float32


@torch.no_grad()
def test_a_recording_holds_neither_the_module_nor_a_calls_tensors():
    module, x = layers(), image()
    for _ in range(3):
        out = module(x)
    references = [weakref.ref(each) for each in (x, out, module, module[0], module[1].weight)]
    gc.disable()
    try:
        del x, out, module
        assert [reference() for reference in references] == [None] * 5
    finally:
        gc.enable()


class Network(nn.Module):
    """It replays its backward pass too, as the disparity networks do."""

    def __init__(self):
        super().__init__()
        self.layers, self.head = layers().train(), randomised(nn.Conv2d(4, 2, 1))

    def forward(self, x):
        return replayed(self.both, [self], x, with_backward=True)

    def both(self, x):
        features = self.layers(x)
        return 2 * features, self.head(features)

    def in_plain_pytorch(self, x):
        with sa.backend("reference"):
            return self.both(x)


def loss_of(outputs):
    return sum(output.sin().sum() for output in outputs)


def gradients(network, outputs, **options):
    parameters = [each for each in network.parameters() if each.requires_grad]
    return torch.autograd.grad(loss_of(outputs), parameters, allow_unused=True, **options)


@pytest.fixture
def segments(monkeypatch):
    """The number of each segment of a backward pass that is replayed."""
    seen, finish = [], Recorder.finish_backward

    def counted(*arguments):
        if not (passes := finish(*arguments)):
            return None
        forward, backward, groups = passes
        return forward, lambda *a: (seen.append(i) for i, _ in enumerate(backward(*a))), groups

    monkeypatch.setattr(Recorder, "finish_backward", counted)
    monkeypatch.setattr(snapshot, "_KNOWN_PACKAGES", (*snapshot._KNOWN_PACKAGES, __name__))
    return seen


def test_training_replays_with_new_inputs_new_weights_and_frozen_ones(segments):
    network = Network()
    twin = copy.deepcopy(network)
    for step in range(7):
        x = image()
        actual, expected = network(x), twin.in_plain_pytorch(x)
        assert_close(actual, expected)
        assert_close(gradients(network, actual), gradients(twin, expected))
        assert_close([*network.buffers()], [*twin.buffers()])
        for each in network, twin:
            each.layers[1].requires_grad_(step < 3)
            each.layers[1].weight.data.mul_(0.9)
    assert segments.count(0) == 3


def test_calls_that_overlap_keep_their_own_tensors(segments):
    network = Network()
    for _ in range(3):
        inputs = image(), image()
        actual = [output for x in inputs for output in network(x)]
        expected = [output for x in inputs for output in network.in_plain_pytorch(x)]
        assert_close(gradients(network, actual), gradients(network, expected))
    assert segments


def test_autograd_keeps_its_promises(segments):
    network, x = Network(), image()
    expected = gradients(network, network.in_plain_pytorch(x))
    for _ in range(3):  # as it is, recorded, and replayed
        outputs = network(x)
        outputs[0].mul_(1)
        first = gradients(network, outputs, create_graph=True)
        assert_close([first, gradients(network, outputs, retain_graph=True)], [expected] * 2)
        with pytest.raises(RuntimeError, match="no autograd formula"):
            first[0].sum().backward(retain_graph=True)
        with torch.no_grad():
            network.head.weight.mul_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss_of(outputs).backward()
    assert segments


def test_what_autograd_has_to_see_is_not_replayed(segments):
    network, hooked = Network(), []
    for _ in range(3):
        assert gradients(network, network(image())[:1])[-1] is None  # an output is not used
        loss_of(checkpoint(network, image(), use_reentrant=False)).backward()
        loss_of(network(x := image().requires_grad_())).backward()
        assert x.grad.any()
    network.head.weight.register_hook(hooked.append)
    for _ in range(3):
        loss_of(network(image())).backward()
    assert (len(hooked), segments) == (3, [])


def test_a_training_recording_holds_neither_the_network_nor_a_calls_tensors(segments):
    network = Network()
    for _ in range(3):
        loss_of(network(x := image())).backward()
    references = [weakref.ref(each) for each in (x, network, network.head.weight)]
    gc.disable()
    try:
        del x, network
        assert segments and [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_replayed_training_step_can_become_a_cuda_graph(segments):
    network = Network()
    step = sa.graphed(lambda x: gradients(network, network(x)))
    for _ in range(6):
        assert_close(step(x := image()), gradients(network, network.in_plain_pytorch(x)))
    assert segments.count(0) == 2  # the last warm-up and the capture


@pytest.mark.parametrize("training", [False, True])
def test_marssqes_blocks_replay_with_new_inputs_and_weights(training, replays, monkeypatch):
    attention = sa.nn.PatchAttention(32, 2).blocks[1:]
    module = randomised(nn.Sequential(sa.nn.ResidualDenseBlock(32, 2, 8), attention))

    def results(x):
        with torch.set_grad_enabled(training), torch.autocast("cuda", torch.bfloat16):
            out = module(x)
        return out, gradients(module, [out]) if training else None

    for _ in range(3):
        replays.clear()
        for parameter in module.parameters():
            parameter.data = 1.1 * parameter.data
        actual = results(x := randn(2, 32, 2, 2))
    assert replays
    monkeypatch.setenv("STEREO_ACCEL_REPLAY", "0")
    torch.testing.assert_close(actual, results(x))


def test_ddp_reduces_the_last_layers_before_the_backward_pass_ends(segments, request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    segments_so_far = []

    def reduce(_, bucket):
        segments_so_far.append(len(segments))
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    model = nn.parallel.DistributedDataParallel(network := Network(), bucket_cap_mb=1e-6)
    model.register_comm_hook(None, reduce)
    for _ in range(3):
        segments_so_far.clear(), segments.clear(), network.zero_grad()
        loss_of(model(x := image())).backward()
    assert 0 < segments_so_far[0] <= len(segments) // 2
    expected = gradients(network, network.in_plain_pytorch(x))
    assert_close([parameter.grad for parameter in network.parameters()], expected)


NETWORKS = {
    "PSMNet": lambda: sa.models.PSMNet(
        8, -4, hourglasses=1, feature_blocks=(0, 1, 1, 0), pyramid=False
    ),
    "NAFSSR": lambda: sa.models.NAFSSR(width=16, blocks=2, scale=2, drop_path=0),
    "MarsSQE": lambda: sa.models.MarsSQE("S"),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "name", ["PSMNet", "NAFSSR", pytest.param("MarsSQE", marks=pytest.mark.slow)]
)
def test_a_whole_network_replays_exactly(name, training, replays, segments, monkeypatch):
    model = randomised(NETWORKS[name]()).train(training)

    def results(views):
        with torch.set_grad_enabled(training), torch.autocast("cuda", torch.bfloat16):
            outputs = private.tree_leaves(model(*views))
        if not training:
            return outputs
        loss = sum(output.sin().mean() for output in outputs)
        return outputs, torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    for views in torch.rand(3, 2, 1, 3, 6, 16, device="cuda"):
        replays.clear(), segments.clear()
        for parameter in model.parameters():
            parameter.data.mul_(0.95)
        actual = results(views)
    assert segments if training and name == "PSMNet" else replays
    assert training or len(replays) == 1  # the whole call
    monkeypatch.setenv("STEREO_ACCEL_REPLAY", "0")
    torch.testing.assert_close(actual, results(views))


def test_a_replay_repeats_the_cuda_extensions_launch(replays):
    function = recorded(lambda left, right: sa.ops.cost_volume(left, right, 3))
    for _ in range(4):
        views = randn(1, 8, 2, 9), randn(1, 8, 2, 9)
        with sa.backend("reference"):
            expected = sa.ops.cost_volume(*views, 3)
        assert torch.equal(function(*views), expected)
    assert len(replays) == 2
