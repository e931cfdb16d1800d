"""NAFSSR's modules under a user's edits, against the published structure with the same edits."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import stereo_accel as sa
from stereo_accel.nn import naf, naf_body
from tests.support import published
from tests.support.parity import DEVICE, OperatorLog, randomised


class Adapter(nn.Module):
    """Shows the wrapped layer's tensors, as LoRA libraries do."""

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Conv2d(base.in_channels, base.out_channels, 1)

    def forward(self, x):
        return self.base(x) + self.extra(x)


class NoFusion(nn.Module):
    def forward(self, left, right):
        return left, right


def halve(module, inputs, output):
    return tuple(view / 2 for view in output) if isinstance(output, tuple) else output / 2


EDITS = {
    "hook on a layer": lambda s: s.blk.conv3.register_forward_hook(halve),
    "hook on a norm": lambda s: s.fusion.norm_r.register_forward_hook(halve),
    "hook on a block": lambda s: s.blk.register_forward_hook(halve),
    "hook on a SCAM": lambda s: s.fusion.register_forward_hook(halve),
    "hook on a stage": lambda s: s.register_forward_hook(halve),
    "adapter": lambda s: setattr(s.fusion, "r_proj2", Adapter(s.fusion.r_proj2)),
    "pruning": lambda s: prune.l1_unstructured(s.blk.conv4, "weight", 0.5),
    "parametrisation": lambda s: parametrizations.spectral_norm(s.blk.conv1),
    "other norm": lambda s: setattr(s.blk, "norm2", nn.BatchNorm2d(4)),
    "other pooling": lambda s: s.blk.sca.__setitem__(0, nn.AdaptiveMaxPool2d(1)),
    "longer attention": lambda s: s.blk.sca.append(nn.Sigmoid()),
    "eps": lambda s: setattr(s.blk.norm1, "eps", 0.5),
    "padding": lambda s: setattr(s.blk.conv2, "padding_mode", "reflect"),
    "no bias": lambda s: setattr(s.blk.conv5, "bias", None),
    "scalar gain": lambda s: setattr(s.blk, "beta", nn.Parameter(torch.ones(()))),
    "no fusion": lambda s: setattr(s, "fusion", NoFusion()),
}


def twins(blocks=5, **options):
    theirs = randomised(published.NAFSSR(2, 4, blocks, window=(2, 3), **options))
    ours = sa.models.NAFSSR(scale=2, width=4, blocks=blocks, pool_window=(2, 3)).to(DEVICE)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def pair():
    return torch.rand(2, 2, 3, 3, 5, device=DEVICE).unbind()


def gradients(model, loss):
    named = dict(model.named_parameters())
    return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


@pytest.fixture
def chains(monkeypatch):
    """The numbers of blocks and SCAMs in each fused call."""
    calls, real = [], naf.naf_chain

    def recording(x, blocks=(), fusions=(), **options):
        calls.append((len(blocks), len(fusions)))
        return real(x, blocks, fusions, **options)

    for module in (naf, naf_body):
        monkeypatch.setattr(module, "naf_chain", recording)
    return calls


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_counts_and_unfuses_only_its_own_block(edit, chains):
    (ours, theirs), views = twins(), pair()
    unedited = torch.cat(ours(*views), 1)
    for model in (ours, theirs):
        torch.manual_seed(1)
        EDITS[edit](model.body[2].module)
        model.to(DEVICE)
    chains.clear()
    actual, expected = torch.cat(ours(*views), 1), theirs(torch.cat(views, 1))
    assert chains[0] == chains[-1] == (2, 2) and len(chains) > 2
    assert not torch.allclose(actual, unedited, atol=1e-4)
    torch.testing.assert_close(actual, expected)
    ours_gradients = gradients(ours, actual.square().mean())
    torch.testing.assert_close(ours_gradients, gradients(theirs, expected.square().mean()))


