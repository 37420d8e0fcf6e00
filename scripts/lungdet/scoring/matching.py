"""Matches the detections of a scan to its nodules, by LUNA16's rules."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from lungdet.records import Case, Findings, Result

MAX_DETECTIONS = 100
UNMEASURED_DIAMETER_MM = 10.0
_SIZE_FACTOR = 1.5  # a hit that is further from its nodule's size may be only a part of it


class Outcome(IntEnum):
    """How a detection is counted. Only hits and false positives enter the FROC curve."""

    HIT = 0  # the highest-scoring detection on a nodule
    FALSE_POSITIVE = 1
    DUPLICATE = 2  # on a nodule that a higher-scoring detection has hit
    EXCLUDED = 3  # inside an excluded finding
    OVER_LIMIT = 4  # not among the scan's MAX_DETECTIONS highest scores
    UNUSABLE = 5  # on a nodule of a degenerate or failed scan


@dataclass(frozen=True, eq=False)
class Match:
    """One scan's detections, matched to its nodules."""

    case: Case
    result: Result
    outcomes: np.ndarray  # for each detection, an Outcome
    hits: np.ndarray  # for each nodule, the index of its best detection, or -1

    @property
    def usable(self) -> bool:
        """False for a degenerate or failed scan, whose nodules all count as missed."""
        return self.result.usable

    @property
    def nodule_scores(self) -> np.ndarray:
        """The score of each nodule's best detection; -inf for a missed one."""
        return np.append(self.result.findings.scores, -np.inf)[self.hits]

    @property
    def false_scores(self) -> np.ndarray:
        """The score of each false positive."""
        return self.result.findings.scores[self.outcomes == Outcome.FALSE_POSITIVE]

    def fitting(self, threshold: float | None = None, count: int | None = None) -> np.ndarray:
        """For each nodule, the detection to compare it with, or -1. That is its hit, unless another fits its size.

        The other must reach `threshold`, and be among the first `count`. The FROC curve does not use this.
        """
        detections, nodules, pairs = self.result.findings, self.case.nodules, self.hits.copy()
        others = np.flatnonzero(self.outcomes[:count] == Outcome.DUPLICATE)
        others = others[detections.scores[others] >= (-np.inf if threshold is None else threshold)]
        if not len(others):
            return pairs
        on_nodule, sizes = _inside(detections.centres[others], nodules), detections.diameters.clip(1e-3)
        for index in np.flatnonzero((pairs >= 0) & (nodules.diameters > 0)):
            candidates = np.r_[pairs[index], others[on_nodule[index]]]
            misfits = np.abs(np.log(sizes[candidates] / nodules.diameters[index]))
            if misfits[0] > np.log(_SIZE_FACTOR):
                pairs[index] = candidates[misfits.argmin()]
        return pairs


def diameters(reference: Findings) -> np.ndarray:
    """The diameters used for matching. In LUNA16's tables a negative diameter means that it was not measured."""
    return np.where(reference.diameters < 0, UNMEASURED_DIAMETER_MM, reference.diameters)


def match(case: Case, result: Result) -> Match:
    """A detection hits a nodule if its centre lies within the nodule's radius."""
    detections = result.findings
    ranked = np.argsort(-detections.scores, kind="stable")
    if len(ranked) > MAX_DETECTIONS:
        ranked = ranked[detections.scores[ranked] > detections.scores[ranked[MAX_DETECTIONS]]]
    on_nodule = _inside(detections.centres[ranked], case.nodules)

    # Each line overrides the ones before it.
    outcomes = np.full(len(detections), Outcome.OVER_LIMIT, np.int8)
    outcomes[ranked] = Outcome.FALSE_POSITIVE
    outcomes[ranked[_inside(detections.centres[ranked], case.excluded).any(axis=0)]] = Outcome.EXCLUDED
    outcomes[ranked[on_nodule.any(axis=0)]] = Outcome.DUPLICATE
    hits = np.array([ranked[row.argmax()] if row.any() else -1 for row in on_nodule], np.int64)
    outcomes[hits[hits >= 0]] = Outcome.HIT

    if not result.usable:  # no hit counts, but the false positives do: otherwise such a scan could raise the score
        outcomes[ranked[on_nodule.any(axis=0)]] = Outcome.UNUSABLE
        hits[:] = -1
    return Match(case, result, outcomes, hits)


def _inside(points: np.ndarray, reference: Findings) -> np.ndarray:
    """(findings, points): whether a point is strictly closer to a finding's centre than its radius."""
    squared = sum((reference.centres[:, axis, None] - points[:, axis]) ** 2 for axis in range(3))
    return squared < (diameters(reference)[:, None] / 2) ** 2
