"""`stereo-accel train`. Its options are the fields of `Recipe` and `Environment`."""

import functools
import inspect
import itertools
import json
import shlex
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import torch
from typer import Argument, Option

from stereo_accel.cli.options import TRUTH_SCALE_HELP, ModelClass, layout_and_root
from stereo_accel.cli.user_code import build_model, resolve
from stereo_accel.data import LAYOUTS, Split, open_dataset
from stereo_accel.training import RECIPES, Environment, Recipe
from stereo_accel.training import train as run
from stereo_accel.training.provenance import without_folders

_FLAGS = {"losses": "--loss", "model_class": "--class"}


def train(
    recipe: Annotated[str, Argument(help=f"One of: {', '.join(RECIPES)}.")],
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")],
    data: Annotated[
        list[str] | None,
        Option(
            metavar="LAYOUT=FOLDER",
            help=f"A dataset; repeat it to mix several. Layouts: {', '.join(LAYOUTS)}. "
            "The default, generated, needs no folder.",
        ),
    ] = None,
    split: Annotated[Split, Option(help="The part of each dataset to train on.")] = "train",
    truth_scale: Annotated[
        list[float] | None,
        Option(help=f"Give it once, or once for each --data. {TRUTH_SCALE_HELP}"),
    ] = None,
    validate: Annotated[
        str | None, Option(metavar="LAYOUT=FOLDER", help="Log samples from its validation split.")
    ] = None,
    model_class: ModelClass = None,
    loss_function: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Your own loss(output, batch).")
    ] = None,
    init: Annotated[str | None, Option(help="Weights to fine-tune, at a lower rate.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue or lengthen the folder's run.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace its run.")] = False,
    **options: Any,
) -> None:
    """Train a model. The defaults are those of the recipe's paper."""
    if recipe not in RECIPES:
        raise ValueError(f"the recipe must be one of {', '.join(RECIPES)}, got {recipe!r}")
    given = {name: value for name, value in options.items() if value not in (None, [], ())}
    environment = {f.name: given.pop(f.name) for f in fields(Environment) if f.name in given}
    stages = [_change(stage, given) for stage in RECIPES[recipe]]
    data = data or ["generated"]
    scales: list[Any] = truth_scale or [None]
    if len(scales) not in (1, len(data)):
        raise ValueError(f"give --truth-scale once, or once for each of the {len(data)} datasets")
    scale_of = dict(zip(data, itertools.cycle(scales)))

    @functools.cache  # a dataset that is listed twice has to be one object, to be cached once
    def opened(dataset: str, split: Split) -> Any:
        scale = scale_of.get(dataset, scales[0])
        return open_dataset(*layout_and_root(dataset), split, truth_scale=scale)

    named = {"data": data, "split": split, "truth_scale": truth_scale, "init": init}
    named |= {"model_class": model_class, "loss_function": loss_function}
    torch.manual_seed(stages[0].seed)
    weights = run(
        stages,
        [opened(dataset, split) for dataset in data],
        output,
        model=build_model(model_class) if model_class else None,
        loss=resolve(loss_function) if loss_function else None,
        validation=opened(validate, "validation") if validate else None,
        init=init,
        resume=resume,
        overwrite=overwrite,
        environment=Environment(**environment),
        provenance={"command": _command(recipe, named | given)},
    )
    print(weights)


def _command(recipe: str, options: dict[str, Any]) -> str:
    """A command that trains the same weights, without the folders of this machine."""
    words = ["stereo-accel", "train", recipe, "--output", "run"]
    for name, value in options.items():
        flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
        if name == "data":
            value = [_without_folders(dataset) for dataset in value]
        elif name in ("init", "parallax_model", "model_class", "loss_function") and value:
            value = without_folders(value)
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif isinstance(value, tuple):
            words += [flag, *map(str, value)]
        elif value is not None:
            for each in value if isinstance(value, list) else [value]:
                words += [flag, str(each)]
    return shlex.join(words)


def _without_folders(dataset: str) -> str:
    layout, root = layout_and_root(dataset)
    return f"{layout}={without_folders(root)}" if root else layout


def _change(stage: Recipe, given: dict[str, Any]) -> Recipe:
    changes: dict[str, Any] = {"steps": None} if "epochs" in given else {}
    for name, value in given.items():
        current = getattr(stage, name)
        if isinstance(current, dict):
            value = current | dict(map(_setting, value))
        changes[name] = tuple(value) if isinstance(value, list) else value
    return replace(stage, **changes)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"expected NAME=VALUE, got {text!r}")
    try:
        # In lower case, so that Python's False is read as false and not as a string.
        return name.replace("-", "_"), json.loads(value.lower().replace("none", "null"))
    except ValueError:
        return name.replace("-", "_"), value


def _options(settings: type) -> Iterator[inspect.Parameter]:
    hints = get_type_hints(settings)
    for field in fields(settings):
        if "help" not in field.metadata:
            continue
        kind = hints[field.name]
        if get_origin(kind) is dict:
            kind = list[str]
        elif ... in get_args(kind):
            kind = GenericAlias(list, get_args(kind)[0])
        flags = [_FLAGS[field.name]] if field.name in _FLAGS else []
        option = Option(*flags, help=field.metadata["help"])
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        yield inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )


_named = list(inspect.signature(train).parameters.values())[:-1]
train.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*_named, *_options(Recipe), *_options(Environment)]
)
