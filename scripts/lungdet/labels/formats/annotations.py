"""Labels from a table with one row a nodule: LUNA16's, LUNA25's, LNDb's, Slicer's control points, or a user's own."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import ball_diameter, from_corners
from lungdet.labels import common, review
from lungdet.labels.common import Annotation, Content, LabelOptions, Labels, Role, listed
from lungdet.labels.formats.dicom_files import place_pixels
from lungdet.labels.review import NO, VERDICTS, YES
from lungdet.labels.tables import columns
from lungdet.labels.tables.reading import plain, read_table
from lungdet.labels.tables.table import Table
from lungdet.labels.visits import NUMBERED
from lungdet.labels.words import meaning
from lungdet.records import Source
from lungdet.scans.reading import open_scan
from lungdet.scans.series import read_frames

logger = logging.getLogger(__name__)

_OF_A_NODULE = re.compile(r"[1-9]\d*|left|right|[lr]|\w*solid|groundglass|gg[on]")
_ROLE_COLUMNS = ("verdict", "status", "defined", "rejected", "visible", "is_nodule", "Nodule")
_SIZE_HEADING = re.compile(r"diam|dia$|radius|volume|(?<!pixel)(?<!voxel)(?<!file)size")


def open_table(path: Path, options: LabelOptions) -> list[Labels]:
    """The rows, grouped by the name of their scan. A row with nothing but the name says that there is no nodule."""
    table = read_table(
        path,
        [],
        optional=columns.ALL,
        aliases=columns.ALIASES,
        text_columns=columns.TEXT,
        needs=columns.NEEDS,
        whole_rows=True,
    )
    positions = [names for names in columns.POSITIONS if all(name in table for name in names)]
    if not positions:
        raise LungdetError(
            f"{path} is a table, but does not say where the nodules are. It needs the columns coordX, coordY and "
            "coordZ (LPS millimetres), or slice, row and column (pixels). "
            f"Headings that are not known: {listed([repr(h[:40]) for h in table.other_headings if h]) or 'none'}."
        )
    is_review = review.is_review(table)
    if is_review and not len(table):
        raise LungdetError(f"{path} is a review without rows, so it says nothing about any scan. Give the whole file.")
    position = positions[0]
    sizes = [names for names in columns.SIZES if all(name in table for name in names)]
    if is_review:  # a reviewer who adds a row fills in only some of the columns
        table = _with_default_label(table, options)
        nodule_columns = list(position)
    else:  # any position or size makes a row a nodule's, which must then be complete: it is no healthy scan's
        nodule_columns = [name for names in (*positions, *sizes) for name in names]
        sizes = sizes[:1]
    for row in range(len(table)):
        review.verdict(table, row)  # raises for one that is not known
    if not sizes and position != columns.CORNERS:
        _require_nodules_without_size(table, options)
    nodule_cells = zip(*(table.cells[name] for name in nodule_columns), strict=True)
    filled = [row for row, cells in enumerate(nodule_cells) if any(cells)]
    annotations = dict(zip(filled, _annotations(table.take(filled), position, sizes, options), strict=True))

    name_column = next((name for name in columns.NAMES if name in table), None)
    names = table.text(name_column) if name_column else [""] * len(table)
    groups = defaultdict(list)
    for row, name_and_keys in enumerate(zip(names, review.scan_keys(table, names), strict=True)):
        groups[name_and_keys].append(row)
    if name_column is None:
        groups.setdefault(("", ()), [])
    found = []
    for (name, keys), rows in groups.items():
        read = partial(_content, table, rows, annotations, position, options.coordinates)
        where = f"{path}, line {listed([str(table.lines[row]) for row in rows])}" if name_column else ""
        patient = table.cell("patient", rows[0]) if rows else ""
        if is_review and NUMBERED.fullmatch(patient):  # each run gives our numbers anew, so they tell nobody apart
            patient = ""
        labels = Labels(path, read, where, name, name_column in ("seriesuid", "file"), patient=patient, keys=keys)
        if is_review:
            reason = review.why_unreviewed(table, rows, [row for row in rows if row in annotations])
            labels = replace(labels, is_review=True, unreviewed=reason, is_added=review.are_added(table, rows, keys))
        found.append(labels)
    return found


def _with_default_label(table: Table, options: LabelOptions) -> Table:
    if "label" not in table or options.has_classes or not set(table.cells["label"]) <= {"", "0", "0.0"}:
        return table
    return replace(table, cells=table.cells | {"label": ["0"] * len(table)})


def _require_nodules_without_size(table: Table, options: LabelOptions) -> None:
    """A table without sizes may be one of detections or candidates, or have them under an unknown heading."""
    if "probability" in table and "verdict" not in table:
        raise LungdetError(
            f"{table.path} has scores and no sizes, so it holds detections, not labels. Give it as --predictions, or "
            "add a column verdict with accept, reject or unsure for each row."
        )
    if "class" in table and set(table.cells["class"]) <= {"0", "1"} and not options.has_classes:
        raise LungdetError(
            f"{table.path} looks like LUNA16's list of candidates, where class 0 is no nodule. Give annotations.csv, "
            "or rename the column class to verdict."
        )
    unused = [name for names in columns.SIZES for name in names if name in table]
    unused += [heading for heading in table.other_headings if _SIZE_HEADING.search(plain(heading))]
    if unused:
        raise LungdetError(
            f"{table.path} has the column '{unused[0]}', but no size that can be read. Name it diameter_mm or "
            "volume_mm3, give all of width, height and depth, or remove it."
        )


def _annotations(
    table: Table, position: Sequence[str], sizes: Sequence[tuple[str, ...]], options: LabelOptions
) -> list[Annotation]:
    """One for each row, still in the table's own coordinates."""
    values = np.column_stack([table.numbers(name) for name in position])
    measured: np.ndarray
    if position == columns.CORNERS:
        boxes, measured = from_corners(values), np.ones(len(table), bool)
    else:
        sides = np.full((len(table), 3), np.nan)
        for size in sizes:  # each row takes the first that it has
            sides = np.where((sides >= 0).all(axis=1, keepdims=True), sides, _sides(table, size))
        measured = np.asarray((sides >= 0).all(axis=1))  # not NaN either
        boxes = np.hstack([values, np.where(measured[:, None], sides, common.ASSUMED_DIAMETER_MM)])
    names, labels = _classes(table, position, options)
    readers, votes = _readers(table)
    roles: list[Role] = ["nodule"] * len(table)
    if any(column in table for column in _ROLE_COLUMNS):
        roles = [_role(table, row) for row in range(len(table))]
    rows = zip(boxes, measured.tolist(), roles, names, labels, [None] * len(table), readers, votes, strict=True)
    return [Annotation(*row) for row in rows]


