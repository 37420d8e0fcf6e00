"""Scans and their labels, brought together from whatever form they are in."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels import markups
from lungdet.labels.annotations import read_rows
from lungdet.labels.common import Unlabelled, joined
from lungdet.labels.datalist import NO_LABELS, cases_from_entries, read_data_list, save_data_list
from lungdet.labels.masks import read_mask
from lungdet.labels.names import ScanNames
from lungdet.records import Case, Event, Findings, Source, patient_hash
from lungdet.scans.discovery import find_scans, walk
from lungdet.scans.formats import format_suffix, stem

__all__ = ["Study", "Unlabelled", "cases_from_entries", "load_study", "save_data_list"]

logger = logging.getLogger(__name__)

LABEL_ENDING = re.compile(r"[._-](mask|seg|segmentation|labels?)$", re.IGNORECASE)
MOST_PLACES = 20  # that one message lists


@dataclass(frozen=True)
class Study:
    training: list[Case]  # never `Unlabelled`
    validation: list[Case]  # may be `Unlabelled`: inference runs on this section too
    listed: bool  # if not, there was no data list, and every case is in `training`
    problems: list[Event] = field(default_factory=list)  # `details["scan_id"]` says which scan, if it is about one


@dataclass(frozen=True)
class _Note:
    """Some rows of a spreadsheet, or a label file, with the scans that their name could mean."""

    where: str  # for messages; never with the name that matched a scan, which may be its PatientID
    candidates: list[Source]
    read: Callable[[Source], Findings]
    patient: str = ""


def load_study(
    *,
    dataset_dir: Path | None = None,
    data_list: Path | None = None,
    annotations: Path | None = None,
    excluded: Path | None = None,
    unlisted: Literal["healthy", "unlabelled"] = "healthy",
) -> Study:
    """Read a data list, or find the scans in `dataset_dir` and label them from `annotations`. No CT is loaded.

    `annotations` and `excluded` are each a spreadsheet, or a folder of markups or masks named after the scans.
    `unlisted` says what a scan is that `annotations` does not mention.
    """
    if unlisted not in ("healthy", "unlabelled"):
        raise LungdetError(f"unlisted is '{unlisted}'. Choose from: healthy, unlabelled.")
    if data_list is not None:
        root = dataset_dir or data_list.parent
        sections = [_merge_repeats(cases) for cases in read_data_list(data_list, root)]
    elif dataset_dir is not None and annotations is not None:
        root = dataset_dir
        sources = [s for s in find_scans(root) if not _is_label_file(s, root, (annotations, excluded))]
        sections = [[Unlabelled(source, reason=NO_LABELS) for source in sources], []]
    else:
        raise LungdetError("No labels were given. Give --data_list_file_path, or --dataset_dir with --annotations.")

    problems: list[Event] = []
    if annotations is not None:
        if any(not isinstance(case, Unlabelled) or case.reason != NO_LABELS for case in chain(*sections)):
            raise LungdetError(f"Both {data_list} and {annotations} hold labels. Give only one of them.")
        notes = _read_notes(annotations, _names(sections, root))
        if not notes:
            problems.append(Event("no_annotations", f"{annotations} has no rows, so no scan has a nodule."))
        elif not any(note.candidates for note in notes):
            raise LungdetError(
                f"Nothing in {annotations} names a scan in {root}; the first try is {notes[0].where}. "
                "Name each scan by its SeriesInstanceUID, its file, its folder or its PatientID."
            )
        problems += _unmatched(notes)
        sections = _label(sections, _by_scan(notes), unlisted)
    if excluded is not None:
        notes = _read_notes(excluded, _names(sections, root))
        # LUNA16's file covers all its scans, so names without a scan are the rule.
        matched = sum(bool(note.candidates) for note in notes)
        logger.info("%d of the %d names in %s are scans here.", matched, len(notes), excluded)
        problems += [] if matched else _unmatched(notes)
        by_scan = _by_scan(notes)
        sections = [[_exclude(case, by_scan[case.source.scan_id]) for case in cases] for cases in sections]

    training, validation = sections
    problems += [case.problem for case in chain(*sections) if isinstance(case, Unlabelled)]
    training = [case for case in training if not isinstance(case, Unlabelled)]
    return Study(training, validation, data_list is not None, problems)


def _names(sections: list[list[Case]], root: Path) -> ScanNames:
    return ScanNames(list({case.source.scan_id: case.source for case in chain(*sections)}.values()), root)


def _merge_repeats(cases: Sequence[Case]) -> list[Case]:
    """Some lists have an entry for each nodule. Left apart, each would teach that the others are background."""

    def distinct(findings: Findings) -> Findings:
        _, firsts = np.unique(np.column_stack([findings.boxes, findings.labels]), axis=0, return_index=True)
        return findings[np.sort(firsts)]

    merged: dict[str, Case] = {}
    for case in cases:
        if (earlier := merged.get(case.source.scan_id)) is not None:
            logger.warning("%s is listed more than once; its entries were merged.", case.source.scan_id)
            case = replace(
                case if isinstance(case, Unlabelled) else earlier,
                nodules=distinct(joined(earlier.nodules, case.nodules)),
                excluded=distinct(joined(earlier.excluded, case.excluded)),
            )
        merged[case.source.scan_id] = case
    return list(merged.values())


def _is_label_file(source: Source, root: Path, label_paths: Sequence[Path | None]) -> bool:
    """Masks look like scans. They are those in a folder of their own, or else those whose name says so."""
    for folder in (path.resolve() for path in label_paths if path is not None and path.is_dir()):
        inside = (source.path.parent.resolve() / source.path.name).is_relative_to(folder) and not source.files
        if inside and (not root.resolve().is_relative_to(folder) or LABEL_ENDING.search(stem(source.path.name))):
            return True
    return False


def _read_notes(path: Path, names: ScanNames) -> list[_Note]:
    if path.is_dir():
        files = [file for files in walk(path) for file in files if not names.holds(file)]
        notes = [_note_of_file(file, path, names) for file in files if _is_markups(file) or format_suffix(file.name)]
        if not notes:
            raise LungdetError(f"{path} holds no markups ({markups.SUFFIX}) and no masks. Give their folder, or a CSV.")
        return notes
    if _is_markups(path) or format_suffix(path.name):
        return [_note_of_file(path, path.parent, names)]
    notes = []
    for name, rows in read_rows(path).items():
        candidates = names.find(name)
        where = f"{rows.where} ({name!r})" if rows.quotable and not candidates else rows.where
        notes.append(_Note(where, candidates, rows.placed_in, rows.patient))
    return notes


def _is_markups(file: Path) -> bool:
    return file.name.lower().endswith(markups.SUFFIX)


def _note_of_file(file: Path, folder: Path, names: ScanNames) -> _Note:
    """A label file is named after its scan, or lies in a folder that is: Slicer saves one file for each ROI."""
    name = file.name[: -len(markups.SUFFIX)] if _is_markups(file) else stem(file.name)
    bare, below = LABEL_ENDING.sub("", name), file.parent.relative_to(folder)
    guesses = (below / name, below / bare, name, bare, below, below.name)
    candidates = next(filter(None, (names.find(str(guess)) for guess in guesses)), [])
    read = partial(markups.read_markups if _is_markups(file) else read_mask, file)
    return _Note(str(file), candidates, lambda _: read())


def _unmatched(notes: Sequence[_Note]) -> list[Event]:
    places = [note.where for note in notes if not note.candidates]
    more = f"; and {len(places) - MOST_PLACES} more" if len(places) > MOST_PLACES else ""
    message = (
        f"{len(places)} name(s) match no scan, so their labels are not used: {'; '.join(places[:MOST_PLACES])}{more}. "
        "Correct each name (a spreadsheet drops leading zeros), or add its scan."
    )
    return [Event("unmatched_labels", message, "failed", {"places": places})] if places else []


def _by_scan(notes: Sequence[_Note]) -> defaultdict[str, list[_Note]]:
    by_scan = defaultdict(list)
    for note in notes:
        for source in note.candidates:
            by_scan[source.scan_id].append(note)
    return by_scan


def _findings(source: Source, notes: Sequence[_Note]) -> Findings:
    for note in notes:
        if len(note.candidates) > 1:
            raise LungdetError(
                f"{note.where} is ambiguous: it could mean this scan or {len(note.candidates) - 1} more. "
                "Name one by its SeriesInstanceUID or its path."
            )
    return joined(*(note.read(source) for note in notes))


def _label(sections: list[list[Case]], by_scan: dict[str, list[_Note]], unlisted: str) -> list[list[Case]]:
    def label(case: Case) -> Case:
        source, notes = case.source, by_scan.get(case.source.scan_id, [])
        if source.patient is None and notes and notes[0].patient:
            source = replace(source, patient=patient_hash(notes[0].patient))
        try:
            return Case(source, _findings(source, notes), case.excluded)
        except LungdetError as error:
            return Unlabelled(source, reason=str(error))

    mentioned = [case.source.scan_id in by_scan for case in chain(*sections)]
    fate = "taken as healthy" if unlisted == "healthy" else "left out as unlabelled"
    logger.info(
        "%d of %d scans have no annotation and are %s (see --unlisted).", mentioned.count(False), len(mentioned), fate
    )
    return [[label(c) for c in cases if unlisted == "healthy" or c.source.scan_id in by_scan] for cases in sections]


def _exclude(case: Case, notes: Sequence[_Note]) -> Case:
    try:
        return replace(case, excluded=joined(case.excluded, _findings(case.source, notes)))
    except LungdetError as error:
        return Unlabelled(case.source, reason=str(error))
