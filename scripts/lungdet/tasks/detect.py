"""Running a cohort, with labels or without, and writing what came of it."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.files import write_json
from lungdet.inference.cohort import Cohort, ScanDataset, ScanLoader
from lungdet.output.folder import RESULTS, archive
from lungdet.output.health import HealthLog, health_record
from lungdet.output.journal import Journal
from lungdet.output.pseudonyms import Pseudonyms
from lungdet.output.report.pages import write_detection_report, write_evaluation_report
from lungdet.output.results import write_evaluation, write_results
from lungdet.output.viewers.exports import write_exports
from lungdet.preprocess.cache import fingerprint
from lungdet.records import Case, Result, Scan, Source
from lungdet.scans.reading import read_scan
from lungdet.scoring.evaluation import evaluate, summary
from lungdet.settings import Settings
from lungdet.tasks.inputs import cases_to_detect
from lungdet.tasks.networks import provenance, trained_network

log = logging.getLogger(__name__)

RUN_FORMAT_VERSION = 1


def plain_cohort(settings: Settings) -> Cohort:
    """What configs/inference.json wires together, for a command line that overrides none of its parts."""
    network = trained_network(settings)
    loader = ScanLoader(ScanDataset(cases_to_detect(settings), settings, network))
    return Cohort(settings, network, loader, settings.infer_patch_size, labelled=False)


def detect(cohort: Cohort) -> None:
    settings, recipe = cohort.settings, cohort.network.recipe
    sources = [case.source for case in cohort.cases]
    if not sources:
        raise LungdetError("No scans were given. Give a file or a folder with --input, or --data_list_file_path.")
    names = None
    if settings.pseudonyms:
        names = distributed.all_gather(
            [Pseudonyms(settings.pseudonyms, sources)] if distributed.is_main_process() else []
        )[0]
    if distributed.is_main_process():
        archive(settings.outputs, [*RESULTS, settings.output_filename])
    window = cohort.new_detector().window
    about = provenance(cohort.network, cohort.precision, crop_to_lungs=settings.crop_to_lungs, window=window)

    journal = Journal(settings.outputs / "journal")
    entries = {case.source.scan_id: _entry_name(case, about) for case in distributed.shard(cohort.cases)}
    if settings.resume:
        earlier = (journal.load(entries[source.scan_id], source) for source in distributed.shard(sources))
        # What failed may have failed for want of memory, or of a disk that is now back.
        cohort.done = {r.source.scan_id: r for r in earlier if r is not None and r.status != "failed"}
        log.info("%d scans were finished before.", len(cohort.done))
    health = HealthLog(settings.outputs)

    with tqdm(
        total=len(entries),
        initial=len(cohort.done),
        unit="scan",
        disable=None if distributed.is_main_process() else True,
    ) as bar:

        def record(output: dict[str, Any]) -> None:
            shown = names.result(output["pred"]) if names else output["pred"]
            journal.save(entries[output["pred"].source.scan_id], shown)
            count, scan_id = len(shown.findings), shown.source.scan_id
            log.info(
                "%s: %s, %d boxes in %.1f s (%s).", scan_id, shown.status, count, output["seconds"], output["searched"]
            )
            for event in shown.events:
                health.add(event, scan_id=scan_id)
            bar.update()

        cohort.after_scan = record
        cohort.run()

    threshold = recipe.threshold if settings.threshold is None else settings.threshold
    settings = replace(settings, threshold=threshold, classes=recipe.classes)
    about["settings"] |= {"threshold": threshold, "classes": list(recipe.classes)}
    results = [names.result(result) for result in cohort.results] if names else cohort.results
    if distributed.is_main_process():
        cases = [replace(case, source=result.source) for case, result in zip(cohort.cases, results, strict=True)]
        write_outputs(settings, results, cases if cohort.labelled else None, about, recipe.patients or None, sources)
    conclude(results, settings)


def _entry_name(case: Case, about: dict[str, Any]) -> str:
    try:
        return fingerprint(case.source, case.source.scan_id, case.nodules.boxes.tolist(), about)
    except LungdetError:  # reading it will fail too, and failures are never reused
        return "unreadable"


def write_outputs(
    settings: Settings,
    results: Sequence[Result],
    cases: Sequence[Case] | None,
    about: dict[str, Any],
    trained_on: Collection[str] | None,
    sources: Sequence[Source] = (),
) -> None:
    """`sources` are the scans' true places, where the results go under pseudonyms."""
    folder = settings.outputs
    places = {result.source.scan_id: source for result, source in zip(results, sources, strict=False)}

    def read(source: Source) -> Scan:
        try:
            return read_scan(places.get(source.scan_id, source))
        except LungdetError:
            raise LungdetError("The scan could not be read.") from None  # the cause would name its path

    write_results(folder, results, settings.output_filename)
    write_json(folder / "run.json", {"format_version": RUN_FORMAT_VERSION, **about})
    HealthLog(folder).replace(
        health_record(event, scan_id=result.source.scan_id) for result in results for event in result.events
    )
    if cases is None:
        write_detection_report(folder, results, about, read, settings.threshold)
    else:
        evaluation = evaluate(results, cases, seed=settings.seed, threshold=settings.threshold, trained_on=trained_on)
        write_evaluation(folder, evaluation, about)
        write_evaluation_report(folder, evaluation, results, about, read)
        log.info("%s", summary(evaluation))
    write_exports(folder, results, settings.export, settings.classes or (), settings.threshold)


def conclude(results: Sequence[Result], settings: Settings) -> None:
    counts = Counter(result.status for result in results)
    tally = ", ".join(f"{counts[status]} {status}" for status in ("ok", "recovered", "degenerate", "failed"))
    log.info("Scans: %s. The report is %s.", tally, settings.outputs / "report.html")
    if counts["degenerate"]:
        log.warning("A degenerate scan has no usable result. It must not be read as free of nodules.")
    if counts["failed"]:
        first = next(result for result in results if result.status == "failed")
        raise LungdetError(
            f"{counts['failed']} of {len(results)} scans failed; see scans.csv. The first: {first.error}"
        )
    if settings.strict and counts["ok"] < len(results):
        raise LungdetError(f"Not every scan is ok ({tally}), and strict is set. See scans.csv and health.jsonl.")
