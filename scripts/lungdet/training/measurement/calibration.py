"""Removes the outline network's volume bias on its training nodules.

Readers draw a little outside the edge that drawn nodules teach, so the network errs towards too small.
"""

import logging
from collections.abc import Sequence

import numpy as np

from lungdet.measurement.network import OutlineNetwork
from lungdet.measurement.outlines import volume_mm3
from lungdet.measurement.outlining import NoOutlineError, find_outline
from lungdet.training.measurement.examples import Example

log = logging.getLogger(__name__)

_LENGTHS_MM = ((0, 9), (15, 45))  # of the nodules that set each of `OutlineNetwork.logit_shifts`
_MIN_NODULES, _MAX_NODULES = 30, 120
_TRIAL_SHIFT, _MAX_SHIFT = 0.3, 0.5


def calibrate(network: OutlineNetwork, examples: Sequence[Example]) -> None:
    """Set the shifts at which the median volume error is 0. A size with too few nodules keeps its shift."""
    shifts = list(network.logit_shifts)
    for index, (shortest, longest) in enumerate(_LENGTHS_MM):
        group = [one for one in examples if shortest <= one.length_mm < longest]
        if len(group) < _MIN_NODULES:
            continue
        group = [group[n] for n in np.unique(np.linspace(0, len(group) - 1, _MAX_NODULES).astype(int))]
        plain, shifted = (_log_ratios(network, group, shift) for shift in (0.0, _TRIAL_SHIFT))
        if (usable := np.isfinite(plain + shifted)).sum() >= _MIN_NODULES:
            slope = max(np.median((shifted - plain)[usable]) / _TRIAL_SHIFT, 1e-3)
            shifts[index] = round(float(np.clip(-np.median(plain[usable]) / slope, -_MAX_SHIFT, _MAX_SHIFT)), 2)
    network.logit_shifts = (shifts[0], shifts[1])
    log.info("Logits are shifted by %+.2f for small nodules and %+.2f for large ones.", *shifts)


def _log_ratios(network: OutlineNetwork, examples: Sequence[Example], shift: float) -> np.ndarray:
    """Of each measured volume to the reference's; NaN where there is no outline."""
    network.logit_shifts, ratios = (shift, shift), []
    for one in examples:
        volume = volume_mm3(one.outline)
        try:
            outline = find_outline(network, one.scan, one.centre_mm, float(np.cbrt(6 / np.pi * volume)))
            ratios.append(volume_mm3(outline) / volume)
        except NoOutlineError:
            ratios.append(np.nan)
    return np.log(ratios)
