"""Real nodules cut out for pasting: from a nodule library, or from the user's own labels."""

import zipfile
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from lungdet.errors import LungdetError
from lungdet.geometry import ball_diameter, ellipsoid, to_voxels, voxel_spacing
from lungdet.identities import patient_hash
from lungdet.labels.tables.reading import read_table
from lungdet.records import Case, Scan, Source

LUNG_HU = -850.0
_RIM_MM = 1.2  # how far past its outline a nodule's blur is kept
_MARGIN_MM, _MAX_OWN_MM = 4.0, 40.0
_VISIBLE_HU, _LARGE_CORE = 20.0, 2000
_DIRECTIONS = np.indices((5, 5, 5)).reshape(3, -1).T - 2.0


@dataclass(frozen=True, eq=False)
class Stamp:
    """Something to paste into a lung. Its third axis is the patient's."""

    excess: np.ndarray  # (x, y, z) HU above the lung around it, falling to 0 at the edges
    core: np.ndarray  # (x, y, z), 1 inside its outline
    spacing_mm: np.ndarray
    resolution_mm: np.ndarray  # of the scan that it came from; 0 for a drawn one
    label: int | None = 0  # None for a decoy
    wall: np.ndarray | None = None  # the direction in which it touched the wall
    patient: frozenset[str] = frozenset()  # see `Source.identities`
    weight: float = 1.0  # how often it is drawn

    @cached_property
    def voxels(self) -> np.floating:
        """The core's volume."""
        return self.core.sum()

    @cached_property
    def diameter_mm(self) -> float:
        """That of a ball with the core's volume."""
        return float(ball_diameter(self.voxels * self.spacing_mm.prod()))

    @cached_property
    def middle(self) -> np.ndarray:
        """The core's centre, in voxels."""
        return centroid(self.core)

    @cached_property
    def core_offsets(self) -> np.ndarray:
        """(3, N): the core's voxels or, of a large core, every second along each axis, from its middle."""
        step = 2 if self.voxels > _LARGE_CORE else 1
        voxels = step * np.array(np.nonzero(self.core[::step, ::step, ::step] > 0))
        return (voxels - self.middle[:, None]).astype(np.float32)

    @cached_property
    def hull(self) -> np.ndarray:
        """(3, N): the outermost voxels that show, from its middle."""
        offsets = np.array(np.nonzero((self.core > 0) | (np.abs(self.excess) > _VISIBLE_HU))) - self.middle[:, None]
        return offsets[:, (_DIRECTIONS @ offsets).argmax(1)]


def centroid(mass: np.ndarray) -> np.ndarray:
    """The centre of mass in voxels, from the sums along each axis."""
    profiles = (mass.sum(others) for others in ((1, 2), (0, 2), (0, 1)))
    return np.array([profile @ np.arange(len(profile)) / profile.sum() for profile in profiles])


def cut_out(
    hu: np.ndarray,
    outline: np.ndarray,
    spacing_mm: np.ndarray,
    resolution_mm: np.ndarray,
    *,
    label: int | None = 0,
    patient: frozenset[str] = frozenset(),
    weight: float = 1.0,
) -> Stamp:
    """The part of a crop that lies in `outline`, with a soft rim."""
    distance = ndimage.distance_transform_edt(~outline, sampling=spacing_mm)
    around = distance > _RIM_MM
    lung = hu[around & (hu < -600)]
    background = np.median(lung) if lung.size else LUNG_HU
    excess = (hu - background) * np.exp(-((distance / _RIM_MM) ** 2))

    wall = None
    touching = around & (distance < 3) & (hu > -200)
    if touching.sum() > 0.2 * (around & (distance < 3)).sum():
        direction = (np.argwhere(touching).mean(0) - np.argwhere(outline).mean(0)) * spacing_mm
        if direction.any():
            wall = direction / np.linalg.norm(direction)
    return Stamp(*trimmed(excess, outline), spacing_mm, resolution_mm, label, wall, patient, weight)


def trimmed(excess: np.ndarray, core: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both cropped to their visible part, with an empty border for interpolation to fade into."""
    (shows,) = ndimage.find_objects((core | (np.abs(excess) > _VISIBLE_HU)).view(np.uint8))
    both = np.zeros((2, *(side + 2 for side in core[shows].shape)), np.float32)  # np.pad is slow on small arrays
    both[0, 1:-1, 1:-1, 1:-1], both[1, 1:-1, 1:-1, 1:-1] = excess[shows], core[shows]
    return both[0], both[1]


def labelled_stamps(case: Case, scan: Scan, resolution_mm: np.ndarray) -> list[Stamp]:
    """A stamp for each labelled nodule of a resampled scan, outlined by the ellipsoid in its box."""
    spacing = voxel_spacing(scan.affine)
    stamps, patient = [], frozenset(case.source.identities)
    for box, label in zip(to_voxels(case.nodules.boxes, scan.affine), case.nodules.labels, strict=True):
        if ((box[3:] - box[:3]) * spacing).max() > _MAX_OWN_MM:
            continue
        low = np.floor(box[:3] - _MARGIN_MM / spacing).clip(0).astype(int)
        crop = scan.hu[tuple(map(slice, low, np.ceil(box[3:] + _MARGIN_MM / spacing).astype(int)))]
        outline = ellipsoid(crop.shape, (box[:3] + box[3:]) / 2 - low, (box[3:] - box[:3]) / 2)
        if outline.any():
            stamps.append(cut_out(crop, outline, spacing, resolution_mm, label=int(label), patient=patient))
    return stamps


def read_library(
    folder: Path, left_out: Set[str] = frozenset()
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, frozenset[str]]]:
    """(HU, the readers' votes, spacing in mm, the patient's identities) of each nodule not of a `left_out` patient."""
    table = read_table(folder / "nodules.csv", ["name", "patient", "pixel_mm", "dz_mm"])
    columns = table.text("name"), table.text("patient"), table.numbers("pixel_mm"), table.numbers("dz_mm")
    path = folder / "nodules.npz"
    try:
        with np.load(path) as arrays:
            for name, patient, pixel, dz in zip(*columns, strict=True):
                identities = frozenset(Source(patient, Path(patient), patient=patient_hash(patient)).identities)
                if identities & left_out:
                    continue
                hu, votes = arrays[f"{name}/hu"].T, arrays[f"{name}/votes"].T
                if hu.ndim != 3 or hu.shape != votes.shape or not votes.any() or min(pixel, dz) <= 0:
                    raise ValueError(f"{name} needs hu and votes of one 3D shape, an outline and a spacing over 0")
                yield hu, votes, np.array([pixel, pixel, dz]), identities
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise LungdetError(f"{path} is not a nodule library ({error}). See docs/training.md for its form.") from error


def library_stamps(folder: Path) -> list[Stamp]:
    """The nodules in a folder that holds nodules.csv and nodules.npz."""
    stamps = []
    for hu, votes, spacing, patient in read_library(folder):
        outline = votes >= votes.max() / 2
        # Large and faint nodules are rare and varied, and those that few readers saw are doubtful.
        weight = (outline.sum() * spacing.prod()) ** (1 / 5) * min(int(votes.max()), 3) ** 2
        if np.median(hu[outline]) < -450:
            weight *= 1.5
        stamps.append(cut_out(hu, outline, spacing, spacing, patient=patient, weight=weight))
    return stamps
