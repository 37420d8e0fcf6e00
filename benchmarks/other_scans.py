"""Generated data sets that the default plan was not made for. Each kind maps a seed to a scan and its lesions."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import ndimage

from lungdet.files import write_json
from lungdet.geometry import ellipsoid, transform_boxes
from lungdet.records import Findings, Scan
from lungdet.scans.phantoms import phantom, save_nifti

Kind = Callable[[int], tuple[Scan, Findings]]
_FIRST_TEST_SEED = 100


def _lesions(seed: int, count: int) -> int:
    return 0 if seed % 5 == 4 else count


def micro_ct(seed: int) -> tuple[Scan, Findings]:
    """A mouse: the chest phantom at a tenth of its size, with denser lungs and more noise. Lesions of 0.5 to 1.8 mm."""
    scan, nodules = phantom(seed, extent_mm=(170, 130, 120), nodules=_lesions(seed, 4))
    hu = np.interp(scan.hu, [-1000, -850, 40, 450], [-1000, -560, 40, 1500])
    hu += np.random.default_rng(seed).normal(0, 50, hu.shape)
    tenth = np.diag([0.1, 0.1, 0.1, 1])
    return Scan(hu.clip(-1024).astype(np.int16), tenth @ scan.affine), Findings.of(nodules.boxes / 10)


def large_lesions(seed: int) -> tuple[Scan, Findings]:
    """An abdomen with a spine, kidneys and gas. Lesions of 40 to 90 mm are 40 to 70 HU darker than the tissue."""
    rng = np.random.default_rng(seed)
    spacing = np.array([pixel := rng.uniform(1.4, 1.7), pixel, 2.0])
    sides = np.round((310, 230, 220) * rng.uniform(0.95, 1.05, 3) / spacing).astype(int)
    hu = np.full(sides, -1000, np.float32)
    hu[ellipsoid(hu.shape, sides / 2, sides * (0.48, 0.47, 9))] = -90
    hu[ellipsoid(hu.shape, sides / 2, sides * (0.45, 0.43, 9))] = tissue = rng.uniform(70, 100)
    hu[ellipsoid(hu.shape, sides * (0.5, 0.82, 0.5), sides * (0.06, 0.08, 9))] = 450

    def place(size_mm: np.ndarray) -> np.ndarray | None:
        """Anywhere that is plain tissue all around."""
        for centre in sides * rng.uniform(0.15, 0.85, (200, 3)):
            radii = (size_mm / 2 + 5) / spacing
            if (radii < centre).all() and (centre < sides - radii).all():
                box = tuple(map(slice, (centre - radii).astype(int), (centre + radii).astype(int) + 1))
                if (hu[box] == hu.dtype.type(tissue)).mean() > 0.97:
                    return centre
        return None

    boxes = []
    lesions = [(rng.uniform(40, 90), tissue - rng.uniform(40, 70)) for _ in range(_lesions(seed, 2))]
    organs = [(rng.uniform(45, 65), tissue + rng.uniform(60, 100)) for _ in range(2)]
    gas = [(rng.uniform(15, 40), -950) for _ in range(4)]
    for number, (diameter, value) in enumerate([*sorted(lesions, reverse=True), *organs, *gas]):
        size = diameter * rng.uniform(0.9, 1.1, 3)
        if (centre := place(size)) is not None:
            hu[ellipsoid(hu.shape, centre, size / 2 / spacing)] = value
            boxes += [np.r_[centre, size / spacing]] * (number < len(lesions))
    hu = ndimage.gaussian_filter(hu, 0.7) + rng.uniform(12, 20) * rng.standard_normal(hu.shape, np.float32)
    affine = np.diag([*spacing, 1.0])
    scan = Scan(hu.clip(-1024).round().astype(np.int16), affine)
    return scan, Findings.of(transform_boxes(np.reshape(boxes, (-1, 6)), affine))


def thick_slices(seed: int) -> tuple[Scan, Findings]:
    """The chest phantom in voxels of 0.7 x 0.7 x 5 mm. Nodules of 5 to 18 mm."""
    scan, nodules = phantom(seed, nodules=_lesions(seed, 4))
    steps = np.array([0.7, 0.7, 5.0]) / np.diag(scan.affine)[:3]
    shape = (np.array(scan.hu.shape) - 1) / steps + 1
    averaged = ndimage.uniform_filter1d(scan.hu.astype(np.float32), 2 * round(steps[2] / 2 - 0.5) + 1, axis=2)
    hu = ndimage.affine_transform(averaged, np.diag(steps), output_shape=tuple(shape.astype(int)), order=1)
    hu += np.random.default_rng(seed).normal(0, 10, hu.shape)
    return Scan(hu.clip(-1024).astype(np.int16), scan.affine @ np.diag([*steps, 1])), nodules


KINDS: dict[str, Kind] = {kind.__name__: kind for kind in (micro_ct, large_lesions, thick_slices)}


def write_data(kind: Kind, folder: Path, *, training: int, test: int) -> Path:
    """Return the path of the data list. Its validation section is the test set, which training never reads."""
    entries = []
    for seed in (*range(training), *range(_FIRST_TEST_SEED, _FIRST_TEST_SEED + test)):
        (scan, lesions), name = kind(seed), f"scan-{seed:02d}"
        save_nifti(scan, folder / f"{name}.nii")
        entries.append({"image": f"{name}.nii", "patient": name, "box": lesions.boxes.round(4).tolist()})
    write_json(folder / "datalist.json", {"training": entries[:training], "validation": entries[training:]})
    return folder / "datalist.json"
