"""The table of scans and findings, and each scan's own section: what they hold, and in which order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from lungdet.output.results import finding_count
from lungdet.records import Result
from lungdet.report import locations
from lungdet.report.locations import Location
from lungdet.report.store import STORED_FINDINGS
from lungdet.scoring.matching import Match, Outcome

T = TypeVar("T")

FINDINGS_PER_PAGE = 6000  # shared among the scans, so that a large cohort's page still opens quickly
_OUTCOMES = {outcome: outcome.name.lower().replace("_", " ") for outcome in Outcome}
_OUTCOMES |= {Outcome.OVER_LIMIT: "over the limit", Outcome.UNUSABLE: "not counted"}


@dataclass(frozen=True, eq=False)
class ScanEntry:
    """What the page shows of one scan."""

    result: Result
    count: int  # of all its findings
    findings: list[Location]  # those that the page lists
    places: list[Location]  # that its warnings point at
    best: list[Location]  # its best detection, if it has no finding
    outcomes: list[str]  # of the listed findings, in an evaluation
    missed: int  # nodules without a finding, in an evaluation

    @property
    def locations(self) -> list[Location]:
        """Every place that may get a picture, in the page's order."""
        return [*self.places, *self.findings, *self.best]

    @property
    def kinds(self) -> list[str]:
        """The badges for its warnings."""
        return warning_kinds(self.result)

    @property
    def tone(self) -> str:
        """How it stands out on the page."""
        if not self.result.usable:
            return "unusable"
        return "warned" if self.result.warnings else ""


def scan_entries(
    results: Sequence[Result], threshold: float | None, *, matches: Sequence[Match] = (), annotated: bool = False
) -> list[ScanEntry]:
    """Unusable scans first, then those where a warning points at a place, then by their highest score."""
    counts = [finding_count(result, threshold) for result in results]
    limit = max(counts, default=0)
    if threshold is None and not annotated:
        limit = STORED_FINDINGS
    while limit > 1 and np.minimum(counts, limit).sum() > FINDINGS_PER_PAGE:
        limit -= 1
    scan_matches: Sequence[Match | None] = matches or [None] * len(results)
    entries = []
    for result, count, match in zip(results, counts, scan_matches, strict=True):
        findings = locations.findings(result, min(count, limit), match)
        best, outcomes, missed = [], [], 0
        if match:
            outcomes = [_OUTCOMES[Outcome(outcome)] for outcome in match.outcomes[: len(findings)]]
            missed = int(((match.hits < 0) | (match.hits >= count)).sum())
        elif not count and not annotated:
            best = locations.best_detection(result)
        entries.append(ScanEntry(result, count, findings, locations.warned_places(result), best, outcomes, missed))

    def order(entry: ScanEntry) -> tuple[int, bool, float]:
        best = 0 if annotated else entry.result.findings.scores.max(initial=-np.inf)
        return min(severity(entry.result), 2), not entry.places, -best

    return sorted(entries, key=order)


def by_priority(entries: Sequence[ScanEntry]) -> Iterator[Location]:
    """The order in which locations get pictures."""
    yield from round_robin([[*entry.places, *entry.findings] for entry in entries])
    yield from (location for entry in entries for location in entry.best)


def round_robin(locations_by_scan: Sequence[Sequence[T]]) -> Iterator[T]:
    """Each scan's first location, then each scan's second, and so on, so that one scan cannot take all pictures."""
    return (location for turn in zip_longest(*locations_by_scan) for location in turn if location)


def warning_kinds(result: Result) -> list[str]:
    """Short names for a scan's warnings. Those read back from a result file have no kind of their own."""
    kinds = dict.fromkeys(event.kind for event in result.warning_events)
    return ["Warning" if kind == "reported" else f"Warning: {kind.replace('_', ' ')}" for kind in kinds]


def severity(result: Result) -> int:
    """A sort key that puts the worst status first."""
    return ("failed", "degenerate", "recovered", "ok").index(result.status)
