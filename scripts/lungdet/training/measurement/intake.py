"""Which scans train the outline network: their masks, the split by patient, and the examples that they give."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.labels.assignment import assign, leftovers, require_some_match
from lungdet.labels.common import LabelOptions, joined
from lungdet.labels.labelling import Labeller
from lungdet.labels.names import ScanNames
from lungdet.labels.search import find_labels
from lungdet.labels.split import hold_out
from lungdet.labels.study import Study
from lungdet.measurement.outlines import outline_on_grid, volume_mm3
from lungdet.measurement.outlining import MAX_LENGTH_MM
from lungdet.records import Case, Outline
from lungdet.training.measurement.examples import Background, Example, background, is_chest, nodule_example

log = logging.getLogger(__name__)

_MAX_CHESTS = 24  # each takes up to 40 MB of memory
_SPECK_MM3 = 8.0  # a ball of 2.5 mm


def has_outlines(case: Case) -> bool:
    """Whether any of the case's nodules has one."""
    return any(outline is not None for outline in case.outlines)


def with_masks(study: Study, masks: Path, root: Path, options: LabelOptions) -> Study:
    """The study with the outlines in `masks` as its nodules. Its own boxes still say where no background is."""
    cases = list({c.source.scan_id: c for c in (*study.training, *study.validation, *study.testing)}.values())
    matches = find_labels(masks, ScanNames([case.source for case in cases], root), options)
    require_some_match(matches, masks, root)
    labeller = Labeller(options)
    drawn = assign([Case(case.source) for case in cases], matches, labeller, "unlabelled", root)
    problems = [*leftovers(matches), *(one.problem for one in drawn.values() if hasattr(one, "problem"))]
    if not any(map(has_outlines, drawn.values())):
        raise LungdetError(problems[0].message if problems else f"{masks} holds no outlines. Give masks of nodules.")
    for event in labeller.conclude():
        log.warning("%s", event.message)

    def outlined(case: Case) -> Case:
        own = drawn.get(case.source.scan_id)
        if own is None or not has_outlines(own):
            return case
        return replace(own, excluded=joined(case.nodules, case.excluded))

    sections = {name: [*map(outlined, getattr(study, name))] for name in ("training", "validation", "testing")}
    return replace(study, **sections, problems=[*study.problems, *problems])  # type: ignore[arg-type]


def split_by_patient(study: Study, val_share: float, seed: int) -> tuple[list[Case], list[Case], set[str]]:
    """(training, validation, the hashes of all held-out patients). A study's own validation section comes first."""
    training = _without_specks(study.training)
    validation = [case for case in _without_specks(study.validation) if has_outlines(case)]
    if not any(map(has_outlines, training)):
        raise LungdetError(
            "No training scan has an outlined nodule; boxes and points are not enough. Give masks, a DICOM SEG or an "
            'RTSTRUCT: with --dataset_dir and --annotations, as "mask" in a data list, or beside one with --masks.'
        )
    if not validation:
        validation = hold_out([case for case in training if has_outlines(case)], val_share, seed)[1]
        training = [case for case in training if case not in validation]
    held_out = set().union(*(case.source.identities for case in (*validation, *study.validation, *study.testing)))
    kept = [case for case in training if held_out.isdisjoint(case.source.identities)]
    if len(kept) < len(training):
        log.warning("%d training scans are of held-out patients, and are left out.", len(training) - len(kept))
    if unknown := sum(case.source.patient is None for case in kept):
        log.warning("%d scans name no patient, so each counts as one. A data list can give 'patient'.", unknown)
    return kept, validation, held_out


def read_examples(
    cases: Sequence[Case], textures: Mapping[tuple[str, int], float]
) -> tuple[list[Example], list[Background]]:
    """Bad scans and outlines are left out with a warning. Raises if most outlines are lost."""
    examples: list[Example] = []
    backgrounds: list[Background] = []
    errors = []
    for case in cases:
        wants_chest = sum(one.is_chest for one in backgrounds) < _MAX_CHESTS
        if not (wants_chest or has_outlines(case)):
            continue
        try:
            scan = read_scan(case.source)
            if faults := [event.message for event in scan.events if event.is_error]:
                raise LungdetError(faults[0])
        except LungdetError as error:
            errors.append(f"{case.source.scan_id} is left out. {error}")
            continue
        for index, packed in enumerate(case.outlines):
            if packed is None:
                continue
            outline, name = Outline(packed.fraction, packed.affine), f"{case.source.scan_id}: nodule {index + 1}"
            if case.nodules.boxes[index, 3:].max() > MAX_LENGTH_MM:
                errors.append(f"{name} is left out, as it is the size of an organ. Choose with --structures.")
            elif not outline_on_grid(outline, scan.hu.shape, scan.affine)[1].any():
                errors.append(f"{name} is left out, as it lies outside the scan. Check the mask's position.")
            else:
                texture = textures.get((case.source.scan_id, index))
                examples.append(nodule_example(scan, outline, case.source.identities, texture))
        known = np.vstack([case.nodules.boxes, case.excluded.boxes])
        if (wants_chest or not is_chest(scan)) and (host := background(scan, known)):
            backgrounds.append(host)

    outlined = sum(outline is not None for case in cases for outline in case.outlines)
    if len(examples) < outlined / 2:
        raise LungdetError(f"Only {len(examples)} of {outlined} outlines are usable. The first fault: {errors[0]}")
    for message in errors:
        log.warning("%s", message)
    return examples, backgrounds


def _without_specks(cases: Sequence[Case]) -> list[Case]:
    """A few stray voxels beside a nodule's mask are read as a nodule of their own."""
    cleaned, specks = [], 0
    for case in cases:
        kept = tuple(one if one and volume_mm3(one) >= _SPECK_MM3 else None for one in case.outlines)
        specks += kept.count(None) - case.outlines.count(None)
        cleaned.append(case if kept == case.outlines else replace(case, outlines=kept))
    if specks:
        log.info("%d pieces of masks are under %g mm3, and are left out.", specks, _SPECK_MM3)
    return cleaned