def _sides(table: Table, size: tuple[str, ...]) -> np.ndarray:
    values = np.column_stack([table.numbers_or_nan(name) for name in size]) * columns.SIZES[size]
    if size[0].startswith("volume"):
        values = np.where(values > 0, ball_diameter(values), np.nan)
    return values if len(size) == 3 else np.repeat(values.mean(axis=1, keepdims=True), 3, axis=1)


def _classes(
    table: Table, position: Sequence[str], options: LabelOptions
) -> tuple[list[tuple[str, ...]], list[int | None]]:
    """Each row's names and class number."""
    chosen = options.has_classes or options.structures
    candidates = ["label", "class", "type"] if chosen else ["label"]
    column = next((name for name in candidates if name in table), None)
    if column == "label" and "AnnotationID" in table and not chosen:
        logger.info("%s has LUNA25's form, where label is malignancy. --classes benign,malignant uses it.", table.path)
        column = None
    no_numbers: list[int | None] = [None] * len(table)
    if column is None:
        return [()] * len(table), no_numbers
    cells = table.cells[column]
    if position in columns.SLICER:  # the points' names
        return [(cell,) if cell else () for cell in cells], no_numbers
    if any(re.search(r"[^\W\d_eE]", cell) for cell in table.text(column)):
        if not chosen and (unknown := [cell for cell in cells if meaning(cell) == "unknown"]):
            raise table.error(
                cells.index(unknown[0]),
                f"{column} is '{unknown[0]}'. Say which of {listed(sorted(set(cells)))} are nodules with --structures, "
                "or name them all with --classes.",
            )
        return [(cell,) for cell in cells], no_numbers
    numbers = table.numbers(column)
    if len(wrong := np.flatnonzero((numbers < 0) | (numbers >= 2**31) | (numbers % 1 != 0))):
        raise table.error(wrong[0], f"{column} is not a class number. Count the classes from 0.")
    return [(str(int(number)),) for number in numbers], [int(number) for number in numbers]


