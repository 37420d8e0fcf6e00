"""The FROC curve of a cohort, with a weight for each scan so that it can be bootstrapped."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from lungdet.scoring.matching import Match

RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # false positives per scan


class Froc:
    """Sorts the scores once, so that each resample costs one pass over them."""

    def __init__(self, matches: Sequence[Match], scan_shares: np.ndarray | None = None) -> None:
        """`scan_shares` is how much of a scan each match counts as in the false-positive rate; by default 1."""
        self._shares = np.ones(len(matches)) if scan_shares is None else scan_shares
        nodule_scores, self._nodule_scan = _pooled([match.nodule_scores for match in matches])
        false_scores, false_scan = _pooled([match.false_scores for match in matches])
        # The curve's points, best score first. The infinite score is its origin.
        scores = np.unique(np.concatenate([nodule_scores[nodule_scores > -np.inf], false_scores, [np.inf]]))[::-1]
        rates = np.searchsorted(np.sort(-false_scores), -scores, side="right") / self._shares.sum()
        # For each of RATES, the lowest score that stays within it; infinite if even the best score does not.
        self.thresholds = scores[np.searchsorted(rates, RATES, side="right") - 1]

        # The curve is flat between nodules, so only the points at and just before each rise are needed.
        rises = np.isin(scores, nodule_scores)
        corners = scores[rises | np.append(rises[1:], True)]
        self._points = len(corners)
        self._nodule_point = np.searchsorted(-corners, -nodule_scores)  # past the end for a missed nodule
        places = (np.searchsorted(-corners, -false_scores), false_scan)
        self._false_counts = csr_array((np.ones(len(false_scan)), places), shape=(self._points, len(matches)))

    def sensitivity(
        self, rates: Sequence[float] | np.ndarray, weights: np.ndarray, among: np.ndarray | bool = True
    ) -> np.ndarray:
        """At each false-positive rate, for the nodules that `among` selects; NaN if there are none."""
        counts, scans = weights[self._nodule_scan] * among, weights @ self._shares
        if not counts.any() or not scans:
            return np.full(len(rates), np.nan)
        found = np.bincount(self._nodule_point, counts, minlength=self._points)[: self._points].cumsum()
        false = (self._false_counts @ weights).cumsum()
        return np.interp(rates, false / scans, found) / counts.sum()


def _pooled(scores: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """All scans' scores in one array, and the scan that each came from."""
    return np.concatenate(scores), np.repeat(np.arange(len(scores)), [len(part) for part in scores])