def test_the_kernels_run_on_either_side_of_an_edit_until_it_is_undone():
    model, views = twins(3)[0], [view[:1, :, :1] for view in pair()]
    hook = model.body[1].module.fusion.l_proj1.register_forward_hook(halve)
    for ran in (["naf_chain"] * 3 + ["attention", "naf_chain"], ["naf_chain_in_place"]):
        with torch.no_grad():
            with sa.backend("kernel"), OperatorLog() as log:
                actual = model(*views)
            torch.testing.assert_close(actual, model(*views))
        assert log.names == ran
        hook.remove()


def test_every_module_is_called_when_it_is_hooked_and_nothing_that_it_saw_changes():
    model, seen = twins(2)[0], {}
    views = torch.rand(2, 1, 3, 48, 90, device=DEVICE)  # large enough to be worked on in place

    def record(module, inputs, output):
        seen[module] = output, copy.deepcopy(output)

    with torch.no_grad():
        expected = model(*views)
        for modules in ([model.intro], list(model.modules())):
            for module in modules:
                module.register_forward_hook(record)
            torch.testing.assert_close(model(*views), expected)
            assert seen.keys() == set(modules)
            for output, then in seen.values():
                torch.testing.assert_close(output, then, atol=0, rtol=0)


def test_parts_can_be_called_alone():
    (ours, theirs), features = twins(3), torch.randn(2, 1, 4, 3, 5, device=DEVICE)
    torch.testing.assert_close(ours.body(*features), theirs.body(*features))
    torch.testing.assert_close(ours.body[2](*ours.body[:2](*features)), theirs.body(*features))


@pytest.mark.parametrize("layer", ["blk", "fusion", "fusion.l_proj1"])
def test_an_unfused_scam_still_counts_in_the_consistency_loss(layer):
    model, views, results = twins(3)[0], pair(), []
    model.drop_path = 0.3
    for _ in range(2):
        torch.manual_seed(0)
        for _ in range(4 if DEVICE == "cpu" else 0):  # a GPU's draws depend on how they are grouped
            *outputs, loss = model.train()(*views, return_consistency=True)
            results.append((outputs, loss, gradients(model, loss + outputs[0].mean())))
        results.append(model.eval()(*views, return_consistency=True))
        model.body[1].module.get_submodule(layer).register_forward_hook(lambda *_: None)
    torch.testing.assert_close(results[: len(results) // 2], results[len(results) // 2 :])


def test_a_block_can_have_a_window_of_its_own_and_the_model_sets_them_all(chains):
    (ours, theirs), views = twins(3), pair()
    ours.pool_window = (3, 2)
    ours.body[2].module.blk.pool_window = None
    for stage, window in zip(theirs.body, ([3, 2], [3, 2], [9, 9]), strict=True):
        stage.module.blk.sca[0].kernel_size = window
    torch.testing.assert_close(torch.cat(ours(*views), 1), theirs(torch.cat(views, 1)))
    assert chains == [(2, 2), (1, 1)] and ours.settings["pool_window"] == [3, 2]


def test_an_edited_model_traces_into_one_graph_in_training():
    model, views = twins(3)[0].train(), pair()
    model.drop_path = 0.3
    model.body[1].module.fusion.r_proj2 = Adapter(model.body[1].module.fusion.r_proj2).to(DEVICE)
    torch.compiler.reset()
    results = []
    for call in (model, torch.compile(model, fullgraph=True, backend="eager")):
        torch.manual_seed(0)
        results.append(call(*views, return_consistency=True))
    torch.testing.assert_close(*results)


def test_an_ensemble_under_vmap_on_an_image_large_enough_for_bands():
    blocks, x = [randomised(sa.nn.NAFBlock(2)).cpu() for _ in range(2)], torch.randn(1, 2, 96, 96)
    stacked = torch.func.stack_module_state(blocks)[0]
    with torch.no_grad():
        actual = torch.vmap(lambda each: torch.func.functional_call(blocks[0], each, x))(stacked)
        torch.testing.assert_close(actual, torch.stack([block(x) for block in blocks]))


def test_pam_calls_its_last_layer():
    pam, views = sa.nn.ParallaxAttention(4), torch.randn(2, 1, 4, 3, 5)
    whole = pam(*views).left
    pam.fusion.register_forward_hook(halve)
    torch.testing.assert_close(pam(*views).left, whole / 2)
