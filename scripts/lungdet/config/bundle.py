"""A task's config: checking that every id takes effect, and building its parts."""

import copy
import hashlib
import inspect
import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from pydoc import ErrorDuringImport, locate
from typing import Any

import torch
from monai.bundle import ConfigComponent, ConfigParser
from monai.handlers import CheckpointLoader

from lungdet import __version__
from lungdet.config.ids import components, default_ids, is_default, split_ids, subtrees, used_by
from lungdet.config.keys import given_keys, literal
from lungdet.errors import LungdetError, suggest
from lungdet.inference.evaluator import DetectionEvaluator
from lungdet.model.network import DetectionNetwork
from lungdet.parts import PARTS
from lungdet.settings import KEYS, PART_IDS, TRACKING_IDS, not_a_key
from lungdet.tasks import TASKS
from lungdet.tasks.networks import find_weights, initialize_network, make_recipe

_READ_BY_MONAI = ("imports", "initialize", "run", "finalize", "_desc_", *TRACKING_IDS)
_FOR_MONAI_LABEL = ("detector", "detector_ops")
# Keys that only a replaceable part reads. If nothing refers to one, it is refused, or else named in a warning.
_ESSENTIAL_KEYS = ("learning_rate", "backbone_learning_rate", "matcher", "box_loss", "insertion", "library")
_MINOR_KEYS = ("val_interval", "mining_interval", "checkpoint_minutes", "skip_patience", "min_loss_scale")
_MINOR_KEYS += ("max_rollbacks", "rollback_factor", "crop_to_lungs")  # type: ignore[assignment]
_KEYS_OF_PART = {"study": ("data_list_file_path", "annotations", "excluded"), "split": ("val_share", "test_share")}
# These shape no result themselves.
_PLUMBING = ("handlers", "dataloader", "train#handlers", "train#dataloader", "validate#handlers", "validate#dataloader")
_NOT_OF_THE_PART = ("_desc_", "data", "max_epochs", "fold_index")  # these are compared separately, or may change
_LIBRARIES = ("lungdet", "monai", "torch", "ignite", "numpy", "builtins")


