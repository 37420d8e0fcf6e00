"""The measurement's figures on the validation cubes: agreement with the readers, and how stable it is.

python -m benchmarks.measurement DATA [WEIGHTS] [--every 1] [--list]
"""

import csv
from pathlib import Path

import fire
import nibabel
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lungdet.anatomy.reading import read_scan
from lungdet.geometry import RAS_TO_LPS, coarser_affine, transform_points
from lungdet.labels.study import load_study
from lungdet.measurement.measurer import load_measurer
from lungdet.measurement.outlines import outline_on_grid
from lungdet.measurement.weights import SHIPPED
from lungdet.records import Scan


def rough_box(scan, box, rng):
    """As a detector gives it: up to 20% too large or small, and 1.5 mm off centre."""
    return scan, np.r_[box[:3] + 1.5 * direction(rng), box[3:] * rng.uniform(0.8, 1.2)], False


def bare_point(scan, box, rng):
    """As a reader clicks it: up to half the radius off centre."""
    return scan, np.r_[box[:3] + rng.uniform(0, 0.25) * box[3] * direction(rng), 0, 0, 0], True


def turned(scan, box, rng):
    """The nodule turned by 5 to 10 degrees and moved by up to 2 mm along each axis, with linear interpolation."""
    motion = np.eye(4)
    motion[:3, :3] = Rotation.from_rotvec(np.radians(rng.uniform(5, 10)) * direction(rng)).as_matrix()
    motion[:3, 3] = box[:3] - motion[:3, :3] @ box[:3] + rng.uniform(-2, 2, 3)
    to_source = np.linalg.inv(motion @ scan.affine) @ scan.affine
    hu = ndimage.affine_transform(scan.hu.astype(np.float32), to_source, order=1, mode="mirror")
    return rough_box(Scan(hu, scan.affine), np.r_[transform_points(box[:3], motion), box[3:]], rng)


