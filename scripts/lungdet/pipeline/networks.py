"""The weights and the network that the keys point to."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lungdet import __version__
from lungdet.detector.architectures import get_architecture
from lungdet.detector.custom import as_detection_network
from lungdet.detector.inferer import WindowInferer
from lungdet.detector.network import DetectionNetwork, RetinaNet
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import Weights, file_sha256, load_weights, read_weights
from lungdet.devices import choose_device
from lungdet.errors import LungdetError
from lungdet.key_values import OFF, ON
from lungdet.pipeline.ensemble import Ensemble, EnsembleWeights
from lungdet.pipeline.ensemble_folder import member_name
from lungdet.pipeline.measuring import make_measurer
from lungdet.pipeline.members import assemble, ensemble_weights, load_members
from lungdet.pipeline.pipeline import Pipeline, build_pipeline
from lungdet.pipeline.recipes import make_recipe
from lungdet.pipeline.transforms import PrepareScand
from lungdet.pipeline.weights_files import SHIPPED_SHA256, is_ensemble, second_stage_weights, weights_files
from lungdet.planning.description import describe_plan
from lungdet.second_stage.stage import SecondStage, has_classifiers
from lungdet.settings import Settings

log = logging.getLogger(__name__)


def find_weights(settings: Settings, *, for_training: bool) -> Weights | None:
    """Training starts from weights only if `weights` is given. Other tasks fall back on ckpt_dir or the shipped."""
    if for_training:
        return _starting_weights(settings)
    files, threshold = weights_files(settings)
    stored = [read_weights(path) for path in files]
    weights = _with_second_stage(stored, settings)
    if settings.second_stage != ON and any(has_classifiers(one.second_stage) for one in (*stored, *weights)):
        threshold = None  # cross-validation knew other scores
    return weights[0] if len(weights) == 1 else ensemble_weights(weights, threshold, settings)


def _starting_weights(settings: Settings) -> Weights | None:
    if not settings.weights:
        if settings.freeze_backbone:
            raise LungdetError("freeze_backbone would keep a random backbone. Give --weights to start from.")
        return None
    if is_ensemble(settings.weights):
        advice = "To fine-tune an ensemble, train each member into a ckpt_dir of its own."
        if settings.folds:
            advice = "With folds, it must not have seen these patients, as earlier folds have."
        raise LungdetError(
            f"weights is {settings.weights}, an ensemble, but training starts from one network. Give one weights "
            f"file. {advice}"
        )
    return _with_second_stage([read_weights(weights_files(settings)[0][0])], settings)[0]


def _with_second_stage(weights: list[Weights], settings: Settings) -> list[Weights]:
    if settings.second_stage == OFF:
        return [replace(one, second_stage=None) for one in weights]
    if settings.second_stage == ON:
        return weights
    for one in weights:
        if one.recipe and one.recipe.domain != "lung_nodules":
            raise LungdetError(
                f"A second stage knows only lung nodules, and would discard the findings of {one.path}, whose domain "
                f"is {one.recipe.domain}. Leave second_stage out."
            )
    other = second_stage_weights(settings)
    return [replace(one, second_stage=other.second_stage, second_stage_path=other.path) for one in weights]


def default_feature_extractor(recipe: Recipe, seed: int = 0) -> nn.Module:
    """The backbone and feature pyramid of the recipe's architecture.

    Args:
        recipe: What `make_recipe` returned.
        seed: Seeds torch, for this module's weights and those of the heads that are built next.
    """
    torch.manual_seed(seed)
    return get_architecture(recipe.architecture).feature_extractor()


def initialize_network(
    network_def: nn.Module,
    recipe: Recipe,
    weights: Weights | None,
    device: str | torch.device = "auto",
    classifier_def: nn.Module | None = None,
) -> DetectionNetwork:
    """The network that is trained and run. It shares its parameters with `network_def`.

    For several weights files it is an ensemble, whose members are copies of `network_def`.

    Args:
        network_def: Any module that returns the output of MONAI's RetinaNet or of ours, also compiled or scripted.
        recipe: What `make_recipe` returned. A dry run fits its strides and anchors to a custom network.
        weights: What `locate_weights` found. They are loaded whole, or refused.
        device: See `choose_device`.
        classifier_def: The second stage's classifier, if it was trained with a custom one.
    """
    network, device = as_detection_network(network_def, recipe), choose_device(device)
    members = [member.weights for member in weights.members] if isinstance(weights, EnsembleWeights) else [weights]
    if classifier_def is not None and not any(one and one.second_stage for one in members):
        raise LungdetError("classifier_def would have no effect, as no second stage is in use. Leave it out.")
    if isinstance(weights, EnsembleWeights):
        networks = load_members(network, recipe, weights)
        for own, member in zip(networks, weights.members, strict=True):
            _finish_loading(own, member.weights, classifier_def, device, member.name)
        return assemble(networks, weights)
    if weights is not None:
        load_weights(network, weights)
    return _finish_loading(network, weights, classifier_def, device)


def _finish_loading(
    network: DetectionNetwork,
    weights: Weights | None,
    classifier_def: nn.Module | None,
    device: torch.device,
    name: str | None = None,
) -> DetectionNetwork:
    """Record where its weights came from, and add their second stage. A member's `name` stands for its path."""
    uses_own = weights is not None and weights.second_stage is not None and weights.second_stage_path is None
    network.second_stage, network.loads_second_stage = None, uses_own and classifier_def is None
    if weights is not None:
        sha256 = file_sha256(weights.path)
        network.origin = {"weights": name or weights.path.name, "weights_sha256": sha256}
        network.origin["shipped"] = sha256 == SHIPPED_SHA256
        network.folder, network.is_pretrained = weights.path.parent, _is_same_plan(weights.recipe, network.recipe)
        _log_weights(network, weights, name or weights.path)
    if weights is not None and weights.second_stage:
        path = weights.second_stage_path or weights.path
        stage = SecondStage.from_entries(weights.second_stage, path, classifier_def)
        stage.networks.to(device)
        _add_second_stage(network, stage, path, member_name(path) if name else None)
    network.initialized = True
    return network.to(device)


