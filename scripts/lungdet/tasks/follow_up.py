"""Detecting in each visit of a cohort, and following every patient's nodules over time."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lungdet import distributed
from lungdet.cohort.following import Follower
from lungdet.cohort.inputs import labels_to_follow
from lungdet.cohort.loop import Cohort
from lungdet.cohort.recording import entry_name, run_journalled
from lungdet.cohort.results import conclude, write_outputs
from lungdet.errors import LungdetError
from lungdet.followup.patient import Patient
from lungdet.output.folder import FOLLOW_UP, GROWTH, VISITS
from lungdet.output.step_journal import StepJournal
from lungdet.phrases import counted
from lungdet.pipeline.measuring import measurement_origin
from lungdet.records import Result
from lungdet.report.store import PictureStore
from lungdet.settings import Settings
from lungdet.tasks.detect import build_cohort, choose_series, describe_run

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FollowUp:
    """What `lungdet.follow_up` returns. A row is a dictionary, with None for an empty cell."""

    growth: list[dict[str, Any]]  # the rows of growth.csv
    visits: list[dict[str, Any]]  # of visits.csv
    results: Sequence[Result]  # of each scan that was searched
    problems: list[str]  # why labels were not used, or scans not followed


def run(settings: Settings, config: "BundleConfig | None") -> None:
    """Raises at the end if a scan is unusable, or was not followed."""
    conclude_follow_up(follow_cohort(settings, config), settings)


def follow_cohort(settings: Settings, config: "BundleConfig | None") -> FollowUp:
    """Do the work and write the files."""
    cohort = build_cohort(settings, config)
    _require_lung_nodules(cohort)
    assert cohort.pipeline.measuring is not None
    labels, problems = labels_to_follow(settings)
    settings, about, digests = describe_run(settings, cohort, config)
    passed_over = choose_series(settings, cohort, labels or (), drop=settings.series != "all")
    results, pictures = run_journalled(
        settings, cohort, about, digests, passed_over=passed_over, also_writes=(GROWTH, VISITS)
    )

    folder, left_out = pictures.folder / FOLLOW_UP, {one.source.scan_id for one in passed_over}
    follower = Follower(
        cohort.pipeline.measuring,
        settings.classes or (),
        StepJournal(folder, settings.resume),
        PictureStore(folder),
        {case.source.scan_id: entry_name(case, about, digests) for case in cohort.cases},
        labels,
        has_table=settings.visits is not None,
    )
    patients = follower.follow_all([result for result in results if result.source.scan_id not in left_out])
    _log_patients(patients)
    about |= {"follows": "findings" if labels is None else "labels"}
    if distributed.is_main_process():
        write_outputs(settings, results, None, about, pictures=pictures, passed_over=passed_over, patients=patients)
    problems += [f"{one.name}: {problem}" for one in patients for problem in dict.fromkeys(one.problems.values())]
    growth = [row for patient in patients for row in patient.growth_rows()]
    return FollowUp(growth, [row for patient in patients for row in patient.visit_rows()], results, problems)


def conclude_follow_up(done: FollowUp, settings: Settings) -> None:
    """Raise if anything is missing from the tables."""
    conclude(done.results, settings)
    if done.problems:
        raise LungdetError(
            f"The follow-up has {counted(len(done.problems), 'problem')}; all else is written. See {VISITS} and the "
            f"log. The first: {done.problems[0]}"
        )


def _require_lung_nodules(cohort: Cohort) -> None:
    pipeline = cohort.pipeline
    if pipeline.network.recipe.domain != "lung_nodules":
        raise LungdetError("follow_up is for nodules in human lungs, and these weights are not. Give other --weights.")
    if measurement_origin(pipeline.measuring)["measurement"] in ("off", "missing"):
        raise LungdetError("follow_up needs each nodule's size, but measurement is off. Give --measurement shipped.")
    if pipeline.threshold is None:
        raise LungdetError("These weights store no threshold, so every box would be a nodule. Give --threshold.")


def _log_patients(patients: Sequence[Patient]) -> None:
    last = Counter(patient.visits[-1].category or "none" for patient in patients)
    tally = ", ".join(f"{count} in {category}" for category, count in sorted(last.items()))
    log.info(
        "Lung-RADS at the last visit of %s: %s. See %s and %s.",
        counted(len(patients), "patient"),
        tally,
        GROWTH,
        VISITS,
    )
    if len(patients) > 1 and all(len(patient.visits) == 1 for patient in patients):
        log.warning(
            "No patient has two visits, so each scan is read as a baseline. Only DICOM names its patient and date: "
            "if some scans are of one person, give a table with scan_id, patient and date as --visits."
        )
