"""Patches from a mirrored box of a scan. The mirror planes are called seams.

The seams lie at random, and in the same way around nodules and around background, so they predict nothing.
"""

from dataclasses import replace

import numpy as np

from lungdet.geometry import corners, shifted_affine, transform_boxes
from lungdet.preprocess.cache import Prepared
from lungdet.preprocess.crops import mirror_images, mirrored
from lungdet.records import Case, Findings

_MIN_SHARE_INSIDE = 0.6  # a nodule with less of it inside a patch or its seams is neither nodule nor background
_MOVE_PROB, _MOVE_FACTOR = 0.5, (0.4, 1.0)  # for each face: its distance from the focus is multiplied by this
_CLEARANCE = 4  # voxels that a moved face keeps from the focus, and from a nodule there
_MAX_LUNG_POINTS = 200  # in each copy


def draw_seams(focus: np.ndarray, bounds: np.ndarray, nodules: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Random bounds within `bounds` that hold the voxel `focus`, and any of the centre-and-size `nodules` there."""
    focus = focus.clip(bounds[0], bounds[1] - 1)
    at_focus = corners(nodules[(np.abs(nodules[:, :3] - focus) <= nodules[:, 3:] / 2).all(1)])
    kept = np.vstack([focus, at_focus.reshape(-1, 3)])
    factors = np.where(rng.random((2, 3)) < _MOVE_PROB, rng.uniform(*_MOVE_FACTOR, (2, 3)), 1)
    low, high = focus + (bounds - focus) * factors
    moved = np.minimum(low, kept.min(0) - _CLEARANCE), np.maximum(high, kept.max(0) + 1 + _CLEARANCE)
    return np.round(moved).astype(int).clip(*bounds)


def mirror_scan(case: Case, prepared: Prepared, seams: np.ndarray, wanted: np.ndarray) -> tuple[Case, Prepared]:
    """The part `wanted` of a scan that is mirrored at `seams`. A nodule's mirror images become excluded findings."""
    scan = prepared.scan
    nodules, excluded = (transform_boxes(f.boxes, np.linalg.inv(scan.affine)) for f in (case.nodules, case.excluded))
    labelled = mostly_inside(nodules, seams)
    shown = np.vstack([nodules, excluded])
    is_labelled = np.r_[labelled, np.zeros(len(excluded), bool)]
    reaches_in = (np.abs(shown[:, :3] - (seams.mean(0) - 0.5)) < (np.abs(shown[:, 3:]) + np.ptp(seams, 0)) / 2).all(1)
    centres = mirror_images(shown[reaches_in, :3], seams, wanted)
    copies = np.concatenate([centres, np.broadcast_to(shown[reaches_in, 3:], centres.shape)], axis=2).reshape(-1, 6)
    ignored = Findings.of(transform_boxes(np.vstack([shown[reaches_in & ~is_labelled], copies]), scan.affine))

    lung = prepared.lung_voxels
    lung = lung[((lung >= seams[0]) & (lung <= seams[1] - 1)).all(1)][:_MAX_LUNG_POINTS]
    lung = np.vstack([lung, mirror_images(lung, seams, wanted).reshape(-1, 3)]) - wanted[0]
    scan = replace(scan, hu=mirrored(scan.hu, seams, wanted), affine=shifted_affine(scan.affine, wanted[0]))
    return Case(case.source, case.nodules[labelled], ignored), replace(prepared, scan=scan, lung_voxels=lung)


def mostly_inside(boxes: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Whether enough of each centre-and-size box lies within `bounds` for it to keep its label."""
    (low, high), ends = bounds - 0.5, corners(boxes)
    inside = (np.minimum(ends[:, 3:], high) - np.maximum(ends[:, :3], low)).clip(0)
    return inside.prod(1) >= _MIN_SHARE_INSIDE * np.minimum(boxes[:, 3:], high - low).prod(1)
