"""All that the page asks for: the worklist, a scan's findings, slices and outlines, and saving a change."""

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from lungdet.anatomy.reading import read_scan
from lungdet.detector.cpu.memory import release_freed_memory
from lungdet.labels.common import cube
from lungdet.output.journal import restored_measurement
from lungdet.records import Case, Findings, Outline, Result
from lungdet.review import changes
from lungdet.review.locating import Locator
from lungdet.review.reviewed import Reviewed
from lungdet.review.run import Run
from lungdet.review.sheet import Row, is_added, position, row_ids
from lungdet.review.stack import Stack
from lungdet.settings import Settings

if TYPE_CHECKING:
    from lungdet.measurement.findings import FindingMeasurer

_OPEN_SCANS = 3  # a visit, the one before it, and one in another tab
_OF_THE_SCAN = (
    "scan_id",
    "status",
    "warnings",
    "scan_name",
    "patient",
    "day",
    "date",
    "series_number",
    "slice_mm",
    "kernel",
)
_SAME_PLACE_MM = 0.1
_CLICK_MM = 3.0  # how far beside its nodule a click may be


class Desk:
    """Its methods may be called from several threads. A scan is known by its index in scans.csv."""

    def __init__(self, settings: Settings) -> None:
        assert settings.review_dir is not None
        self.run, self._settings = Run(settings.review_dir), settings
        self._locator = Locator(self.run.folder, settings.input, settings.pseudonyms)
        self._reviewed = Reviewed(self.run, settings.annotations)
        self._classes = self.run.about.get("settings", {}).get("classes") or ["nodule"]
        self._stacks: dict[int, Stack] = {}  # the least recently used first
        self._reading, self._measuring = threading.Lock(), threading.Lock()
        self.earlier = lru_cache(_OPEN_SCANS)(self.run.earlier)
        self._measured = lru_cache(256)(self._measure)

    def worklist(self) -> dict[str, Any]:
        """Every scan, without its findings."""
        rows = self._reviewed.all_rows([scan["scan_id"] for scan in self.run.scans])
        scans = [self._summary(index, own) for index, own in enumerate(rows)]
        return {
            "scans": scans,
            "classes": self._classes,
            "strays": self._reviewed.strays,
            "own_columns": self._reviewed.own_columns,
        }

    def scan(self, index: int) -> dict[str, Any]:
        """Its rows as they are saved. This needs no scan file."""
        scan, earlier = self.run.scans[index], self.earlier(index)
        rows = self._reviewed.rows(scan["scan_id"])
        return self._summary(index, rows) | {
            "error": scan["error"],
            "warnings": scan["warnings"],
            "places": [
                {"kind": event["kind"].replace("_", " "), "point": event["details"]["centre_mm"]}
                for event in self.run.journal_entry(index).get("events", ())
                if "centre_mm" in event["details"]
            ],
            "visit": self.run.visits.get(scan["scan_id"]),
            "growth": self.run.growth.get(scan["scan_id"], []),
            "earlier": earlier and earlier.index,
            "rows": [
                {"id": name, "point": position(row), "added": is_added(row), "cells": row}
                for name, row in zip(row_ids(rows), rows, strict=True)
            ],
        }

    def stack(self, index: int) -> Stack:
        """Raises if the scan cannot be found or read."""
        with self._reading:
            if index not in self._stacks:
                while len(self._stacks) >= _OPEN_SCANS:
                    del self._stacks[next(iter(self._stacks))]
                release_freed_memory()
                scan = self.run.scans[index]
                source = self._locator.source(scan["scan_id"], scan["path"], self.run.journal_entry(index))
                self._stacks[index] = Stack(source, read_scan(source))
            self._stacks[index] = self._stacks.pop(index)
            return self._stacks[index]

    def outlines(self, index: int) -> dict[str, list[dict[int, str]]]:
        """The contours of each row that has an outline, by its id."""
        rows, stack = self._reviewed.rows(self.run.scans[index]["scan_id"]), self.stack(index)
        entry, found = self.run.journal_entry(index), {}
        for name, row in zip(row_ids(rows), rows, strict=True):
            if point := position(row):
                outline = (
                    self._measured(index, *point).measurements[0].outline if is_added(row) else _stored(entry, point)
                )
                if outline is not None:
                    found[name] = stack.contours(outline)
        return found

    def change(self, index: int, change: Mapping[str, Any]) -> dict[str, Any]:
        """Save one change. Returns the scan as it is now, and the change that undoes this one."""
        scan_id, kind = self.run.scans[index]["scan_id"], change["kind"]
        added = self._clicked(index, change) if kind == "add" else {}
        with self._reviewed.editing(scan_id) as rows:
            if kind == "set":
                undo = changes.set_cell(rows, change, is_usable=self.run.is_usable(index))
            elif kind == "remove":
                undo = changes.remove_row(rows, change)
            else:
                cells = added or {str(name): str(text) for name, text in change["cells"].items()}
                undo = changes.add_row(rows, cells | {name: rows[0].get(name, "") for name in _OF_THE_SCAN})
        return {"scan": self.scan(index), "undo": undo}

    def warm_up(self) -> None:
        """Load the measurer, whose imports take seconds, before the first click needs it."""
        with self._measuring:
            self._measurer  # noqa: B018

    def _summary(self, index: int, rows: Sequence[Row]) -> dict[str, Any]:
        scan, placed = self.run.scans[index], [row for row in rows if position(row)]
        verdicts = [row["verdict"] or ("accept" if is_added(row) else "") for row in placed]
        if not self.run.is_usable(index):
            state = "unusable"
        elif all(verdicts) and (placed or any(row["verdict"] == "accept" for row in rows)):
            state = "done" if {"accept", "unsure"} & set(verdicts) else "clear"
        else:
            state = "begun" if any(verdicts) else "waiting"
        return {
            "index": index,
            "name": next((row["scan_name"] for row in rows if row.get("scan_name")), scan["scan_id"]),
            **{name: scan[name] for name in ("status", "patient", "day")},
            "has_warnings": bool(scan["warnings"]),
            "state": state,
            "findings": len(placed),
            "judged": sum(map(bool, verdicts)),
        }

    def _clicked(self, index: int, change: Mapping[str, Any]) -> Row:
        """The row of a missed nodule. A label's place is its centre, wherever in it the click was."""
        stack, point = self.stack(index), np.array(change["point"], float).reshape(3)
        if change.get("slab"):
            point = stack.brightest(point, range(3)[change["axis"]], float(change["slab"]))
        voxel = np.linalg.solve(stack.scan.affine, [*point, 1])[:3]
        if not ((voxel >= -0.5) & (voxel <= np.array(stack.scan.hu.shape) - 0.5)).all():
            raise changes.RefusedError("That point is outside the scan.")
        result = self._measured(index, *point.round(2).tolist())
        if (outline := result.measurements[0].outline) is not None:
            from lungdet.measurement.crops import centre_and_length

            centre = centre_and_length(outline)[0].round(2).tolist()
            centred = self._measured(index, *centre)
            diameter_mm = centred.measurements[0].diameter_mm
            if diameter_mm and math.dist(centre, point) <= diameter_mm / 2 + _CLICK_MM:  # or it is something else
                result = centred
        cells = result.rows()[0] | {"finding": None, "score": None, "box_mm": None, "verdict": "accept"}
        return {name: "" if value is None else str(value) for name, value in cells.items()}

    def _measure(self, index: int, *point: float) -> Result:
        stack = self.stack(index)
        source = replace(stack.source, scan_id=self.run.scans[index]["scan_id"])
        scan = replace(stack.scan, events=tuple(event for event in stack.scan.events if not event.is_error))
        with self._measuring:
            return self._measurer.annotated(Case(source, Findings.of([cube(point)]), unsized=(0,)), scan, ())

    @cached_property
    def _measurer(self) -> "FindingMeasurer":
        from lungdet.pipeline.measuring import finding_measurer, make_measurer

        domain = (self.run.about.get("plan") or {}).get("domain", "lung_nodules")
        return finding_measurer(make_measurer(self._settings.measurement, "cpu"), domain)


def _stored(entry: Mapping[str, Any], point: Sequence[float]) -> Outline | None:
    """The outline that the run drew of the finding at `point`."""
    boxes = entry["findings"]["boxes"] if entry else []
    for box, measurement in zip(boxes, entry.get("measurements", ()), strict=False):
        if math.dist(box[:3], point) < _SAME_PLACE_MM:
            return restored_measurement(measurement).outline
    return None
