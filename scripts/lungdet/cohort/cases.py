"""The config parts that give each task its scans. Labels are read with the network's classes."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from lungdet.cohort import inputs
from lungdet.detector.network import DetectionNetwork
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import Weights
from lungdet.errors import LungdetError
from lungdet.labels.common import LabelOptions
from lungdet.labels.study import Study
from lungdet.measurement.points import with_measured_points
from lungdet.planning.planner import require_sizes
from lungdet.records import Case
from lungdet.settings import Settings

log = logging.getLogger(__name__)

# These keys describe the first labels, and would misread an extra data list.
_FOR_THE_FIRST_DATA: dict[str, Any] = dict.fromkeys(
    ("dataset_dir", "annotations", "excluded", "visits", "coordinates", "min_readers", "structures")
)


def training_study(settings: Settings, weights: Weights | None = None) -> Study:
    """The labelled scans to train on.

    Args:
        settings: The keys that name the scans and the labels.
        weights: What `locate_weights` found. Their classes are the default of `classes`.
    """
    if weights and weights.recipe:
        settings = with_classes(settings, weights.recipe)
    return with_extra_data_lists(inputs.study_to_train_on(settings), settings)


def with_extra_data_lists(study: Study, settings: Settings) -> Study:
    """The study together with those of the key `extra_data_lists`."""
    for name in settings.extra_data_lists:
        keys = replace(settings, data_list_file_path=Path(name).expanduser(), **_FOR_THE_FIRST_DATA)
        study = _joined(study, inputs.study(keys), name)
    return study


def _joined(first: Study, second: Study, name: str) -> Study:
    ids = [{case.source.scan_id for case in (*s.training, *s.validation, *s.testing)} for s in (first, second)]
    if shared := ids[0] & ids[1]:
        raise LungdetError(
            f"{name} repeats {len(shared)} earlier scan ids, such as {min(shared)}. Remove or rename them."
        )
    if second.validation and not first.listed:
        log.warning("The validation section of %s is not used: the test set is split from the training scans.", name)
    parts = ("training", "validation", "testing", "problems", "warnings")
    joined: dict[str, Any] = {part: getattr(first, part) + getattr(second, part) for part in parts}
    return Study(listed=first.listed, **joined)


def evaluation_cases(settings: Settings, network: DetectionNetwork) -> list[Case]:
    """The labelled scans to evaluate.

    Args:
        settings: The keys that name the scans and the labels.
        network: Its classes are the default of `classes`.
    """
    if settings.classes not in (None, network.recipe.classes):
        log.warning("The labels are read as %s, but the weights have %s.", settings.classes, network.recipe.classes)
    cases = inputs.cases_to_evaluate(with_classes(settings, network.recipe), network.recipe.split, network.folder)
    require_sizes(cases, network.recipe)
    return with_measured_points(cases)


def detection_cases(settings: Settings) -> list[Case]:
    """The scans to search.

    Args:
        settings: The keys: `input`, or else a data list.
    """
    return inputs.cases_to_detect(settings)


def label_options(settings: Settings, network: DetectionNetwork) -> LabelOptions:
    """How to read the label files in entries that a host or an override gives a dataset.

    Args:
        settings: The keys about labels.
        network: Its classes are the default of `classes`.
    """
    return inputs.label_options(with_classes(settings, network.recipe))


def with_classes(settings: Settings, recipe: Recipe) -> Settings:
    """The keys, with the weights' classes as the default of `classes`."""
    classes = recipe.classes
    return replace(settings, classes=classes) if settings.classes is None and len(classes) > 1 else settings
