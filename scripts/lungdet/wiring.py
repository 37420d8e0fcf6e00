"""The bridge from a MONAI config to lungdet.

MONAI accepts any key and tells a component nothing of the config around it. To refuse a mistyped key, and to spare
every config a list of all keys, these functions find the parser that is calling them on the stack.
"""

import copy
import inspect
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser, ConfigWorkflow

from lungdet import distributed
from lungdet.errors import LungdetError, exit_on_error, suggest
from lungdet.model.network import RetinaNet
from lungdet.model.weights import load_network
from lungdet.output.folder import RESULTS, archive
from lungdet.settings import BUNDLE, KEYS, Settings, is_text
from lungdet.tasks.detect import detect
from lungdet.tasks.inputs import require_sound_labels
from lungdet.tasks.networks import starting_network, trained_network
from lungdet.tasks.running import check_keys, on_every_rank, run_without_model
from lungdet.tasks.train import cross_validate, train
from lungdet.training.trainer import NO_SCANS

T = TypeVar("T")

# Ids that MONAI or a host reads, and that nothing in a config need refer to.
_READ_FROM_OUTSIDE = {
    *("_meta_", "imports", "initialize", "run", "finalize", "run_name", "experiment_name", "save_execute_config"),
    *("tracking_uri", "is_not_rank0", "settings", "train", "validate", "train#trainer", "evaluator"),
    *("network_def", "preprocessing", "detector", "detector_ops", "postprocessing"),
}


def read_settings() -> Settings:
    """The keys of the config that is being resolved."""
    parser = _parser()
    values = {name: parser.get_parsed_content(name) for name in KEYS if name in parser.get()}
    return Settings.of(values | _as_typed(values))


def network_def(settings: Settings) -> RetinaNet:
    """The network for MONAI's tools and hosts to fill. They skip what does not fit, so it must match the weights."""
    if settings.weights:
        return trained_network(settings)
    workflow = _caller(ConfigWorkflow)
    named = settings.ckpt_dir or settings.bundle_root != Path() or workflow is None
    folder = settings.models if named else workflow.config_root_path.parent / "models"  # type: ignore[union-attr]
    for path in (folder / "model.pt", BUNDLE / "models" / "model.pt"):
        if path.exists():
            network = load_network(path, anchor_offset=settings.anchor_offset)
            recipe = network.recipe
            if settings.architecture in (None, recipe.architecture) and settings.classes in (None, recipe.classes):
                return network
    return starting_network(settings)


def run(task: str) -> None:
    """Check every key, then do `task` with the parts that the config wires together."""
    parser = _parser()
    with exit_on_error():
        _refuse_unknown_ids(parser)
        settings = _build(parser, "settings")
        check_keys(task, settings, [name for name in KEYS if name in parser.get()])
        if task == "score":
            run_without_model(task, settings)
            return
        with on_every_rank(task, settings):
            if task == "train":
                _train(parser, settings)
            else:
                detect(_build(parser, "evaluator" if task == "detect" else "validate#evaluator"))


def _train(parser: ConfigParser, settings: Settings) -> None:
    _build(parser, "network")  # bad input is refused before anything is moved
    if not _build(parser, "study").training and not _build(parser, "train#dataset#data"):
        raise LungdetError(NO_SCANS)
    if settings.folds:
        require_sound_labels(_build(parser, "study"))
    if distributed.is_main_process():
        archive(settings.outputs, [name for name in RESULTS if name != "health.jsonl" or not settings.resume])
    if not settings.folds:
        train(_build(parser, "train#trainer"))
        return

    def build_fold(index: int, overrides: dict[str, Any]) -> tuple[Any, Any]:
        fold = ConfigParser(copy.deepcopy(parser.config))
        fold.update({"split#fold_index": index, **overrides})
        return _build(fold, "train#trainer"), _build(fold, "split")

    cross_validate(settings, build_fold)


def _build(parser: ConfigParser, part: str) -> Any:
    try:
        return parser.get_parsed_content(part)
    except RuntimeError as error:
        if isinstance(error.__cause__, TypeError) and "unexpected keyword argument" in str(error.__cause__):
            raise LungdetError(f"{error.__cause__}. Correct that override.") from None
        raise


def _refuse_unknown_ids(parser: ConfigParser) -> None:
    config = {name: value for name, value in parser.get().items() if name != "_meta_"}
    referred = {name.replace("::", "#") for name in re.findall(r"[@%]([\w#:]+)", repr(config))}
    known = {*KEYS, *_READ_FROM_OUTSIDE, *referred, *(name.split("#")[0] for name in referred)}
    nested = [f"{section}#{name}" for section in ("train", "validate") for name in config.get(section, ())]
    for name in (*config, *nested):
        if name not in known:
            raise LungdetError(f"'{name}' is not a key.{suggest(name, sorted(known))} `lungdet --help` lists them all.")


def _as_typed(values: dict[str, Any]) -> dict[str, str]:
    """Paths as they stood on the command line: Fire reads 2024_01 as a number, and scan#1.nii as scan."""
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    typed = {flag[2:].replace("-", "_"): text for flag, text in pairwise(words) if flag[:2] == "--"}
    return {
        name: text
        for name, text in typed.items()
        if is_text(name) and values.get(name) is not None and values[name] == DefaultParseValue(text)
        if text[:1] not in "'\""
    }


def _parser() -> ConfigParser:
    if (parser := _caller(ConfigParser)) is None:
        raise RuntimeError("This is for a MONAI config to call, as a _target_.")
    return parser


def _caller(kind: type[T]) -> T | None:
    """The nearest object of `kind` that has a method on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames and isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
        frame = frame.f_back
    return None
