"""A model's validation figures, by size and by texture.

    python -m benchmarks.validation DATA [WEIGHTS] [--key value ...] [--pictures errors.png]

Sensitivity is over the central nodules of the 98 validation cubes, each surrounded by its mirror image, and the nodules
of the 3 validation scans. Only those scans' false positives are counted. `--store_threshold FILE` writes the detector
alone, with the threshold that gives one false positive a scan.
"""

import csv
from dataclasses import replace
from pathlib import Path

import fire
import numpy as np

import lungdet
from lungdet.anatomy.reading import read_scan
from lungdet.detector.weights import load_network, save_tensors, with_recipe
from lungdet.geometry import to_indices
from lungdet.labels.study import load_study
from lungdet.preprocess.crops import mirror_padded
from lungdet.preprocess.volume import to_volume
from lungdet.scoring.froc import RATES
from lungdet.scoring.matching import Outcome, match

SIZES_MM = {"Under 6 mm": (0, 6), "6 to 10 mm": (6, 10), "10 to 15 mm": (10, 15), "15 mm or more": (15, np.inf)}
TEXTURES = {"Ground glass": (0, 2.33), "Part-solid": (2.33, 3.675), "Solid": (3.675, 6)}  # the readers' mean rating


def sensitivities(hits, false_positives, scans):
    """At the seven rates, read as LUNA16 does: linear between the distinct scores, and flat past the end."""
    scores = np.unique(np.r_[hits[hits > 0], false_positives])[::-1]
    rates = np.r_[0, (false_positives >= scores[:, None]).sum(1) / scans]
    return np.interp(RATES, rates, np.r_[0, (hits >= scores[:, None]).mean(1)])


def validation_cases(data):
    """The whole scans and the cubes."""
    study = load_study(data_list=data / "scans/datalist.json", excluded=data / "scans/annotations_excluded.csv")
    return study.validation, load_study(data_list=data / "luna_cubes/datalist.json").validation


def detect(model, case, *, is_cube):
    scan = read_scan(case.source)
    result = model.detect(*mirror_padded(scan.hu, scan.affine)) if is_cube else model.detect(case.source.path)
    return match(case, result)  # an unusable result has no hits


def print_figures(nodules, scans, textures):
    """`nodules` are pairs of a match and the number of a nodule in it."""
    hits = np.array([matched.nodule_scores[n] for matched, n in nodules])
    sizes = np.array([matched.case.nodules.diameters[n] for matched, n in nodules])
    rated = np.array([textures.get(matched.case.source.scan_id, np.nan) for matched, _ in nodules])
    false = [matched.false_scores for matched in scans]

    groups = {"All": np.ones(len(hits), bool)}
    for values, ranges in ((sizes, SIZES_MM), (rated, TEXTURES)):
        groups |= {name: (values >= low) & (values < high) for name, (low, high) in ranges.items()}
    print("| Nodules | Count |", *(f"{rate:g} |" for rate in RATES), "Mean |\n" + "|---" * (len(RATES) + 3) + "|")
    for name, members in groups.items():
        curve = sensitivities(hits[members], np.concatenate(false), len(scans))
        print(f"| {name} | {members.sum()} |", *(f"{value:.2f} |" for value in curve), f"{curve.mean():.3f} |")

    rng, means = np.random.default_rng(0), []
    for _ in range(1000):  # nodules and scans are drawn apart, as the cubes' false positives are not counted
        drawn = np.concatenate([false[n] for n in rng.integers(len(false), size=len(false))])
        means.append(sensitivities(rng.choice(hits, len(hits)), drawn, len(scans)).mean())
    print("\n95% interval of the mean: {:.2f} to {:.2f}".format(*np.percentile(means, [2.5, 97.5])))
    return hits


def draw_errors(nodules, scans, path, count=14):
    """The nodules with the lowest scores and the false positives with the highest, each axial over coronal."""
    from matplotlib.figure import Figure

    missed = [(max(matched.nodule_scores[n], 0), matched.case, matched.case.nodules.boxes[n]) for matched, n in nodules]
    false = []
    for matched in scans:
        found = matched.result.findings[matched.outcomes == Outcome.FALSE_POSITIVE]
        false += [(score, matched.case, box) for score, box in zip(found.scores, found.boxes, strict=True)]
    errors = sorted(missed, key=lambda row: row[0])[:count] + sorted(false, key=lambda row: -row[0])[:count]
    cases = {case for _, case, _ in errors}
    volumes = {c: to_volume(read_scan(c.source), (1, 1, 1), (-1024, 400), (1, 1, 1), crop=False) for c in cases}
    figure = Figure(figsize=(count, 5.5), layout="tight")
    for number, (score, case, box) in enumerate(errors):
        x, y, z = to_indices(box[:3], volumes[case].affine).round().astype(int)
        block = np.pad(volumes[case].image.numpy(), 24)[x : x + 49, y : y + 49, z : z + 49]
        axes = figure.add_subplot(2, count, number + 1)
        axes.imshow(np.vstack([block[:, 24].T, block[:, :, 24].T]), cmap="gray", vmin=0, vmax=1, origin="lower")
        axes.set_title(f"{case.source.scan_id[-7:]}\n{score:.2f}, {box[3]:.0f} mm", fontsize=8)
        axes.axis("off")
    figure.savefig(path)


def main(data, weights=None, pictures=None, store_threshold=None, **keys):
    data = Path(data)
    alone = {"second_stage": False} if store_threshold else {}
    model = lungdet.load_model(weights, **{"measurement": False} | keys | alone)
    whole, cubes = validation_cases(data)
    scans = [detect(model, case, is_cube=False) for case in whole]
    nodules = [(matched, n) for matched in scans for n in range(len(matched.hits))]
    nodules += [(detect(model, case, is_cube=True), 0) for case in cubes]
    with (data / "luna_cubes/nodules.csv").open() as stream:
        hits = print_figures(nodules, scans, {row["name"]: float(row["texture"]) for row in csv.DictReader(stream)})

    false, threshold = np.concatenate([matched.false_scores for matched in scans]), model.threshold
    if store_threshold:
        # Just over the first false positive that would exceed one a scan.
        threshold = float(np.ceil(np.sort(false)[::-1][len(scans)] * 1000) / 1000)
        network = load_network(Path(weights))
        recipe = replace(network.recipe, threshold=threshold)
        save_tensors(Path(store_threshold), with_recipe(network.state_dict(), recipe))
    if threshold is not None:
        print(f"At {threshold}: {(hits >= threshold).sum()} nodules and {(false >= threshold).sum()} false positives")
    print("Detections in each scan:", *(len(matched.result.findings) for matched in scans))
    print("Unusable results:", sum(not matched.usable for matched in {*scans, *(matched for matched, _ in nodules)}))
    if pictures:
        draw_errors(nodules, scans, pictures)


if __name__ == "__main__":
    fire.Fire(main)
