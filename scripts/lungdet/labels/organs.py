"""Tells organs from nodules in masks whose values have no telling names."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import to_indices, transform_points
from lungdet.labels.common import Annotation, Content, place_text
from lungdet.labels.words import meaning
from lungdet.records import Outline
from lungdet.scans.image import Image

_AERATED_HU, _MIN_LUNG_ML = -600, 30.0  # the trachea has about as much
# The most that a mass may have: alone, where nothing shows its density, and in a file that outlines organs too.
_MAX_ML, _MAX_UNSEEN_ML, _MAX_BESIDE_ORGAN_ML = 1200.0, 500.0, 100.0
_MAX_SIDE_MM = 200.0


def with_organs_named(content: Content, where: str, scan: Callable[[], Image | None]) -> Content:
    """A value that outlines a large space of air is named as lung. Any other of an organ's size is not understood."""
    unnamed = [one for one in content.annotations if meaning(*one.names) in ("generic", "unknown")]
    large = [one for one in unnamed if one.volume_mm3 >= 1000 * _MIN_LUNG_ML]
    if not large:
        return content
    lungs, most_ml = set(), _MAX_UNSEEN_ML
    if (image := scan()) and (hu := _voxels(image)) is not None:
        lungs = {one.names for one in large if _median_hu(one.draw(), hu, image) < _AERATED_HU}
        most_ml = _MAX_BESIDE_ORGAN_ML if lungs else _MAX_ML

    def named(one: Annotation) -> Annotation:
        if one.names in lungs:
            return replace(one, names=(f"lung ({one.names[0]}, by its density)", *one.names))
        if one in large and (one.volume_mm3 > 1000 * most_ml or one.box[3:].max() > _MAX_SIDE_MM):
            problem = (
                f"{where} has {one.names[0]!r} of {one.volume_mm3 / 1000:.0f} ml at {place_text(one.box)}, which may "
                "be an organ. Say which values or segments are nodules with --structures a,b."
            )
            return replace(one, problem=problem)
        return one

    return replace(content, annotations=[*map(named, content.annotations)])


def _voxels(image: Image) -> np.ndarray | None:
    try:
        return image.read()
    except LungdetError:  # whatever uses the scan will say why
        return None


def _median_hu(outline: Outline | None, hu: np.ndarray, image: Image) -> float:
    """Infinite for an outline that misses the scan."""
    if outline is None:
        return np.inf
    points = transform_points(np.argwhere(outline.fraction[::2, ::2] > 0.5) * (2, 2, 1), outline.affine)
    voxels = np.rint(to_indices(points, image.grid.affine)).astype(int)
    voxels = voxels[((voxels >= 0) & (voxels < hu.shape)).all(axis=1)]
    return float(np.median(hu[tuple(voxels.T)])) if len(voxels) else np.inf
