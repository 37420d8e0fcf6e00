"""How each architecture is trained, where the user does not say."""

import math
from dataclasses import dataclass, fields, replace

from lungdet.model.recipe import Recipe
from lungdet.settings import Settings

_UNTIL_OUT_OF_TIME = 10**6  # epochs
_FINE_TUNING_FACTOR = 0.1


@dataclass(frozen=True)
class Plan:
    zoo: bool  # SGD, a stepped schedule and sampled anchors; otherwise AdamW, a cosine and focused anchors
    epochs: int
    least_steps_per_epoch: int
    patch_size: tuple[int, ...]
    learning_rate: float
    weight_decay: float
    insertion: bool
    mining_interval: int
    average_decay: float
    # From this progress on, BatchNorm keeps its statistics, so that the network ends up trained as it will be run.
    freeze_norm_at: float

    def rate(self, progress: float) -> float:
        """The share of the peak learning rate. It follows progress, from 0 to 1, so it suits a run of any length."""
        if self.zoo:
            return min(1.0, progress / (10 / 300)) * (0.1 if progress > 160 / 300 else 1.0)
        return min(1.0, progress / 0.04) * (0.505 + 0.495 * math.cos(math.pi * min(progress, 1.0)))


_PLANS = {
    "compact": Plan(
        zoo=False,
        epochs=100,
        least_steps_per_epoch=25,
        patch_size=(64, 64, 64),
        learning_rate=3e-3,
        weight_decay=0.05,
        insertion=True,
        mining_interval=10,
        average_decay=0.998,
        freeze_norm_at=0.6,
    ),
    "resnet50": Plan(
        zoo=True,
        epochs=300,
        least_steps_per_epoch=1,
        patch_size=(192, 192, 80),
        learning_rate=1e-2,
        weight_decay=3e-5,
        insertion=False,
        mining_interval=0,
        average_decay=0.0,
        freeze_norm_at=math.inf,
    ),
}


def make_plan(settings: Settings, recipe: Recipe) -> Plan:
    plan = _PLANS[recipe.architecture]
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
    # On a CPU, oneDNN's bf16 weight gradient is garbage for a map that is two cells long in its first axis.
    return replace(plan, patch_size=(max(x, 3 * recipe.multiple[0]), y, z))
