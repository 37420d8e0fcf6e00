"""Finding a custom module's channels and strides by running it, and anchors that suit them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lungdet.detector.anchor_levels import anchors_for_levels
from lungdet.detector.recipe import Recipe, Sizes, Triple
from lungdet.errors import LungdetError

SIDE = 64  # of the dry run's input, and so the coarsest stride that can be found
_LEVEL_SPAN = 2.25  # a level's largest anchor over its smallest
_LARGEST_ANCHOR_MM = 28.0  # the coarsest level reaches at least this


@torch.no_grad()
def dry_run(module: nn.Module, name: str, shape: Sequence[int] = (SIDE,) * 3) -> Any:
    """The output for one blank image. It runs in evaluation mode, so no statistics change."""
    modes = [(part, part.training) for part in module.modules()]
    device = next((parameter.device for parameter in module.parameters()), None)
    try:
        return module.eval()(torch.zeros(1, 1, *shape, device=device))
    except Exception as error:
        raise LungdetError(
            f"{name} failed on an image of shape {(1, 1, *shape)} ({type(error).__name__}: {error}). "
            "It must take 3D images with one channel."
        ) from error
    finally:
        for part, training in modes:
            part.training = training


def as_list(maps: Any) -> list[Tensor]:
    """Feature maps from a tensor, a sequence or a dict."""
    if isinstance(maps, Mapping):
        return list(maps.values())
    return [maps] if isinstance(maps, Tensor) else list(maps)


def strides_of(maps: Sequence[Any], name: str) -> tuple[Triple, ...]:
    """The stride of each map that the dry run gave."""
    shapes = [tuple(level.shape) if isinstance(level, Tensor) else () for level in maps]
    if not shapes or any(len(shape) != 5 or any(SIDE % side for side in shape[2:]) for shape in shapes):
        raise LungdetError(
            f"{name} gave maps of shapes {shapes} for an image of {SIDE} voxels a side. It must give maps of shape "
            "(batch, channels, x, y, z) whose sides divide the image's: pad its convolutions."
        )
    return tuple((SIDE // x, SIDE // y, SIDE // z) for *_, x, y, z in shapes)


def fit_recipe(
    recipe: Recipe,
    module: nn.Module,
    maps_of: Callable[[Any], list[Tensor]],
    strides: tuple[Triple, ...],
    anchors: int | None,
) -> Recipe:
    """`recipe` for a module with these strides and this many anchors a cell, or any. Its own stay if they fit."""
    count = anchors or len(recipe.anchors[0])
    if (strides, len(strides), count) != (recipe.strides, len(recipe.anchors), len(recipe.anchors[0])):
        recipe = replace(recipe, size_divisible=None)
        if recipe.origin("anchors") in ("planned", "given"):
            recipe = anchors_for_levels(recipe, strides, anchors)
        else:
            largest_mm = _LARGEST_ANCHOR_MM if recipe.domain == "lung_nodules" else max(map(max, recipe.anchors_mm))
            sizes = default_anchors(strides, recipe.spacing_mm, count, largest_mm)
            recipe = replace(recipe, strides=strides, anchors=sizes)
    # A U-Net may go deeper than the coarsest map that it returns.
    while min(recipe.multiple) < SIDE and not _accepts(module, maps_of, recipe):
        x, y, z = (2 * step for step in recipe.multiple)
        recipe = replace(recipe, size_divisible=(x, y, z))
    return recipe


def default_anchors(
    strides: Sequence[Triple], spacing_mm: Sequence[float], count: int, largest_mm: float = _LARGEST_ANCHOR_MM
) -> tuple[Sizes, ...]:
    """Cubes in millimetres, in a geometric series that starts at each level's stride."""
    smallest_mm = [max(np.multiply(stride, spacing_mm)) for stride in strides]
    levels = []
    for low in smallest_mm:
        high = _LEVEL_SPAN * low
        if low == max(smallest_mm):
            high = max(high, largest_mm)
        sides = np.geomspace(low, high, count) if count > 1 else [math.sqrt(low * high)]
        levels.append(tuple(tuple(np.round(side / np.array(spacing_mm), 2).tolist()) for side in sides))
    return tuple(levels)


def _accepts(module: nn.Module, maps_of: Callable[[Any], list[Tensor]], recipe: Recipe) -> bool:
    """Whether an odd multiple of `recipe.multiple` gives maps of the right sizes."""
    shape = [3 * step for step in recipe.multiple]
    try:
        maps = maps_of(dry_run(module, "", shape))
    except LungdetError:
        return False
    return [tuple(level.shape[2:]) for level in maps] == [grid.shape for grid in recipe.grids(shape)]
