"""The network that the keys point to."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lungdet import __version__
from lungdet.errors import LungdetError
from lungdet.model.network import RetinaNet
from lungdet.model.recipe import RECIPES
from lungdet.model.weights import download_zoo_weights, file_sha256, load_network
from lungdet.settings import BUNDLE, CHECKPOINT_FILE, Settings

log = logging.getLogger(__name__)

# Known by content, because training in a clone puts other weights in their place.
SHIPPED_SHA256 = "3d7f84adcee3f3371e5e5d470ef396c05e641d5e27fd31b7ca52737f984ba6cc"


def weights_file(settings: Settings) -> Path:
    if settings.weights == "shipped":
        return shipped_file()
    if settings.weights:
        return download_zoo_weights() if settings.weights == "zoo" else Path(settings.weights).expanduser()
    own = settings.models / "model.pt"
    # Whoever names a folder, or has begun to train in it, means their own weights.
    if settings.ckpt_dir or own.exists() or (settings.models / CHECKPOINT_FILE).exists():
        return own
    return shipped_file()


def shipped_file() -> Path:
    """In a clone, training may have moved the shipped weights aside."""
    folder = BUNDLE / "models"
    for path in sorted(folder.glob("model*.pt")):
        if file_sha256(path) == SHIPPED_SHA256:
            return path
    raise LungdetError(f"The shipped weights are not in {folder}. Restore model.pt there, or give --weights FILE.")


def trained_network(settings: Settings) -> RetinaNet:
    path = weights_file(settings)
    network = load_network(path, anchor_offset=settings.anchor_offset)
    recipe, sha256 = network.recipe, file_sha256(path)
    if settings.architecture not in (None, recipe.architecture):
        raise LungdetError(
            f"{path} holds a {recipe.architecture} network, but architecture is {settings.architecture}. "
            "Leave architecture out, or give other weights."
        )
    network.origin = {"weights": path.name, "weights_sha256": sha256, "shipped": sha256 == SHIPPED_SHA256}
    anchors = "shifted by half a stride, as in MONAI 1.6" if recipe.anchor_offset else "unshifted"
    log.info("Weights: %s (%s, anchors %s).", path, recipe.architecture, anchors)
    if network.origin["shipped"]:
        log.info("These are the shipped weights. They have seen LIDC-IDRI patients: read their model card.")
    return network


def starting_network(settings: Settings) -> RetinaNet:
    """What training begins with: `weights` if given, else a seeded random network."""
    torch.manual_seed(settings.seed)
    if not settings.weights:
        if settings.freeze_backbone:
            raise LungdetError("freeze_backbone would keep a random backbone. Give --weights to start from.")
        recipe = RECIPES[settings.architecture or "compact"]
        classes = settings.classes or recipe.classes
        return RetinaNet(replace(recipe, classes=classes, anchor_offset=bool(settings.anchor_offset)))
    trained = trained_network(settings)
    if settings.classes in (None, trained.recipe.classes):
        return trained
    network = RetinaNet(replace(trained.recipe, classes=settings.classes))
    if len(settings.classes) != len(trained.recipe.classes):
        log.info("The number of classes changes, so the last classification layer starts anew.")
        trained.classification_head.cls_logits = network.classification_head.cls_logits
    network.load_state_dict(trained.state_dict())
    network.origin = trained.origin
    return network


def provenance(network: RetinaNet, precision: str, **settings: Any) -> dict[str, Any]:
    recipe = network.recipe
    settings = {"architecture": recipe.architecture, "anchor_offset": recipe.anchor_offset, **settings}
    return {"version": __version__, **network.origin, "precision": precision, "settings": settings}
