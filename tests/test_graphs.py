"""CUDA graphs: those that a user asks for, and those that inference and training make."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch

import stereo_accel as sa
from stereo_accel.graphs import AutomaticGraphs, Graphed
from stereo_accel.inference import Upscaler
from stereo_accel.training import Recipe, train
from tests.support.parity import randomised
from tests.training.recipes import SCENES

MODELS = {
    "nafssr": lambda: sa.models.NAFSSR(width=16, blocks=2, scale=2),
    "sled-net": lambda: sa.models.SLEDNet(
        8, regulariser="scc", feature_blocks=(0, 1, 1, 0), pyramid=False
    ),
    "marssqe": lambda: sa.models.MarsSQE("S"),
}


class Matcher(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 1, 1)

    def forward(self, left, right):
        return super().forward(left - right / right.max().item())[:, 0]  # no graph can hold this


class Captured:
    """Counts a graph's replays, and does not keep it alive."""

    def __init__(self, graph):
        self.graph, self.replays = weakref.ref(graph), 0


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that has been replayed."""
    seen, replay = [], torch.cuda.CUDAGraph.replay

    def counted(graph):
        if not any(each.graph() is graph for each in seen):
            seen.append(Captured(graph))
        next(each for each in seen if each.graph() is graph).replays += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return seen


def replays(graphs):
    return [each.replays for each in graphs]


def alive(graphs):
    return [each.graph() is not None for each in graphs]


def rand(*shape):
    return torch.rand(shape, device="cuda")


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize(
    "name", ["nafssr", "sled-net", pytest.param("marssqe", marks=pytest.mark.slow)]
)
@pytest.mark.gpu
@torch.no_grad()
def test_a_replayed_model_gives_the_models_results_and_they_stay(name):
    model = randomised(MODELS[name]()).eval()
    pairs = rand(4, 2, 1, 3, 6, 16)
    with torch.autocast("cuda", torch.bfloat16):
        expected, calls = [model(*pair) for pair in pairs], count_calls(model)
        fast = sa.graphed(model, warmup=1)
        torch.testing.assert_close([fast(*pair) for pair in pairs], expected)
    assert len(calls) == 2


@pytest.mark.gpu
def test_a_training_step_is_neither_lost_nor_repeated():
    def run(model, wrap):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x):
            optimiser.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimiser.step()
            return loss

        step = wrap(step)
        return [step(x).item() for x in inputs], model.weight

    model, inputs = torch.nn.Linear(4, 4, device="cuda"), rand(6, 3, 4)
    expected = run(copy.deepcopy(model), lambda step: step)
    torch.testing.assert_close(run(model, sa.graphed), expected)


@pytest.mark.gpu
@torch.no_grad()
def test_a_recording_never_goes_stale():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).cuda().eval()
    fast, x = sa.graphed(model, warmup=1), rand(3, 4)
    replacement = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    changes = [
        lambda: model[0].weight.add_(1),
        lambda: model.load_state_dict(replacement, assign=True),
        lambda: model.half().float(),
        lambda: setattr(model[1], "eps", 0.5),
        lambda: model.append(torch.nn.ReLU()),
        lambda: model.__setitem__(2, torch.nn.Sigmoid()),
        lambda: setattr(model[2], "forward", torch.tanh),
        lambda: torch.nn.utils.parametrizations.weight_norm(model[0]),
        model.train,
    ]
    for change in [lambda: None, *changes]:
        change()
        for _ in range(3):
            torch.testing.assert_close(fast(x), model(x))


@pytest.mark.gpu
def test_shapes_and_other_arguments_each_get_a_recording_up_to_the_limit():
    calls = []

    def scale(x, *, by):
        calls.append((len(x), by))
        return {"scaled": x * by}

    fast = sa.graphed(scale, warmup=1, limit=3)
    for _ in range(4):
        for length, by in [(2, 1), (3, 1), (2, 5), (9, 1)]:
            x = rand(length)
            assert torch.equal(fast(x, by=by)["scaled"], x * by)
    assert [calls.count(call) for call in [(2, 1), (3, 1), (2, 5), (9, 1)]] == [2, 2, 2, 4]


@pytest.mark.gpu
def test_a_model_that_needs_gradients_keeps_them():
    model = torch.nn.Linear(2, 2, device="cuda")
    with pytest.warns(UserWarning, match="not replayed"):
        sa.graphed(model)(rand(2)).sum().backward()
    assert model.weight.grad is not None


def test_on_the_cpu_every_call_is_an_ordinary_one():
    model = torch.nn.Linear(2, 2)
    fast, calls = sa.graphed(model), count_calls(model)
    assert all(fast(torch.rand(2)).requires_grad for _ in range(6)) and len(calls) == 6
    with pytest.raises(ValueError, match="got 0 and 8"):
        sa.graphed(model, warmup=0)


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.gpu
@torch.no_grad()
def test_a_hook_added_later_runs_on_every_call(everywhere, graphs):
    model, x, seen = torch.nn.Sequential(torch.nn.Linear(4, 4)).cuda(), rand(4), []
    fast = sa.graphed(model, warmup=1)
    fast(x), fast(x)
    register = torch.nn.modules.module.register_module_forward_hook
    register = register if everywhere else model[0].register_forward_hook
    with register(lambda module, *_: seen.append(module)), pytest.warns(UserWarning, match="hook"):
        for _ in range(4):
            fast(x)
    assert seen.count(model[0]) == 4
    fast(x), fast(x)
    assert replays(graphs) == ([3] if everywhere else [1, 1])


@pytest.mark.gpu
@torch.no_grad()
def test_another_backend_or_precision_is_another_recording(graphs, monkeypatch):
    fast, x = sa.graphed(torch.nn.Linear(4, 4).cuda(), warmup=1), rand(4)
    fast(x), fast(x)
    with sa.backend("reference"):
        fast(x), fast(x)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    fast(x), fast(x)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    fast(x), fast(x)
    assert replays(graphs) == [1, 1, 1, 1]


@pytest.mark.gpu
def test_release_frees_the_graphs_and_calls_go_on(graphs):
    fast, x = sa.graphed(torch.neg, warmup=1), rand(4)
    fast(x), fast(x)
    fast.release()
    assert alive(graphs) == [False]
    assert all(torch.equal(fast(x), -x) for _ in range(3)) and replays(graphs) == [1, 2]


# Each of these graphs holds one of the allocator's 2 MiB blocks.
@pytest.mark.parametrize("bound", [{"limit": 2}, {"memory": 5 << 20}])
@pytest.mark.gpu
def test_a_size_that_is_out_of_use_makes_way(bound, graphs):
    fast = sa.graphed(torch.neg, warmup=1, **bound)
    for length in (100, 100, 101, 101, 100, 102, 102):
        assert torch.equal(fast(x := rand(length)), -x)
    assert alive(graphs) == [True, False, True]


@pytest.mark.gpu
def test_sizes_that_take_turns_are_not_recorded_over_and_over(graphs):
    fast = sa.graphed(torch.neg, warmup=1, memory=3 << 20)
    for length in (100, 101, 1 << 20) * 5:
        assert torch.equal(fast(x := rand(length)), -x)
    assert alive(graphs) == [False, True, False]


@pytest.mark.gpu
def test_no_garbage_is_collected_during_a_capture(graphs):
    collecting = []
    fast = sa.graphed(lambda x: collecting.append(gc.isenabled()) or -x, warmup=1)
    fast(rand(1)), fast(rand(1))
    assert collecting == [True, False] and gc.isenabled()


@pytest.mark.gpu
@torch.no_grad()
def test_automatic_graphs_leave_hooks_and_unknown_layers_their_python(graphs):
    class Reading(torch.nn.Module):
        def forward(self, x):
            return x / x.max().item()

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)).cuda(), rand(4)
    hook = model[0].register_forward_hook(lambda *_: None)
    fast = AutomaticGraphs(model)
    for change, expected in [
        (lambda: None, []),
        (hook.remove, [2]),
        (lambda: model.append(Reading()), [2]),
    ]:
        change()
        assert all(torch.equal(fast(x), model(x)) for _ in range(3))
        assert replays(graphs) == expected


@pytest.mark.filterwarnings("ignore:this size runs without a CUDA graph")
@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, RuntimeError])
@pytest.mark.gpu
@torch.no_grad()
def test_automatic_graphs_survive_a_capture_that_fails(failure, graphs, monkeypatch):
    attempts = []

    def capture(*_, **__):
        attempts.append(1)
        raise failure

    monkeypatch.setattr(torch.cuda, "graph", capture)
    fast, x = AutomaticGraphs(torch.nn.Tanh()), rand(4)
    assert all(torch.equal(fast(x), x.tanh()) for _ in range(4)) and len(attempts) == 1


@pytest.mark.gpu
@torch.no_grad()
def test_a_copy_has_recordings_of_its_own(graphs):
    fast, x = AutomaticGraphs(torch.nn.Tanh()), rand(4)
    for each in (fast, fast, *[pickle.loads(pickle.dumps(fast))] * 3):
        assert torch.equal(each(x), x.tanh())
    assert replays(graphs) == [1, 2]


@pytest.mark.gpu
@torch.no_grad()
def test_another_dtype_at_the_same_address_is_an_edit(graphs):
    model, x = torch.nn.Embedding(3, 4).half().cuda(), torch.arange(3, device="cuda")
    fast = AutomaticGraphs(model)
    fast(x), fast(x)
    model.weight.data = model.weight.data.view(torch.bfloat16)
    assert fast(x).dtype == torch.bfloat16


@pytest.mark.gpu
@torch.no_grad()
def test_automatic_graphs_run_any_method_that_was_replaced(graphs):
    model, calls = torch.nn.Sequential(torch.nn.Tanh()), []
    model[0].forward = lambda x: calls.append(1) or x
    fast = AutomaticGraphs(model)
    for _ in range(3):
        fast(rand(4))
    assert (len(calls), graphs) == (3, [])


@pytest.mark.gpu
@torch.no_grad()
def test_an_automatic_graph_that_is_too_large_is_dropped_for_good(graphs):
    fast, x = AutomaticGraphs(torch.nn.Tanh(), memory=1000), rand(4)
    assert all(torch.equal(fast(x), x.tanh()) for _ in range(5))
    assert (replays(graphs), alive(graphs)) == ([1], [False])


@pytest.mark.gpu
@torch.no_grad()
def test_the_replay_switch_turns_automatic_graphs_off(graphs, monkeypatch):
    monkeypatch.setenv("STEREO_ACCEL_REPLAY", "0")
    fast, x = AutomaticGraphs(torch.nn.Tanh()), rand(4)
    assert all(torch.equal(fast(x), x.tanh()) for _ in range(3)) and not graphs


@pytest.mark.gpu
@torch.no_grad()
def test_a_thread_warms_up_itself_before_it_captures(graphs):
    capturing = []
    fast = sa.graphed(
        lambda x: capturing.append(torch.cuda.is_current_stream_capturing()) or -x, warmup=1
    )
    fast(rand(4))
    thread = threading.Thread(target=lambda: [fast(rand(4)) for _ in range(3)])
    thread.start(), thread.join()
    fast(rand(4))
    assert (capturing, replays(graphs)) == ([False, False, True], [3])


@pytest.mark.gpu
def test_each_graph_keeps_its_cublas_workspace_when_another_is_released(graphs):
    def workspaces():
        """Outside the graphs' pools, they are the only large blocks in use on a side stream."""
        return [
            segment["segment_pool_id"] != (0, 0)
            for segment in torch.cuda.memory_snapshot()
            if segment["stream"] == stream.cuda_stream and segment["total_size"] > 2 << 20
        ]

    stream = torch.cuda.Stream()
    fast = Graphed(lambda x: x @ x, warmup=1, limit=2, stream=stream)
    for side in 2, 2, 3, 3:
        fast(rand(side, side))
    assert workspaces().count(True) == 2
    for side in 3, 4, 4, 3:
        torch.testing.assert_close(fast(x := rand(side, side)), x @ x)
    assert alive(graphs) == [False, True, True]


