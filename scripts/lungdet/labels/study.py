"""Scans and their labels, brought together from whatever form they are in."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels import assignment
from lungdet.labels.assignment import by_scan, leftovers
from lungdet.labels.checks import class_problems
from lungdet.labels.common import LabelOptions, Unlabelled, joined
from lungdet.labels.datalist import NO_LABELS, SECTIONS, read_data_list
from lungdet.labels.labelling import Labeller
from lungdet.labels.layouts import dataset_folder, is_dataset, is_test_scan, value_names
from lungdet.labels.names import ScanNames
from lungdet.labels.patients import with_true_patients
from lungdet.labels.search import Match, find_labels, label_files_among_scans
from lungdet.labels.text import read_json
from lungdet.labels.visits import read_visits, with_visits
from lungdet.records import Case, Event, Findings, Source
from lungdet.scans.discovery import find_scans

logger = logging.getLogger(__name__)

Sections = dict[str, list[Case]]


@dataclass(frozen=True)
class Study:
    """A user's scans with their labels, and what went wrong in reading those."""

    training: list[Case]  # never `Unlabelled`
    validation: list[Case]  # may be `Unlabelled`. Without such a section, it is `testing` if that has labels
    listed: bool  # if not, the user gave no test set, and every case is in `training`
    problems: list[Event] = field(default_factory=list)  # `details["scan_id"]` says which scan, if it is about one
    testing: list[Case] = field(default_factory=list)  # may be `Unlabelled`, which is no problem there
    warnings: list[Event] = field(default_factory=list)
    set_aside: list[Unlabelled] = field(default_factory=list)  # would be in `training`, if their labels were usable


def load_study(
    *,
    dataset_dir: Path | None = None,
    data_list: Path | None = None,
    annotations: Path | None = None,
    excluded: Path | None = None,
    unlisted: Literal["healthy", "unlabelled"] = "healthy",
    options: LabelOptions | None = None,
    pseudonyms: Callable[[Sequence[Source]], Mapping[str, Source]] | None = None,
    visits: Path | None = None,
    identify: bool = False,
) -> Study:
    """Read a data list, or find the scans in `dataset_dir` and label them from `annotations`. No CT is loaded.

    `annotations` and `excluded` are each a label file, or a folder of them. `unlisted` says what a scan is that
    `annotations` does not mention. `pseudonyms` gives the scans by their other names. `visits` and `identify` are
    the keys of those names.
    """
    if unlisted not in ("healthy", "unlabelled"):
        raise LungdetError(f"unlisted is '{unlisted}'. Choose from: healthy, unlabelled.")
    content: Any = read_json(data_list) if data_list else {}
    root = dataset_dir
    if data_list and not root:
        root = data_list.parent
    labeller = Labeller(replace(options or LabelOptions(), value_names=value_names(content)))
    if data_list and root and not _unlisted_dataset(content, root):
        sections = _from_list(data_list, content, root, labeller, with_labels=annotations is None)
        entries = content.get("training") or ()
        listed = not is_dataset(content) or any("box" in entry for entry in entries if isinstance(entry, dict))
    elif root and (annotations or dataset_folder(root)):
        if annotations is None:
            root = annotations = dataset_folder(root) or root
        skip = set().union(*(label_files_among_scans(path, root) for path in (annotations, excluded) if path))
        cases: list[Case] = [Unlabelled(source, reason=NO_LABELS) for source in find_scans(root, skip)]
        sections, listed = {"training": cases, "validation": [], "testing": []}, False
    else:
        raise LungdetError("No labels were given. Give --data_list_file_path, or --dataset_dir with --annotations.")

    sources = list({case.source.scan_id: case.source for case in chain(*sections.values())}.values())
    names = ScanNames(sources, root, pseudonyms(sources) if pseudonyms else None)
    problems: list[Event] = []
    warnings: list[Event] = []
    matches: list[Match] = []
    ignored: list[Match] = []
    if annotations is not None:
        matches = find_labels(annotations, names, labeller.options, skip=(excluded, data_list, visits))
        matches, ignored = assignment.split_off_excluded(matches, annotations)
        assignment.require_some_match(matches, annotations, root)
        if assignment.has_review(matches):
            unlisted = "unlabelled"
        matches, warnings = assignment.split_off_unreviewed(matches, annotations)
    sources = list(with_true_patients(sources, by_scan(matches)).values())
    described = {one.scan_id: one for one in with_visits(sources, read_visits(visits, names), identify=identify)}
    for name, own in sections.items():
        sections[name] = [replace(case, source=described[case.source.scan_id]) for case in own]
    if annotations is not None:
        labelled = assignment.assign(list(chain(*sections.values())), matches, labeller, unlisted, root)
        problems += leftovers(matches, all_labelled=labelled.keys() <= by_scan(matches).keys())
        for name, own in sections.items():
            sections[name] = [labelled[case.source.scan_id] for case in own if case.source.scan_id in labelled]
    if excluded is not None:
        matches = find_labels(excluded, names, labeller.options, skip=(annotations, data_list, visits))
        # LUNA16's file covers all its scans, so names without a scan are the rule.
        matched = sum(bool(match.candidates) for match in matches)
        logger.info("%d of the %d names in %s are scans here.", matched, len(matches), excluded)
        problems += leftovers([match for match in matches if match.labels.error or not matched])
        ignored += matches
    files = by_scan(ignored)
    for name, own in sections.items():
        sections[name] = [labeller.exclude(case, files.get(case.source.scan_id, ())) for case in own]
    labeller.require_keys_used()
    return _study(sections, listed, problems, warnings, labeller)


