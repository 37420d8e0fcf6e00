"""The state of any handler or scheduler, in a form that loads with `weights_only`."""

import io
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from ignite.base import Serializable
from ignite.engine import Engine
from torch.optim.lr_scheduler import LRScheduler

from lungdet.cohort.evaluator import DetectionEvaluator
from lungdet.detector.weights import serialized

log = logging.getLogger(__name__)


class _BestMetric:
    """What an evaluator remembers from one validation to the next."""

    def __init__(self, evaluator: Engine) -> None:
        self.state = evaluator.state

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.state, name) for name in ("best_metric", "best_metric_epoch")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.state).update(state)


def stateful_parts(handlers: Sequence[Any]) -> dict[str, Any]:
    """Everything with a state dict, by a name that is unique and the same in every run with these handlers.

    MONAI's handlers keep their state in an Ignite handler or a scheduler inside them. Evaluators have handlers too.
    """
    parts: dict[str, Any] = {}
    counts: Counter[str] = Counter()
    evaluators: list[DetectionEvaluator] = []
    for handler in handlers:
        name = type(handler).__name__
        counts[name] += 1
        if counts[name] > 1:
            name += f".{counts[name]}"
        has_state = hasattr(handler, "state_dict") and hasattr(handler, "load_state_dict")
        if has_state:
            parts[name] = handler
        for attribute, value in getattr(handler, "__dict__", {}).items():
            if isinstance(value, DetectionEvaluator) and value not in evaluators:
                evaluators.append(value)
            elif not has_state and isinstance(value, Serializable | LRScheduler) and not isinstance(value, Engine):
                parts[f"{name}/{attribute}"] = value
    for number, evaluator in enumerate(evaluators, 1):
        parts[f"evaluator.{number}"] = _BestMetric(evaluator)
        parts |= {f"evaluator.{number}/{name}": part for name, part in stateful_parts(evaluator.handlers).items()}
    return parts


def get_state(part: Any) -> Any:
    """One entry that is not plain data would make the whole checkpoint unreadable, so it is left out."""
    state = part.state_dict()
    if type(part).__module__.startswith("lungdet.") or _is_loadable(state):
        return state
    if not isinstance(state, dict):
        return {}
    kept = {}
    for name, value in state.items():
        if isinstance(value, LRScheduler):
            kept[name] = get_state(value)
        elif _is_loadable(value):
            kept[name] = value
        elif not callable(value):  # the config builds a function again
            log.warning(
                "'%s' of %s is a %s, which a checkpoint cannot hold, so a resumed run will not have it. "
                "Make state_dict() return tensors and plain Python values.",
                *(name, type(part).__name__, type(value).__name__),
            )
    return kept


def set_state(part: Any, saved: Any) -> None:
    """Restore what `get_state` gave. Entries that it left out keep their present values."""
    state = part.state_dict()
    if not isinstance(state, dict) or not isinstance(saved, dict):
        part.load_state_dict(saved)
        return
    for name, value in state.items():
        if isinstance(value, LRScheduler) and name in saved:
            set_state(value, saved[name])
    part.load_state_dict(state | {k: v for k, v in saved.items() if not isinstance(state.get(k), LRScheduler)})


def _is_loadable(value: Any) -> bool:
    try:
        torch.load(io.BytesIO(serialized(value)), weights_only=True)
    except Exception:
        return False
    return True
