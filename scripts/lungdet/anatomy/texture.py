"""Checks of the lungs' fine detail: it may be drowned in noise, smeared across slices, or erased."""

import numpy as np
from scipy import ndimage

from lungdet.anatomy.sampling import axial_axis
from lungdet.anatomy.segmentation import Segmentation, grown
from lungdet.records import Event
from lungdet.scans.grid import THICK_SLICE_MM, Grid

_POINTS = 5000
# Thin slices are noisier, and a nodule spans more of them. Around the nodules of 646 LIDC patients, the noise was
# over these limits in 3.
_SLICE_MM, _HEAVY_NOISE_HU = (1.25, 2.5), (160, 125)
_HEAVY_LOCAL_NOISE_HU, _UNUSABLE_NOISE_HU = 180, 420
_BANDS = 12  # of equal lung volume, from base to apex
_NOISE_LAG_MM = 2.0  # voxels this far apart have nearly independent noise
MAD_PER_SIGMA = 0.954  # the median absolute difference of two independent normal values
_DETAIL_LAG_MM, _DETAIL_HU = 2.5, 200
_MIN_DETAIL_RATIO = 0.58  # of the detail across slices to that within them. Real scans have over 0.85
_MIN_BLANK_CELLS = 5  # along each axis: a cube of 20 mm, which does not fit into a drawn nodule
_MIN_BLANK_RIM = 0.15  # the share of lung around it. Stomach gas can be constant too


def check_noise(hu: np.ndarray, grid: Grid, cells: Segmentation, name: str, *, crop: bool) -> list[Event]:
    """Noise is measured in the lungs, where it hides nodules, along the two finest axes."""
    voxels = _sample(cells, ~cells.padding if crop else cells.lungs & cells.air)
    if voxels is None:
        return []
    axial = axial_axis(grid)
    voxels = voxels[:, np.argsort(voxels[axial], kind="stable")]
    finest = np.argsort(grid.spacing, kind="stable")[:2]
    differences = np.array([_differences(hu, voxels, axis, _NOISE_LAG_MM / grid.spacing[axis]) for axis in finest])
    noise, where = _sigma(differences), ""
    if noise <= np.interp(grid.spacing.max(), _SLICE_MM, _HEAVY_NOISE_HU):
        local = max(map(_sigma, np.array_split(differences, _BANDS, axis=1)))
        if crop or local <= max(_HEAVY_LOCAL_NOISE_HU, 2 * noise):  # the shoulders add up to a third
            return []
        noise, where = local, " in some slices"
    unusable = noise > _UNUSABLE_NOISE_HU
    effect = "nodules cannot be found" if unusable else "small and faint nodules are easily missed"
    message = (
        f"{name} has heavy noise ({noise:.0f} HU){where}, in which {effect}. "
        "Use a reconstruction with a softer kernel if there is one."
    )
    return [Event("heavy_noise", message, "degenerate" if unusable else "ok", {"noise_hu": round(noise)})]


def check_smearing(hu: np.ndarray, grid: Grid, cells: Segmentation, name: str) -> list[Event]:
    """Thick slices that were interpolated to thin ones, and slab projections, whose header shows neither."""
    voxels = _sample(cells, cells.lungs & cells.air)
    if voxels is None:
        return []
    steps = np.ceil(_DETAIL_LAG_MM / grid.spacing - 0.01)
    detail = [_differences(hu, voxels, axis, steps[axis]).clip(max=_DETAIL_HU).mean() for axis in range(3)]
    across = detail.pop(axial_axis(grid))
    if across >= _MIN_DETAIL_RATIO * min(detail):
        return []
    message = (
        f"{name} seems to be resampled from thick slices, or to be a projection such as a MIP, in which small nodules "
        f"are easily missed. Use the original slices, of {THICK_SLICE_MM:g} mm or less."
    )
    return [Event("thick_slices", message)]


def check_blank_region(cells: Segmentation, name: str) -> list[Event]:
    """A block of one value inside a lung, too small to show as a jump from slice to slice."""
    hu = cells.hu
    # A window makes dense tissue constant, and padding is reported where it cuts the lungs.
    core = (cells.walls == 6) & (hu < hu.max()) & _constant_cubes(hu, _MIN_BLANK_CELLS)
    if not core.any() or np.mean(np.diff(hu[cells.lungs]) == 0) > 0.5:  # a drawing has no noise anywhere
        return []
    labels, _ = ndimage.label(core)
    for label, found in enumerate(ndimage.find_objects(labels), 1):
        box = tuple(slice(max(0, part.start - _MIN_BLANK_CELLS), part.stop + _MIN_BLANK_CELLS) for part in found)
        block = grown(labels[box] == label, _MIN_BLANK_CELLS // 2)
        if cells.lungs[box][grown(block, 2) & ~block].mean() > _MIN_BLANK_RIM:
            centre = cells.grid.to_world(np.argwhere(block).mean(0) + [part.start for part in box]).round()
            message = (
                f"{name} has a region of one constant value in a lung, and a nodule there cannot be found. "
                "It may have been masked or overwritten: copy or convert the scan again from its original."
            )
            return [Event("blank_region", message, "degenerate", {"centre_mm": centre.tolist()})]
    return []


def _constant_cubes(hu: np.ndarray, side: int) -> np.ndarray:
    """The centres of the cubes of an odd `side` that hold one value."""
    if min(hu.shape) < side:
        return np.zeros(hu.shape, bool)
    constant = np.ones(hu.shape, bool)
    for _ in range(3):  # along the first axis, which then becomes the last
        same = (hu[:-1] == hu[1:]) & constant[:-1] & constant[1:]
        constant = np.logical_and.reduce([same[k : len(same) + k + 2 - side] for k in range(side - 1)])
        hu, constant = np.moveaxis(hu[: len(constant)], 0, -1), np.moveaxis(constant, 0, -1)
    return np.pad(constant, side // 2)


def _sample(cells: Segmentation, where: np.ndarray) -> np.ndarray | None:
    """(3, N) indices into the scan, spread over the cells in the mask `where`. None if there are too few."""
    chosen = np.flatnonzero(where)
    if len(chosen) < 100:
        return None
    places = np.unravel_index(chosen[:: 1 + len(chosen) // _POINTS], where.shape)
    return np.array([indices[place] for indices, place in zip(cells.indices, places, strict=True)])


def _differences(hu: np.ndarray, voxels: np.ndarray, axis: int, steps: float) -> np.ndarray:
    beside = voxels.copy()
    beside[axis] = (voxels[axis] + max(1, round(steps))) % hu.shape[axis]
    return np.abs(hu[tuple(voxels)].astype(np.float32) - hu[tuple(beside)])


def _sigma(differences: np.ndarray) -> float:
    """The standard deviation of the noise, from a row of differences for each axis."""
    return float(np.median(differences, axis=1).min()) / MAD_PER_SIGMA
