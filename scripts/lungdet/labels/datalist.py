"""Data lists in the model zoo's form: reading them, and writing them."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError, suggest
from lungdet.files import write_json
from lungdet.geometry import from_corners
from lungdet.labels.common import Unlabelled, from_ras, from_voxels, read_json
from lungdet.labels.markups import read_markups
from lungdet.labels.masks import read_mask
from lungdet.records import Case, Findings, Source, patient_hash
from lungdet.scans.discovery import find_scans, plain_id, safe_id, with_unique_ids
from lungdet.scans.formats import stem
from lungdet.scans.reading import open_scan

logger = logging.getLogger(__name__)

SECTIONS = ("training", "validation")
# For a whole list or for one entry. The first choice is the default.
DECLARATIONS = {"coordinates": ("lps", "ras", "voxel"), "box_format": ("centre_size", "corners")}
LABEL_FILES = {"markups": read_markups, "mask": read_mask}
NO_LABELS = 'its entry in the data list has no "box". Add its boxes, or "box": [] if the scan is healthy.'


def read_data_list(path: Path, base: Path) -> tuple[list[Case], list[Case]]:
    """The cases for training and for validation."""
    content = read_json(path)
    if not isinstance(content, dict) or not any(content.get(section) for section in SECTIONS):
        raise LungdetError(f'{path} lists no scans. It must be an object with a "training" or a "validation" list.')
    entries = {}
    declared = {key: content[key] for key in DECLARATIONS if key in content}
    for key, value in content.items():
        if key in SECTIONS and not isinstance(value, list | None):
            raise LungdetError(f'{path}: "{key}" must be a list of entries.')
        if key not in (*SECTIONS, *DECLARATIONS):
            logger.warning('%s: "%s" is not used.%s', path, key, suggest(key, (*SECTIONS, *DECLARATIONS)))
    for section in SECTIONS:
        for number, entry in enumerate(content.get(section) or [], 1):
            entries[f"{path}, {section} entry {number}"] = declared | entry if isinstance(entry, dict) else entry
    cases, count = _cases(entries, base), len(content.get("training") or [])
    return cases[:count], cases[count:]


def cases_from_entries(entries: Sequence[Mapping[str, Any]], base: Path) -> list[Case]:
    """One case for each entry. One without labels becomes `Unlabelled`, which `box_problems` reports."""
    return _cases({f"Data list entry {number}": entry for number, entry in enumerate(entries, 1)}, base)


def save_data_list(path: Path, training: Sequence[Case], validation: Sequence[Case]) -> None:
    """Write a list that loads back to the same cases from any folder. Patients are named by their hashes."""
    write_json(path, {"training": [*map(_entry, training)], "validation": [*map(_entry, validation)]})


def _entry(case: Case) -> dict[str, Any]:
    source = case.source
    entry: dict[str, Any] = {"image": str(source.path.absolute()), "scan_id": source.scan_id}
    if source.files:
        entry["series"] = plain_id(source.scan_id)
    if source.patient:
        entry["patient_hash"] = source.patient
    if not isinstance(case, Unlabelled):
        entry |= {"box": case.nodules.boxes.tolist(), "label": case.nodules.labels.tolist()}
    if len(case.excluded):
        entry["excluded"] = case.excluded.boxes.tolist()
    return entry


def _cases(entries: Mapping[str, Any], base: Path) -> list[Case]:
    find = cache(find_scans)  # several entries may choose among the series of one folder
    cases = []
    for where, entry in entries.items():
        try:
            cases.append(_case({"image": entry} if isinstance(entry, str) else entry, base, find))
        except ValueError as error:
            raise LungdetError(f"{where}: {error}") from error
    sources = with_unique_ids([case.source for case in cases])
    return [replace(case, source=source) for case, source in zip(cases, sources, strict=True)]


def _case(entry: Any, base: Path, find: Callable[[Path], list[Source]]) -> Case:
    """Raises ValueError for what is wrong with the entry itself. Trouble with its files concerns this case only."""
    if not isinstance(entry, Mapping):
        raise ValueError('it must be an object such as {"image": "a.nii.gz", "box": [], "label": []}.')
    source = _source(entry, base, find)
    forms = [key for key in ("box", *LABEL_FILES) if entry.get(key) is not None]
    if len(forms) > 1:
        raise ValueError(f'it has both "{forms[0]}" and "{forms[1]}". Keep one.')
    try:
        excluded = Findings.of(_boxes(entry, "excluded", source))
        if not forms:
            return Unlabelled(source, excluded=excluded, reason=NO_LABELS)
        if forms[0] in LABEL_FILES:
            return Case(source, LABEL_FILES[forms[0]](_path(entry, forms[0], base)), excluded)
        boxes = _boxes(entry, "box", source)
        return Case(source, Findings.of(boxes, _labels(entry, len(boxes))), excluded)
    except LungdetError as error:
        return Unlabelled(source, reason=str(error))


def _path(entry: Mapping[str, Any], key: str, base: Path) -> Path:
    value = entry.get(key)
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError(f'"{key}" must be the path of a file or a DICOM folder.')
    path = base / value
    return path if os.path.lexists(path) else base / str(value).strip().replace("\\", "/")  # written on Windows


def _source(entry: Mapping[str, Any], base: Path, find: Callable[[Path], list[Source]]) -> Source:
    path, series = _path(entry, "image", base), entry.get("series")
    try:
        found = find(path)
    except LungdetError:  # reading the scan will raise it again
        found = []
    if series is not None and found:
        found = [source for source in found if plain_id(source.scan_id) == str(series).strip()]
        found = [replace(s, scan_id=plain_id(s.scan_id)) for s in found if s.path == path or len(found) == 1]
        if not found and "scan_id" not in entry:
            raise ValueError(f'"series" does not name one of the series in {path}. Give its SeriesInstanceUID.')
    if len(found) == 1:
        source = found[0]
    else:  # a chosen series that has gone must fail on reading, and not be replaced by another in its folder
        source = Source(stem(path.name), path, (path / safe_id(str(series)),) if series else ())
    patient = "" if entry.get("patient") is None else str(entry["patient"]).strip()
    return replace(
        source,
        scan_id=safe_id(str(entry.get("scan_id") or source.scan_id)),
        patient=patient_hash(patient) if patient else str(entry.get("patient_hash") or "") or source.patient,
    )


def _declared(entry: Mapping[str, Any], key: str) -> str:
    choices = DECLARATIONS[key]
    value = str(entry.get(key, choices[0])).strip().lower()
    if value not in choices:
        raise ValueError(f"\"{key}\" is '{value}'. Choose from: {', '.join(choices)}.")
    return value


def _numbers(value: Any) -> np.ndarray:
    try:
        return np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        return np.array([np.nan])


def _boxes(entry: Mapping[str, Any], key: str, source: Source) -> np.ndarray:
    coordinates, box_format = _declared(entry, "coordinates"), _declared(entry, "box_format")
    boxes = _numbers([] if entry.get(key) is None else entry[key])
    if not boxes.size:
        return np.zeros((0, 6))
    if boxes.ndim > 2 or boxes.shape[-1:] != (6,) or not np.isfinite(boxes).all():
        raise ValueError(f'"{key}" must be a list of boxes, each of six finite numbers.')
    boxes = boxes.reshape(-1, 6)
    if box_format == "corners":
        boxes = from_corners(boxes)
    if coordinates == "voxel":
        return from_voxels(boxes, open_scan(source).grid)
    return from_ras(boxes) if coordinates == "ras" else boxes


def _labels(entry: Mapping[str, Any], count: int) -> np.ndarray:
    labels = np.zeros(count) if entry.get("label") is None else _numbers(entry["label"]).ravel()
    if len(labels) != count or not np.all((labels >= 0) & (labels < 2**31) & (labels == labels.round())):
        raise ValueError(f'"label" must hold one class number, counted from 0, for each of its {count} box(es).')
    return labels
