"""Crops among the scored scans. LUNA16's rules count each as a scan, though it has room for few false positives."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungdet.scoring.froc import RATES, Froc
from lungdet.scoring.matching import Match, Outcome
from lungdet.scoring.wording import counted

_CROP_WARNING = " mm, not a whole chest. "  # result files keep a warning's text, but not its kind


def crop_warnings(matches: Sequence[Match], *, has_curve: bool) -> list[str]:
    """Where whole scans are among them, the warning gives the CPM with only their false positives."""
    is_crop = np.array([any(_CROP_WARNING in warning for warning in m.result.warnings) for m in matches])
    if not is_crop.any():
        return []
    message = (
        f"Crops: {is_crop.sum():,} of {counted(len(matches), 'scan')}. Each counts as a whole scan here, which lowers "
        "the false positives per scan and flatters the CPM."
    )
    is_whole = ~is_crop & np.array([m.usable for m in matches])  # an unusable scan may be a crop without the warning
    if not (is_whole.any() and has_curve):
        return [message]
    kept = [m if whole else _without_false_positives(m) for m, whole in zip(matches, is_whole, strict=True)]
    cpm = Froc(kept, is_whole.astype(np.float64)).sensitivity(RATES, np.ones(len(kept))).mean()
    scans = counted(int(is_whole.sum()), "whole scan")
    return [f"{message} With false positives counted only in the {scans}, the CPM is {cpm:.3f}."]


def _without_false_positives(match: Match) -> Match:
    return replace(match, outcomes=np.where(match.outcomes == Outcome.FALSE_POSITIVE, Outcome.EXCLUDED, match.outcomes))
