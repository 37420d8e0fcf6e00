"""Labels from a spreadsheet with one row a nodule, LUNA16's annotations.csv among them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.tables import Table, read_table
from lungdet.records import Findings, Source
from lungdet.scans.reading import open_scan
from lungdet.scans.series import read_frames

UNMEASURED_DIAMETER_MM = 10.0  # what LUNA16 means by a negative diameter

NAME_COLUMNS = ("seriesuid", "file", "folder", "patient")  # the first that is present names the scan
WORLD_COLUMNS = ("coordX", "coordY", "coordZ")
PIXEL_COLUMNS = ("column", "row", "slice")
ALIASES = {
    "seriesuid": ["SeriesInstanceUID", "series_id", "scan_id", "uid", "scan"],
    "file": ["filename", "path", "file_path"],
    "folder": ["directory"],
    "patient": ["PatientID"],
    "coordX": ["x", "x_mm", "coordX_mm"],
    "coordY": ["y", "y_mm", "coordY_mm"],
    "coordZ": ["z", "z_mm", "coordZ_mm"],
    "column": ["col"],
    "slice": ["slice_number", "slice_no", "InstanceNumber"],
    "diameter_mm": ["diameter", "size_mm"],
}


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a spreadsheet that bear one name. A row with nothing but the name says that there is no nodule."""

    where: str  # the file and lines
    quotable: bool  # whether a message may repeat the name, if it matches no scan
    patient: str
    findings: Findings  # where `in_pixels`, the centres are column, row and slice number
    in_pixels: bool

    def placed_in(self, source: Source) -> Findings:
        if not (self.in_pixels and len(self.findings)):
            return self.findings
        place = _place_in_series if source.files else _place_in_volume
        boxes = np.hstack([place(self.findings.centres, source), self.findings.boxes[:, 3:]])
        return Findings.of(boxes, self.findings.labels)


def read_annotations(path: Path) -> dict[str, Findings]:
    """Rows in LUNA16's form by seriesuid, for which no scan is needed."""
    table = read_table(path, ["seriesuid", *WORLD_COLUMNS, "diameter_mm"], optional=["label"], aliases=ALIASES)
    return {name: rows.findings for name, rows in _group(table, "seriesuid", WORLD_COLUMNS).items()}


def read_rows(path: Path) -> dict[str, Rows]:
    """Rows in any form, by the name that they give their scan."""
    optional = [*NAME_COLUMNS, *WORLD_COLUMNS, *PIXEL_COLUMNS, "label"]
    table = read_table(path, ["diameter_mm"], optional=optional, aliases=ALIASES)
    name_column = next((column for column in NAME_COLUMNS if column in table), None)
    place_columns = next((set_ for set_ in (WORLD_COLUMNS, PIXEL_COLUMNS) if all(c in table for c in set_)), None)
    if name_column is None:
        raise LungdetError(f"{path} has no column that names the scan. Add one of: {', '.join(NAME_COLUMNS)}.")
    if place_columns is None:
        raise LungdetError(
            f"{path} does not say where the nodules are. It needs the columns coordX, coordY and coordZ "
            "(LPS millimetres), or slice, row and column (pixels)."
        )
    return _group(table, name_column, place_columns)


def _group(table: Table, name_column: str, place_columns: Sequence[str]) -> dict[str, Rows]:
    columns = [*place_columns, "diameter_mm"]
    filled = np.array([any(cells) for cells in zip(*(table.cells[column] for column in columns), strict=True)], bool)
    nodules = table.take(np.flatnonzero(filled).tolist())
    boxes, labels = np.zeros((len(table), 6)), np.zeros(len(table))
    boxes[filled, :3] = np.column_stack([nodules.numbers(column) for column in place_columns])
    diameters = nodules.numbers("diameter_mm")
    boxes[filled, 3:] = np.where(diameters < 0, UNMEASURED_DIAMETER_MM, diameters)[:, None]
    if "label" in table:
        labels[filled] = nodules.numbers("label")
        if len(wrong := np.flatnonzero((labels < 0) | (labels >= 2**31) | (labels % 1 != 0))):
            raise table.error(wrong[0], "label is not a class number. Count the classes from 0.")
    by_name = defaultdict(list)
    for row, name in enumerate(table.text(name_column)):
        by_name[name].append(row)
    everything = Findings.of(boxes, labels)
    return {
        name: Rows(
            f"{table.path}, line {', '.join(str(table.lines[row]) for row in rows)}",
            name_column in ("seriesuid", "file"),
            table.cells["patient"][rows[0]] if "patient" in table else "",
            everything[np.array(rows)[filled[rows]]],
            place_columns == PIXEL_COLUMNS,
        )
        for name, rows in by_name.items()
    }


def _place_in_volume(pixels: np.ndarray, source: Source) -> np.ndarray:
    return open_scan(source).grid.to_world(pixels)


def _place_in_series(pixels: np.ndarray, source: Source) -> np.ndarray:
    frames = read_frames(source)
    points = []
    for column, row, number in pixels:
        named = {frame.position: frame for frame in frames if frame.number == number}
        if len(named) != 1:
            raise LungdetError(
                f"{len(named)} slices of {source.path} have the Instance Number {number:g}. "
                "Correct the row, or give its place in millimetres."
            )
        (frame,) = named.values()
        points.append(
            frame.position + np.multiply((column, row), frame.spacing) @ np.reshape(frame.orientation, (2, 3))
        )
    return np.array(points)
