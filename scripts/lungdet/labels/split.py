"""Splits by patient, stratified by whether the patient has a nodule."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.study import Study
from lungdet.records import Case, patient_groups
from lungdet.scans.reading import content_digest
from lungdet.settings import Settings

Record = tuple[tuple[str, ...], ...]  # the digests of the scans in each `Part`, as weights store them


class Part(IntEnum):
    """The sets of a split. The values index a `Record`."""

    TRAINING, VALIDATION, TEST = range(3)


def record_of(parts: Mapping[Case, Part]) -> Record:
    """It names no scan, and fits no other data."""
    digests = {case: content_digest(case.source) for case in parts}
    return tuple(tuple(sorted({digests[case] or "" for case in parts if parts[case] == part} - {""})) for part in Part)


def known_parts(cases: Sequence[Case], record: Record) -> dict[Case, Part]:
    """The part of each case whose patient has a scan in `record`. A patient in several was trained on."""
    if not record:
        return {}
    groups = patient_groups([case.source for case in cases])
    parts = [set(digests) for digests in record]
    by_patient: dict[str, Part] = {}
    for case, group in zip(cases, groups, strict=True):
        digest = content_digest(case.source)
        for part in Part:
            if digest in parts[part]:
                by_patient[group] = min(part, by_patient.get(group, part))
    return {case: by_patient[group] for case, group in zip(cases, groups, strict=True) if group in by_patient}


def hold_out(cases: Sequence[Case], share: float, seed: int) -> tuple[list[Case], list[Case]]:
    """Return (remaining cases, held-out cases). With a share over 0 and two patients or more, neither is empty."""
    groups = patient_groups([case.source for case in cases])
    positive, negative = _shuffled_patients(cases, groups, seed)
    patients = len(positive) + len(negative)
    if share <= 0 or patients < 2:
        return list(cases), []
    count = min(max(round(share * patients), 1), patients - 1)
    # Hold out at least one patient with a nodule, unless that would leave none for training.
    proportional = max(round(count * len(positive) / patients), 1)
    positives = min(proportional, max(len(positive) - 1, 0), count)
    return _split(cases, groups, {*positive[:positives], *negative[: count - positives]})


def fold(cases: Sequence[Case], index: int, folds: int, seed: int) -> tuple[list[Case], list[Case]]:
    """Return (the cases of the other folds, the cases of fold `index`)."""
    groups = patient_groups([case.source for case in cases])
    positive, negative = _shuffled_patients(cases, groups, seed)
    patients = positive + negative
    if len(patients) < folds:
        raise LungdetError(f"--folds {folds} needs as many patients, and there are {len(patients)}. Use fewer folds.")
    return _split(cases, groups, set(patients[index::folds]))


def training_and_test(study: Study, settings: Settings, fold_index: int | None = None) -> tuple[list[Case], list[Case]]:
    """The test set is a fold, a data list's validation section, or else a share of the patients."""
    if fold_index is not None and settings.folds:
        return fold(study.training, fold_index, settings.folds, settings.seed)
    if study.listed:
        return study.training, study.validation
    return hold_out(study.training, settings.test_share, settings.seed)


def _shuffled_patients(cases: Sequence[Case], groups: Sequence[str], seed: int) -> tuple[list[str], list[str]]:
    """Return (patients with a nodule, patients without), each in random order."""
    positive = {group for case, group in zip(cases, groups, strict=True) if len(case.nodules)}
    patients = np.random.default_rng(seed).permutation(sorted(set(groups))).tolist()
    return [p for p in patients if p in positive], [p for p in patients if p not in positive]


def _split(cases: Sequence[Case], groups: Sequence[str], held_out: set[str]) -> tuple[list[Case], list[Case]]:
    pairs = list(zip(cases, groups, strict=True))
    return [case for case, g in pairs if g not in held_out], [case for case, g in pairs if g in held_out]
