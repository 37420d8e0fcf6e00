"""Following a cohort's patients, one at a time and with two scans in memory. No patient ends the run."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from tqdm import tqdm

from lungdet import distributed
from lungdet.anatomy.reading import read_scan
from lungdet.assessment.lung_rads import ORDER, Rating
from lungdet.detector.cpu.memory import release_freed_memory
from lungdet.errors import WriteError, describe
from lungdet.followup.candidates import detections, not_in, with_labels
from lungdet.followup.elastix import register
from lungdet.followup.history import Entry, history
from lungdet.followup.numbering import Numbered, number_tracks
from lungdet.followup.pairs import Link, Pair
from lungdet.followup.patient import Patient, Visit, rate_visit, uncounted
from lungdet.followup.registration import MIN_SIMILARITY, Registration
from lungdet.followup.sightings import Sighting
from lungdet.followup.timeline import Timeline, by_patient
from lungdet.followup.tracking import Track, same_chest, track_nodules
from lungdet.labels.checks import box_problems
from lungdet.labels.common import Unlabelled
from lungdet.measurement.corrections import with_review
from lungdet.measurement.findings import FindingMeasurer
from lungdet.output.journal import restored_result, stored_result
from lungdet.output.step_journal import StepJournal
from lungdet.output.stored_pairs import restored_links
from lungdet.phrases import counted
from lungdet.records import Case, Result, Scan
from lungdet.report.patients import nodule_locations
from lungdet.report.store import PictureStore
from lungdet.scans.reading import open_scan

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Follower:
    """What all patients of a run share."""

    measuring: FindingMeasurer
    classes: Sequence[str]
    journal: StepJournal
    pictures: PictureStore
    versions: Mapping[str, str]  # by scan id: a name that changes with the scan and with all that shapes its result
    labels: Mapping[str, Case] | None  # by scan id; None follows the findings
    has_table: bool  # of visits

    def follow_all(self, results: Sequence[Result]) -> list[Patient]:
        """`results` has one scan for each visit. Every rank gets all patients."""
        by_id = {result.source.scan_id: result for result in results}
        groups = list(enumerate(by_patient([result.source for result in results])))
        hidden = None if distributed.is_main_process() else True
        followed = []
        for index, sources in tqdm(distributed.shard(groups), unit="patient", disable=hidden):
            followed.append((index, self._follow([by_id[source.scan_id] for source in sources])))
            release_freed_memory()
        return [patient for _, patient in sorted(distributed.all_gather(followed), key=lambda pair: pair[0])]

    def _follow(self, results: Sequence[Result]) -> Patient:
        start, timeline = time.monotonic(), Timeline(results, has_table=self.has_table)
        try:
            patient = _Visits(self, timeline).patient()
        except WriteError:
            raise
        except Exception as error:
            patient = _not_followed(timeline.results, f"This patient could not be followed: {describe(error)}")
        for problem in dict.fromkeys(patient.problems.values()):
            log.warning("%s: %s", patient.name, problem)
        changes = Counter(entries[-1].change for entries in patient.nodules.values())
        nodules = ", ".join(f"{count} {change}" for change, count in changes.most_common()) or "none followed"
        visits = counted(len(results), "visit")
        log.info("%s: %s in %.1f s; at the last, %s.", patient.name, visits, time.monotonic() - start, nodules)
        return patient


def _not_followed(results: Sequence[Result], problem: str) -> Patient:
    visits = [Visit(result, None, *rate_visit(result, {}, 0, problem)) for result in results]
    return Patient(visits, {}, {result.source.scan_id: problem for result in results})


class _Visits:
    """The work on one patient. A visit is known by its index in the timeline."""

    def __init__(self, run: Follower, timeline: Timeline) -> None:
        self._run, self._timeline, self._results = run, timeline, timeline.results
        self._ids = [result.source.scan_id for result in self._results]
        self._scans: dict[int, Scan] = {}
        self._registrations: dict[tuple[int, int], Registration] = {}

    def patient(self) -> Patient:
        if self._timeline.problem:
            return _not_followed(self._results, self._timeline.problem)
        usable = [index for index, result in enumerate(self._results) if result.usable]
        followed = same_chest(usable, lambda first, second: self._registration(first, second).is_trusted)
        problems = {index: self._other_chest(index, followed) for index in usable if index not in followed}
        problems |= self._unusable_labels
        candidates = {index: self._candidates(index) for index in followed}
        tracks = self._numbered(track_nodules(candidates, self._links))
        for index in self._labels.keys() - problems.keys():
            for track in tracks.values():
                if (sighting := track.sightings.get(index)) and not sighting.is_followed:
                    track.sightings[index] = replace(sighting, is_unlabelled=True)
        coded = self._timeline.has_coded_dates
        nodules = {number: history(track, self._results, has_coded_dates=coded) for number, track in tracks.items()}
        visits = [self._visit(index, nodules, followed, problems.get(index, "")) for index in range(len(self._results))]
        patient = Patient(visits, nodules, {self._ids[index]: problem for index, problem in problems.items()})
        locations = nodule_locations(patient).values()
        for index in reversed(followed):  # the last scans are still in memory
            own = filter(None, (of_nodule[index] for of_nodule in locations))
            self._run.pictures.keep(
                self._results[index].source, own, partial(self._scan, index, index - 1), *self._version(index)
            )
        return patient

    @cached_property
    def _labels(self) -> dict[int, Case]:
        labels = self._run.labels or {}
        return {index: labels[scan_id] for index, scan_id in enumerate(self._ids) if scan_id in labels}

    @cached_property
    def _unusable_labels(self) -> dict[int, str]:
        """Why a visit's labels are not followed."""
        problems = {}
        for index, case in self._labels.items():
            if isinstance(case, Unlabelled):
                problems[index] = case.problem.message
            elif len(case.nodules) and self._results[index].usable:
                grid = open_scan(case.source).grid
                if errors := [event for event in box_problems(case, grid.shape, grid.affine) if event.is_error]:
                    problems[index] = errors[0].message
        return problems

    def _visit(
        self, index: int, nodules: Mapping[int, Sequence[Entry]], followed: Sequence[int], problem: str
    ) -> Visit:
        result = self._results[index]
        category, reason = rate_visit(result, nodules, index, problem)
        other = self._uncounted(index, nodules, followed)
        if other and category != "0" and ORDER.index(other.category) > ORDER.index(category):
            return Visit(result, index + 1, None, f"{other.rule} Otherwise {category}: {reason}")
        return Visit(result, index + 1, category, f"{reason} {other.rule}" if other else reason)

    def _uncounted(self, index: int, nodules: Mapping[int, Sequence[Entry]], followed: Sequence[int]) -> Rating | None:
        """With labels: what this visit shows beside them, and no reader has dismissed."""
        if self._run.labels is None or index not in followed:
            return None
        if index in self._labels:
            unsure = len(self._labels[index].excluded)
            return Rating("2", f"Not counted: {counted(unsure, 'excluded or unsure finding')}.") if unsure else None
        taken = {own.finding for entries in nodules.values() if (own := entries[index].sighting)}
        others = [one for one in detections(self._results[index]) if one.finding and one.finding not in taken]
        read = [other for other in followed if other in self._labels and other not in self._unusable_labels]
        if others and read:
            nearest = min(read, key=lambda other: abs(other - index))
            others = not_in(self._results[nearest], others, self._registration(index, nearest))
        if not others:
            return None
        category, rule = uncounted(others)
        return Rating(category, f"This visit has no labels. {rule}")

    def _other_chest(self, index: int, followed: Sequence[int]) -> str:
        earlier = [other for other in followed if other < index]
        other = earlier[-1] if earlier else followed[0]
        similarity = self._registration(other, index).similarity
        return (
            f"{self._ids[index]} and {self._ids[other]} do not seem to be the same chest: their lungs' vessels do not "
            f"match (similarity {similarity:.2f}, under {MIN_SIMILARITY}), so the registration cannot be trusted. They "
            "may be of two people, or share too little lung. Check whose scans they are, and correct it with --visits."
        )

    def _scan(self, index: int, keep: int | None = None) -> Scan:
        if index not in self._scans:
            self._scans = {other: scan for other, scan in self._scans.items() if other == keep}
            self._scans[index] = read_scan(self._results[index].source)
        return self._scans[index]

    def _both(self, first: int, second: int) -> tuple[Scan, Scan]:
        return self._scan(first, keep=second), self._scan(second, keep=first)

    def _version(self, *indices: int) -> list[str]:
        return [self._run.versions[self._ids[index]] for index in indices]

    def _registration(self, first: int, second: int) -> Registration:
        if first > second:
            return self._registration(second, first).inverted()
        if (first, second) not in self._registrations:
            key = self._version(first, second)
            self._registrations[first, second] = self._run.journal.once(
                "registration", key, lambda: register(*self._both(first, second)), Registration.restored
            )
        return self._registrations[first, second]

    def _candidates(self, index: int) -> list[Sighting]:
        result, case, run = self._results[index], self._labels.get(index), self._run
        if case is None or not len(case.nodules) or index in self._unusable_labels:
            return detections(result, are_followed=run.labels is None)
        entry: dict[str, Any] = run.journal.once(
            "labels",
            (self._version(index), case.nodules, case.unsized, case.outlines),
            lambda: stored_result(run.measuring.annotated(case, self._scan(index), run.classes)),
            dict,
        )
        return with_labels(result, case, with_review(restored_result(entry, case.source), case))

    def _links(
        self, first: int, second: int, nodules: Sequence[Sighting], candidates: Sequence[Sighting]
    ) -> list[Link] | None:
        if not (registration := self._registration(first, second)).is_trusted:
            return None

        def work() -> list[Link]:
            return Pair(*self._both(first, second), registration, self._run.measuring.at).follow(nodules, candidates)

        return self._run.journal.once(
            "links", (self._version(first, second), nodules, candidates), work, restored_links
        )

    def _numbered(self, tracks: Sequence[Track]) -> dict[int, Track]:
        journal = self._run.journal
        earlier = [journal.load("numbers", scan_id, lambda rows: [*map(Numbered._make, rows)]) for scan_id in self._ids]
        numbered, places = number_tracks(tracks, [own or [] for own in earlier])
        for scan_id, own in zip(self._ids, places, strict=True):
            journal.save("numbers", scan_id, own)
        return numbered
