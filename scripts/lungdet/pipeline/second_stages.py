"""The second stage that a detector is trained with, so that one `train` command gives complete weights."""

import logging
from dataclasses import replace

from lungdet.detector.network import DetectionNetwork
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import Weights, read_weights
from lungdet.identities import lidc_patients, text_hash
from lungdet.key_values import OFF, ON
from lungdet.measurement.findings import is_lung_nodule
from lungdet.pipeline.weights_files import second_stage_weights, shipped_file
from lungdet.second_stage.mass_network import COARSE_MM
from lungdet.second_stage.stage import SecondStage, stage_of
from lungdet.settings import BUNDLE, Settings

log = logging.getLogger(__name__)

_LEAST_WINDOW_HU = (-1000, 300)  # from air to bone


def carry_second_stage(network: DetectionNetwork, weights: Weights | None, settings: Settings) -> None:
    """Keep what suits the new detector of the starting weights' stage, and record in its recipe what does not."""
    recipe, stage = network.recipe, stage_of(network)
    if weights is None and settings.second_stage not in (ON, OFF):
        other = second_stage_weights(settings)
        stage = SecondStage.from_entries(other.second_stage or {}, other.path)
    classifiers, without_classifiers = stage.classifiers if stage else (), ""
    if classifiers and (without_classifiers := _why_no_classifiers(recipe, weights.recipe if weights else None)):
        log.warning("The second stage's classifiers are left out: %s.", without_classifiers)
        classifiers = ()

    if without_masses := _why_no_masses(recipe):
        stage = None
        if recipe.domain == "other" and weights is None:  # no one expects lung masses of such weights
            without_masses = ""
        else:
            log.warning("The new weights will not search for lung masses: %s.", without_masses)
    elif settings.second_stage != OFF and (stage is None or stage.mass_network is None):
        stage = _with_shipped_masses(stage)
    if stage:
        stage = replace(stage, classifiers=classifiers)
        stage.networks.to(next(network.parameters()).device)
        recipe = replace(recipe, patients=tuple(sorted({*recipe.patients, *stage.patients})))
    network.second_stage = stage
    network.recipe = replace(recipe, without_classifiers=without_classifiers, without_masses=without_masses)


def _why_no_masses(recipe: Recipe) -> str:
    if recipe.domain != "lung_nodules" or not any(map(is_lung_nodule, recipe.classes)):
        return "the weights were trained for other targets than lung nodules"
    if max(recipe.spacing_mm) > COARSE_MM:
        return f"the weights' voxels are coarser than the {COARSE_MM:g} mm that the mass network needs"
    if recipe.window_hu[0] > _LEAST_WINDOW_HU[0] or recipe.window_hu[1] < _LEAST_WINDOW_HU[1]:
        return "the weights' intensity window is narrower than the second stage needs"
    return ""


def _why_no_classifiers(recipe: Recipe, start: Recipe | None) -> str:
    """They lower the score of whatever they do not know."""
    if start and recipe.classes != start.classes and not all(map(is_lung_nodule, recipe.classes)):
        return "some classes are not named as lung nodules"
    if start and recipe.spacing_mm != start.spacing_mm:
        return "they were trained for another spacing"
    return _why_no_masses(recipe)


def _with_shipped_masses(stage: SecondStage | None) -> SecondStage | None:
    """The mass network depends on no detector. It has seen far fewer patients than the shipped classifiers."""
    weights = read_weights(shipped_file())
    shipped = SecondStage.from_entries(weights.second_stage or {}, weights.path)
    if stage and stage.window_hu != shipped.window_hu:  # both kinds of network get one image
        return stage
    log.info("The new weights get the shipped mass network. --second_stage False leaves it out.")
    names = (BUNDLE / "models" / "mass_patients.txt").read_text(encoding="utf-8").split()
    patients = {one for name in names for one in lidc_patients()[text_hash(name)]}
    stage = stage or SecondStage((), None, shipped.window_hu)
    return replace(stage, mass_network=shipped.mass_network, patients=tuple(sorted({*stage.patients, *patients})))
