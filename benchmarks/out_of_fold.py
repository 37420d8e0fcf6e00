"""The shipped model's mean sensitivity and threshold when false positives are also counted in its training chests.

    python -m benchmarks.out_of_fold DATA

It repeats the last step of the model card's recipe: each training chest is scored by the classifier that left it out.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.masses import SHIPPED
from benchmarks.validation import sensitivities, validation_cases
from lungdet.detector.weights import load_network, read_weights
from lungdet.labels.study import load_study
from lungdet.second_stage.stage import SecondStage
from lungdet.training.second_stage.calibration import choose_threshold, mean_sensitivity, score_case
from lungdet.training.second_stage.mining import CachedDetector, load_volume


def main(data, scratch):
    network = load_network(SHIPPED)
    stage = SecondStage.from_entries(read_weights(SHIPPED).second_stage, SHIPPED)
    detect = CachedDetector(network, "fp32", scratch, stage.window_hu)

    def score(case, stage, *, is_validation):
        return score_case(case, load_volume(case, network.recipe), detect, stage, is_validation=is_validation)

    scans, cubes = validation_cases(data)
    scored = [score(case, stage, is_validation=True) for case in (*scans, *cubes)]
    chests = [
        *load_study(data_list=data / "scans/datalist.json", excluded=data / "scans/annotations_excluded.csv").training,
        *load_study(data_list=data / "more_scans/datalist.json").training,
    ]
    for number, case in enumerate(sorted(chests, key=lambda case: case.source.group)):  # as `held_out_patients` does
        classifier = stage.classifiers[number % len(stage.classifiers)]
        scored.append(score(case, replace(stage, classifiers=(classifier,)), is_validation=False))

    validation = [one for one in scored if one.is_validation]
    hits = np.concatenate([one.matched.nodule_scores[: None if one.is_whole_scan else 1] for one in validation])
    for cases in (validation, scored):
        false = [one.matched.false_scores for one in cases if one.is_whole_scan]
        mean = sensitivities(hits, np.concatenate(false), len(false)).mean()
        print(f"Mean sensitivity of {len(hits)} nodules, with the false positives of {len(false)} scans: {mean:.3f}")
    count = sum(len(one.matched.nodule_scores) for one in validation)
    print(f"Of all {count} nodules, also those off a cube's centre: {mean_sensitivity(scored, 'matched'):.3f}")
    threshold = choose_threshold(false, stage.calibration)
    print(f"Threshold from {len(scans) + len(chests)} scans: {threshold}. Stored: {stage.threshold}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
