"""Losses on the features of a pretrained VGG network. Images are `[B, 3, H, W]` in [0, 1].

The VGG weights are torchvision's. They come from Hugging Face, or from a folder that holds
`vgg16*` and `vgg19*` files (`.safetensors` or `.pth`) or a download of either repository.
"""

import importlib
import warnings
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stereo_accel.serialisation.reading import read_file

# conv1_2, conv2_2, conv3_4, conv4_4 and conv5_4, by their indices in torchvision's VGG-19.
_LAYER_WEIGHTS = {2: 0.1, 7: 0.1, 16: 1.0, 25: 1.0, 34: 1.0}
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SUFFIXES = (".safetensors", ".pth", ".bin")


class VGGLoss(nn.Module):
    """The weighted L1 distance between five layers of VGG-19, before their activations.

    Args:
        weights: VGG-19's file or its folder. By default it is downloaded once.

    Returns:
        From `loss(output, target)`, on `[B, 3, H, W]` images in [0, 1], a scalar.

    Example:
        >>> sa.losses.VGGLoss()(*torch.rand(2, 1, 3, 16, 16))  # doctest: +SKIP
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, weights: Path | None = None) -> None:
        super().__init__()
        vgg = _import("torchvision.models.vgg")
        self.layers = vgg.make_layers(vgg.cfgs["E"])[: max(_LAYER_WEIGHTS) + 1]
        _load_convolutions(self.layers, "vgg19", weights)
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN)[:, None, None])
        self.register_buffer("deviation", torch.tensor(_IMAGENET_DEVIATION)[:, None, None])
        self.requires_grad_(False)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        pairs = zip(self._features(output), self._features(target), strict=True)
        distances = zip(_LAYER_WEIGHTS.values(), pairs, strict=True)
        return torch.stack([weight * F.l1_loss(*pair) for weight, pair in distances]).sum()

    def _features(self, image: Tensor) -> list[Tensor]:
        x = ((image - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        features = []
        for index, layer in enumerate(self.layers):
            x = F.relu(x) if isinstance(layer, nn.ReLU) else layer(x)  # torchvision's is in place
            if index in _LAYER_WEIGHTS:
                features.append(x)
        return features


class LPIPS(nn.Module):
    """`distance(a, b)` is `[B]`, for images in [0, 1]."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.network(output, target, normalize=True).flatten()


def load_lpips(weights: Path | None = None) -> LPIPS:
    """The `lpips` package's VGG distance, frozen.

    Args:
        weights: VGG-16's file or its folder. By default it is downloaded once.

    Returns:
        A module that maps two `[B, 3, H, W]` images in [0, 1] to `[B]` distances.

    Example:
        >>> sa.losses.load_lpips()(*torch.rand(2, 1, 3, 16, 16))  # doctest: +SKIP
    """
    lpips = _import("lpips")
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.filterwarnings("ignore", module="torchvision")  # lpips uses deprecated arguments
        network = lpips.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    _load_convolutions(network.net, "vgg16", weights)
    return LPIPS(network).eval().requires_grad_(False)


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"VGG and LPIPS need {error.name}: install stereo_accel[perceptual]", name=error.name
        ) from error


def _load_convolutions(network: nn.Module, name: str, weights: Path | None) -> None:
    path = _download(name) if weights is None else _find(name, Path(weights))
    try:
        tensors, _ = read_file(path)
        # Both networks keep torchvision's numbering in the last two parts of a key.
        keys = {key: ".".join(["features", *key.split(".")[-2:]]) for key in network.state_dict()}
        network.load_state_dict({key: tensors[stored] for key, stored in keys.items()})
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} does not hold torchvision's {name} weights: {error}") from error


def _find(name: str, weights: Path) -> Path:
    if weights.is_file():
        return weights
    candidates = [*weights.glob(f"{name}*"), *weights.glob(f"{name}*/*")]
    if name in weights.name:
        candidates += weights.glob("*")
    for suffix in _SUFFIXES:
        for path in sorted(candidates):
            if path.suffix == suffix and f"{name}_bn" not in str(path):
                return path
    raise FileNotFoundError(f"{weights} holds no {name} weights, such as {name}.safetensors")


def _download(name: str) -> Path:
    repository = f"timm/{name}.tv_in1k"
    try:
        return Path(_import("huggingface_hub").hf_hub_download(repository, "model.safetensors"))
    except OSError as error:
        raise OSError(
            f"{repository} could not be fetched from Hugging Face: name a folder that holds "
            f"torchvision's {name} weights instead ({error})"
        ) from error
