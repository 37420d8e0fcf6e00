"""A model's validation figures: sensitivity on the cubes and the validation scans' nodules together, at thresholds
set by the false positives in the validation scans.

    python -m benchmarks.validation ../shared/data [WEIGHTS] [--key value ...] [--list] [--store_threshold FILE]
"""

from dataclasses import replace
from pathlib import Path

import fire
import numpy as np

import lungdet
from lungdet.labels.study import load_study
from lungdet.model.weights import load_network, save_tensors, with_recipe
from lungdet.scoring.froc import RATES
from lungdet.scoring.matching import Outcome, match


def sensitivities(hits, false_positives, scans):
    """At the seven rates, read as LUNA16 does: linear between the distinct scores, and flat past the end."""
    scores = np.unique(np.r_[hits[hits > 0], false_positives])[::-1]
    rates = np.r_[0, (false_positives >= scores[:, None]).sum(1) / scans]
    return np.interp(RATES, rates, np.r_[0, (hits >= scores[:, None]).mean(1)])


def main(data, weights=None, list=False, store_threshold=None, **keys):
    data, model = Path(data), lungdet.load_model(weights, **keys)
    scans = load_study(data_list=data / "scans/datalist.json", excluded=data / "scans/annotations_excluded.csv")
    cubes = load_study(data_list=data / "cubes/datalist.json")
    hits, marks, notes = [], [], []
    for case in scans.validation + cubes.validation:
        result = model.detect(case.source.path)
        assert result.status == "ok", result.error
        found, matched = result.findings, match(case, result)
        for nodule, mark in zip(case.nodules.boxes, matched.hits, strict=True):
            hits.append(found.scores[mark] if mark >= 0 else 0.0)
            notes.append((hits[-1], f"nodule of {nodule[3]:.1f} mm", case.source.scan_id, nodule[:3]))
        if case in scans.validation:
            wrong = found[np.flatnonzero(matched.outcomes == Outcome.FALSE_POSITIVE)]
            marks.append(wrong.scores)
            for score, box in zip(wrong.scores[:8], wrong.boxes, strict=False):
                notes.append((score, f"FALSE POSITIVE of {box[3]:.1f} mm", case.source.scan_id, box[:3]))
    hits, false_positives = np.array(hits), np.concatenate(marks)

    rng, resampled = np.random.default_rng(0), []
    for _ in range(1000):  # nodules and scans are drawn apart, as the cubes have no false positives
        drawn = np.concatenate([marks[n] for n in rng.integers(len(marks), size=len(marks))])
        curve = sensitivities(rng.choice(hits, len(hits)), drawn, len(marks))
        resampled.append([*curve, curve.mean()])
    curve = sensitivities(hits, false_positives, len(marks))
    low, high = np.percentile(resampled, [2.5, 97.5], axis=0)
    if list:
        for score, what, scan_id, centre in sorted(notes, key=lambda note: -note[0]):
            print(f"{score:.3f} {what} in {scan_id} at {centre.round().tolist()}")
    print(f"{len(hits)} nodules, {len(marks)} scans\n")
    print("| False positives a scan | Sensitivity | 95% interval |\n|---|---|---|")
    for row in zip([*(f"{rate:g}" for rate in RATES), "Mean"], [*curve, curve.mean()], low, high, strict=True):
        print("| {} | {:.3f} | {:.2f} to {:.2f} |".format(*row))

    if store_threshold:
        # Just over the first false positive that would exceed one a scan.
        threshold = float(np.ceil(np.sort(false_positives)[::-1][len(marks)] * 1000) / 1000)
        network = load_network(Path(weights))
        recipe = replace(network.recipe, threshold=threshold)
        save_tensors(Path(store_threshold), with_recipe(network.state_dict(), recipe))
        print(f"\nAt {threshold}: {(hits >= threshold).sum()} nodules, {(false_positives >= threshold).sum()} false")


if __name__ == "__main__":
    fire.Fire(main)
