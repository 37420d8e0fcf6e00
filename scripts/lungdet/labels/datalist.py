"""Data lists in the form of the model zoo or the Medical Segmentation Decathlon: reading them, and writing them."""

import logging
import os
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.files import write_json
from lungdet.geometry import from_corners
from lungdet.identities import patient_hash
from lungdet.labels.common import LabelOptions, Labels, Unlabelled, from_ras, from_voxels, listed
from lungdet.labels.labelling import Labeller
from lungdet.labels.layouts import is_dataset
from lungdet.labels.names import ScanNames
from lungdet.labels.search import find_labels
from lungdet.labels.tables.reading import plain
from lungdet.records import Case, Findings, ScanInfo, Source
from lungdet.scans.discovery import find_scans, plain_id, safe_id, with_unique_ids, without_unreadable_files
from lungdet.scans.formats import format_suffix, stem
from lungdet.scans.reading import open_scan
from lungdet.scans.storage import exists

logger = logging.getLogger(__name__)

SECTIONS = {"training": ("training", "train"), "validation": ("validation", "val"), "testing": ("testing", "test")}
# For a whole list or for one entry. The first choice is the default.
DECLARATIONS = {"coordinates": ("lps", "ras", "voxel"), "box_format": ("centre_size", "corners")}
FILE_KEYS = ("markups", "mask", "annotations", "seg")  # and "label", where it holds a path
NO_LABELS = 'its entry in the data list has no "box" and no "mask". Add one, or "box": [] if the scan is healthy.'


@dataclass(frozen=True, eq=False)
class Entry:
    """One entry of a data list. Its label files are not read yet."""

    case: Case
    files: tuple[Path, ...] = ()
    used_coordinates: bool = False  # whether the key `coordinates` applied to it

    def labels(self, options: LabelOptions) -> list[Labels]:
        """Open its label files. If one is unreadable, that one alone is returned."""
        source = self.case.source
        names = ScanNames([source], source.path.parent)
        found = []
        for path in self.files:
            try:
                matches = find_labels(path, names, options)
            except LungdetError as error:
                return [Labels.unreadable(path, str(error))]
            # The entry says which scan a file is for, but a table may hold the rows of others too.
            own = [match.labels for match in matches if match.candidates or not match.labels.name]
            if not own:
                return [Labels.unreadable(path, f"{path} has no row for this scan. Add one, if only with its name.")]
            for match in matches:
                if match.labels.series and not match.candidates and source.files:
                    logger.warning("%s was made on another series than %s.", match.labels, source.scan_id)
            found += own
        return found


def read_data_list(path: Path, content: Any, base: Path, options: LabelOptions) -> dict[str, list[Entry]]:
    """The entries of each of `SECTIONS`. `content` is the JSON in `path`."""
    known = [key for keys in SECTIONS.values() for key in keys]
    if not isinstance(content, dict) or not any(content.get(key) for key in known):
        raise LungdetError(
            f'{path} lists no scans. A data list is an object with a "training", "validation" or "testing" list. '
            "Give a label file as --annotations."
        )
    unused = [key for key in content if key not in (*known, *DECLARATIONS)]
    if is_dataset(content):  # only its lists may hold scans
        unused = [key for key in unused if isinstance(content[key], list)]
    if unused:
        logger.warning("%s: not used: %s. The keys are %s.", path, listed(unused), listed([*SECTIONS, *DECLARATIONS]))
    declared = {key: content[key] for key in DECLARATIONS if key in content}
    items, sections = {}, []
    for section, keys in SECTIONS.items():
        for key in keys:
            if not isinstance(content.get(key), list | None):
                raise LungdetError(f'{path}: "{key}" must be a list of entries.')
            for number, item in enumerate(content.get(key) or [], 1):
                items[f"{path}, {key} entry {number}"] = declared | item if isinstance(item, dict) else item
                sections.append(section)
    entries = list(zip(sections, _entries(items, base, options), strict=True))
    return {section: [entry for own, entry in entries if own == section] for section in SECTIONS}


def cases_from_entries(
    entries: Sequence[Mapping[str, Any]], base: Path, options: LabelOptions | None = None
) -> list[Case]:
    """One case for each entry. One without labels becomes `Unlabelled`, which `box_problems` reports."""
    labeller = Labeller(options or LabelOptions())
    read = _entries({f"Data list entry {n}": entry for n, entry in enumerate(entries, 1)}, base, labeller.options)
    cases = labeller.label([(entry.case, entry.labels(labeller.options)) for entry in read])
    for warning in labeller.conclude():
        logger.warning("%s", warning.message)
    return cases


def save_data_list(path: Path, training: Sequence[Case], validation: Sequence[Case]) -> None:
    """Write a list that loads back to the same cases from any folder. Patients are named by their hashes."""
    sections = {"training": [*map(_item, training)], "validation": [*map(_item, validation)]}
    write_json(path, sections | {"coordinates": "lps"})


def _item(case: Case) -> dict[str, Any]:
    source = case.source
    item: dict[str, Any] = {"image": str(source.path if source.original else source.path.absolute())}
    item["scan_id"] = source.scan_id
    if source.files:
        item["series"] = plain_id(source.scan_id)
    if source.patient and not source.original:
        item["patient_hash"] = source.patient
    if not isinstance(case, Unlabelled):
        item |= {"box": case.nodules.boxes.tolist(), "label": case.nodules.labels.tolist()}
    if len(case.excluded):
        item["excluded"] = case.excluded.boxes.tolist()
    return item


