"""Whether masses are one finding of about the right size, and organs are none.

    python -m benchmarks.masses DATA [WEIGHTS] [--repeats 2] [--variations 210] [--seed 1]

The real scans, the demo's phantoms and variations of the validation scans go through all of `detect`. Masses are pasted
into the validation scans at 1 mm, by code that training does not use, and for those only the mass network runs.
"""

import csv
import itertools
import tempfile
from pathlib import Path

import fire
import nibabel
import numpy as np
import torch
from scipy import ndimage

import lungdet
from benchmarks.chest_variations import Variations
from benchmarks.plausibility import whole_scans
from lungdet.anatomy.reading import read_scan
from lungdet.detector.detector import Detections
from lungdet.detector.weights import read_weights
from lungdet.geometry import (
    RAS_TO_LPS,
    ellipsoid,
    to_indices,
    to_world,
    transform_boxes,
    transform_points,
    voxel_spacing,
)
from lungdet.labels.study import load_study
from lungdet.preprocess.volume import Volume, to_volume
from lungdet.scans.phantoms import phantom
from lungdet.second_stage.lung_distance import LungDistance
from lungdet.second_stage.masses import find_opacities, merge_masses, unexplained_opacities
from lungdet.second_stage.stage import SecondStage
from lungdet.training.second_stage.chests import coarse_chest

SHIPPED = Path(__file__).parents[1] / "models/model.pt"
WINDOW_HU, TISSUE = (-1024.0, 400.0), (35 + 1024) / 1424
NOTHING = Detections(torch.zeros(0, 6), torch.zeros(0), torch.zeros(0, dtype=torch.long), ())
SIZE_TOLERANCE, LARGE_MM = 0.25, 30


def load(source):
    return to_volume(read_scan(source), (1, 1, 1), WINDOW_HU, (8, 8, 8), crop=True)


def masses_in(network, volume):
    """Boxes in LPS mm, their scores, and the warnings."""
    opacities = find_opacities(network, volume, WINDOW_HU, LungDistance.of(volume, WINDOW_HU))
    found = merge_masses(NOTHING, opacities)
    return to_world(found.boxes.numpy(), volume.affine), found.scores, unexplained_opacities(found, opacities, None)


def large_findings(model, scan):
    """Those whose box or outline has 30 mm or more, and the details of the unexplained opacities."""
    result = model.detect(scan.hu, scan.affine)
    found = zip(result.findings.boxes, result.findings.scores, result.measurements, strict=False)
    findings = [
        f"box {box[3:].mean():.0f} mm at {box[:3].round().tolist()}, score {score:.2f}, outline "
        f"{one.diameter_mm or 0:.0f} mm, longest axis {one.longest_axis_mm or 0:.0f} mm. {one.note or ''}"
        for box, score, one in found
        if max(box[3:].mean(), one.diameter_mm or 0) >= LARGE_MM
    ]
    return findings, [event.details for event in result.events if event.kind == "unexplained_opacity"]


def organs(model, name, scans):
    """`scans` are pairs of a scan without a mass and its description."""
    counts = np.zeros(3, int)
    for scan, description in scans:
        findings, opacities = large_findings(model, scan)
        counts += 1, bool(findings), bool(opacities)
        if findings or opacities:
            print(description, findings, opacities)
    print("{}: {} scans, {} with a large finding, {} with an unexplained opacity".format(name, *counts), flush=True)


