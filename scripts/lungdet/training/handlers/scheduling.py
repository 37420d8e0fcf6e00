"""Steps a torch learning-rate scheduler. The trainer attaches this itself."""

import statistics
from collections.abc import Sequence
from typing import Any

from ignite.engine import Events
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from lungdet.errors import LungdetError, require_choice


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
