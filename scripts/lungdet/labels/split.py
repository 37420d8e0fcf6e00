"""Dividing cases by patient, so that each part has its share of those with nodules."""

from collections.abc import Sequence

import numpy as np

from lungdet.errors import LungdetError
from lungdet.records import Case


def hold_out(cases: Sequence[Case], share: float, seed: int) -> tuple[list[Case], list[Case]]:
    """(kept, held out). With a share over 0 and two patients or more, neither is empty."""
    sick, healthy = _shuffled_patients(cases, seed)
    patients = len(sick) + len(healthy)
    wanted = min(max(round(share * patients), 1), patients - 1) if share > 0 and patients > 1 else 0
    # A held-out part without a nodule measures nothing, but the only nodule is needed more for training.
    from_sick = min(max(round(wanted * len(sick) / max(patients, 1)), 1), max(len(sick) - 1, 0), wanted)
    return _divided(cases, {*sick[:from_sick], *healthy[: wanted - from_sick]})


def fold(cases: Sequence[Case], index: int, folds: int, seed: int) -> tuple[list[Case], list[Case]]:
    """(the other folds, fold number `index`)."""
    sick, healthy = _shuffled_patients(cases, seed)
    if len(sick) + len(healthy) < folds:
        raise LungdetError(f"--folds {folds} needs as many patients, and there are {len(sick + healthy)}. Lower it.")
    return _divided(cases, set((sick + healthy)[index::folds]))


def _shuffled_patients(cases: Sequence[Case], seed: int) -> tuple[list[str], list[str]]:
    """Those with a nodule, and those without."""
    sick = {case.source.group for case in cases if len(case.nodules)}
    patients = np.random.default_rng(seed).permutation(sorted({case.source.group for case in cases})).tolist()
    return [p for p in patients if p in sick], [p for p in patients if p not in sick]


def _divided(cases: Sequence[Case], held: set[str]) -> tuple[list[Case], list[Case]]:
    return [c for c in cases if c.source.group not in held], [c for c in cases if c.source.group in held]
