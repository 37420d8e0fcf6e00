"""Carrying a reviewer's work into the measured table: the findings' numbers, corrected cells, and other columns."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lungdet.labels.review import NO, YES
from lungdet.labels.tables.reading import plain
from lungdet.labels.visits import NUMBERED
from lungdet.measurement.density import GROUND_GLASS, PART_SOLID, SOLID
from lungdet.records import Case, Cells, Measurement, Result, Review, Source
from lungdet.row_keys import CELL_CHECK_LENGTH, cell_check, row_key

log = logging.getLogger(__name__)

_OURS = {plain(name): name for name in Result(Source("", Path())).rows()[0]}
_OTHER_TYPE_NAMES = dict.fromkeys(("ggo", "ggn", "nonsolid"), GROUND_GLASS) | {"semisolid": PART_SOLID}
_CHOICES: dict[str, dict[str, Any]] = {
    "side": {"left": "left", "right": "right"},
    "type": {plain(kind): kind for kind in (SOLID, PART_SOLID, GROUND_GLASS)} | _OTHER_TYPE_NAMES,
    "calcified": dict.fromkeys(YES, True) | dict.fromkeys(NO, False),
}
_HIGHEST_NUMBER = 30_000  # so that a mask can hold it, and those of added nodules


def with_review(result: Result, case: Case) -> Result:
    """`result` holds the measurements of `case`. Nothing that the reviewer typed is lost."""
    if (review := case.review) is None:
        return result
    is_safe = case.source.original is None or review.is_blind
    if not is_safe and any(_own_cells([row]) or _cell(row, "note") for row in review.rows):
        log.warning("%s: the review's notes and own columns are not copied, as it has real names.", case.source.scan_id)
    # With its verdicts the table serves as labels, but it has no row for an unsure finding.
    verdict: dict[str, str] = {}
    if result.usable and not len(case.excluded):
        verdict["verdict"] = "accept"
    if not result.measurements:
        typed = _own_cells(review.rows) | _other_info(review.rows, case.source)
        if notes := _joined(_cell(row, "note") for row in review.rows if not _cell(row, "finding")):
            typed["reviewed_note"] = notes
        if is_safe:
            verdict |= typed
        return replace(result, reviewed_cells=(verdict,))

    measurements, cells = [], []
    for measurement, rows in zip(result.measurements, review.of_nodules, strict=True):
        corrections, texts = _corrections(rows, measurement)
        measured = measurement.values()
        key = {"row_key": row_key(case.source.scan_id, measured)}  # so that the corrections still show as such
        replaced = {f"measured_{name}": measured[name] for name in corrections}
        typed = _own_cells(rows) | _other_info(rows, case.source) | texts
        cells.append(verdict | key | (typed if is_safe else {}) | replaced)
        measurements.append(replace(measurement, **corrections))
    numbers = _numbers(review)
    return replace(result, measurements=tuple(measurements), reviewed_numbers=numbers, reviewed_cells=tuple(cells))


def _numbers(review: Review) -> tuple[int, ...]:
    """An added nodule gets a number that the scan has not had, and so does a copy of another's row."""
    unused = itertools.count(max(map(_number, review.rows), default=0) + 1)
    numbers: list[int] = []
    for rows in review.of_nodules:
        free = [number for number in map(_number, rows) if number and number not in numbers]
        numbers.append(free[0] if free else next(unused))
    return tuple(numbers)


def _number(row: Cells) -> int:
    text = _cell(row, "finding").removesuffix(".0")
    return int(text) if text.isdecimal() and int(text) <= _HIGHEST_NUMBER else 0


def _corrections(rows: Sequence[Cells], measurement: Measurement) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that take the place of ours, and the cells that are kept beside ours as `reviewed_<column>`."""
    corrections, beside = {}, {}
    for place, (name, measured) in enumerate(measurement.values().items()):
        changed = [row for row in rows if _cell(row, name) and not _is_as_written(row, name, place)]
        values = {_value(name, _cell(row, name)) for row in changed}
        if None not in values and values <= {measured}:  # nothing differs from ours
            continue
        # Without its row_key, a number in a finding's row may be our own earlier one, or come from a copied row.
        is_certain = name in _CHOICES or all(_cell(row, "row_key") or not _cell(row, "box_mm") for row in changed)
        if len(values) == 1 and None not in values and is_certain:
            corrections[name] = values.pop()
        else:
            beside[f"reviewed_{name}"] = _joined(_cell(row, name) for row in changed)
    if notes := _joined(note for row in rows if (note := _cell(row, "note")) != measurement.note):
        beside["reviewed_note"] = notes
    if len(rows) > 1 or not all(map(_number, rows)):
        beside["reviewed_finding"] = _joined(_cell(row, "finding") for row in rows)
    return corrections, {name: text for name, text in beside.items() if text}


def _is_as_written(row: Cells, name: str, place: int) -> bool:
    checks = _cell(row, "row_key").partition("-")[2]
    value = _value(name, _cell(row, name))
    return value is not None and checks[CELL_CHECK_LENGTH * place :].startswith(cell_check(value))


def _value(name: str, text: str) -> Any:
    """None if the column cannot hold it."""
    if name in _CHOICES:
        return _CHOICES[name].get(plain(text))
    try:
        number = float(text.removesuffix("mm").replace(",", "."))
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return int(number) if name == "slice" else number


def _own_cells(rows: Sequence[Cells]) -> dict[str, str]:
    headings = dict.fromkeys(heading for row in rows for heading in row if plain(heading) not in _OURS)
    return {heading: _joined(row.get(heading, "") for row in rows) for heading in headings}


def _other_info(rows: Sequence[Cells], source: Source) -> dict[str, str]:
    """What the review says about the patient and the date, where this run says otherwise."""
    if source.original:  # with pseudonyms neither may be shown
        return {}
    cells = {}
    for name in ("patient", "date"):
        text = _joined(_cell(row, name) for row in rows)
        if text not in ("", getattr(source.info, name)) and not NUMBERED.fullmatch(text):
            cells[f"reviewed_{name}"] = text
    return cells


def _cell(row: Cells, name: str) -> str:
    return next((text for heading, text in row.items() if _OURS.get(plain(heading)) == name), "")


def _joined(texts: Iterable[str]) -> str:
    return " | ".join(dict.fromkeys(filter(None, texts)))
