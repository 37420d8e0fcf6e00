"""Checks that the scan holds two whole lungs of a human size and shape, or else is a small crop."""

import numpy as np

from lungdet.anatomy.shape import LungShape
from lungdet.records import Event
from lungdet.scans.grid import Grid

_SMALL_CROP_MM, _LARGE_CROP_MM = 130.0, 200.0
_MIN_CROP_LUNG_SHARE, _MIN_CROP_LUNG_ML = 0.1, 100.0  # a large crop needs one or the other; a head has neither
_MIN_CHEST_VOXELS = 110  # across the lungs, in any image from a scanner
CUT_CM2 = 15.0  # the trachea and the tip of a lung have less
_MIN_ML = 500.0
_MIN_MEAN_CM2 = 40.0  # of lung in an axial slice. A scan with less, and with little lung in all, is not of the chest
_SMALLER_LUNG_SHARE = 0.2
_UPSIDE_DOWN = 1.15  # `top_to_base` is 0.6 to 0.9 in real chests

# (unusable under, warning under, warning over, unusable over). The real scans that were measured have widths of 211
# to 279 mm, depths of 146 to 180 mm, heights of 167 to 263 mm and volumes of 2 to 7 litres.
_LIMITS = {
    "width": (140.0, 180.0, 335.0, 365.0),
    "depth": (75.0, 100.0, 250.0, 285.0),
    "height": (70.0, 105.0, 340.0, 385.0),
    "volume": (200.0, 700.0, 10_500.0, 13_000.0),
    "height over width": (0.43, 0.53, 1.38, 1.55),
    "depth over width": (0.36, 0.45, 1.05, 1.25),
}
# Scanners fit the field of view to the patient. Small lungs in the finest voxels are therefore an adult's under a
# wrong spacing, and small lungs in coarse voxels are a phantom's.
_FINE_MM, _COARSE_MM = 0.5, 0.85
_MIN_WIDTH_IF_FINE_MM = 160.0


def is_small(grid: Grid) -> bool:
    """Whether the scan is too small for a chest, whatever it shows."""
    sides = np.sort(grid.spacing * grid.shape)
    return bool(sides[2] <= _LARGE_CROP_MM or sides[1] <= _SMALL_CROP_MM)


def is_crop(grid: Grid, lungs: LungShape | None, lung_share: float) -> bool:
    """Whether a small scan is a piece of a chest, and not a head or a whole chest under a wrong spacing."""
    tiny = (grid.spacing * grid.shape).max() <= _SMALL_CROP_MM
    if lungs is None:
        return bool(tiny or lung_share > _MIN_CROP_LUNG_SHARE)
    if tiny and lungs.size_mm[0] < _MIN_CHEST_VOXELS * grid.spacing.min():
        return True
    # A crop cuts through a lung. A pair counts as whole unless it is cut widely at its sides, front or back.
    cut = lungs.cut_cm2 / lungs.volume_ml ** (2 / 3)  # independent of the scale
    is_pair = lungs.pair_axis == 0
    is_cut = cut[:2].sum() > 0.5 if is_pair else cut.sum() > 0.15
    return bool(is_cut and (tiny or lung_share > _MIN_CROP_LUNG_SHARE or lungs.volume_ml > _MIN_CROP_LUNG_ML))


