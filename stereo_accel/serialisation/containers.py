"""Finds a model's state dict among whatever else a training script saved with it."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from stereo_accel.kernels.runtime.private import COMPILED
from stereo_accel.serialisation.building import State

_MAX_DEPTH = 3
# If a file holds several networks, prefer keys with these words, in this order. Authors who save
# averaged weights test with them.
_PREFERRED = ("ema|averaged?|swa", "params|state|model|net|network|generator|g|module|weights")
_AVOIDED = "optim[a-z]*|teacher"


def find_state_dict(path: Path, contents: Any, names: Collection[str], wanted: str) -> State:
    """The tensors of the network that has a tensor in `names`, under any key or prefix."""
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}, not a model's state dict")
    states = list(_states(contents, ""))
    if not states:
        raise ValueError(f"{path} holds no state dict: its keys begin {list(contents)[:5]}")
    found = {
        f"{place}{prefix}": _under(prefix, state)
        for place, state in states
        for prefix in _prefixes(state, names)
    }
    if not found:
        largest = max((state for _, state in states), key=len)
        raise ValueError(f"{path} is not {wanted}: its tensors begin {list(largest)[:3]}")
    # Smaller matches are incomplete: an EMA without buffers, or a submodule with similar names.
    size = max(map(len, found.values()))
    places = [place for place, state in found.items() if len(state) == size]
    places = [place for place in places if not _has(_AVOIDED, place)] or places
    for words in _PREFERRED:
        places = [place for place in places if _has(words, place)] or places
    first, *others = (found[place] for place in places)
    if not all(name in first and first[name].equal(t) for s in others for name, t in s.items()):
        raise ValueError(
            f"{path} holds several such models, under {', '.join(map(repr, places))}: "
            "save the one that you want by itself"
        )
    return first


def _states(contents: dict[Any, Any], place: str) -> Iterator[tuple[str, State]]:
    if state := {str(key): value for key, value in contents.items() if isinstance(value, Tensor)}:
        # Any submodule may have been wrapped by torch.compile, which adds to its keys.
        yield place, {name.replace(f"{COMPILED}.", ""): tensor for name, tensor in state.items()}
    if place.count("/") < _MAX_DEPTH:
        for key, value in contents.items():
            if isinstance(value, dict):
                yield from _states(value, f"{place}{key}/")


def _prefixes(state: State, names: Collection[str]) -> list[str]:
    matches = ((key, name) for key in state for name in names if f".{key}".endswith(f".{name}"))
    return sorted({key.removesuffix(name) for key, name in matches})


def _under(prefix: str, state: State) -> State:
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def _has(words: str, place: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", place.lower()))
