"""The config parts that need to see the config around them, and the way from keys and overlays to a workflow."""

import inspect
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from monai.bundle import ConfigParser, ConfigWorkflow
from yaml import YAMLError

from lungdet.cohort.cases import with_classes
from lungdet.cohort.inputs import label_options
from lungdet.cohort.loading import as_cases
from lungdet.config.bundle import BundleConfig
from lungdet.config.ids import components, used_by
from lungdet.config.keys import literal, resolve_keys
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import Weights, load_network, read_weights
from lungdet.errors import LungdetError, exit_on_error, require_choice, suggest
from lungdet.labels.split import training_and_test
from lungdet.pipeline.networks import find_weights
from lungdet.pipeline.recipes import make_recipe, starting_recipe, training_recipe
from lungdet.records import Case
from lungdet.settings import BUNDLE, KEYS, PART_IDS, SEARCHING, WEIGHTS_FILE, Settings
from lungdet.task_table import TASKS
from lungdet.tasks.running import run_task


class _Caller(NamedTuple):
    parser: ConfigParser
    requested_id: str  # what the host asked the parser for
    workflow: ConfigWorkflow | None


def _find_caller() -> _Caller:
    """MONAI tells a part nothing of the config around it, so its parser is looked up on the stack."""
    parser, requested_id, workflow = None, "", None
    frame = inspect.currentframe()
    while frame is not None and workflow is None:
        owner = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(owner, ConfigParser) and (parser is None or owner is parser):
            parser, requested_id = owner, frame.f_locals.get("id", "")
        if isinstance(owner, ConfigWorkflow):
            workflow = owner
        frame = frame.f_back
    if parser is None:
        raise RuntimeError("This is for a MONAI config to call, as a _target_.")
    return _Caller(parser, requested_id, workflow)


def read_settings() -> Settings:
    """Check the config's keys, also those that it does not list. From then on `@key` is the value in use."""
    return resolve_keys(_find_caller().parser)


def locate_weights(settings: Settings, for_training: bool = False) -> Weights | None:
    """Read and check the weights file that the keys point to.

    Args:
        settings: The keys. It reads `weights`, `ckpt_dir` and `bundle_root`.
        for_training: Start from no weights unless `weights` is given.
    """
    caller = _find_caller()
    if caller.requested_id != "network_def":
        return find_weights(settings, for_training=for_training)
    # A host wants the bare network, to fill it with the bundle's weights. It skips what does not fit.
    weights = find_weights(settings, for_training=False) if settings.weights else _bundle_weights(settings, caller)
    config = BundleConfig(caller.parser, "detect")
    if weights and not config.overrides("feature_extractor") and not config.overrides("network_def"):
        load_network(weights.path)
    return weights


def plan_recipe(settings: Settings, weights: Weights | None, for_training: bool = True) -> Recipe:
    """The recipe to train with. What the keys and the weights leave open is planned from the training scans.

    Args:
        settings: The keys. It reads `spacing`, `window_hu`, `anchors`, `domain` and those of `make_recipe`.
        weights: What `locate_weights` found.
        for_training: False gives the weights' recipe as it is.
    """
    caller = _find_caller()
    is_bundles_own = caller.requested_id == "network_def" and weights is not None and not settings.weights  # for a host
    if is_bundles_own or not for_training:
        return make_recipe(settings, weights)
    return _recipe_for(BundleConfig(caller.parser, "train"), settings, weights)


def _recipe_for(config: BundleConfig, settings: Settings, weights: Weights | None) -> Recipe:
    """The training recipe, planned from the training side of our split, or else from the dataset's own list."""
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


def _bundle_weights(settings: Settings, caller: _Caller) -> Weights | None:
    folder = settings.models
    if caller.workflow is not None and not settings.ckpt_dir and settings.bundle_root == Path():
        folder = caller.workflow.config_root_path.parent / "models"
    for path in (folder / WEIGHTS_FILE, BUNDLE / "models" / WEIGHTS_FILE):
        if path.exists():
            weights = read_weights(path)
            recipe = weights.recipe
            if recipe is None or (
                settings.architecture in (None, recipe.architecture) and settings.classes in (None, recipe.classes)
            ):
                return weights
    return None


def describe_parts() -> dict[str, Any]:
    """A digest of each part that shapes training, for `CheckpointHandler` to compare on resume."""
    return BundleConfig(_find_caller().parser, "train").describe_parts()


def run(task: str, multi_gpu: bool = False) -> None:
    """Check every id and key, and then do a task with the config's parts.

    Args:
        task: The name of a task that has a config, such as "train" or "detect".
        multi_gpu: Warn unless torchrun has started several processes.
    """
    parser = _find_caller().parser
    with exit_on_error():
        config = BundleConfig(parser, require_choice("task", task, [name for name in TASKS if TASKS[name].configs]))
        settings = config.check()
        if settings.pseudonyms and parser.get("tracking_uri") and parser.get("save_execute_config"):
            raise LungdetError(
                "--tracking has saved the config, with the paths that pseudonyms hides. Delete that file "
                f"(config_*.json in {settings.outputs}), and give --save_execute_config False."
            )
        if multi_gpu and os.environ.get("WORLD_SIZE", "1") == "1":
            config.warnings.append(
                "multi_gpu_train.json is in use, but this is the only process. Start it with torchrun."
            )
        run_task(task, settings, config.given_keys, config)


def make_workflow(task: str, presets: Sequence[str], keys: dict[str, Any], *, set_logging: bool) -> ConfigWorkflow:
    """The bundle's configs for `task`, with overlays and overrides, initialized."""
    overlays = [_preset_file(name) for name in presets]
    files = [BUNDLE / "configs" / name for name in TASKS[task].configs] + overlays
    for folder in (Path.cwd(), *(file.parent for file in overlays)):
        if str(folder) not in sys.path:  # for the modules that an overlay names
            sys.path.append(str(folder))
    values = keys | {name: literal(value) for name, value in keys.items() if _is_literal(name, value)}
    # MONAI warns of each overlay outside configs/, and of `logging_file=False`. Both are meant here.
    monai_log = logging.getLogger("monai.bundle.workflows")
    monai_log.addFilter(_is_error)
    try:
        workflow = ConfigWorkflow(
            list(map(str, files)),
            workflow_type="infer" if task in SEARCHING else "train",
            logging_file=None if set_logging else False,
            **values,
        )
    except (KeyError, IndexError) as error:
        nested = [name for name in keys if "#" in name]
        near = "".join(suggest(name.rpartition("#")[0], PART_IDS) for name in nested[:1])
        raise LungdetError(
            f"An override names a part that the configs of {task} do not have ({error}).{near} Correct or remove it."
        ) from None
    except (ValueError, YAMLError) as error:
        raise LungdetError(f"{', '.join(presets) or 'An override'} could not be read: {error}") from None
    finally:
        monai_log.removeFilter(_is_error)
    workflow.initialize()
    return workflow


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _is_literal(name: str, value: Any) -> bool:
    if name not in KEYS or not isinstance(value, str | Path):
        return False
    return not str(value).startswith(("$", "@")) or os.path.lexists(value)


def _preset_file(name: str) -> Path:
    for path in (BUNDLE / "configs" / f"{name}.yaml", Path(name)):
        if path.is_file():
            return path.absolute()
    known = sorted(path.stem for path in (BUNDLE / "configs").glob("*.yaml"))
    raise LungdetError(f"preset is '{name}', which is neither a file nor one of {', '.join(known)}.")
