"""What the training loop needs to know about a kind of model."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from numpy.random import Generator
from torch import Tensor, nn

from stereo_accel.data import GeneratedScenes, Scene
from stereo_accel.data.crops import Sample
from stereo_accel.data.decoded import Decoded, read_scene
from stereo_accel.data.fingerprints import evenly_spaced
from stereo_accel.data.units import check_truth_scale
from stereo_accel.training.recipe import Recipe

Loss = Callable[[Any, Sample], Tensor | Mapping[str, Tensor]]

SCENES_CHECKED = 32
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Task(nn.Module):
    """`task(batch)` returns each loss, their weighted `total`, and the model's detached output.

    Only `network` is a submodule, so `DistributedDataParallel` sees only what this loss trains.
    The whole model, the discriminator and any frozen networks are in `helpers`.
    """

    known_losses: ClassVar[tuple[str, ...]]
    builtin_model: ClassVar[type[nn.Module]]
    internal_losses: ClassVar[tuple[str, ...]]
    """The losses that read a model's inner layers, and so need `builtin_model`."""
    quick_start: Callable[[Any], None]
    needs_disparity: bool = False
    crops: Callable[[Decoded, Generator], Sample]

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        vgg_weights: Path | None = None,
        loss: Loss | None = None,
    ) -> None:
        super().__init__()
        self.recipe, self.losses = recipe, [name for name, w in recipe.losses.items() if w]
        if unknown := set(self.losses) - set(self.known_losses):
            raise ValueError(
                f"{recipe.architecture} has the losses {self.known_losses}, not {sorted(unknown)}"
            )
        if not (self.losses or loss):
            raise ValueError("the recipe has no losses: name some, or pass your own as loss")
        asked = [name for name in self.losses if name in self.internal_losses]
        asked += [name for name in ("quick_start", "feature_blocks") if getattr(recipe, name)]
        if asked and not isinstance(model, self.builtin_model):
            raise ValueError(
                f"only the library's own {recipe.architecture} can train with "
                f"{' and '.join(asked)}, and the model is a {type(model).__name__}"
            )
        self.network: Any = model.train()
        for module in model.modules():
            if recipe.freeze_norm and isinstance(module, _BATCH_NORMS):
                module.eval()
        self.helpers: dict[str, Any] = {"model": model, "loss": loss}
        self.set_up(model, vgg_weights)
        for helper in self.helpers.values():
            if isinstance(helper, nn.Module):
                helper.to(next(model.parameters()).device)

    @property
    def model(self) -> Any:
        """The model that is saved. It holds all of `network`'s tensors."""
        return self.helpers["model"]

    def forward(self, batch: Sample) -> tuple[dict[str, Tensor], Tensor | None]:
        if (loss := self.helpers["loss"]) is None:
            terms, output = self.recipe_losses(batch)
            total: Any = sum(self.recipe.losses[name] * term for name, term in terms.items())
            return terms | {"total": total}, output.detach()
        result = loss(self.network(*views(batch)), batch | {"valid": self.valid(batch["target"])})
        terms = dict(result) if isinstance(result, Mapping) else {"total": result}
        if not terms or not all(isinstance(t, Tensor) and t.dim() == 0 for t in terms.values()):
            raise ValueError(f"loss must return a scalar or a dict of them, got {result!r:.100}")
        total = terms.get("loss", sum(terms.values()))
        return {"total": total} | terms, None

    def set_up(self, model: Any, vgg_weights: Path | None) -> None:
        """Choose the crops, and build what the recipe's losses need."""
        raise NotImplementedError

    def recipe_losses(self, batch: Sample) -> tuple[dict[str, Tensor], Tensor]:
        """The unweighted losses, and the model's output."""
        raise NotImplementedError

    def score_sample(self, output: Any, batch: Sample) -> tuple[dict[str, float], Tensor]:
        """Scores for the model's eval-mode output, and a picture of the first crop."""
        raise NotImplementedError

    def valid(self, target: Tensor) -> Tensor:
        """The pixels that a loss should count."""
        return target.isfinite()

    def check_truth(self, scenes: Sequence[Scene]) -> None:
        """Raise if the true disparity in a sample of the scenes has the wrong scale or sign."""
        if not isinstance(scenes, GeneratedScenes):
            for index in evenly_spaced(len(scenes), SCENES_CHECKED):
                check_truth_scale(read_scene(scenes, index))


def views(batch: Sample) -> tuple[Tensor, Tensor]:
    """The inputs as contiguous tensors, which a user's model may need."""
    return batch["left"].contiguous(), batch["right"].contiguous()
