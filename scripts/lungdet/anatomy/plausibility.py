"""Whether a scan is a chest CT in which the lungs can be searched. docs/health.md lists the events and their limits."""

from typing import NamedTuple

import numpy as np

from lungdet.anatomy.chest import CUT_CM2, check_anatomy, is_crop, is_small
from lungdet.anatomy.continuity import check_continuity
from lungdet.anatomy.disease import check_diffuse_disease
from lungdet.anatomy.intensities import check_intensities
from lungdet.anatomy.laterality import check_laterality
from lungdet.anatomy.lungs import find_lungs
from lungdet.anatomy.sampling import Region, axial_axis, scanned_region, subgrid
from lungdet.anatomy.segmentation import Segmentation, segment
from lungdet.anatomy.shape import LungShape, measure_lungs
from lungdet.anatomy.texture import check_blank_region, check_noise, check_smearing
from lungdet.records import Event, Lungs
from lungdet.scans.grid import THICK_SLICE_MM, Grid, format_sizes

MICRO_CT_MM = 0.25  # no clinical scan has voxels this small along every axis, but for the finest photon-counting ones
_NOT_HUMAN = "If it is micro-CT, train weights on such scans."
_NO_AIR_HU = -300  # `hounsfield.clean` has already reported a scan without a lower value
_MIN_LOST_MM = 3.0


class Assessment(NamedTuple):
    """What the checks found. `lungs` is None if the scan was not segmented."""

    events: list[Event]  # why a search of the scan is limited (status `ok`) or unusable (`degenerate`)
    lungs: Lungs | None


def check_plausibility(hu: np.ndarray, grid: Grid, slice_thickness: float, name: str) -> Assessment:
    """Run every check of a human chest, and segment its lungs. `slice_thickness` is in mm, and 0 if unknown."""
    extent_mm = float((grid.spacing * grid.shape).max())
    if grid.spacing.min() <= 0.125 and extent_mm < 60:
        message = (
            f"{name} is only {extent_mm:.0f} mm across. Its spacing may be in centimetres: correct its header. "
            f"{_NOT_HUMAN}"
        )
        return Assessment([Event("odd_spacing", message, "degenerate")], None)
    region = scanned_region(hu)
    cells = segment(hu[region], subgrid(grid, region))
    events, repeated_mm = _check_content(hu, grid, region, cells, name)
    if thick := _check_thickness(max(slice_thickness, float(grid.spacing.max()), repeated_mm), name):
        events = thick + [event for event in events if event.kind != "thick_slices"]
    if grid.spacing.max() <= MICRO_CT_MM and any(event.kind == "crop" for event in events):
        message = (
            f"{name} has voxels of {format_sizes(grid.spacing.round(3))} mm, but the weights are for human chests and "
            f"search much coarser ones, so nothing under about 3 mm is found. {_NOT_HUMAN}"
        )
        events.append(Event("fine_voxels", message))
    return Assessment(events, find_lungs(cells))


def _check_content(
    array: np.ndarray, array_grid: Grid, region: Region, cells: Segmentation, name: str
) -> tuple[list[Event], float]:
    """Each check relies on those before it, so the first that makes the scan unusable is the last."""
    hu, grid = array[region], subgrid(array_grid, region)
    if cells.hu.min() > _NO_AIR_HU and array.min() > _NO_AIR_HU:
        return [], 0.0
    lungs = measure_lungs(cells)
    crop = is_small(grid) and is_crop(grid, lungs, cells.lung_like_share)

    events = check_intensities(cells, name, crop=crop)
    if _unusable(events):
        return events, 0.0
    searched = cells.around_lungs(hu.shape, margin_cells=hu.size if crop else 3)
    first = [part.start for part in region]
    # Without lungs the region includes the table, whose flat top would look like a jump.
    breaks, repeated_mm = check_continuity(hu, searched, grid, first, name, crop=crop or lungs is None)
    events += breaks
    if lungs and not crop and not _unusable(events):
        events += _check_lost_ends(lungs, region, array_grid, name)
    if not _unusable(events):
        events += [_crop_event(grid, name)] if crop else check_anatomy(lungs, grid, name)
    if lungs and lungs.pair_axis == 0 and not crop and not _unusable(events):
        events += check_laterality(cells, name)
    if lungs and not crop and not _unusable(events):
        events += check_diffuse_disease(cells, name)
    if not _unusable(events):
        events += check_noise(hu, grid, cells, name, crop=crop)
    if not crop and not _unusable(events):
        events += check_smearing(hu, grid, cells, name) + check_blank_region(cells, name)
    return events, repeated_mm


def _unusable(events: list[Event]) -> bool:
    return any(event.is_error for event in events)


def _check_thickness(thickness: float, name: str) -> list[Event]:
    if thickness <= THICK_SLICE_MM + 0.01:
        return []
    message = (
        f"{name} has thick slices ({thickness:.3g} mm), in which small nodules are easily missed. "
        f"Use a reconstruction of {THICK_SLICE_MM:g} mm or less if there is one."
    )
    return [Event("thick_slices", message, "ok", {"thickness_mm": round(thickness, 3)})]


def _check_lost_ends(lungs: LungShape, region: Region, grid: Grid, name: str) -> list[Event]:
    """Padding that begins in the middle of a lung stands where slices were lost."""
    for axis, part in enumerate(region):
        # A round field of view cuts the lungs beside its padding too, but not all in one slice.
        least_cm2 = CUT_CM2
        if axis != axial_axis(grid):
            least_cm2 = max(4 * CUT_CM2, 0.8 * lungs.cut_cm2[:2].sum())
        ends = ((0, part.start), (part.stop, grid.shape[axis]))
        for area_cm2, (start, stop) in zip(lungs.face_cm2[axis], ends, strict=True):
            if area_cm2 > least_cm2 and (stop - start) * grid.spacing[axis] > _MIN_LOST_MM:
                message = (
                    f"{name} breaks off in the lungs: slices {start} to {stop - 1} of axis {axis} are blank or copies "
                    "of other slices. Copy or convert the scan again from its original."
                )
                return [Event("blank_slices", message, "degenerate", {"axis": axis, "slice": start})]
    return []


def _crop_event(grid: Grid, name: str) -> Event:
    sides = (grid.spacing * grid.shape).round()
    message = (
        f"{name} is a crop of {format_sizes(sides)} mm, not a whole chest. "
        "Its result says nothing about the rest of the lungs."
    )
    return Event("crop", message, "ok", {"size_mm": sides.tolist()})
