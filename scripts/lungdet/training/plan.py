"""The training plan: an architecture's defaults, with the user's keys applied."""

from dataclasses import fields, replace

from lungdet.detector.architectures import Plan, get_architecture
from lungdet.detector.recipe import Recipe
from lungdet.settings import Settings

_UNTIL_OUT_OF_TIME = 10**6  # epochs
_FINE_TUNING_FACTOR = 0.1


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
