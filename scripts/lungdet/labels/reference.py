"""Labels for scoring where the scans are not at hand, and are known only by their ids."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.labels.assignment import by_scan, has_review, split_off_excluded, split_off_unreviewed
from lungdet.labels.checks import class_problems
from lungdet.labels.common import LabelOptions, Unlabelled
from lungdet.labels.labelling import Labeller
from lungdet.labels.names import ScanNames, scan_name
from lungdet.labels.search import Match, find_labels
from lungdet.records import Case, Event, Source
from lungdet.scans.formats import stem


@dataclass(frozen=True)
class Reference:
    """The ground truth that detections are scored against."""

    cases: dict[str, Case]  # every scan that the annotations or the excluded findings name, by id
    annotated: list[str]  # the ids that the annotations name
    warnings: list[Event]
    is_review: bool = False  # if so, a scan that is not `annotated` is not healthy


def read_reference(
    annotations: Path, excluded: Path | None, scan_ids: Iterable[str], options: LabelOptions
) -> Reference:
    """Labels take the id of the scan among `scan_ids` that they name. The others keep their own name."""
    labeller = Labeller(options, has_scans=False)
    ids = list(scan_ids)
    matches, ignored = split_off_excluded(_matches(annotations, ids, options, excluded), annotations)
    is_review = has_review(matches)
    matches, warnings = split_off_unreviewed(matches, annotations)
    files = by_scan(matches)
    if excluded:
        ignored += _matches(excluded, [*ids, *files], options, annotations)
    cases = {case.source.scan_id: case for case in labeller.label([(_case(name), own) for name, own in files.items()])}
    for name, own in by_scan(ignored).items():
        cases[name] = labeller.exclude(cases.get(name) or _case(name), own)
    if lost := [case for case in cases.values() if isinstance(case, Unlabelled)]:
        raise LungdetError(f"The labels of {len(lost)} scan(s) cannot be used. The first: {lost[0].problem.message}")
    labeller.require_keys_used()
    warnings += labeller.conclude() + class_problems(list(cases.values()), options.classes)
    return Reference(cases, list(files), warnings, is_review)


def names_of(scan_ids: Iterable[str]) -> ScanNames:
    """A lookup of scans that are known by their ids alone."""
    return ScanNames([_case(name).source for name in dict.fromkeys(scan_ids)], None)


def _case(scan_id: str) -> Case:
    return Case(Source(scan_id, Path(scan_id)))


def _matches(path: Path, ids: list[str], options: LabelOptions, skip: Path | None) -> list[Match]:
    matches = find_labels(path, names_of(ids), options, [skip])
    files = [m.labels for m in matches if not (m.candidates or m.labels.name or m.labels.rank == "companion")]
    if unreadable := [labels.error for labels in files if labels.error]:
        raise LungdetError(unreadable[0])
    if files:
        new = [labels.series[0] if labels.series else scan_name(labels.path, path) for labels in files]
        if files[0].path == path and ids and not files[0].series:
            raise LungdetError(
                f"{path} names none of the scans to score. Name the file after its scan, or add a column seriesuid."
            )
        matches = find_labels(path, names_of([*ids, *new]), options, [skip])
    found = []
    for match in matches:
        if match.candidates:
            found.append(match)
        elif match.labels.rank != "companion":
            own_name = stem(match.labels.name) or scan_name(match.labels.path, path)
            found.append(Match(match.labels, [_case(own_name).source]))
    return found
