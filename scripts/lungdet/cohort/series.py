"""The key `series`: one series of each study in a cohort."""

import logging
from collections.abc import Collection, Sequence
from functools import cache, partial

from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.followup.best_series import Choice, PassedOver, Survey, lie_together, most_alike, shortlist
from lungdet.followup.timeline import by_patient, by_study
from lungdet.output.step_journal import StepJournal
from lungdet.preprocess.cache import code_digest, fingerprint
from lungdet.records import ScanProfile, Source

log = logging.getLogger(__name__)


def passed_over_series(
    sources: Sequence[Source], journal: StepJournal, profile: ScanProfile | None, labelled: Collection[str] = ()
) -> list[PassedOver]:
    """All but the best of each study. A resumed run keeps its choices, so a new visit changes no earlier one."""
    passed_over, survey = [], cache(partial(_survey, profile))
    for patient in by_patient(sources):
        studies = []
        for study in by_study(patient):
            # Converted files share only a date, which may be mistyped. If so they stay apart, and follow_up says why.
            is_one = len(study) == 1 or study[0].real.study or lie_together([*map(survey, study)])
            studies += [study] if is_one else [[source] for source in study]
        keys = [[(_version(one), one.scan_id in labelled) for one in study] if study[1:] else [] for study in studies]
        choices = []
        for study, key in zip(studies, keys, strict=True):
            earlier = journal.load("series", key, partial(_restored, study)) if key else None
            choices.append(earlier or shortlist(study, survey, lambda one: one.scan_id in labelled))
        for study, key, ((chosen,), reasons) in zip(studies, keys, most_alike(choices), strict=True):
            if key:
                journal.save("series", key, reasons)
            for source in (one for one in study if one is not chosen):
                unused = " Its labels are not used." if source.scan_id in labelled else ""
                passed_over.append(PassedOver(source, chosen, reasons[source.scan_id] + unused))
                log.info("Passed over %s for %s: %s", source.scan_id, chosen.scan_id, passed_over[-1].reason)
    return passed_over


def _restored(study: Sequence[Source], reasons: dict[str, str]) -> Choice:
    return Choice([source for source in study if source.scan_id not in reasons], reasons)


def _version(source: Source) -> str:
    try:
        return fingerprint(source, source.scan_id, code_digest())
    except LungdetError:
        return source.scan_id


def _survey(profile: ScanProfile | None, source: Source) -> Survey:
    try:
        return Survey.of(read_scan(source, profile))
    except Exception:  # if no other series is better, its result will say why
        return Survey("it cannot be read")
