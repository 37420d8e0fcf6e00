"""Runs the outline network on one finding, moving and resizing the crop until it fits the outline."""

import math

import numpy as np
import torch
from scipy import ndimage

from lungdet.devices import without_tf32
from lungdet.geometry import to_indices, transform_points, voxel_spacing
from lungdet.measurement.crops import CROP_SIDE, centre_and_length, centred_affine, crop_side_mm, grid_points, resample
from lungdet.measurement.network import OutlineNetwork
from lungdet.measurement.outlines import trimmed, volume_mm3
from lungdet.records import Outline, Scan

MAX_LENGTH_MM = 160.0
_LENGTH_PER_SIDE = 1.15  # a nodule is usually this much longer than its box's longest side
_POINT_LENGTHS_MM = (10.0, 28.0, 70.0)
_REACH_MM, _REACH_SHARE = 3.0, 0.3  # how far the outline may lie from the given place; the share is of the box
_PASSES = 8
_SETTLED, _NEARLY_SETTLED = 0.03, 0.1  # the share of its side by which the crop may still move or change its size
_GROWTH = 1.6
_MAX_PER_BOX = 3.0  # an outline whose diameter is more times its box's side has run into something else
_MIN_PEAK, _MIN_PROBABILITY = 0.3, 0.02
_MAX_CUT_SHARE = 0.01

NOT_FINITE = "The outline network gave NaN or infinity."
NOTHING = "The outline network sees no nodule at this place."
OUTSIDE = "It lies outside the scan."
CUT_OFF = "It runs out of the scan, so its size is not known."
UNBOUNDED = "No stable edge was found around it."
PAST_BOX = "Its outline runs far past its box, into other tissue."


class NoOutlineError(Exception):
    """Its message is the measurement's note."""


def find_outline(network: OutlineNetwork, scan: Scan, place_mm: np.ndarray, side_mm: float | None) -> Outline:
    """The outline of the nodule at `place_mm`. `side_mm` is the longest side of its box, or None for a bare point."""
    indices = to_indices(place_mm, scan.affine)
    if (indices < -0.5).any() or (indices > np.array(scan.hu.shape) - 0.5).any():
        raise NoOutlineError(OUTSIDE)
    if side_mm is None:
        lengths, reach = _POINT_LENGTHS_MM, _REACH_MM
    else:
        first = min(_LENGTH_PER_SIDE * side_mm, MAX_LENGTH_MM)
        lengths = (first, min(2.5 * first, MAX_LENGTH_MM), first / 2.5)
        reach = max(_REACH_MM, _REACH_SHARE * side_mm)
    errors = []
    for length in lengths:
        try:
            outline = _settle(network, scan, place_mm, length, reach)
            if side_mm and volume_mm3(outline) > np.pi / 6 * (_MAX_PER_BOX * side_mm) ** 3:
                raise NoOutlineError(PAST_BOX)
        except NoOutlineError as error:
            errors.append(error)
            continue
        if _share_at_edge(outline, scan) > _MAX_CUT_SHARE:
            raise NoOutlineError(CUT_OFF)
        return outline
    raise errors[0]


def _settle(network: OutlineNetwork, scan: Scan, place_mm: np.ndarray, length_mm: float, reach_mm: float) -> Outline:
    centre, slice_mm = place_mm, float(voxel_spacing(scan.affine).max())
    for passes_left in reversed(range(_PASSES)):
        side = crop_side_mm(length_mm)
        voxel_mm = side / CROP_SIDE
        affine = centred_affine(centre, np.eye(3) * voxel_mm)
        crop = resample(scan.hu, scan.affine, affine)
        distances = (grid_points(crop.shape, affine) - torch.from_numpy(place_mm)).norm(dim=-1).numpy()
        near = distances <= reach_mm + voxel_mm
        probabilities = _probabilities(network, crop, voxel_mm, slice_mm)
        outline, fits = _outline(probabilities, near, affine)

        new_centre, new_length = centre_and_length(outline)
        change = max(math.dist(new_centre, centre), abs(crop_side_mm(new_length) - side)) / side
        if not fits:
            new_length = max(new_length, _GROWTH * length_mm)
        elif change < (_SETTLED if passes_left else _NEARLY_SETTLED):
            turned = _probabilities(network, crop.rot90(), voxel_mm, slice_mm)  # two more views steady the last pass
            return _outline((probabilities + np.rot90(turned, -1)) / 2, near, affine)[0]
        if new_length > MAX_LENGTH_MM:
            break
        centre, length_mm = new_centre, new_length
    raise NoOutlineError(UNBOUNDED)


@torch.inference_mode()
def _probabilities(network: OutlineNetwork, crop: torch.Tensor, voxel_mm: float, slice_mm: float) -> np.ndarray:
    """The mean for the crop and its mirror image. Two crops cost no more than one, for which torch has slower code."""
    device = next(network.parameters()).device
    crops = torch.stack([crop, crop.flip(0, 1, 2)]).to(device)
    sizes = torch.tensor([[voxel_mm] * 2, [slice_mm] * 2], dtype=torch.float32, device=device)
    with without_tf32(device), torch.autocast(device.type, enabled=False):
        logits = network(crops, *sizes).cpu() + network.logit_shift(voxel_mm)
    if not logits.isfinite().all():
        raise NoOutlineError(NOT_FINITE)
    return ((logits[0].sigmoid() + logits[1].sigmoid().flip(0, 1, 2)) / 2).numpy()


def _outline(probabilities: np.ndarray, near: np.ndarray, affine: np.ndarray) -> tuple[Outline, bool]:
    """The outline that reaches into the mask `near`, and whether it stays clear of the crop's faces."""
    if (peak := probabilities[near].max(initial=0)) < _MIN_PEAK:
        raise NoOutlineError(NOTHING)
    probabilities = (probabilities / peak).clip(max=1)  # doubt that it is a nodule must not make it smaller
    parts, _ = ndimage.label(probabilities > 0.5, np.ones((3, 3, 3)))
    inside = parts == np.bincount(parts[(parts > 0) & near]).argmax()  # the part with most voxels in `near`
    fits = inside[1:-1, 1:-1, 1:-1].sum() == inside.sum()
    # With its soft edge, the sum of the probabilities is the part's volume in voxels.
    edge = (probabilities > _MIN_PROBABILITY) & (probabilities <= 0.5)
    fraction = probabilities * ndimage.binary_dilation(inside, iterations=3, mask=edge)
    return trimmed(Outline(fraction, affine)), bool(fits)


def _share_at_edge(outline: Outline, scan: Scan) -> float:
    """The share of the outline that lies past the centres of the scan's outermost voxels."""
    inside = outline.fraction > 0.5
    indices = to_indices(transform_points(np.argwhere(inside), outline.affine), scan.affine)
    return float(((indices < 0) | (indices > np.array(scan.hu.shape) - 1)).any(1).mean())
