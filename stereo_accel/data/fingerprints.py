"""Tells whether a dataset still holds the same scenes, without decoding them all.

Only content counts, so a dataset may be moved or copied to another machine.
"""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stereo_accel.data.decoded import read_scene
from stereo_accel.data.generated import GeneratedScenes
from stereo_accel.data.scene import Scene
from stereo_accel.data.stored import SceneFiles, StoredScenes

_BLOCK, _BLOCKS = 16_384, 4
_SAMPLED_SCENES = 8


def fingerprints(scenes: Sequence[Scene]) -> Tensor:
    """An int64 for each scene, which is 0 for one that was not sampled."""
    if isinstance(scenes, StoredScenes):
        with ThreadPoolExecutor(16) as pool:  # a network disk has high latency
            return torch.tensor(list(pool.map(_of_files, scenes.files)))
    if isinstance(scenes, list | tuple):
        return torch.tensor([_of_scene(scene) for scene in scenes])
    if isinstance(scenes, GeneratedScenes):  # their pixels may round differently elsewhere
        return torch.tensor([_digest([f"{scenes.name} {i}".encode()]) for i in range(len(scenes))])
    found = torch.zeros(len(scenes), dtype=torch.int64)
    for index in evenly_spaced(len(scenes), _SAMPLED_SCENES):
        first, second = (_of_scene(read_scene(scenes, index)) for _ in range(2))
        found[index] = first if first == second else 0  # a dataset may crop at random
    return found


def evenly_spaced(length: int, limit: int) -> list[int]:
    """Up to `limit` indices, evenly spaced."""
    return np.linspace(0, length - 1, min(length, limit)).round().astype(int).tolist()


def _of_scene(scene: Scene) -> int:
    tensors = (each for each in (scene.left, scene.right, scene.disparity) if each is not None)
    return _digest(each.float().numpy(force=True).tobytes() for each in tensors)


def _of_files(files: SceneFiles) -> int:
    truth = files.maps.get("disparity", ())[:1]
    return _digest(map(_excerpt, (files.left, files.right, *truth)))


def _excerpt(path: Path) -> bytes:
    """The size and a few blocks. The last holds a PNG's checksum of all its pixels."""
    try:
        with path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            blocks = [b"%d" % size]
            for block in range(_BLOCKS):
                file.seek(max(size - _BLOCK, 0) * block // (_BLOCKS - 1))
                blocks.append(file.read(_BLOCK))
            return b"".join(blocks)
    except OSError:
        return b""  # decoding the scene will report the error


def _digest(parts: Iterable[bytes]) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], signed=True)
