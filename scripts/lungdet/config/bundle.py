"""Building the parts of a task's config."""

import copy
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from monai.handlers import CheckpointLoader

from lungdet.cohort.evaluator import DetectionEvaluator
from lungdet.config.checks import check_given_keys, check_ids
from lungdet.config.digests import describe_parts
from lungdet.config.ids import ConfigIds, components, used_by
from lungdet.config.keys import given_keys, literal
from lungdet.detector.network import DetectionNetwork
from lungdet.errors import LungdetError
from lungdet.pipeline.networks import find_weights, initialize_network
from lungdet.pipeline.second_stages import carry_second_stage
from lungdet.settings import KEYS, Settings


class BundleConfig(ConfigIds):
    """A task's parsed config. Each part is built when it is first asked for."""

    def __init__(self, parser: ConfigParser, task: str) -> None:
        super().__init__(parser.get(), task)
        self.parser = parser
        self.given_keys = given_keys(parser)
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

    def describe_parts(self) -> dict[str, Any]:
        """A digest of each part that shapes the result, and the names of the overridden ones."""
        return describe_parts(self, self.parser)

    def build(self, name: str) -> Any:
        """The part with this id. A second call returns the same object."""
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
        """`build_engine`, with checks that the evaluator runs the weights that the results will name."""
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
        """A copy for one fold of a cross-validation, with no part built yet."""
        parser = ConfigParser(copy.deepcopy(self.parser.get()))
        parser.update({"split#fold_index": index, "ckpt_dir": literal(ckpt_dir), "output_dir": literal(output_dir)})
        return BundleConfig(parser, self.task)

    def _setup_steps(self) -> list[str]:
        """The entries of `initialize`, and of `run` before ours, that refer to a part."""
        ids = {name: content for name, content in self.ids.items() if name not in ("initialize", "run")}
        steps = []
        for name in ("initialize", "run"):
            content = self.ids.get(name, [])
            entries = {name: content}
            if isinstance(content, list):
                entries = {f"{name}#{number}": entry for number, entry in enumerate(content)}
            for path, entry in entries.items():
                if any(part["_target_"] == "lungdet.run" for _, part in components(entry)):
                    break
                if used_by(ids | {"step": entry}, ["step"], skip=KEYS) != {"step"}:
                    steps.append(path)
        return steps
