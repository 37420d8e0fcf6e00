"""Masses as single detections, and a warning for a large opacity that no finding explains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from lungdet.detector.detector import Detections
from lungdet.detector.recipe import Recipe
from lungdet.devices import without_tf32
from lungdet.geometry import (
    corners,
    ellipsoid,
    from_corners,
    transform_boxes,
    transform_points,
    voxel_spacing,
)
from lungdet.preprocess.volume import Volume, to_hu
from lungdet.records import Event
from lungdet.second_stage.lumps import EDGE_PROBABILITY, INSIDE, Lump, find_lumps
from lungdet.second_stage.lung_distance import LungDistance
from lungdet.second_stage.mass_network import MASS, coarsen, probabilities

MIN_OPACITY_ML = 30.0  # a ball of 39 mm
_MIN_SCAN_MM = 170.0  # a volume whose sides are all shorter is a crop: too small to tell a mass from the heart
_NEAR_LUNG_MM = 20.0
_EXPLAINED_REACH = 1.4  # a finding explains what lies within this many of its radii
_DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Opacities:
    """What the mass network has found, on its coarse grid."""

    lumps: list[Lump]
    dense: np.ndarray  # where anything takes the place of lung
    to_volume: np.ndarray  # from its voxels to the volume's
    affine: np.ndarray  # from its voxels to LPS mm

    @property
    def voxel_ml(self) -> float:
        """The volume of one voxel."""
        return float(voxel_spacing(self.affine).prod() / 1000)

    def on_grid(self, boxes: Tensor) -> np.ndarray:
        """Corner boxes in the volume's voxels, as centre and size in its own."""
        return transform_boxes(from_corners(boxes.double().numpy()), np.linalg.inv(self.to_volume))


@torch.inference_mode()
def find_opacities(
    network: nn.Module, volume: Volume, window_hu: Sequence[float], lungs: LungDistance | None
) -> Opacities:
    """`volume` was scaled from `window_hu`. What lies nowhere near the lungs, such as an arm, is left out."""
    coarse, to_volume = coarsen(volume.image, voxel_spacing(volume.affine))
    if _is_too_small(volume):
        maps = np.zeros((2, *coarse.shape), np.float32)
    else:
        device = next(network.parameters()).device
        with without_tf32(device):
            maps = probabilities(network, coarse.to(device)).float().cpu().numpy()
        # Each of a cell's eight voxels has its own bias, so like is compared with like.
        if np.ptp(maps[:, ::2, ::2, ::2], axis=(1, 2, 3)).max() < 1e-9 and coarse.std() > 1e-9:
            raise FloatingPointError("the same probability of a mass everywhere")
    if not np.isfinite(maps).all():
        raise FloatingPointError("NaN or infinity")
    affine = volume.affine @ to_volume
    if lungs is not None:
        parts, count = ndimage.label(maps.max(0) > EDGE_PROBABILITY)
        is_near = lungs(transform_points(np.argwhere(parts), affine)) < _NEAR_LUNG_MM
        near_voxels = np.bincount(parts[parts > 0], is_near, count + 1)  # of each part
        maps[:, (parts > 0) & (near_voxels[parts] == 0)] = 0
    lumps = find_lumps(maps[MASS], to_hu(coarse.numpy(), window_hu), voxel_spacing(affine).prod() / 1000)
    return Opacities(lumps, maps.max(0) > INSIDE, to_volume, affine)


def masses_not_searched(recipe: Recipe, volume: Volume) -> list[Event]:
    """For weights without a mass network. The detector alone misses a large cancer, and the scan would look healthy."""
    if not recipe.without_masses and (recipe.domain != "lung_nodules" or _is_too_small(volume)):
        return []
    reason = recipe.without_masses or "no mass network is in use. --second_stage shipped adds one"
    return [Event("masses_not_searched", f"Lung masses and large opacities were not searched for: {reason}.")]


def _is_too_small(volume: Volume) -> bool:
    return bool((voxel_spacing(volume.affine) * volume.image.shape).max() < _MIN_SCAN_MM)


def merge_masses(found: Detections, opacities: Opacities) -> Detections:
    """Each mass replaces the detections on it, and takes the class of the best of them. The result is not sorted."""
    for lump in (lump for lump in opacities.lumps if lump.is_mass):
        inside, box = lump.inside, transform_boxes(lump.box[None], opacities.to_volume)
        nearest = opacities.on_grid(found.boxes)[:, :3].round().astype(int).clip(0, np.array(inside.shape) - 1)
        on_it = torch.from_numpy(ndimage.binary_dilation(inside)[tuple(nearest.T)])
        label = found.labels[on_it][found.scores[on_it].argmax()] if on_it.any() else 0
        best = max([lump.score, *found.scores[on_it].tolist()])
        found = replace(
            found,
            boxes=torch.cat([found.boxes[~on_it], found.boxes.new_tensor(corners(box))]),
            scores=torch.cat([found.scores[~on_it], found.scores.new_tensor([best])]),
            labels=torch.cat([found.labels[~on_it], found.labels.new_tensor([int(label)])]),
        )
    return found


def unexplained_opacities(found: Detections, opacities: Opacities, threshold: float | None) -> list[Event]:
    """A warning for each large opacity that no detection at or over `threshold` covers."""
    findings = found.boxes[found.scores >= (_DEFAULT_THRESHOLD if threshold is None else threshold)]
    explained, doubtful, without_edge = np.zeros((3, *opacities.dense.shape), bool)
    for box in opacities.on_grid(findings):
        explained |= ellipsoid(explained.shape, box[:3], _EXPLAINED_REACH * box[3:] / 2)
    for lump in opacities.lumps:
        if not lump.is_mass:
            doubtful |= lump.inside & (explained[lump.inside].mean() < 0.5)
        elif lump.is_clear:
            explained |= lump.inside
        else:  # such a finding may be the visible end of a collapsed lobe
            without_edge |= lump.inside
    parts, count = ndimage.label(opacities.dense & ~explained | doubtful | without_edge)
    volumes_ml = np.bincount(parts.ravel(), minlength=count + 1)[1:] * opacities.voxel_ml
    is_doubtful = np.isin(np.arange(1, count + 1), parts[doubtful])
    events = []
    for index in np.flatnonzero((volumes_ml >= MIN_OPACITY_ML) | is_doubtful):
        centre = transform_points(np.argwhere(parts == index + 1).mean(0), opacities.affine).round().tolist()
        volume_ml = round(float(volumes_ml[index]))
        doubt = "is not explained by any finding"
        if without_edge[parts == index + 1].any():
            doubt = "has no clear edge, so its finding may not explain all of it"
        place = ", ".join(f"{value:.0f}" for value in centre)
        message = (
            f"A large opacity of about {volume_ml} ml, around LPS ({place}) mm, {doubt}. "
            "It may be a mass, consolidation, collapsed lung, fluid or an unusual organ, and it can hide nodules. "
            "Look at the scan there."
        )
        events.append(Event("unexplained_opacity", message, details={"volume_ml": volume_ml, "centre_mm": centre}))
    return events
