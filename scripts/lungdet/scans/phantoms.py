"""Chest phantoms for the demo and the tests: a body with a spine and a heart, two lungs, vessels and nodules."""

from collections.abc import Sequence
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from lungdet.files import write_json, write_text
from lungdet.geometry import RAS_TO_LPS, ellipsoid, transform_boxes
from lungdet.records import Findings, Scan


def phantom(
    seed: int, *, extent_mm: Sequence[float] = (220, 160, 140), nodules: int = 3, visit: int = 0
) -> tuple[Scan, Findings]:
    """A chest and the boxes of its nodules. The same `seed` gives the same phantom.

    With each `visit` it gets other noise and another table position, and its first nodule doubles in volume.
    """
    rng = np.random.default_rng(seed)
    pixel_mm = rng.uniform(0.9, 1.2)
    spacing = np.array([pixel_mm, pixel_mm, rng.uniform(1.0, 1.6)])
    shape = tuple(np.round(extent_mm * rng.uniform(0.95, 1.05, 3) / spacing).astype(int))
    sides = np.array(shape)

    def organ(centre: tuple[float, ...], radii: tuple[float, ...]) -> np.ndarray:
        return ellipsoid(shape, sides * centre, sides * radii)

    hu = np.full(shape, -1000, np.float32)
    hu[organ((0.5, 0.5, 0.5), (0.48, 0.47, 9))] = -90
    hu[organ((0.5, 0.5, 0.5), (0.455, 0.435, 9))] = 40
    hu[organ((0.5, 0.8, 0.5), (0.05, 0.07, 9))] = 450
    lungs = organ((0.29, 0.5, 0.5), (0.175, 0.32, 0.47)) | organ((0.71, 0.5, 0.5), (0.175, 0.32, 0.47))
    lungs &= ~organ((0.54, 0.37, 0.35), (0.13, 0.17, 0.25))
    hu[lungs] = rng.uniform(-880, -800)
    for side in (-1, 1):
        hilum = sides * (0.5 + 0.06 * side, 0.52, 0.55)
        for _ in range(7):
            heading = np.array([side, *rng.normal(0, 0.9, 2)])
            _grow_vessel(hu, lungs, spacing, hilum, heading, radius_mm=2.2, length_mm=extent_mm[0] / 8, rng=rng)

    depth_mm = _depth_mm(lungs, spacing) if nodules else np.zeros(shape)
    boxes = []
    for number in range(nodules):
        diameter = min(np.exp(rng.uniform(np.log(5), np.log(18))), depth_mm.max())
        centre = rng.choice(np.argwhere(depth_mm > 0.4 * diameter)) + rng.uniform(-0.5, 0.5, 3)
        size = diameter * rng.uniform(0.9, 1.1, 3) / spacing
        depth_mm[ellipsoid(shape, centre, size / 2 + 14 / spacing)] = 0
        if number == 0:
            size *= 2 ** (visit / 3)
        hu[ellipsoid(shape, centre, size / 2)] = rng.uniform(-80, 60)
        boxes.append(np.r_[centre, size])

    if visit:
        rng = np.random.default_rng([seed, visit])
    hu = ndimage.gaussian_filter(hu, 0.6) + rng.uniform(10, 25) * rng.standard_normal(shape, np.float32)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = rng.uniform(-150, -50, 3)
    scan = Scan(hu.clip(-1024).round().astype(np.int16), affine)
    return scan, Findings.of(transform_boxes(np.reshape(boxes, (-1, 6)), affine))


def _depth_mm(lungs: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The distance transform is the slowest part of a phantom, so it gets only the lungs' box and a rim."""
    depth_mm = np.zeros(lungs.shape)
    for box in ndimage.find_objects(lungs.view(np.uint8)):
        region = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
        depth_mm[region] = ndimage.distance_transform_edt(lungs[region], sampling=spacing)
    return depth_mm


def _grow_vessel(
    hu: np.ndarray,
    lungs: np.ndarray,
    spacing: np.ndarray,
    start: np.ndarray,
    heading: np.ndarray,
    *,
    radius_mm: float,
    length_mm: float,
    rng: np.random.Generator,
) -> None:
    heading = heading / np.linalg.norm(heading)
    end = start + heading * length_mm / spacing
    low = (np.minimum(start, end) - 4).clip(0).astype(int)
    region = tuple(map(slice, low, (np.maximum(start, end) + 5).clip(0).astype(int)))
    offsets = (np.moveaxis(np.indices(hu[region].shape), 0, -1) + low - start) * spacing
    distance = np.linalg.norm(offsets - (offsets @ heading).clip(0, length_mm)[..., None] * heading, axis=-1)
    filled = (radius_mm - distance + 0.5).clip(0, 1) * lungs[region]
    hu[region] += (40 - hu[region]) * filled
    if radius_mm > 0.7:
        for turn in rng.normal(0, 0.5, (2, 3)):
            _grow_vessel(
                hu, lungs, spacing, end, heading + turn, radius_mm=0.68 * radius_mm, length_mm=0.8 * length_mm, rng=rng
            )


def save_nifti(scan: Scan, path: Path) -> None:
    """Write a scan with its affine in RAS, and make its folder if needed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(scan.hu, RAS_TO_LPS @ scan.affine), path)


def write_phantoms(
    folder: Path, *, training: int, validation: int, extent_mm: Sequence[float] = (220, 160, 140)
) -> Path:
    """Write phantoms, every fifth without a nodule, and return the path of their data list."""
    entries = []
    for seed in range(training + validation):
        scan, nodules = phantom(seed, extent_mm=extent_mm, nodules=0 if seed % 5 == 4 else 4)
        name = f"phantom-{seed:02d}"
        save_nifti(scan, folder / f"{name}.nii.gz")
        boxes, labels = nodules.boxes.round(3).tolist(), nodules.labels.tolist()
        entries.append({"image": f"{name}.nii.gz", "patient": name, "box": boxes, "label": labels})
    write_json(folder / "datalist.json", {"training": entries[:training], "validation": entries[training:]})
    return folder / "datalist.json"


def write_visits(folder: Path, seed: int, days: Sequence[int]) -> Path:
    """Write one phantom as it is on each of the `days`, and return the path of their table of visits."""
    rows = ["scan_id,patient,day"]
    for visit, day in enumerate(days):
        save_nifti(phantom(seed, visit=visit)[0], folder / f"visit-{visit + 1}.nii.gz")
        rows.append(f"visit-{visit + 1},phantom-{seed},{day}")
    write_text(folder / "visits.csv", "\n".join(rows) + "\n")
    return folder / "visits.csv"