def _readers(table: Table) -> tuple[list[str], list[int]]:
    """A row may be one reader's, or the consensus of several: LNDb then lists them as "1,2"."""
    if "reader" not in table and "agreement" not in table:
        return [""] * len(table), [1] * len(table)
    cells = table.cells.get("reader", [""] * len(table))
    counts = [re.fullmatch(r"([1-9]\d?)(\.0)?|", cell) for cell in table.cells.get("agreement", ["none"])]
    if all(counts):  # elsewhere such a column is a share, or a word
        return [""] * len(table), [int(count[1] or 1) for count in counts if count]
    votes = [len(re.findall(r"\d+", cell)) if re.fullmatch(r"\d+([,;] ?\d+)+", cell) else 1 for cell in cells]
    if max(votes, default=1) > 1:
        return [""] * len(table), votes
    return [cell.casefold() for cell in cells], votes


def _role(table: Table, row: int) -> Role:
    def cell(column: str) -> str:
        return plain(table.cell(column, row).removesuffix(".0"))

    if role := review.verdict(table, row):
        return role
    if cell("status") in VERDICTS:
        return VERDICTS[cell("status")]
    if cell("defined") in NO or cell("rejected") in (*YES, "x", "rejected"):
        return "rejected"
    if cell("visible") in NO:
        return "hidden"
    # Outside LNDb's tables, which have a FindingID, a column called Nodule may number the nodules from 0.
    flag = cell("is_nodule")
    if not flag and ("FindingID" in table or not cell("Nodule").isdigit()):
        flag = cell("Nodule")
    return "excluded" if flag in NO else "nodule"


def _content(
    table: Table,
    rows: Sequence[int],
    by_row: dict[int, Annotation],
    position: tuple[str, ...],
    coordinates: str | None,
    source: Source | None,
) -> Content:
    placed = [row for row in rows if row in by_row]
    annotations = [by_row[row] for row in placed]
    typed = {}
    default = coordinates
    if review.is_review(table):
        review.require_whole_review(table, rows, placed)
        typed = {row: review.whole_row(table, row) for row in rows}
        annotations = [replace(by_row[row], rows=(typed[row],)) for row in placed]
        if "finding" in table and "status" in table:  # our own findings.csv
            default = "lps"
    else:
        _require_no_description(table, [row for row in rows if row not in by_row])
    boxes = np.array([annotation.box for annotation in annotations]).reshape(-1, 6)
    convention = columns.POSITIONS[position] or default or "lps"
    if convention == "ras":
        boxes = common.from_ras(boxes)
    elif convention != "lps" and annotations:
        scan = common.require_scan(source, table.path)
        if position == columns.PIXELS and scan.files:
            boxes[:, :3] = _place_by_instance_number(boxes[:, :3], scan)
        elif position == columns.CORNERS:
            boxes = common.from_voxels(boxes, open_scan(scan).grid)
        else:
            boxes[:, :3] = open_scan(scan).grid.to_world(boxes[:, :3])
    readers = set()
    if all(annotation.reader for annotation in annotations):  # each row is one reader's
        readers = {table.cell("reader", row).casefold() for row in rows} - {""}
    if convention != "lps":
        annotations = [replace(annotation, box=box) for annotation, box in zip(annotations, boxes, strict=True)]
    return Content(
        annotations,
        "notes" if position in columns.SLICER else "values",
        readers=len(readers),
        used_coordinates=convention == coordinates,
        rows=tuple(typed.values()),
    )


def _require_no_description(table: Table, rows: Sequence[int]) -> None:
    """For the rows without a position, which say that their scan has no nodule."""
    for column in {"slice", "side", "type"} & table.cells.keys():
        for row in rows:
            if _OF_A_NODULE.fullmatch(plain(table.cells[column][row])):
                raise table.error(row, "the row describes a nodule, but has no position. Give it, or delete the row.")


def _place_by_instance_number(pixels: np.ndarray, source: Source) -> np.ndarray:
    frames = read_frames(source)
    points = []
    for column, row, number in pixels:
        named = {frame.position: frame for frame in frames if frame.number == number}
        if len(named) != 1:
            raise LungdetError(
                f"{len(named)} slices of {source.path} have the Instance Number {number:g}. "
                "Correct the row, or give its position in millimetres."
            )
        (frame,) = named.values()
        points.append(place_pixels(np.array([[column, row]]), frame)[0])
    return np.array(points)
