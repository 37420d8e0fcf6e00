"""The built-in architectures. Adding one is one entry in `ARCHITECTURES`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from lungdet.detector.backbones import CompactFeatures, ResNet50Features
from lungdet.detector.heads import compact_tower, zoo_tower
from lungdet.detector.recipe import DEFAULT_PATCH, DEFAULT_RECIPE, Recipe, Triple
from lungdet.errors import LungdetError, suggest


@dataclass(frozen=True)
class Plan:
    """How a network is trained. A key of the same name overrides a field."""

    epochs: int
    min_steps_per_epoch: int
    patch_size: Triple
    optimizer: str  # see `build_optimizer`
    learning_rate: float
    weight_decay: float
    warmup: float  # see `WarmupScheduler`
    decay: str
    sampling: str  # see `DetectionLoss`
    insertion: bool
    mining_interval: int
    average_decay: float
    freeze_norm_at: float  # see `DetectionTrainer`


@dataclass(frozen=True)
class Architecture:
    """A built-in network, with its defaults for training and inference."""

    recipe: Recipe
    feature_extractor: type[nn.Module]  # takes no arguments, and has the attribute `out_channels`
    head_tower: Callable[[int], nn.Module]
    head_kernel: int
    window: Triple  # the largest tile in inference, in voxels
    halo: Triple  # the context that each tile gets from its neighbours
    blended_window: Triple | None  # for `window_mode` blended; None where the output does not depend on the windows
    plan: Plan


ARCHITECTURES = {
    "compact": Architecture(
        recipe=DEFAULT_RECIPE,
        feature_extractor=CompactFeatures,
        head_tower=compact_tower,
        head_kernel=1,
        window=(384, 384, 384),
        halo=(56, 56, 56),  # covers the receptive field
        blended_window=None,
        plan=Plan(
            epochs=100,
            min_steps_per_epoch=25,
            patch_size=DEFAULT_PATCH,
            optimizer="adamw",
            learning_rate=3e-3,
            weight_decay=0.05,
            warmup=0.04,
            decay="cosine",
            sampling="focal",
            insertion=True,
            mining_interval=10,
            average_decay=0.998,
            freeze_norm_at=0.6,
        ),
    ),
    "resnet50": Architecture(
        recipe=Recipe(
            architecture="resnet50",
            spacing_mm=(0.703125, 0.703125, 1.25),
            window_hu=(-1024.0, 300.0),
            strides=((4, 4, 2), (8, 8, 4), (16, 16, 8)),
            # The zoo asks for (8, 6, 5) on the first level, but MONAI rounds half sizes.
            anchors=(
                ((6, 8, 4), (8, 6, 4), (10, 10, 6)),
                ((12, 16, 8), (16, 12, 10), (20, 20, 12)),
                ((24, 32, 16), (32, 24, 20), (40, 40, 24)),
            ),
            nms_iou=0.22,
        ),
        feature_extractor=ResNet50Features,
        head_tower=zoo_tower,
        head_kernel=3,
        window=(448, 384, 128),
        halo=(16, 16, 8),  # no halo could be enough: GroupNorm sees the whole window
        blended_window=(512, 512, 192),
        plan=Plan(
            epochs=300,
            min_steps_per_epoch=1,
            patch_size=(192, 192, 80),
            optimizer="sgd",
            learning_rate=1e-2,
            weight_decay=3e-5,
            warmup=10 / 300,
            decay="step",
            sampling="zoo",
            insertion=False,
            mining_interval=0,
            average_decay=0.0,
            freeze_norm_at=math.inf,
        ),
    ),
}
DEFAULT_ARCHITECTURE = DEFAULT_RECIPE.architecture


def get_architecture(name: str | None) -> Architecture:
    """None gives the default architecture."""
    name = name or DEFAULT_ARCHITECTURE
    if name not in ARCHITECTURES:
        raise LungdetError(
            f"architecture is '{name}', but must be one of {', '.join(ARCHITECTURES)}.{suggest(name, ARCHITECTURES)} "
            "For a network of your own, override feature_extractor or network_def."
        )
    return ARCHITECTURES[name]
