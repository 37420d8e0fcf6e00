"""For each planned key: whether its value suits the data, and a value that would. docs/planning.md has the reasons.

A rule gets the recipe so far, the survey, and the recipe that planning started from.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np

from lungdet.anatomy.plausibility import MICRO_CT_MM
from lungdet.detector.recipe import Recipe
from lungdet.planning.anchors import ENOUGH_COVERAGE, coverage, fitted_anchors
from lungdet.planning.description import sides_text, size_text
from lungdet.planning.survey import Survey
from lungdet.records import Domain
from lungdet.scans.hounsfield import AIR

_NODULE_MM = (2.5, 32.0)  # the median size of lung nodules lies between these
_MIN_AERATED = 0.1  # of a lung nodule's surroundings
_PLAIN_AIR_HU = -975
_MOST_ODD_CHESTS = 0.1  # of the scans, where the labels are not lung nodules
_LESION_VOXELS = (4, 28)  # what the networks are built for
_AMPLE_VOXELS = 16  # across a small lesion; finer voxels only cost time
_THICK = 3.0  # slices this many times the spacing are mostly interpolated
_ROUND_SPACINGS = np.outer([0.01, 0.1, 1, 10], [1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).ravel().round(4)[:-4]
_MIN_CONTRAST = 0.15  # of the window's width
_MIN_MARGIN_HU = 50
_PATCH_FACTOR, _LARGEST_PATCH = 1.5, 128  # times the largest lesions; voxels
_NO_SIZES = "No label has a size to plan from."


class Verdict(NamedTuple):
    """What a rule says about the present value of its key."""

    reason: str
    better: Recipe | None = None  # what `auto` gives, if that is another value
    suits: bool = True


def review_domain(recipe: Recipe, survey: Survey, start: Recipe) -> Verdict:
    """Whether the data are lung nodules, other lesions in human chests, or something else."""
    domain, reason = _domain(survey)
    if domain == recipe.domain:
        return Verdict(reason)
    # Assuming less than is known does no harm.
    suits = get_args(Domain).index(recipe.domain) >= get_args(Domain).index(domain)
    return Verdict(reason, replace(recipe, domain=domain), suits)


def _domain(survey: Survey) -> tuple[Domain, str]:
    scans, lesions = survey.scans, survey.lesions
    why_not_nodules = ""
    if len(survey.sizes_mm) and not _NODULE_MM[0] <= np.median(survey.diameters_mm) <= _NODULE_MM[1]:
        why_not_nodules = f"The labels are {survey.size_range}, and lung nodules 3 to 30 mm."
    elif lesions and np.median([lesion.aerated_share for lesion in lesions]) < _MIN_AERATED:
        why_not_nodules = "Most labels have no lung around them."

    if survey.voxel_mm.max() <= MICRO_CT_MM and all(scan.lacks or scan.is_crop for scan in scans):
        voxel, extent = sides_text(survey.voxel_mm), survey.extent_mm.max()
        return "other", f"The scans are {extent:.0f} mm across in voxels of {voxel} mm, as in micro-CT."
    lacking = Counter(scan.lacks for scan in scans if scan.lacks)
    if lacking.total() > len(scans) / 2:
        return "other", f"{lacking.total()} of {len(scans)} sampled scans show {lacking.most_common(1)[0][0]}."
    if lesions and np.median([lesion.surroundings_hu for lesion in lesions]) < _PLAIN_AIR_HU and lacking:
        return "other", f"Most labels lie in plain air, and {lacking.total()} sampled scans show no lungs."
    unusable = sum(scan.is_unusable for scan in scans)
    if why_not_nodules and unusable > _MOST_ODD_CHESTS * len(scans):
        return "other", f"{why_not_nodules} {unusable} of {len(scans)} sampled scans fail the checks for a chest."
    if why_not_nodules:
        return "chest", why_not_nodules
    return "lung_nodules", "The scans show human lungs, and the labels can be nodules."


def review_spacing(recipe: Recipe, survey: Survey, start: Recipe) -> Verdict:
    """Whether lesions span enough voxels, but not too many, and few slices are interpolated."""
    spacing, voxel = np.array(recipe.spacing_mm), survey.voxel_mm
    sized = len(survey.sizes_mm) > 0
    labels = f", and the labels are {survey.size_range}" if sized else ""
    facts = f"The scans' voxels are {sides_text(voxel)} mm{labels}."
    problem = _scale_problem(recipe, survey)
    if not problem and (voxel <= _THICK * spacing + 0.01).all():
        return Verdict(facts)

    finest = spacing
    if problem and sized:
        small, large = np.quantile(survey.diameters_mm, [0.1, 0.9])
        fewest, most = _LESION_VOXELS
        finest = np.full(3, min(max(small / _AMPLE_VOXELS, large / most), small / fewest))
    elif problem:
        finest = voxel
    # Where the scan is coarser than that, interpolate only as far as the small lesions need.
    needed = np.quantile(survey.sizes_mm, 0.1, axis=0) / _LESION_VOXELS[0] if sized else voxel
    x, y, z = map(_rounded, np.maximum(finest, needed.clip(voxel / _THICK, voxel)), voxel)
    if np.allclose((x, y, z), spacing, rtol=0.15):
        return Verdict(facts)
    reason = problem or f"At {sides_text(spacing)} mm, most slices are interpolated."
    # Interpolated slices cost time, but hide nothing.
    return Verdict(f"{facts} {reason}", replace(recipe, spacing_mm=(x, y, z)), suits=not problem)


def _scale_problem(recipe: Recipe, survey: Survey) -> str:
    spacing = np.array(recipe.spacing_mm)
    at = f"At {sides_text(recipe.spacing_mm)} mm"
    if len(survey.sizes_mm):
        small, median, large = np.quantile(survey.diameters_mm, [0.1, 0.5, 0.9]) / np.cbrt(spacing.prod())
        fewest, most = _LESION_VOXELS
        if (median < fewest or small < 0.65 * fewest) and (survey.voxel_mm < 0.85 * spacing).any():
            return f"{at}, the small ones are only {small:.1f} voxels across."
        if median > 1.15 * most or (large > 2 * most and small > 2 * fewest):
            return f"{at}, the large ones are {large:.0f} voxels across."
    across = (survey.extent_mm / spacing).max()
    is_finer = (survey.voxel_mm < spacing / 2).all()
    if recipe.domain == "other" and is_finer and across < 2 * _LESION_VOXELS[1]:
        return f"{at}, a whole scan is only {across:.0f} voxels across."
    return ""


def _rounded(wanted: float, voxel: float) -> float:
    """Few distinct values, so that the folds of a cross-validation mostly agree."""
    if abs(np.log(wanted / voxel)) < 0.1:
        return float(f"{voxel:.3g}")
    return float(_ROUND_SPACINGS[np.abs(np.log(_ROUND_SPACINGS / wanted)).argmin()])


def review_window(recipe: Recipe, survey: Survey, start: Recipe) -> Verdict:
    """Whether the window holds the lesions, and shows their contrast with their surroundings."""
    if not survey.lesions:
        return Verdict(_NO_SIZES)
    values = np.array([(lesion.core_hu, lesion.surroundings_hu) for lesion in survey.lesions])
    core, surroundings = np.median(values, axis=0)
    facts = f"The lesions are about {core:z.0f} HU, in surroundings of {surroundings:z.0f} HU."
    contrast = float(np.median(np.abs(values[:, 0] - values[:, 1])))
    margin = max(_MIN_MARGIN_HU, contrast / 4, 2 * survey.profile.noise_hu[1])
    low = max(AIR, 10 * np.floor((np.quantile(values.min(axis=1), 0.05) - margin) / 10))
    high = 10 * np.ceil((np.quantile(values.max(axis=1), 0.95) + margin) / 10)
    better = replace(recipe, window_hu=(float(low), float(high)))

    seen, could_see = (_visible_contrast(values, one.window_hu) for one in (recipe, better))
    window = "{:g} to {:g} HU".format(*recipe.window_hu)
    is_lung_window = recipe.domain == "lung_nodules" and recipe.window_hu[0] <= AIR
    origin = recipe.origin("window_hu")
    if is_lung_window and (origin == "default" or (origin == "weights" and _domain(survey)[0] == "lung_nodules")):
        return Verdict(facts)  # faint nodules must still be told from vessels
    if not recipe.window_hu[0] <= core <= recipe.window_hu[1]:
        return Verdict(f"{facts} That is outside {window}.", better, suits=False)
    if seen < min(_MIN_CONTRAST, could_see / 2):
        return Verdict(f"{facts} The difference is only {seen:.0%} of {window}.", better, suits=False)
    return Verdict(facts)


def _visible_contrast(values: np.ndarray, window_hu: tuple[float, float]) -> float:
    return float(np.median(np.abs(np.diff(values.clip(*window_hu), axis=1))) / (window_hu[1] - window_hu[0]))


def review_anchors(recipe: Recipe, survey: Survey, start: Recipe) -> Verdict:
    """Whether the anchors overlap most labels well."""
    if (covered := coverage(recipe, survey.sizes_mm)) is None:
        return Verdict(_NO_SIZES)
    new_scale = recipe.origin("anchors") == "default" and recipe.spacing_mm != start.spacing_mm
    if covered >= ENOUGH_COVERAGE and not new_scale:
        return Verdict(f"They cover {covered:.0%} of the labels.")
    sizes = survey.sizes_mm
    if recipe.domain == "lung_nodules":  # pasted nodules, and those of other patients, need anchors too
        cubes = np.geomspace(*_LESION_VOXELS, max(len(sizes) // 3, 6))[:, None].repeat(3, axis=1)
        sizes = np.vstack([sizes, cubes])
    better = replace(recipe, anchors=fitted_anchors(recipe, sizes))
    if covered >= ENOUGH_COVERAGE:
        return Verdict(f"They follow the labels, which are {survey.size_range}.", better)
    smallest, largest = np.quantile(np.cbrt(np.prod(recipe.anchors_mm, axis=1)), [0, 1])
    span = f"{size_text(smallest)} to {size_text(largest)} mm"
    reason = f"Anchors of {span} cover {covered:.0%} of the labels, which are {survey.size_range}."
    if (coverage(better, survey.sizes_mm) or 0) <= covered:
        return Verdict(f"{reason} No other set covers more.")
    return Verdict(reason, better, suits=False)


def review_patch(recipe: Recipe, survey: Survey, start: Recipe) -> Verdict:
    """Whether a patch holds the largest lesions with some context."""
    if not len(survey.sizes_mm) or recipe.patch_size is None:
        return Verdict(_NO_SIZES)
    largest_mm = np.quantile(survey.sizes_mm, 0.99, axis=0)
    largest_mm[:2] = largest_mm[:2].max()  # training turns the axial plane
    largest = largest_mm / recipe.spacing_mm
    reason = f"The largest lesions are {sides_text(np.ceil(largest))} voxels."
    needed = np.minimum(_PATCH_FACTOR * largest, _LARGEST_PATCH)
    wanted = np.maximum(recipe.patch_size, needed)
    scan = survey.extent_mm / recipe.spacing_mm
    if recipe.spacing_mm != start.spacing_mm and (scan < wanted - 4).any():
        reason += f" The scans are {sides_text(scan.round())}."
        wanted = np.minimum(wanted, np.maximum(scan, needed))
    x, y, z = np.maximum(recipe.padded(wanted.round().tolist()), 3 * np.array(recipe.multiple)).tolist()
    better = None if (x, y, z) == recipe.patch_size else replace(recipe, patch_size=(x, y, z))
    typical = np.quantile(survey.sizes_mm, 0.9, axis=0) / recipe.spacing_mm
    return Verdict(reason, better, suits=bool((typical <= recipe.patch_size).all()))
