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

_AERATED_HU, _MIN_LUNG_ML = -600, 30.0
_AIRWAY_HU, _MIN_AIRWAY_ML = -850, 3.0  # in a file that has a part of a lung's size
# The most that a mass may have: alone, where nothing shows its density, and in a file that outlines organs too.
_MAX_ML, _MAX_UNSEEN_ML, _MAX_BESIDE_ORGAN_ML = 1200.0, 500.0, 100.0
_MAX_SIDE_MM = 200.0


def with_organs_named(content: Content, where: str, scan: Callable[[], Image | None]) -> Content:
    """A value that outlines a large space of air is named as lung. Any other of an organ's size is not understood."""
    candidates = [one for one in content.annotations if meaning(*one.names) not in ("anatomy", "negative")]
    large = [one for one in candidates if one.volume_mm3 >= 1000 * _MIN_LUNG_ML]
    if not any(one.volume_mm3 >= 1000 * _MIN_LUNG_ML for one in content.annotations):
        return content
    lungs, most_ml = set(), _MAX_UNSEEN_ML
    if (image := scan()) and (hu := _voxels(image)) is not None:
        for one in candidates:
            limit_hu = _AERATED_HU if one in large else _AIRWAY_HU
            if one.volume_mm3 >= 1000 * _MIN_AIRWAY_ML and _median_hu(one.draw(), hu, image) < limit_hu:
                lungs.add(one.names)
        most_ml = _MAX_BESIDE_ORGAN_ML if lungs else _MAX_ML

    def named(one: Annotation) -> Annotation:
        if one.names in lungs:
            return replace(one, names=("lung (by its density)", *one.names))
        is_too_large = one.volume_mm3 > 1000 * most_ml or one.box[3:].max() > _MAX_SIDE_MM
        if one in large and is_too_large and meaning(*one.names) != "nodule":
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
    points = transform_points(np.argwhere(outline.fraction > 0.5)[::7], outline.affine)
    voxels = np.rint(to_indices(points, image.grid.affine)).astype(int)
    voxels = voxels[((voxels >= 0) & (voxels < hu.shape)).all(axis=1)]
    return float(np.median(hu[tuple(voxels.T)])) if len(voxels) else np.inf
