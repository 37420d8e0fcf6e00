"""Runs the outline network on one finding, moving and resizing the crop until it fits the outline."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import nn

from lungdet.geometry import to_indices, transform_points
from lungdet.measurement.crops import CROP_SIDE, centre_and_length, centred_affine, crop_side_mm, resample
from lungdet.measurement.outlines import trimmed
from lungdet.records import Outline, Scan

MAX_LENGTH_MM = 160.0
_LENGTH_PER_SIDE = 1.15  # a nodule is usually this much longer than its box's longest side
_POINT_LENGTHS_MM = (10.0, 28.0, 70.0)
_REACH_MM, _REACH_SHARE = 3.0, 0.3  # how far the outline may lie from the given place; the share is of the box
_PASSES, _SETTLED = 6, 0.03  # the last pass moves and resizes the crop by less than this share of its side
_GROWTH = 1.6
_MIN_PROBABILITY = 0.02
_MAX_CUT_SHARE = 0.01

NOT_FINITE = "The outline network gave NaN or infinity."
NOTHING = "The outline network sees no nodule at this place."
OUTSIDE = "It lies outside the scan."
CUT_OFF = "It runs out of the scan, so its size is not known."
UNBOUNDED = "No edge was found around it."


class NoOutlineError(Exception):
    """`note` says why."""

    def __init__(self, note: str) -> None:
        super().__init__(note)
        self.note = note


class Found(NamedTuple):
    outline: Outline
    length_mm: float
    settled: bool  # whether the last two passes agreed


def find_outline(network: nn.Module, scan: Scan, place_mm: np.ndarray, side_mm: float | None) -> Found:
    """The outline of the nodule at `place_mm`. `side_mm` is the longest side of its box, or None for a bare point."""
    indices = to_indices(place_mm, scan.affine)
    if (indices < -0.5).any() or (indices > np.array(scan.hu.shape) - 0.5).any():
        raise NoOutlineError(OUTSIDE)
    if side_mm is None:
        (first, *others), reach = _POINT_LENGTHS_MM, _REACH_MM
    else:
        first = min(_LENGTH_PER_SIDE * side_mm, MAX_LENGTH_MM)
        others, reach = [min(2.5 * first, MAX_LENGTH_MM), first / 2.5], max(_REACH_MM, _REACH_SHARE * side_mm)
    try:
        found = _settle(network, scan, place_mm, first, reach)
    except NoOutlineError:
        for length in others:
            with suppress(NoOutlineError):
                found = _settle(network, scan, place_mm, length, reach)
                break
        else:
            raise
    if _share_at_edge(found.outline, scan) > _MAX_CUT_SHARE:
        raise NoOutlineError(CUT_OFF)
    return found


def _settle(network: nn.Module, scan: Scan, place_mm: np.ndarray, length_mm: float, reach_mm: float) -> Found:
    centre, found = place_mm, None
    for _ in range(_PASSES):
        side = crop_side_mm(length_mm)
        affine = centred_affine(centre, np.eye(3) * side / CROP_SIDE)
        probabilities = _probabilities(network, resample(scan.hu, scan.affine, affine), side / CROP_SIDE)
        inside = _nearest_part(probabilities > 0.5, affine, place_mm, reach_mm)
        outline = trimmed(Outline(_with_soft_edge(probabilities, inside), affine))
        new_centre, new_length = centre_and_length(outline)
        if inside[1:-1, 1:-1, 1:-1].sum() < inside.sum():
            found, new_length = None, max(new_length, _GROWTH * length_mm)
        else:
            change = max(np.linalg.norm(new_centre - centre), abs(crop_side_mm(new_length) - side)) / side
            found = Found(outline, new_length, change < 3 * _SETTLED)
            if change < _SETTLED:
                break
        if new_length > MAX_LENGTH_MM:
            raise NoOutlineError(UNBOUNDED)
        centre, length_mm = new_centre, new_length
    if found is None:
        raise NoOutlineError(UNBOUNDED)
    return found


@torch.inference_mode()
def _probabilities(network: nn.Module, crop: torch.Tensor, voxel_mm: float) -> np.ndarray:
    """The mean for the crop and its mirror image. Two crops cost no more than one, for which torch has slower code."""
    device = next(network.parameters()).device
    crops = torch.stack([crop, crop.flip(0, 1, 2)]).to(device)
    with torch.autocast(device.type, enabled=False):
        logits = network(crops, torch.full((2,), voxel_mm, device=device)).cpu()
    if not logits.isfinite().all():
        raise NoOutlineError(NOT_FINITE)
    return ((logits[0].sigmoid() + logits[1].sigmoid().flip(0, 1, 2)) / 2).numpy()


def _nearest_part(mask: np.ndarray, affine: np.ndarray, place_mm: np.ndarray, reach_mm: float) -> np.ndarray:
    """The connected part that has most voxels within `reach_mm` of the place."""
    parts, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    distances = np.linalg.norm(transform_points(np.argwhere(mask), affine) - place_mm, axis=1)
    near = parts[mask][distances <= reach_mm + affine[0, 0] / 2]
    if not len(near):
        raise NoOutlineError(NOTHING)
    return parts == np.bincount(near).argmax()


def _with_soft_edge(probabilities: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The probabilities in and just around one part. Their sum is its volume in voxels, with their fractions."""
    edge = (probabilities > _MIN_PROBABILITY) & (probabilities <= 0.5)
    return probabilities * ndimage.binary_dilation(inside, iterations=3, mask=edge)


def _share_at_edge(outline: Outline, scan: Scan) -> float:
    """The share of the outline that lies past the centres of the scan's outermost voxels."""
    inside = outline.fraction > 0.5
    indices = to_indices(transform_points(np.argwhere(inside), outline.affine), scan.affine)
    return float(((indices < 0) | (indices > np.array(scan.hu.shape) - 1)).any(1).mean())
