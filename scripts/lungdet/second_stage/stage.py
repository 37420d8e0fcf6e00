"""What runs after the detector: crop classifiers, the calibration of the combined score, and a mass network.

It is stored in the detector's weights file, in the entries whose names start with `PREFIX`.
"""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from lungdet.detector.network import PREFIX, DetectionNetwork
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import widened_state, with_recipe
from lungdet.errors import LungdetError
from lungdet.preprocess.volume import scaled, to_hu
from lungdet.second_stage.classifier import CropClassifier
from lungdet.second_stage.mass_network import MassNetwork

FORMAT_VERSION = 3
_WIDER_FROM = 3  # the format in which the mass network gained an input and channels
_RECIPE = "recipe"
_LARGEST_HALF = torch.finfo(torch.float16).max


class Calibration(NamedTuple):
    """The score is the sigmoid of `slope * logit + offset`, for a weighted mean of the two stages' logits."""

    slope: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True, eq=False)
class SecondStage:
    """Either kind of network may be left out. The calibration and the threshold hold for one detector only."""

    classifiers: tuple[nn.Module, ...]  # from (B, 1, 24, 24, 24) crops to (B,) logits, which are averaged
    mass_network: nn.Module | None
    window_hu: tuple[float, float]  # what its networks' input is scaled from
    calibration: Calibration = Calibration()  # noqa: RUF009
    threshold: float | None = None  # the operating threshold, in place of the detector's
    patients: tuple[str, ...] = ()  # the `traces` of the data that it was trained on

    @property
    def networks(self) -> nn.Module:
        """All of them in one module, under the names that they have in a file."""
        networks = nn.ModuleDict({"classifiers": nn.ModuleList(self.classifiers)})
        if self.mass_network is not None:
            networks["mass_network"] = self.mass_network
        return networks

    @cached_property
    def is_finite(self) -> bool:
        """Bounded activations can turn an infinite weight into a finite, meaningless output."""
        return all(value.isfinite().all() for value in self.networks.state_dict().values())

    def entries(self) -> dict[str, Tensor]:
        """What to add to the detector's weights file."""
        custom = [type(network).__name__ for network in self.classifiers if type(network) is not CropClassifier]
        recipe = {name: getattr(self, name) for name in ("window_hu", "calibration", "threshold", "patients")}
        recipe |= {"classifiers": len(self.classifiers), "custom_classifier": next(iter(custom), "")}
        recipe |= {"mass_network": self.mass_network is not None, "format_version": FORMAT_VERSION}
        state = {name: _for_storage(value) for name, value in self.networks.state_dict(prefix=PREFIX).items()}
        return state | {PREFIX + _RECIPE: torch.frombuffer(bytearray(json.dumps(recipe).encode()), dtype=torch.uint8)}

    @classmethod
    def from_entries(cls, entries: Mapping[str, Any], name: object, classifier_def: nn.Module | None = None) -> Self:
        """`name` is the file, for messages. `classifier_def` is the user's classifier, if it was trained with one."""
        state = {key.removeprefix(PREFIX): value for key, value in entries.items()}
        remedy = "Copy the file again, or give --second_stage False."
        try:
            recipe = json.loads(state.pop(_RECIPE).cpu().numpy().tobytes())
            if recipe["format_version"] > FORMAT_VERSION:
                raise LungdetError(f"The second stage in {name} is newer than this lungdet. Upgrade it.")
            if recipe["custom_classifier"] and classifier_def is None:
                raise LungdetError(
                    f"The second stage in {name} has a custom classifier ({recipe['custom_classifier']}). Give the "
                    "overlay with its classifier_def, or --second_stage False."
                )
            stage = cls._untrained(recipe, len(state), classifier_def)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise LungdetError(f"The second stage in {name} is damaged ({error!r}). {remedy}") from error
        try:
            networks = stage.networks.eval().requires_grad_(False)
            if recipe["format_version"] < _WIDER_FROM:
                state |= _migrated_mass_network(state, networks)
            networks.load_state_dict(state)
        except RuntimeError as error:
            if classifier_def is not None:
                remedy = "Give the classifier_def that it was trained with, if any."
            raise LungdetError(f"The second stage in {name} does not fit its networks. {remedy}") from error
        return stage

    @classmethod
    def _untrained(cls, recipe: dict[str, Any], entry_count: int, classifier_def: nn.Module | None) -> Self:
        low, high = recipe["window_hu"]
        calibration = Calibration(*recipe["calibration"])
        threshold = recipe["threshold"]
        if not (math.isfinite(low + high + sum(calibration)) and low < high and calibration.slope > 0):
            raise ValueError("invalid window or calibration")
        if not 0 <= (threshold or 0) <= 1 or not 0 <= recipe["classifiers"] <= entry_count:
            raise ValueError("invalid threshold or number of classifiers")
        with torch.random.fork_rng(devices=[]):
            classifier = CropClassifier() if classifier_def is None else classifier_def
            mass_network = MassNetwork() if recipe["mass_network"] else None
        classifiers = tuple(copy.deepcopy(classifier) for _ in range(recipe["classifiers"]))
        return cls(classifiers, mass_network, (low, high), calibration, threshold, tuple(map(str, recipe["patients"])))


