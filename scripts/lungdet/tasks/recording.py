"""Running a loop over scans so that it can resume: the journal, the log, pseudonyms, and the files at the end."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.inference.cohort import ScanLoop
from lungdet.measurement.findings import FAILED
from lungdet.output.health import HealthLog
from lungdet.output.journal import Journal
from lungdet.output.pseudonyms import Pseudonyms
from lungdet.output.report.pictures import picture_window
from lungdet.output.report.store import PictureStore
from lungdet.preprocess.cache import code_digest, fingerprint
from lungdet.records import Case, Result
from lungdet.scoring.evaluation import Evaluation
from lungdet.scoring.wording import counted
from lungdet.settings import Settings
from lungdet.tasks.results import archive_earlier_results, conclude, write_outputs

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
) -> None:
    """`about` goes into run.json. With `digests` of the config's parts, it must cover all that shapes a result.

    `annotated` says that the findings are the user's own.
    """
    sources = [case.source for case in loop.cases]
    key_file = settings.pseudonyms
    pseudonyms = distributed.from_main_process(lambda: Pseudonyms(key_file, sources)) if key_file else None

    def shown(result: Result) -> Result:
        return pseudonyms.result(result) if pseudonyms else result

    cases = {
        case.source.scan_id: replace(case, source=pseudonyms.source(case.source)) if pseudonyms else case
        for case in loop.cases
    }
    scan_ids = [case.source.scan_id for case in cases.values()]
    archive_earlier_results(settings, scan_ids, labelled=score is not None, measured=True)

    journal, health = Journal(settings.outputs / "journal"), HealthLog(settings.outputs)
    pictures, mine = PictureStore(journal.folder, picture_window(about)), distributed.shard(loop.cases)
    entries = {case.source.scan_id: _entry_name(case, about, digests) for case in mine}
    if settings.resume:
        earlier = (journal.load(entries[case.source.scan_id], case.source) for case in mine)
        loop.done = {result.source.scan_id: result for result in earlier if result and _is_final(result)}
        log.info("%d scans were finished before.", len(loop.done))
    hidden = None if distributed.is_main_process() else True
    bar = tqdm(total=len(entries), initial=len(loop.done), unit="scan", disable=hidden)

    def record(output: dict[str, Any]) -> None:
        real_id, result = output["pred"].source.scan_id, shown(output["pred"])
        pictures.take(result, output["scan"], cases[real_id] if score else None)
        journal.save(entries[real_id], result)
        found = counted(len(result.measurements), "finding") if result.usable else "no usable result"
        scan_id, seconds = result.source.scan_id, output["seconds"]
        log.info("%s: %s, %s in %.1f s (%s).", scan_id, result.status, found, seconds, output["searched"])
        for event in result.events:
            health.add(event, scan_id=scan_id)
        bar.update()

    loop.after_scan = record
    loop.score = score and (lambda results: score(list(map(shown, results)), list(cases.values())))
    with bar, health.grouping_warnings():
        loop.run()

    results = list(map(shown, loop.results))
    if distributed.is_main_process():
        write_outputs(settings, results, loop.evaluation, about, sources, pictures=pictures, annotated=annotated)
    conclude(results, settings)


def _is_final(result: Result) -> bool:
    """A scan, its measurement or a member of an ensemble may have failed for lack of memory, or an offline disk."""
    part_failed = any(event.kind == FAILED or event.details.get("failed") is True for event in result.events)
    return result.status != "failed" and not part_failed


def _entry_name(case: Case, about: dict[str, Any], digests: object) -> str:
    """The name of a scan's journal entry. It changes with anything that shapes the result."""
    outlines = [outline and (outline.fraction.tobytes(), outline.affine.tolist()) for outline in case.outlines]
    labels = (type(case).__name__, case.nodules.boxes.tolist(), case.nodules.labels.tolist(), case.unsized, outlines)
    try:
        return fingerprint(case.source, case.source.scan_id, labels, about, digests, code_digest())
    except LungdetError:  # reading it will fail too, and failures are never reused
        return "unreadable"
