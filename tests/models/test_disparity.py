import copy
import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F
from skimage.data import stereo_motorcycle

import stereo_accel as sa
from benchmarks.case import Setting, Shape
from benchmarks.cases import CASES
from benchmarks.count import count
from stereo_accel.kernels.runtime.launch import TritonKernel
from stereo_accel.models import PSMNet, SLEDNet
from tests.support.golden import golden_state_dict, golden_views, load_golden
from tests.support.parity import DEVICE, DTYPES, GPU, OperatorLog, randomised, relative_error


def views(height, width, batch=1):
    return torch.rand(2, batch, 3, height, width, device=DEVICE).unbind()


def shallow(model):
    """Without a GPU, one block in each feature stage: the interpreter is slow."""
    for name in () if GPU else ("layer1", "layer2", "layer3", "layer4"):
        del getattr(model.feature_extraction, name)[1:]
    return model.to(DEVICE)


def motorcycle(height, width):
    """The real pair at an eighth of its size, and its disparity."""
    left, right, truth = (torch.from_numpy(array).float() for array in stereo_motorcycle())
    pair = F.avg_pool2d(torch.stack([left, right]).movedim(-1, 1) / 255, 8)
    truth = truth[None, 4::8, 4::8].nan_to_num(posinf=0) / 8
    return [x[..., :height, :width].to(DEVICE) for x in (pair[:1], pair[1:], truth)]


def calibrated(model, left, right):
    """In eval mode, with running statistics that keep the signal alive through every layer."""
    for layer in model.modules():
        if hasattr(layer, "momentum"):
            layer.momentum = 1.0
    with torch.no_grad(), sa.backend("reference"):
        model.train()(*(torch.cat([x, x.flip(1), x.flip(2), 1 - x]) for x in (left, right)))
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "settings", "parameters", "loss_weights"),
    [
        (SLEDNet, {}, 4_861_280, (1, 1)),
        (SLEDNet, {"regulariser": "scc"}, 3_838_848, (1,)),
        (PSMNet, {}, 5_224_768, (0.5, 0.7, 1)),
        (PSMNet, {"hourglasses": 2}, 4_642_528, (1, 1)),
        (PSMNet, {"hourglasses": 1}, 4_060_288, (1,)),
    ],
)
def test_every_variant_has_its_size_and_trains(kind, settings, parameters, loss_weights):
    model = kind(22, -5, **settings).to(DEVICE)
    assert sum(p.numel() for p in model.parameters()) == parameters
    assert model.loss_weights == loss_weights
    assert kind(**json.loads(json.dumps(model.settings))).settings == model.settings

    maps = model(*views(33, 35))
    assert [(m.shape, m.dtype) for m in maps] == [((1, 33, 35), torch.float32)] * len(loss_weights)
    sum(each.mean() for each in maps).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())


def test_psmnet_matches_the_published_model():
    golden = load_golden("psmnet")
    model = PSMNet(int(golden["max_disparity"])).eval()
    model.load_state_dict(golden_state_dict(golden))
    with torch.no_grad():
        out = model.to(DEVICE)(*(view.to(DEVICE) for view in golden_views(golden)))
    assert (out[0, ::3, ::3].cpu() - torch.from_numpy(golden["output"])).abs().max() < 0.01


@pytest.mark.parametrize(("low", "high"), [(0, 100), (-16, 16), (-7, 2), (30, 31)])
def test_a_peak_in_the_cost_is_read_at_its_disparity(low, high, monkeypatch):
    """Level `n` of the volume pairs features `n` apart, and stands for `4n` to `4n + 3`."""
    model, wanted = SLEDNet(high, low).to(DEVICE).eval(), (low + high) // 2 // 4

    def volume_with_peak(left, right, levels, columns):
        cost = left.new_zeros(1, 1, len(levels), *left.shape[2:])
        cost[:, :, levels.index(wanted)] = 1000
        return cost

    monkeypatch.setattr(model, "_first_volume", volume_with_peak)
    monkeypatch.setattr(model, "_regularise", lambda cost: [cost])
    with torch.no_grad():
        out = model(*views(32, 32))
    assert low <= out.min() <= out.max() <= high - 1
    assert (out - (4 * wanted + 1.5)).abs().max() <= 1


def small(kind=SLEDNet, *arguments, **settings):
    return kind(*arguments, feature_blocks=(1, 1, 1, 1), **settings).to(DEVICE)


@pytest.mark.parametrize("disparities", [range(-7, 22), range(8, 40)])
def test_a_range_for_one_call_is_a_model_with_that_range(disparities):
    pair = views(32, 40)
    model = calibrated(small(SLEDNet, 16), *pair)
    other = small(SLEDNet, disparities.stop, disparities.start).eval()
    other.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert torch.equal(model(*pair, disparities), other(*pair))
        assert torch.equal(model.right_disparity(*pair, disparities), other.right_disparity(*pair))


