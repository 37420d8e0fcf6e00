"""Building an ensemble: checking that its weights go together, and giving each a network."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import fields, replace

import torch

from lungdet.detector.network import DetectionNetwork, RetinaNet, frozen_copy
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import Weights, load_weights
from lungdet.errors import LungdetError
from lungdet.phrases import score_text
from lungdet.pipeline.ensemble import Ensemble, EnsembleWeights, Member, why_incompatible
from lungdet.pipeline.ensemble_folder import member_name
from lungdet.pipeline.recipes import make_recipe
from lungdet.second_stage.stage import stage_of
from lungdet.settings import Settings

log = logging.getLogger(__name__)


def ensemble_weights(weights: Sequence[Weights], threshold: float | None, settings: Settings) -> EnsembleWeights:
    """`threshold` is from out-of-fold results."""
    members = [Member(member_name(one.path), one, make_recipe(settings, one)) for one in weights]
    if reason := why_incompatible({str(member.weights.path): member.recipe for member in members}):
        raise LungdetError(reason)
    if not settings.pseudonyms:
        log.info("An ensemble of %d members: %s.", len(members), ", ".join(str(one.path) for one in weights))
    return EnsembleWeights.of(members, threshold)


def load_members(template: DetectionNetwork, recipe: Recipe, weights: EnsembleWeights) -> list[DetectionNetwork]:
    """A network for each member, with its weights. A config built `template` from `recipe`, for one of them."""
    # What an override of the id `recipe` has changed applies to every member.
    original = weights.template.recipe
    overrides = {one.name: getattr(recipe, one.name) for one in fields(Recipe)}
    overrides = {name: value for name, value in overrides.items() if value != getattr(original, name)}
    is_custom = type(template) is not RetinaNet or bool(template.recipe.custom_network)
    networks, refusals = [], []
    for member in weights.members:
        own_recipe = replace(member.recipe, **overrides)
        try:
            network = _custom_copy(template, own_recipe) if is_custom else RetinaNet(own_recipe)
            load_weights(network, member.weights)
        except LungdetError as error:
            refusals.append(error)
            if not is_custom or member.weights.recipe is None or member.recipe.custom_network:
                raise
            network = RetinaNet(own_recipe)  # built-in weights beside those of the overlay's network
            load_weights(network, member.weights)
        networks.append(network)
    if len(refusals) == len(networks):  # the overlay would have no effect
        raise refusals[0]
    return networks


def assemble(networks: Sequence[DetectionNetwork], weights: EnsembleWeights) -> Ensemble:
    """From the members' networks, with their second stages."""
    pairs = list(zip(networks, weights.members, strict=True))
    for (network, member), (later, other) in itertools.combinations(pairs, 2):
        if _same_second_stage(member.weights, other.weights):
            later.second_stage = stage_of(network)  # then it runs once
    ensemble = Ensemble(networks, weights.threshold)
    if ensemble.threshold is not None:
        source = ensemble.origin["stored_threshold"]
        log.info("The ensemble's own threshold is %s, %s.", score_text(ensemble.threshold), source)
    if len(domains := {network.recipe.domain for network in networks}) > 1:
        log.warning(
            "The members are for different domains (%s). Scans are checked, cropped and measured as for %s.",
            *(", ".join(sorted(domains)), ensemble.recipe.domain),
        )
    return ensemble


def _custom_copy(template: DetectionNetwork, recipe: Recipe) -> DetectionNetwork:
    """The layers are the template's. The spacing, the window and, if they fit, the anchors are the member's."""
    network, fitted = frozen_copy(template), template.recipe
    if (recipe.strides, len(recipe.anchors[0])) != (fitted.strides, len(fitted.anchors[0])):
        recipe = replace(recipe, strides=fitted.strides, anchors=fitted.anchors)
    layers = {name: getattr(fitted, name) for name in ("custom_network", "layer_types", "size_divisible")}
    network.recipe = replace(recipe, **layers)
    return network


def _same_second_stage(first: Weights, other: Weights) -> bool:
    if not first.second_stage or not other.second_stage or first.second_stage.keys() != other.second_stage.keys():
        return False
    return all(torch.equal(value, other.second_stage[name]) for name, value in first.second_stage.items())
