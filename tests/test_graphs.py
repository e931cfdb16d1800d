import copy

import pytest
import torch

import stereo_accel as sa
from tests.support.fake_graphs import imitate_cuda_graphs

MODELS = {
    "nafssr": lambda: sa.models.NAFSSR(width=16, blocks=1),
    "sled-net": lambda: sa.models.SLEDNet(16),
    "marssqe": lambda: sa.models.MarsSQE("S"),
}


@pytest.fixture(params=["imitated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    imitate_cuda_graphs(monkeypatch)
    return "cpu"


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_replayed_model_gives_the_models_results_and_they_stay(name, device):
    model = MODELS[name]().to(device).eval()
    pairs = torch.rand(4, 2, 1, 3, 32, 32, device=device)
    expected, calls = [model(*pair) for pair in pairs], count_calls(model)
    fast = sa.graphed(model, warmup=1)
    torch.testing.assert_close([fast(*pair) for pair in pairs], expected)
    assert len(calls) == 2


def test_a_training_step_is_neither_lost_nor_repeated(device):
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

    model, inputs = torch.nn.Linear(4, 4, device=device), torch.rand(6, 3, 4, device=device)
    expected = run(copy.deepcopy(model), lambda step: step)
    torch.testing.assert_close(run(model, sa.graphed), expected)


@torch.no_grad()
def test_a_recording_never_goes_stale(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device).eval()
    fast, x = sa.graphed(model, warmup=1), torch.rand(3, 4, device=device)
    replacement = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    changes = [
        lambda: model[0].weight.add_(1),
        lambda: model.load_state_dict(replacement, assign=True),
        lambda: model.half().float(),
        model.train,
    ]
    for change in [lambda: None, *changes]:
        change()
        for _ in range(3):
            torch.testing.assert_close(fast(x), model(x))


def test_shapes_and_other_arguments_each_get_a_recording_up_to_the_limit(device):
    calls = []

    def scale(x, *, by):
        calls.append((len(x), by))
        return {"scaled": x * by}

    fast = sa.graphed(scale, warmup=1, limit=3)
    for _ in range(4):
        for length, by in [(2, 1), (3, 1), (2, 5), (9, 1)]:
            x = torch.rand(length, device=device)
            assert torch.equal(fast(x, by=by)["scaled"], x * by)
    assert [calls.count(call) for call in [(2, 1), (3, 1), (2, 5), (9, 1)]] == [2, 2, 2, 4]


def test_a_model_that_needs_gradients_keeps_them(device):
    model = torch.nn.Linear(2, 2, device=device)
    with pytest.warns(UserWarning, match="not replayed"):
        sa.graphed(model)(torch.rand(2, device=device)).sum().backward()
    assert model.weight.grad is not None


def test_on_the_cpu_every_call_is_an_ordinary_one():
    model = torch.nn.Linear(2, 2)
    fast, calls = sa.graphed(model), count_calls(model)
    assert all(fast(torch.rand(2)).requires_grad for _ in range(6)) and len(calls) == 6
    with pytest.raises(ValueError, match="got 0 and 8"):
        sa.graphed(model, warmup=0)
