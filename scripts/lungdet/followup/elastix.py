"""Deformable registration of two scans' lungs with elastix, and how far it can be trusted."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import SimpleITK
from scipy import ndimage

from lungdet.anatomy.lungs import lungs_of
from lungdet.followup.images import between_sides, correlations, lung_window, on_grid, sampled, texture
from lungdet.followup.registration import Registration
from lungdet.records import Scan
from lungdet.scans.grid import Grid

_VOXEL_MM, _MARGIN_MM = 2.0, 16.0
_SEARCH_STEP = 3  # in voxels
_MIN_OVERLAP = 0.3  # of the smaller lungs
_MIN_JUDGED_ML, _JUDGED_STEP = 10.0, 7
_LEAST_BLOOD_HU = -30.0
_TEXTURE_WEIGHT = 0.5  # the coarse levels blur it away, and follow the lungs' shape
_LEVELS = (6, 4, 3, 2, 1)
_GAINS, _USUAL_ML = np.array([3e4, 1e5, 6e4, 1.5e5, 2.8e5]), 5000.0  # what it estimates for lungs that have moved
_PARAMETERS: dict[str, Any] = {
    "Registration": "MultiResolutionRegistration",
    "Transform": "RecursiveBSplineTransform",
    "Metric": "AdvancedNormalizedCorrelation",
    "NumberOfResolutions": len(_LEVELS),
    "FixedImagePyramid": "FixedRecursiveImagePyramid",
    "MovingImagePyramid": "MovingRecursiveImagePyramid",
    "ImagePyramidSchedule": np.repeat(_LEVELS, 3),
    "FinalGridSpacingInPhysicalUnits": 16,
    "GridSpacingSchedule": (16, 8, 4, 2, 1),
    "ImageSampler": "RandomSparseMask",
    "NumberOfSpatialSamples": (2000, 2000, 2000, 3000, 4000),
    "MaximumNumberOfIterations": 250,
    # Elastix would set its gains by the first gradient, which is near 0 if the scans fit already, and then diverge.
    "AutomaticParameterEstimation": "false",
    "SP_A": 20,
    "SP_alpha": 1,
    "RequiredRatioOfValidSamples": 0.05,
    "ErodeMask": "false",
    "ResampleInterpolator": "FinalNearestNeighborInterpolator",  # its result image is not used
    "WriteResultImage": "false",
}
_FAILED = Registration(0.0, np.zeros((3, 1, 1, 1)), np.eye(4))


class _Chest(NamedTuple):
    """The box around a scan's lungs."""

    grid: Grid
    hu: np.ndarray
    window: np.ndarray
    texture: np.ndarray
    scanned: np.ndarray
    near_lungs: np.ndarray
    inner_lungs: np.ndarray  # without the wall, which is much the same in everybody
    mediastinum: np.ndarray

    @property
    def origin(self) -> np.ndarray:
        return self.grid.affine[:3, 3]


def register(first: Scan, second: Scan) -> Registration:
    """From `first` to `second`. Scans that cannot be aligned give one that is not trusted."""
    first_ml, second_ml = lungs_of(first).volume_ml, lungs_of(second).volume_ml
    if first_ml > second_ml:  # a part of the lungs can be laid onto the whole, but not the whole onto a part
        return register(second, first).inverted()
    if not first_ml:
        return _FAILED
    fixed, moving = _chest(first), _chest(second)
    try:
        registration = _elastix(fixed, moving, _best_shift(fixed, moving))
    except RuntimeError:  # too little overlaps
        return _FAILED
    return replace(
        registration,
        similarity=_similarity(fixed, moving, registration),
        contrast_hu=_contrast_hu(fixed, moving, registration),
    )


def _chest(scan: Scan) -> _Chest:
    lungs = lungs_of(scan)
    points = lungs.points()
    affine = np.diag([_VOXEL_MM, _VOXEL_MM, _VOXEL_MM, 1])
    affine[:3, 3] = points.min(0) - _MARGIN_MM
    shape = (np.ptp(points, axis=0) + 2 * _MARGIN_MM) // _VOXEL_MM + 2
    grid = Grid(tuple(map(int, shape)), affine)
    hu, scanned = sampled(scan, grid)
    near = on_grid(ndimage.binary_dilation(lungs.mask, iterations=2), lungs.affine, grid)
    inner = on_grid(ndimage.binary_erosion(lungs.mask, iterations=2, border_value=1), lungs.affine, grid)
    between = between_sides(inner, grid.affine) & (hu > _LEAST_BLOOD_HU)
    masks = (mask & scanned for mask in (near, inner, between))
    return _Chest(grid, hu, lung_window(hu), texture(hu, _VOXEL_MM), scanned, *masks)


