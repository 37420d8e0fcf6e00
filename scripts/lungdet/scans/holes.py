"""Voxels that are NaN, infinite or padding: filling them in, and telling whether they could hide a nodule."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from lungdet.errors import LungdetError
from lungdet.records import Event, Lungs
from lungdet.scans.grid import Grid

DEGENERATE_SHARE = 0.02  # of voxels lost, above which the result is degenerate
FILL_DEPTH = 4  # voxels from the rim of a hole
_HIDING_MM = 2.4  # the side of a cube with the volume of a 3 mm nodule
_PADDING_HU = -1500
_NEAR_LUNGS_MM = 15.0  # the lungs' mask lacks a nodule on the wall


@dataclass(frozen=True, eq=False)
class Holes:
    """The lost voxels of a scan."""

    voxels: np.ndarray  # (N, 3) indices
    share: float
    are_filled: bool  # from their neighbours

    def event(self, grid: Grid, lungs: Lungs | None, name: str) -> Event:
        """Without `lungs`, any part of the scan may hold what is searched for."""
        what = _describe(len(self.voxels), self.share, name)
        details = {"voxels": len(self.voxels), "share": self.share}
        remedy = "Export the scan again from its original."
        if not self.are_filled:
            message = f"{what}, and a nodule there cannot be found. {remedy}"
            return Event("nonfinite_voxels", message, "degenerate", details)
        places = _near_lungs(grid.to_world(self._wide_parts(grid)), lungs)
        if not len(places):
            message = f"{what}; they were filled in from their neighbours."
            return Event("nonfinite_voxels", message, "recovered", details)
        centre = places[len(places) // 2].round().tolist()
        place = ", ".join(f"{value:.0f}" for value in centre)
        message = f"{what}. The hole at LPS ({place}) mm could hide a nodule. {remedy}"
        return Event("nonfinite_voxels", message, "degenerate", details | {"centre_mm": centre})

    def _wide_parts(self, grid: Grid) -> np.ndarray:
        """The indices of the lost voxels around which a small nodule would fit into the hole."""
        first = self.voxels.min(axis=0)
        lost = np.zeros(np.ptp(self.voxels, axis=0) + 1, bool)
        lost[tuple((self.voxels - first).T)] = True
        sides = np.ceil(_HIDING_MM / grid.spacing).astype(int)
        return np.argwhere(ndimage.minimum_filter(lost, sides.tolist(), mode="constant")) + first


def fill_holes(hu: np.ndarray, name: str) -> Holes | None:
    """Make every voxel finite, in place."""
    if hu.dtype.kind != "f":
        return None
    lost = ~np.isfinite(hu)
    count = int(np.count_nonzero(lost))
    if not count:
        return None
    share = count / hu.size
    if share > 0.5:
        raise LungdetError(f"{_describe(count, share, name)}. Export the scan again from its original.")
    voxels = np.argwhere(lost)
    are_filled = share <= DEGENERATE_SHARE and _fill_inwards(hu, voxels)
    if not are_filled:
        # Not air but the lowest value, or the repair would make an image that is not CT look like one.
        hu[lost] = hu.min(where=~lost, initial=np.inf)
    return Holes(voxels, share, are_filled)


def _describe(count: int, share: float, name: str) -> str:
    percent = f"{share:.1%}" if share >= 0.001 else "under 0.1%"
    return f"{count:,} voxels of {name} ({percent}) are NaN or infinite"


def _fill_inwards(hu: np.ndarray, voxels: np.ndarray) -> bool:
    """Give each lost voxel the mean of its finite neighbours, layer by layer. False if a hole is too deep for that."""
    for _ in range(FILL_DEPTH):
        total, count = np.zeros(len(voxels)), np.zeros(len(voxels))
        for step in (*np.eye(3, dtype=int), *-np.eye(3, dtype=int)):
            values = hu[tuple(np.clip(voxels + step, 0, np.array(hu.shape) - 1).T)]
            total += np.where(np.isfinite(values), values, 0)
            count += np.isfinite(values)
        hu[tuple(voxels[count > 0].T)] = total[count > 0] / count[count > 0]
        voxels = voxels[count == 0]
    return not len(voxels)


def padding_holes(hu: np.ndarray, grid: Grid) -> np.ndarray:
    """(N, 3) points in LPS mm, where padding fills a space inside the field of view that could hold a nodule."""
    steps = np.maximum(1, _HIDING_MM // grid.spacing).astype(int)
    is_padding = hu[:: steps[0], :: steps[1], :: steps[2]] < _PADDING_HU
    if not is_padding.any():
        return np.empty((0, 3))
    enclosed = is_padding.copy()
    for axis in range(3):
        enclosed &= np.logical_or.accumulate(~is_padding, axis)
        enclosed &= np.flip(np.logical_or.accumulate(np.flip(~is_padding, axis), axis), axis)
    if not enclosed.any():
        return np.empty((0, 3))
    voxels = np.argwhere(ndimage.minimum_filter(enclosed, 2)) * steps
    values = hu[tuple(voxels.T)]
    return grid.to_world(voxels[values == hu[tuple((voxels - steps).T)]])  # the shadow of metal is not constant


def blank_hole_events(points: np.ndarray, lungs: Lungs | None, name: str) -> list[Event]:
    """For `padding_holes`."""
    if not len(points := _near_lungs(points, lungs)):
        return []
    centre = points[len(points) // 2].round().tolist()
    message = (
        f"{name} has a hole of padding at LPS ({', '.join(f'{value:.0f}' for value in centre)}) mm, which could hide a "
        "nodule. It may have been masked or overwritten: copy or convert the scan again from its original."
    )
    return [Event("blank_region", message, "degenerate", {"centre_mm": centre})]


def _near_lungs(places: np.ndarray, lungs: Lungs | None) -> np.ndarray:
    if lungs is None or not lungs.mask.any():
        return places
    points = lungs.points(lungs.air)
    low, high = points.min(axis=0) - _NEAR_LUNGS_MM, points.max(axis=0) + _NEAR_LUNGS_MM
    return places[((places >= low) & (places <= high)).all(axis=1)]
