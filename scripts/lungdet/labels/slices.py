"""The slices that outlines lie on: their scan's own, wherever the outlines were drawn on those."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from lungdet.errors import LungdetError
from lungdet.records import Source
from lungdet.scans.image import Image
from lungdet.scans.reading import open_scan

THICKEST_SLICE_MM = 10.0  # outlines further apart than this are not on neighbouring slices
LONE_SLICE_MM = 3.0  # the depth of an outline where nothing shows the slice spacing
ROUNDING_MM = 0.51  # some programs write whole millimetres
_SAME_PLANE_MM = 0.1


@dataclass(frozen=True, eq=False)
class Slices:
    """Parallel planes, numbered from 0. Each reaches halfway to the next, and they go on evenly past both ends."""

    affine: np.ndarray  # from a column, a row and a depth in mm to LPS mm. A tilted gantry makes it sheared
    depths: np.ndarray  # of two or more, increasing
    are_acquired: bool = False  # those of a DICOM series. If not, a slice between two outlines may never have existed

    @classmethod
    def of_grid(cls, affine: np.ndarray, places: ArrayLike = (0, 1), *, are_acquired: bool = False) -> Self:
        """The planes at the indices `places` of a grid's third axis."""
        step_mm = 1 / np.linalg.norm(np.linalg.inv(affine)[2, :3])
        return cls(affine @ np.diag([1, 1, 1 / step_mm, 1]), np.asarray(places) * step_mm, are_acquired)

    @property
    def normal(self) -> np.ndarray:
        """The unit vector along which the depth grows."""
        return np.linalg.inv(self.affine)[2, :3]

    def depth_of(self, points: ArrayLike) -> np.ndarray:
        """Of (..., 3) points in LPS mm."""
        return (points - self.affine[:3, 3]) @ self.normal

    def number_at(self, depths: ArrayLike) -> np.ndarray:
        """The slice nearest to each depth."""
        return np.rint(_extrapolated(depths, self.depths, np.arange(len(self.depths)))).astype(int)

    def depth_at(self, numbers: ArrayLike) -> np.ndarray:
        """Of each slice. A slice's two faces are at its number less and plus a half."""
        return _extrapolated(numbers, np.arange(len(self.depths)), self.depths)

    def holds(self, outlines: Sequence[np.ndarray]) -> bool:
        """Whether each outline of (N, 3) points lies on one of the slices, as far as rounding lets that be seen."""
        depths = [self.depth_of(points) for points in outlines]
        middles = np.array([np.mean(own) for own in depths])
        numbers = self.number_at(middles)
        steps = self.depth_at(numbers + 0.5) - self.depth_at(numbers - 0.5)
        is_near = np.abs(middles - self.depth_at(numbers)) <= np.minimum(ROUNDING_MM, 0.45 * steps)
        is_finer = any(np.ptp(middles[numbers == number]) > 2 * _SAME_PLANE_MM for number in set(numbers))
        return bool(is_near.all()) and not is_finer and max(map(np.ptp, depths)) <= 2 * ROUNDING_MM

    def with_pixels(self, first: np.ndarray, steps: np.ndarray) -> Self:
        """With pixel (0, 0) at `first` in LPS mm. The columns of the 3 x 2 `steps` lead to the next pixels."""
        affine = self.affine.copy()
        affine[:3, :2] = steps - np.outer(self.normal, self.normal @ steps)
        affine[:3, 3] = first - self.depth_of(first) * affine[:3, 2]
        return replace(self, affine=affine)

    def on_even_grid(self, inside: np.ndarray, start: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """(fraction, affine) for a mask that begins at the column, row and slice `start`. Its volume stays."""
        column, row, first = np.asarray(start).tolist()
        faces = self.depth_at(first + np.arange(inside.shape[2] + 1) - 0.5)
        count = int(np.ceil(np.ptp(faces) / np.diff(faces).min() - 1e-6))
        even, step = np.linspace(faces[0], faces[-1], count + 1, retstep=True)
        if count > inside.shape[2]:
            shared = np.minimum(faces[1:, None], even[1:]) - np.maximum(faces[:-1, None], even[:-1])
            inside = inside @ (shared.clip(0) / step).round(6).astype(np.float32)
        to_slices = np.array([[1, 0, 0, column], [0, 1, 0, row], [0, 0, step, faces[0] + step / 2], [0, 0, 0, 1]])
        return inside, self.affine @ to_slices


def opened(source: Source | None) -> Image | None:
    """None if the scan is not at hand, or cannot be opened. Whatever needs its voxels will say why."""
    with suppress(LungdetError, OSError):
        return open_scan(source) if source else None
    return None


def scan_slices(image: Image) -> Slices:
    """The slices of a DICOM series, or the planes of a volume's third axis."""
    if image.slice_places is None:
        return Slices.of_grid(image.grid.affine)
    return Slices.of_grid(image.grid.affine, image.slice_places, are_acquired=True)


def slices_under(outlines: Sequence[np.ndarray], image: Image | None) -> Slices | None:
    """The scan's slices, if all these outlines lie on them. A converted scan may have its slices along any axis."""
    if image is None:
        return None
    others = [Slices.of_grid(image.grid.affine[:, order]) for order in ([0, 2, 1, 3], [1, 2, 0, 3])]
    fitting = [slices for slices in (scan_slices(image), *others) if slices.holds(outlines)]
    return min(fitting, key=lambda one: round(sum(np.ptp(one.depth_of(o)) for o in outlines), 1), default=None)


def slices_through(outlines: Sequence[np.ndarray], stated_step_mm: float = 0.0) -> Slices:
    """The outlines' own planes, with empty ones where they are far apart. For outlines without their scan's slices."""
    widest = max(outlines, key=lambda points: float(np.ptp(points, axis=0).sum()))
    axes = np.linalg.svd(widest - widest.mean(axis=0), full_matrices=False)[2]
    affine = np.eye(4)
    affine[:3, :3] = axes.T
    depths = np.sort([points.mean(axis=0) @ axes[2] for points in outlines])
    depths = depths[np.diff(depths, prepend=-np.inf) > _SAME_PLANE_MM]
    gaps = np.diff(depths)
    near = gaps[gaps <= THICKEST_SLICE_MM + _SAME_PLANE_MM]
    step = float(np.quantile(near, 0.5, method="lower")) if len(near) else stated_step_mm or LONE_SLICE_MM
    # Slices may be thinner than their distance, so a step that repeats counts for more than a stated one.
    if 0 < 1.5 * stated_step_mm < step and np.count_nonzero(np.abs(gaps - step) < _SAME_PLANE_MM) < 2:
        step = stated_step_mm
    numbers = np.r_[0, np.cumsum(np.rint(gaps / step).clip(1))]
    between = np.interp(np.arange(numbers[-1] + 1), numbers, depths)
    return Slices(affine, np.r_[depths[0] - step, between, depths[-1] + step])


def _extrapolated(at: ArrayLike, known: np.ndarray, values: np.ndarray) -> np.ndarray:
    at = np.asarray(at, np.float64)
    piece = (np.searchsorted(known, at) - 1).clip(0, len(known) - 2)
    return values[piece] + (at - known[piece]) * (np.diff(values) / np.diff(known))[piece]
