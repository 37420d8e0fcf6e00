"""One training run, from building the trainer to its report."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from monai.handlers import CheckpointSaver

from lungdet import distributed
from lungdet.config.bundle import BundleConfig
from lungdet.errors import LungdetError, StoppedBySignalError, root_cause
from lungdet.files import keep_copy
from lungdet.output.folder import RESULTS, archive
from lungdet.output.health import HealthLog
from lungdet.pipeline.networks import provenance
from lungdet.planning.description import log_plan
from lungdet.report.pages import write_training_report
from lungdet.settings import WEIGHTS_FILE, Settings
from lungdet.training.handlers.checkpoints import CheckpointHandler
from lungdet.training.handlers.mining import HardNegativeHandler
from lungdet.training.handlers.progress import ProgressHandler
from lungdet.training.handlers.skip_step import SkipStepHandler
from lungdet.training.handlers.validation import BestWeightsHandler
from lungdet.training.signals import catching_signals
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)

T = TypeVar("T")

_WITHOUT = {
    SkipStepHandler: "one NaN will ruin the weights",
    CheckpointHandler: "an interrupted run cannot be resumed",
    BestWeightsHandler: "model.pt gets no threshold, and the last weights unless a CheckpointSaver writes it",
}
_FOR_WHOLE_SCANS = [
    f"{at}{name}" for at in ("", "validate#") for name in ("preprocessing", "inferer", "postprocessing")
]


def archive_training_results(settings: Settings) -> None:
    """Move an earlier run's results aside. A resumed run keeps its health log."""
    names = [name for name in RESULTS if name != "health.jsonl" or not settings.resume]
    writes = ["report.html", "health.jsonl"]
    distributed.from_main_process(lambda: archive(settings.outputs, names, writes=writes, inputs=settings.paths))


def build_trainer(settings: Settings, config: BundleConfig) -> DetectionTrainer:
    """The config's trainer. Raises for an override that could not take effect."""
    for event in log_plan(config.build_network().recipe):  # first, as it may explain why the scans are refused
        HealthLog(settings.outputs).add(event)
    trainer = config.build_engine()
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
    if best := _handler(trainer, BestWeightsHandler):
        best.needs_validation = settings.val_share > 0
    mining = _handler(trainer, HardNegativeHandler)
    searches_scans = settings.folds or (mining and 0 < mining.interval < trainer.state.max_epochs)
    if not any(validator.cases for validator in trainer.validators):
        idle = [] if searches_scans else _FOR_WHOLE_SCANS
        for name in ("validate#handlers", *idle):
            if config.overrides(name):
                raise LungdetError(f"{name} would never run, as there are no validation scans. Raise --val_share.")
    return trainer


def train(settings: Settings, config: BundleConfig, trainer: DetectionTrainer | None = None) -> None:
    """Run to the end. The report is also written when the run fails, as that is when it is needed most."""
    trainer = trainer or build_trainer(settings, config)
    log.info("Precision %s on %s.", trainer.optimization.precision, trainer.state.device)
    checkpoints, best = _handler(trainer, CheckpointHandler), _handler(trainer, BestWeightsHandler)
    path = settings.models / WEIGHTS_FILE
    # The zoo's config has a CheckpointSaver write model.pt, which overwrites an earlier one without a copy.
    has_saver = any(isinstance(handler, CheckpointSaver) for handler in trainer.all_handlers)
    if has_saver and distributed.is_main_process() and not (best and best.written):
        keep_copy(path)
    modified_before = _modified(path)
    try:
        with catching_signals(checkpoints.stop_requested) if checkpoints else nullcontext():
            trainer.run()
        if trainer.optimization.steps == 0:
            raise LungdetError(f"Every step was skipped, so nothing was trained. See {trainer.health.path}.")
        if best is None and distributed.from_main_process(lambda: has_saver and _modified(path) != modified_before):
            log.info("%s is as the CheckpointSaver wrote it.", path)
        else:
            (best or BestWeightsHandler(None, settings.models)).conclude(trainer)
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


def _modified(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _report(settings: Settings, config: BundleConfig, trainer: DetectionTrainer) -> None:
    if not distributed.is_main_process():
        return
    progress, best = _handler(trainer, ProgressHandler), _handler(trainer, BestWeightsHandler)
    steps = progress.steps() if progress else []
    validations = best.history if best else []
    keys = {name: getattr(settings, name) for name in ("seed", "batch_size", "matcher", "box_loss", "max_minutes")}
    keys |= {name: value for name, value in asdict(config.build("plan")).items() if hasattr(settings, name)}
    keys = {name: value for name, value in keys.items() if name not in config.unused_keys}
    if overridden := config.describe_parts()["overridden"]:
        keys["overridden"] = overridden
    about = provenance(trainer.network, trainer.optimization.precision, **keys | {"epochs": trainer.state.epoch})
    trainer.health.replace(events := trainer.health.read())  # the file exists even if there were none
    write_training_report(settings.outputs, steps, validations, events, about, best.verdict if best else "")
    done, skipped = trainer.state.iteration, sum(step["skipped"] is not None for step in steps)
    log.info("%d steps, %d skipped. The report is %s.", done, skipped, settings.outputs / "report.html")