def _entries(items: Mapping[str, Any], base: Path, options: LabelOptions) -> list[Entry]:
    find = cache(find_scans)  # several entries may choose among the series of one folder
    entries = []
    for where, item in items.items():
        try:
            entries.append(_entry({"image": item} if isinstance(item, str) else item, base, find, options))
        except ValueError as error:
            raise LungdetError(f"{where}: {error}") from error
    sources = with_unique_ids([entry.case.source for entry in entries])
    return [replace(e, case=replace(e.case, source=source)) for e, source in zip(entries, sources, strict=True)]


def _entry(item: Any, base: Path, find: Callable[[Path], list[Source]], options: LabelOptions) -> Entry:
    """Raises ValueError for what is wrong with the entry itself. Trouble with its files concerns this case only."""
    if not isinstance(item, Mapping):
        raise ValueError('it must be an object such as {"image": "a.nii.gz", "box": [], "label": []}.')
    source = _source(item, base, find)
    forms = [key for key in ("box", *FILE_KEYS) if item.get(key) is not None]
    forms = [key for key in forms if key in ("box", "markups", "mask")] or forms  # the others may be another program's
    if len(forms) > 1:
        raise ValueError(f'it has both "{forms[0]}" and "{forms[1]}". Keep one.')
    if not forms and any(isinstance(value, str | os.PathLike) and value for value in _as_list(item.get("label"))):
        forms = ["label"]
    item = {"coordinates": options.coordinates or "lps", **item}
    used = _declared(item, "coordinates") == options.coordinates and (forms == ["box"] or "excluded" in item)
    try:
        excluded = Findings.of(_boxes(item, "excluded", source))
        if forms == ["box"]:
            boxes = _boxes(item, "box", source)
            return Entry(Case(source, Findings.of(boxes, _labels(item, len(boxes), options)), excluded), (), used)
    except LungdetError as error:
        return Entry(Unlabelled(source, reason=str(error)), (), used)
    files = tuple(_path(value, key, base) for key in forms for value in _as_list(item[key]))
    return Entry(Unlabelled(source, excluded=excluded, reason=NO_LABELS), files, used)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _path(value: Any, key: str, base: Path) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError(f'"{key}" must be the path of a file or a folder.')
    path = base / str(value).strip().replace("\\", "/")  # written on Windows
    # nnU-Net 1 lists a scan without the number of its channel.
    channel = path.parent / f"{stem(path.name)}_0000{format_suffix(path.name) or ''}"
    spellings = [Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD")]  # as macOS may store it
    candidates = [base / value, path, *spellings]
    if key == "image":
        candidates.append(channel)
    for candidate in candidates:
        try:
            if exists(candidate):
                return candidate
        except LungdetError:  # a damaged archive, which reading will name
            return candidate
    return path


def _source(item: Mapping[str, Any], base: Path, find: Callable[[Path], list[Source]]) -> Source:
    images, series = _as_list(item.get("image")), item.get("series")
    path = _path(images[0] if len(images) == 1 else None, "image", base)
    try:
        found = without_unreadable_files(find(path))
    except LungdetError:  # reading the scan will raise it again
        found = []
    if series is not None and found:
        found = [source for source in found if plain_id(source.scan_id) == str(series).strip()]
        found = [replace(s, scan_id=plain_id(s.scan_id)) for s in found if s.path == path or len(found) == 1]
        if not found and "scan_id" not in item:
            raise ValueError(f'"series" does not name one of the series in {path}. Give its SeriesInstanceUID.')
    if len(found) == 1:
        source = found[0]
    elif series:  # a chosen series that has gone must fail on reading, and not be replaced by another in its folder
        source = Source(stem(path.name), path, (path / safe_id(str(series)),))
    else:
        source = Source(stem(path.name), path)
    name = "" if item.get("patient") is None else str(item["patient"]).strip()
    patient = patient_hash(name) if name else str(item.get("patient_hash") or "")
    scan_id = safe_id(str(item.get("scan_id") or source.scan_id))
    return replace(source, scan_id=scan_id, patient=patient or source.patient, info=ScanInfo(patient=name or None))


def _declared(item: Mapping[str, Any], key: str) -> str:
    choices = DECLARATIONS[key]
    value = str(item.get(key, choices[0])).strip().lower().replace("center", "centre")
    if value not in choices:
        raise ValueError(f"\"{key}\" is '{value}'. Choose from: {', '.join(choices)}.")
    return value


def _numbers(value: Any) -> np.ndarray:
    try:
        return np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        return np.array([np.nan])


def _boxes(item: Mapping[str, Any], key: str, source: Source) -> np.ndarray:
    coordinates, box_format = _declared(item, "coordinates"), _declared(item, "box_format")
    boxes = _numbers([] if item.get(key) is None else item[key])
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


def _labels(item: Mapping[str, Any], count: int, options: LabelOptions) -> np.ndarray:
    if item.get("label") is None:
        return np.zeros(count)
    numbers = {plain(name): number for number, name in enumerate(options.classes or ())}
    given = _as_list(item["label"])
    values = [numbers.get(plain(value), value) if isinstance(value, str) else value for value in given]
    labels = _numbers(values).ravel()
    if len(labels) != count or not np.all((labels >= 0) & (labels < 2**31) & (labels == labels.round())):
        raise ValueError(f'"label" must hold one class number, counted from 0, for each of its {count} box(es).')
    return labels