def test_the_steps_alone_give_the_estimate():
    pair = views(30, 128)
    model = calibrated(small(PSMNet, 24, -4, hourglasses=1), *pair)
    with torch.no_grad():
        found = model.estimate(*pair)
        features = [model.feature_extraction(model.prepare(view)) for view in pair]
        steps = [*features, *model.costs(*features)]
        torch.testing.assert_close(steps, [*found[2:4], *found.costs], atol=1e-3, rtol=1e-3)
        assert torch.equal(found.maps[0], model(*pair))
        assert (found.levels, found.costs[0].shape) == (range(-1, 7), (1, 7, 8, 32))
        # Beyond the regulariser's reach, a crop changes nothing.
        (cropped,) = model.costs(*features, columns=slice(4, 32))
        torch.testing.assert_close(cropped[..., -4:], steps[2][..., -4:], atol=1e-3, rtol=1e-3)


def test_idle_parts_can_be_left_out(tmp_path):
    pair = views(32, 40)
    model = calibrated(SLEDNet(16, feature_blocks=(2, 2, 1, 1)).to(DEVICE), *pair)
    features = model.feature_extraction
    blocks = features.layer1[0], features.layer2[0], features.layer2[1], features.layer4[0]
    branches = (getattr(features, f"branch{index}")[1] for index in "1234")
    for _, norm in *(block.conv2 for block in blocks), *branches:
        norm.weight.data.zero_()
    sa.save(model.without_idle_parts(), tmp_path / "small.safetensors")
    smaller = sa.load(tmp_path / "small.safetensors").to(DEVICE)
    assert (smaller.feature_blocks, smaller.pyramid) == ((2, 1, 1, 0), False)
    with torch.no_grad():
        torch.testing.assert_close(smaller(*pair), model(*pair), atol=1e-3, rtol=0)


def test_padding_goes_on_the_top_and_right():
    left, right = views(40, 50)
    model = calibrated(shallow(PSMNet(16)), left, right)
    mean = torch.tensor([0.485, 0.456, 0.406], device=DEVICE)[:, None, None]
    padded = [F.pad(view - mean, (0, 14, 8, 0)) + mean for view in (left, right)]
    with torch.no_grad():
        torch.testing.assert_close(
            model(left, right), model(*padded)[:, 8:, :50], atol=1e-2, rtol=0
        )


def test_the_right_disparity_is_the_mirrored_problem():
    left, right = views(32, 40)
    model = calibrated(shallow(SLEDNet(16)), left, right)
    with torch.no_grad():
        mirrored = model(right.flip(-1), left.flip(-1))
        assert torch.equal(model.right_disparity(left, right), mirrored.flip(-1))
        assert len(model.train().right_disparity(left, right)) == 2


@pytest.mark.parametrize("size", [(12, 70), (40, 33), (65, 66)])
def test_cascaded_pooling_is_pooling_by_each_window(size):
    layers, seen = SLEDNet(feature_blocks=(0, 1, 1, 0)).feature_extraction.eval(), []
    image = torch.randn(1, 3, *(4 * side for side in size)) + 1
    layers.lastconv.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        layers(image)
        for index in "1234":  # a hook makes each branch pool for itself
            getattr(layers, f"branch{index}").register_forward_hook(lambda *_: None)
        layers(image)
    torch.testing.assert_close(*seen)


def test_training_on_the_kernels_follows_the_reference():
    # At 32x64 the coarsest norms would see two values a channel, which makes training chaotic.
    left, right, truth = motorcycle(32, 32)
    start, curves, states = shallow(SLEDNet(32)), [], []
    for backend in ("reference", "kernel"):
        model, curve = copy.deepcopy(start), []
        optimiser = torch.optim.SGD(model.parameters(), 1e-4)
        with sa.backend(backend), OperatorLog() as log:
            for step in range(steps := 6 if GPU else 3):
                loss = sum(F.smooth_l1_loss(each, truth) for each in model(left, right))
                curve.append(loss.item())
                if step < steps - 1:
                    optimiser.zero_grad()
                    loss.backward()
                    optimiser.step()
        curves.append(torch.tensor(curve))
        states.append(torch.cat([b.flatten() for b in model.buffers() if b.is_floating_point()]))
    assert {"expand_taps_backward", "normalise_backward", "resize_backward"} <= set(log.names)
    fall = curves[0][0] - curves[0][-1]
    assert fall > 0.02 * curves[0][0]
    assert (curves[1] - curves[0]).abs().max() < (0.1 if GPU else 0.005) * fall
    assert relative_error(states[1], states[0]) < 1e-2


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("kind", [SLEDNet, PSMNet] if GPU else [SLEDNet])
def test_half_precision_errs_at_most_twice_as_much_as_plain_pytorch(kind, dtype):
    left, right, _ = motorcycle(*((62, 92) if GPU else (32, 32)))
    if kind is SLEDNet:  # trained weights: with random ones, either side may be the unlucky one
        model = shallow(sa.load("sled-net", max_disparity=32))
    else:
        model = calibrated(randomised(shallow(kind(32))), left, right)
    with torch.no_grad():
        with sa.backend("reference"):
            exact = model(left, right)
            with torch.autocast(DEVICE, dtype):
                plain = model(left, right)
        with sa.backend("kernel"), torch.autocast(DEVICE, dtype), OperatorLog() as log:
            ours = model(left, right)
    assert {"convolve", "expand_taps_folded", "normalise_in_place", "single_output"} <= set(
        log.names
    )
    assert "normalise_by_running" not in log.names
    assert exact.std() > 0.1
    assert (ours - exact).abs().mean() <= 2 * (plain - exact).abs().mean()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("kind", [SLEDNet, PSMNet])
