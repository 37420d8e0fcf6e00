"""How the handlers that find a fault and the handler that recovers from it talk to each other."""

import logging
from dataclasses import dataclass
from typing import Any, NoReturn

from ignite.engine import Engine, EventEnum

from lungdet.errors import LungdetError
from lungdet.records import Event

log = logging.getLogger(__name__)


class TrainingEvents(EventEnum):
    """What our trainer fires beside Ignite's and MONAI's events."""

    EPOCH_TRAINED = "epoch_trained"  # after an epoch's last step, and before any handler of EPOCH_COMPLETED
    EPOCH_CHECKED = "epoch_checked"  # after the handlers of EPOCH_TRAINED have checked the weights
    FAILURE = "failure"  # a handler that recovers from `state.failure` sets it to None


@dataclass(frozen=True)
class Failure:
    """A fault that persists, so that skipping steps is not enough."""

    reason: str
    may_be_precision: bool  # whether a wider precision could help


def report_failure(engine: Engine, failure: Failure) -> None:
    """Let a handler recover. If none does, training stops."""
    state: Any = engine.state
    state.failure = failure
    if hasattr(engine, "health"):  # a stock trainer does not have our events
        engine.fire_event(TrainingEvents.FAILURE)
    if state.failure is not None:
        stop_training(engine, failure.reason)


def stop_training(engine: Engine, reason: str) -> NoReturn:
    """Log the reason, and raise it with a remedy."""
    remedy = "Lower the learning rate, and check the data."
    if health := getattr(engine, "health", None):
        remedy = f"Lower --learning_rate, or run `lungdet check` on the scans that {health.path} names."
    message = f"Training no longer learns: {reason}. Earlier checkpoints are intact. {remedy}"
    log_event(engine, "stopped", message)
    raise LungdetError(message)


def log_event(engine: Engine, kind: str, message: str, **details: Any) -> None:
    """To health.jsonl and the log or, on a stock trainer, to the log alone."""
    if health := getattr(engine, "health", None):
        health.add(Event(kind, message), **{"step": engine.state.iteration, "rank": 0} | details)
    else:
        log.warning("%s", message)
