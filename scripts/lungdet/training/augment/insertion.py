"""Pasting nodules, and decoys, into a patch of lung."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from lungdet.geometry import ball_diameter, ellipsoid, transform_points
from lungdet.training.augment.intensity import noise_start, stored_noise
from lungdet.training.augment.resampling import blur_quickly, sample_stamp
from lungdet.training.augment.stamps import LUNG_HU, Stamp, cut_out
from lungdet.training.augment.synthetic import (
    direction,
    gas_pocket,
    stock,
    synthetic_band,
    synthetic_nodule,
    synthetic_vessel,
)

_TISSUE_HU = 40.0
_SOLID_HU, _AERATED_HU = -250.0, -500.0
_MIN_VISIBLE = 0.5  # of a pasted nodule must replace lung, not wall
_FWHM = 2.355
_ATTEMPTS = 4
_MIN_LUNG_POINTS = 10

# Real nodules are at most this share of those pasted, and reach it once there are 40 to choose from.
_MAX_REAL_SHARE, _STAMPS_FOR_ALL_REAL = 0.8, 50
_VESSEL_DECOY_PROB, _BAND_DECOY_PROB = 0.25, 0.15  # the other decoys are plain lung
_AIR_DECOY_PROB, _AIR_NOISE_HU = 0.4, 10.0  # once for room air, and once for bowel gas
# Turning a solid nodule into ground glass.
_FADE_PROB, _FADE_MIN_MM, _FADE_MIN_EXCESS_HU, _FADE_CAP_HU, _FADE_FACTOR = 0.12, 6, 700, 900, (0.18, 0.5)
_SCALE, _LOG_STRETCH = (0.85, 1.3), 0.1
_ENLARGE_PROB, _ENLARGE_FROM_MM, _ENLARGE_FACTOR = 0.12, (7, 16), (1.2, 1.7)
# A nodule that came from the wall mostly goes back to one. For others, the chance grows with the radius.
_BACK_TO_WALL_PROB, _WALL_PROB, _ALWAYS_ON_WALL_MM = 0.85, 0.15, 30
_ON_VESSEL_PROB = 0.35
_TAILS_PROB, _TAILS_MIN_RADIUS_MM, _VESSEL_TAIL_PROB = 0.35, 4, 0.6


@dataclass(eq=False)
class Host:
    """A patch that is being pasted into or, for a GPU, the block that it will be cut from. Places are in its voxels."""

    hu: np.ndarray
    spacing_mm: np.ndarray
    resolution_mm: np.ndarray
    lung_voxels: np.ndarray  # (N, 3)
    taken: list[np.ndarray]  # centre-and-size boxes to keep clear of
    boxes: list[np.ndarray] = field(default_factory=list)  # of the pasted nodules
    labels: list[int] = field(default_factory=list)
    frame: tuple[np.ndarray, Sequence[int]] | None = None  # in a block: the affine from the patch, and its shape

    @property
    def quick(self) -> bool:
        """Whether to take stamps and noise from a stock, which is quicker than drawing them."""
        return self.frame is not None

    def random_places(self, count: int, margin: float | np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(count, 3), within the patch."""
        to_host, shape = self.frame or (np.eye(4), self.hu.shape)
        margin = np.minimum(margin, np.array(shape) / 2)
        return transform_points(rng.uniform(margin, np.array(shape) - margin, (count, 3)), to_host)

    def noise(self, shape: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        """White, with a standard deviation of 1."""
        if self.quick:
            return stored_noise(shape).numpy()[noise_start(rng)].reshape(shape)
        return rng.standard_normal(shape, np.float32)

    def add(self, box: np.ndarray, label: int | None) -> None:
        """Record what was pasted. A decoy, which has no label, only takes up its place."""
        self.taken.append(box)
        if label is not None:
            self.boxes.append(box)
            self.labels.append(label)


class Inserter:
    """Draws from real stamps and, if `synthetic`, from drawn ones."""

    def __init__(self, stamps: Sequence[Stamp], *, synthetic: bool, nodules: Sequence[int] = (2, 6)) -> None:
        self.stamps, self.synthetic, self.nodules = stamps, synthetic, nodules
        weights = np.array([stamp.weight for stamp in stamps])
        self.chances = weights / weights.sum()
        # A few real nodules pasted over and over would be memorised.
        self.real_share = min(_MAX_REAL_SHARE, len(stamps) / _STAMPS_FOR_ALL_REAL) if synthetic else 1.0

    def __call__(self, host: Host, rng: np.random.Generator) -> None:
        if len(host.lung_voxels) >= _MIN_LUNG_POINTS:
            noise = _noise_hu(host)
            for _ in range(rng.integers(self.nodules[0], self.nodules[1] + 1)):
                _place(self._nodule(host, rng), host, noise, rng)
            # Decoys have the same seams as nodules, so that a seam alone predicts nothing.
            if (decoy := _decoy(host, rng)) is not None:
                _place(decoy, host, noise, rng)
        # A few chests show too little bowel and skin to teach that a lump in plain air is no nodule.
        for find_air in (_room_air, _carve_gas):
            if rng.random() < _AIR_DECOY_PROB and len(air := find_air(host, rng)):
                _place(replace(self._nodule(host, rng), label=None), replace(host, lung_voxels=air), _AIR_NOISE_HU, rng)

    def _nodule(self, host: Host, rng: np.random.Generator) -> Stamp:
        if rng.random() >= self.real_share:
            return _drawn(synthetic_nodule, host, rng)
        stamp = self.stamps[rng.choice(len(self.stamps), p=self.chances)]
        # Ground glass is rare and easily missed, so some solid nodules are faded to look like it.
        fades = self.synthetic and rng.random() < _FADE_PROB
        if fades and stamp.diameter_mm > _FADE_MIN_MM and stamp.excess.max() > _FADE_MIN_EXCESS_HU:
            return replace(stamp, excess=stamp.excess.clip(max=_FADE_CAP_HU) * rng.uniform(*_FADE_FACTOR))
        return stamp


def _decoy(host: Host, rng: np.random.Generator) -> Stamp | None:
    kind = rng.random()
    if kind < _VESSEL_DECOY_PROB:
        return _drawn(synthetic_vessel, host, rng)
    if kind < _VESSEL_DECOY_PROB + _BAND_DECOY_PROB:
        return _drawn(synthetic_band, host, rng)
    return _parenchyma(host, rng)


def _drawn(draw: Callable[[np.random.Generator], Stamp], host: Host, rng: np.random.Generator) -> Stamp:
    if not host.quick:
        return draw(rng)
    stamps = stock(draw)
    return stamps[rng.integers(len(stamps))]


def _place(stamp: Stamp, host: Host, noise: float, rng: np.random.Generator) -> None:
    scale = rng.uniform(*_SCALE) * np.exp(rng.normal(0, _LOG_STRETCH, 3))
    medium = _ENLARGE_FROM_MM[0] < stamp.diameter_mm < _ENLARGE_FROM_MM[1]
    if stamp.label is not None and medium and rng.random() < _ENLARGE_PROB:
        scale *= rng.uniform(*_ENLARGE_FACTOR)  # large tumours are rare
    radius_mm = stamp.diameter_mm * scale.mean() / 2
    wall_prob = _WALL_PROB + radius_mm / _ALWAYS_ON_WALL_MM if stamp.wall is None else _BACK_TO_WALL_PROB
    on_wall = rng.random() < wall_prob
    for _ in range(_ATTEMPTS):
        centre = host.lung_voxels[rng.integers(len(host.lung_voxels))] + rng.uniform(-2, 2, 3)
        turn = _turn(rng.uniform(0, 2 * np.pi), rng.normal(0, 0.3) + np.pi * rng.integers(2))
        if on_wall and (wall := _nearest_wall(host, centre, rng)) is not None:
            surface, normal = wall
            centre = surface - normal * radius_mm * rng.uniform(0.3, 1.0) / host.spacing_mm
            if stamp.wall is not None:
                turn = _aligning(turn @ stamp.wall, normal) @ turn
        elif rng.random() < _ON_VESSEL_PROB:
            centre = _densest(host, centre) + direction(rng) * radius_mm * rng.uniform(0.3, 1.1) / host.spacing_mm
        taken = np.reshape(host.taken, (-1, 6))
        clear = (np.abs(centre - taken[:, :3]) > taken[:, 3:] / 2 + (radius_mm + 3) / host.spacing_mm).any(1).all()
        if clear and paste(stamp, host, centre, turn * scale, noise, rng):
            # Real tumours pull in vessels and scars, which a stamp's outline cuts off.
            if radius_mm > _TAILS_MIN_RADIUS_MM and rng.random() < _TAILS_PROB:
                for _ in range(rng.integers(1, 4)):
                    tail = _drawn(synthetic_vessel if rng.random() < _VESSEL_TAIL_PROB else synthetic_band, host, rng)
                    root = centre + direction(rng) * 0.6 * radius_mm / host.spacing_mm
                    paste(tail, host, root, np.eye(3) * np.clip(radius_mm / 9, 0.6, 1.4), noise, rng)
            return


def paste(
    stamp: Stamp, host: Host, centre: np.ndarray, warp: np.ndarray, noise: float, rng: np.random.Generator
) -> bool:
    """Paste `stamp`, turned and scaled by `warp`, if enough of it would show. Its box joins the host's."""
    to_host = warp * stamp.spacing_mm / host.spacing_mm[:, None]
    ends = to_host @ stamp.hull + centre[:, None]
    blur = np.maximum(host.resolution_mm, stamp.spacing_mm.max()) / host.spacing_mm
    low = np.floor(ends.min(1) - blur).clip(0).astype(int)
    region = host.hu[tuple(map(slice, low, np.ceil(ends.max(1) + blur + 1).clip(0).astype(int)))]
    if not region.size:
        return False
    before = region.astype(np.float32)  # NumPy is slow on a view with short rows
    visible, place = _visible(stamp, to_host, centre - low, before < _AERATED_HU)
    if visible < _MIN_VISIBLE:
        return False
    to_stamp = np.eye(4)
    to_stamp[:3, :3] = np.linalg.inv(to_host)
    to_stamp[:3, 3] = stamp.middle + to_stamp[:3, :3] @ (low - centre)
    # A scanner blurs by a little more than its voxel. A real stamp has had part of that blur already.
    missing = ((1.4 * host.resolution_mm) ** 2 - (1.4 * stamp.resolution_mm) ** 2).clip(0)
    sigmas = np.sqrt(missing) / _FWHM / host.spacing_mm * rng.uniform(0.6, 1.1)
    excess = blur_quickly(sample_stamp(stamp.excess, to_stamp, region.shape), sigmas)
    # Tissue replaces air, so density adds up only until the voxel is full. The host's noise shows through.
    full = np.maximum(excess + LUNG_HU, _TISSUE_HU) + noise * host.noise(region.shape, rng)
    region[:] = np.minimum(before + excess, np.maximum(before, full))

    volume_mm3 = (visible + 1) / 2 * stamp.voxels * abs(np.linalg.det(to_host)) * host.spacing_mm.prod()
    box = np.concatenate([low + place, ball_diameter(volume_mm3) / host.spacing_mm])
    host.add(box, stamp.label)
    return True


def _visible(stamp: Stamp, to_host: np.ndarray, centre: np.ndarray, aerated: np.ndarray) -> tuple[float, np.ndarray]:
    """The share and centroid of the core's part in `aerated`. It has far fewer voxels than the box around it."""
    places = to_host @ stamp.core_offsets + centre[:, None]
    voxels = np.rint(places).astype(int)
    inside = ((voxels >= 0) & (voxels < np.array(aerated.shape)[:, None])).all(0)
    shows = inside & aerated.take(np.ravel_multi_index(tuple(voxels), aerated.shape, "clip"))
    count = np.count_nonzero(shows)
    return count / len(shows), places @ shows / max(count, 1)


def _turn(about_z: float, about_x: float) -> np.ndarray:
    """SciPy's Rotation takes as long for this as a small nodule takes to paste."""
    cos_z, cos_x, sin_z, sin_x = math.cos(about_z), math.cos(about_x), math.sin(about_z), math.sin(about_x)
    return np.array([[cos_z, -sin_z, 0], [cos_x * sin_z, cos_x * cos_z, -sin_x], [sin_x * sin_z, sin_x * cos_z, cos_x]])


def _aligning(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The smallest rotation from one unit vector to another, by Rodrigues' formula."""
    skew = np.outer(end, start) - np.outer(start, end)
    return np.eye(3) + skew + skew @ skew / (1 + start @ end)


def _at(host: Host, places: np.ndarray) -> np.ndarray:
    """The HU nearest to each of (..., 3) places."""
    voxels = np.rint(places).astype(int)
    return host.hu.take(np.ravel_multi_index((voxels[..., 0], voxels[..., 1], voxels[..., 2]), host.hu.shape, "clip"))


def _noise_hu(host: Host) -> float:
    """From the median difference between neighbours in the lung, which vessels hardly move."""
    return float(np.median(np.abs(_at(host, host.lung_voxels) - _at(host, host.lung_voxels + 1))))


def _densest(host: Host, near: np.ndarray) -> np.ndarray:
    places = near + np.indices((5, 5, 5)).reshape(3, -1).T * 2 - 4
    return places[_at(host, places).argmax()]


def _nearest_wall(host: Host, start: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray] | None:
    """Where the shortest of some rays from `start` enters 8 mm of tissue, and that ray's direction."""
    rays = rng.normal(size=(48, 3))
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    steps = rays.T[:, :, None] * np.arange(48) / host.spacing_mm[:, None, None]  # NumPy is slow on a last axis of 3
    places = (start[:, None, None] + steps).transpose(1, 2, 0)
    thick = _at(host, places) > _SOLID_HU
    for run in (1, 2, 4):
        thick = thick[:, :-run] & thick[:, run:]
    if not thick.any():
        return None
    depth, ray = np.argwhere(thick.T)[0]
    return places[ray, depth], rays[ray]


def _room_air(host: Host, rng: np.random.Generator) -> np.ndarray:
    """Some voxels outside the body: amid plain air, and far from the lungs, whose emphysema can be as dark."""
    places = host.random_places(16, 6, rng)
    plain = (_at(host, places[:, None] + rng.uniform(-5, 5, (12, 3))) < -950).all(1)
    if not plain.any():
        return places[plain]
    distances_mm = np.linalg.norm((places[:, None] - host.lung_voxels) * host.spacing_mm, axis=2)
    return places[plain & (distances_mm.min(1, initial=np.inf) > 20)]


def _carve_gas(host: Host, rng: np.random.Generator) -> np.ndarray:
    """Put a pocket of gas into soft tissue, clear of the lung and of labels, and return its voxels."""
    places = host.random_places(8, 0, rng)
    probes = _at(host, places[:, None] + rng.uniform(-12, 12, (24, 3)) / host.spacing_mm)
    soft = (np.abs(probes) < 200).mean(1)
    if soft.max() < 0.9:
        return np.empty((0, 3))
    centre, half = places[soft.argmax()], rng.uniform(12, 26, 3) / host.spacing_mm
    taken = np.reshape(host.taken, (-1, 6))
    if (np.abs(centre - taken[:, :3]) < taken[:, 3:] / 2 + 0.6 * half).all(1).any():
        return np.empty((0, 3))
    low = (centre - half).clip(0).astype(int)
    region = host.hu[tuple(map(slice, low, (centre + half).clip(0).astype(int)))]
    if not region.size:  # the patch reaches past its scan
        return np.empty((0, 3))
    gas = gas_pocket(rng, region.shape) & ~ndimage.maximum_filter(region < _SOLID_HU, 7)
    share = blur_quickly(gas.astype(np.float32), np.maximum(host.resolution_mm / host.spacing_mm / 2, 0.8))
    region[:] = region + share * (rng.uniform(5, 25) * host.noise(region.shape, rng) - 990 - region)
    return np.argwhere(gas) + low


def _parenchyma(host: Host, rng: np.random.Generator) -> Stamp | None:
    """A ball of plain lung, cut out as a real nodule is. It holds no vessel, which would look like a nodule."""
    radii = rng.uniform(2, 5) / host.spacing_mm
    centre = host.lung_voxels[rng.integers(len(host.lung_voxels))]
    low = (centre - radii - 3).clip(0).astype(int)
    crop = host.hu[tuple(map(slice, low, (centre + radii + 4).astype(int)))]
    outline = ellipsoid(crop.shape, centre - low, radii)
    if not outline.any() or crop[outline].max() > -600:
        return None
    return cut_out(crop, outline, host.spacing_mm, host.resolution_mm, label=None)
