"""The 3D RetinaNet, and the interface that the trainer and the detector need from any network."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lungdet.detector.anchor_levels import anchors_for_levels
from lungdet.detector.architectures import get_architecture
from lungdet.detector.backbones import ConvUnit, ResNet50Features
from lungdet.detector.dry_run import as_list, dry_run, fit_recipe, strides_of
from lungdet.detector.heads import BoxHead, ClassificationHead
from lungdet.detector.recipe import PLAN_FIELDS, RECIPE_KEY, Recipe
from lungdet.errors import LungdetError

PREFIX = "second_stage."  # of a second stage's entries in a weights file


class DetectionNetwork(nn.Module):
    """Takes (B, 1, X, Y, Z) images prepared as `recipe` says, and returns (B, anchors * (classes + 6), cells).

    The cells of all levels follow each other. The channels hold the logits, then the box offsets.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.origin: dict[str, object] = {}  # which file the weights came from, for the results to record
        self.folder: Path | None = None  # that of the file
        self.initialized = False  # whether the weights that the keys ask for have been loaded
        self.is_pretrained = False  # whether they are whole, and were trained for this recipe
        # Not a submodule: it is not trained, scripted or exported with the detector. Read it with `stage_of`.
        self.second_stage: object = None
        self.loads_second_stage = True  # whether a stock loader that is given a weights file also loads that
        self._register_state_dict_hook(_write_recipe)
        self.register_load_state_dict_pre_hook(_read_recipe)


class RetinaNet(DetectionNetwork):
    """A feature extractor with NaN-tolerant classification and box heads, which all levels share.

    Args:
        recipe: The classes and anchors, and the architecture whose heads are used.
        feature_extractor: Any module from images to a list or dict of feature maps; by default the architecture's.
            A dry run finds its channels and strides. If the strides are not the recipe's, the anchors follow them.
    """

    def __init__(self, recipe: Recipe, feature_extractor: nn.Module | None = None) -> None:
        super().__init__(recipe)
        architecture = get_architecture(recipe.architecture)
        extractor: Any = architecture.feature_extractor() if feature_extractor is None else feature_extractor
        if not isinstance(extractor, nn.Module):
            raise LungdetError(f"feature_extractor is a {type(extractor).__name__}. Give a torch.nn.Module.")
        self.feature_extractor = extractor
        built_in = type(extractor) is architecture.feature_extractor
        if built_in:
            channels: list[int] = [self.feature_extractor.out_channels]  # type: ignore[list-item]
            self.recipe = replace(recipe, custom_network="", layer_types=())
            if len(recipe.anchors) != len(recipe.strides):
                self.recipe = anchors_for_levels(self.recipe, recipe.strides, None)
        else:
            maps = as_list(dry_run(extractor, "feature_extractor"))
            strides = strides_of(maps, "feature_extractor")
            channels = [level.shape[1] for level in maps]
            self.recipe = as_custom(fit_recipe(recipe, extractor, as_list, strides, None), extractor)

        width = channels[0]
        self.projections = nn.ModuleList()
        if len(set(channels)) > 1:  # the heads need one width
            width = 8 * math.ceil(min(channels) / 8)
            self.projections.extend(nn.Conv3d(count, width, 1) for count in channels)
        anchors = len(self.recipe.anchors[0])
        tower, kernel = architecture.head_tower, architecture.head_kernel
        self.classification_head = ClassificationHead(tower(width), width, anchors * len(recipe.classes), kernel)
        self.regression_head = BoxHead(tower(width), width, anchors * 6, kernel)
        # Plain attributes, which survive torch.jit.script.
        self.level_strides = [list(stride) for stride in self.recipe.strides]
        self.box_channels = anchors * 6
        self.skip_boxes_below = -math.inf  # in inference: a level whose logits are all lower gets no box head
        if built_in:  # a custom module may need contiguous tensors
            self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        """See `DetectionNetwork` for the shapes."""
        output = self.feature_extractor(images)
        if isinstance(output, Tensor):
            maps = [output]
        elif torch.jit.isinstance(output, dict[str, Tensor]):
            maps = list(output.values())
        else:
            maps = list(output)
        for level, projection in enumerate(self.projections):
            maps[level] = projection(maps[level])
        return torch.cat([self._heads(features) for features in maps], dim=2)

    def _heads(self, features: Tensor) -> Tensor:
        logits = self.classification_head(features).flatten(2)
        if self.skip_boxes_below > -math.inf and bool((logits < self.skip_boxes_below).all()):
            deltas = logits.new_zeros([logits.shape[0], self.box_channels, logits.shape[2]])
        else:
            deltas = self.regression_head(features).flatten(2)
        return torch.cat([logits, deltas], dim=1)