def _best_shift(fixed: _Chest, moving: _Chest) -> np.ndarray:
    """Every shift is tried, as table positions say nothing and the lungs' centres differ if a scan is cut."""

    def coarse(image: np.ndarray) -> np.ndarray:
        middles = (slice(_SEARCH_STEP // 2, None, _SEARCH_STEP),) * 3
        return ndimage.uniform_filter(image.astype(np.float32), _SEARCH_STEP)[middles]

    images = [coarse(np.where(chest.near_lungs, chest.window, 1)) for chest in (fixed, moving)]
    masks = [coarse(chest.scanned) > 0.9 for chest in (fixed, moving)]
    scores, counts = correlations(images[0], masks[0], images[1], masks[1])
    scores[counts < _MIN_OVERLAP * min(map(np.count_nonzero, masks))] = -1
    steps = np.array(np.unravel_index(scores.argmax(), scores.shape)) - images[0].shape + 1
    return moving.origin - fixed.origin + steps * _SEARCH_STEP * _VOXEL_MM


def _elastix(fixed: _Chest, moving: _Chest, shift: np.ndarray) -> Registration:
    parameters = SimpleITK.GetDefaultParameterMap("bspline")
    share = fixed.near_lungs.sum() * _VOXEL_MM**3 / 1000 / _USUAL_ML  # in less lung, each coefficient weighs more
    for name, values in (_PARAMETERS | {"SP_a": _GAINS * share**0.7}).items():
        parameters[name] = [str(value) for value in np.atleast_1d(values)]
    elastix = SimpleITK.ElastixImageFilter()
    elastix.SetParameterMap(parameters)
    elastix.SetFixedImage(_itk(fixed.window + _TEXTURE_WEIGHT * fixed.texture, fixed.origin))
    elastix.SetFixedMask(_itk(fixed.near_lungs.astype(np.uint8), fixed.origin))
    elastix.SetMovingImage(_itk(moving.window + _TEXTURE_WEIGHT * moving.texture, moving.origin - shift))
    elastix.SetMovingMask(_itk(moving.scanned.astype(np.uint8), moving.origin - shift))
    elastix.LogToConsoleOff()
    with tempfile.TemporaryDirectory() as folder, _without_stdout():
        elastix.SetOutputDirectory(folder)
        elastix.Execute()

    (found,) = elastix.GetTransformParameterMaps()
    affine = np.diag([*map(float, found["GridSpacing"]), 1])
    affine[:3, 3] = list(map(float, found["GridOrigin"]))
    displacements = np.array(found["TransformParameters"], float).reshape(*map(int, found["GridSize"]), 3, order="F")
    return Registration(0.0, np.moveaxis(displacements + shift, 3, 0).round(2), affine)


def _itk(values: np.ndarray, origin: np.ndarray) -> SimpleITK.Image:
    image = SimpleITK.GetImageFromArray(values.T)
    image.SetSpacing([_VOXEL_MM] * 3)
    image.SetOrigin(origin.tolist())
    return image


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Elastix prints a line of progress even with its log off."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1)) as original, open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 1)


def _counterparts(
    fixed: _Chest, moving: _Chest, mask: np.ndarray, registration: Registration
) -> tuple[tuple, np.ndarray]:
    """The indices in each chest of a sample of the voxels in `mask` that both scans hold."""
    voxels = np.argwhere(mask)[::_JUDGED_STEP]
    places = moving.grid.to_indices(registration(fixed.grid.to_world(voxels))).T
    shared = ndimage.map_coordinates(moving.scanned, places, order=0)
    shared &= shared.sum() * _JUDGED_STEP * _VOXEL_MM**3 >= 1000 * _MIN_JUDGED_ML
    return tuple(voxels[shared].T), places[:, shared]


def _similarity(fixed: _Chest, moving: _Chest, registration: Registration) -> float:
    here, there = _counterparts(fixed, moving, fixed.inner_lungs, registration)
    ours, theirs = fixed.texture[here], ndimage.map_coordinates(moving.texture, there, order=1)
    return float(np.corrcoef(ours, theirs)[0, 1]) if len(ours) and ours.std() * theirs.std() else 0.0


def _contrast_hu(fixed: _Chest, moving: _Chest, registration: Registration) -> float:
    """Noise and misplaced bone spread the differences evenly. Contrast agent moves one of their tails."""
    here, there = _counterparts(fixed, moving, fixed.mediastinum, registration)
    ours, theirs = fixed.hu[here], ndimage.map_coordinates(moving.hu, there, order=1)
    differences = (theirs - ours)[theirs > _LEAST_BLOOD_HU]
    return abs(float(np.quantile(differences, (0.2, 0.8)).sum())) if len(differences) else 0.0
