"""Writing a cohort's result files, and deciding how its run ends."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lungdet import distributed
from lungdet.anatomy.reading import read_scan
from lungdet.errors import LungdetError
from lungdet.files import write_json
from lungdet.followup.best_series import PassedOver
from lungdet.followup.patient import Patient
from lungdet.measurement.findings import count_findings, unmeasured
from lungdet.output.folder import AGREEMENT, DETECTIONS, FINDINGS, RESULTS, SCORES, archive
from lungdet.output.follow_up import write_follow_up, write_passed_over
from lungdet.output.health import HealthLog, health_record
from lungdet.output.ownership import file_digest
from lungdet.output.results import write_evaluation, write_findings, write_results
from lungdet.output.viewers.exports import export_paths, write_exports
from lungdet.phrases import counted
from lungdet.records import Result, Status
from lungdet.report.pages import write_detection_report, write_evaluation_report
from lungdet.report.store import PictureStore
from lungdet.scoring.evaluation import Evaluation, summary
from lungdet.settings import Settings

log = logging.getLogger(__name__)

RUN_FORMAT_VERSION = 1
_UNUSABLE: dict[Status, str] = {"failed": "failed", "degenerate": "are degenerate"}


def archive_earlier_results(
    settings: Settings,
    scan_ids: Collection[str],
    *,
    labelled: bool,
    measured: bool = False,
    keep: Collection[str] = (),
    others: Collection[str] = (),
) -> None:
    """Before any work: move earlier results aside, and refuse to overwrite what is not ours."""
    writes = [*DETECTIONS, settings.output_filename, *export_paths(scan_ids, settings.export), *others]
    if labelled:
        writes += SCORES
    if measured:
        writes.append(FINDINGS)
    if labelled and measured:
        writes += AGREEMENT
    names = [name for name in (*RESULTS, settings.output_filename) if name not in keep]
    distributed.from_main_process(lambda: archive(settings.outputs, names, writes=writes, inputs=settings.paths))


def write_outputs(
    settings: Settings,
    results: Sequence[Result],
    evaluation: Evaluation | None,
    about: dict[str, Any],
    *,
    pictures: PictureStore | None = None,
    annotated: bool = False,
    passed_over: Sequence[PassedOver] = (),
    patients: Sequence[Patient] | None = None,
) -> None:
    """Results that come without `pictures` are a cross-validation's: they are not measured, and get no findings.csv."""
    folder = settings.outputs
    write_results(folder, results, settings.output_filename)
    run = {"format_version": RUN_FORMAT_VERSION, **about}
    HealthLog(folder).replace(
        health_record(event, scan_id=result.source.scan_id) for result in results for event in result.events
    )
    if pictures is None:
        counts = [count_findings(result.findings, settings.threshold) for result in results]
        results = [replace(r, measurements=unmeasured(count)) for r, count in zip(results, counts, strict=True)]
    else:
        table = write_findings(folder, results)
        _log_findings(results, table)
        run["findings_sha256"] = file_digest(table)
    if passed_over:
        write_passed_over(folder, passed_over)
    if patients is not None:
        run |= write_follow_up(folder, patients)
    write_json(folder / "run.json", run)
    if evaluation is None:
        write_detection_report(
            folder,
            results,
            about,
            read_scan,
            settings.threshold,
            store=pictures,
            annotated=annotated,
            passed_over=passed_over,
            patients=patients,
        )
    else:
        write_evaluation(folder, evaluation, about)
        write_evaluation_report(folder, evaluation, results, about, read_scan, store=pictures)
        log.info("%s", summary(evaluation))
    classes = settings.classes or ()
    write_exports(folder, results, settings.export, classes, settings.threshold, annotated=annotated)


def _log_findings(results: Sequence[Result], path: Path) -> None:
    measurements = [measurement for result in results for measurement in result.measurements]
    found, scans = counted(len(measurements), "finding"), counted(sum(bool(r.measurements) for r in results), "scan")
    log.info("%s in %s. The table is %s.", found, scans, path)
    if empty := [measurement for measurement in measurements if measurement.volume_mm3 is None]:
        log.info("%d of them have no size, and their notes say why. The first: %s", len(empty), empty[0].note)


def conclude(results: Sequence[Result], settings: Settings) -> None:
    """Log the tally of statuses, and raise if a scan has no usable result."""
    counts = Counter(result.status for result in results)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("ok", "recovered", "degenerate", "failed"))
    warned = sum(result.usable and bool(result.warnings) for result in results)
    with_warnings = f"; {warned} of the usable ones with warnings" if warned else ""
    log.info("Scans: %s%s. The report is %s.", tally, with_warnings, settings.outputs / "report.html")
    if unusable := [result for result in results if not result.usable]:
        how = " or ".join(words for status, words in _UNUSABLE.items() if counts[status])
        raise LungdetError(
            f"{len(unusable)} of {len(results)} scans {how}, and must not be read as free of nodules; see scans.csv. "
            f"The first: {unusable[0].error}"
        )
    if settings.strict and counts["ok"] < len(results):
        raise LungdetError(f"Not every scan is ok ({tally}), and strict is set. See scans.csv and health.jsonl.")
