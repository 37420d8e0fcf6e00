"""The training plan, its optimizer and learning-rate schedule, and the handler that steps a torch scheduler."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from ignite.engine import Events
from torch import nn
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from lungdet.detector.architectures import Plan, get_architecture
from lungdet.detector.network import backbone
from lungdet.detector.recipe import Recipe
from lungdet.errors import LungdetError, require_choice
from lungdet.settings import Settings

_STEP_AT, _STEP_FACTOR = 160 / 300, 0.1  # the model zoo's
_UNTIL_OUT_OF_TIME = 10**6  # epochs
_FINE_TUNING_FACTOR = 0.1


def build_optimizer(
    network: nn.Module,
    lr: float,
    name: str = "adamw",
    weight_decay: float = 0.0,
    backbone_lr: float | None = None,
) -> torch.optim.Optimizer:
    """An optimizer with no weight decay on norms and biases.

    Args:
        network: The network to train.
        lr: The peak learning rate.
        name: "adamw", or "sgd" for SGD with Nesterov momentum of 0.9.
        weight_decay: For parameters of two or more dimensions.
        backbone_lr: The peak learning rate of the feature extractor's body; by default `lr`.
    """
    has_backbone = backbone_lr or hasattr(network, "feature_extractor")
    body = set(backbone(network, "backbone_learning_rate").parameters()) if has_backbone else set()
    groups = []
    for in_body, rate in ((False, lr), (True, backbone_lr or lr)):
        parameters = [p for p in network.parameters() if (p in body) == in_body]
        groups.append({"params": [p for p in parameters if p.ndim > 1], "lr": rate, "weight_decay": weight_decay})
        groups.append({"params": [p for p in parameters if p.ndim <= 1], "lr": rate, "weight_decay": 0.0})
    if require_choice("optimizer#name", name, ("adamw", "sgd")) == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True, foreach=True)
    return torch.optim.AdamW(groups, foreach=True)


class WarmupScheduler:
    """A linear warm-up and then a decay. It follows the share of the run that is done, so it fits any length.

    Args:
        optimizer: Its learning rates are the peaks.
        warmup: The share of the run that the warm-up takes.
        decay: "cosine" ends at 0.01 of the peak. "step" multiplies by 0.1 after 160/300 of the run.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, warmup: float = 0.04, decay: str = "cosine") -> None:
        self.optimizer, self.warmup = optimizer, warmup
        self.decay = require_choice("lr_scheduler#decay", decay, ("cosine", "step"))
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    def factor(self, progress: float) -> float:
        """The share of the peak learning rate at `progress`, from 0 to 1."""
        ramp = min(1.0, progress / self.warmup) if self.warmup else 1.0
        if self.decay == "step":
            return ramp * (_STEP_FACTOR if progress > _STEP_AT else 1.0)
        return ramp * (0.505 + 0.495 * math.cos(math.pi * min(progress, 1.0)))

    def set_progress(self, progress: float) -> None:
        """Set the optimizer's rates for `progress`, from 0 to 1."""
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * self.factor(progress)

    def step(self) -> None:
        """For a stock LrScheduleHandler. The trainer has already set the rate."""

    @property
    def _last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]


class SchedulerHandler:
    """ReduceLROnPlateau gets the validation CPM in its mode "max", and otherwise the epoch's mean loss."""

    def __init__(self, scheduler: LRScheduler, interval: str) -> None:
        self.scheduler = scheduler
        per_step = interval == "step" or (interval == "auto" and isinstance(scheduler, CyclicLR | OneCycleLR))
        self.per_step = per_step and not isinstance(scheduler, ReduceLROnPlateau)
        self.losses: list[float] = []

    def attach(self, trainer: Any) -> None:
        """Step after each epoch, or after each step that was not skipped."""
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._after_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The losses of this epoch so far. The scheduler's own state is saved apart."""
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint's state."""
        self.losses = list(state["losses"])

    def _after_step(self, trainer: Any) -> None:
        if trainer.state.skipped is None:
            self.losses.append(trainer.state.output[0]["loss"])
            if self.per_step:
                self.scheduler.step()

    def _after_epoch(self, trainer: Any) -> None:
        losses, self.losses = self.losses, []
        if isinstance(self.scheduler, ReduceLROnPlateau):
            if self.scheduler.mode == "max" and trainer.state.validation_cpm is not None:
                self.scheduler.step(trainer.state.validation_cpm)
            elif self.scheduler.mode == "min" and losses:
                self.scheduler.step(statistics.fmean(losses))
        elif not self.per_step:
            self.scheduler.step()


def scheduling_handlers(scheduler: Any, interval: str, handlers: Sequence[Any]) -> list[SchedulerHandler]:
    """What steps `scheduler`, unless it needs no stepping or one of `handlers` does that."""
    require_choice("scheduler_interval", interval, ("auto", "epoch", "step"))
    stepped = [handler.lr_scheduler for handler in handlers if hasattr(handler, "lr_scheduler")]
    if scheduler is not None and any(other is not scheduler for other in stepped):
        raise LungdetError(
            "A handler in train#handlers has a learning-rate scheduler of its own, which conflicts with lr_scheduler. "
            'Put it in lr_scheduler, and give the handler "@lr_scheduler".'
        )
    if stepped or not isinstance(scheduler, LRScheduler):
        return []
    return [SchedulerHandler(scheduler, interval)]


def make_plan(settings: Settings, recipe: Recipe) -> Plan:
    """The values in use for `epochs`, `learning_rate`, `patch_size` and the other fields of `Plan`.

    Args:
        settings: The keys. Each overrides the field of its name.
        recipe: The network's. It gives the architecture, and the patch, whose sides are rounded up to fit.
    """
    plan = get_architecture(recipe.architecture).plan
    plan = replace(plan, patch_size=recipe.patch_size or plan.patch_size)
    if settings.weights:
        # Statistics from a few new scans would undo what the weights learnt from many.
        plan = replace(plan, learning_rate=plan.learning_rate * _FINE_TUNING_FACTOR, freeze_norm_at=0.0)
    if settings.max_minutes:
        plan = replace(plan, epochs=_UNTIL_OUT_OF_TIME)
    if settings.library:
        plan = replace(plan, insertion=True)
    given = {key.name: value for key in fields(Plan) if (value := getattr(settings, key.name, None)) is not None}
    plan = replace(plan, **given)
    x, y, z = recipe.padded(plan.patch_size)
    # On a CPU, oneDNN's bf16 weight gradient is wrong for a map that is two cells long in its first axis.
    return replace(plan, patch_size=(max(x, 3 * recipe.multiple[0]), y, z))