def check_anatomy(lungs: LungShape | None, grid: Grid, name: str) -> list[Event]:
    """Whether both lungs are there, whole, of an adult's size, and lying as the header says."""
    if lungs is None:
        message = (
            f"{name} shows no lungs. It may be of another part of the body, or not in Hounsfield units. "
            "Give a CT of the chest."
        )
        return [Event("no_lungs", message, "degenerate")]
    cut = lungs.cut_cm2 > CUT_CM2 * min(1.0, (lungs.volume_ml / _MIN_ML) ** (2 / 3))
    length_mm = float(np.abs(grid.affine[2, :3]) @ grid.shape)
    if cut[2]:
        too_little_ml = 2 * _MIN_ML
    elif lungs.pair_axis is None or cut.any():
        too_little_ml = _MIN_ML
    else:
        too_little_ml = 0
    if lungs.volume_ml < min(too_little_ml, _MIN_MEAN_CM2 * length_mm / 10):
        message = (
            f"{name} shows only {lungs.volume_ml:.0f} ml of lung. It may be of the abdomen or the neck, or its "
            "spacing may be wrong. Give a CT of the chest."
        )
        return [Event("no_lungs", message, "degenerate", {"lung_ml": round(lungs.volume_ml)})]
    if lungs.pair_axis == 2:
        message = (
            f"{name} shows one lung above the other. Its axes are probably swapped, as in a z, y, x array under "
            "an x, y, z header, or its slices are out of order. Convert it again from DICOM."
        )
        return [Event("wrong_axes", message, "degenerate")]

    events = _check_size(lungs, cut, float(grid.spacing.min()), name)
    if any(event.is_error for event in events):
        return events
    if lungs.is_interrupted:
        message = (
            f"{name} shows lungs that break off and begin again. The slices between may be airless, out of order or "
            "have wrong values, and a nodule there cannot be found. Look at them."
        )
        events.append(Event("interrupted_lungs", message, "ok"))
    if cut.any():
        where = " and ".join(np.array(["at the side", "at the front or back", "at the top or bottom"])[cut])
        message = (
            f"{name} cuts the lungs off {where}, so only a part of them was searched. "
            "Give the whole chest if there is a scan of it."
        )
        events.append(Event("partial_lungs", message, "ok", {"cut_cm2": round(float(lungs.cut_cm2.sum()))}))
    if lungs.smaller_share < _SMALLER_LUNG_SHARE and not (cut[2] and lungs.pair_axis is not None):
        message = (
            f"{name} shows only one aerated lung. The other may be removed, collapsed, full of fluid or outside "
            "the scan. A nodule in airless lung cannot be found: look at that side."
        )
        events.append(Event("one_lung", message, "ok"))
    elif how := _odd_orientation(lungs, whole=not cut.any()):
        message = (
            f"{name} shows lungs that seem to lie {how}. If the orientation in its header is wrong, so are the "
            "coordinates of its findings: convert it again from DICOM."
        )
        events.append(Event("odd_orientation", message, "ok"))
    return events


def _odd_orientation(lungs: LungShape, *, whole: bool) -> str | None:
    if lungs.pair_axis == 1:
        return "one behind the other"
    if whole and lungs.lies_along_y:
        return "with their tops to the front or the back"
    return "upside down" if whole and lungs.top_to_base > _UPSIDE_DOWN else None


def _check_size(lungs: LungShape, cut: np.ndarray, finest_mm: float, name: str) -> list[Event]:
    width, depth, height = lungs.size_mm.tolist()
    pair = lungs.pair_axis is not None
    if not pair:  # one lung: its pair would be about twice as wide
        width, depth = 2.1 * min(width, depth), max(width, depth)
    # Each measure, whether it may be too small because the scan cuts it, and whether too large for that reason.
    measures = {
        "width": (width, cut[:2].any() or (cut[2] and (height < width / 2 or not pair)), not pair),
        "depth": (depth, cut.any(), False),
        "height": (height, cut[2], False),
        "volume": (lungs.volume_ml, cut.any(), False),
        "height over width": (height / width, cut[2] or not pair, cut[:2].any() or not pair),
        "depth over width": (depth / width, cut.any() or not pair, cut[:2].any() or not pair),
    }
    odd = []
    unusable = False
    for what, (value, may_be_small, may_be_large) in measures.items():
        lowest, low, high, highest = _LIMITS[what]
        if what == "width" and finest_mm < _FINE_MM:
            lowest = _MIN_WIDTH_IF_FINE_MM
        if finest_mm > _COARSE_MM and what in ("width", "depth"):
            low = lowest
        if (value < low and not may_be_small) or (value > high and not may_be_large):
            odd.append(what)
            unusable |= not lowest <= value <= highest
    if not odd:
        return []
    size = " x ".join(f"{side:.0f}" for side in lungs.size_mm)
    found = f"{name} shows lungs of {size} mm and {lungs.volume_ml / 1000:.2g} litres"
    details = {"lung_size_mm": lungs.size_mm.round().tolist(), "lung_ml": round(lungs.volume_ml)}
    if unusable:
        message = (
            f"{found}, which is not an adult's {odd[0]}. The spacing or the axes in its header may be wrong, or slices "
            "may be missing. Convert it again from DICOM."
        )
        return [Event("odd_spacing", message, "degenerate", details)]
    message = f"{found}, which is an unusual {odd[0]} for an adult. Check the spacing in its header."
    return [Event("unusual_size", message, "ok", details)]
