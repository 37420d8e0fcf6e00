"""Dividing anchor sizes among a network's pyramid levels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungdet.detector.recipe import ANCHOR_VOXELS, Recipe, Sizes, Triple
from lungdet.errors import LungdetError


def given_anchors(recipe: Recipe, sizes_mm: Sequence[Sequence[float]]) -> tuple[Sizes, ...]:
    """The user's anchors in voxels, by level."""
    voxels = np.divide(sizes_mm, recipe.spacing_mm)
    if not (ANCHOR_VOXELS[0] <= voxels.min() and voxels.max() <= ANCHOR_VOXELS[1]):
        raise LungdetError(
            f"anchors has sides of {voxels.min():.3g} to {voxels.max():.3g} voxels at this spacing. Give them in mm, "
            "or give another --spacing."
        )
    if len(voxels) % len(recipe.strides):  # they may suit a custom network, which has other levels
        return in_levels(voxels, 1)
    return in_levels(voxels, len(recipe.strides))


def anchors_for_levels(recipe: Recipe, strides: tuple[Triple, ...], count: int | None) -> Recipe:
    """Planned or given anchors for a network with these strides, and `count` anchors a cell if that is fixed."""
    sizes = np.array([size for level in recipe.anchors for size in level])
    wanted = len(strides) * (count or len(recipe.anchors[0]))
    misfit = f"anchors has {len(sizes)} sizes, but the network has {len(strides)} levels."
    if recipe.origin("anchors") != "given":
        places = np.linspace(0, len(sizes) - 1, wanted) if wanted > 1 else [len(sizes) / 2 - 0.5]
        sizes = np.exp([np.interp(places, range(len(sizes)), sides) for sides in np.log(sizes).T]).T
    elif count and len(sizes) != wanted:
        raise LungdetError(f"{misfit} Give {wanted}.")
    elif len(sizes) % len(strides):
        raise LungdetError(f"{misfit} Give a multiple of {len(strides)}.")
    return replace(recipe, strides=strides, anchors=in_levels(sizes, len(strides)))


def in_levels(voxels: np.ndarray, levels: int, decimals: int = 4) -> tuple[Sizes, ...]:
    """Divide (N, 3) sizes evenly among the levels. The smallest go to the finest level."""
    ordered = voxels[np.argsort(voxels.prod(axis=1), kind="stable")].round(decimals)
    return tuple(tuple(map(tuple, level.tolist())) for level in np.split(ordered, levels))
