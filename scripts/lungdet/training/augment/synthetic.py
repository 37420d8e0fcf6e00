"""Nodules and decoys that are drawn, not cut from a scan."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import ndimage

from lungdet.training.augment.stamps import Stamp, trimmed

KINDS = {
    "solid": 0.3,
    "lobulated": 0.18,
    "spiculated": 0.12,
    "part-solid": 0.1,
    "ground-glass": 0.16,
    "calcified": 0.06,
    "cavitary": 0.08,
}
MIN_MM, MAX_MM = 3.0, 30.0
_STOCKED_NODULES, _STOCKED_DECOYS = 512, 128


def direction(rng: np.random.Generator) -> np.ndarray:
    """A random unit vector."""
    vector = rng.normal(size=3)
    return vector / np.linalg.norm(vector)


def synthetic_nodule(rng: np.random.Generator, kind: str | None = None, diameter_mm: float | None = None) -> Stamp:
    """Sharp and free of noise: pasting adds the blur and the noise of the scan."""
    kind = kind or str(rng.choice(list(KINDS), p=list(KINDS.values())))
    smallest = {"solid": MIN_MM, "calcified": MIN_MM, "cavitary": 8.0}.get(kind, 5.0)
    radius = (diameter_mm or smallest * (MAX_MM / smallest) ** (rng.random() ** 1.5)) / 2
    step = float(np.clip(radius / 6, 0.5, 1.25))
    half_mm = radius * (2.0 if kind == "spiculated" else 1.6) + 3

    axes = np.exp(rng.normal(0, 0.13, 3)).clip(0.8, 1.25)
    x, y, z = (_along(half_mm, step) / (radius * axes / np.cbrt(axes.prod())).astype(np.float32)[:, None]) ** 2
    reach = np.sqrt(x[:, None, None] + y[:, None] + z)
    roughness = 0.06 if kind in ("solid", "calcified") else 0.15
    reach *= 1 + roughness * _texture(rng, reach.shape, 0.45 * radius / step).clip(-2, 2)
    is_subsolid = kind in ("ground-glass", "part-solid")
    edge = 0.3 * radius if is_subsolid else step
    filled = ((1 - reach) * radius / edge + 0.5).clip(0, 1)

    solid = rng.uniform(720, 940)
    if is_subsolid:
        excess = filled * rng.uniform(110, 420) * (1 + 0.2 * _texture(rng, reach.shape, 1.5 / step))
        if kind == "part-solid":
            excess = np.maximum(excess, solid * ((rng.uniform(0.3, 0.65) - reach) * radius / step + 0.5).clip(0, 1))
    else:
        excess = filled * solid
    if kind == "calcified":
        excess += rng.uniform(300, 1200) * filled * (reach < rng.uniform(0.4, 1.1))
    if kind == "cavitary":
        cavity = ((rng.uniform(0.4, 0.85) - reach) * radius / step + 0.5).clip(0, 1)
        wall = (rng.uniform(0.5, 1) + 0.25 * _texture(rng, reach.shape, 0.4 * radius / step)).clip(0.2, 1)
        excess = excess * wall * (1 - cavity) - 100 * cavity
    if kind == "spiculated":
        points = _points(half_mm, step)
        for _ in range(rng.integers(5, 14)):
            end, width_mm = direction(rng) * radius * rng.uniform(1.4, 2.0), rng.uniform(0.8, 1.6)
            box = _box_around(end, width_mm + step, len(reach), step)
            spike = _strand(points[box], end, width_mm, 0.1, step)
            excess[box] = np.maximum(excess[box], solid * spike)
    return Stamp(*trimmed(excess, reach <= 1), np.full(3, step), np.zeros(3))


def synthetic_vessel(rng: np.random.Generator) -> Stamp:
    """A decoy: a forked strand, as dense and as smooth as a drawn nodule."""
    points = _points(18, 1.0)
    trunk, radius = direction(rng), rng.uniform(0.6, 1.8)
    ends = [-trunk] + [trunk + 0.6 * direction(rng) for _ in range(2)]
    filled = np.max([_strand(points, 17 * end / np.linalg.norm(end), radius, 0.3, 1.0) for end in ends], axis=0)
    return Stamp(*trimmed(filled * rng.uniform(720, 940), filled > 0.3), np.ones(3), np.zeros(3), label=None)


def synthetic_band(rng: np.random.Generator) -> Stamp:
    """A decoy: a thin, wavy sheet, like a scar or a plate of collapsed lung."""
    points = _points(16, 1.0)
    taper = (1 - (points**2 @ (1 / rng.uniform(8, 16, 3) ** 2))).clip(0, 1)
    height = points @ direction(rng) + 1.5 * _texture(rng, taper.shape, 5)
    filled = (rng.uniform(0.7, 1.6) * taper**0.5 - np.abs(height) + 0.5).clip(0, 1) * (4 * taper).clip(0, 1)
    return Stamp(*trimmed(filled * rng.uniform(400, 900), filled > 0.3), np.ones(3), np.zeros(3), label=None)


@functools.cache
def stock(draw: Callable[[np.random.Generator], Stamp]) -> list[Stamp]:
    """Stamps that are drawn once. Pasting turns and stretches them, so they seldom look the same twice."""
    rng = np.random.default_rng(0)
    stamps = [draw(rng) for _ in range(_STOCKED_NODULES if draw is synthetic_nodule else _STOCKED_DECOYS)]
    for stamp in stamps:  # or each worker would work these out again
        _ = stamp.hull, stamp.core_offsets, stamp.diameter_mm
    return stamps


def gas_pocket(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of gas around lumps, as in the bowel, that fills much of `shape`."""
    grain = rng.uniform(1.5, 4)
    lumps = _texture(rng, tuple(side // 2 + 1 for side in shape), grain).repeat(2, 0).repeat(2, 1).repeat(2, 2)
    x, y, z = (np.linspace(-1, 1, side, dtype=np.float32) ** 2 for side in shape)
    reach = x[:, None, None] + y[:, None] + z
    return (reach < 1) & (lumps[tuple(map(slice, shape))] + 2 * reach < rng.uniform(0.8, 2))


def _along(half_mm: float, step: float) -> np.ndarray:
    return np.arange(-np.ceil(half_mm / step), np.ceil(half_mm / step) + 1, dtype=np.float32) * step


def _points(half_mm: float, step: float) -> np.ndarray:
    return np.stack(np.meshgrid(*[_along(half_mm, step)] * 3, indexing="ij"), axis=-1)


def _box_around(end: np.ndarray, margin_mm: float, side: int, step: float) -> tuple[slice, ...]:
    """The part of a cube of voxels that holds the line from its centre to `end`."""
    low, high = side // 2 + np.array([np.minimum(end, 0) - margin_mm, np.maximum(end, 0) + margin_mm]) / step
    return tuple(map(slice, low.clip(0).astype(int), high.astype(int) + 1))


def _texture(rng: np.random.Generator, shape: tuple[int, ...], grain: float) -> np.ndarray:
    """Smooth noise of unit variance."""
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), grain, mode="wrap", truncate=2.5)
    return (noise - noise.mean()) / noise.std()


def _strand(points: np.ndarray, end: np.ndarray, first_mm: float, last_mm: float, step: float) -> np.ndarray:
    """How much of each voxel a cone from the origin to `end` fills."""
    length = float(np.linalg.norm(end))
    along = points @ (end / length).astype(np.float32)
    nearest = along.clip(0, length)
    distance = np.sqrt((np.einsum("...i,...i", points, points) - 2 * along * nearest + nearest**2).clip(0))
    return ((first_mm + (last_mm - first_mm) * nearest / length - distance) / step + 0.5).clip(0, 1)
