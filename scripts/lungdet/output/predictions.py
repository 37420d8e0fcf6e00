"""Reading result files back, ours or any other tool's: LUNA16's CSV and the model zoo's JSON."""

import json
import logging
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, cast, get_args

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.annotations import ALIASES
from lungdet.labels.tables import read_table, read_text
from lungdet.output.results import FORMAT_VERSION, MARK_COLUMNS, from_text
from lungdet.records import Event, Findings, Result, Source, Status
from lungdet.scans.formats import stem

logger = logging.getLogger(__name__)

ID_HEADINGS = ("scan_id", "id", "seriesuid", "seriesuids", *ALIASES["seriesuid"])
_ID_HEADER = re.compile(rf"""^["' ]*({"|".join(ID_HEADINGS).replace("_", "[_ ]?")})["' ]*([,;\t]|$)""", re.I | re.M)
_FIRST_CELL = re.compile(r'^[ \t]*+(?:"(.*?)"|(?!# |sep=|```)([^,;\t\n]*))', re.M)  # of a line that is no remark


@dataclass(frozen=True)
class Predictions:
    results: list[Result]
    complete: bool  # whether scans without a mark are named too, which LUNA16's CSV alone cannot do


def read_predictions(path: Path) -> Predictions:
    """The marks in `path`, with the statuses of a scans.csv beside it."""
    is_json = path.suffix.lower() == ".json" or read_text(path).lstrip().startswith(("[", "{"))
    results = _read_json(path) if is_json else _read_csv(path)
    listed = _read_statuses(path.with_name("scans.csv"))
    if listed is None:
        return Predictions(list(results.values()), complete=is_json)

    if is_json:  # it names its scans itself, and the table may be that of a later run with another output_filename
        listed = {scan_id: row for scan_id, row in listed.items() if scan_id in results}
    foreign = results.keys() - listed.keys()
    for scan_id, row in listed.items():
        own = results.setdefault(scan_id, row)
        if own.status != row.status:  # the worse one holds
            results[scan_id] = replace(own, events=own.events + row.events)
    return Predictions(list(results.values()), complete=is_json or not foreign)


def read_scan_ids(path: Path) -> list[str]:
    """One id a line, or the id column of a table such as scans.csv. A repeated id counts once."""
    text = read_text(path)
    if _ID_HEADER.search(text):
        ids = read_table(path, ["scan_id"], aliases={"scan_id": ID_HEADINGS}).text("scan_id")
    else:
        ids = [(quoted or bare).strip() for quoted, bare in _FIRST_CELL.findall(text)]
    if not any(ids):
        raise LungdetError(f"{path} names no scan. Write one scan id a line.")
    return list(dict.fromkeys(from_text(scan_id) for scan_id in ids if scan_id))


def _read_csv(path: Path) -> dict[str, Result]:
    table = read_table(path, MARK_COLUMNS, aliases={**ALIASES, "probability": ["score", "prob", "confidence"]})
    *centre, scores = (table.numbers(column) for column in MARK_COLUMNS[1:])
    marks = Findings.of(np.column_stack([*centre, np.zeros((len(table), 3))]), scores=scores)
    rows = defaultdict(list)
    for row, scan_id in enumerate(map(from_text, table.text("seriesuid"))):
        rows[scan_id].append(row)
    return {name: Result(Source(name, Path(name)), _best_first(marks[np.array(own)])) for name, own in rows.items()}


def _read_json(path: Path) -> dict[str, Result]:
    try:
        entries = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LungdetError(f"{path} is not valid JSON ({error}). Correct it, or write it again.") from error
    if isinstance(entries, dict):
        entries = entries.get("validation")  # as MONAI's detection tutorial writes it
    if not isinstance(entries, list):
        raise LungdetError(f"{path} is not a list with one entry per scan. Give detections.json or a LUNA16 CSV.")

    results: dict[str, Result] = {}
    for number, entry in enumerate(entries, 1):
        where = f"{path}, entry {number}"
        result = _result(entry, where)
        if results.setdefault(result.source.scan_id, result) is not result:
            raise LungdetError(
                f"{where}: the scan '{result.source.scan_id}' has an earlier entry. "
                "Delete one, or give each a scan_id of its own."
            )
    return results


def _result(entry: Any, where: str) -> Result:
    if not isinstance(entry, dict) or not (entry.get("scan_id") or isinstance(entry.get("image"), str)):
        raise LungdetError(f"{where} does not name its scan. Give it an 'image' path or a 'scan_id'.")
    if entry.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise LungdetError(f"{where} has format {entry['format_version']!r}, not {FORMAT_VERSION}. Update lungdet.")
    image = str(entry.get("image", ""))
    scan_id = str(entry.get("scan_id") or stem(PureWindowsPath(image).name))  # which splits at either slash
    warnings = entry.get("warnings") or []
    message = entry.get("error") or ""
    if entry.get("status") == "recovered" and isinstance(warnings, list):
        message = " ".join(map(str, warnings))
    events = _events(str(entry.get("status", "failed" if message else "ok")), str(message), where)
    return Result(Source(scan_id, Path(image)), _findings(entry, where), events)


def _findings(entry: dict[str, Any], where: str) -> Findings:
    try:
        boxes = np.array(entry["box"], np.float64)
        scores = np.array(entry["score" if "score" in entry else "label_scores"], np.float64)
        labels = np.array(entry.get("label", np.zeros(scores.shape)), np.float64)
    except KeyError as error:
        raise LungdetError(f"{where} has no {error}. Predictions need 'box' and 'label_scores'.") from error
    except (TypeError, ValueError) as error:
        raise LungdetError(f"{where}: 'box', 'label' and 'label_scores' must be lists of numbers ({error}).") from error
    if not (boxes.size or scores.size):
        return Findings.of()
    if scores.ndim != 1 or boxes.shape != (len(scores), 6) or labels.shape != scores.shape:
        raise LungdetError(f"{where}: each box needs six numbers (centre and size), one label and one score.")
    if not all(np.isfinite(values).all() for values in (boxes, scores, labels)):
        raise LungdetError(
            f"{where} holds a value that is not a finite number. Detect again, or remove that box and set the "
            "entry's status to 'degenerate'."
        )
    if (boxes[:, 3:] < 0).any():
        raise LungdetError(f"{where} has a box of negative size. A box is centre and size in mm, not two corners.")
    return _best_first(Findings.of(boxes, labels, scores))


def _read_statuses(path: Path) -> dict[str, Result] | None:
    """None where there is no such table: a plain list of scan ids may bear the same name."""
    if not path.is_file() or not re.search(r"\bstatus\b", read_text(path), re.I):
        return None
    table = read_table(path, ["scan_id", "status"], optional=["error"], aliases={"scan_id": ID_HEADINGS})
    logger.info("Taking the scans' statuses from %s", path)
    errors = table.cells.get("error", [""] * len(table))
    rows = zip(map(from_text, table.text("scan_id")), table.text("status"), errors, table.lines, strict=True)
    return {
        name: Result(Source(name, Path(name)), events=_events(status, from_text(error), f"{path}, line {line}"))
        for name, status, error, line in rows
    }


def _events(status: str, message: str, where: str) -> tuple[Event, ...]:
    status = status.strip().lower()
    if status not in get_args(Status):
        raise LungdetError(f"{where}: the status is '{status}'. It must be one of {', '.join(get_args(Status))}.")
    if status == "ok":
        return ()
    return (Event("reported", message or f"The predictions list this scan as {status}.", cast(Status, status)),)


def _best_first(marks: Findings) -> Findings:
    return marks[np.argsort(-marks.scores, kind="stable")]
