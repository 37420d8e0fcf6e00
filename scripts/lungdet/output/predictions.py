"""Reading result files back, ours or any other tool's: LUNA16's CSV and the model zoo's JSON."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, cast, get_args

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels import text
from lungdet.labels.tables.columns import ALIASES
from lungdet.labels.tables.reading import TITLE_LINES, from_text, plain, read_table
from lungdet.labels.tables.workbooks import read_sheets
from lungdet.output.results import FORMAT_VERSION, MARK_COLUMNS
from lungdet.records import Event, Findings, Result, Source, Status
from lungdet.scans.formats import stem

logger = logging.getLogger(__name__)

FORMS = f"a table (CSV or .xlsx) with the columns {', '.join(MARK_COLUMNS)}, or JSON as in detections.json"
SCORE_HEADINGS = ("score", "prob", "confidence", "Nodule")  # the last is LNDb's
ID_HEADINGS = ("scan_id", "id", "seriesuid", "seriesuids", *ALIASES["seriesuid"])
_FIRST_CELL = re.compile(r'^[ \t]*+(?:"(.*?)"|(?!# |sep=|```)([^,;\t\n]*))', re.M)  # of a line that is no remark


@dataclass(frozen=True)
class Predictions:
    """The content of one result file, with each scan's detections in order of score."""

    results: list[Result]
    complete: bool  # whether scans without a detection are named too, which LUNA16's CSV alone cannot do
    assumed: frozenset[str] = frozenset()  # the scans that only the scans.csv of another file names


def read_predictions(path: Path) -> Predictions:
    """The detections in `path`, with the statuses and warnings of a scans.csv beside it."""
    kind = text.kind_of(path)
    if kind not in (text.JSON, text.TEXT, text.WORKBOOK):
        raise LungdetError(f"{path} is {kind}. Predictions are {FORMS}.")
    is_json = kind == text.JSON or (kind == text.TEXT and path.suffix.lower() == ".json")
    results = _read_json(path) if is_json else _read_csv(path)
    listed = _read_statuses(path.with_name("scans.csv"))
    if listed is None:
        return Predictions(list(results.values()), complete=is_json)

    if is_json:  # it names its scans itself, and the table may be that of a later run with another output_filename
        listed = {scan_id: row for scan_id, row in listed.items() if scan_id in results}
    foreign = results.keys() - listed.keys()
    is_borrowed = path.name not in ("detections.csv", "findings.csv") and path.with_name("detections.csv").exists()
    assumed = frozenset(scan_id for scan_id in listed if is_borrowed and scan_id not in results)
    for scan_id, row in listed.items():
        own = results.setdefault(scan_id, row)
        if own.status != row.status or not own.events:  # the worse status holds
            new = [event for event in row.events if event.status != "ok" or not own.warnings]
            results[scan_id] = replace(own, events=(*own.events, *new))
    return Predictions(list(results.values()), complete=is_json or not foreign, assumed=assumed)


def read_scan_ids(path: Path) -> list[str]:
    """One id a line, or the id column of a table such as scans.csv. A repeated id counts once."""
    kind = text.kind_of(path)
    if kind == text.WORKBOOK:
        rows = [row for sheet in read_sheets(path).values() for _, row in sheet]
        ids = [next((cell.strip() for cell in row if cell.strip()), "") for row in rows]
        top = [cell for row in rows[:TITLE_LINES] for cell in row]
    elif kind == text.TEXT:
        text.require_short_lines(path)
        content = text.read_text(path)
        ids = [(quoted or bare).strip() for quoted, bare in _FIRST_CELL.findall(content)]
        top = re.split(r"[,;|\t\n]", "\n".join(content.split("\n", TITLE_LINES)[:TITLE_LINES]))
    else:
        raise LungdetError(f"{path} is {kind}. Give a text file with one scan id a line, or a table with a scan_id.")
    if {plain(heading) for heading in ID_HEADINGS}.intersection(map(plain, top)):
        ids = read_table(path, ["scan_id"], aliases={"scan_id": ID_HEADINGS}).text("scan_id")
    if not any(ids):
        raise LungdetError(f"{path} names no scan. Write one scan id a line.")
    return list(dict.fromkeys(from_text(scan_id) for scan_id in ids if scan_id))