def test_a_half_precision_step_errs_at_most_twice_as_much_as_plain_pytorch(kind):
    left, right, truth = motorcycle(64, 64)
    start, results = shallow(kind(32)), []
    for backend, half in ("reference", False), ("reference", True), ("kernel", True):
        model = copy.deepcopy(start)
        with sa.backend(backend), torch.autocast(DEVICE, torch.float16, half):
            maps = model(left, right)
        sum(F.mse_loss(each, truth) for each in maps).backward()
        gradients = [each.grad for each in model.parameters()]
        parts = maps, gradients, [each for each in model.buffers() if each.is_floating_point()]
        results.append([torch.cat([each.flatten() for each in part]) for part in parts])
    for exact, plain, ours in zip(*results, strict=True):
        assert relative_error(ours, exact) <= 2 * relative_error(plain, exact) < 0.5


def counted(name, shape, mode, dtype):
    (case,) = (case for case in CASES if (case.group, case.name) == ("model", name))
    if mode == "forward":
        kind = type(case.subject(shape))
        case = dataclasses.replace(case, subject=lambda shape: kind(384))
    return count(Setting(case, shape, mode, dtype, True))[0]


@pytest.mark.parametrize(
    ("name", "stock_gib", "gigabytes", "launches"),
    [("SLED-Net", 3.1, 19.5, 730), ("PSMNet", 3.8, 23.8, 790)],
)
def test_counted_memory_and_traffic(name, stock_gib, gigabytes, launches):
    """`stock_gib` is what compiled bfloat16 PyTorch took for the same step on an H100."""
    step = counted(name, Shape(3, 256, 512), "training", "bf16")
    assert step["Peak MiB"] / 1024 <= stock_gib / 2
    assert step["GB moved"] <= gigabytes and step["Launches"] <= launches
    assert counted(name, Shape(1, 2000, 3000), "forward", "fp32")["Peak MiB"] / 1024 < 20


def test_a_training_step_compiles_few_kernels(monkeypatch):
    variants, list_candidates = set(), TritonKernel._list_candidates

    def note(kernel, arguments, device):
        variants.add(kernel._key(arguments))
        return list_candidates(kernel, arguments, device)

    monkeypatch.setattr(TritonKernel, "_list_candidates", note)
    counted("SLED-Net", Shape(3, 256, 512), "training", "bf16")
    assert 20 < len(variants) <= 53


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [SLEDNet, PSMNet])
def test_a_six_megapixel_pair_fits_24_gb(kind):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB free")
    model = kind(384).to(DEVICE, torch.bfloat16).eval()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        assert model(*views(2000, 3000)).isfinite().all()
    assert torch.cuda.max_memory_allocated() < 20e9


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="max_disparity must exceed min_disparity, got 8 and 8"):
        SLEDNet(8, 8)
    with pytest.raises(TypeError, match="must be integers"):
        PSMNet(64.5)
    with pytest.raises(ValueError, match="regulariser"):
        SLEDNet(regulariser="unet")
    for blocks in (1, 0, 1, 1), (1, 1, 1), (1, 1, 1, 10**9), 3:
        with pytest.raises(ValueError, match="feature_blocks must be four counts"):
            SLEDNet(feature_blocks=blocks)
    with pytest.raises(ValueError, match="disparities must rise in steps of 1"):
        small()(*views(32, 32), range(0, 8, 2))
    with pytest.raises(ValueError, match="hourglasses"):
        PSMNet(hourglasses=4)
    with pytest.raises(ValueError, match="left and right differ in size"):
        PSMNet()(torch.rand(1, 3, 32, 32), torch.rand(1, 3, 32, 33))
