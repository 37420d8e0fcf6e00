"""A recipe's plan in words, for the log, run.json and the report."""

from collections.abc import Iterable
from typing import Any

from lungdet.model.recipe import Recipe


def describe_plan(recipe: Recipe) -> dict[str, Any]:
    return {
        "domain": recipe.domain,
        "spacing_mm": list(recipe.spacing_mm),
        "window_hu": list(recipe.window_hu),
        "anchors_mm": recipe.anchors_mm,
        "coverage": recipe.coverage,
        "decisions": [{"value": value_text(recipe, one.key), **one._asdict()} for one in recipe.decisions],
    }


def value_text(recipe: Recipe, key: str) -> str:
    low, high = recipe.window_hu
    return {
        "domain": recipe.domain,
        "spacing": f"{sides_text(recipe.spacing_mm)} mm",
        "window_hu": f"{low:g} to {high:g} HU",
        "anchors": ", ".join(sides_text(size[:1] if len(set(size)) == 1 else size) for size in recipe.anchors_mm)
        + " mm",
        "patch_size": f"{sides_text(recipe.patch_size or ())} voxels",
    }.get(key, "")


def sides_text(sides: Iterable[float]) -> str:
    return " x ".join(f"{side:.3g}" for side in sides)