class BundleConfig:
    def __init__(self, parser: ConfigParser, task: str) -> None:
        self.parser, self.task, self.ids = parser, task, split_ids(parser.get())
        self.defaults = default_ids(TASKS[task].configs)
        self.warnings: list[str] = []
        self.given_keys = given_keys(parser)
        self._engine = TASKS[task].engine or "settings"

    def check(self) -> None:
        """Refuse every id that would have no effect, and every argument that its part does not take."""
        roots = ["settings", self._engine, *_READ_BY_MONAI, *self.given_keys]
        if self.ids.get("folds") and self.task == "train":
            roots.append("validate#evaluator")
        used = used_by(self.ids, roots)
        for name in self.ids:
            if name not in used and name not in KEYS:
                self._refuse_if_overridden(name)
        for name in sorted(used):
            for path, component in components(self.ids[name], name):
                self._check_arguments(path, component)

    def check_keys(self, settings: Any) -> None:
        """A key that feeds one of our parts has no effect once that part is replaced."""
        changed = [name for name in self.given_keys if getattr(settings, name) != KEYS[name].default]
        for name in (name for name in changed if name in self.unused_keys and getattr(settings, name)):
            message = f"{name} would have no effect, as the part that reads it was replaced."
            if name in _ESSENTIAL_KEYS:
                raise LungdetError(f'{message} Refer to it as "@{name}" in your part, or leave it out.')
            self.warnings.append(message)

    @cached_property
    def unused_keys(self) -> set[str]:
        used, by_default = used_by(self.ids, [self._engine]), used_by(self.defaults, [self._engine])
        targets = [str(part["_target_"]) for name in used for _, part in components(self.ids[name])]
        if any(target.startswith("lungdet.engine.") for target in targets):
            return set()  # the first release's parts read their keys from `settings`
        lost = by_default - used
        keys = lost & {*_ESSENTIAL_KEYS, *_MINOR_KEYS}
        return keys.union(*(names for part, names in _KEYS_OF_PART.items() if part in lost))

    def uses(self, name: str, by: str | None = None) -> bool:
        return name in used_by(self.ids, [by or self._engine])

    def overrides(self, name: str) -> bool:
        content = self.ids.get(name)
        if name.endswith("handlers") and "save_execute_config" in self.ids and isinstance(content, list):
            content = content[:-1]  # --tracking has appended a handler to each list
        return name in self.ids and not is_default(name, content, self.defaults)

    def build(self, name: str) -> Any:
        return self.parser.get_parsed_content(name)

    def build_network(self) -> DetectionNetwork:
        """An override of `network` may give a bare module, such as "$@network_def.to(@device)"."""
        settings = self.build("settings")
        torch.manual_seed(settings.seed)
        network = self.build("network")
        if not (isinstance(network, DetectionNetwork) and network.initialized):
            training = self.task == "train"
            weights = find_weights(settings, for_training=training)
            network = initialize_network(network, make_recipe(settings, weights, training), weights, settings.device)
            self.parser.ref_resolver.resolved_content["network"] = network
        return network

    def build_evaluator(self) -> DetectionEvaluator:
        network = self.build_network()
        evaluator = self.build(self._engine)
        if not isinstance(evaluator, DetectionEvaluator):
            raise LungdetError(
                f"{self._engine} is a {type(evaluator).__name__}. Give lungdet.DetectionEvaluator or a subclass."
            )
        if evaluator.network is not network:
            raise LungdetError(
                f"{self._engine} must run @network, which has the weights. Override network_def instead."
            )
        if any(isinstance(handler, CheckpointLoader) for handler in evaluator.handlers):
            raise LungdetError("With a CheckpointLoader the results would name other weights. Use --weights instead.")
        return evaluator

    def for_fold(self, index: int, ckpt_dir: Path, output_dir: Path) -> "BundleConfig":
        parser = ConfigParser(copy.deepcopy(self.parser.get()))
        parser.update({"split#fold_index": index, "ckpt_dir": literal(ckpt_dir), "output_dir": literal(output_dir)})
        return BundleConfig(parser, self.task)

    def describe_parts(self) -> dict[str, Any]:
        """A digest of each id that shapes the task's result, so that a resume can tell whether it has changed."""
        loaders = [name for name in _PLUMBING if self.uses(name)]
        datasets = [name.replace("dataloader", "dataset") for name in loaders]
        roots = [
            self._engine,
            "initialize",
            *datasets,
            *(["validate#evaluator"] if "validate#handlers" in loaders else []),
        ]
        names = used_by(self.ids, roots, skip=_PLUMBING) - KEYS.keys()
        names |= set(loaders) if self.task == "train" else set()
        contents = {name: _without_incidentals(self.ids[name]) for name in sorted(names)}
        defaults = {name: _without_incidentals(content) for name, content in self.defaults.items()}
        overridden = [n for n, c in contents.items() if self.overrides(n) and not is_default(n, c, defaults)]
        digests = {name: _digest(content) for name, content in contents.items()}
        digests["source files"] = _digest([_digest(path.read_bytes()) for path in self._source_files(contents)])
        layout = f"{__version__}{'' if 'recipe' in self.ids else ' with the first configs'}"
        return {"layout": layout, "digests": digests, "overridden": overridden}

    def _source_files(self, contents: dict[str, Any]) -> list[Path]:
        """The files that define the user's own parts."""
        objects = [self._locate(path, component) for path, component in components(contents)]
        files = set()
        for module in filter(None, map(inspect.getmodule, [*objects, *self.parser.globals.values()])):
            if module.__name__.partition(".")[0] not in _LIBRARIES and getattr(module, "__file__", None):
                files.add(Path(str(module.__file__)))
        return sorted(path for path in files if path.is_file())

    def _refuse_if_overridden(self, name: str) -> None:
        content = self.ids[name]
        if name not in PART_IDS:
            others = (part for other in self.ids if other != name for _, part in subtrees(self.ids[other]))
            if not (isinstance(content, dict | list) and content and content in others):  # copied by a %macro
                raise not_a_key(name)
        elif name in _FOR_MONAI_LABEL and (self.overrides(name) or (name == "detector_ops" and content)):
            raise LungdetError(
                f"{name} is read only by MONAI Label, so it would have no effect on {self.task}. "
                "Override network_def, inferer or postprocessing instead, or use the keys."
            )
        elif self.overrides(name):
            by_default = name in used_by(self.defaults, [self._engine])
            reason = "another override has replaced the part that reads it" if by_default else "it is not used there"
            remedy = "Leave it out" if "recipe" in self.ids else "Start from this release's configs, or leave it out"
            raise LungdetError(f"{name} would have no effect on {self.task}: {reason}. {remedy}.")

    def _locate(self, path: str, component: dict[str, Any]) -> Any:
        """What `_target_` names; None if that is only known once the config is resolved."""
        target, item = component["_target_"], ConfigComponent(component, locator=self.parser.locator)
        if not isinstance(target, str) or target.startswith(("$", "@")) or component.get("_disabled_"):
            return None
        try:
            found = locate(item.resolve_module_name())
        except ErrorDuringImport as error:
            raise LungdetError(f"{path}: {target} could not be imported ({error}). Fix that module.") from None
        if found is None:
            raise LungdetError(
                f"{path}: there is no {target}.{suggest(target, [f'lungdet.{name}' for name in PARTS])} "
                "A module of your own must be in the working folder or on PYTHONPATH."
            )
        return found

    def _check_arguments(self, path: str, component: dict[str, Any]) -> None:
        target, parameters = self._locate(path, component), None
        with suppress(TypeError, ValueError):  # not callable, or built in C
            parameters = inspect.signature(target).parameters
        if parameters is None or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return
        for name in component.keys() - parameters.keys() - ConfigComponent.non_arg_keys - {"_debug_"}:
            raise LungdetError(
                f"{path}: {component['_target_']} has no argument '{name}'.{suggest(name, parameters)} "
                f"It takes {', '.join(parameters) or 'none'}."
            )


def _without_incidentals(content: Any) -> Any:
    return {k: v for k, v in content.items() if k not in _NOT_OF_THE_PART} if isinstance(content, dict) else content


def _digest(content: Any) -> str:
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True, default=repr).encode()
    return hashlib.sha256(data).hexdigest()[:16]
