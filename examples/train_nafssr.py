"""Train SC-NAFSSR for stereo super-resolution.

    python examples/train_nafssr.py runs/nafssr                    a quick try, with no download
    python examples/train_nafssr.py runs/nafssr --flickr1024 DIR   the paper's three stages

Start it with `torchrun --nproc-per-node gpu` for several GPUs, and again to resume it.
"""

from dataclasses import replace
from pathlib import Path

import typer

from stereo_accel.data import open_dataset
from stereo_accel.training import RECIPES, Environment, train


def main(
    folder: Path,
    flickr1024: Path | None = None,
    size: str = "T",
    scale: int = 4,
    steps: int | None = None,
    vgg_weights: Path | None = None,
) -> None:
    model = {"size": size, "scale": scale, "drop_path": 0.3 if size == "L" else 0.0}
    stages = [replace(stage, model=model) for stage in RECIPES["sc-nafssr"]]
    if flickr1024:
        scenes = open_dataset("flickr1024", flickr1024)
    else:
        # Only the first stage, which needs no pretrained VGG.
        scenes = open_dataset("generated")
        stages = [replace(stages[0], steps=100, batch=2, crop=(24, 32))]
    stages = [replace(stage, steps=steps or stage.steps) for stage in stages]
    environment = Environment(vgg_weights=vgg_weights)
    print(train(stages, [scenes], folder, resume=True, environment=environment))


if __name__ == "__main__":
    typer.run(main)
