"""What planning knows of the training data: the size of every label, and the content of a few scans."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lungdet.anatomy.chest import is_small
from lungdet.anatomy.lungs import lungs_of
from lungdet.anatomy.profile import scan_profile, usual_profile
from lungdet.anatomy.reading import read_scan
from lungdet.anatomy.sampling import axial_axis, evenly
from lungdet.anatomy.segmentation import TISSUE_HU
from lungdet.anatomy.window import sparse_values
from lungdet.errors import LungdetError
from lungdet.geometry import grid_corners, voxel_extent
from lungdet.labels.checks import have_size
from lungdet.planning.description import size_text
from lungdet.records import Case, Scan, ScanProfile
from lungdet.scans.grid import Grid

_SCANS, _HEALTHY_SCANS, _LESIONS_PER_SCAN = 12, 3, 20
_NOT_A_CHEST = {"no_air": "no air", "no_lungs": "no lungs", "odd_spacing": "no lungs of a human size"}
_MIN_LUNGS_ML = 500
_POINTS = 2000
_CORE, _SHELL = 0.3, (0.75, 1.0)  # distances from a box's centre, as shares of its sides


class Lesion(NamedTuple):
    """The median intensities inside one label and around it."""

    core_hu: float
    surroundings_hu: float
    aerated_share: float  # of its surroundings


class SurveyedScan(NamedTuple):
    """What is kept of one sampled scan."""

    voxel_mm: np.ndarray  # along x, y and z
    extent_mm: np.ndarray
    lacks: str  # what it lacks to be a human chest, or a crop of one
    is_crop: bool
    profile: ScanProfile
    lesions: list[Lesion]
    values: np.ndarray  # a sample of its HU
    is_unusable: bool = False  # as a human chest


@dataclass(frozen=True, eq=False)
class Survey:
    """All label sizes, and a sample of the scans."""

    sizes_mm: np.ndarray  # (N, 3): the sides of each label that has a size
    scans: Sequence[SurveyedScan]

    @property
    def diameters_mm(self) -> np.ndarray:
        """(N,): the geometric mean of each label's sides."""
        return np.cbrt(self.sizes_mm.prod(axis=1))

    @property
    def _typical(self) -> Sequence[SurveyedScan]:
        return [scan for scan in self.scans if scan.lesions] or self.scans

    @property
    def voxel_mm(self) -> np.ndarray:
        """The median voxel, of the scans with lesions if there are any."""
        return np.median([scan.voxel_mm for scan in self._typical], axis=0)

    @property
    def extent_mm(self) -> np.ndarray:
        """The median field of view, of the same scans as `voxel_mm`."""
        return np.median([scan.extent_mm for scan in self._typical], axis=0)

    @property
    def profile(self) -> ScanProfile:
        """The ranges that are usual among the sampled scans."""
        return usual_profile([scan.profile for scan in self.scans])

    @property
    def lesions(self) -> list[Lesion]:
        """Those of the sampled scans only."""
        return [lesion for scan in self.scans for lesion in scan.lesions]

    @property
    def size_range(self) -> str:
        """The 10th to 90th percentile of the diameters, in words."""
        small, large = map(size_text, np.quantile(self.diameters_mm, [0.1, 0.9]))
        return f"about {small} mm" if small == large else f"mostly {small} to {large} mm"


def label_sizes(cases: Sequence[Case]) -> np.ndarray:
    """(N, 3): the sides in millimetres of every label that has a size."""
    return np.vstack([np.empty((0, 3)), *(_sized_boxes(case)[:, 3:] for case in cases)])


def survey(cases: Sequence[Case]) -> Survey | None:
    """None if no scan can be read. The order of `cases` makes no difference."""
    ordered = sorted(cases, key=lambda case: case.source.scan_id)
    labelled = [case for case in ordered if len(case.nodules)]
    healthy = [case for case in ordered if not len(case.nodules)]
    scans = []
    for case in _spread(labelled, _SCANS) + _spread(healthy, _HEALTHY_SCANS if labelled else _SCANS):
        with suppress(LungdetError):  # preparing the scans reports it
            scans.append(_survey_scan(case, read_scan(case.source)))
    return Survey(label_sizes(ordered), scans) if scans else None


def _spread(cases: list[Case], count: int) -> list[Case]:
    return [cases[index] for index in evenly(len(cases), count)] if cases else []


def _sized_boxes(case: Case) -> np.ndarray:
    boxes = np.delete(case.nodules.boxes, list(case.unsized), axis=0)
    return boxes[have_size(boxes)]


def _survey_scan(case: Case, scan: Scan) -> SurveyedScan:
    grid = Grid(scan.hu.shape, scan.affine)
    lesions = [_lesion(scan, grid, box) for box in _sized_boxes(case)[:_LESIONS_PER_SCAN]]
    return SurveyedScan(
        voxel_mm=voxel_extent(scan.affine),
        extent_mm=np.ptp(grid_corners(grid.shape, grid.affine, 0.5), axis=0),
        lacks=_lacks(scan, grid),
        is_crop=any(event.kind == "crop" for event in scan.events),
        profile=scan_profile(scan.hu, grid),
        lesions=[lesion for lesion in lesions if lesion],
        values=sparse_values(scan.hu),
        is_unusable=any(event.is_error for event in scan.events),
    )


def _lacks(scan: Scan, grid: Grid) -> str:
    faults = {event.kind for event in scan.events if event.is_error}
    for kind, text in _NOT_A_CHEST.items():
        if kind in faults:
            return text
    if not faults:
        return ""
    # Slices get lost or shuffled from head to foot. A jump in the axial plane is a flat wall, which no lung has.
    if any(event.kind == "slice_order" and event.details["axis"] != axial_axis(grid) for event in scan.events):
        return "no lungs of a human shape"
    # A spoilt scan with lungs is a chest, and must stay unusable. Without, the checks were misled by gas or by nothing.
    least_ml = 0 if is_small(grid) else _MIN_LUNGS_ML
    return _NOT_A_CHEST["no_lungs"] if lungs_of(scan).volume_ml <= least_ml else ""


def _lesion(scan: Scan, grid: Grid, box: np.ndarray) -> Lesion | None:
    """None for a box outside the scan."""
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(_POINTS, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)

    def values(nearest: float, farthest: float) -> np.ndarray:
        points = box[:3] + directions * box[3:] * rng.uniform(nearest, farthest, (_POINTS, 1))
        voxels = np.round(grid.to_indices(points)).astype(int)
        return scan.hu[tuple(voxels[((voxels >= 0) & (voxels < grid.shape)).all(axis=1)].T)]

    core, shell = values(0, _CORE), values(*_SHELL)
    if not len(core) or not len(shell):
        return None
    return Lesion(float(np.median(core)), float(np.median(shell)), float(np.mean(shell < TISSUE_HU)))
