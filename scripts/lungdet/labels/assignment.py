"""Giving each scan the labels that name it, and saying what became of the scans and labels that are left over."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.labels.common import Labels, Unlabelled, listed
from lungdet.labels.labelling import Labeller
from lungdet.labels.layouts import further_channels, is_in_dataset, is_test_scan
from lungdet.labels.names import PSEUDONYM, label_stem
from lungdet.labels.patients import other_reconstructions
from lungdet.labels.search import Match
from lungdet.records import Case, Event

logger = logging.getLogger(__name__)

EXCLUDED_TABLE = re.compile(r"excluded", re.IGNORECASE)  # LUNA16's annotations_excluded.csv lies beside annotations.csv
_NO_MASK = "it has no mask in labelsTr, where even a healthy scan has one. Add it, or give --unlisted unlabelled."


def by_scan(matches: Sequence[Match]) -> dict[str, list[Labels]]:
    """The labels of each scan. Labels that could mean several scans make each of them unreadable."""
    found = defaultdict(list)
    for match in matches:
        labels = match.labels
        if len(match.candidates) > 1 and not labels.error:
            error = (
                f"{labels} is ambiguous: it could mean this scan or {len(match.candidates) - 1} more. "
                "Name one by its scan id or its path."
            )
            labels = Labels.unreadable(labels.path, error, rank=labels.rank)
        for source in match.candidates:
            found[source.scan_id].append(labels)
    return found


def require_some_match(matches: Sequence[Match], path: Path, root: Path | str) -> None:
    """Raise if the labels say nothing about these scans, or if a nodule that a reviewer has added would be lost."""
    if not matches:
        raise LungdetError(f"{path} has no rows, so it says nothing about any scan. Give the whole file.")
    if any(match.candidates for match in matches):
        for match in matches:
            if match.labels.is_added and not match.candidates:
                raise LungdetError(
                    f"{_place(match.labels)} was added or renamed, and names no scan in {root}. Its own scan would be "
                    "without it: correct the name, or delete the row."
                )
        return
    first = next((match.labels for match in matches if not match.labels.error), matches[0].labels)
    if first.error:
        raise LungdetError(first.error)
    if PSEUDONYM.fullmatch(first.name or label_stem(first.path)):
        remedy = "That is a pseudonym: give the key of the run that wrote it as --pseudonyms."
    elif first.drawn_on and not first.series:
        remedy = "It is for another study, or does not say for which. Add its scan, or name it after a converted scan."
    elif not (first.name or first.series):
        remedy = (
            "Name each label file, or its folder, after its scan. A table needs a column seriesuid, file or patient."
        )
    elif first.names_slice:
        remedy = f"It is for the slice {first.series[0]}. Add the DICOM series that holds it."
    elif first.series:
        remedy = f"It is for the series {first.series[0]}. Add that scan, or name the file after a scan of that study."
    else:
        remedy = "Name each scan by its SeriesInstanceUID, its file, its folder or its PatientID."
    raise LungdetError(
        f"Nothing in {path} names a scan in {root}; the first try is {_place(first)}, read as {first.form}. {remedy}"
    )


def _place(labels: Labels) -> str:
    return f"{labels} ({labels.name!r})" if labels.quotable else str(labels)


def _unmatched(matches: Sequence[Match]) -> list[Labels]:
    return [match.labels for match in matches if not match.candidates and match.labels.rank != "companion"]


def leftovers(matches: Sequence[Match], all_labelled: bool = False) -> list[Event]:
    """Events for the labels without a scan. `all_labelled` says that no scan is healthy for want of labels."""
    unmatched = _unmatched(matches)
    events = [Event("unreadable_labels", labels.error, "failed") for labels in unmatched if labels.error]
    # LIDC-IDRI's XML comes as one download for the whole collection.
    elsewhere = [labels for labels in unmatched if all_labelled and labels.series and not labels.error]
    if elsewhere:
        logger.info("%d label file(s) are for series that are not here.", len(elsewhere))
    if places := [_place(labels) for labels in unmatched if not (labels.error or (all_labelled and labels.series))]:
        message = (
            f"{len(places)} name(s) match no scan, so their labels are not used: {listed(places, between='; ')}. "
            "Correct each name, or add its scan."
        )
        events.append(Event("unmatched_labels", message, "failed", {"places": places}))
    return events


def split_off_excluded(matches: Sequence[Match], path: Path) -> tuple[list[Match], list[Match]]:
    """The labels in a folder, and the rows of its tables that are called "excluded"."""
    tables = {m.labels.path for m in matches if m.labels.name and EXCLUDED_TABLE.search(m.labels.path.name)} - {path}
    for table in sorted(tables):
        logger.info("%s is read as excluded findings.", table)
    return [m for m in matches if m.labels.path not in tables], [m for m in matches if m.labels.path in tables]


def has_review(matches: Sequence[Match]) -> bool:
    """Whether there is a review or an export of ours. A scan without labels is then unread, whatever `unlisted` is."""
    return any(match.labels.is_review or match.labels.is_export for match in matches)


def split_off_unreviewed(matches: Sequence[Match], path: Path) -> tuple[list[Match], list[Event]]:
    """Without the rows of a review that say nothing about their scan, and warnings about the scans that this leaves."""
    # Under another name, a file may have more rows for the same scan. They do not make up for these.
    begun = {(m.labels.path, source) for m in matches if not m.labels.unreviewed for source in m.candidates}
    kept = [m for m in matches if not m.labels.unreviewed or any((m.labels.path, s) in begun for s in m.candidates)]
    if matches and not kept:
        first = matches[0].labels
        remedy = "Write accept, reject or unsure in the column verdict of each row of findings.csv."
        if not first.is_review:
            remedy = "If the scan is healthy, name it in a table among the labels, in a row without a position."
        raise LungdetError(f"No scan in {path} is reviewed (the first: {first.unreviewed}). {remedy}")
    labelled = by_scan(kept)
    by_reason: dict[str, list[str]] = defaultdict(list)
    for match in matches:
        if match.labels.unreviewed:
            by_reason[match.labels.unreviewed] += [s.scan_id for s in match.candidates if s.scan_id not in labelled]
    warnings = []
    for reason, ids in by_reason.items():
        if ids:
            message = f"{len(ids)} scan(s) in {path} are left out, and not taken as healthy: {listed(ids, 5)}"
            warnings.append(Event("unreviewed_scans", f"{message} ({reason})."))
    if pairs := [f"{m.labels.name} is read as {m.retyped[0].scan_id}" for m in kept if len(m.retyped) == 1]:
        message = f"{len(pairs)} id(s) in {path} seem to be changed by a spreadsheet: {listed(pairs, 5)}. Check them."
        warnings.append(Event("retyped_ids", message))
    return kept, warnings


def assign(
    cases: Sequence[Case], matches: Sequence[Match], labeller: Labeller, unlisted: str, root: Path
) -> dict[str, Case]:
    """The cases with their labels, by scan id. Those that are left out are absent."""
    found = by_scan(matches)
    mentioned = [(case, found[case.source.scan_id]) for case in cases if case.source.scan_id in found]
    labelled = {case.source.scan_id: case for case in labeller.label(mentioned)}

    channels = further_channels([case.source for case in cases])
    has_masks = any(match.labels.path.parent.name in ("labelsTr", "labelsTs") for match in matches)
    others = [case for case in cases if case.source.scan_id not in found]
    without = [c for c in others if c.source.scan_id not in channels and not (has_masks and is_test_scan(c.source))]
    if count := len(others) - len(without):
        logger.info("Left out %d file(s) without a mask: scans in imagesTs, or further channels.", count)
    if why := _why_left_out(matches, unlisted):
        if without:
            is_expected = unlisted == "unlabelled" and not any(match.labels.is_export for match in matches)
            level = logging.INFO if is_expected else logging.WARNING
            message = f"%d of %d scans have no annotation and are left out as unlabelled ({why})."
            logger.log(level, message, len(without), len(cases))
        return labelled

    doubt = _doubt(matches, labelled.values())
    healthy = 0
    for case in _without_other_series(without, list(labelled.values()), root):
        if doubt:
            labelled[case.source.scan_id] = Unlabelled(case.source, reason=doubt)
        elif has_masks and is_in_dataset(case.source):
            labelled[case.source.scan_id] = Unlabelled(case.source, reason=_NO_MASK)
        else:
            labelled[case.source.scan_id] = Case(case.source, excluded=case.excluded)
            healthy += 1
    if doubt and without:
        logger.warning(
            "Some labels name no scan or cannot be read, so none of the %d scans without an annotation is taken as "
            "healthy.",
            len(without),
        )
    if healthy:
        logger.info("%d of %d scans have no annotation and are taken as healthy (see --unlisted).", healthy, len(cases))
    return labelled


def _why_left_out(matches: Sequence[Match], unlisted: str) -> str:
    """Why these labels, by their kind, say nothing about a scan that they do not mention."""
    if any(match.labels.is_export for match in matches):
        return "lungdet exports no file for a scan that it could not search or outline"
    if any(match.labels.is_review for match in matches):
        return "a review never makes such a scan healthy"
    if unlisted == "unlabelled":
        return "see --unlisted"
    if any(match.labels.path.match("labels/final/*") and not match.labels.name for match in matches):
        return "in MONAI Label, no one has submitted such a scan"
    if any(match.labels.rank == "original" for match in matches):
        return "in LIDC-IDRI even a healthy scan has its XML"
    return ""


def _doubt(matches: Sequence[Match], labelled: Iterable[Case]) -> str:
    """Why a scan without labels may have some after all."""
    stray = _unmatched(matches)
    errors = [labels.error for labels in stray if labels.error]
    errors += [case.reason for case in labelled if isinstance(case, Unlabelled)]
    if errors:
        return f"it has no labels, but they may be among those that cannot be read. {errors[0]}"
    if stray:
        return f"it has no labels, but {_place(stray[0])} names no scan, and may mean this one. Correct or remove that."
    return ""


def _without_other_series(without: Sequence[Case], labelled: Sequence[Case], root: Path) -> list[Case]:
    """People label one series of a study or a patient, and its nodules are in the others too."""
    ill = [case.source for case in labelled if len(case.nodules) or len(case.excluded) or isinstance(case, Unlabelled)]
    others = other_reconstructions([case.source for case in (*without, *labelled)], ill, root)
    left_out = {case.source.scan_id for case in without if case.source in others}
    if left_out:
        logger.warning(
            "%d scan(s) without labels are left out, because another series of the patient has nodules: %s. "
            "To use one as healthy, name it in a table among the labels, in a row without a position.",
            len(left_out),
            listed(sorted(left_out), 5),
        )
    return [case for case in without if case.source.scan_id not in left_out]
