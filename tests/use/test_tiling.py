"""Pairs that do not fit in memory, and calls that are replayed."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import stereo_accel as sa
from stereo_accel.inference import Enhancer, Upscaler, tiling
from stereo_accel.inference.precision import true_float32
from stereo_accel.io.images import to_uint8
from tests.use.test_enhance import gain, jpeg


class Doubler(nn.Module):
    """Somebody's own upscaler, with no `scale`, which runs out of memory past `most` pixels."""

    def __init__(self, most=float("inf")):
        super().__init__()
        self.conv, self.most, self.shapes = nn.Conv2d(6, 12, 5, padding=2), most, []

    def forward(self, left, right):
        if left[:, 0].numel() > self.most:
            torch.empty(1 << 60, dtype=torch.uint8)
        self.shapes.append(left.shape)
        both = torch.cat([left, right], 1), torch.cat([right, left], 1)
        return [nn.functional.pixel_shuffle(self.conv(each), 2).sigmoid() for each in both]


@pytest.fixture
def budget(monkeypatch):
    return lambda size: monkeypatch.setattr(tiling, "memory_budget", lambda *_: size)


@given(st.integers(1, 999), st.integers(0, 300), st.integers(1, 70), st.sampled_from([1, 8, 32]))
def test_spans_cover_each_row_once(length, spare, overlap, multiple):
    rows, written, most = list(range(length)), [], 3 * (overlap + -overlap % multiple) + spare
    for padding in 0, -length % multiple:
        for read, keep, write in tiling.split(length, most, overlap, multiple, padding):
            assert rows[read][keep] == rows[write] != [] and len(rows[read]) <= most
            assert read.start == 0 or (
                (read.start + padding) % multiple == 0 < overlap <= keep.start
            )
            written += rows[write]
    assert written == 2 * rows


@pytest.mark.parametrize("size", ["T", "L"])
@pytest.mark.parametrize("shape", [(3000, 4000), (976, 16_384), (16_384, 976)])
def test_the_largest_pairs_are_planned_within_the_budget(size, shape):
    width = sa.models.nafssr.SIZES[size][0]
    for model in sa.models.NAFSSR(width=width, blocks=1), sa.models.MarsSQE(size.replace("T", "S")):
        kind = Upscaler if isinstance(model, sa.models.NAFSSR) else Enhancer
        footprint = kind(model, device="cpu")._footprint()
        budget = tiling.memory_budget(torch.device("cpu"), 768 << 20)
        views = torch.empty(1, 1, *shape, device="meta")
        largest = max(
            tile.read(views).numel() for tile in tiling.tiles(views.shape, footprint, budget)
        )
        assert largest * footprint.bytes_per_pixel <= budget


@pytest.mark.parametrize("shape", [(3, 3, 20, 30), (3, 250, 30), (1, 3, 130, 1000)])
def test_any_module_gives_its_own_output_however_the_pair_is_cut(budget, shape):
    model, pair = Doubler(), torch.rand(2, *shape)
    with torch.no_grad():
        expected = torch.stack(model(*pair.reshape(2, -1, *shape[-3:])))
    upscaler = Upscaler(model, scale=np.int64(2))
    model.shapes.clear()
    budget(1)
    torch.testing.assert_close(torch.stack(upscaler(*pair)).view_as(expected), expected)
    assert len(model.shapes) > 1


@pytest.mark.parametrize("task", ["upscale", "enhance"])
def test_tiles_score_as_the_whole_does(here, scene, budget, task):
    truth = [to_uint8(view[:, 160:272, 300:348]) for view in (scene.left, scene.right)]
    if task == "upscale":
        runner, given = Upscaler(scale=2), [Image.fromarray(view).reduce(2) for view in truth]
    else:
        runner, given = Enhancer(), [jpeg(view, quality=30)[5:] for view in truth]
        truth = [view[5:] for view in truth]
    pair = runner.open(*map(np.asarray, given))
    whole = runner(pair)[0]
    budget(1)
    runner.write(pair, ["l.png", "r.png"])
    assert abs(gain(whole, np.array(Image.open("l.png")), truth[0])) < 0.02


def test_a_module_may_need_padding_and_return_a_dict():
    class Blocky(nn.Module):
        def forward(self, left, right):
            left = nn.functional.pixel_shuffle(nn.functional.pixel_unshuffle(left, 16), 16)
            double = [nn.functional.interpolate(view, scale_factor=2) for view in (left, right)]
            return {"right": double[1], "left": double[0]}

    pair = torch.rand(2, 3, 21, 35)
    found = torch.stack(sa.upscale(*pair, weights=Blocky()))
    assert torch.equal(found, nn.functional.interpolate(pair, scale_factor=2))


def test_running_out_of_memory_makes_the_tiles_smaller():
    model, pair = Doubler(most=20_000), torch.rand(2, 3, 400, 100)
    found = sa.upscale(*pair, weights=model)
    model.most = float("inf")
    torch.testing.assert_close(found, sa.upscale(*pair, weights=model))


def test_a_pair_that_never_fits_is_one_line_and_the_folder_goes_on(cli, here, monkeypatch):
    monkeypatch.setattr("stereo_accel.inference.running.load", lambda _: Doubler(most=5000))
    for side in "lr":
        sa.io.write_image(f"{side}/a.png", torch.rand(3, 80, 80))
        sa.io.write_image(f"{side}/b.png", torch.rand(3, 8, 8))
    printed = cli("upscale l r -o out --device cpu", status=1)
    assert printed.err == "error: not enough memory on cpu for l/a.png, which is 80x80\n"
    assert [path.name for path in (here / "out/left").iterdir()] == ["b.png"]


def test_fp32_turns_tf32_off_and_puts_it_back(monkeypatch, request):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul

    def switches():
        return cudnn.allow_tf32, matmul.allow_tf32, cudnn.conv.fp32_precision, matmul.fp32_precision

    monkeypatch.setattr(cudnn, "allow_tf32", True)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    first, second = true_float32(), true_float32()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert switches() == (False, False, "ieee", "ieee")
    second.__exit__(None, None, None)
    assert switches() == (True, True, "tf32", "tf32")


@pytest.mark.gpu
def test_fp32_is_fp32_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model, pair, seen = Doubler(), torch.rand(2, 3, 8, 8), set()
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.allow_tf32))
    sa.upscale(*pair, weights=model, device="cuda", precision="fp32")
    assert seen == {False} and torch.backends.cudnn.allow_tf32
