"""Train MarsSQE to enhance JPEG-compressed pairs: as in the paper, one model for each quality.

    python examples/train_marssqe.py runs/mars --quality 30        a quick try, with no download
    python examples/train_marssqe.py runs/mars --pairs DIR         DIR holds left/ and right/

Start it with `torchrun --nproc-per-node gpu` for several GPUs, and again to resume it.
"""

from dataclasses import replace
from pathlib import Path

import typer

from stereo_accel.data import open_dataset
from stereo_accel.training import RECIPES, train


def main(
    folder: Path,
    pairs: Path | None = None,
    size: str = "L",
    quality: list[int] | None = None,
    attention: bool = True,
    steps: int | None = None,
) -> None:
    recipe = replace(RECIPES["marssqe"][0], model={"size": size, "attention": attention})
    if pairs:
        scenes = open_dataset("folder", pairs)
    else:
        scenes = open_dataset("generated")
        recipe = replace(recipe, steps=100, batch=2, crop=(32, 32))
    for each in quality or (30, 40, 50, 60):
        recipe = replace(recipe, quality=(each,), steps=steps or recipe.steps)
        print(train(recipe, [scenes], folder / f"quality-{each}", resume=True))


if __name__ == "__main__":
    typer.run(main)
