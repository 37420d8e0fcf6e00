"""One training patch: cut from a prepared scan in a random pose, with its boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lungdet.augment.acquisition import random_pose, reacquire
from lungdet.augment.insertion import Host, Inserter
from lungdet.geometry import corners, transform_boxes, transform_points
from lungdet.preprocess.cache import Prepared
from lungdet.preprocess.resampling import AIR_HU, sample
from lungdet.records import Case

_MIN_SHARE_INSIDE = 0.6  # a nodule that the patch's edge cuts further is neither nodule nor background


@dataclass(frozen=True)
class Patch:
    hu: Tensor  # (X, Y, Z)
    valid: Tensor  # (X, Y, Z) bool: false where the scan ends
    boxes: Tensor  # (G, 6) corners in the patch's voxels
    labels: Tensor  # (G,)
    ignored: Tensor  # (I, 6)


def cut_patch(
    case: Case,
    prepared: Prepared,
    focus: np.ndarray,
    size: Sequence[int],
    rng: np.random.Generator,
    inserter: Inserter | None = None,
) -> Patch:
    """A patch that holds the voxel `focus`, somewhere off its centre."""
    scan, sides = prepared.scan, np.array(size)
    spacing = np.abs(np.diag(scan.affine)[:3])
    to_scan = np.eye(4)
    to_scan[:3, :3] = random_pose(rng, spacing)
    to_scan[:3, 3] = np.round(focus - to_scan[:3, :3] @ (sides * rng.uniform(0.25, 0.75, 3)))
    hu, valid = sample(scan.hu, to_scan, size)

    from_world = np.linalg.inv(scan.affine @ to_scan)
    nodules, excluded = (transform_boxes(found.boxes, from_world) for found in (case.nodules, case.excluded))
    labels = case.nodules.labels
    if inserter is not None:
        lung = transform_points(prepared.lung_voxels, np.linalg.inv(to_scan))
        lung = lung[((lung > 3) & (lung < sides - 4)).all(1)]
        host = Host(hu.numpy(), spacing, prepared.resolution_mm, lung, [*nodules, *excluded])
        inserter(host, rng)
        nodules, labels = np.vstack([nodules, *host.boxes]), np.r_[labels, host.labels]

    boxes = corners(nodules)
    inside = (np.minimum(boxes[:, 3:], sides - 0.5) - np.maximum(boxes[:, :3], -0.5)).clip(0)
    whole = inside.prod(1) >= _MIN_SHARE_INSIDE * np.minimum(nodules[:, 3:], sides).prod(1)
    ignored = np.vstack([nodules[~whole], excluded])
    ignored[:, 3:] += 4  # so that even a small one holds the centre of an anchor
    ignored = corners(ignored)
    ignored = ignored[((ignored[:, 3:] > 0) & (ignored[:, :3] < sides)).all(1)]
    return Patch(
        reacquire(hu, spacing, rng).masked_fill(~valid, AIR_HU),
        valid,
        torch.from_numpy(boxes[whole]).float(),
        torch.from_numpy(labels[whole]).long(),
        torch.from_numpy(ignored).float(),
    )
