"""One training run, from building the trainer to its report."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from monai.handlers import CheckpointSaver

from lungdet import distributed
from lungdet.errors import LungdetError, StoppedBySignalError, root_cause
from lungdet.files import keep_copy
from lungdet.output.folder import RESULTS, archive
from lungdet.output.report.pages import write_training_report
from lungdet.settings import WEIGHTS_FILE, Settings
from lungdet.tasks.networks import provenance
from lungdet.training.handlers.checkpoints import CheckpointHandler
from lungdet.training.handlers.progress import ProgressHandler
from lungdet.training.handlers.skip_step import SkipStepHandler
from lungdet.training.handlers.validation import BestWeightsHandler
from lungdet.training.trainer import DetectionTrainer

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig

log = logging.getLogger(__name__)

T = TypeVar("T")

_WITHOUT = {
    SkipStepHandler: "one NaN will ruin the weights",
    CheckpointHandler: "an interrupted run cannot be resumed",
    BestWeightsHandler: "the last weights are kept, with no threshold",
}


def archive_training_results(settings: Settings) -> None:
    names = [name for name in RESULTS if name != "health.jsonl" or not settings.resume]
    writes = ["report.html", "health.jsonl"]
    distributed.from_main_process(lambda: archive(settings.outputs, names, writes=writes, inputs=settings.paths))


def build_trainer(settings: Settings, config: "BundleConfig") -> DetectionTrainer:
    config.build_network()
    trainer = config.build("train#trainer")
    if not isinstance(trainer, DetectionTrainer):
        raise LungdetError(f"train#trainer is a {type(trainer).__name__}. Give lungdet.DetectionTrainer or a subclass.")
    if settings.resume and _handler(trainer, CheckpointHandler) is None:
        raise LungdetError("resume needs lungdet.CheckpointHandler, which train#handlers lacks. Add it there.")
    for kind, consequence in _WITHOUT.items():
        if _handler(trainer, kind) is None:
            log.warning(
                'train#handlers has no lungdet.%s, so %s. "+train#handlers" adds to the defaults.',
                *(kind.__name__, consequence),
            )
    best = _handler(trainer, BestWeightsHandler)
    if best and best.validator is None and config.overrides("validate#handlers"):
        raise LungdetError("validate#handlers would never run, as there are no validation scans. Raise --val_share.")
    return trainer


def train(settings: Settings, config: "BundleConfig", trainer: DetectionTrainer | None = None) -> None:
    """Run to the end. The report is also written when the run fails, as that is when it is needed most."""
    trainer = trainer or build_trainer(settings, config)
    log.info("Precision %s on %s.", trainer.optimization.precision, trainer.state.device)
    checkpoints = _handler(trainer, CheckpointHandler)
    best = _handler(trainer, BestWeightsHandler) or BestWeightsHandler(None, settings.models)
    if distributed.is_main_process():
        _protect_weights_from_stock_savers(trainer, best, settings.models / WEIGHTS_FILE)
    try:
        with checkpoints.catching_signals() if checkpoints else nullcontext():
            trainer.run()
        if trainer.optimization.steps == 0:
            raise LungdetError(f"Every step was skipped, so nothing was trained. See {trainer.health.path}.")
        best.conclude(trainer)
    except Exception as error:
        if isinstance(root_cause(error), LungdetError):
            _report(settings, config, trainer)
        raise
    _report(settings, config, trainer)
    signalled = checkpoints is not None and checkpoints.stop_requested.is_set()
    if settings.folds and distributed.on_any_rank(signalled, trainer.state.device):
        raise StoppedBySignalError("Stopped by a signal at the end of a fold. Continue with --resume True.")
    troubled = {event.get("scan_id") for event in trainer.health.read() if event["status"] != "ok"} - {None}
    if troubled and settings.strict:
        raise LungdetError(f"{len(troubled)} scans were not ok, and strict is set. See {trainer.health.path}.")


def _handler(trainer: DetectionTrainer, kind: type[T]) -> T | None:
    return next((handler for handler in trainer.handlers if isinstance(handler, kind)), None)


def _protect_weights_from_stock_savers(trainer: DetectionTrainer, best: BestWeightsHandler, path: Path) -> None:
    """The zoo's config has a CheckpointSaver write model.pt, which overwrites an earlier one without a copy."""
    validators = [handler.validator for handler in trainer.handlers if getattr(handler, "validator", None)]
    handlers = [*trainer.handlers, *(handler for v in validators for handler in getattr(v, "handlers", ()))]
    if any(isinstance(handler, CheckpointSaver) for handler in handlers) and best.written is None:
        keep_copy(path)


def _report(settings: Settings, config: "BundleConfig", trainer: DetectionTrainer) -> None:
    if not distributed.is_main_process():
        return
    progress, best = _handler(trainer, ProgressHandler), _handler(trainer, BestWeightsHandler)
    steps, validations = progress.steps() if progress else [], best.history if best else []
    keys = {name: getattr(settings, name) for name in ("seed", "batch_size", "matcher", "box_loss", "max_minutes")}
    keys |= {name: value for name, value in asdict(config.build("plan")).items() if hasattr(settings, name)}
    keys = {name: value for name, value in keys.items() if name not in config.unused_keys}
    if overridden := config.describe_parts()["overridden"]:
        keys["overridden"] = overridden
    about = provenance(trainer.network, trainer.optimization.precision, **keys | {"epochs": trainer.state.epoch})
    trainer.health.replace(events := trainer.health.read())  # the file exists even if there were none
    write_training_report(settings.outputs, steps, validations, events, about)
    done, skipped = trainer.state.iteration, sum(step["skipped"] is not None for step in steps)
    log.info("%d steps, %d skipped. The report is %s.", done, skipped, settings.outputs / "report.html")
