"""The result files. docs/results.md gives their formats."""

import csv
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.files import atomic, unused_name, write_json
from lungdet.labels.tables.reading import as_text
from lungdet.output.folder import FINDINGS
from lungdet.output.scan_names import scan_names
from lungdet.records import Result, ScanInfo, Source
from lungdet.scoring.evaluation import Evaluation
from lungdet.scoring.matching import Match, Outcome, diameters

FORMAT_VERSION = 1
MARK_COLUMNS = ("seriesuid", "coordX", "coordY", "coordZ", "probability")
SCAN_COLUMNS = ("scan_id", "path", "status", "error", "warnings", *vars(ScanInfo()))
_OUTCOME_NAMES = {outcome.value: outcome.name.lower() for outcome in Outcome}
OUTLINE_COLUMNS = ("scan_id", "nodule", "finding", "dice", "reference_mm3", "volume_mm3", "trained_on")
OUTCOME_COLUMNS = (
    *("scan_id", "status", "kind", "index", "coordX", "coordY", "coordZ"),
    *("diameter_mm", "label", "score", "outcome", "hit_by"),
)


def write_results(output_dir: Path, results: Sequence[Result], filename: str = "detections.json") -> None:
    """Write `filename` (JSON), detections.csv and scans.csv. No earlier file is replaced until all are written."""
    with (
        atomic(output_dir / filename) as entries,
        csv_table(output_dir / "detections.csv", MARK_COLUMNS) as add_detection,
        csv_table(output_dir / "scans.csv", SCAN_COLUMNS) as add_scan,
    ):
        entries.write(b"[")
        for number, result in enumerate(results):
            source, findings = result.source, result.findings
            entries.write(b",\n" if number else b"\n")
            entries.write(json.dumps(_entry(result), allow_nan=False).encode())
            state = (result.status, result.error, " ".join(result.warnings))
            add_scan([source.scan_id, str(source.path), *state, *vars(source.info).values()])
            for centre, score in zip(findings.centres.tolist(), findings.scores.tolist(), strict=True):
                add_detection([source.scan_id, *centre, score])
        entries.write(b"\n]\n")


def write_evaluation(output_dir: Path, evaluation: Evaluation, provenance: Mapping[str, Any]) -> None:
    """Write metrics.json, outcomes.csv and, where the labels have outlines, outlines.csv."""
    write_json(output_dir / "metrics.json", {**evaluation.metrics, "provenance": dict(provenance)})
    with csv_table(output_dir / "outcomes.csv", OUTCOME_COLUMNS) as add:
        for match in evaluation.matches:
            scan = (match.case.source.scan_id, match.result.status)
            for row in _outcomes(match):
                add([*scan, *row])
    if evaluation.metrics["outlines"] is not None:
        with csv_table(output_dir / "outlines.csv", OUTLINE_COLUMNS) as add:
            for pair in evaluation.outlines:
                add([getattr(pair, column) for column in OUTLINE_COLUMNS])


@contextmanager
def csv_table(path: Path, columns: Sequence[str]) -> Iterator[Callable[[Iterable[Any]], Any]]:
    """Yields a function that adds a row. Text is escaped so that no spreadsheet runs it as a formula."""
    with atomic(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(map(as_text, columns))
        yield lambda row: writer.writerow([as_text(cell) if isinstance(cell, str) else cell for cell in row])
        text.detach()


def _entry(result: Result) -> dict[str, Any]:
    return {
        "scan_id": result.source.scan_id,
        "image": str(result.source.path),
        "status": result.status,
        "error": result.error,
        "warnings": result.warnings,
        "box": result.findings.boxes.tolist(),
        "label": result.findings.labels.tolist(),
        "label_scores": result.findings.scores.tolist(),
        "format_version": FORMAT_VERSION,
    }


def _outcomes(match: Match) -> Iterator[list[Any]]:
    nodules, detections = match.case.nodules, match.result.findings
    sizes, scores = diameters(nodules).tolist(), detections.scores.tolist()
    for index, hit in enumerate(match.hits.tolist()):
        nodule = ["nodule", index, *nodules.centres[index].tolist(), sizes[index], nodules.labels[index]]
        if hit >= 0:
            yield [*nodule, scores[hit], "found", hit]
        else:
            yield [*nodule, None, "missed", None]
    sizes, labels = detections.diameters.tolist(), detections.labels.tolist()
    outcomes = [_OUTCOME_NAMES[outcome] for outcome in match.outcomes.tolist()]
    for index, centre in enumerate(detections.centres.tolist()):
        yield ["mark", index, *centre, sizes[index] or None, labels[index], scores[index], outcomes[index], None]


log = logging.getLogger(__name__)


def write_findings(folder: Path, results: Sequence[Result]) -> Path:
    """Returns the file's path."""
    names = scan_names([result.source for result in results])
    rows = [row for result in results for row in result.rows(names[result.source.scan_id])]
    blank_rows = Result(Source("", Path())).rows()  # so that a table without scans has its headings too
    columns = list(dict.fromkeys(name for row in blank_rows + rows for name in row))
    return write_rows(folder / FINDINGS, columns, rows)


def write_rows(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> Path:
    """Never replaces a file: an earlier run's was moved aside, so one that is there now was saved by a user."""
    if os.path.lexists(path):
        name, path = path.name, unused_name(path)
        log.warning("%s was saved during this run, and is left as it is. The new table is %s.", name, path)
    with csv_table(path, columns) as add:
        for row in rows:
            add(map(row.get, columns))
    return path


def finding_count(result: Result, threshold: float | None) -> int:
    """Results that were read from another tool's file have no measurements to count."""
    cut = -np.inf if threshold is None else threshold
    return len(result.measurements) or int((result.findings.scores >= cut).sum())
