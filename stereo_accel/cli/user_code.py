"""Imports the class or function that a user names on the command line."""

import ast
import importlib
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from torch import nn

_SPECIFICATION = re.compile(r"(?P<source>.+?):(?P<name>\w+)(?P<arguments>\(.*\))?")


def build_model(specification: str) -> nn.Module:
    """Call the class or function in `SOURCE:NAME` or `SOURCE:NAME(ARGUMENTS)`."""
    model = resolve(specification, call=True)
    if not isinstance(model, nn.Module):
        raise ValueError(f"{specification} must give an nn.Module, got a {type(model).__name__}")
    return model


def resolve(specification: str, *, call: bool = False) -> Any:
    """The named object. It is called if it is a class, if it has arguments, or with `call`."""
    if not (parts := _SPECIFICATION.fullmatch(specification)):
        raise ValueError(f"expected FILE.py:NAME or MODULE:NAME, got {specification!r}")
    source, name, arguments = parts.groups()
    is_file = source.endswith(".py")
    # Let the code import its neighbours, as it could if Python had been started on it.
    sys.path[:0] = [str(Path(source).absolute().parent), str(Path.cwd())]
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except ImportError as error:
        raise ValueError(f"{source} cannot be imported: {error}") from error
    if not callable(found := names.get(name)):
        raise ValueError(f"{source} has no class or function called {name}")
    if not (call or arguments or isinstance(found, type)):
        return found
    try:
        node: Any = ast.parse(name + (arguments or "()"), mode="eval").body
        keywords = {each.arg: ast.literal_eval(each.value) for each in node.keywords}
        return found(*map(ast.literal_eval, node.args), **keywords)
    except (SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"{specification} failed: {error}. Write its arguments as literals, as in "
            f"'{source}:{name}(192, groups=8)', or name a function that builds it"
        ) from error
