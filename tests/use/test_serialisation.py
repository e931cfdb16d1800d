import argparse
import json
import pickle
import re
import struct
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.utils import parametrizations, prune

import stereo_accel as sa
from stereo_accel.serialisation import BUNDLED
from stereo_accel.serialisation.loading import locate
from stereo_accel.serialisation.reading import read_file
from stereo_accel.training.checkpoint import write_checkpoint
from tests.support.golden import golden_state_dict, golden_views, load_golden


def assert_same_model(found, expected):
    assert type(found) is type(expected) and found.settings == expected.settings
    assert not any(module.training for module in found.modules())
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def tiny():
    return sa.models.NAFSSR(scale=2, width=4, blocks=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sa.models.NAFSSR(scale=3, width=4, blocks=2, pool_window=(9, 27)),
        lambda: sa.models.MarsSQE("S", attention=False),
        lambda: sa.models.SLEDNet(40, -8, regulariser="scc"),
        lambda: sa.models.PSMNet(100, hourglasses=1, align_corners=True),
    ],
)
def test_a_saved_model_loads_with_its_settings(tmp_path, make):
    model = make()
    sa.save(model, tmp_path / "weights")
    state = torch.get_rng_state()
    assert_same_model(sa.load(tmp_path / "weights"), model)
    assert torch.equal(torch.get_rng_state(), state)


def test_wrapped_and_channels_last_models_save_as_plain_ones(tmp_path):
    model = tiny().to(memory_format=torch.channels_last)
    sa.save(torch.compile(torch.nn.DataParallel(model), backend="eager"), tmp_path / "a")
    assert_same_model(sa.load(tmp_path / "a"), model.cpu())
    with pytest.raises(TypeError, match="Linear"):
        sa.save(torch.nn.Linear(1, 1), tmp_path / "b")


def test_half_precision_files_keep_what_would_overflow(tmp_path):
    model = tiny()
    model.intro.bias.data.fill_(1e6)
    sa.save(model, tmp_path / "a", dtype=torch.float16)
    loaded = sa.load(tmp_path / "a")
    assert torch.equal(loaded.intro.bias, model.intro.bias)
    assert torch.equal(loaded.intro.weight, model.intro.weight.half().float())


def test_settings_override_those_stored(weights):
    assert sa.load(weights["disparity"], max_disparity=80).max_disparity == 80
    with pytest.raises(ValueError, match=r"upscale\.safetensors.*max_disparity"):
        sa.load(weights["upscale"], max_disparity=80)


def assert_golden_nafssr(path):
    golden = load_golden("nafssr")
    with torch.no_grad():
        output = torch.cat(sa.load(path)(*golden_views(golden)), 1)[0, :, ::5, ::5]
    np.testing.assert_allclose(output, golden["output"].reshape(output.shape), atol=1e-4)


def version_1(architecture, settings):
    return {
        "format": "stereo_accel",
        "format_version": "1",
        "architecture": architecture,
        "settings": json.dumps(settings),
    }


def test_a_version_1_file_gives_the_same_output_in_every_release(tmp_path):
    golden = load_golden("nafssr")
    settings = {name: int(golden[name]) for name in ("scale", "width", "blocks")}
    settings |= {"drop_path": 0.0, "pool_window": [45, 135]}
    save_file(golden_state_dict(golden), tmp_path / "a", version_1("NAFSSR", settings))
    assert_golden_nafssr(tmp_path / "a")


DISPARITIES = {"max_disparity": 64, "min_disparity": 0, "align_corners": False}


