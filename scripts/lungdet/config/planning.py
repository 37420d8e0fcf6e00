"""Which scans of a config the recipe is planned from, and whether a key that is not given is planned."""

from lungdet.cohort.cases import with_classes
from lungdet.cohort.inputs import label_options
from lungdet.cohort.loading import as_cases
from lungdet.config.bundle import BundleConfig
from lungdet.config.ids import components, used_by
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import Weights
from lungdet.labels.split import training_and_test
from lungdet.pipeline.recipes import starting_recipe, training_recipe
from lungdet.records import Case
from lungdet.settings import Settings


def recipe_for(config: BundleConfig, settings: Settings, weights: Weights | None) -> Recipe:
    split = config.ids.get("split")
    has_our_split = isinstance(split, dict) and split.get("_target_") == "lungdet.Split"
    if has_our_split and config.uses("split", by="train#dataset") and not config.uses("recipe", by="study"):
        fold_index = config.build("split#fold_index") if "fold_index" in split else None  # type: ignore[operator]
        cases, _ = training_and_test(config.build("split#study"), settings, fold_index)
        return training_recipe(settings, weights, cases, automatic=weights is None and not _loads_weights(config))
    # Hosts bring scans in this way, and then weights. The sites of a federation must also share one plan.
    return training_recipe(settings, weights, _listed_cases(config, settings, weights))


def _loads_weights(config: BundleConfig) -> bool:
    targets = (str(part["_target_"]) for content in config.ids.values() for _, part in components(content))
    return any(target.endswith("CheckpointLoader") for target in targets)


def _listed_cases(config: BundleConfig, settings: Settings, weights: Weights | None) -> list[Case]:
    dataset = config.ids.get("train#dataset")
    if not isinstance(dataset, dict) or dataset.get("_target_") != "lungdet.PatchDataset":
        return []
    if "recipe" in used_by(config.ids | {"data": dataset.get("data")}, ["data"]):
        return []
    options = label_options(with_classes(settings, starting_recipe(settings, weights)))
    folder = config.build("train#dataset#dataset_dir") if "dataset_dir" in dataset else None
    return as_cases(config.build("train#dataset#data"), folder, options)