def thicker(slice_mm):
    """The cubes have 1 mm slices. Each is halved first, so that 2.5 mm is a whole number of them."""

    def change(scan, box, rng):
        halves, count = scan.hu.repeat(2, axis=2), round(2 * slice_mm)
        hu = halves[..., : halves.shape[2] // count * count]
        affine = coarser_affine(scan.affine, np.array([1, 1, slice_mm]))
        return Scan(hu.reshape(*hu.shape[:2], -1, count).mean(3), affine), box, False

    return change


def noisier(hu):
    return lambda scan, box, rng: (Scan(scan.hu + rng.normal(0, hu, scan.hu.shape), scan.affine), box, False)


def direction(rng):
    return Rotation.random(random_state=rng).as_matrix()[0]


CHANGES = {
    "None: the readers' centre and diameter": lambda scan, box, rng: (scan, box, False),
    "A rough box": rough_box,
    "A bare point": bare_point,
    "Turned and moved, with a rough box": turned,
    "2.5 mm slices": thicker(2.5),
    "5 mm slices": thicker(5),
    "100 HU more noise": noisier(100),
}


def dice(measurement, mask, affine):
    """Of the mask that would be exported on the reference's grid."""
    if measurement.outline is None:
        return 0.0
    part, inside = outline_on_grid(measurement.outline, mask.shape, affine)
    return 2 * (mask[part] & inside).sum() / (mask.sum() + inside.sum())


def read_mask(path):
    image = nibabel.load(path)
    return np.asarray(image.dataobj) > 0, RAS_TO_LPS @ image.affine


def interval(statistic, patients, rng):
    """95%, from 1,000 resamples of the patients. `statistic` takes row numbers."""
    groups = [np.flatnonzero(patients == one) for one in np.unique(patients)]
    draws = (np.concatenate([groups[n] for n in rng.integers(len(groups), size=len(groups))]) for _ in range(1000))
    low, high = np.nanpercentile([statistic(rows) for rows in draws], [2.5, 97.5])
    return f"{statistic(np.arange(len(patients))):.3f} ({low:.3f} to {high:.3f})"


def balanced(right, classes):
    return (right[classes].mean() + right[~classes].mean()) / 2 if 0 < classes.sum() < len(classes) else np.nan


def agreement(found, dices, errors, right, rows, rng):
    patients, texture = np.array([row["patient"] for row in rows]), np.array([float(row["texture"]) for row in rows])
    diameters, solid = np.array([float(row["diameter_mm"]) for row in rows]), texture > 3.67
    print("Mean Dice", interval(lambda n: dices[n].mean(), patients, rng))
    print("Median volume error", interval(lambda n: np.median(abs(errors[n])), patients, rng))
    print("Balanced accuracy", interval(lambda n: balanced(right[n], solid[n]), patients, rng))
    groups = {"Under 6 mm": diameters < 6, "6 to 10 mm": (diameters >= 6) & (diameters < 10)}
    groups |= {"10 to 20 mm": (diameters >= 10) & (diameters < 20), "From 20 mm": diameters >= 20}
    groups |= {"solid": solid, "part-solid": ~solid & (texture >= 2.33), "ground-glass": texture < 2.33}
    print("| Nodules | Count | Dice | Volume error | Bias | Called solid, part-solid, ground-glass |")
    for name, own in ((name, own) for name, own in groups.items() if own.any()):
        called = [sum(one.type == kind for one in np.array(found)[own]) for kind in list(groups)[-3:]]
        figures = f"{dices[own].mean():.3f} | {np.median(abs(errors[own])):.1%} | {np.median(errors[own]):+.1%}"
        print(f"| {name} | {own.sum()} | {figures} | {', '.join(map(str, called))} |")
    seen = np.array([float(row["calcified_share"]) >= 0.5 for row in rows])
    called = np.array([bool(one.calcified) for one in found])
    print(f"Calcified: {called[seen].sum()} of {seen.sum()}, and {called[~seen].sum()} of {(~seen).sum()} others")


def mass(measurer, data):
    (case,) = load_study(dataset_dir=data / "113_HM10395.nii.gz", annotations=data / "113_HM10395_mask.nii.gz").training
    scan, (mask, affine) = read_scan(case.source), read_mask(data / "113_HM10395_mask.nii.gz")
    for is_point in (False, True):
        (found,) = measurer.measure(scan, case.nodules.boxes[:1], is_point=[is_point])
        error = (found.volume_mm3 or 0) / (mask.sum() * abs(np.linalg.det(affine))) - 1
        print(
            f"113_HM10395 from a {'point' if is_point else 'box'}: Dice {dice(found, mask, affine):.3f}, {error:+.1%}"
        )


def main(data, weights=SHIPPED, every=1, list=False):
    cubes, measurer, rng = Path(data) / "luna_cubes", load_measurer(weights), np.random.default_rng(0)
    cases = load_study(data_list=cubes / "datalist.json").validation[::every]
    if any(case.source.identities & measurer.patients for case in cases):
        raise SystemExit("These weights were trained on validation patients.")
    table = {row["name"]: row for row in csv.DictReader((cubes / "nodules.csv").read_text().splitlines())}
    rows, scans = [table[case.source.scan_id] for case in cases], [read_scan(case.source) for case in cases]
    masks = [read_mask(cubes / "outlines" / case.source.path.name) for case in cases]
    solid = np.array([float(row["texture"]) > 3.67 for row in rows])

    first, lines = None, []
    for name, change in CHANGES.items():
        inputs = [change(scan, case.nodules.boxes[0], rng) for scan, case in zip(scans, cases, strict=True)]
        found = [measurer.measure(scan, box, is_point=[is_point])[0] for scan, box, is_point in inputs]
        volumes = np.array([one.volume_mm3 or 0 for one in found])
        errors = volumes / [float(row["volume_mm3"]) for row in rows] - 1
        dices = np.array([dice(one, *mask) for one, mask in zip(found, masks, strict=True)])
        right = np.array([bool(one.type) and (one.type == "solid") == s for one, s in zip(found, solid, strict=True)])
        if first is None:
            first = volumes
            agreement(found, dices, errors, right, rows, rng)
        moved = np.divide(volumes, first, out=np.zeros(len(first)), where=first > 0) - 1
        cells = ["" if change is turned else f"{dices.mean():.3f}", f"{np.median(abs(errors)):.1%}"]
        cells += [f"{balanced(right, solid):.3f}", f"{np.median(moved):+.1%}", f"{np.percentile(abs(moved), 95):.1%}"]
        cells += [f"{np.mean(abs(moved) < 0.15):.1%}", f"{np.sum(volumes == 0)}"]
        lines.append(f"| {name} | {' | '.join(cells)} |")
        for n in np.flatnonzero((dices < 0.6) if volumes is first else (abs(moved) > 0.3)) if list else ():
            print(f"{name}: {rows[n]['name']}, Dice {dices[n]:.2f}, {errors[n]:+.0%}, {moved[n]:+.0%}, {found[n].note}")
    print("| Change | Dice | Volume error | Type | Median change | 95% of changes | Under 15% | Empty |")
    print("\n".join(lines))
    mass(measurer, Path(data) / "more_scans")


if __name__ == "__main__":
    fire.Fire(main)
