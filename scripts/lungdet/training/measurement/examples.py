"""What the outline network learns from: outlined nodules, and lungs to draw more nodules into."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import ndimage

from lungdet.anatomy.lungs import lungs_of
from lungdet.geometry import to_indices, transform_points, voxel_spacing
from lungdet.measurement.crops import CROP_SHAPE, CROP_SIDE, centre_and_length, centred_affine, crop_side_mm, cut_block
from lungdet.measurement.outlines import interpolated
from lungdet.records import Outline, Scan
from lungdet.training.augment.stamps import read_library

LUNG_HU, TISSUE_HU = (-950, -700), -300
_BLOCK_PER_CROP = 1.8  # room for a crop that is turned, moved or too large
_CHEST_MM, _CHEST_VOXEL_MM = 120.0, 1.3  # a scan with a longer side is a whole chest, and is kept with such voxels
_PLACES, _CLEARANCE_MM = 3000, 10.0
_MAX_TISSUE_AROUND, _MAX_TISSUE_AT_RIM = 0.08, 0.03
_RIM_MM = 3.0  # a nodule's blur reaches this far past its outline


@dataclass(frozen=True, eq=False)
class Example:
    """One outlined nodule in a block of its scan."""

    scan: Scan
    outline: Outline
    centre_mm: np.ndarray
    length_mm: float
    patient: frozenset[str]  # see `Source.identities`
    texture: float | None = None  # as LIDC-IDRI rates it: 1 is ground glass, 5 is solid

    @cached_property
    def is_free(self) -> bool:
        """Whether it is dense, and has little but lung around it."""
        inside = self.scan.hu[self._distances_mm == 0]
        is_dense = inside.size and inside.max() > TISSUE_HU
        return bool(is_dense and (self._rim_hu > TISSUE_HU).sum() < _MAX_TISSUE_AT_RIM * self._rim_hu.size)

    def faded(self, factor: float, rng: np.random.Generator) -> Scan:
        """The block with the nodule turned into ground glass: its contrast is scaled, and the lung's noise restored."""
        low, lung_hu = np.percentile(self._rim_hu, [16, 50])
        kept = 1 - (1 - factor) * (2 - 2 * self._distances_mm / _RIM_MM).clip(0, 1)
        noise = (lung_hu - low) * np.sqrt(1 - kept**2) * rng.standard_normal(kept.shape, np.float32)
        return Scan(lung_hu + kept * (self.scan.hu - lung_hu) + noise, self.scan.affine)

    @cached_property
    def _distances_mm(self) -> np.ndarray:
        inside = interpolated(self.outline, self.scan.hu.shape, self.scan.affine) > 0.5
        return ndimage.distance_transform_edt(~inside, sampling=voxel_spacing(self.scan.affine)).astype(np.float32)

    @cached_property
    def _rim_hu(self) -> np.ndarray:
        return self.scan.hu[np.abs(self._distances_mm - _RIM_MM) < 1]


@dataclass(frozen=True, eq=False)
class Background:
    """A scan with some places that are away from its nodules."""

    scan: Scan
    lung_mm: np.ndarray  # (N, 3)
    anywhere_mm: np.ndarray  # (M, 3)
    is_chest: bool  # if not, it is a crop, which has no room for a mass


def nodule_example(scan: Scan, outline: Outline, patient: Set[str], texture: float | None = None) -> Example:
    """Keeps only the block of `scan` that the nodule's crops can reach."""
    centre, length = centre_and_length(outline)
    around = centred_affine(centre, np.eye(3) * _BLOCK_PER_CROP * crop_side_mm(length) / CROP_SIDE)
    hu, affine = cut_block(scan.hu, scan.affine, CROP_SHAPE, around)
    return Example(Scan(hu.astype(np.int16, order="C"), affine), outline, centre, length, frozenset(patient), texture)


def is_chest(scan: Scan) -> bool:
    """Whether the scan is too large to be a crop around one nodule."""
    return bool((voxel_spacing(scan.affine) * scan.hu.shape).max() > _CHEST_MM)


def background(scan: Scan, boxes: np.ndarray) -> Background | None:
    """`boxes` are the scan's nodules and excluded findings. None if it has no lung beside them."""
    rng, whole = np.random.default_rng(0), is_chest(scan)
    anywhere = transform_points(rng.integers(scan.hu.shape, size=(_PLACES if whole else 100, 3)), scan.affine)
    in_body = lungs_of(scan).points() if whole else anywhere  # a whole scan also holds air outside the body
    in_body = rng.permutation(in_body)[:_PLACES]
    hu = scan.hu[tuple(to_indices(in_body, scan.affine).round().clip(0, np.array(scan.hu.shape) - 1).astype(int).T)]
    lung = _away_from(in_body[(hu > LUNG_HU[0]) & (hu < LUNG_HU[1])], boxes)
    if not len(lung):
        return None
    voxel_mm = _CHEST_VOXEL_MM if whole else 0  # a crop keeps all its voxels
    x, y, z = np.maximum(1, np.round(voxel_mm / voxel_spacing(scan.affine))).astype(int)
    thinned = Scan(scan.hu[::x, ::y, ::z].astype(np.int16, order="C"), scan.affine @ np.diag([x, y, z, 1]))
    return Background(thinned, lung, np.vstack([_away_from(anywhere, boxes), lung[: len(lung) // 4 + 1]]), whole)


def library_examples(folder: Path, left_out: Set[str]) -> list[Example]:
    """The library's nodules that lie free in the lung, without those of the patients in `left_out`.

    A piece of chest wall, pasted with its nodule, would look like a part of that nodule.
    """
    examples = []
    for hu, votes, spacing, patient in read_library(folder, left_out):
        if ((hu > TISSUE_HU) & (votes == 0)).mean() < _MAX_TISSUE_AROUND:
            affine = np.diag([*spacing, 1.0])
            outline = Outline((votes / votes.max()).astype(np.float32), affine)
            examples.append(nodule_example(Scan(hu, affine), outline, patient))
    return examples


def _away_from(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    distances = np.linalg.norm(points[:, None] - boxes[:, :3], axis=2)
    return points[(distances > boxes[:, 3:].max(1) / 2 + _CLEARANCE_MM).all(1)]
