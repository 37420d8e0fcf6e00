"""Anchor sizes that overlap the labels. Overlap is the IoU of two boxes with the same centre."""

import numpy as np
from numpy.typing import ArrayLike

from lungdet.detector.anchor_levels import in_levels
from lungdet.detector.recipe import Recipe, Sizes

COVERING_IOU = 0.35  # the default anchors then cover cubes of 2.8 to 40 mm
ENOUGH_COVERAGE = 0.9
_SCALES = (0.75, 0.87, 1.0, 1.15, 1.33)  # about those of the augmentation; they also spread a few labels' anchors
_MOST_SIZES, _ITERATIONS = 2000, 30
_SMALLEST_VOXELS = 1.5


def overlaps(sizes: ArrayLike, anchors: ArrayLike) -> np.ndarray:
    """(N, K), for N sizes and K anchors."""
    first, second = np.asarray(sizes)[:, None], np.asarray(anchors)[None]
    shared = np.minimum(first, second).prod(axis=2)
    return shared / (first.prod(axis=2) + second.prod(axis=2) - shared)


def coverage(recipe: Recipe, sizes_mm: np.ndarray) -> float | None:
    """The share of the labels that some anchor overlaps well, or None if there are no labels."""
    if not len(sizes_mm):
        return None
    return float(np.mean(overlaps(sizes_mm, recipe.anchors_mm).max(axis=1) >= COVERING_IOU))


def fitted_anchors(recipe: Recipe, sizes_mm: np.ndarray) -> tuple[Sizes, ...]:
    """As many anchors as `recipe` has, by k-means with IoU as the similarity."""
    count = len(recipe.anchors_mm)
    ordered = sizes_mm[np.argsort(sizes_mm.prod(axis=1), kind="stable")]
    ordered = ordered[:: 1 + len(ordered) // _MOST_SIZES]
    ordered = np.vstack([ordered, ordered[:, [1, 0, 2]]])  # training turns the axial plane
    logs = np.log(np.vstack([ordered * scale for scale in _SCALES]))
    volumes = logs.sum(axis=1)
    # Starting evenly from the smallest to the largest keeps an anchor for rare sizes.
    smallest, largest = np.quantile(volumes, [0.02, 0.98])
    starts = np.linspace(smallest, largest, count)
    centres = logs.mean(axis=0) + (starts[:, None] - volumes.mean()) / 3
    for _ in range(_ITERATIONS):
        nearest = overlaps(np.exp(logs), np.exp(centres)).argmax(axis=1)
        for index in np.unique(nearest):
            centres[index] = logs[nearest == index].mean(axis=0)
    return in_levels((np.exp(centres) / recipe.spacing_mm).clip(_SMALLEST_VOXELS), len(recipe.strides), decimals=1)
