"""Scoring any tool's predictions, without a model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lungdet import __version__
from lungdet.errors import LungdetError
from lungdet.labels.annotations import read_annotations
from lungdet.output.folder import SCORES, archive
from lungdet.output.predictions import Predictions, read_predictions, read_scan_ids
from lungdet.output.report.pages import write_evaluation_report
from lungdet.output.results import write_evaluation
from lungdet.records import Case, Findings, Source
from lungdet.scans.reading import read_scan
from lungdet.scoring.evaluation import evaluate, summary
from lungdet.scoring.wording import counted, named
from lungdet.settings import Settings
from lungdet.tasks import inputs

logger = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    if settings.predictions is None:
        raise LungdetError("There is nothing to score. Give a CSV or JSON file of marks with --predictions.")
    with_scans = settings.data_list_file_path or settings.dataset_dir
    score(
        predictions=settings.predictions,
        cases=inputs.cases_to_score(settings) if with_scans else None,
        annotations=settings.annotations,
        excluded=None if with_scans else settings.excluded,
        scans=settings.scans,
        compare=settings.compare,
        output_dir=settings.outputs,
        seed=settings.seed,
        threshold=settings.threshold,
    )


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
) -> None:
    """Score `predictions` against `cases` or, without them, against the `annotations` and `excluded` tables."""
    files = {"predictions": predictions, "compare": compare}
    files |= {"annotations": annotations, "excluded": excluded, "scans": scans}
    _protect([path for path in files.values() if path], output_dir)
    first, second = read_predictions(predictions), read_predictions(compare) if compare else None
    listed = read_scan_ids(scans) if scans else None
    nodules = read_annotations(annotations) if annotations and cases is None else {}
    ignored = read_annotations(excluded) if excluded else {}

    warnings: list[str] = []
    if cases is not None:
        chosen = _from_cases(cases, listed)
    elif annotations:
        chosen, warnings = _from_tables(nodules, ignored, listed, [first, second] if second else [first])
    else:
        raise LungdetError("There is nothing to score against. Give --annotations or --data_list_file_path.")
    chosen = [replace(case, excluded=ignored.get(case.source.scan_id, case.excluded)) for case in chosen]
    # A list that was made from the predictions themselves overlaps them whatever their ids are.
    guessed = cases is None and listed is None and not first.complete
    _require_overlap(predictions, first, [*nodules, *ignored] if guessed else [case.source.scan_id for case in chosen])

    other = second.results if second else None
    evaluation = evaluate(first.results, chosen, seed=seed, threshold=threshold, compare=other)
    evaluation.metrics["warnings"] += warnings
    provenance = {"version": __version__, "settings": {key: str(path) for key, path in files.items() if path}}
    logger.info("%s", summary(evaluation))
    archive(output_dir, SCORES)
    write_evaluation(output_dir, evaluation, provenance)
    write_evaluation_report(output_dir, evaluation, first.results, provenance, None if cases is None else read_scan)
    logger.info("The report is %s", output_dir / "report.html")


def _protect(inputs: Sequence[Path], output_dir: Path) -> None:
    for path in inputs:
        if any(path.resolve() == (output_dir / name).resolve() for name in SCORES):
            raise LungdetError(f"Scoring would overwrite its input {path}. Choose another --output_dir.")


def _require_overlap(path: Path, predictions: Predictions, scan_ids: Sequence[str]) -> None:
    predicted = [result.source.scan_id for result in predictions.results]
    if predicted and scan_ids and set(predicted).isdisjoint(scan_ids):
        raise LungdetError(
            f"No scan id in {path} is among the scans to score. It has {named(predicted, 3)}; they are "
            f"{named(scan_ids, 3)}. Use the same ids in both or, if they are right, list the scans with --scans."
        )


def _from_cases(cases: Sequence[Case], listed: Sequence[str] | None) -> list[Case]:
    if listed is None:
        return list(cases)
    by_id = {case.source.scan_id: case for case in cases}
    if unknown := [scan_id for scan_id in listed if scan_id not in by_id]:
        raise LungdetError(f"--scans names scans that the data list lacks: {named(unknown)}. Remove or correct them.")
    return [by_id[scan_id] for scan_id in listed]


def _from_tables(
    nodules: dict[str, Findings],
    excluded: dict[str, Findings],
    listed: Sequence[str] | None,
    sets: Sequence[Predictions],
) -> tuple[list[Case], list[str]]:
    warnings = []
    if listed is None:
        listed = list(dict.fromkeys(result.source.scan_id for one in sets for result in one.results))
        unknown = [scan_id for scan_id in listed if scan_id not in nodules and scan_id not in excluded]
        if all(one.complete for one in sets):
            choice = "that the predictions list"
        else:  # a scan without marks has no row, and leaving it out would hide its missed nodules
            listed = list(dict.fromkeys([*listed, *nodules, *excluded]))
            choice = "that the predictions or the reference mention"
        warnings.append(f"No --scans was given, so the figures are for the {counted(len(listed), 'scan')} {choice}.")
        if unknown:
            warnings.append(f"Not in the annotations, so taken to have no nodules: {named(unknown)}.")
    if unused := sorted(nodules.keys() - set(listed)):
        warnings.append(f"The annotations of {counted(len(unused), 'unlisted scan')} are left out: {named(unused)}.")
    return [Case(Source(name, Path(name)), nodules.get(name, Findings.of())) for name in listed], warnings
