"""Several trained networks that search each scan together."""

import hashlib
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from lungdet.anatomy.profile import joint_profile
from lungdet.detector.network import DetectionNetwork, nonfinite_entries
from lungdet.detector.recipe import Recipe
from lungdet.detector.weights import Weights
from lungdet.errors import LungdetError
from lungdet.second_stage.stage import stage_of, threshold_of

_MAX_SPACING_RATIO = 4


@dataclass(frozen=True, eq=False)
class Member:
    """One of an ensemble's weights files, and its recipe with the keys applied."""

    name: str  # for results and messages. It holds no folder that a user named
    weights: Weights
    recipe: Recipe


@dataclass(frozen=True, eq=False, kw_only=True)
class EnsembleWeights(Weights):
    """Its own fields are those of `template`, the member that a config builds `network_def` for."""

    members: tuple[Member, ...]
    template: Member
    threshold: float | None = None  # from out-of-fold results

    @classmethod
    def of(cls, members: Sequence[Member], threshold: float | None) -> "EnsembleWeights":
        """The template is a custom member, if there is one."""
        custom = (one for one in members if one.weights.recipe is None or one.recipe.custom_network)
        template = next(custom, members[0])
        return cls(**vars(template.weights), members=tuple(members), template=template, threshold=threshold)


class Ensemble(DetectionNetwork):
    """Stands where a network does in detection. Its recipe describes the one volume that is prepared for all members.

    `threshold` is the one from out-of-fold results. Without it, the members' own are averaged, as their scores are.
    """

    def __init__(self, members: Sequence[DetectionNetwork], threshold: float | None = None) -> None:
        super().__init__(_shared_recipe([member.recipe for member in members]))
        self.members = list(members)
        self.networks = nn.ModuleList(members)  # so that they move to a device together
        self.initialized, self.loads_second_stage = True, False
        self.threshold = _mean_threshold(members) if threshold is None else threshold
        origins = [member.origin for member in members]
        digests = "".join(sorted(str(origin.get("weights_sha256")) for origin in origins))
        self.origin = {
            "weights": ",".join(str(origin.get("weights")) for origin in origins),
            "weights_sha256": hashlib.sha256(digests.encode()).hexdigest(),
            "shipped": any(origin.get("shipped") for origin in origins),
            "members": [_description(member) for member in members],
            "stored_threshold": "the mean of the members'" if threshold is None else "from out-of-fold results",
        }

    def forward(self, images: Tensor) -> Tensor:
        """Always raises."""
        raise LungdetError("An ensemble fuses boxes, so it has no raw output. Give one weights file to run a network.")


def stored_threshold(network: DetectionNetwork) -> float | None:
    """The operating threshold of a network with its second stage, or of an ensemble."""
    if isinstance(network, Ensemble):
        return network.threshold
    return threshold_of(network.recipe, stage_of(network))


def why_incompatible(recipes: Mapping[str, Recipe]) -> str | None:
    """For recipes by name. Members that were made for other scans would find nothing, and outvote the rest."""
    for (name, recipe), (other_name, other) in itertools.permutations(recipes.items(), 2):
        if recipe.classes != other.classes:
            return (
                f"{name} has the classes {', '.join(recipe.classes)}, but {other_name} has {', '.join(other.classes)}. "
                "An ensemble's members need the same classes, in the same order."
            )
        if recipe.domain != "other" and other.domain == "other":
            return (
                f"{name} is for human chests, but {other_name} is for other scans. Give members for one kind of scan. "
                "If they are folds, train them again with --domain."
            )
        if any(a > _MAX_SPACING_RATIO * b for a, b in zip(recipe.spacing_mm, other.spacing_mm, strict=True)):
            return (
                f"{name} has voxels of {list(recipe.spacing_mm)} mm, over {_MAX_SPACING_RATIO} times those of "
                f"{other_name} ({list(other.spacing_mm)} mm), so they are for different lesions. Give members of a "
                "similar spacing. If they are folds, train them again with --spacing."
            )
    return None


def _description(member: DetectionNetwork) -> dict[str, object]:
    fields = ("architecture", "anchor_offset", "spacing_mm", "window_hu")
    return {**member.origin, **{name: getattr(member.recipe, name) for name in fields}}


def _mean_threshold(members: Sequence[DetectionNetwork]) -> float | None:
    """A member that will be left out of every scan has no say, unless all will.

    One that stores none counts as 0, as it does alone. Otherwise its low scores could hide the others' findings.
    """
    sound = [one for one in members if not one.recipe.nothing_learnt and not nonfinite_entries(one.state_dict())]
    stored = [stored_threshold(one) for one in sound or members]
    if all(threshold is None for threshold in stored):
        return None
    return statistics.mean(threshold or 0.0 for threshold in stored)  # exact for equal values, unlike a sum of floats


def _shared_recipe(recipes: Sequence[Recipe]) -> Recipe:
    """The finest spacing, with a window and a lung crop that serve every member, whatever their order."""
    domains, profiles = {recipe.domain for recipe in recipes}, [one.profile for one in recipes if one.profile]
    finest = min(recipes, key=lambda recipe: (math.prod(recipe.spacing_mm), recipe.to_json()))
    lows, highs = zip(*(recipe.window_hu for recipe in recipes), strict=True)
    x, y, z = (math.lcm(*steps) for steps in zip(*(recipe.multiple for recipe in recipes), strict=True))
    return replace(
        finest,
        window_hu=(min(lows), max(highs)),
        size_divisible=(x, y, z),
        nms_iou=min(recipe.nms_iou for recipe in recipes),
        patients=tuple(sorted({patient for recipe in recipes for patient in recipe.patients})),
        split=(),  # each member has its own
        domain=finest.domain if len(domains) == 1 else "chest",
        profile=joint_profile(profiles) if profiles else None,
    )
