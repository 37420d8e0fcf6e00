"""Copying the user's own lesions into tissue like that around them. It assumes nothing about anatomy or scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from lungdet.geometry import from_corners, to_voxels
from lungdet.preprocess.resampling import sample
from lungdet.records import Case, Scan
from lungdet.training.augment.insertion import Host

_RIM_VOXELS = 2.0  # over which a copy fades into its host
_LARGEST_VOXELS = 48  # a larger lesion would fill a patch
_SCALE, _MAX_TILT = (0.8, 1.25), 0.3
_CANDIDATES, _PROBES = 24, 48
_MIN_ALIKE = 0.7  # of a place's voxels resemble the lesion's own surroundings; the rest may be a vessel or a wall
_LEVEL_HU = (10.0, 100.0)  # the least and the most by which their medians may differ


@dataclass(frozen=True, eq=False)
class Lesion:
    """The ellipsoid in a label's box, with its rim. Places are in the voxels of `hu`."""

    hu: np.ndarray
    centre: np.ndarray
    radii: np.ndarray
    label: int | None  # None for a decoy
    surroundings_hu: float
    contrast_hu: float
    noise_hu: float

    @classmethod
    def cut(cls, hu: np.ndarray, centre: np.ndarray, radii: np.ndarray, label: int | None) -> Self | None:
        """None where the array's edge cuts it off."""
        if (centre < radii - 0.5).any() or (centre + radii > np.array(hu.shape) - 0.5).any():
            return None
        reach = radii + _RIM_VOXELS
        low = np.floor(centre - reach).clip(0).astype(int)
        crop = hu[tuple(map(slice, low, np.ceil(centre + reach).astype(int) + 1))].astype(np.float32)
        distance = _distance(np.indices(crop.shape), centre - low, radii)
        core, around = crop[distance <= max(0.6, distance.min())], crop[distance >= min(1.2, distance.max())]
        level = float(np.median(around))
        noise = 1.5 * float(np.median(np.abs(around - level)))
        return cls(crop, centre - low, radii, label, level, abs(float(np.median(core)) - level), noise)

    def resembles_surroundings(self, hu: np.ndarray) -> np.ndarray:
        """A mask of the values that are nearer to those around the lesion than to its own, or within their noise."""
        return np.abs(hu - self.surroundings_hu) < max(self.contrast_hu / 2, 2 * self.noise_hu, 1.0)


def labelled_lesions(case: Case, scan: Scan) -> list[Lesion]:
    """The case's lesions that have a size, fit into a patch, and are not cut off."""
    boxes = from_corners(to_voxels(case.nodules.boxes, scan.affine).astype(np.float64))
    sized = [row for row, box in enumerate(boxes) if row not in case.unsized and box[3:].max() <= _LARGEST_VOXELS]
    found = (Lesion.cut(scan.hu, boxes[row, :3], boxes[row, 3:] / 2, int(case.nodules.labels[row])) for row in sized)
    return [lesion for lesion in found if lesion]


@dataclass(frozen=True)
class Copier:
    """Copies some of `lesions` into a patch, and one decoy."""

    lesions: list[Lesion]
    count: Sequence[int]  # the smallest and the largest number to try in a patch

    def __call__(self, host: Host, rng: np.random.Generator) -> None:
        for _ in range(rng.integers(self.count[0], self.count[1] + 1)):
            _copy(self.lesions[rng.integers(len(self.lesions))], host, rng)
        # Plain tissue is copied in the same way, so that a seam or smoother noise alone predicts nothing.
        model = self.lesions[rng.integers(len(self.lesions))]
        place = _find_place(model, model.radii + _RIM_VOXELS, host, rng)
        if place is not None and (plain := Lesion.cut(host.hu, place, model.radii, None)):
            # A piece of a vessel or a wall could look like a lesion.
            hu = np.where(model.resembles_surroundings(plain.hu), plain.hu, plain.surroundings_hu)
            _copy(replace(plain, hu=hu, contrast_hu=model.contrast_hu), host, rng)


def _copy(lesion: Lesion, host: Host, rng: np.random.Generator) -> None:
    turn = Rotation.from_euler("zx", [rng.uniform(0, 2 * np.pi), rng.uniform(-_MAX_TILT, _MAX_TILT)]).as_matrix()
    warp = turn * rng.choice([-1, 1], 3) * rng.uniform(*_SCALE) * host.spacing_mm / host.spacing_mm[:, None]
    radii = np.linalg.norm(warp * lesion.radii, axis=1)  # of the box around the turned ellipsoid
    if (centre := _find_place(lesion, radii, host, rng)) is None:
        return
    low = np.floor(centre - radii - _RIM_VOXELS).clip(0).astype(int)
    region = host.hu[tuple(map(slice, low, np.ceil(centre + radii + _RIM_VOXELS).astype(int) + 1))]
    to_lesion = np.eye(4)
    to_lesion[:3, :3] = np.linalg.inv(warp)
    to_lesion[:3, 3] = lesion.centre + to_lesion[:3, :3] @ (low - centre)
    copy = sample(lesion.hu, to_lesion, region.shape, outside=lesion.surroundings_hu)[0].numpy()

    places = np.tensordot(to_lesion[:3, :3], np.indices(region.shape), 1) + to_lesion[:3, 3, None, None, None]
    outside_voxels = (_distance(places, lesion.centre, lesion.radii) - 1) * lesion.radii.mean()
    alike = lesion.resembles_surroundings(region)
    # The lesion replaces no air or bone. The rim is its old surroundings, which must not erase a wall or a vessel.
    soft = np.abs(region - lesion.surroundings_hu) < 2 * lesion.contrast_hu + 4 * lesion.noise_hu + 1
    weight = np.where(outside_voxels <= 0, soft, (1 - outside_voxels / _RIM_VOXELS).clip(0) * alike)
    shift = np.median(region[alike]) - lesion.surroundings_hu if alike.any() else 0
    region[:] = region + weight * (copy + shift - region)

    host.add(np.r_[centre, 2 * radii], lesion.label)


def _find_place(lesion: Lesion, radii: np.ndarray, host: Host, rng: np.random.Generator) -> np.ndarray | None:
    """A centre that is clear of other lesions, amid values like those that surrounded this one."""
    last, taken = np.array(host.hu.shape) - 1, np.reshape(host.taken, (-1, 6))
    if (2 * radii >= last).any():
        return None
    centres = host.random_places(_CANDIDATES, radii, rng).clip(radii, last - radii)
    clear = (np.abs(centres[:, None] - taken[:, :3]) > taken[:, 3:] / 2 + radii + _RIM_VOXELS).any(2).all(1)
    probes = np.rint(centres[:, None] + rng.uniform(-1, 1, (_PROBES, 3)) * radii).astype(int)
    values = host.hu[tuple(probes.T)].T
    level = np.abs(np.median(values, axis=1) - lesion.surroundings_hu) < np.clip(lesion.contrast_hu / 3, *_LEVEL_HU)
    good = np.flatnonzero(clear & level & (lesion.resembles_surroundings(values).mean(axis=1) >= _MIN_ALIKE))
    return centres[good[0]] if len(good) else None


def _distance(places: np.ndarray, centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Of (3, X, Y, Z) places from the ellipsoid's centre; 1 is its surface."""
    return np.linalg.norm((np.moveaxis(places, 0, -1) - centre) / radii, axis=-1)
