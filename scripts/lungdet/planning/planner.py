"""Deciding each planned key: the user's value, or else the present one if it suits the data, or else a new one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lungdet.anatomy.profile import ANY_SCAN, joint_profile
from lungdet.anatomy.window import NARROW_HU, share_within
from lungdet.detector.anchor_levels import given_anchors
from lungdet.detector.recipe import Decision, Origin, Recipe
from lungdet.errors import LungdetError
from lungdet.key_values import AUTO
from lungdet.planning import rules
from lungdet.planning.description import value_text
from lungdet.planning.survey import Survey
from lungdet.records import Case
from lungdet.settings import Settings

# Each key with its field of the recipe and its rule. A rule relies on the keys before it.
PLANNED: dict[str, tuple[str, Callable[[Recipe, Survey, Recipe], rules.Verdict]]] = {
    "domain": ("domain", rules.review_domain),
    "spacing": ("spacing_mm", rules.review_spacing),
    "window_hu": ("window_hu", rules.review_window),
    "anchors": ("anchors", rules.review_anchors),
    "patch_size": ("patch_size", rules.review_patch),
}


def planned_recipe(start: Recipe, settings: Settings, survey: Survey | None, *, automatic: bool) -> Recipe:
    """`start` is the weights' recipe or the architecture's. If `automatic`, a key that is not given counts as auto."""
    recipe = replace(start, decisions=(), coverage=None)
    for key, (_, review) in PLANNED.items():
        given = getattr(settings, key)
        if given == AUTO and survey is None:
            raise LungdetError(
                f"{key} is auto, but there is no readable training scan to plan it from. Give the data, with this "
                "release's configs, or give a value."
            )
        follows_spacing = key == "patch_size" and recipe.spacing_mm != start.spacing_mm
        is_auto = given == AUTO or (given is None and (automatic or follows_spacing))
        is_inherited = settings.weights and (key != "patch_size" or has_own_patch(start))
        origin: Origin = "weights" if is_inherited else "default"
        if given not in (None, AUTO):
            recipe = with_given(recipe, key, given)
            origin = "given"
        recipe = replace(recipe, decisions=(*recipe.decisions, Decision(key, origin, "")))
        if survey is not None:
            recipe = _apply_verdict(review(recipe, survey, start), recipe, is_auto)
    recipe = replace(recipe, window_share=_window_share(recipe, survey, start))
    if recipe.domain != "other":
        return replace(recipe, profile=None)
    profiles = []
    if start.profile and start.spacing_mm == recipe.spacing_mm:
        profiles.append(start.profile)
    if survey:
        profiles.append(survey.profile)
    return replace(recipe, profile=joint_profile(profiles) if profiles else ANY_SCAN)


def has_own_patch(recipe: Recipe) -> bool:
    """Fine-tuning inherits a planned patch. A given one may only have been what fitted in memory."""
    return recipe.origin("patch_size") in ("planned", "weights")


def require_sizes(cases: Sequence[Case], recipe: Recipe) -> None:
    """A label without a size is measured, but the network for that knows only lung nodules."""
    unsized = [case.source.scan_id for case in cases if len(case.unsized)]
    if unsized and recipe.domain != "lung_nodules":
        raise LungdetError(
            f"{len(unsized)} scans, such as {unsized[0]}, have labels without a size. Only lung nodules can be "
            f"measured, and the domain is {recipe.domain}. Give their diameters."
        )


def _window_share(recipe: Recipe, survey: Survey | None, start: Recipe) -> float | None:
    if recipe.window_hu[1] - recipe.window_hu[0] >= NARROW_HU:
        return None
    known = []
    if start.window_share and start.window_hu == recipe.window_hu:
        known.append(start.window_share)
    if survey is not None:
        shares = np.array([share_within(scan.values, recipe.window_hu) for scan in survey.scans])
        known.append(round(float(shares[shares >= np.median(shares) / 3].min()), 4))  # a spoilt scan sets no limit
    return min(known, default=None)


def with_given(recipe: Recipe, key: str, value: Any) -> Recipe:
    """`recipe` with the user's value for a planned key. Anchors are given in millimetres."""
    if key == "anchors":
        value = given_anchors(recipe, value)
    field, _ = PLANNED[key]
    return replace(recipe, **{field: value})


def _apply_verdict(verdict: rules.Verdict, recipe: Recipe, is_auto: bool) -> Recipe:
    """Apply a verdict on the recipe's last decision."""
    *earlier, last = recipe.decisions
    decision = last._replace(reason=verdict.reason)
    if verdict.better and is_auto:
        return replace(verdict.better, decisions=(*earlier, decision._replace(origin="planned")))
    if verdict.better:
        remedy = "Planning would give" if last.key == "patch_size" else f"--{last.key} auto gives"
        reason = f"{verdict.reason} {remedy} {value_text(verdict.better, last.key)}."
        decision = last._replace(reason=reason, suits=verdict.suits)
    return replace(recipe, decisions=(*earlier, decision))
