"""What the outline network learns from: outlined nodules, and lungs to draw more nodules into."""

import zipfile
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lungdet.anatomy.lungs import lungs_of
from lungdet.errors import LungdetError
from lungdet.geometry import to_indices, transform_points, voxel_spacing
from lungdet.identities import patient_hash
from lungdet.labels.tables.reading import read_table
from lungdet.measurement.crops import CROP_SHAPE, CROP_SIDE, centre_and_length, centred_affine, crop_side_mm, cut_block
from lungdet.records import Outline, Scan, Source

LUNG_HU, TISSUE_HU = (-950, -700), -300
_BLOCK_PER_CROP = 1.8  # room for a crop that is turned, moved or too large
_CHEST_MM, _CHEST_VOXEL_MM = 120.0, 1.3  # a scan with a longer side is a whole chest, and is kept with such voxels
_PLACES, _CLEARANCE_MM = 3000, 10.0
_MAX_TISSUE_AROUND = 0.08


@dataclass(frozen=True, eq=False)
class Example:
    """One outlined nodule in a block of its scan."""

    scan: Scan
    outline: Outline
    centre_mm: np.ndarray
    length_mm: float
    patient: frozenset[str]  # see `Source.identities`
    texture: float | None = None  # as LIDC-IDRI rates it: 1 is ground glass, 5 is solid


@dataclass(frozen=True, eq=False)
class Background:
    """A scan with some places that are away from its nodules."""

    scan: Scan
    lung_mm: np.ndarray  # (N, 3)
    anywhere_mm: np.ndarray  # (M, 3)
    is_chest: bool  # if not, it is a crop, which has no room for a mass


def nodule_example(scan: Scan, outline: Outline, patient: Set[str], texture: float | None = None) -> Example:
    centre, length = centre_and_length(outline)
    around = centred_affine(centre, np.eye(3) * _BLOCK_PER_CROP * crop_side_mm(length) / CROP_SIDE)
    hu, affine = cut_block(scan.hu, scan.affine, CROP_SHAPE, around)
    return Example(Scan(hu.astype(np.int16, order="C"), affine), outline, centre, length, frozenset(patient), texture)


def is_chest(scan: Scan) -> bool:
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
    x, y, z = np.maximum(1, np.round(whole * _CHEST_VOXEL_MM / voxel_spacing(scan.affine))).astype(int)
    thinned = Scan(scan.hu[::x, ::y, ::z].astype(np.int16, order="C"), scan.affine @ np.diag([x, y, z, 1]))
    return Background(thinned, lung, np.vstack([_away_from(anywhere, boxes), lung[: len(lung) // 4 + 1]]), whole)


def library_examples(folder: Path, left_out: Set[str]) -> list[Example]:
    """The library's nodules that lie free in the lung, without those of the patients in `left_out`.

    A piece of chest wall, pasted with its nodule, would look like a part of that nodule.
    """
    table = read_table(folder / "nodules.csv", ["name", "patient", "pixel_mm", "dz_mm"])
    columns = table.text("name"), table.text("patient"), table.numbers("pixel_mm"), table.numbers("dz_mm")
    path, examples = folder / "nodules.npz", []
    try:
        with np.load(path) as arrays:
            for name, patient, pixel, dz in zip(*columns, strict=True):
                identities = Source(patient, Path(patient), patient=patient_hash(patient)).identities
                if identities & left_out:
                    continue
                hu, votes = arrays[f"{name}/hu"].T, arrays[f"{name}/votes"].T
                if hu.ndim != 3 or hu.shape != votes.shape or not votes.any() or min(pixel, dz) <= 0:
                    raise ValueError(f"{name} needs hu and votes of one 3D shape, an outline and a spacing over 0")
                if ((hu > TISSUE_HU) & (votes == 0)).mean() < _MAX_TISSUE_AROUND:
                    affine = np.diag([pixel, pixel, dz, 1.0])
                    outline = Outline((votes / votes.max()).astype(np.float32), affine)
                    examples.append(nodule_example(Scan(hu, affine), outline, identities))
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise LungdetError(f"{path} is not a nodule library ({error}). See docs/training.md for its form.") from error
    return examples


def _away_from(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    distances = np.linalg.norm(points[:, None] - boxes[:, :3], axis=2)
    return points[(distances > boxes[:, 3:].max(1) / 2 + _CLEARANCE_MM).all(1)]
