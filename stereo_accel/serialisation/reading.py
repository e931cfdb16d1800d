"""Reads a checkpoint's contents without running any code that it holds."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from stereo_accel.serialisation.file_format import CHECKPOINT, WEIGHTS, verify


class _Ignored:
    """Stands in for an object that training scripts often save beside the tensors."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_IGNORED = (
    *("argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{core}.multiarray.scalar" for core in ("core", "_core")),
    *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
    *(f"pathlib{m}.{system}Path" for m in ("", "._local") for system in ("Posix", "Windows")),
)


def read_file(path: Path) -> tuple[Any, dict[str, str]]:
    """The contents and metadata of a safetensors or `torch.save` file, whatever its suffix."""
    with path.open("rb") as file:
        start = file.read(32)
    if start[8:9] == b"{" and start[7] == 0:
        return _read_safetensors(path)
    if start.startswith((b"PK", b"\x80")):
        return _read_pickle(path), {}
    raise ValueError(
        f"{path} is cut off or is not a checkpoint (safetensors or torch.save): "
        + (f"it begins {start!r}" if start else "it is empty")
    )


def _read_safetensors(path: Path) -> tuple[Any, dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error
    if metadata.get("format") in (WEIGHTS, CHECKPOINT):
        verify(path, tensors, metadata)
    return tensors, metadata


def _read_pickle(path: Path) -> Any:
    stand_ins: list[Any] = [(_Ignored, name) for name in _IGNORED]
    with (
        path.open("rb") as file,
        torch.serialization.safe_globals(stand_ins),
        warnings.catch_warnings(),
    ):
        # PyTorch warns that it ignores the encoding, but does use it.
        warnings.filterwarnings("ignore", "pickle_load_args")
        try:
            # Latin-1 reads any byte string that Python 2 wrote.
            return torch.load(file, map_location="cpu", weights_only=True, encoding="latin1")
        except Exception as error:  # A damaged pickle can fail with nearly any type.
            # PyTorch's own message advises unsafe loading, so it is not passed on.
            if refused := re.search(r"GLOBAL (\S+)", str(error)):
                raise ValueError(
                    f"{path} is cut off, or holds a pickled object ({refused[1]}) that could run "
                    "code if loaded: save the model's state_dict() instead"
                ) from None
            raise ValueError(f"{path} is cut off, damaged or not a PyTorch checkpoint") from None
