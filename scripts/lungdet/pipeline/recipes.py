"""The recipe that the keys, the weights and the training data give."""

from collections.abc import Sequence
from dataclasses import replace

from lungdet import distributed
from lungdet.detector.architectures import get_architecture
from lungdet.detector.checkpoint_file import read_checkpoint
from lungdet.detector.recipe import PLAN_FIELDS, Recipe
from lungdet.detector.weights import Weights, stored_recipe
from lungdet.errors import LungdetError
from lungdet.key_values import AUTO
from lungdet.planning.planner import PLANNED, has_own_patch, planned_recipe, require_sizes, with_given
from lungdet.planning.survey import survey
from lungdet.records import Case
from lungdet.settings import CHECKPOINT_FILE, Settings


def make_recipe(settings: Settings, weights: Weights | None, for_training: bool = False) -> Recipe:
    """The spacing, intensity window, anchors and classes: those of the weights, or else of the architecture.

    Args:
        settings: The keys. It reads `architecture`, `anchor_offset` and `classes`, and for training the planned keys.
        weights: What `locate_weights` found.
        for_training: Whether the keys may replace the weights' values.
    """
    if for_training:
        return training_recipe(settings, weights, ())
    return _stored_recipe(settings, weights, False)


def training_recipe(
    settings: Settings, weights: Weights | None, cases: Sequence[Case], *, automatic: bool = False
) -> Recipe:
    """With the planned keys decided for these training scans. See `planned_recipe` for `automatic`."""
    start = starting_recipe(settings, weights)
    checkpoint = settings.models / CHECKPOINT_FILE

    def plan() -> Recipe:
        if settings.resume and checkpoint.exists():
            return _resumed(start, settings, stored_recipe(checkpoint, read_checkpoint(checkpoint)["model"]) or start)
        recipe = planned_recipe(start, settings, survey(cases), automatic=automatic)
        require_sizes(cases, recipe)
        return recipe

    return distributed.from_main_process(plan)


def starting_recipe(settings: Settings, weights: Weights | None) -> Recipe:
    """The recipe of a training run before anything is planned."""
    recipe = _stored_recipe(settings, weights, True)
    if has_own_patch(recipe):
        return recipe
    return replace(recipe, patch_size=get_architecture(recipe.architecture).plan.patch_size)


def _resumed(start: Recipe, settings: Settings, earlier: Recipe) -> Recipe:
    """A run keeps the plan that it began with. Keys that contradict it take effect, so that the resume is refused."""
    if earlier.architecture != start.architecture:
        return start
    recipe = replace(start, **{name: getattr(earlier, name) for name in PLAN_FIELDS})
    if earlier.origin("anchors") in ("planned", "given"):
        recipe = replace(recipe, anchors=earlier.anchors)
    if has_own_patch(earlier):
        recipe = replace(recipe, patch_size=earlier.patch_size)
    for key in PLANNED:
        if (value := getattr(settings, key)) not in (None, AUTO):
            recipe = with_given(recipe, key, value)
    return recipe


def _stored_recipe(settings: Settings, weights: Weights | None, for_training: bool) -> Recipe:
    default = get_architecture(settings.architecture).recipe
    recipe = (weights and weights.recipe) or default
    if weights and settings.architecture not in (None, recipe.architecture):
        raise LungdetError(
            f"{weights.path} holds a {recipe.architecture} network, but architecture is {settings.architecture}. "
            "Leave architecture out, or give other weights."
        )
    if settings.anchor_offset is not None:
        recipe = replace(recipe, anchor_offset=settings.anchor_offset)
    if settings.classes and (for_training or not weights or not weights.recipe):
        recipe = replace(recipe, classes=settings.classes)
    return recipe
