"""Train SLED-Net, or one of its ablations, for disparity estimation.

    python examples/train_sled_net.py runs/sled                    a quick try, with no download
    python examples/train_sled_net.py runs/sled --scene-flow DIR --kitti2015 DIR    the paper's

Start it with `torchrun --nproc-per-node gpu` for several GPUs, and again to resume it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import typer

from stereo_accel.data import open_dataset
from stereo_accel.training import RECIPES, train


def main(
    folder: Path,
    scene_flow: Path | None = None,
    kitti2015: Path | None = None,
    network: Literal[
        "sled-net", "scc", "1-hourglass", "2-hourglasses", "3-hourglasses"
    ] = "sled-net",
    steps: int | None = None,
) -> None:
    (recipe,) = RECIPES[network]
    if scene_flow:
        scenes = open_dataset("sceneflow", scene_flow)
    else:
        scenes = open_dataset("generated")
        model = recipe.model | {"max_disparity": 64}
        recipe = replace(recipe, model=model, steps=100, batch=2, crop=(64, 128))
    kitti = open_dataset("kitti2015", kitti2015) if kitti2015 else None

    recipe = replace(recipe, steps=steps or recipe.steps)
    weights = train(recipe, [scenes], folder / "pretrained", resume=True)
    if kitti:
        tuning = replace(RECIPES["sled-net-kitti"][0], steps=steps)
        tuning = replace(tuning, architecture=recipe.architecture, head_weights=recipe.head_weights)
        weights = train(tuning, [kitti], folder / "kitti", init=weights, resume=True)
    print(weights)


if __name__ == "__main__":
    typer.run(main)
