"""Gives each finding of a result its measurement, or the reason why it has none."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lungdet.errors import LungdetError, describe
from lungdet.labels.words import meaning, words
from lungdet.measurement.location import sides, slice_numbers
from lungdet.measurement.sizes import measure_outline
from lungdet.records import Case, Event, Findings, Measurement, PackedOutline, Result, Scan

MOST_WITHOUT_THRESHOLD = 20  # outlines in a scan, where every detection counts as a finding
FAILED = "measurement_failed"

_OFF = "Not measured: measurement is off."
_OTHER_ORGAN = re.compile(
    r"(liver|hepat|kidney|renal|adrenal|thyroid|breast|pancrea|spleen|splen|lymph|brain|colon|prostat|bone|osse|skin)"
    r"[a-z]*|ribs?"
)


@dataclass(frozen=True)
class FindingMeasurer:
    """`measurer` is a `Measurer`, or anything with its `measure`. Without one, a finding gets its side and slice."""

    measurer: Any = None
    in_chest: bool = True  # only a human chest shows the side

    def __post_init__(self) -> None:
        if self.measurer is not None and not callable(getattr(self.measurer, "measure", None)):
            raise LungdetError(
                f"measurer is a {type(self.measurer).__name__}. Give an object with a method measure(scan, boxes, "
                "is_point) that returns a lungdet.Measurement for each box, or null."
            )

    def detected(self, result: Result, scan: Scan, classes: Sequence[str], threshold: float | None) -> Result:
        """Measure the detections at or over `threshold`. Without one, all are findings, and the best are outlined."""
        count = count_findings(result.findings, threshold)
        most = MOST_WITHOUT_THRESHOLD if threshold is None else count
        return self._measured(result, scan, Case(result.source, result.findings[:count]), classes, most)

    def annotated(self, case: Case, scan: Scan, classes: Sequence[str]) -> Result:
        """Measure a user's own nodules. A point's box takes the measured diameter, or has no size."""
        result = self._measured(Result(case.source, case.nodules, scan.events), scan, case, classes, len(case.nodules))
        boxes = case.nodules.boxes.copy()
        for index in case.unsized:
            boxes[index, 3:] = result.measurements[index].diameter_mm or 0
        return replace(result, findings=replace(case.nodules, boxes=boxes))

    def at(self, scan: Scan, box: np.ndarray) -> Measurement:
        """The sizes of whatever is at one box, without side and slice."""
        (measurement,) = self.measurer.measure(scan, box[None])
        return _checked(measurement)

    def _measured(self, result: Result, scan: Scan, case: Case, classes: Sequence[str], most: int) -> Result:
        if not len(case.nodules):
            return result
        if not result.usable:
            return replace(result, measurements=unmeasured(len(case.nodules), f"The scan is {result.status}."))
        reasons = [self._why_not(index, label, classes, most) for index, label in enumerate(case.nodules.labels)]
        measurements, events = [Measurement(note=reason) for reason in reasons], []
        try:
            rows = [row for row, reason in enumerate(reasons) if not reason]
            for row, measurement in zip(rows, self._sizes(scan, case, rows), strict=True):
                measurements[row] = _checked(measurement)
        except Exception as error:  # the findings stay, whatever happens to their measurements
            cause = describe(error)
            events.append(_failure(result, cause))
            measurements = [Measurement(note=reason or f"Not measured: {cause}") for reason in reasons]
        try:
            measurements = _located(measurements, case, scan, self.in_chest)
        except Exception as error:
            events.append(_failure(result, describe(error)))
        return replace(result, events=(*result.events, *events), measurements=tuple(measurements))

    def _why_not(self, index: int, label: int, classes: Sequence[str], most: int) -> str | None:
        if self.measurer is None:
            return _OFF
        name = classes[label] if 0 <= label < len(classes) else "nodule"
        if getattr(self.measurer, "lung_nodules_only", False) and not is_lung_nodule(name):
            return f"Not measured: its class is '{name}'. If that is a lung nodule, give --measurement shipped."
        if index >= most:
            return f"Not measured: without a threshold only the best {most} findings are. Give --threshold."
        return None

    def _sizes(self, scan: Scan, case: Case, rows: list[int]) -> list[Measurement]:
        """An outline that the user drew is measured as it is."""
        drawn = {row: outline for row in rows if (outline := case.outline(row)) is not None}
        boxed = [row for row in rows if row not in drawn]
        points = {"is_point": np.isin(boxed, case.unsized)} if case.unsized else {}
        found = list(self.measurer.measure(scan, case.nodules.boxes[boxed], **points)) if boxed else []
        if len(found) != len(boxed) or not all(isinstance(one, Measurement) for one in found):
            raise LungdetError("the measurer must return one lungdet.Measurement for each box.")
        by_row = dict(zip(boxed, found, strict=True))
        for row, outline in drawn.items():
            by_row[row] = measure_outline(scan, outline, getattr(self.measurer, "rule", None))
        return [by_row[row] for row in rows]


def count_findings(detections: Findings, threshold: float | None) -> int:
    """How many detections are at or over `threshold`. Without one, all are."""
    if threshold is None:
        return len(detections)
    return int((detections.scores >= threshold).sum())


def unmeasured(count: int, note: str = _OFF) -> tuple[Measurement, ...]:
    """`count` empty measurements, whose note says why."""
    return (Measurement(note=note),) * count


def is_lung_nodule(class_name: str) -> bool:
    """Whether a class is named as a lung nodule or a kind of one, or has a name that says nothing, such as "0"."""
    own = words(class_name)
    is_elsewhere = any(map(_OTHER_ORGAN.fullmatch, own)) and not {"lung", "pulmonary"} & set(own)
    return meaning(class_name) in ("nodule", "generic") and not is_elsewhere


def _checked(measurement: Measurement) -> Measurement:
    """With plain numbers and a packed outline, so that it is small, and the same once the journal has stored it."""
    values = {name: getattr(measurement, name) for name in measurement.columns()}
    values = {name: value.item() if hasattr(value, "item") else value for name, value in values.items()}
    arrays = {name: getattr(measurement, name) for name in ("long_axis_points_mm", "short_axis_points_mm")}
    axes: dict[str, Any] = {name: np.asarray(axis, np.float64) for name, axis in arrays.items() if axis is not None}
    numbers: list[Any] = [value for value in values.values() if isinstance(value, float)] + [*axes.values()]
    if (outline := measurement.outline) is not None:
        numbers += [outline.fraction, outline.affine]
    if not all(np.isfinite(number).all() for number in numbers):
        return Measurement(note="Not measured: the measurer gave NaN or infinity.")
    if outline is not None:
        values["outline"] = PackedOutline(outline.fraction, outline.affine)
    return replace(measurement, **values, **axes)


def _located(measurements: Sequence[Measurement], case: Case, scan: Scan, in_chest: bool) -> list[Measurement]:
    centres, located = case.nodules.centres, []
    found = sides(scan, centres) if in_chest else [None] * len(centres)
    for one, side, number in zip(measurements, found, slice_numbers(case.source, scan, centres), strict=True):
        note = one.note or ""
        if in_chest and not side:
            note += " The scan does not show which side this is."
        located.append(replace(one, side=side, slice=number, note=note.strip() or None))
    return located


def _failure(result: Result, cause: str) -> Event:
    return Event(FAILED, f"{result.source.scan_id} has findings that could not be measured: {cause}")
