"""How a network's input is prepared and its output decoded. Every weights file stores this."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

from lungdet.errors import LungdetError
from lungdet.key_values import HU_RANGE, SPACING_MM
from lungdet.records import Domain, ScanProfile

if TYPE_CHECKING:
    from lungdet.ops import AnchorGrid

FORMAT_VERSION = 3
RECIPE_KEY = "lungdet_recipe"  # the one entry of a weights file that is not the network's own

Triple = tuple[int, int, int]
Sizes = tuple[tuple[float, float, float], ...]

Origin = Literal["default", "weights", "given", "planned"]

PLAN_FIELDS = ("domain", "profile", "spacing_mm", "window_hu", "window_share", "decisions")  # of any network
ANCHOR_VOXELS = (0.1, 4096)
_LONGEST_BOX_MM, _LONGEST_BOX_ANCHORS = 200.0, 7


class Decision(NamedTuple):
    """Where the value of one key came from, and why. It names no scan or patient."""

    key: str
    origin: Origin
    reason: str
    suits: bool = True  # False makes `reason` a warning


@dataclass(frozen=True)
class Recipe:
    """What must be known about a network, beside its weights, to run it or to train it further."""

    architecture: str  # for a custom network, the architecture whose defaults it started from
    spacing_mm: tuple[float, float, float]  # along R, A and S
    window_hu: tuple[float, float]  # scaled to 0..1, and clipped
    strides: tuple[Triple, ...]  # of each pyramid level, in voxels
    anchors: tuple[Sizes, ...]  # of each pyramid level, in voxels
    nms_iou: float
    anchor_offset: bool = False  # anchors are shifted by half a stride, as in MONAI 1.6
    classes: tuple[str, ...] = ("nodule",)
    threshold: float | None = None  # the operating threshold, chosen on validation
    patients: tuple[str, ...] = ()  # the `traces` of the training and validation data
    nothing_learnt: bool = False  # the weights found none of their validation nodules
    custom_network: str = ""  # the class of a network from a user's config; for messages only, never imported
    layer_types: tuple[str, ...] = ()  # the torch.nn layers in that network
    size_divisible: Triple | None = None  # where the network needs more than its coarsest stride
    domain: Domain = "lung_nodules"
    profile: ScanProfile | None = None  # where the scans are not human chests
    window_share: float | None = None  # for a narrow window: the least share of a training scan's voxels within it
    patch_size: Triple | None = None  # for training, where it is not the architecture's
    decisions: tuple[Decision, ...] = ()
    coverage: float | None = None  # the share of the training labels that an anchor fits
    split: tuple[tuple[str, ...], ...] = ()  # the digests of the training, the validation and the test scans
    without_classifiers: str = ""  # why those of the starting weights were left out
    without_masses: str = ""  # why there is no mass network

    @property
    def anchors_mm(self) -> list[list[float]]:
        """The three sides of each anchor, level after level."""
        sizes = (size for level in self.anchors for size in level)
        return [[round(side * step, 4) for side, step in zip(size, self.spacing_mm, strict=True)] for size in sizes]

    @property
    def longest_box_mm(self) -> float:
        """A longer detection is absurd."""
        if self.domain == "lung_nodules":
            return _LONGEST_BOX_MM
        return _LONGEST_BOX_ANCHORS * max(map(max, self.anchors_mm))

    def other_plan_than(self, other: "Recipe") -> list[str]:
        """The keys whose values would give the same weights another meaning."""
        keys = {"domain": "domain", "spacing": "spacing_mm", "window_hu": "window_hu"}
        if self.strides == other.strides:
            keys["anchors"] = "anchors"
        return [key for key, field in keys.items() if getattr(self, field) != getattr(other, field)]

    def origin(self, key: str) -> Origin:
        """Where the value of a planned key came from."""
        return next((decision.origin for decision in self.decisions if decision.key == key), "default")

    @property
    def multiple(self) -> Triple:
        """What the sides of the network's input must be multiples of."""
        x, y, z = (math.lcm(*steps) for steps in zip(*self.strides, strict=True))
        return self.size_divisible or (x, y, z)

    def padded(self, shape: Sequence[int]) -> list[int]:
        """The smallest input of the network that holds `shape`."""
        return [math.ceil(side / step) * step for side, step in zip(shape, self.multiple, strict=True)]

    def grid(self, level: int, stop: Sequence[int], start: Sequence[int] = (0, 0, 0)) -> "AnchorGrid":
        """One level's anchors for the voxels from `start`, a multiple of the stride, up to `stop`."""
        from lungdet.ops import AnchorGrid  # `check` plans a recipe without torch

        stride = self.strides[level]
        x, y, z = (math.ceil((high - low) / step) for low, high, step in zip(start, stop, stride, strict=True))
        i, j, k = start
        if self.anchor_offset:
            i, j, k = (low + step // 2 for low, step in zip(start, stride, strict=True))
        return AnchorGrid((x, y, z), stride, self.anchors[level], (i, j, k))

    def grids(self, shape: Sequence[int]) -> list["AnchorGrid"]:
        """Each level's anchors for an image of this shape."""
        return [self.grid(level, shape) for level in range(len(self.strides))]

    def to_json(self) -> str:
        """The stored form, with its format version."""
        return json.dumps({"format_version": FORMAT_VERSION, **vars(self)}, default=vars)

    @classmethod
    def from_json(cls, text: str | bytes, name: object) -> Self:
        """Read any format version, and check every value. `name` is the file, for messages."""
        try:
            stored = json.loads(text)
            version = stored.pop("format_version")
            if version > FORMAT_VERSION:
                raise LungdetError(
                    f"{name} has weights format {version}, which is newer than this lungdet. Upgrade it."
                )
            values = {field: _as_tuples(value) for field, value in stored.items()}
            values["decisions"] = tuple(Decision(*entry) for entry in values.get("decisions", ()))
            if (profile := values.get("profile")) is not None:
                values["profile"] = ScanProfile(**{name: _as_tuples(ends) for name, ends in profile.items()})
            recipe = cls(**values)
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise LungdetError(f"The recipe in {name} is damaged ({error}). Copy the file again.") from error
        if problem := _first_problem(recipe):
            raise LungdetError(f"The recipe in {name} is invalid: {problem}. Use the file as training wrote it.")
        return recipe


# The default architecture's. It stands here, so that `check` can plan without importing torch.
DEFAULT_RECIPE = Recipe(
    architecture="compact",
    spacing_mm=(1.0, 1.0, 1.0),
    window_hu=(-1024.0, 400.0),
    strides=((4, 4, 4), (8, 8, 8)),
    anchors=(((4, 4, 4), (6, 6, 6), (9, 9, 9)), ((13, 13, 13), (19, 19, 19), (28, 28, 28))),
    nms_iou=0.05,  # two nodules hardly ever overlap
)
DEFAULT_PATCH = (64, 64, 64)


def _first_problem(recipe: Recipe) -> str | None:
    for field, (is_valid, requirement) in _RULES.items():
        value = getattr(recipe, field)
        if not is_valid(value):
            return f"{field} is {str(value)[:80]}, but must be {requirement}"
    if len(recipe.anchors) != len(recipe.strides) or len(set(map(len, recipe.anchors))) != 1:
        return f"anchors must list equally many sizes for each of its {len(recipe.strides)} strides"
    if (recipe.domain == "other") != (recipe.profile is not None):
        return "the domain other needs a profile, and no other domain has one"
    return None


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _is_number(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _are_all(values: Any, is_valid: Callable[[Any], bool], at_least: int = 0) -> bool:
    return isinstance(values, tuple) and len(values) >= at_least and all(map(is_valid, values))


def _are_numbers(values: Any, count: int, low: float, high: float) -> bool:
    return _are_all(values, lambda value: _is_number(value, low, high)) and len(values) == count


def _is_stride(values: Any) -> bool:
    return _are_numbers(values, 3, 1, 1024) and all(isinstance(value, int) for value in values)


def _are_sizes(sizes: Any) -> bool:
    return _are_all(sizes, lambda size: _are_numbers(size, 3, *ANCHOR_VOXELS), at_least=1)


def _are_names(values: Any) -> bool:
    return _are_all(values, lambda value: isinstance(value, str))


def _is_profile(profile: ScanProfile) -> bool:
    ranges = (getattr(profile, field.name) for field in fields(profile))
    return all(_are_numbers(ends, 2, -1e30, 1e30) and ends[0] <= ends[1] for ends in ranges)


_RULES: dict[str, tuple[Any, str]] = {
    "architecture": (lambda v: isinstance(v, str), "a name"),
    "spacing_mm": (lambda v: _are_numbers(v, 3, *SPACING_MM), "three numbers from {:g} to {:g}".format(*SPACING_MM)),
    "window_hu": (lambda v: _are_numbers(v, 2, *HU_RANGE) and v[0] < v[1], "a lower and a higher HU value"),
    "strides": (lambda v: _are_all(v, _is_stride, at_least=1), "three whole numbers over 0 for each level"),
    "anchors": (lambda v: _are_all(v, _are_sizes, at_least=1), "sizes of three positive numbers"),
    "nms_iou": (lambda v: _is_number(v, 0, 1), "a number from 0 to 1"),
    "anchor_offset": (lambda v: isinstance(v, bool), "true or false"),
    "classes": (lambda v: _are_names(v) and len(v) > 0, "a list of names"),
    "threshold": (lambda v: v is None or _is_number(v, 0, 1), "null or a number from 0 to 1"),
    "patients": (_are_names, "a list of hashes"),
    "nothing_learnt": (lambda v: isinstance(v, bool), "true or false"),
    "custom_network": (lambda v: isinstance(v, str), "a name"),
    "layer_types": (_are_names, "a list of names"),
    "size_divisible": (lambda v: v is None or _is_stride(v), "null or three whole numbers over 0"),
    "domain": (lambda v: v in get_args(Domain), f"one of {', '.join(get_args(Domain))}"),
    "profile": (lambda v: v is None or _is_profile(v), "null or ranges of two numbers"),
    "patch_size": (lambda v: v is None or _is_stride(v), "null or three whole numbers over 0"),
    "decisions": (lambda v: all(_are_names(one[:3]) for one in v), "a list of keys with their origins and reasons"),
    "window_share": (lambda v: v is None or _is_number(v, 0, 1), "null or a number from 0 to 1"),
    "coverage": (lambda v: v is None or _is_number(v, 0, 1), "null or a number from 0 to 1"),
    "split": (lambda v: _are_all(v, _are_names) and len(v) in (0, 3), "three lists of digests"),
    "without_classifiers": (lambda v: isinstance(v, str), "a reason"),
    "without_masses": (lambda v: isinstance(v, str), "a reason"),
}
