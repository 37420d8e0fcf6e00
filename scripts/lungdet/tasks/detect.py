"""Running a cohort, with labels or without, resumably."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.inference.cohort import Cohort, ScanDataset, ScanLoader
from lungdet.output.health import HealthLog
from lungdet.output.journal import Journal
from lungdet.output.pseudonyms import Pseudonyms
from lungdet.preprocess.cache import code_digest, fingerprint
from lungdet.records import Case, Result
from lungdet.scoring.evaluation import Evaluation, evaluate
from lungdet.settings import Settings
from lungdet.tasks.inputs import cases_to_detect
from lungdet.tasks.networks import default_pipeline, provenance
from lungdet.tasks.results import archive_earlier_results, conclude, write_outputs

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig

log = logging.getLogger(__name__)


def run(settings: Settings, config: "BundleConfig | None") -> None:
    """Without a config, the default parts are built directly."""
    if config is None:
        pipeline = default_pipeline(settings)
        loader = ScanLoader(ScanDataset(cases_to_detect(settings), pipeline.preprocessing))
        run_cohort(settings, Cohort(pipeline, loader, labelled=False), {})
    else:
        run_cohort(settings, config.build_evaluator(), config.describe_parts())


def run_cohort(settings: Settings, cohort: Cohort, parts: dict[str, Any]) -> None:
    """`parts` describes the config that built `cohort`."""
    pipeline, recipe = cohort.pipeline, cohort.pipeline.network.recipe
    sources = [case.source for case in cohort.cases]
    if not sources:
        raise LungdetError("No scans were given. Give a file or a folder with --input, or --data_list_file_path.")
    key_file = settings.pseudonyms
    pseudonyms = distributed.from_main_process(lambda: Pseudonyms(key_file, sources)) if key_file else None

    def shown(result: Result) -> Result:
        return pseudonyms.result(result) if pseudonyms else result

    cases = [replace(case, source=pseudonyms.source(case.source)) if pseudonyms else case for case in cohort.cases]
    archive_earlier_results(settings, [case.source.scan_id for case in cases], labelled=cohort.labelled)
    log.info("Precision %s on %s.", pipeline.precision, next(pipeline.network.parameters()).device)
    overridden = {"overridden": parts["overridden"]} if parts.get("overridden") else {}
    about = provenance(
        pipeline.network, pipeline.precision, crop_to_lungs=settings.crop_to_lungs, **pipeline.windowing, **overridden
    )
    threshold = pipeline.network.operating_threshold(settings.threshold)
    settings = replace(settings, threshold=threshold, classes=recipe.classes)

    journal, health = Journal(settings.outputs / "journal"), HealthLog(settings.outputs)
    mine = distributed.shard(cohort.cases)
    entries = {case.source.scan_id: _entry_name(case, about, parts.get("digests")) for case in mine}
    if settings.resume:
        earlier = (journal.load(entries[case.source.scan_id], case.source) for case in mine)
        # A scan may have failed for lack of memory, or because a disk was offline.
        cohort.done = {r.source.scan_id: r for r in earlier if r is not None and r.status != "failed"}
        log.info("%d scans were finished before.", len(cohort.done))
    hidden = None if distributed.is_main_process() else True
    bar = tqdm(total=len(entries), initial=len(cohort.done), unit="scan", disable=hidden)

    def record(output: dict[str, Any]) -> None:
        result = shown(output["pred"])
        journal.save(entries[output["pred"].source.scan_id], result)
        scan_id, boxes = result.source.scan_id, len(result.findings)
        log.info(
            "%s: %s, %d boxes in %.1f s (%s).", scan_id, result.status, boxes, output["seconds"], output["searched"]
        )
        for event in result.events:
            health.add(event, scan_id=scan_id)
        bar.update()

    def score(results: list[Result]) -> Evaluation:
        options: dict[str, Any] = {"seed": settings.seed, "threshold": settings.threshold}
        return evaluate(list(map(shown, results)), cases, trained_on=recipe.patients or None, **options)

    cohort.after_scan, cohort.score = record, score
    with bar, health.grouping_warnings():
        cohort.run()

    about["settings"] |= {"threshold": settings.threshold, "classes": list(recipe.classes)}
    results = list(map(shown, cohort.results))
    if distributed.is_main_process():
        write_outputs(settings, results, cohort.evaluation, about, sources)
    conclude(results, settings)


def _entry_name(case: Case, about: dict[str, Any], parts: object) -> str:
    """The name of a scan's journal entry. It changes with anything that shapes the result."""
    try:
        return fingerprint(case.source, case.source.scan_id, case.nodules.boxes.tolist(), about, parts, code_digest())
    except LungdetError:  # reading it will fail too, and failures are never reused
        return "unreadable"
