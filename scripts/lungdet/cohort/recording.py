"""Running a loop over scans so that it can resume: the journal, the log, and the files at the end."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

from lungdet import distributed
from lungdet.cohort.loop import ScanLoop
from lungdet.cohort.privacy import hidden_cases
from lungdet.cohort.results import archive_earlier_results, conclude, write_outputs
from lungdet.errors import LungdetError
from lungdet.followup.best_series import PassedOver
from lungdet.measurement.corrections import with_review
from lungdet.measurement.findings import FAILED
from lungdet.output.folder import PASSED_OVER
from lungdet.output.health import HealthLog
from lungdet.output.journal import Journal
from lungdet.phrases import counted
from lungdet.preprocess.cache import code_digest, fingerprint
from lungdet.records import Case, Result
from lungdet.report.pictures import picture_window
from lungdet.report.store import PictureStore
from lungdet.scoring.evaluation import Evaluation
from lungdet.settings import Settings

log = logging.getLogger(__name__)

Scorer = Callable[[list[Result], list[Case]], Evaluation]


def run_recorded(
    settings: Settings,
    loop: ScanLoop,
    about: dict[str, Any],
    digests: object = None,
    *,
    score: Scorer | None = None,
    annotated: bool = False,
    passed_over: Sequence[PassedOver] = (),
) -> None:
    """`about` goes into run.json. With `digests` of the config's parts, it must cover all that shapes a result.

    `annotated` says that the findings are the user's own.
    """
    results, pictures = run_journalled(settings, loop, about, digests, score=score, passed_over=passed_over)
    if annotated:
        results = list(map(with_review, results, loop.cases))
    extras: dict[str, Any] = {"pictures": pictures, "annotated": annotated, "passed_over": passed_over}
    if distributed.is_main_process():
        write_outputs(settings, results, loop.evaluation, about, **extras)
    conclude(results, settings)


def run_journalled(
    settings: Settings,
    loop: ScanLoop,
    about: dict[str, Any],
    digests: object,
    *,
    score: Scorer | None = None,
    passed_over: Sequence[PassedOver] = (),
    also_writes: Sequence[str] = (),
) -> tuple[list[Result], PictureStore]:
    """Make room for the result files and `also_writes`, and give every scan its result and its pictures."""
    loop.loader.dataset.cases = hidden_cases(loop.cases, settings)  # a host or an override may have brought its own
    cases = {case.source.scan_id: case for case in loop.cases}
    others = [*also_writes, PASSED_OVER] if passed_over else also_writes
    archive_earlier_results(settings, list(cases), labelled=score is not None, measured=True, others=others)

    journal, health = Journal(settings.outputs / "journal"), HealthLog(settings.outputs)
    pictures, mine = PictureStore(journal.folder, picture_window(about)), distributed.shard(loop.cases)
    entries = {case.source.scan_id: entry_name(case, about, digests) for case in mine}
    if settings.resume:
        earlier = (journal.load(entries[case.source.scan_id], case.source) for case in mine)
        loop.done = {result.source.scan_id: result for result in earlier if result and _is_final(result)}
        log.info("%d scans were finished before.", len(loop.done))
    hidden = None if distributed.is_main_process() else True
    bar = tqdm(total=len(entries), initial=len(loop.done), unit="scan", disable=hidden)

    def record(output: dict[str, Any]) -> None:
        result, scan_id = output["pred"], output["pred"].source.scan_id
        pictures.take(result, output["scan"], cases[scan_id] if score else None)
        journal.save(entries[scan_id], result)
        found = counted(len(result.measurements), "finding") if result.usable else "no usable result"
        log.info("%s: %s, %s in %.1f s (%s).", scan_id, result.status, found, output["seconds"], output["searched"])
        for event in result.events:
            health.add(event, scan_id=scan_id)
        bar.update()

    loop.after_scan = record
    loop.score = score and (lambda results: score(results, loop.cases))
    with bar, health.grouping_warnings():
        loop.run()
    return loop.results, pictures


def _is_final(result: Result) -> bool:
    """A scan, its measurement or a member of an ensemble may have failed for lack of memory, or an offline disk."""
    part_failed = any(event.kind == FAILED or event.details.get("failed") is True for event in result.events)
    return result.status != "failed" and not part_failed


def entry_name(case: Case, about: dict[str, Any], digests: object) -> str:
    """The name of a scan's journal entry. It changes with anything that shapes the result."""
    outlines = [outline and (outline.fraction.tobytes(), outline.affine.tolist()) for outline in case.outlines]
    labels = (type(case).__name__, case.nodules.boxes.tolist(), case.nodules.labels.tolist(), case.unsized, outlines)
    try:
        return fingerprint(case.source, case.source.scan_id, labels, about, digests, code_digest())
    except LungdetError:  # reading it will fail too, and failures are never reused
        return "unreadable"
