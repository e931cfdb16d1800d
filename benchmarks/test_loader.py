"""How long one loader process takes to make a batch of each paper's recipe."""

from itertools import count

import pytest

from stereo_accel import io
from stereo_accel.data import GeneratedScenes, open_dataset
from stereo_accel.data.batches import Batches
from stereo_accel.data.crops import DisparityCrops, JpegCrops, UpscalingCrops
from stereo_accel.data.decoded import DecodedScenes
from stereo_accel.training import RECIPES

CROPS = {
    "nafssr": lambda recipe: UpscalingCrops(recipe.crop, 4),
    "sled-net": lambda recipe: DisparityCrops(recipe.crop, (0, 192)),
    "marssqe": lambda recipe: JpegCrops(recipe.crop, recipe.quality),
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    for scene in GeneratedScenes(2, (490, 700)):
        io.write_image(root / "left" / f"{scene.name}.png", scene.left)
        io.write_image(root / "right" / f"{scene.name}.png", scene.right)
        io.write_disparity(root / "disparity" / f"{scene.name}.pfm", scene.disparity)
    return open_dataset("folder", root)


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "decoded"])
@pytest.mark.parametrize("name", CROPS)
def test_loader(benchmark, scenes, name, cached, tmp_path, capsys):
    (recipe,) = RECIPES[name]
    decoded = DecodedScenes(
        scenes, tmp_path if cached else None, 1e9, with_disparity=name == "sled-net"
    )
    batches, steps = Batches([decoded], CROPS[name](recipe), recipe.batch), count()
    batch = benchmark.pedantic(lambda: batches[next(steps)], rounds=5, warmup_rounds=1)
    assert batch["left"].shape == (recipe.batch, 3, *recipe.crop)
    if benchmark.stats:
        with capsys.disabled():
            print(f"\n{benchmark.name}: {1e3 * benchmark.stats['median']:.0f} ms a batch")