def _is_same_plan(stored: Recipe | None, recipe: Recipe) -> bool:
    """Whether the weights mean in this network what they meant in their file."""
    if stored is None:
        return True
    return len(stored.classes) == len(recipe.classes) and set(recipe.other_plan_than(stored)) <= {"domain"}


def _add_second_stage(network: DetectionNetwork, stage: SecondStage, path: Path, name: str | None) -> None:
    network.second_stage = stage
    network.recipe = replace(network.recipe, patients=tuple(sorted({*network.recipe.patients, *stage.patients})))
    network.origin |= {"second_stage": name or path.name, "second_stage_sha256": file_sha256(path)}
    masses = "no" if stage.mass_network is None else "a"
    log.info("Second stage: %d classifiers and %s mass network, from %s.", len(stage.classifiers), masses, name or path)
    if network.origin["second_stage_sha256"] != network.origin["weights_sha256"]:
        log.warning("Its scores and threshold were calibrated for another detector. train_second_stage refits them.")


def _log_weights(network: DetectionNetwork, weights: Weights, name: str | Path) -> None:
    recipe = network.recipe
    anchors = "shifted by half a stride, as in MONAI 1.6" if recipe.anchor_offset else "unshifted"
    log.info("Weights: %s (%s, anchors %s).", name, recipe.custom_network or recipe.architecture, anchors)
    if network.origin["shipped"]:
        log.info("These are the shipped weights. They have seen LIDC-IDRI patients: read their model card.")
    if weights.recipe is None:
        log.warning(
            "%s stores no recipe, so it is run with the spacing and intensity window of %s, and default anchors. "
            "Its results are wrong if it was trained with others.",
            *(name, recipe.architecture),
        )


def default_pipeline(settings: Settings) -> Pipeline:
    """What configs/inference.json builds, without the wait for MONAI's import."""
    weights = find_weights(settings, for_training=False)
    recipe = make_recipe(settings, weights)
    network = initialize_network(RetinaNet(recipe), recipe, weights, settings.device)
    return build_pipeline(
        network,
        PrepareScand(network, crop_to_lungs=settings.crop_to_lungs, meta_tensor=False),
        device=settings.device,
        precision=settings.network_precision,
        inferer=WindowInferer(settings.infer_patch_size, settings.windowing),
        measurer=make_measurer(settings.measurement, settings.device),
        threshold=settings.threshold,
        flips=settings.flips,
    )


def provenance(network: DetectionNetwork, precision: str, **settings: Any) -> dict[str, Any]:
    """What run.json and the reports record about a network, together with `settings`."""
    recipe = network.recipe
    about = {"version": __version__, **network.origin}
    about |= {name: why for name in ("without_classifiers", "without_masses") if (why := getattr(recipe, name))}
    about["precision"] = precision
    if recipe.decisions:
        about["plan"] = describe_plan(recipe)
    layers = {"architecture": recipe.architecture}
    if isinstance(network, Ensemble):
        layers["architecture"] = ",".join(sorted({member.recipe.architecture for member in network.members}))
    if recipe.custom_network:
        layers["custom_network"] = recipe.custom_network
    return about | {"settings": {**layers, "anchor_offset": recipe.anchor_offset, **settings}}