@pytest.mark.gpu
def test_an_upscaler_replays_a_size_that_repeats(graphs):
    model, pairs = randomised(MODELS["nafssr"]()), torch.rand(3, 2, 3, 6, 16)
    expected, upscaler = [sa.upscale(*pair, weights=model) for pair in pairs], Upscaler(model)
    torch.testing.assert_close([upscaler(*pair) for pair in pairs], expected)
    assert replays(graphs) == [2]


@pytest.mark.gpu
def test_a_loop_of_single_calls_reserves_no_more_memory():
    model, reserved = MODELS["nafssr"]().cuda(), []
    for _ in range(6):
        sa.upscale(*torch.rand(2, 3, 6, 16), weights=model)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]


@pytest.mark.gpu
def test_a_training_stage_is_replayed_and_its_graph_ends_with_it(graphs, tmp_path):
    model = {"width": 16, "blocks": 2, "scale": 2}
    gc.disable()
    try:
        train(Recipe("NAFSSR", model, {"mse": 1}, steps=5, batch=1, crop=(6, 16)), SCENES, tmp_path)
        assert (replays(graphs), alive(graphs)) == ([2], [False])
    finally:
        gc.enable()


@pytest.mark.gpu
def test_a_users_own_model_is_trained_without_a_graph(graphs, tmp_path):
    recipe = Recipe("SLEDNet", losses={"smooth_l1": 1}, steps=5, batch=1, crop=(8, 8))
    train(recipe, SCENES, tmp_path, model=Matcher())
    assert not graphs
