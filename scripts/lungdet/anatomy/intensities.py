"""Checks that air and soft tissue have their usual Hounsfield units."""

import numpy as np

from lungdet.anatomy.segmentation import TISSUE_HU, Segmentation
from lungdet.records import Event
from lungdet.scans.hounsfield import AIR

_REMEDY = "Give the scan as the scanner wrote it, without a window, and check its rescale slope and intercept."
# Limits for a whole scan, then for a crop, which may hold no open air, and may hold much bone.
_HIGHEST_AIR_HU = (-850, -620)
_TISSUE_MEDIAN_HU = ((-160, 170), (-np.inf, 700))
_MIN_WALLS = (5, 0)  # around air that counts as inside the body
_MIN_JUDGED_MM = 40  # a smaller crop may hold too few vessels to show where soft tissue lies
_CLIPPED_SHARE = 0.004  # of the voxels, at exactly the lowest or the highest value
_WIDEST_WINDOW_HU = (-940, 250)  # clipping within this range changes lung or nodules


def check_intensities(cells: Segmentation, name: str, *, crop: bool) -> list[Event]:
    """Degenerate if the values are scaled or shifted, and a warning if a window has clipped them."""
    values = np.sort(cells.hu, axis=None, kind="stable" if cells.hu.itemsize == 2 else None)  # a radix sort
    low, high = float(values[0]), float(values[-1])
    if cause := _why_not_hounsfield(cells, values, crop=crop):
        message = f"{name} does not have the Hounsfield units of a chest CT: {cause}. {_REMEDY}"
        return [Event("odd_intensities", message, "degenerate")]
    ends = ((low, low > _WIDEST_WINDOW_HU[0]), (high, high < _WIDEST_WINDOW_HU[1]))
    limits = [limit for limit, is_inside in ends if is_inside and _is_clipped_at(values, limit)]
    if limits:
        message = f"{name} is clipped at {' and '.join(f'{x:g}' for x in limits)} HU, which can hide nodules. {_REMEDY}"
        return [Event("clipped_intensities", message, "ok", {"limits_hu": limits})]
    return []


def _why_not_hounsfield(cells: Segmentation, values: np.ndarray, *, crop: bool) -> str | None:
    """`values` are sorted."""
    unclipped = values[np.searchsorted(values, AIR, "right") :]
    if not len(unclipped):
        return f"nearly all values are {AIR} or lower"
    top = float(values[-1 - len(values) // 20_000])
    tissue = values[np.searchsorted(values, -300) :]
    if crop:  # it may hold nothing but lung
        if top < -190 and (np.median(values) < -985 or _is_clipped_at(values, top)):
            return f"nothing is as dense as soft tissue (the highest is {top:.0f} HU)"
        halfway = np.count_nonzero((values > -600) & (values < -400))
        roomy = np.prod(cells.grid.spacing * cells.grid.shape) > _MIN_JUDGED_MM**3
        if roomy and len(unclipped) < 0.4 * len(values) and len(tissue) < 0.02 * len(values) < halfway * 4:
            return f"most values are {AIR} or lower"
        if roomy and values[len(values) // 10] < -900 and halfway > max(0.03 * len(values), 30 * len(tissue)):
            return "soft tissue lies near -500 HU instead of near 0"
    elif len(tissue) < 0.03 * len(unclipped) or top < -50:
        return f"there is no soft tissue (the median is {np.median(unclipped):.0f} HU)"

    if len(tissue) > 0.1 * len(unclipped):
        # Under a window that ends this low, muscle would be piled up at the top.
        if top <= 20 and np.mean(tissue >= top) < 0.3 and (not crop or len(tissue) > len(values) / 2):
            return f"nothing is as dense as muscle or bone (the highest is {top:.0f} HU)"
        lowest, highest = _TISSUE_MEDIAN_HU[crop]
        median = float(np.median(tissue))
        if not lowest <= median <= highest:
            return f"soft tissue lies at {median:.0f} HU instead of near 0"

    # Padding says nothing about the scale, unless it lies where the lungs should be.
    darkest = float(unclipped[len(unclipped) // 500])
    if _HIGHEST_AIR_HU[crop] < darkest < -300:
        return f"the darkest air lies at {darkest:.0f} HU instead of near -1000"
    inner = cells.hu[(cells.hu < TISSUE_HU) & (cells.walls >= _MIN_WALLS[crop])]
    if len(inner) > 0.05 * len(values) and np.mean(inner <= AIR) > 0.75 and len(np.unique(tissue[::16])) > 12:
        return f"the air inside the body is clipped at {AIR} HU, so its values are scaled or shifted"
    return None


def _is_clipped_at(values: np.ndarray, limit: float) -> bool:
    """Whether values pile up at `limit`, as they do not in a noise-free drawing with a few levels."""
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) <= 20:
        return False
    place = int(np.searchsorted(levels, limit))
    beside = counts[place - 1 if place else 1]
    return bool(counts[place] > max(_CLIPPED_SHARE * len(values), 3 * beside, 20))