def as_custom(recipe: Recipe, module: nn.Module) -> Recipe:
    """`recipe`, with a record of the user's module."""
    containers = {"Module", "ModuleDict", "ModuleList", "Sequential", "Identity"}
    layers = {class_name(part) for part in module.modules()} & (vars(nn).keys() - containers)
    return replace(recipe, custom_network=class_name(module), layer_types=tuple(sorted(layers)))


def class_name(module: nn.Module) -> str:
    """For a scripted module, that of the class that it was made from."""
    return getattr(module, "original_name", type(module).__name__)


def level_outputs(network: DetectionNetwork, images: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Run the network, and return each level's logits and box offsets as (B, channels, X, Y, Z) maps."""
    grids = network.recipe.grids(images.shape[2:])
    levels = network(images).split([math.prod(grid.shape) for grid in grids], dim=2)
    box_channels = 6 * len(grids[0].sizes)
    maps = [cells.unflatten(2, grid.shape) for cells, grid in zip(levels, grids, strict=True)]
    return [(level[:, :-box_channels], level[:, -box_channels:]) for level in maps]


@torch.no_grad()  # or the copy of a scripted module would stay in the original's graph
def frozen_copy(network: DetectionNetwork) -> DetectionNetwork:
    """A deep copy whose parameters need no gradients."""
    return copy.deepcopy(network).requires_grad_(False)


def inference_copy(network: DetectionNetwork) -> DetectionNetwork:
    """A frozen copy in evaluation mode. Only our own blocks fold their BatchNorm: no other's order is known."""
    network = frozen_copy(network).eval()
    for module in list(network.modules()):
        if type(module) is ConvUnit or type(module) is ResNet50Features:
            module.fold_batch_norm()
    return network


def backbone(network: nn.Module, key: str) -> nn.Module:
    """The feature extractor without its pyramid. `key` is the config key that needs it."""
    for name, module in network.named_modules():
        if name.rpartition(".")[2] == "feature_extractor":
            return getattr(module, "body", module)
    raise LungdetError(f"{key} needs a network with a submodule named feature_extractor. Leave {key} out.")


def nonfinite_entries(state: Mapping[str, Any]) -> list[str]:
    """The names in a state dict that hold NaN or infinity."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return [name for name, value in tensors.items() if (value * 0).sum().isnan()]  # faster than isfinite


def _write_recipe(network: DetectionNetwork, _state: Any, _prefix: str, metadata: dict[str, Any]) -> None:
    """torch.save keeps a state dict's metadata, so a file from a stock saver has its recipe too."""
    metadata[RECIPE_KEY] = network.recipe.to_json()


def _adopt_plan(network: DetectionNetwork, stored: Recipe, different: list[str]) -> None:
    """Only a bare network can: the parts around an initialized one have been built for its own plan."""
    own = network.recipe
    if network.initialized or (own.strides, len(own.anchors[0])) != (stored.strides, len(stored.anchors[0])):
        raise LungdetError(
            f"The loaded weights were trained with other {', '.join(different)} than this network has. Name their file "
            "in the key weights, so that everything is built for them."
        )
    network.recipe = replace(own, **{name: getattr(stored, name) for name in (*PLAN_FIELDS, "anchors", "coverage")})


def _read_recipe(network: DetectionNetwork, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Let stock loaders take a weights file strictly, and keep what it says about those weights."""
    entry = state.pop(prefix + RECIPE_KEY, None)
    stage = pop_entries(state, prefix)
    if entry is not None:
        if network.loads_second_stage:
            network.second_stage = stage or None
        stored = Recipe.from_json(entry.cpu().numpy().tobytes(), "the loaded weights")
        if different := network.recipe.other_plan_than(stored):
            _adopt_plan(network, stored, different)
        network.is_pretrained = True
        patients = tuple(sorted({*network.recipe.patients, *stored.patients}))
        network.recipe = replace(
            network.recipe, patients=patients, threshold=stored.threshold, nothing_learnt=stored.nothing_learnt
        )


def pop_entries(state: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Remove the second stage's entries from a state dict, and return them."""
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix + PREFIX)}
