"""Scoring any tool's predictions, without a model."""

import gc
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lungdet import __version__
from lungdet.anatomy.reading import read_scan
from lungdet.cohort import inputs
from lungdet.cohort.privacy import hidden_event, hidden_predictions
from lungdet.errors import LungdetError
from lungdet.labels.common import LabelOptions
from lungdet.labels.names import PSEUDONYM
from lungdet.labels.reference import Reference, names_of, read_reference
from lungdet.output.folder import SCORES, archive, check_overwrites
from lungdet.output.predictions import Predictions, read_predictions, read_scan_ids
from lungdet.output.results import write_evaluation
from lungdet.phrases import counted, named
from lungdet.records import Case, Source
from lungdet.report.pages import write_evaluation_report
from lungdet.scoring.evaluation import evaluate, summary
from lungdet.settings import Settings

logger = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    """Read the scans' labels if the keys name scans, and score."""
    if settings.predictions is None:
        raise LungdetError("There is nothing to score. Give a CSV or JSON file of detections with --predictions.")
    check_overwrites(settings.outputs, SCORES, settings.paths)
    cases, warnings = None, []
    if settings.data_list_file_path or settings.dataset_dir:
        study = inputs.study(settings, log_warnings=False)
        cases, misfits = inputs.labelled_cases(study, settings)
        warnings = [event.message for event in study.warnings]
        if misfits:
            warnings.append(f"{counted(len(misfits), 'label')} cannot be right. The first: {misfits[0].message}")
    elif settings.visits:
        raise LungdetError("visits names scans, and none are given. Add --dataset_dir or a data list.")
    else:
        inputs.refuse_section(settings)
    score(
        predictions=settings.predictions,
        cases=cases,
        annotations=settings.annotations,
        excluded=settings.excluded,
        scans=settings.scans,
        compare=settings.compare,
        output_dir=settings.outputs,
        seed=settings.seed,
        threshold=settings.threshold,
        options=inputs.label_options(settings),
        unlisted=settings.unlisted,
        warnings=warnings,
        key_file=settings.pseudonyms,
    )


