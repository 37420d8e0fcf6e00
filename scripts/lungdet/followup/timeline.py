"""Which scans are one visit of one patient, and in which order the visits came."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from lungdet.labels.common import listed
from lungdet.records import Result, Source, patient_groups
from lungdet.scans.tags import Tags, read_tags

_REMEDY = "Give each scan's patient and date in a table, as --visits."
_NLST_DATES = {"1999-01-02", "2000-01-02", "2001-01-02"}  # codes for the three rounds, the same for everybody


def by_patient(sources: Sequence[Source]) -> list[list[Source]]:
    """The scans of each patient, in the order of their first scans."""
    patients = defaultdict(list)
    for source, group in zip(sources, patient_groups(sources), strict=True):
        patients[group].append(source)
    return list(patients.values())


def by_study(sources: Sequence[Source]) -> list[list[Source]]:
    """The series of each of one patient's studies. Converted files have no UID, so those of one day are one study."""
    studies = defaultdict(list)
    for source in sources:
        day, study = source.info.day, source.real.study
        studies[(study, day) if study or day is not None else source.scan_id].append(source)
    return list(studies.values())


class Timeline:
    """One patient's visits, earliest first. `problem` says why they cannot be followed, and is else empty."""

    def __init__(self, results: Sequence[Result], *, has_table: bool) -> None:
        self._tags = {result.source.scan_id: read_tags(result.source.real) for result in results}
        self._has_table = has_table
        self.results = sorted(results, key=self._time)
        usable = [result for result in self.results if result.usable]
        self.problem = self._two_people() or self._unknown_order(usable)

    @property
    def has_coded_dates(self) -> bool:
        """Whether the days are counted from dates that give only the order of the visits."""
        dates = [self._tags_of(result).study_date for result in self.results]
        if not all(date and date.isoformat() in _NLST_DATES for date in dates):
            return False
        return [date and dates[0] and (date - dates[0]).days for date in dates] == [one.day for one in self.results]

    def _tags_of(self, result: Result) -> Tags:
        return self._tags[result.source.scan_id]

    def _time(self, result: Result) -> tuple[bool, int, float]:
        return result.day is None, result.day or 0, self._tags_of(result).study_seconds or 0

    def _two_people(self) -> str:
        if self._has_table:  # it overrules the headers
            return ""
        for name in ("sex", "birth_date"):
            if len({getattr(tags, name) for tags in self._tags.values()} - {None}) > 1:
                return (
                    f"The scans with this PatientID differ in the patient's {name.replace('_', ' ')}, so they seem to "
                    f"be of two people. {_REMEDY}"
                )
        return ""

    def _unknown_order(self, usable: Sequence[Result]) -> str:
        undated = [result.source.scan_id for result in usable if result.day is None]
        if undated and len(usable) > 1:
            return (
                f"There is no valid date for {listed(undated, 5)}, so the order of the visits is not known. {_REMEDY}"
            )
        for first, second in pairwise(usable):
            has_times = all(self._tags_of(result).study_seconds is not None for result in (first, second))
            if self._time(first) == self._time(second) or (first.day == second.day and not has_times):
                return (
                    f"{first.source.scan_id} and {second.source.scan_id} are different studies with one date, and "
                    f"no time tells their order. It may be mistyped, or an anonymiser's. {_REMEDY}"
                )
        return ""
