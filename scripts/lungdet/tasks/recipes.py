"""The recipe that the keys, the weights and the training data give."""

from dataclasses import replace

from lungdet.errors import LungdetError
from lungdet.model.architectures import get_architecture
from lungdet.model.recipe import Recipe
from lungdet.model.weights import Weights
from lungdet.settings import Settings


def make_recipe(settings: Settings, weights: Weights | None, for_training: bool = False) -> Recipe:
    """The spacing, intensity window, anchors and classes: those of the weights, or else of the architecture.

    Args:
        settings: The keys. It reads `architecture`, `anchor_offset` and `classes`.
        weights: What `locate_weights` found.
        for_training: Whether `classes` may replace the weights' classes.
    """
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
