"""The long and the short axis of an outline, in each of the patient's three planes where it is largest."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from lungdet.geometry import shifted_affine, transform_points, voxel_extent, voxel_spacing
from lungdet.measurement.outlines import covering_range, interpolated, trimmed
from lungdet.records import Outline

_PIXELS = 56  # across the outline
_CHORDS, _CHORD_SAMPLES = 41, 601


class Axes(NamedTuple):
    """The end points of each axis, (2, 3) in LPS mm."""

    long: np.ndarray
    short: np.ndarray

    @property
    def long_mm(self) -> float:
        """The long axis's length."""
        return float(np.linalg.norm(self.long[1] - self.long[0]))

    @property
    def short_mm(self) -> float:
        """The short axis's length, which rounding never makes the longer."""
        return min(float(np.linalg.norm(self.short[1] - self.short[0])), self.long_mm)

    @property
    def mean_mm(self) -> float:
        """Of the two lengths."""
        return (self.long_mm + self.short_mm) / 2


def axes_in_planes(outline: Outline, level: float | None = None) -> list[Axes]:
    """Those in the axial, the coronal and the sagittal plane."""
    outline, found = trimmed(outline), []
    for order in ([0, 1, 2], [0, 2, 1], [2, 1, 0]):  # each swap undoes itself
        axes = axial_axes(Outline(outline.fraction, outline.affine[[*order, 3]]), level)
        found.append(Axes(axes.long[:, order], axes.short[:, order]))
    return found


def axial_axes(outline: Outline, level: float | None = None) -> Axes:
    """The longest distance across the outline, and the longest chord at a right angle to it.

    The edge is where the fraction equals `level`. By default that is the level which encloses the outline's volume.
    """
    planes, affine = _axial_planes(trimmed(outline))
    if level is None:
        ranked = np.sort(planes[planes > 0])[::-1]
        level = float(np.clip(ranked[min(int(ranked.sum()), len(ranked) - 1)], 0.25, 0.75))
    level = min(level, 0.75 * float(planes.max()))
    number = int((5 * (planes - level) + 0.5).clip(0, 1).sum((0, 1), where=planes > 0).argmax())
    plane = np.pad(planes[..., number], 1)
    level = min(level, 0.75 * float(plane.max()))

    edge = np.vstack([_crossings(plane, level), _crossings(plane.T, level)[:, ::-1]])
    distances = np.sqrt(sum((along[:, None] - along) ** 2 for along in edge.T))
    long = edge[list(np.unravel_index(distances.argmax(), distances.shape))]
    short = _longest_chord(plane, level, long)
    return Axes(*(transform_points(np.c_[ends - 1, [number] * 2], affine) for ends in (long, short)))


def _axial_planes(outline: Outline) -> tuple[np.ndarray, np.ndarray]:
    """The fraction on a fine grid along the patient's axes. An outline that has axial slices keeps them."""
    start, stop = covering_range(outline, np.eye(4))
    finest = voxel_spacing(outline.affine).min()
    pixel = min((stop - start)[:2].max() / _PIXELS, finest)
    slice_mm = voxel_extent(outline.affine)[2]
    has_axial_slices = np.isclose(np.abs(outline.affine[2, :3]).max(), slice_mm, rtol=1e-4)
    affine = np.diag([pixel, pixel, slice_mm if has_axial_slices else finest, 1])
    affine[:3, 3] = transform_points(np.array(outline.fraction.shape) // 2, outline.affine)
    start, stop = covering_range(outline, affine)
    affine = shifted_affine(affine, start)
    return interpolated(outline, (stop - start).tolist(), affine), affine


def _crossings(plane: np.ndarray, level: float) -> np.ndarray:
    """(N, 2): where the values pass `level` between one row and the next."""
    rows, columns = np.nonzero((plane[:-1] > level) != (plane[1:] > level))
    before, after = plane[rows, columns], plane[rows + 1, columns]
    return np.column_stack([rows + (level - before) / (after - before), columns])


def _longest_chord(plane: np.ndarray, level: float, long: np.ndarray) -> np.ndarray:
    along = long[1] - long[0]
    across = np.array([-along[1], along[0]])
    feet = long[0] + np.linspace(0, 1, _CHORDS)[:, None] * along
    points = feet[:, None] + np.linspace(-1, 1, _CHORD_SAMPLES)[:, None] * across
    inside = ndimage.map_coordinates(plane, points.transpose(2, 0, 1), order=1) > level
    first, last = inside.argmax(1), _CHORD_SAMPLES - 1 - inside[:, ::-1].argmax(1)
    spans = (last - first + 1) * inside.any(1)
    widest = np.flatnonzero(spans == spans.max())
    chord = widest[len(widest) // 2]
    half_step = across / (_CHORD_SAMPLES - 1)
    return np.array([points[chord, first[chord]] - half_step, points[chord, last[chord]] + half_step])