@pytest.mark.parametrize(
    ("architecture", "settings", "checksum"),
    [
        ("MarsSQE", {"size": "S", "attention": True}, 817833873),
        ("MarsSQE", {"size": "S", "attention": False}, 3691649097),
        ("SLEDNet", DISPARITIES | {"regulariser": "sled"}, 1055849533),
        ("SLEDNet", DISPARITIES | {"regulariser": "scc"}, 695774979),
        ("PSMNet", DISPARITIES | {"hourglasses": 3}, 2405892913),
    ],
)
def test_version_1_names_and_shapes_are_fixed(tmp_path, architecture, settings, checksum):
    """If this fails, older files no longer open: add a format version that converts them."""
    sa.save(getattr(sa.models, architecture)(**settings), tmp_path / "a")
    with safe_open(tmp_path / "a", "pt") as file:
        names, metadata = file.keys(), file.metadata()
        shapes = sorted((name, file.get_slice(name).get_shape()) for name in names)
    assert json.loads(metadata["settings"]) == settings
    assert len(metadata.pop("sha256")) == 64
    assert metadata == version_1(architecture, json.loads(metadata["settings"]))
    assert zlib.crc32(json.dumps(shapes).encode()) == checksum


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    model = tiny()
    metadata = version_1("NAFSSR", model.settings) | {"format_version": "2"}
    save_file(model.state_dict(), tmp_path / "a", metadata)
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        sa.load(tmp_path / "a")


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_weights_load_by_name(name):
    expected = {"m": sa.models.MarsSQE, "n": sa.models.NAFSSR, "s": sa.models.SLEDNet}[name[0]]
    with safe_open(locate(name), "pt") as file:
        assert "sha256" in file.metadata()
    model = sa.load(name)
    assert type(model) is expected
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_run_loads_from_its_last_stage_or_its_checkpoint(tmp_path):
    first, last, raw = tiny(), tiny(), tiny()
    sa.save(first, tmp_path / "stage-1/weights.safetensors")
    sa.save(last, tmp_path / "stage-2/weights.safetensors")
    run = {"recipe": {"architecture": "NAFSSR"}, "settings": raw.settings}
    write_checkpoint(tmp_path / "stage-3/plain", 0, run, {"model": raw})
    write_checkpoint(tmp_path / "stage-3/ema", 0, run, {"model": raw, "averaged": first})
    assert_same_model(sa.load(tmp_path), last)
    assert_same_model(sa.load(tmp_path / "stage-1"), first)
    assert_same_model(sa.load(tmp_path / "stage-3/plain"), raw)
    assert_same_model(sa.load(tmp_path / "stage-3/ema"), first)


def prefixed(state, prefix="module."):
    return {f"{prefix}{name}": tensor for name, tensor in state.items()}


def test_published_nafssr_gives_the_authors_output(tmp_path):
    torch.save({"params": golden_state_dict(load_golden("nafssr"))}, tmp_path / "a.pth")
    assert_golden_nafssr(tmp_path / "a.pth")


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save({"params": prefixed(state)}, path),
        lambda state, path: torch.save({"params": tiny().state_dict(), "params_ema": state}, path),
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save(
            {"state_dict": state, "loss": np.float64(1), "args": argparse.Namespace(lr=1)}, path
        ),
        lambda state, path: torch.save(
            {"net": state, "rng": np.random.get_state(), "folder": path, "best": torch.ones(())},
            path,
        ),
        lambda state, path: torch.save(
            {"model_state_dict": tiny().state_dict(), "ema": {"module": state}}, path
        ),
        lambda state, path: torch.save(
            {"state_dict": prefixed(state, "model._orig_mod.") | {"loss.vgg": torch.ones(1)}}, path
        ),
        lambda state, path: torch.save({"teacher": tiny().state_dict(), "student": state}, path),
    ],
)
def test_published_containers(tmp_path, write):
    model = tiny()
    write(model.state_dict(), tmp_path / "a.pth")
    assert_same_model(sa.load(tmp_path / "a.pth"), model)


