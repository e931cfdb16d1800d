"""Random VGG weights in torchvision's layout, so that no test needs a download."""

import functools
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torchvision.models import vgg


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory()
    generator = torch.Generator().manual_seed(0)
    for name, layout in (("vgg16", "D"), ("vgg19", "E")):
        with torch.device("meta"):
            shapes = vgg.make_layers(vgg.cfgs[layout]).state_dict(prefix="features.")
        tensors = {
            key: (torch.rand(like.shape, generator=generator) - 0.5)
            * (24 / like[0].numel() if like.dim() > 1 else 0.01) ** 0.5
            for key, like in shapes.items()
        }
        save_file({k: v.half() for k, v in tensors.items()}, f"{folder.name}/{name}.safetensors")
    return folder


def random_vgg_folder():
    return Path(_folder().name)
