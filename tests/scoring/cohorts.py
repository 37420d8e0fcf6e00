"""Small cohorts. Those written out in tests lie on the x axis, so that a position is one number."""

from pathlib import Path

import numpy as np

from lungdet.records import Case, Event, Findings, Result, Source


def spheres(*positions_and_diameters):
    return Findings.of([[x, 0, 0, d, d, d] for x, d in positions_and_diameters])


def case(name, *nodules, excluded=(), patient=None):
    """Nodules and excluded findings are (x, diameter)."""
    return Case(Source(name, Path(f"{name}.nii.gz"), patient=patient), spheres(*nodules), spheres(*excluded))


def result(name, *detections, status="ok", size=10):
    """Detections are (x, score)."""
    findings = Findings.of(
        [[x, 0, 0, size, size, size] for x, _ in detections], scores=[score for _, score in detections]
    )
    events = () if status == "ok" else (Event("trial", f"It is {status}.", status),)
    return Result(Source(name, Path(f"{name}.nii.gz")), findings, events)


def random_cohort(seed, scans=12, classes=1, false_detections=8):
    """Crowded nodules, near misses and tied scores."""
    random = np.random.default_rng(seed)

    def boxes(count):
        return np.hstack([random.uniform(0, 30, (count, 3)), random.uniform(3, 20, (count, 3))])

    results, cases = [], []
    for number in range(scans):
        source = Source(f"scan{number}", Path(f"scan{number}.nii.gz"))
        truth = boxes(random.integers(number == 0, 5))
        labels = random.integers(classes, size=len(truth))
        near = np.repeat(truth, 2, axis=0) + random.uniform(-2.5, 2.5, (2 * len(truth), 6))
        stray = boxes(random.integers(1, false_detections))
        scores = np.append(random.uniform(0.3, 1, len(near)), random.uniform(0, 0.9, len(stray))).round(2)
        guesses = np.append(np.repeat(labels, 2), random.integers(classes, size=len(stray)))
        detections = Findings.of(np.vstack([near, stray]), guesses, scores)
        results.append(Result(source, detections[np.argsort(-scores, kind="stable")]))
        cases.append(Case(source, Findings.of(truth, labels), Findings.of(boxes(2))))
    return results, cases
