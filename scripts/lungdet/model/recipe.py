"""How a network's input is prepared and its output decoded. Every weights file stores this."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from lungdet.errors import LungdetError
from lungdet.ops import AnchorGrid

FORMAT_VERSION = 2
RECIPE_KEY = "lungdet_recipe"  # the one entry of a weights file that is not the network's own

Triple = tuple[int, int, int]
Sizes = tuple[tuple[float, float, float], ...]

_SPACING_MM = (0.01, 30.0)


@dataclass(frozen=True)
class Recipe:
    architecture: str  # for a custom network, the architecture whose defaults it started from
    spacing_mm: tuple[float, float, float]  # along R, A and S
    window_hu: tuple[float, float]  # scaled to 0..1, and clipped
    strides: tuple[Triple, ...]  # of each pyramid level, in voxels
    anchors: tuple[Sizes, ...]  # of each pyramid level, in voxels
    nms_iou: float
    anchor_offset: bool = False  # anchors are shifted by half a stride, as in MONAI 1.6
    classes: tuple[str, ...] = ("nodule",)
    threshold: float | None = None  # the operating threshold, chosen on validation
    patients: tuple[str, ...] = ()  # hashes of the patients in the training and validation data
    nothing_learnt: bool = False  # the weights found none of their validation nodules
    custom_network: str = ""  # the class of a network from a user's config; for messages only, never imported
    layer_types: tuple[str, ...] = ()  # the torch.nn layers in that network
    size_divisible: Triple | None = None  # where the network needs more than its coarsest stride

    @property
    def multiple(self) -> Triple:
        """What the sides of the network's input must be multiples of."""
        x, y, z = (math.lcm(*steps) for steps in zip(*self.strides, strict=True))
        return self.size_divisible or (x, y, z)

    def padded(self, shape: Sequence[int]) -> list[int]:
        """The smallest input of the network that holds `shape`."""
        return [math.ceil(side / step) * step for side, step in zip(shape, self.multiple, strict=True)]

    def grid(self, level: int, stop: Sequence[int], start: Sequence[int] = (0, 0, 0)) -> AnchorGrid:
        """One level's anchors for the voxels from `start`, a multiple of the stride, up to `stop`."""
        stride = self.strides[level]
        x, y, z = (math.ceil((high - low) / step) for low, high, step in zip(start, stop, stride, strict=True))
        i, j, k = (low + (step // 2 if self.anchor_offset else 0) for low, step in zip(start, stride, strict=True))
        return AnchorGrid((x, y, z), stride, self.anchors[level], (i, j, k))

    def grids(self, shape: Sequence[int]) -> list[AnchorGrid]:
        return [self.grid(level, shape) for level in range(len(self.strides))]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes, name: object) -> Self:
        """Read any format version, and check every value. `name` is the file, for messages."""
        try:
            fields = json.loads(text)
            version = fields.pop("format_version")
            if version > FORMAT_VERSION:
                raise LungdetError(
                    f"{name} has weights format {version}, which is newer than this lungdet. Upgrade it."
                )
            recipe = cls(**{field: _as_tuples(value) for field, value in fields.items()})
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise LungdetError(f"The recipe in {name} is damaged ({error}). Copy the file again.") from error
        for field, (is_valid, requirement) in _RULES.items():
            value = getattr(recipe, field)
            if not is_valid(value):
                raise LungdetError(
                    f"The recipe in {name} is invalid: {field} is {str(value)[:80]}, but must be {requirement}. "
                    "Use the file as training wrote it."
                )
        if len(recipe.anchors) != len(recipe.strides) or len(set(map(len, recipe.anchors))) != 1:
            raise LungdetError(
                f"The recipe in {name} is invalid: anchors must list equally many sizes for each of its "
                f"{len(recipe.strides)} strides. Use the file as training wrote it."
            )
        return recipe


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _is_number(value: Any, low: float, high: float) -> bool:
    return type(value) in (int, float) and low <= value <= high


def _are_numbers(values: Any, count: int, low: float, high: float) -> bool:
    return isinstance(values, tuple) and len(values) == count and all(_is_number(v, low, high) for v in values)


def _is_stride(values: Any) -> bool:
    return _are_numbers(values, 3, 1, 1024) and all(isinstance(value, int) for value in values)


def _are_sizes(sizes: Any) -> bool:
    return _is_filled(sizes) and all(_are_numbers(size, 3, 0.1, 4096) for size in sizes)


def _is_filled(values: Any) -> bool:
    return isinstance(values, tuple) and len(values) > 0


def _are_names(values: Any) -> bool:
    return isinstance(values, tuple) and all(isinstance(value, str) for value in values)


_RULES: dict[str, tuple[Any, str]] = {
    "architecture": (lambda v: isinstance(v, str), "a name"),
    "spacing_mm": (lambda v: _are_numbers(v, 3, *_SPACING_MM), "three numbers from {:g} to {:g}".format(*_SPACING_MM)),
    "window_hu": (lambda v: _are_numbers(v, 2, -32768, 32767) and v[0] < v[1], "a lower and a higher HU value"),
    "strides": (lambda v: _is_filled(v) and all(map(_is_stride, v)), "three whole numbers over 0 for each level"),
    "anchors": (lambda v: _is_filled(v) and all(map(_are_sizes, v)), "sizes of three positive numbers"),
    "nms_iou": (lambda v: _is_number(v, 0, 1), "a number from 0 to 1"),
    "anchor_offset": (lambda v: isinstance(v, bool), "true or false"),
    "classes": (lambda v: _is_filled(v) and _are_names(v), "a list of names"),
    "threshold": (lambda v: v is None or _is_number(v, 0, 1), "null or a number from 0 to 1"),
    "patients": (_are_names, "a list of hashes"),
    "nothing_learnt": (lambda v: isinstance(v, bool), "true or false"),
    "custom_network": (lambda v: isinstance(v, str), "a name"),
    "layer_types": (_are_names, "a list of names"),
    "size_divisible": (lambda v: v is None or _is_stride(v), "null or three whole numbers over 0"),
}