def listed_scans(data_list: Path, dataset_dir: Path | None = None) -> Sections:
    """The scans in each section of a data list, without their labels."""
    content, root = read_json(data_list), dataset_dir or data_list.parent
    if folder := _unlisted_dataset(content, root):
        tests = find_scans(folder / "imagesTs") if (folder / "imagesTs").is_dir() else []
        return {"training": [], "validation": [], "testing": [Case(source) for source in tests]}
    entries = read_data_list(data_list, content, root, LabelOptions())
    return {name: _merge_repeats([Case(entry.case.source) for entry in own]) for name, own in entries.items()}


def _unlisted_dataset(content: Any, root: Path) -> Path | None:
    """The folder with imagesTr and labelsTr, if `content` is a dataset.json that lists no scans for training."""
    return dataset_folder(root) if is_dataset(content) and not content.get("training") else None


def _states_labels(case: Case) -> bool:
    """Whether the user gave it labels, usable or not."""
    return not isinstance(case, Unlabelled) or case.reason != NO_LABELS


def _from_list(path: Path, content: object, root: Path, labeller: Labeller, *, with_labels: bool) -> Sections:
    by_section = read_data_list(path, content, root, labeller.options)
    entries = list(chain(*by_section.values()))
    if not with_labels and any(entry.files or _states_labels(entry.case) for entry in entries):
        raise LungdetError(f"Both {path} and --annotations hold labels. Give only one of them.")
    labeller.used_coordinates = any(entry.used_coordinates for entry in entries)
    cases = iter(labeller.label([(entry.case, entry.labels(labeller.options)) for entry in entries]))
    return {name: _merge_repeats([next(cases) for _ in by_section[name]]) for name in SECTIONS}


def _study(sections: Sections, listed: bool, problems: list[Event], warnings: list[Event], labeller: Labeller) -> Study:
    training, validation, testing = (sections[name] for name in SECTIONS)
    if not listed and any(not is_test_scan(case.source) for case in training):  # imagesTs has masks in labelsTs
        testing = testing + [case for case in training if is_test_scan(case.source)]
        training = [case for case in training if not is_test_scan(case.source)]
    labelled_tests = [case for case in testing if _states_labels(case)]
    if labelled_tests and not validation:
        validation, labelled_tests = testing, []
    problems += [case.problem for case in (*training, *validation, *labelled_tests) if isinstance(case, Unlabelled)]
    set_aside = [case for case in training if isinstance(case, Unlabelled)]
    training = [case for case in training if not isinstance(case, Unlabelled)]
    warnings = warnings + labeller.conclude() + class_problems(training or validation, labeller.options.classes)
    return Study(training, validation, listed or bool(validation), problems, testing, warnings, set_aside)


def _merge_repeats(cases: Sequence[Case]) -> list[Case]:
    """Some lists have an entry for each nodule. Left apart, each would teach that the others are background."""

    def distinct(findings: Findings) -> np.ndarray:
        _, firsts = np.unique(np.column_stack([findings.boxes, findings.labels]), axis=0, return_index=True)
        return np.sort(firsts)

    merged: dict[str, Case] = {}
    for case in cases:
        if (earlier := merged.get(case.source.scan_id)) is not None:
            logger.warning("%s is listed more than once; its entries were merged.", case.source.scan_id)
            nodules, excluded = joined(earlier.nodules, case.nodules), joined(earlier.excluded, case.excluded)
            origins = [(one, index) for one in (earlier, case) for index in range(len(one.nodules))]
            kept = [origins[row] for row in distinct(nodules)]
            outlines = tuple(one.outline(index) for one, index in kept)
            case = replace(
                case if isinstance(case, Unlabelled) else earlier,
                nodules=nodules[distinct(nodules)],
                excluded=excluded[distinct(excluded)],
                outlines=outlines if any(outlines) else (),
                unsized=tuple(row for row, (one, index) in enumerate(kept) if index in one.unsized),
            )
        merged[case.source.scan_id] = case
    return list(merged.values())
