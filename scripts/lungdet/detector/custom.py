"""Adapting a user's `network_def` to the interface that the trainer and the detector need."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lungdet.detector.dry_run import SIDE, as_list, dry_run, fit_recipe, strides_of
from lungdet.detector.network import DetectionNetwork, as_custom, class_name
from lungdet.detector.recipe import Recipe
from lungdet.errors import LungdetError

_FORMS = (
    'It must return {"classification": [...], "box_regression": [...]} with one map for each level, as MONAI\'s '
    "RetinaNet does, or those maps in one list, or what lungdet.RetinaNet returns."
)


class CustomNetwork(DetectionNetwork):
    """Calls the user's module, and has that module's state dict and attributes."""

    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.wrapped = module
        self._prefix = "wrapped._orig_mod." if hasattr(module, "_orig_mod") else "wrapped."
        self._register_state_dict_hook(_remove_prefix)
        self.register_load_state_dict_pre_hook(_add_prefix)

    def forward(self, images: Tensor) -> Tensor:
        """The module's output, in the form that `DetectionNetwork` describes."""
        output = self.wrapped(images)
        if isinstance(output, Tensor):
            return output
        levels = zip(*_head_maps(output), strict=True)
        return torch.cat([torch.cat([logits, deltas], dim=1).flatten(2) for logits, deltas in levels], dim=2)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "wrapped":
                raise
            return getattr(self.wrapped, name)


def as_detection_network(module: Any, recipe: Recipe) -> DetectionNetwork:
    """`module` itself if it is one of ours. Otherwise an adapter, with `recipe` fitted to it by a dry run."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        module = module.module  # the trainer does that itself, under torchrun
    if not isinstance(module, nn.Module):
        raise LungdetError(f"network_def is a {type(module).__name__}. Give a torch.nn.Module.")
    if isinstance(module, DetectionNetwork):
        if type(module).__module__.startswith("lungdet."):
            return module
        recipe = module.recipe
    uncompiled = getattr(module, "_orig_mod", module)
    if isinstance(uncompiled, DetectionNetwork) and uncompiled is not module:
        return CustomNetwork(module, as_detection_network(uncompiled, recipe).recipe)
    if any(type(part).__module__.startswith("monai.apps.detection") for part in module.modules()):
        from lungdet.detector.monai_detector import replace_heads

        replace_heads(module, guard=False)  # MONAI's own raise on a NaN
    return CustomNetwork(module, as_custom(_fitted_recipe(uncompiled, recipe), uncompiled))


def _fitted_recipe(module: nn.Module, recipe: Recipe) -> Recipe:
    output = dry_run(module, "network_def")
    name = f"network_def ({class_name(module)})"
    if isinstance(output, Tensor):
        return _recipe_of_wrapper(module, recipe, output, name)
    try:
        logits, deltas = _head_maps(output)
    except (KeyError, TypeError) as error:
        raise LungdetError(f"{name} returned a {type(output).__name__} of another form. {_FORMS}") from error
    strides = strides_of(logits, name)
    if strides_of(deltas, name) != strides or deltas[0].shape[1] % 6:
        raise LungdetError(f"{name} must return 6 box offsets for each anchor of each level. {_FORMS}")
    anchors = deltas[0].shape[1] // 6
    if {level.shape[1] for level in logits} != {anchors * len(recipe.classes)}:
        raise LungdetError(
            f"{name} returns {logits[0].shape[1]} logits for its {anchors} anchors, but there are "
            f"{len(recipe.classes)} classes. Make its number of classes match, or name them with --classes a,b."
        )
    return fit_recipe(recipe, module, lambda output: _head_maps(output)[0], strides, anchors)


def _recipe_of_wrapper(module: nn.Module, recipe: Recipe, output: Tensor, name: str) -> Recipe:
    """One tensor does not show its levels, so they are taken from the RetinaNet inside."""
    for part in module.modules():
        if isinstance(part, DetectionNetwork):
            recipe = part.recipe
        elif strides := getattr(part, "level_strides", None):  # a scripted RetinaNet
            extractor: Any = part.feature_extractor
            recipe = fit_recipe(recipe, extractor, as_list, tuple(map(tuple, strides)), None)
    anchors = len(recipe.anchors[0])
    cells = sum(map(len, recipe.grids((SIDE,) * 3))) // anchors
    if output.shape != (1, anchors * (len(recipe.classes) + 6), cells):
        raise LungdetError(f"{name} returned one tensor of shape {tuple(output.shape)}. {_FORMS}")
    return recipe


def _head_maps(output: Any) -> tuple[list[Tensor], list[Tensor]]:
    if isinstance(output, Mapping):
        return as_list(output["classification"]), as_list(output["box_regression"])
    if len(output) == 2 and not isinstance(output[0], Tensor):
        return as_list(output[0]), as_list(output[1])
    return list(output[: len(output) // 2]), list(output[len(output) // 2 :])


def _remove_prefix(network: CustomNetwork, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for name in [name for name in state if name.startswith(prefix + network._prefix)]:
        state[prefix + name.removeprefix(prefix + network._prefix)] = state.pop(name)


def _add_prefix(network: CustomNetwork, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        state[prefix + network._prefix + name.removeprefix(prefix)] = state.pop(name)
