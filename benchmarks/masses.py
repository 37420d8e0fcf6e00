"""Whether masses are one finding of about the right size: two real cancers, and masses drawn into the validation scans.

    python -m benchmarks.masses DATA [WEIGHTS] [--repeats 2]

The masses are drawn at 1 mm by code that training does not use. For those, and for the search for false masses in every
real scan, only the mass network runs.
"""

import itertools
import tempfile
from pathlib import Path

import fire
import nibabel
import numpy as np
import torch
from scipy import ndimage

import lungdet
from benchmarks.plausibility import whole_scans
from lungdet.anatomy.reading import read_scan
from lungdet.detector.detector import Detections
from lungdet.detector.weights import read_weights
from lungdet.geometry import RAS_TO_LPS, to_indices, to_world, transform_points, voxel_spacing
from lungdet.labels.study import load_study
from lungdet.preprocess.volume import Volume, to_volume
from lungdet.second_stage.lung_distance import LungDistance
from lungdet.second_stage.masses import find_opacities, merge_masses, unexplained_opacities
from lungdet.second_stage.stage import SecondStage
from lungdet.training.second_stage.chests import coarse_chest

SHIPPED = Path(__file__).parents[1] / "models/model.pt"
WINDOW_HU, TISSUE = (-1024.0, 400.0), (35 + 1024) / 1424
NOTHING = Detections(torch.zeros(0, 6), torch.zeros(0), torch.zeros(0, dtype=torch.long), ())
SIZE_TOLERANCE = 0.25


def load(source):
    return to_volume(read_scan(source), (1, 1, 1), WINDOW_HU, (8, 8, 8), crop=True)


def masses_in(network, volume):
    """Boxes in LPS mm, their scores, and the warnings."""
    opacities = find_opacities(network, volume, LungDistance.of(volume, WINDOW_HU))
    found = merge_masses(NOTHING, opacities)
    return to_world(found.boxes.numpy(), volume.affine), found.scores, unexplained_opacities(found, opacities, None)


def describe(model, source):
    scan = read_scan(source)
    result = model.detect(scan.hu, scan.affine)
    found = result.findings[result.findings.scores >= model.threshold]
    findings = [
        f"{box[3:].mean():.0f} mm at {box[:3].round().tolist()}, {score:.2f}, outline {one.diameter_mm or 0:.0f} mm"
        for box, score, one in zip(found.boxes, found.scores, result.measurements, strict=True)
    ]
    warnings = [event.details for event in result.events if event.kind == "unexplained_opacity"]
    print(f"{source.scan_id[-24:]}: findings {findings}, unexplained opacities {warnings}")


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


def drawn_masses(network, volumes, repeats=1):
    rng, chests = np.random.default_rng(0), [coarse_chest(volume, WINDOW_HU) for volume in volumes]
    print("\n| Place | Shape | Masses | One finding, size within 25% | Other finding | Warning only | Silent |")
    print("|---" * 7 + "|")
    for place, shape in itertools.product(("free", "wall", "hilum"), ("ball", "irregular")):
        counts = np.zeros(4, int)
        for (volume, chest), size, _ in itertools.product(
            zip(volumes, chests, strict=True), (45, 65, 90), range(repeats)
        ):
            centre = choose_centre(chest, place, size / 2, rng)
            changed, diameter = with_mass(volume, centre, size / 2, shape == "irregular", rng)
            boxes, _, events = masses_in(network, changed)
            on_it = boxes[np.linalg.norm(boxes[:, :3] - centre, axis=1) < diameter / 2]
            is_right = len(on_it) == 1 and abs(on_it[0, 3:].mean() / diameter - 1) <= SIZE_TOLERANCE
            counts[0 if is_right else 1 if len(on_it) else 2 if events else 3] += 1
        print(f"| {place} | {shape} | {counts.sum()} |", *(f"{count} |" for count in counts))


def main(data, weights=SHIPPED, repeats=1):
    data, model = Path(data), lungdet.load_model(weights)
    network = SecondStage.from_entries(read_weights(Path(weights)).second_stage, weights).mass_network
    mask = nibabel.load(data / "more_scans/113_HM10395_mask.nii.gz")
    points = transform_points(np.argwhere(np.asanyarray(mask.dataobj)), RAS_TO_LPS @ mask.affine)
    diameter = np.cbrt(6 / np.pi * len(points) * voxel_spacing(mask.affine).prod())
    print(f"The mask of 113_HM10395: {diameter:.0f} mm at {points.mean(0).round().tolist()}")
    with tempfile.TemporaryDirectory() as folder:
        for source in whole_scans(data, Path(folder)):
            boxes, _, warnings = masses_in(network, load(source))
            if len(boxes) or warnings:
                describe(model, source)
            else:
                print(f"{source.scan_id[-24:]}: no mass and no unexplained opacity")
    cases = load_study(data_list=data / "scans/datalist.json").validation
    drawn_masses(network, [load(case.source) for case in cases], repeats)


if __name__ == "__main__":
    fire.Fire(main)
