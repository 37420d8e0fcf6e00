"""Phantom chests with balls of known sizes at known places, and their visits."""

import functools
from dataclasses import replace

import numpy as np
from scipy import ndimage

from benchmarks.simulated_visits import Motion, Nodule, Protocol, visit
from lungdet.anatomy.lungs import lungs_of
from lungdet.geometry import ellipsoid, transform_points, voxel_spacing
from lungdet.scans.phantoms import phantom
from lungdet.training.augment.stamps import Stamp

_BALL = ellipsoid((25, 25, 25), np.full(3, 12), np.full(3, 10)).astype(np.float32)  # 20 mm across


@functools.cache
def chest(seed=0):
    scan = phantom(seed, nodules=0)[0]
    return replace(scan, lungs=lungs_of(scan))


@functools.cache
def free_places(seed=0):
    """Six points clear of vessels, the wall and each other, from the lowest to the highest."""
    scan = chest(seed)
    hu, affine = scan.hu[::2, ::2, ::2], scan.affine @ np.diag([2, 2, 2, 1])
    room = ndimage.distance_transform_edt((hu > -950) & (hu < -700), sampling=voxel_spacing(affine))
    points, room = transform_points(np.argwhere(room > 0), affine), room[room > 0]
    places = []
    for _ in range(6):
        places.append(points[room.argmax()])
        room[np.linalg.norm(points - places[-1], axis=1) < 32] = 0
    return np.array(sorted(places, key=lambda place: place[2]))


def visit_of(number, diameters, *, seed=0, **protocol):
    """The scan, and where `free_places` lie in it. Each has a solid ball of its diameter, or none for 0."""
    rng, scan = np.random.default_rng([seed, number]), chest(seed)
    motion = Motion(scan, rng, (0, -8, 5, -4)[number], strength=0.6 * bool(number))
    stamp = Stamp(870 * ndimage.gaussian_filter(_BALL, 0.7), _BALL, np.ones(3), np.ones(3))
    balls = [Nodule(stamp, place, True, mm / 20) for place, mm in zip(free_places(seed), diameters, strict=False)]
    return visit(scan, motion, Protocol(noise_hu=15, **protocol), balls, rng), motion.from_original(free_places(seed))


def position(row):
    return np.array([float(row[f"coord{axis}"]) for axis in "XYZ"])


def course(growth, scan_id, place):
    """The rows of the one nodule that is at `place` in that scan."""
    (number,) = {
        (row["patient"], row["nodule"])
        for row in growth
        if row["scan_id"] == scan_id and row["coordX"] and np.linalg.norm(position(row) - place) < 3
    }
    return [row for row in growth if (row["patient"], row["nodule"]) == number]


def column(rows, name):
    return [row[name] for row in rows]
