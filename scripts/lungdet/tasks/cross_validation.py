"""Training one model for each fold, and scoring every scan with the model that never saw it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from lungdet import distributed
from lungdet.cohort.inputs import require_sound_labels
from lungdet.cohort.loading import ScanDataset, ScanLoader
from lungdet.cohort.loop import Cohort
from lungdet.cohort.results import archive_earlier_results, conclude, write_outputs
from lungdet.config.bundle import BundleConfig
from lungdet.detector.weights import file_sha256, load_weights, read_weights
from lungdet.devices import OutOfMemoryError
from lungdet.errors import LungdetError, StoppedBySignalError, WriteError, describe, root_cause
from lungdet.labels.leakage import seen_in
from lungdet.labels.split import fold
from lungdet.phrases import counted, score_text
from lungdet.pipeline.ensemble import why_incompatible
from lungdet.pipeline.ensemble_folder import ENSEMBLE_FILE, FoldRecord, fold_folder, fold_numbers, write_record
from lungdet.pipeline.networks import provenance
from lungdet.pipeline.pipeline import Pipeline
from lungdet.preprocess.cache import ScanCache
from lungdet.records import Case, Event, Result
from lungdet.scoring.evaluation import evaluate
from lungdet.second_stage.stage import build_stage
from lungdet.settings import WEIGHTS_FILE, Settings
from lungdet.tasks.ensemble_command import detect_command
from lungdet.tasks.training_run import archive_training_results, build_trainer, train
from lungdet.training.crops import LUNGS_ML, CropScoring, MirrorCrops
from lungdet.training.validation import operating_threshold

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Fold:
    cases: list[Case]  # its test set
    results: list[Result]
    pipeline: Pipeline | None = None  # None if the fold stopped
    weights_sha256: str | None = None
    cache: ScanCache | None = None
    error: str = ""


def cross_validate(settings: Settings, config: BundleConfig) -> None:
    """A fold that stops ends no other, but fails the run at its end."""
    if not config.uses("split", by="train#dataset"):
        raise LungdetError("folds divides the scans itself. Leave out the override of train#dataset#data.")
    study = config.build("study")
    require_sound_labels(study)
    scan_ids = [case.source.scan_id for case in study.training]
    archive_earlier_results(settings, scan_ids, labelled=True, keep=["health.jsonl"] if settings.resume else [])

    folds: list[_Fold] = []
    for index in range(settings.folds or 0):
        log.info("Fold %d of %d.", index + 1, settings.folds)
        try:
            folds.append(_run_fold(settings, config, index))
        except Exception as error:
            if _ends_all_folds(root_cause(error)):
                raise
            cases = fold(study.training, index, settings.folds or 0, settings.seed)[1]
            folds.append(_stopped_fold(index, cases, root_cause(error)))
    if all(one.error for one in folds):
        raise LungdetError(f"Every fold stopped. Fold 1: {folds[0].error}")
    scoring = CropScoring([case for one in folds for case in one.cases], next(one.cache for one in folds if one.cache))
    results = [result for one in folds for result in one.results]
    stopped = [f"Fold {number}: {one.error}" for number, one in enumerate(folds, 1) if one.error]
    if distributed.is_main_process():
        results = scoring.without_mirror_images(results)
        threshold = None if stopped else _ensemble_threshold(scoring, results)
        write_record(settings.models, FoldRecord([one.weights_sha256 for one in folds], threshold))
        _write_pooled(settings, folds, results, scoring, threshold)
    if stopped:
        raise LungdetError(
            f"{len(stopped)} of {len(folds)} folds stopped. The results of the others are in {settings.outputs}. "
            f"{stopped[0]}"
        )
    try:
        conclude(results, settings)
    finally:  # a scan that failed leaves the folds usable
        if distributed.is_main_process():
            _log_ensemble(settings, config, folds, threshold)


def _run_fold(settings: Settings, config: BundleConfig, index: int) -> _Fold:
    ckpt_dir = settings.models
    config = config.for_fold(index, fold_folder(ckpt_dir, index + 1), fold_folder(settings.outputs, index + 1))
    settings = config.build("settings")
    if not settings.resume:
        archive_training_results(settings)
    trainer = build_trainer(settings, config)
    cases, pipeline = config.build("split").test, config.build("validate#evaluator").pipeline
    distributed.from_main_process(lambda: _mark_unfinished(ckpt_dir, settings.folds or 0))
    train(settings, config, trainer)

    path, network = settings.models / WEIGHTS_FILE, trainer.network
    # The other ranks may not be able to see the file.
    weights, sha256 = distributed.from_main_process(lambda: (read_weights(path), file_sha256(path)))
    load_weights(network, weights)
    network.recipe = weights.recipe or network.recipe
    network.second_stage = build_stage(network, weights.second_stage or {}, path)
    pipeline = pipeline.without_measuring(precision=trainer.optimization.first_precision)
    cohort = Cohort(pipeline, ScanLoader(ScanDataset(cases, MirrorCrops(pipeline.preprocessing))), labelled=False)
    cohort.run()
    return _Fold(cases, cohort.results, replace(pipeline), sha256, trainer.dataset.cache)


def _mark_unfinished(ckpt_dir: Path, folds: int) -> None:
    """So that the folds of an interrupted run are no ensemble. An earlier record shows by its hashes what changed."""
    if not (ckpt_dir / ENSEMBLE_FILE).exists():
        write_record(ckpt_dir, FoldRecord([None] * folds))


def _ends_all_folds(cause: BaseException) -> bool:
    if isinstance(cause, LungdetError):
        return isinstance(cause, StoppedBySignalError | WriteError | OutOfMemoryError)
    return distributed.world_size() > 1  # the other ranks have not seen it


def _stopped_fold(index: int, cases: list[Case], cause: BaseException) -> _Fold:
    """Its scans stay in the pooled figures, as failed. A model.pt in its folder may be from an earlier run."""
    error = describe(cause)
    log.error("Fold %d stopped. %s", index + 1, error)
    failure = Event("fold_stopped", f"Fold {index + 1} stopped. {error}", "failed")
    return _Fold(cases, [Result(case.source, events=(failure,)) for case in cases], error=error)


def _ensemble_threshold(scoring: CropScoring, results: list[Result]) -> float | None:
    """By the rule for one model. An unusable scan does not count: it would pass for one without false positives."""
    usable = [index for index, result in enumerate(results) if result.usable]
    shares = scoring.sizes.scan_shares(usable)
    if not shares.any():
        return None
    cases = [scoring.cases[index] for index in usable]
    metrics = evaluate([results[index] for index in usable], cases, resamples=0, scan_shares=shares).metrics
    return operating_threshold(metrics | {"scans": shares.sum()})


def _log_ensemble(settings: Settings, config: BundleConfig, folds: list[_Fold], threshold: float | None) -> None:
    count = len(folds)
    recipes = {f"fold-{n}": one.pipeline.network.recipe for n, one in enumerate(folds, 1) if one.pipeline}
    if reason := why_incompatible(recipes):
        log.warning("The folds were planned too differently to be used together: %s", reason)
        return
    if any(number > count for number in fold_numbers(settings.models)):
        log.warning("The folders after fold-%d are from an earlier run, and no part of this ensemble.", count)
    if threshold is None:
        log.warning("No scan has a usable out-of-fold result, so the ensemble has no threshold of its own.")
    else:
        log.info("The out-of-fold results set the ensemble's threshold to %s.", score_text(threshold))
    log.info("To detect with all %d folds together, run: %s", count, detect_command(settings, config))


def _write_pooled(
    settings: Settings, folds: list[_Fold], results: list[Result], scoring: CropScoring, threshold: float | None
) -> None:
    leaked: set[str] = set()
    for one in folds:
        if one.pipeline:
            network, precision = one.pipeline.network, one.pipeline.precision
            seen = seen_in(network.recipe.patients, [case.source for case in one.cases])
            leaked.update(*(source.identities for source in seen))
    about = provenance(
        network,
        precision,
        folds=settings.folds,
        seed=settings.seed,
        started_from=network.origin.get("weights"),
        fold_weights_sha256=[one.weights_sha256 for one in folds],
    )
    about = {name: value for name, value in about.items() if name not in network.origin}
    about["ensemble_threshold"] = threshold
    shares = scoring.sizes.scan_shares()
    evaluation = evaluate(
        results, scoring.cases, seed=settings.seed, threshold=settings.threshold, trained_on=leaked, scan_shares=shares
    )
    if crops := len(scoring.sizes.crops):
        rule = f"in them, with {LUNGS_ML / 1000:g} litres as one scan, which is rough"
        if whole := len(scoring.sizes.whole):
            rule = f"only in the {counted(whole, 'whole scan')}"
        evaluation.metrics["warnings"].append(f"Crops: {crops:,} of the scans. False positives are counted {rule}.")
    write_outputs(replace(settings, classes=network.recipe.classes), results, evaluation, about)
