"""The `lungdet.engine.*` targets of the first release's configs, with their arguments, in terms of today's parts."""

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from lungdet import parts
from lungdet.geometry import to_world
from lungdet.records import Findings, Result
from lungdet.settings import Settings
from lungdet.wiring import resolved


def _patch_dataset(data: Any, settings: Settings, plan: Any, network: Any) -> Any:
    pasting = parts.RandPasteNodulesd(enabled=plan.insertion, library=settings.library if plan.insertion else None)
    return parts.PatchDataset(
        *(data, network, parts.scan_cache(network, settings.cache_dir), plan.patch_size, settings.outputs),
        transforms=[parts.RandPosed(), pasting, parts.RandAcquisitiond()],
        batch_size=settings.batch_size,
        steps_per_epoch=settings.steps_per_epoch,
        min_steps_per_epoch=plan.min_steps_per_epoch,
        seed=settings.seed,
        dataset_dir=settings.dataset_dir,
        label_options=parts.label_options(settings, network),
    )


def _patch_loader(dataset: Any, num_workers: int | None = None, prefetch_factor: int | None = None) -> Any:
    return parts.PatchLoader(dataset, num_workers, prefetch_factor, resolved("settings").device)


def _trainer(
    settings: Settings,
    plan: Any,
    network: Any,
    train_data_loader: Any,
    max_epochs: int,
    inferer: Any = None,
    train_handlers: Sequence[Any] = (),
) -> Any:
    loss = parts.DetectionLoss(matcher=settings.matcher, box_loss=settings.box_loss, sampling=plan.sampling)
    rates = {"lr": plan.learning_rate, "backbone_lr": settings.backbone_learning_rate}
    optimizer = parts.build_optimizer(network, name=plan.optimizer, weight_decay=plan.weight_decay, **rates)
    return parts.DetectionTrainer(
        *(network, train_data_loader, loss, optimizer, max_epochs, settings.outputs),
        lr_scheduler=parts.WarmupScheduler(optimizer, plan.warmup, plan.decay),
        max_minutes=settings.max_minutes,
        device=settings.device,
        precision=settings.network_precision,
        max_gradient_norm=settings.max_gradient_norm,
        ema_decay=plan.average_decay,
        freeze_backbone=settings.freeze_backbone,
        freeze_norm_at=plan.freeze_norm_at,
        seed=settings.seed,
        inferer=inferer,
        train_handlers=train_handlers,
    )


def _scan_dataset(data: Any, settings: Settings, network: Any, *, cached: bool = False) -> Any:
    return parts.ScanDataset(
        *(data, parts.PrepareScand(network, crop_to_lungs=settings.crop_to_lungs)),
        dataset_dir=settings.dataset_dir,
        label_options=parts.label_options(settings, network),
        cache=parts.scan_cache(network, settings.cache_dir),
        cached=cached,
    )


def _infer(detector: Any, source: Any, volume: Any, precision: str) -> Result:
    found = detector(volume.image, precision)
    findings = Findings.of(to_world(found.boxes.numpy(), volume.affine), found.labels.numpy(), found.scores.numpy())
    return Result(source, findings, (*volume.events, *found.events))


def _evaluator(
    settings: Settings,
    network: Any,
    val_data_loader: Any,
    window: Sequence[int] | None = None,
    labelled: bool = True,
    inferer: Any = None,
    val_handlers: Sequence[Any] = (),
) -> Any:
    return parts.DetectionEvaluator(
        *(network, val_data_loader),
        device=settings.device,
        precision=settings.network_precision,
        inferer=None if inferer is _infer else inferer,
        labelled=labelled,
        val_handlers=val_handlers,
        window=window,
        window_mode=settings.windowing,
    )


def _guards() -> list[Any]:
    settings = resolved("settings")
    return [
        parts.SkipStepHandler(settings.skip_patience, settings.min_loss_scale),
        parts.DivergenceHandler(),
        parts.RollbackHandler(settings.max_rollbacks, settings.rollback_factor),
        parts.LostScanHandler(),
    ]


def _best_weights(validator: Any) -> Any:
    settings = resolved("settings")
    return parts.BestWeightsHandler(validator, settings.models, settings.val_interval)


def _mining() -> Any:
    return parts.HardNegativeHandler(resolved("validate#evaluator"), resolved("plan").mining_interval)


def _checkpoints() -> Any:
    settings = resolved("settings")
    return parts.CheckpointHandler(
        settings.models, settings.checkpoint_minutes, settings.resume, settings.training_keys, parts.describe_parts()
    )


_ALIASES: dict[str, dict[str, Any]] = {
    "plan": {"make_plan": parts.make_plan},
    "intake": {"Split": parts.Split},
    "batches": {"PatchDataset": _patch_dataset, "PatchLoader": _patch_loader},
    "trainer": {"DetectionTrainer": _trainer},
    "cohort": {"ScanDataset": _scan_dataset, "ScanLoader": parts.ScanLoader},
    "inferer": {"infer": _infer},
    "evaluator": {"DetectionEvaluator": _evaluator},
    "progress": {"ProgressHandler": lambda: parts.ProgressHandler(resolved("settings").outputs)},
    "skip_step": {"SkipStepHandler": _guards},
    "validation": {"BestWeightsHandler": _best_weights},
    "mining": {"HardNegativeHandler": _mining},
    "checkpoints": {"CheckpointHandler": _checkpoints},
}
for _name, _targets in _ALIASES.items():
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = ModuleType(f"{__name__}.{_name}")
    vars(globals()[_name]).update(_targets)