def _read_csv(path: Path) -> dict[str, Result]:
    aliases = {**ALIASES, "probability": SCORE_HEADINGS}
    table = read_table(path, MARK_COLUMNS, optional=["status"], aliases=aliases, text_columns=["seriesuid"])
    rows: dict[str, list[int]] = {from_text(name): [] for name in dict.fromkeys(table.text("seriesuid"))}
    broken = {}
    if "status" in table:
        for name, status in zip(table.text("seriesuid"), map(str.lower, table.cells["status"]), strict=True):
            if status in ("degenerate", "failed"):
                broken[from_text(name)] = _events(status, "", [], str(path))
    # A row with nothing but a name is a scan without detections, as in findings.csv.
    filled = zip(*(table.cells[column] for column in MARK_COLUMNS[1:]), strict=True)
    table = table.take([row for row, cells in enumerate(filled) if any(cells)])
    *centre, scores = (table.numbers(column) for column in MARK_COLUMNS[1:])
    detections = Findings.of(np.column_stack([*centre, np.zeros((len(table), 3))]), scores=scores)
    for row, scan_id in enumerate(map(from_text, table.text("seriesuid"))):
        rows[scan_id].append(row)
    return {
        name: Result(Source(name, Path(name)), _best_first(detections[np.array(own, int)]), broken.get(name, ()))
        for name, own in rows.items()
    }


def _read_json(path: Path) -> dict[str, Result]:
    entries = text.read_json(path)
    if isinstance(entries, dict):
        entries = entries.get("validation")  # as MONAI's detection tutorial writes it
    if not isinstance(entries, list):
        raise LungdetError(f"{path} is JSON, but not a list with one entry per scan. Predictions are {FORMS}.")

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
    if not isinstance(warnings, list):
        warnings = [warnings]
    error = str(entry.get("error") or "")
    status = str(entry.get("status", "failed" if error else "ok"))
    events = _events(status, error, list(map(str, warnings)), where)
    return Result(Source(scan_id, Path(image)), _findings(entry, where), events)


def _findings(entry: dict[str, Any], where: str) -> Findings:
    try:
        boxes = np.array(entry["box"], np.float64)
        scores = np.array(entry["score" if "score" in entry else "label_scores"], np.float64)
        labels = np.array(entry.get("label", np.zeros(scores.shape)), np.float64)
    except KeyError as error:
        raise LungdetError(f"{where} has no {error}. Predictions need 'box' and 'label_scores'.") from error
    except (TypeError, ValueError, OverflowError) as error:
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
    if not path.is_file() or not re.search(r"\bstatus\b", text.decode(text.first_bytes(path)), re.I):
        return None
    table = read_table(path, ["scan_id", "status"], optional=["error", "warnings"], aliases={"scan_id": ID_HEADINGS})
    logger.info("Taking the scans' statuses from %s", path)
    blank = [""] * len(table)
    errors, warnings = table.cells.get("error", blank), table.cells.get("warnings", blank)
    results = {}
    for row, (name, status) in enumerate(zip(map(from_text, table.text("scan_id")), table.text("status"), strict=True)):
        error, warning = from_text(errors[row]), from_text(warnings[row])
        events = _events(status, error, [warning] if warning else [], f"{path}, line {table.lines[row]}")
        results[name] = Result(Source(name, Path(name)), events=events)
    return results


def _events(status: str, error: str, warnings: list[str], where: str) -> tuple[Event, ...]:
    status = status.strip().lower()
    if status not in get_args(Status):
        raise LungdetError(f"{where}: the status is '{status}'. It must be one of {', '.join(get_args(Status))}.")
    events = [Event("reported", warning, "recovered" if status == "recovered" else "ok") for warning in warnings]
    if status != "ok" and not (status == "recovered" and events):
        events.append(Event("reported", error or f"The predictions list this scan as {status}.", cast(Status, status)))
    return tuple(events)


def _best_first(detections: Findings) -> Findings:
    return detections[np.argsort(-detections.scores, kind="stable")]