def test_published_psmnet_gives_the_authors_output(tmp_path):
    golden = load_golden("psmnet")
    torch.save({"epoch": 10, "state_dict": prefixed(golden_state_dict(golden))}, tmp_path / "a.tar")
    model = sa.load(tmp_path / "a.tar", max_disparity=int(golden["max_disparity"]))
    with torch.no_grad():
        output = model(*golden_views(golden))[0, ::3, ::3]
    np.testing.assert_allclose(output, golden["output"].reshape(output.shape), atol=0.01)


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as byte strings, and storage as if it were on a GPU."""

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, str | bytes):
            return super().save(value, save_persistent_id)
        raw = value if isinstance(value, bytes) else value.replace("cpu", "cuda:0").encode()
        return self.write(pickle.SHORT_BINSTRING + struct.pack("B", len(raw)) + raw)


@pytest.mark.filterwarnings("error")
def test_old_psmnet_files_align_corners(tmp_path):
    model = sa.models.PSMNet(hourglasses=2, align_corners=True)
    state = {name: tensor for name, tensor in model.state_dict().items() if "tracked" not in name}
    python2 = types.SimpleNamespace(__name__="pickle", Pickler=Python2Pickler, dump=pickle.dump)
    contents = {"state_dict": prefixed(state), "test_loss": np.float64(0.1)}
    torch.save(contents, tmp_path / "a.tar", python2, _use_new_zipfile_serialization=False)
    assert_same_model(sa.load(tmp_path / "a.tar"), model)
    assert not sa.load(tmp_path / "a.tar", align_corners=False).settings["align_corners"]


@pytest.mark.parametrize("share", [0, 0.0001, 0.1, 0.5, 0.999])
@pytest.mark.parametrize("kind", ["ours", "zip", "legacy"])
def test_a_cut_off_checkpoint_is_named(tmp_path, kind, share):
    path = tmp_path / "cut.bin"
    if kind == "ours":
        sa.save(tiny(), path)
    else:
        torch.save(tiny().state_dict(), path, _use_new_zipfile_serialization=kind == "zip")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"cut\.bin is cut off"):
        sa.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("body.1.module.blk.beta"), r"blk\.beta is missing"),
        (lambda state: state.update(extra=torch.ones(1)), "extra is not expected"),
        (lambda state: state.update({"intro.bias": torch.ones(9)}), r"is \[9\], not \[4\]"),
        (lambda state: state["intro.bias"].fill_(torch.nan), r"intro\.bias holds NaN"),
    ],
)
def test_nothing_is_partly_loaded(tmp_path, change, message):
    state = tiny().state_dict()
    change(state)
    torch.save(state, tmp_path / "odd.pth")
    with pytest.raises(ValueError, match=rf"odd\.pth.*{message}"):
        sa.load(tmp_path / "odd.pth")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save(torch.nn.Linear(1, 1).state_dict(), path), "not a NAFSSR"),
        (lambda path: save_file({"x": torch.ones(1)}, path), "not a NAFSSR"),
        (lambda path: torch.save(torch.ones(1), path), "holds a Tensor"),
        (lambda path: torch.save({"test_loss": 1.0}, path), "no state dict"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "pickled object.*Linear"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "not a checkpoint.*DOCTYPE"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, write, message):
    write(tmp_path / "foreign.pth")
    with pytest.raises(ValueError, match=rf"foreign\.pth.*{message}"):
        sa.load(tmp_path / "foreign.pth")


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_never_runs(tmp_path, zipped):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    contents = {"params": tiny().state_dict(), "extra": Toucher()}
    torch.save(contents, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match="pickled object"):
        sa.load(tmp_path / "a.pth")
    assert not (tmp_path / "touched").exists()


def test_an_unknown_name_lists_the_bundled_ones():
    with pytest.raises(FileNotFoundError, match=r"slednet .*sled-net"):
        sa.load("slednet")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.intro.bias.data.fill_(torch.nan), "intro.bias holds NaN"),
        (lambda model: model.double().intro.bias.data.fill_(1e300), "intro.bias holds NaN"),
        (lambda model: parametrizations.weight_norm(model.intro), "intro.weight is missing"),
        (lambda model: prune.identity(model.intro, "bias"), "intro.bias is missing"),
        (lambda model: model.body.pop(1), "blocks=1"),
        (lambda model: model.up.append(torch.nn.Sigmoid()), "Sigmoid layers"),
    ],
)
def test_what_would_not_open_again_is_not_written(tmp_path, spoil, message):
    model = tiny()
    sa.save(model, tmp_path / "a")
    before = (tmp_path / "a").read_bytes()
    spoil(model)
    with pytest.raises(ValueError, match=f"a was not written.*{message}"):
        sa.save(model, tmp_path / "a")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_full_disk_is_reported_with_the_files_name(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"No space left.*mine\.safetensors"):
        sa.save(tiny(), tmp_path / "mine.safetensors")


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("NAFSSR", {"blocks": 10**9}),
        ("NAFSSR", {"width": 10**6}),
        ("NAFSSR", {"scale": 10**30}),
        ("NAFSSR", {"width": [4]}),
        ("NAFSSR", {"pool_window": "wide"}),
        ("NAFSSR", {"drop_path": float("nan")}),
        ("MarsSQE", {"size": {}}),
        ("SLEDNet", {"max_disparity": 10**12}),
        ("SLEDNet", {"min_disparity": "low"}),
        ("SLEDNet", {"feature_blocks": [10**9] * 4}),
        ("PSMNet", {"hourglasses": 10**9}),
        ("Module", {}),
    ],
)
def test_absurd_settings_are_refused_before_anything_is_built(tmp_path, architecture, settings):
    model = tiny()
    settings = model.settings | settings if architecture == "NAFSSR" else settings
    save_file(model.state_dict(), tmp_path / "odd", version_1(architecture, settings))
    with pytest.raises(ValueError, match=r"odd (cannot be loaded as|holds an unknown)"):
        sa.load(tmp_path / "odd")


def test_a_small_file_cannot_ask_for_a_huge_model(tmp_path):
    state = tiny().state_dict() | {"intro.weight": torch.ones(1).expand(10**6, 3, 3, 3)}
    torch.save(state, tmp_path / "odd")
    with pytest.raises(ValueError, match="far too few"):
        sa.load(tmp_path / "odd")


def test_a_file_with_two_models_and_no_sign_of_which_is_refused(tmp_path):
    torch.save({"first": tiny().state_dict(), "second": tiny().state_dict()}, tmp_path / "a")
    with pytest.raises(ValueError, match="several such models, under 'first/', 'second/'"):
        sa.load(tmp_path / "a")


def test_any_module_can_take_the_weights_whole_or_not_at_all(tmp_path):
    def make(outputs=3):
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, outputs))

    saved, other = make(), make(4)
    adam = torch.optim.Adam(saved.parameters())
    contents = {"model_state": prefixed(saved.state_dict()), "optimizer": adam.state_dict()}
    torch.save(contents, tmp_path / "a")
    torch.testing.assert_close(
        sa.load(tmp_path / "a", into=make()).state_dict(), saved.state_dict()
    )
    before = other[0].weight.clone()
    with pytest.raises(ValueError, match=r"1\.weight is \[3, 2\], not \[4, 2\]"):
        sa.load(tmp_path / "a", into=other)
    assert torch.equal(other[0].weight, before)


def test_openstereos_psmnet(tmp_path):
    model = sa.models.PSMNet(64, align_corners=True, chained_skips=True)
    state = {"DispProcessor.disp_processor.disp_regression.weight": torch.ones(1, 1, 64, 1, 1)}
    for name, tensor in model.state_dict().items():
        name = re.sub(r"\.(conv[134])\.0\.", r".\1.", name)
        stepped = r"(firstconv|lastconv|dres[01]|classif\d)\.(\d)"
        name = re.sub(stepped, lambda found: f"{found[1]}.{int(found[2]) // 2}", name)
        name = f"CostProcessor.aggregator.{name}"
        name = name.replace("CostProcessor.aggregator.feature_extraction", "Backbone")
        state[name] = tensor
        if name.endswith("downsample.1.running_mean"):
            state[name] = state[name.replace("1.running_mean", "0.bias")] = tensor + 0.5
    torch.save({"epoch": 14, "model_state": state}, tmp_path / "a.pth")
    assert_same_model(sa.load(tmp_path / "a.pth"), model)


def test_provenance_comes_back_and_changes_nothing_else(tmp_path):
    model = tiny()
    sa.save(model, tmp_path / "a", provenance={"seed": np.int64(3)})
    sa.save(model, tmp_path / "b")
    assert [sa.serialisation.read_provenance(tmp_path / name) for name in "ab"] == [{"seed": 3}, {}]
    assert_same_model(sa.load(tmp_path / "a"), model)


@pytest.mark.parametrize("kind", ["weights", "checkpoint", "bundled"])
@pytest.mark.parametrize("damage", ["second half", "one bit", "settings"])
def test_damage_that_leaves_a_valid_file_fails_the_checksum(tmp_path, kind, damage):
    path, model = tmp_path / "a", tiny()
    if kind == "checkpoint":
        run = {"architecture": "NAFSSR", "settings": model.settings}
        write_checkpoint(path, 0, run, {"model": model})
    else:
        sa.save(model, path)
    data = bytearray((locate("nafssr-t-x2") if kind == "bundled" else path).read_bytes())
    header = 8 + int.from_bytes(data[:8], "little")
    if damage == "second half":
        middle = (header + len(data)) // 2
        data[middle:] = bytes(len(data) - middle)
    elif damage == "one bit":
        data[header + 8] ^= 1
    else:
        data[data.index(b"drop_path") + 15] = ord("3")
    path.write_bytes(data)
    with pytest.raises(ValueError, match="do not match its checksum"):
        sa.load(path)


def without_checksum(source, path):
    """The file as release 0.2.0 wrote it."""
    with safe_open(source, "pt") as file:
        metadata = {name: value for name, value in file.metadata().items() if name != "sha256"}
    save_file(load_file(source), path, metadata)


@pytest.mark.parametrize("name", [*BUNDLED, "checkpoint-v1", "checkpoint-0.2.0"])
def test_a_released_file_opens_unless_part_of_it_is_zeros(tmp_path, name):
    frozen = Path(__file__).parents[1] / f"training/{name}.safetensors"
    without_checksum(locate(name) if name in BUNDLED else frozen, path := tmp_path / "a")
    assert read_file(path)[0]
    whole = path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    for shares in (0.5, 1), (0.9, 1), (0.2, 0.8):
        start, stop = (header + int(share * (len(whole) - header)) for share in shares)
        path.write_bytes(whole[:start] + bytes(stop - start) + whole[stop:])
        with pytest.raises(ValueError, match="only zeros"):
            sa.load(path)


@pytest.mark.parametrize("pruned", [1, 8, 12])
def test_a_released_file_may_have_zeros_in_its_last_layer(tmp_path, pruned):
    model = sa.models.NAFSSR(scale=2, width=8, blocks=1).eval()
    model.up[0].weight.data[-pruned:] = 0
    sa.save(model, tmp_path / "a")
    without_checksum(tmp_path / "a", tmp_path / "b")
    assert_same_model(sa.load(tmp_path / "b"), model)
