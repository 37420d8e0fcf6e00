"""A recipe's plan in words, for the log, run.json and the report."""

import logging
from collections.abc import Iterable
from typing import Any

from lungdet.detector.recipe import Recipe
from lungdet.planning.anchors import ENOUGH_COVERAGE
from lungdet.records import Event

log = logging.getLogger(__name__)

_ORIGINS = {"default": "the default", "weights": "the weights'", "given": "as given", "planned": "planned"}
_TURNED_OFF = {
    "chest": "The labels do not look like lung nodules, so drawn nodules, the lung crop and the measurements are off.",
    "other": "The scans do not look like human chests, so drawn nodules, the lung crop, the checks for lungs and the "
    "measurements are off.",
}


def describe_plan(recipe: Recipe) -> dict[str, Any]:
    """The planned values and the reasons for them, ready for JSON."""
    return {
        "domain": recipe.domain,
        "spacing_mm": list(recipe.spacing_mm),
        "window_hu": list(recipe.window_hu),
        "anchors_mm": recipe.anchors_mm,
        "coverage": recipe.coverage,
        "decisions": [{"value": value_text(recipe, one.key), **one._asdict()} for one in recipe.decisions],
    }


def value_text(recipe: Recipe, key: str) -> str:
    """A planned key's value with its unit, or "" for any other key."""
    low, high = recipe.window_hu
    anchors = map(_anchor_text, recipe.anchors_mm)
    return {
        "domain": recipe.domain,
        "spacing": f"{sides_text(recipe.spacing_mm)} mm",
        "window_hu": f"{low:g} to {high:g} HU",
        "anchors": f"{', '.join(anchors)} mm",
        "patch_size": f"{sides_text(recipe.patch_size or ())} voxels",
    }.get(key, "")


def _anchor_text(sides_mm: Iterable[float]) -> str:
    sides = list(map(size_text, sides_mm))
    return sides[0] if len(set(sides)) == 1 else "x".join(sides)


def size_text(mm: float) -> str:
    """Two significant digits, or whole millimetres from 10 on. No unit."""
    return f"{mm:.2g}" if mm < 10 else f"{mm:.0f}"


def sides_text(sides: Iterable[float]) -> str:
    """Such as "0.7 x 0.7 x 1.25"."""
    return " x ".join(f"{side:.3g}" for side in sides)


def log_plan(recipe: Recipe) -> list[Event]:
    """Log each decision, and return the warnings for the caller to record."""
    warnings = []
    for key, origin, reason, suits in recipe.decisions:
        value = value_text(recipe, key)
        log.info("Plan, %s: %s (%s). %s", key, value, _ORIGINS[origin], reason if suits else "")
        if not suits:
            message = f"The value of {key}, {value} ({_ORIGINS[origin]}), does not suit the data. {reason}"
            warnings.append(Event("plan_mismatch", message, details={"key": key}))
    if recipe.origin("domain") == "planned" and recipe.domain in _TURNED_OFF:
        remedy = (
            "If the labels are lung nodules, check the unit and the values of scans and labels, and give "
            "--domain lung_nodules."
        )
        warnings.append(Event("not_lung_nodules", f"{_TURNED_OFF[recipe.domain]} {remedy}"))
    return warnings


def log_coverage(recipe: Recipe, labels: int) -> list[Event]:
    """Log how well the final anchors fit, and return a warning if that is poorly and no decision says so."""
    if recipe.coverage is None:
        return []
    message = f"The anchors cover {recipe.coverage:.0%} of the {labels} training labels."
    if recipe.coverage >= ENOUGH_COVERAGE:
        log.info("%s", message)
        return []
    if any(one.key == "anchors" and not one.suits for one in recipe.decisions):
        log.warning("%s", message)
        return []
    remedy = "The others are harder to learn. Give more --anchors, or --anchors auto."
    return [Event("plan_mismatch", f"{message} {remedy}", details={"key": "anchors"})]
