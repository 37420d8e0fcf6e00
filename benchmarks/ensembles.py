"""The gain and the cost of an ensemble and of flips, on the validation data of `benchmarks.validation`.

    python -m benchmarks.ensembles DATA WEIGHTS [--key value ...] [--passes FOLDER] [--flips False]

WEIGHTS is one model or an ensemble. The gain is over the members alone, on average, and its interval is paired. The
cost is the CPU time for one whole scan, from its file to its detections, as a ratio to that of the members alone.

For the gain, each pass of a detector is run once and then reused. `--passes` keeps them for a later run of this code.
"""

import hashlib
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import fire
import numpy as np
import torch

import lungdet
from benchmarks.validation import detect, sensitivities, validation_cases
from lungdet.detector.detector import Detections
from lungdet.pipeline.search import Search
from lungdet.pipeline.weights_files import weights_files
from lungdet.records import patient_groups
from lungdet.scoring.froc import RATES
from lungdet.settings import Settings

RESAMPLES = 2000


@dataclass(frozen=True)
class Figures:
    hits: np.ndarray  # each nodule's score
    false: list[np.ndarray]  # the scores of each whole scan's false positives
    not_ok: int
    threshold: float
    seconds: float

    def curve(self, nodules=slice(None), scans=None):
        false = self.false if scans is None else [self.false[n] for n in scans]
        return sensitivities(self.hits[nodules], np.concatenate(false), len(false))


def reusing_passes(folder):
    run = Search.run_one_pass

    def run_once(search, volume):
        key = f"{search.network.origin['weights_sha256']} {search.precision} {volume.image.shape}".encode()
        path = folder / hashlib.sha256(key + volume.image.numpy().tobytes()).hexdigest()
        if path.exists():
            return Detections(*torch.load(path), ())
        found = run(search, volume)
        if not found.events:
            torch.save((found.boxes, found.scores, found.labels), path)
        return found

    return patch.object(Search, "run_one_pass", run_once)


def measure(model, scans, cubes, folder):
    with reusing_passes(folder):
        whole = [detect(model, case, is_cube=False) for case in scans]
        cropped = [detect(model, case, is_cube=True) for case in cubes]
    detect(model, cubes[0], is_cube=True)  # whatever is built at the first pass
    start = time.process_time()
    model.detect(scans[0].source.path)
    seconds = time.process_time() - start
    hits = np.concatenate([*(one.nodule_scores for one in whole), *(one.nodule_scores[:1] for one in cropped)])
    not_ok = sum(one.result.status != "ok" for one in (*whole, *cropped))
    return Figures(hits, [one.false_scores for one in whole], not_ok, model.threshold or 0, seconds)


def draws(scans, cubes):
    """Nodules are drawn by patient, and the scans for the false positives apart from them."""
    sources = [case.source for case in scans for _ in range(len(case.nodules))] + [case.source for case in cubes]
    groups, rng = np.array(patient_groups(sources)), np.random.default_rng(0)
    patients = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    for _ in range(RESAMPLES):
        nodules = np.concatenate([patients[n] for n in rng.integers(len(patients), size=len(patients))])
        yield nodules, rng.integers(len(scans), size=len(scans))


def print_row(name, figures, alone, resamples):
    def gain(*draw):
        return figures.curve(*draw).mean() - np.mean([one.curve(*draw).mean() for one in alone])

    interval = ""
    if not any(figures is one for one in alone):
        low, high = np.percentile([gain(*draw) for draw in resamples], [2.5, 97.5])
        interval = f"{gain():+.3f} ({low:+.3f} to {high:+.3f})"
    curve, threshold = figures.curve(), figures.threshold
    found, false = ((scores >= threshold).sum() for scores in (figures.hits, np.concatenate(figures.false)))
    cost = figures.seconds / np.mean([one.seconds for one in alone])
    cells = [name, f"{curve[RATES.index(1)]:.2f}", f"{curve.mean():.3f}", interval, f"{threshold:.2f}"]
    cells += [f"{found} of {len(figures.hits)}", false, f"{cost:.1f} ({figures.seconds:.1f} s)", figures.not_ok]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(data, weights, passes=None, flips=True, **keys):
    scans, cubes = validation_cases(Path(data))
    files, resamples = weights_files(Settings.of({"weights": weights}))[0], list(draws(scans, cubes))
    columns = ["Weights", "Sensitivity at 1", "Mean", "Gain (95% interval)", "Threshold", "Nodules at it"]
    columns += ["False positives at it", "CPU time", "Not ok"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")

    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(passes or temporary)).mkdir(exist_ok=True)

        def figures_of(weights, **more):
            return measure(lungdet.load_model(weights, measurement=False, **keys, **more), scans, cubes, folder)

        alone = [figures_of(file) for file in files]
        for number, figures in enumerate(alone, 1):
            print_row(f"Member {number}", figures, alone, resamples)
        if len(files) > 1:
            print_row("Ensemble", figures_of(weights), alone, resamples)
        if flips:
            print_row("With flips", figures_of(weights, flips=True), alone, resamples)


if __name__ == "__main__":
    fire.Fire(main)