def _migrated_mass_network(state: Mapping[str, Tensor], networks: nn.Module) -> dict[str, Tensor]:
    """One of format 1 or 2 was trained without hard negatives, and ends a mass at 0.5 where today's does at 0.1."""
    own = widened_state({name: state[name] for name in state if name.startswith("mass_network.")}, networks)
    if (bias := own.get(name := "mass_network.logits.bias")) is not None:
        own[name] = bias + math.log(1 / 9) * (torch.arange(len(bias), device=bias.device) < len(bias) / 2)
    return own


def rescaled(image: Tensor, window_hu: Sequence[float], other_hu: Sequence[float]) -> Tensor:
    """An image that was scaled from one window to 0..1, as if it had been scaled from the other."""
    if tuple(window_hu) == tuple(other_hu):
        return image
    return scaled(to_hu(image, window_hu), other_hu)


def has_classifiers(entries: Mapping[str, Any] | None) -> bool:
    """Whether a stage's entries would change the detector's scores."""
    return any(name.startswith(f"{PREFIX}classifiers.") for name in entries or ())


def _for_storage(value: Tensor) -> Tensor:
    """Weight matrices are stored in half precision, which halves the file. They are run in fp32."""
    fits_half = value.is_floating_point() and value.ndim > 1 and value.abs().max() < _LARGEST_HALF
    dtype = torch.float16 if fits_half else value.dtype
    return value.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def stage_of(network: DetectionNetwork) -> SecondStage | None:
    """The network's second stage. A stock loader leaves only its entries, from which it is built here."""
    if isinstance(entries := network.second_stage, dict):
        network.second_stage = build_stage(network, entries, "the loaded weights")
    return cast(SecondStage | None, network.second_stage)


def build_stage(network: DetectionNetwork, entries: Mapping[str, Any], name: object) -> SecondStage | None:
    """The second stage in `entries`, on the network's device. A custom classifier is built like the network's own."""
    if not entries:
        return None
    own = network.second_stage
    template = own.classifiers[0] if isinstance(own, SecondStage) and own.classifiers else None
    stage = SecondStage.from_entries(entries, name, template)
    stage.networks.to(next(network.parameters()).device)
    return stage


def weights_entries(state: Mapping[str, Tensor], recipe: Recipe, stage: SecondStage | None) -> dict[str, Tensor]:
    """The content of a weights file: the detector's `state`, its recipe, and any second stage."""
    return with_recipe(state, recipe) | (stage.entries() if stage else {})


def threshold_of(recipe: Recipe, stage: SecondStage | None) -> float | None:
    """The stored operating threshold. A second stage that rescores detections has its own."""
    if stage is not None and stage.classifiers:
        return stage.threshold
    return recipe.threshold
