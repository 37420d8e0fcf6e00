"""Giving each scan the labels that name it, and saying what became of the scans and labels that are left over."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.labels.common import Labels, Unlabelled, listed
from lungdet.labels.labelling import Labeller
from lungdet.labels.layouts import further_channels, is_in_dataset, is_test_scan
from lungdet.labels.search import Match
from lungdet.records import Case, Event, Source, patient_hash

logger = logging.getLogger(__name__)

EXCLUDED_TABLE = re.compile(r"excluded", re.IGNORECASE)  # LUNA16's annotations_excluded.csv lies beside annotations.csv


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
    if not matches or any(match.candidates for match in matches):
        return
    first = next((match.labels for match in matches if not match.labels.error), matches[0].labels)
    if first.error:
        raise LungdetError(first.error)
    if not (first.name or first.series):
        remedy = (
            "Name each label file, or its folder, after its scan. A table needs a column seriesuid, file or patient."
        )
    elif first.series:
        remedy = f"It is for the series {first.series[0]}. Add that scan, or name the label file after its scan."
        if first.names_slice:
            remedy = f"It is for the slice {first.series[0]}. Add the DICOM series that holds it."
    else:
        remedy = "Name each scan by its SeriesInstanceUID, its file, its folder or its PatientID."
    raise LungdetError(
        f"Nothing in {path} names a scan in {root}; the first try is {_place(first)}, read as {first.form}. {remedy}"
    )


def _place(labels: Labels) -> str:
    return f"{labels} ({labels.name!r})" if labels.quotable else str(labels)


def leftovers(matches: Sequence[Match], all_labelled: bool = False) -> list[Event]:
    """Events for the labels without a scan. `all_labelled` says that no scan is healthy for want of labels."""
    unmatched = [match.labels for match in matches if not match.candidates and match.labels.rank != "companion"]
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
    """Or our own exports. If so, a scan without labels is one that nobody has read, whatever `unlisted` says."""
    return any(match.labels.is_review or match.labels.is_export for match in matches)


def split_off_unreviewed(matches: Sequence[Match], path: Path) -> tuple[list[Match], list[Event]]:
    """Without the rows of a review that say nothing about their scan, and warnings about the scans that this leaves."""
    # Under another name, a file may have more rows for the same scan. They do not make up for these.
    begun = {(m.labels.path, source) for m in matches if not m.labels.unreviewed for source in m.candidates}
    kept = [m for m in matches if not m.labels.unreviewed or any((m.labels.path, s) in begun for s in m.candidates)]
    if matches and not kept:
        raise LungdetError(
            f"No scan in {path} is reviewed (the first: {matches[0].labels.unreviewed}). Write accept, reject or "
            "unsure in the column verdict of each row."
        )
    labelled, by_reason = by_scan(kept), defaultdict[str, list[str]](list)
    for match in matches:
        if match.labels.unreviewed:
            by_reason[match.labels.unreviewed] += [s.scan_id for s in match.candidates if s.scan_id not in labelled]
    messages = [
        f"{len(ids)} scan(s) in {path} are left out, and not taken as healthy: {listed(ids, 5)} ({reason})."
        for reason, ids in by_reason.items()
        if ids
    ]
    return kept, [*(Event("unreviewed_scans", message) for message in messages), *_retyped_ids(kept, path)]


def _retyped_ids(matches: Sequence[Match], path: Path) -> list[Event]:
    pairs = [f"{m.labels.name} is read as {m.retyped[0].scan_id}" for m in matches if len(m.retyped) == 1]
    message = f"{len(pairs)} id(s) in {path} seem to be changed by a spreadsheet: {listed(pairs, 5)}. Check them."
    return [Event("retyped_ids", message)] if pairs else []


def assign(cases: Sequence[Case], matches: Sequence[Match], labeller: Labeller, unlisted: str) -> dict[str, Case]:
    """The cases with their labels, by scan id. Those that are left out are absent."""
    found = by_scan(matches)
    lost = [m.labels.error for m in matches if m.labels.error and not m.candidates and m.labels.rank != "companion"]
    channels = further_channels([case.source for case in cases])
    has_masks = any(match.labels.path.parent.name in ("labelsTr", "labelsTs") for match in matches)
    scans: list[tuple[Case, Sequence[Labels]]] = []
    without: list[Source] = []
    not_for_training = 0
    for case in cases:
        source, files = case.source, found.get(case.source.scan_id, [])
        if files:
            if source.patient is None and (patient := next((one.patient for one in files if one.patient), "")):
                case = replace(case, source=replace(source, patient=patient_hash(patient)))
            scans.append((case, files))
        elif source.scan_id in channels or (has_masks and is_test_scan(source)):
            not_for_training += 1
        elif unlisted == "unlabelled":
            without.append(source)
        elif lost:
            reason = f"it has no labels, but they may be in a file that cannot be read. {lost[0]}"
            scans.append((Unlabelled(source, reason=reason), ()))
        elif has_masks and is_in_dataset(source):
            reason = (
                "it has no mask in labelsTr, where even a healthy scan has one. Add it, or give --unlisted unlabelled."
            )
            scans.append((Unlabelled(source, reason=reason), ()))
        else:
            without.append(source)
            scans.append((Case(source, excluded=case.excluded), ()))
    labelled = {case.source.scan_id: case for case in labeller.label(scans)}
    if unlisted == "healthy":
        for scan_id in _other_series(without, labelled, found):
            del labelled[scan_id]
        without = [source for source in without if source.scan_id in labelled]
    if without:
        fate = "taken as healthy" if unlisted == "healthy" else "left out as unlabelled"
        # In MONAI Label such a scan is usually one that no one has opened yet. In LIDC-IDRI every scan has its XML.
        is_doubtful = any(m.labels.path.parent.name == "final" or m.labels.rank == "original" for m in matches)
        level = logging.WARNING if is_doubtful and unlisted == "healthy" else logging.INFO
        hint = "a review never makes such a scan healthy" if has_review(matches) else "see --unlisted"
        if any(match.labels.is_export for match in matches):
            level, hint = logging.WARNING, "lungdet exports no file for a scan that it could not search or outline"
        logger.log(level, "%d of %d scans have no annotation and are %s (%s).", len(without), len(cases), fate, hint)
    if not_for_training:
        logger.info("Left out %d file(s) without a mask: scans in imagesTs, or further channels.", not_for_training)
    return labelled


def _other_series(without: Sequence[Source], cases: Mapping[str, Case], found: Mapping[str, list[Labels]]) -> list[str]:
    """The scans to leave out: collections outline one series of a patient, and its nodules are in the others too."""
    ill = [case.source for case in cases.values() if len(case.nodules) or isinstance(case, Unlabelled)]
    outlined = {s.group for s in ill if s.patient and any(labels.series for labels in found.get(s.scan_id, ()))}
    others = {source.group for source in ill if source.patient} - outlined
    if doubtful := [source.scan_id for source in without if source.group in others]:
        logger.warning(
            "%d scan(s) without labels are taken as healthy, although another scan of the patient has nodules: %s. "
            "If they show those nodules too, give --unlisted unlabelled.",
            len(doubtful),
            listed(doubtful, 5),
        )
    if left_out := [source.scan_id for source in without if source.group in outlined]:
        logger.warning(
            "%d scan(s) without labels are left out, because another series of the patient has nodules: %s. "
            "To use one as healthy, name it in a table among the labels, in a row without a position.",
            len(left_out),
            listed(left_out, 5),
        )
    return left_out
