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
_REMEDY = "Export the scan again from its original."
_NEAR_LUNGS_MM = 15.0  # the lungs' mask lacks a nodule on the wall


@dataclass(frozen=True, eq=False)
class Holes:
    """The lost voxels of a scan."""

    voxels: np.ndarray  # (N, 3) indices
    share: float  # of the scan's voxels
    are_filled: bool  # from their neighbours

    def event(self, grid: Grid, lungs: Lungs | None, name: str) -> Event:
        """Degenerate if a nodule could be lost. Without `lungs`, any part of the scan may hold one."""
        what = _describe(len(self.voxels), self.share, name)
        details = {"voxels": len(self.voxels), "share": self.share}
        if not self.are_filled:
            message = f"{what}, and a nodule there cannot be found. {_REMEDY}"
            return Event("nonfinite_voxels", message, "degenerate", details)
        if centre := _point_near_lungs(grid.to_world(self._wide_parts(grid)), lungs):
            message = f"{what}. The hole at {_format_point(centre)} could hide a nodule. {_REMEDY}"
            return Event("nonfinite_voxels", message, "degenerate", details | {"centre_mm": centre})
        return Event("nonfinite_voxels", f"{what}; they were filled in from their neighbours.", "recovered", details)

    def _wide_parts(self, grid: Grid) -> np.ndarray:
        """The indices of the lost voxels around which a small nodule would fit into the hole."""
        first = self.voxels.min(axis=0)
        lost = np.zeros(np.ptp(self.voxels, axis=0) + 1, bool)
        lost[tuple((self.voxels - first).T)] = True
        sides = np.ceil(_HIDING_MM / grid.spacing).astype(int)
        return np.argwhere(ndimage.minimum_filter(lost, sides.tolist(), mode="constant")) + first


def fill_holes(hu: np.ndarray, name: str) -> Holes | None:
    """Make every voxel finite, in place. None if all of them were."""
    if hu.dtype.kind != "f":
        return None
    lost = ~np.isfinite(hu)
    count = int(np.count_nonzero(lost))
    if not count:
        return None
    share = count / hu.size
    if share > 0.5:
        raise LungdetError(f"{_describe(count, share, name)}. {_REMEDY}")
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
    last_index = np.array(hu.shape) - 1
    for _ in range(FILL_DEPTH):
        total, count = np.zeros(len(voxels)), np.zeros(len(voxels))
        for step in (*np.eye(3, dtype=int), *-np.eye(3, dtype=int)):
            neighbours = hu[tuple(np.clip(voxels + step, 0, last_index).T)]
            total += np.where(np.isfinite(neighbours), neighbours, 0)
            count += np.isfinite(neighbours)
        on_rim = count > 0
        hu[tuple(voxels[on_rim].T)] = total[on_rim] / count[on_rim]
        voxels = voxels[~on_rim]
    return not len(voxels)


def padding_holes(hu: np.ndarray, grid: Grid) -> np.ndarray:
    """(N, 3) points in LPS mm, where padding fills a space inside the field of view that could hold a nodule."""
    steps = np.maximum(1, _HIDING_MM // grid.spacing).astype(int)
    is_padding = hu[:: steps[0], :: steps[1], :: steps[2]] < _PADDING_HU
    # Around a field of view, no line has two stretches of scanned voxels. That settles most scans quickly.
    stretches = (is_padding[:-1] > is_padding[1:]).sum(axis=0, dtype=np.int16) + ~is_padding[0]
    if stretches.max() < 2:
        return np.empty((0, 3))
    enclosed, is_scanned = is_padding.copy(), ~is_padding
    for axis in range(3):  # keep what has a scanned voxel before it and after it
        enclosed &= np.logical_or.accumulate(is_scanned, axis)
        enclosed &= np.flip(np.logical_or.accumulate(np.flip(is_scanned, axis), axis), axis)
    voxels = np.argwhere(ndimage.minimum_filter(enclosed, 2)) * steps
    is_constant = hu[tuple(voxels.T)] == hu[tuple((voxels - steps).T)]  # the shadow of metal is not
    return grid.to_world(voxels[is_constant])


def blank_hole_events(points: np.ndarray, lungs: Lungs | None, name: str) -> list[Event]:
    """An event if any of the `points` from `padding_holes` lies near the lungs."""
    centre = _point_near_lungs(points, lungs)
    if centre is None:
        return []
    message = (
        f"{name} has a hole of padding at {_format_point(centre)}, which could hide a nodule. "
        "It may have been masked or overwritten: copy or convert the scan again from its original."
    )
    return [Event("blank_region", message, "degenerate", {"centre_mm": centre})]


def _point_near_lungs(points: np.ndarray, lungs: Lungs | None) -> list[float] | None:
    """The middle one of the points near the lungs' box, or of all points if no lungs are known. In whole mm."""
    if len(points) and lungs is not None and lungs.mask.any():
        air = lungs.points(lungs.air)
        low, high = air.min(axis=0) - _NEAR_LUNGS_MM, air.max(axis=0) + _NEAR_LUNGS_MM
        points = points[((points >= low) & (points <= high)).all(axis=1)]
    return points[len(points) // 2].round().tolist() if len(points) else None


def _format_point(point: list[float]) -> str:
    return "LPS ({:.0f}, {:.0f}, {:.0f}) mm".format(*point)