def variations_of(cases, count, rng):
    for case in cases:
        scan = read_scan(case.source)
        for box in transform_boxes(case.nodules.boxes, np.linalg.inv(scan.affine)):  # or they would be enlarged too
            scan.hu[ellipsoid(scan.hu.shape, box[:3], 0.75 * box[3:])] = -850
        chest = Variations(scan)
        yield from (chest.draw(rng) for _ in range(count // len(cases)))


def choose_centre(chest, place, radius_mm, rng):
    """In LPS mm. A free mass lies as deep in the lung as it can; the others reach past its surface."""
    depth = ndimage.distance_transform_edt(np.pad(chest.lungs, 1))[1:-1, 1:-1, 1:-1][chest.lungs] * 4
    points = chest.lung_points
    off_centre = np.linalg.norm(points - points.mean(0), axis=1)
    if place == "free":
        allowed = depth >= min(radius_mm + 4, 0.9 * depth.max())
    else:
        allowed = np.abs(depth - min(0.6 * radius_mm, 0.7 * depth.max())) < 3
        nearest, farther = np.percentile(off_centre[allowed], [8, 50])
        allowed &= off_centre <= nearest if place == "hilum" else off_centre >= farther
    return points[rng.choice(np.flatnonzero(allowed))]


def with_mass(volume, centre_mm, radius_mm, irregular, rng):
    """An irregular mass is a core with lobes and spicules. Returns the volume and the mass's diameter by volume."""
    image, centre = volume.image.numpy().copy(), to_indices(centre_mm, volume.affine)
    low = (centre - 1.4 * radius_mm).clip(0).astype(int)
    region = image[tuple(map(slice, low, (centre + 1.4 * radius_mm).astype(int)))]
    points = np.moveaxis(np.indices(region.shape, np.float32), 0, -1) + (low - centre).astype(np.float32)
    distance = np.linalg.norm(points, axis=-1)
    inside = distance < radius_mm * (0.85 if irregular else 1)
    for number in range(18 if irregular else 0):
        direction = rng.normal(size=3)
        along = points @ (direction / np.linalg.norm(direction)).astype(np.float32)
        if number < 6:
            inside |= distance**2 - 1.3 * radius_mm * along + (0.65 * radius_mm) ** 2 < (0.5 * radius_mm) ** 2
        else:
            inside |= (along > 0) & (along < 1.35 * radius_mm) & (distance**2 - along**2 < 4)
    region[inside] = TISSUE + rng.normal(0, 0.012, inside.sum())
    return Volume(torch.from_numpy(image), volume.affine, (), ""), np.cbrt(6 / np.pi * inside.sum())


def large_nodules(cubes):
    """(HU, outline) at 1 mm of each solid validation nodule of 15 mm or more."""
    rows = csv.DictReader((cubes / "nodules.csv").read_text().splitlines())
    large = [
        r for r in rows if r["part"] != "training" and float(r["diameter_mm"]) >= 15 and float(r["texture"]) > 3.67
    ]
    files = [[cubes / folder / f"{row['name']}.nii.gz" for folder in ("images", "outlines")] for row in large]
    return [[np.asarray(nibabel.load(file).dataobj, np.float32) for file in pair] for pair in files]


def with_enlarged(volume, centre_mm, radius_mm, nodule):
    """As `with_mass`, for a real nodule that is scaled up."""
    hu, outline = nodule
    image, centre = volume.image.numpy().copy(), to_indices(centre_mm, volume.affine)
    low = (centre - 2 * radius_mm).clip(0).astype(int)
    region = image[tuple(map(slice, low, (centre + 2 * radius_mm).astype(int)))]
    step = np.cbrt(6 / np.pi * outline.sum()) / (2 * radius_mm)
    offset = np.argwhere(outline).mean(0) + step * (low - centre)
    hu, outline = (ndimage.affine_transform(one, [step] * 3, offset, region.shape, order=1) for one in (hu, outline))
    inside = outline > 0.5
    region[inside] = np.maximum(region[inside], (hu[inside].clip(*WINDOW_HU) - WINDOW_HU[0]) / np.ptp(WINDOW_HU))
    return Volume(torch.from_numpy(image), volume.affine, (), ""), np.cbrt(6 / np.pi * inside.sum())


def pasted_masses(network, volumes, nodules, repeats, rng):
    chests = [coarse_chest(volume, WINDOW_HU) for volume in volumes]
    print("\n| Place | Size, mm | Masses | One finding, size within 25% | Other finding | Warning only | Silent |")
    print("|---" * 7 + "|")
    for place, sizes in itertools.product(("free", "wall", "hilum"), ((36,), (45, 65, 90))):
        counts = np.zeros(4, int)
        for (volume, chest), size, shape, _ in itertools.product(
            zip(volumes, chests, strict=True), sizes, ("ball", "irregular", "real"), range(repeats)
        ):
            centre = choose_centre(chest, place, size / 2, rng)
            if shape == "real":
                changed, diameter = with_enlarged(volume, centre, size / 2, nodules[rng.integers(len(nodules))])
            else:
                changed, diameter = with_mass(volume, centre, size / 2, shape == "irregular", rng)
            boxes, _, events = masses_in(network, changed)
            on_it = boxes[np.linalg.norm(boxes[:, :3] - centre, axis=1) < diameter / 2]
            is_right = len(on_it) == 1 and abs(on_it[0, 3:].mean() / diameter - 1) <= SIZE_TOLERANCE
            counts[0 if is_right else 1 if len(on_it) else 2 if events else 3] += 1
        print(f"| {place} | {sizes} | {counts.sum()} |", *(f"{count} |" for count in counts))


def main(data, weights=SHIPPED, repeats=2, variations=210, seed=1):
    data, model, rng = Path(data), lungdet.load_model(weights), np.random.default_rng(seed)
    network = SecondStage.from_entries(read_weights(Path(weights)).second_stage, weights).mass_network
    mask = nibabel.load(data / "more_scans/113_HM10395_mask.nii.gz")
    points = transform_points(np.argwhere(np.asanyarray(mask.dataobj)), RAS_TO_LPS @ mask.affine)
    diameter = np.cbrt(6 / np.pi * len(points) * voxel_spacing(mask.affine).prod())
    print(f"The mask of 113_HM10395: {diameter:.0f} mm at {points.mean(0).round().tolist()}")
    with tempfile.TemporaryDirectory() as folder:
        for source in whole_scans(data, Path(folder)):
            print(source.scan_id[-24:], *large_findings(model, read_scan(source)))
    organs(model, "Phantoms", ((phantom(n, nodules=0 if n % 5 == 4 else 4)[0], n) for n in range(22)))
    cases = load_study(data_list=data / "scans/datalist.json").validation
    pasted_masses(network, [load(case.source) for case in cases], large_nodules(data / "luna_cubes"), repeats, rng)
    organs(model, "Variations", variations_of(cases, variations, np.random.default_rng(seed)))


if __name__ == "__main__":
    fire.Fire(main)