@contextmanager
def _without_collection() -> Iterator[None]:
    """A large table makes a million objects without a cycle. Searching them for one takes a third of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_without_collection()
def score(
    *,
    predictions: Path,
    cases: Sequence[Case] | None,
    annotations: Path | None,
    excluded: Path | None,
    scans: Path | None,
    compare: Path | None,
    output_dir: Path,
    seed: int,
    threshold: float | None,
    options: LabelOptions | None = None,
    unlisted: str = "healthy",
    warnings: Sequence[str] = (),
    key_file: Path | None = None,
) -> None:
    """Score `predictions` against `cases` or, without them, against the labels in `annotations` and `excluded`."""
    files = {"predictions": predictions, "compare": compare}
    files |= {"annotations": annotations, "excluded": excluded, "scans": scans}
    check_overwrites(output_dir, SCORES, files)
    sets = [read_predictions(path) for path in (predictions, compare) if path]
    listed = read_scan_ids(scans) if scans else None
    if key_file:
        sets = [hidden_predictions(one, cases or (), key_file) for one in sets]

    if cases is not None:
        chosen = _from_cases(cases, listed)
        ids = [case.source.scan_id for case in chosen]
        sets = [_with_ids(one, ids) for one in sets]
    elif annotations:
        predicted = [scan_id for one in sets for scan_id in _ids(one)]
        reference = read_reference(annotations, excluded, listed or predicted, options or LabelOptions())
        if key_file:
            reference = _under_pseudonyms(reference, listed or ())
        sets = [_with_ids(one, listed or reference.cases) for one in sets]
        chosen, notes = _from_reference(reference, listed, sets, unlisted)
        warnings = [*warnings, *notes, *(event.message for event in reference.warnings)]
        # A list that was made from the predictions themselves overlaps them whatever their ids are.
        ids = [case.source.scan_id for case in chosen] if listed or sets[0].complete else list(reference.cases)
    else:
        raise LungdetError("There is nothing to score against. Give --annotations or --data_list_file_path.")
    for path, one in zip((predictions, compare), sets, strict=False):
        _require_overlap(path, one, ids)

    # A scan without a row may be one that a tool never ran on, so only what both sets state is compared.
    results = [[r for r in one.results if not (compare and r.source.scan_id in one.assumed)] for one in sets]
    evaluation = evaluate(results[0], chosen, seed=seed, threshold=threshold, compare=results[1] if compare else None)
    evaluation.metrics["warnings"] += warnings
    paths = {} if key_file else {key: str(path) for key, path in files.items() if path}
    provenance = {"version": __version__, "settings": paths}
    logger.info("%s", summary(evaluation))
    archive(output_dir, SCORES, inputs=files)
    write_evaluation(output_dir, evaluation, provenance)
    write_evaluation_report(output_dir, evaluation, results[0], provenance, None if cases is None else read_scan)
    logger.info("The report is %s", output_dir / "report.html")


def _under_pseudonyms(reference: Reference, listed: Sequence[str]) -> Reference:
    if real := [name for name in (*reference.cases, *listed) if not PSEUDONYM.fullmatch(name)]:
        raise LungdetError(f"{real[0]} is no pseudonym. To match it with the key, give the scans with --dataset_dir.")
    return replace(reference, warnings=[*map(hidden_event, reference.warnings)])


def _ids(predictions: Predictions) -> list[str]:
    return [result.source.scan_id for result in predictions.results]


def _renamed(names: Sequence[str], scan_ids: Collection[str]) -> list[str]:
    """Each name as `scan_ids` spell it: in another case or Unicode form, or LNDb-0001 for the number 1."""
    known, taken, renamed = names_of(scan_ids), set(names), []
    for name in names:
        found = [] if name in scan_ids else [s.scan_id for s in known.find(name) or known.find_number(name)]
        renamed.append(found[0] if len(found) == 1 and found[0] not in taken else name)
        taken.add(renamed[-1])
    return renamed


def _with_ids(predictions: Predictions, scan_ids: Collection[str]) -> Predictions:
    new = dict(zip(_ids(predictions), _renamed(_ids(predictions), set(scan_ids)), strict=True))
    results = [replace(r, source=replace(r.source, scan_id=new[r.source.scan_id])) for r in predictions.results]
    return Predictions(results, predictions.complete, frozenset(map(new.__getitem__, predictions.assumed)))


def _require_overlap(path: Path | None, predictions: Predictions, scan_ids: Sequence[str]) -> None:
    predicted = _ids(predictions)
    if predicted and scan_ids and set(predicted).isdisjoint(scan_ids):
        raise LungdetError(
            f"No scan id in {path} is among the scans to score. It has {named(predicted, 3)}; they are "
            f"{named(scan_ids, 3)}. Use the same ids in both or, if they are right, list the scans with --scans "
            "or choose a data list's --section."
        )


def _from_cases(cases: Sequence[Case], listed: Sequence[str] | None) -> list[Case]:
    if listed is None:
        return list(cases)
    by_id = {case.source.scan_id: case for case in cases}
    listed = _renamed(listed, by_id)
    if unknown := [scan_id for scan_id in listed if scan_id not in by_id]:
        raise LungdetError(f"--scans names scans that the data list lacks: {named(unknown)}. Remove or correct them.")
    return [by_id[scan_id] for scan_id in listed]


def _from_reference(
    reference: Reference, listed: Sequence[str] | None, sets: Sequence[Predictions], unlisted: str
) -> tuple[list[Case], list[str]]:
    warnings, annotated = [], set(reference.annotated)
    ids = listed or [scan_id for one in sets for scan_id in _ids(one)]
    whole = all(one.complete for one in sets)
    if listed is None and not whole:  # a scan without detections has no row, and leaving it out would hide its nodules
        ids = [*ids, *reference.cases]
    ids = list(dict.fromkeys(ids))
    without = [name for name in ids if name not in annotated]
    if without and (unlisted == "unlabelled" or reference.is_review):
        warnings.append(f"Not in the annotations, so left out as unlabelled: {named(without)}.")
        ids = [name for name in ids if name in annotated]
    stray, unmentioned = sorted(annotated - set(ids)), [name for name in ids if name not in annotated]
    if listed is None and stray and unmentioned:
        raise LungdetError(
            f"The annotations name {named(stray, 3)}, which the predictions lack, so {named(unmentioned, 3)} cannot be "
            "taken as healthy. Correct the names or, if the predictions cover only some scans, list those with --scans."
        )
    if listed is None:
        choice = "that the predictions list" if whole else "that the predictions or the reference mention"
        warnings.append(f"No --scans was given, so the figures are for the {counted(len(ids), 'scan')} {choice}.")
        if unknown := [name for name in ids if name not in reference.cases]:
            warnings.append(f"Not in the annotations, so taken to have no nodules: {named(unknown)}.")
    if stray:
        warnings.append(f"The annotations of {counted(len(stray), 'unlisted scan')} are left out: {named(stray)}.")
    return [reference.cases.get(name) or Case(Source(name, Path(name))) for name in ids], warnings
