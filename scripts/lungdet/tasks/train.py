"""Training, and cross-validation."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.inference.cohort import Cohort, ScanDataset, ScanLoader
from lungdet.model.weights import file_sha256, load_network
from lungdet.output.folder import RESULTS, archive
from lungdet.output.report.pages import write_training_report
from lungdet.records import Case, Result
from lungdet.settings import Settings
from lungdet.tasks.detect import conclude, write_outputs
from lungdet.tasks.networks import provenance
from lungdet.training.handlers.checkpoints import stopping_gently
from lungdet.training.handlers.progress import ProgressHandler
from lungdet.training.handlers.validation import BestWeightsHandler
from lungdet.training.intake import Split
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)


def train(trainer: DetectionTrainer) -> None:
    """Run to the end. The report is written even when the run is stopped, as that is when it is needed most."""
    try:
        with stopping_gently() as stop:
            trainer.run()
            if trainer.settings.folds and any(distributed.all_gather([stop.is_set()])):
                raise LungdetError("Stopped by a signal at the end of a fold. Go on with --resume True.")
        for handler in trainer.handlers:
            if isinstance(handler, BestWeightsHandler):
                handler.conclude()
    except LungdetError:
        _report(trainer)
        raise
    _report(trainer)
    troubled = {event.get("scan_id") for event in trainer.health.read() if event["status"] != "ok"} - {None}
    if troubled and trainer.settings.strict:
        raise LungdetError(f"{len(troubled)} scans were not ok, and strict is set. See {trainer.health.path}.")


def _report(trainer: DetectionTrainer) -> None:
    if not distributed.is_main_process():
        return
    handlers = {type(handler): handler for handler in trainer.handlers}
    steps = handlers[ProgressHandler].steps() if ProgressHandler in handlers else []
    validations = handlers[BestWeightsHandler].history if BestWeightsHandler in handlers else []
    settings = trainer.settings
    chosen = {name: getattr(settings, name) for name in ("seed", "batch_size", "matcher", "box_loss", "max_minutes")}
    chosen |= {name: value for name, value in asdict(trainer.plan).items() if hasattr(settings, name)}
    about = provenance(trainer.network, trainer.precision, **chosen | {"epochs": trainer.state.epoch})
    trainer.health.replace(events := trainer.health.read())  # also where there were none
    write_training_report(settings.outputs, steps, validations, events, about)
    skipped = sum(step["skipped"] is not None for step in steps)
    log.info("%d steps, %d skipped. The report is %s.", len(steps), skipped, settings.outputs / "report.html")


def cross_validate(
    settings: Settings, build_fold: Callable[[int, dict[str, Any]], tuple[DetectionTrainer, Split]]
) -> None:
    """Train one model a fold, and score all held-out scans together, each by the model that never saw it."""
    cases: list[Case] = []
    results: list[Result] = []
    seen: set[str] = set()
    paths = []
    for index in range(settings.folds or 0):
        name = f"fold-{index + 1}"
        log.info("Fold %d of %d.", index + 1, settings.folds)
        if distributed.is_main_process() and not settings.resume:
            archive(settings.outputs / name, RESULTS)
        folders = {"ckpt_dir": str(settings.models / name), "output_dir": str(settings.outputs / name)}
        trainer, split = build_fold(index, folders)
        train(trainer)
        paths.append(trainer.settings.models / "model.pt")
        # Read by one rank and passed on, as the others may not be able to see the file.
        network = distributed.all_gather([load_network(paths[-1])] if distributed.is_main_process() else [])[0]
        loader = ScanLoader(ScanDataset(split.test, settings, network))
        evaluator = Cohort(settings, network, loader, settings.val_patch_size)
        evaluator.run()
        cases += split.test
        results += evaluator.results
        seen |= {case.source.group for case in split.test} & set(network.recipe.patients)
    if distributed.is_main_process():
        hashes = [file_sha256(path) for path in paths]
        keys = {"folds": settings.folds, "seed": settings.seed, "started_from": trainer.network.origin.get("weights")}
        about = provenance(network, evaluator.precision, **keys, fold_weights_sha256=hashes)
        write_outputs(replace(settings, classes=network.recipe.classes), results, cases, about, trained_on=seen)
    conclude(results, settings)
