"""Recovers from persistent failure: first by a wider precision, then by going back to the last good epoch."""

from typing import Any

from ignite.engine import Events

from lungdet import distributed
from lungdet.detector.network import nonfinite_entries
from lungdet.devices import wider_precision
from lungdet.training.events import TrainingEvents, log_event, stop_training
from lungdet.training.handlers.skip_step import LOSS_SCALE
from lungdet.training.trainer import DetectionTrainer

_MIN_USEFUL_SHARE = 1 / 3  # of a run's steps


class RollbackHandler:
    """Handles the failures that `SkipStepHandler` and `DivergenceHandler` report.

    Args:
        max_rollbacks: How often to go back before training stops.
        factor: What each rollback multiplies the learning rate by.
    """

    def __init__(self, max_rollbacks: int = 2, factor: float = 0.1) -> None:
        self.max_rollbacks, self.factor = max_rollbacks, factor
        self.good: dict[str, Any] = {}  # the state after the last good epoch
        self.rollbacks = 0
        self.searches = 0  # steps that the GradScaler used to find its scale
        self.cause = ""
        self.unresolved = False  # no step has been taken since the last failure

    def attach(self, trainer: DetectionTrainer) -> None:
        """Keep a copy of each good epoch's state, and listen for failures."""
        trainer.add_event_handler(Events.GET_BATCH_STARTED, self._before_step)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(TrainingEvents.FAILURE, self._recover)
        trainer.add_event_handler(TrainingEvents.EPOCH_CHECKED, self._after_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The last good state, and the counts of what has failed."""
        return {name: getattr(self, name) for name in ("good", "rollbacks", "searches", "cause", "unresolved")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint's state."""
        vars(self).update(state)

    def _before_step(self, trainer: DetectionTrainer) -> None:
        self.good = self.good or trainer.optimization.state_dict()

    def _after_step(self, trainer: DetectionTrainer) -> None:
        if trainer.state.skipped is None:
            self.unresolved = False
        elif trainer.state.skipped == LOSS_SCALE:
            self.searches += 1
        else:
            self.cause = trainer.state.skip_reason

    def _recover(self, trainer: DetectionTrainer) -> None:
        failure, optimization = trainer.state.failure, trainer.optimization
        precision = wider_precision(optimization.precision, trainer.state.device)
        if failure.may_be_precision and precision:
            message = f"Going from {optimization.precision} to {precision}: {failure.reason}."
            log_event(trainer, "precision_widened", message)
            optimization.set_precision(precision)
        elif self.rollbacks < self.max_rollbacks:
            optimization.roll_back(self.good, self.factor)
            self.rollbacks += 1
            self.cause = failure.reason
            message = (
                f"Going back to the weights after {optimization.steps} steps, at {optimization.rate_factor:g} of the "
                f"learning rate: {failure.reason}."
            )
            log_event(trainer, "rollback", message)
        else:
            return
        trainer.state.failure, self.unresolved = None, True

    def _after_epoch(self, trainer: DetectionTrainer) -> None:
        steps, state = trainer.optimization.steps, trainer.state
        finite = not distributed.on_any_rank(bool(nonfinite_entries(trainer.network.state_dict())), state.device)
        if finite and not self.unresolved and steps > self.good["steps"]:
            self.good = trainer.optimization.state_dict()
        too_few = steps < max(1, _MIN_USEFUL_SHARE * (state.iteration - self.searches))
        if trainer.in_last_epoch and (self.unresolved or too_few):
            cause = self.cause or "the fp16 loss scale never settled"
            stop_training(trainer, f"only {steps} of {state.iteration} steps were used ({cause})")
