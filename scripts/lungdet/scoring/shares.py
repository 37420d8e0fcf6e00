"""How much of a scan each case counts as when false positives are averaged.

A crop has room for few of them, and a scan that was never searched has none. Both would flatter the CPM.
"""

from collections.abc import Sequence

import numpy as np

from lungdet.phrases import counted
from lungdet.scoring.matching import Match, Outcome

_CROP_WARNING = " mm, not a whole chest. "  # result files keep a warning's text, but not its kind


def shares_of(matches: Sequence[Match], given: np.ndarray | None = None) -> np.ndarray:
    """`given` are the shares by size, by default `crop_shares`. A failed scan counts as none, unless all failed."""
    shares = crop_shares(matches) if given is None else given
    searched = shares * np.array([m.result.status != "failed" or len(m.outcomes) > 0 for m in matches])
    return searched if searched.any() else shares


def crop_shares(*sets: Sequence[Match]) -> np.ndarray:
    """Beside a usable whole scan, a crop counts as none. Each set of matches is for the same scans."""
    is_crop = np.any([_are_crops(matches) for matches in sets], axis=0)
    is_whole = ~is_crop & np.array([m.usable for m in sets[0]])  # an unusable scan may be a crop without the warning
    return (~is_crop).astype(np.float64) if is_whole.any() else np.ones(len(is_crop))


def exclude_uncounted(matches: Sequence[Match], shares: np.ndarray) -> None:
    """The false positives of a case that counts as no scan become excluded detections, in place."""
    for index in np.flatnonzero(shares == 0).tolist():
        outcomes = matches[index].outcomes
        outcomes[outcomes == Outcome.FALSE_POSITIVE] = Outcome.EXCLUDED


def crop_warnings(matches: Sequence[Match]) -> list[str]:
    """Says how the crops were counted, if there are any."""
    count = int(_are_crops(matches).sum())
    if not count:
        return []
    crops = f"Crops: {count:,} of {counted(len(matches), 'scan')}."
    if crop_shares(matches).all():
        return [f"{crops} With no whole scan each counts as one, which lowers the false positives per scan."]
    return [f"{crops} False positives are counted only in the {counted(len(matches) - count, 'whole scan')}."]


def _are_crops(matches: Sequence[Match]) -> np.ndarray:
    return np.array([any(_CROP_WARNING in warning for warning in m.result.warnings) for m in matches], bool)
