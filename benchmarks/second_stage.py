"""Validation figures of a detector with and without its second stage, on the same detections.

    python -m benchmarks.second_stage ../shared/data [WEIGHTS] [--pictures errors.png]

Sensitivity is over the 98 validation cubes, each surrounded by its mirror image, and the validation scans' nodules.
False positives are counted in the 3 validation scans only: cubes are not whole scans.
"""

import csv
from pathlib import Path

import fire
import numpy as np

from lungdet.geometry import to_indices
from lungdet.inference.detector import Detector
from lungdet.labels.study import load_study
from lungdet.model.second_stage import SecondStage
from lungdet.model.weights import load_network, load_tensors
from lungdet.preprocess.volume import to_volume
from lungdet.scans.reading import read_scan
from lungdet.scoring.froc import RATES
from lungdet.scoring.matching import Outcome
from lungdet.training.second_stage.calibration import score_case

SHIPPED = Path(__file__).parents[1] / "models/model.pt"
SIZES_MM = {"under 6 mm": (0, 6), "6 to 10 mm": (6, 10), "10 to 15 mm": (10, 15), "15 mm and over": (15, np.inf)}
TEXTURES = {"ground glass": (0, 2.33), "part-solid": (2.33, 3.671), "solid": (3.671, np.inf)}


def sensitivities(hits, false_positives, scans):
    """At the seven rates, read as LUNA16 does: linear between the distinct scores, and flat past the end."""
    scores = np.unique(np.r_[hits[hits > 0], false_positives])[::-1]
    rates = np.r_[0, (false_positives >= scores[:, None]).sum(1) / scans]
    return np.interp(RATES, rates, np.r_[0, (hits >= scores[:, None]).mean(1)])


def counted_nodules(scored):
    """(case, index) of each nodule. A cube's other nodules are central in cubes of their own."""
    return [(one, n) for one in scored for n in range(len(one.matched.hits) if one.is_whole_scan else 1)]


def print_figures(title, scored, data):
    with (data / "luna_cubes/nodules.csv").open() as stream:
        rated = {row["name"]: float(row["texture"]) for row in csv.DictReader(stream)}
    nodules = counted_nodules(scored)
    hits = np.array([one.matched.nodule_scores[n] for one, n in nodules])
    sizes = np.array([one.matched.case.nodules.diameters[n] for one, n in nodules])
    textures = np.array([rated.get(one.matched.case.source.scan_id, np.nan) for one, _ in nodules])
    scans = [one.matched.false_scores for one in scored if one.is_whole_scan]

    rng, means = np.random.default_rng(0), []
    for _ in range(500):  # nodules and scans are drawn apart, as the cubes' false positives are not counted
        drawn = np.concatenate([scans[n] for n in rng.integers(len(scans), size=len(scans))])
        means.append(sensitivities(rng.choice(hits, len(hits)), drawn, len(scans)).mean())
    low, high = np.percentile(means, [2.5, 97.5])
    print(f"\n{title}: {len(scans)} scans, 95% interval of the mean {low:.2f} to {high:.2f}\n")
    print("| Nodules | Count |", *(f"{rate:g} |" for rate in RATES), "Mean |\n" + "|---" * (len(RATES) + 3) + "|")
    groups = {"all": np.ones(len(hits), bool)}
    for values, ranges in ((sizes, SIZES_MM), (textures, TEXTURES)):
        groups |= {name: (values >= low) & (values < high) for name, (low, high) in ranges.items()}
    for name, members in groups.items():
        curve = sensitivities(hits[members], np.concatenate(scans), len(scans))
        print(f"| {name} | {members.sum()} |", *(f"{value:.3f} |" for value in (*curve, curve.mean())))


def draw_errors(scored, load, path, count=16):
    """The nodules with the lowest scores and the false positives with the highest, each axial over coronal."""
    from matplotlib.figure import Figure

    missed = [
        (max(one.matched.nodule_scores[n], 0), one.matched.case, one.matched.case.nodules.boxes[n])
        for one, n in counted_nodules(scored)
    ]
    false = []
    for matched in (one.matched for one in scored if one.is_whole_scan):
        found = matched.result.findings[matched.outcomes == Outcome.FALSE_POSITIVE]
        false += [(score, matched.case, box) for score, box in zip(found.scores, found.boxes, strict=True)]
    errors = sorted(missed, key=lambda row: row[0])[:count] + sorted(false, key=lambda row: -row[0])[:count]
    figure = Figure(figsize=(count, 5.5), layout="tight")
    for number, (score, case, box) in enumerate(errors):
        volume = load(case)
        x, y, z = to_indices(box[:3], volume.affine).round().astype(int)
        block = np.pad(volume.image.numpy(), 24)[x : x + 49, y : y + 49, z : z + 49]
        axes = figure.add_subplot(2, count, number + 1)
        axes.imshow(np.vstack([block[:, 24].T, block[:, :, 24].T]), cmap="gray", vmin=0, vmax=1, origin="lower")
        axes.set_title(f"{case.source.scan_id[-7:]}\n{score:.2f}, {box[3]:.0f} mm", fontsize=8)
        axes.axis("off")
    figure.savefig(path)


def main(data, weights=SHIPPED, pictures=None):
    data, network = Path(data), load_network(Path(weights))
    recipe, detector = network.recipe, Detector(network)
    scans = load_study(data_list=data / "scans/datalist.json", excluded=data / "scans/annotations_excluded.csv")
    cases = [*scans.validation, *load_study(data_list=data / "luna_cubes/datalist.json").validation]

    def load(case):
        return to_volume(read_scan(case.source), recipe.spacing_mm, recipe.window_hu, recipe.multiple, crop=False)

    def detect(image):
        found = detector(image)
        return found.boxes, found.scores

    runs = {"The detector alone": []}
    if stage := SecondStage.from_entries(load_tensors(Path(weights)), weights):
        runs["With the second stage"] = list(stage.classifiers)
    for title, classifiers in runs.items():
        scored = [score_case(case, load(case), detect, classifiers, is_validation=True) for case in cases]
        print_figures(title, scored, data)
    if pictures:
        draw_errors(scored, load, pictures)


if __name__ == "__main__":
    fire.Fire(main)
