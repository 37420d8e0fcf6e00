"""Building the parts of a task's config."""

import copy
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.handlers import CheckpointLoader

from lungdet.cohort.evaluator import DetectionEvaluator
from lungdet.config.checks import check_given_keys, check_ids, unused_keys
from lungdet.config.digests import describe_parts
from lungdet.config.ids import ConfigIds, components, used_by
from lungdet.config.keys import given_keys, literal
from lungdet.detector.network import DetectionNetwork
from lungdet.errors import LungdetError
from lungdet.pipeline.networks import find_weights, initialize_network
from lungdet.pipeline.second_stages import carry_second_stage
from lungdet.settings import KEYS, Settings


class BundleConfig(ConfigIds):
    def __init__(self, parser: ConfigParser, task: str) -> None:
        super().__init__(parser.get(), task)
        self.parser, self.given_keys = parser, given_keys(parser)
        self.warnings: list[str] = []
        self._completed: DetectionNetwork | None = None

    def check(self) -> Settings:
        """Refuse whatever would have no effect, and return the keys."""
        check_ids(self, self.given_keys)
        if self._setup_steps():
            # They built parts before the seed, the folders and the ranks were ready. `build_engine` repeats them.
            self.parser.parse(reset=True)
        settings = self.build("settings")
        if not isinstance(settings, Settings):
            raise LungdetError(
                f"settings is a {type(settings).__name__}. Keep lungdet.read_settings, and set the keys."
            )
        self.warnings += check_given_keys(self, settings, self.given_keys)
        return settings

    @cached_property
    def unused_keys(self) -> set[str]:
        return unused_keys(self)

    def describe_parts(self) -> dict[str, Any]:
        return describe_parts(self, self.parser)

    def build(self, name: str) -> Any:
        return self.parser.get_parsed_content(name)

    def build_network(self) -> DetectionNetwork:
        """An override of `network` may give a bare module, such as "$@network_def.to(@device)"."""
        settings = self.build("settings")
        torch.manual_seed(settings.seed)
        network = self.build("network")
        if not (isinstance(network, DetectionNetwork) and network.initialized):
            weights = find_weights(settings, for_training=self.task == "train")
            network = initialize_network(network, self.build("recipe"), weights, settings.device)
            self.parser.ref_resolver.resolved_content["network"] = network
        if self.task == "train" and network is not self._completed:
            carry_second_stage(network, find_weights(settings, for_training=True), settings)
            self._completed = network
        return network

    def build_engine(self) -> Any:
        """The task's trainer or evaluator, after the user's own steps that prepare its parts."""
        if "network" in self.defaults:
            self.build_network()
        for step in self._setup_steps():
            self.build(step)
        return self.build(self.engine)

    def build_evaluator(self) -> DetectionEvaluator:
        network = self.build_network()
        evaluator = self.build_engine()
        if not isinstance(evaluator, DetectionEvaluator):
            raise LungdetError(
                f"{self.engine} is a {type(evaluator).__name__}. Give lungdet.DetectionEvaluator or a subclass."
            )
        if evaluator.network is not network:
            raise LungdetError(f"{self.engine} must run @network, which has the weights. Override network_def instead.")
        if any(isinstance(handler, CheckpointLoader) for handler in evaluator.handlers):
            raise LungdetError("With a CheckpointLoader the results would name other weights. Use --weights instead.")
        return evaluator

    def for_fold(self, index: int, ckpt_dir: Path, output_dir: Path) -> "BundleConfig":
        parser = ConfigParser(copy.deepcopy(self.parser.get()))
        parser.update({"split#fold_index": index, "ckpt_dir": literal(ckpt_dir), "output_dir": literal(output_dir)})
        return BundleConfig(parser, self.task)

    def _setup_steps(self) -> list[str]:
        """The entries of `initialize`, and of `run` before ours, that refer to a part."""
        steps: dict[str, Any] = {}
        for name in ("initialize", "run"):
            content = self.ids.get(name, [])
            entries = (
                {f"{name}#{n}": entry for n, entry in enumerate(content)}
                if isinstance(content, list)
                else {name: content}
            )
            steps |= dict(takewhile(lambda entry: not _is_our_run(entry[1]), entries.items()))
        ids = {name: content for name, content in self.ids.items() if name not in ("initialize", "run")}
        return [name for name, step in steps.items() if used_by(ids | {"step": step}, ["step"], skip=KEYS) != {"step"}]


def _is_our_run(entry: Any) -> bool:
    return any(part["_target_"] == "lungdet.run" for _, part in components(entry))
