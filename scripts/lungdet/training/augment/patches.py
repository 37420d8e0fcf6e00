"""A training patch, and its form as the dictionary that MONAI's transforms work on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import convert_to_tensor
from torch import Tensor

from lungdet.errors import LungdetError
from lungdet.geometry import (
    corners,
    from_corners,
    grid_corners,
    transform_boxes,
    transform_points,
    voxel_spacing,
)
from lungdet.preprocess.cache import Prepared
from lungdet.preprocess.resampling import sample
from lungdet.preprocess.volume import scaled, to_hu
from lungdet.records import Case
from lungdet.training.augment.seams import mirror_scan, mostly_inside

_OFF_CENTRE = (0.25, 0.75)  # where the focus may lie, as a share of each side
_IGNORED_MARGIN = 4  # voxels added to an ignored box, so that even a small one holds the centre of an anchor
_EDGE = 0.5  # MONAI's box transforms put 0 at the first voxel's edge, and we at its centre
_LIST = "train#random_transforms"


@dataclass(frozen=True, eq=False)
class Patch:
    """All positions are in the patch's voxels."""

    hu: Tensor  # (X, Y, Z)
    valid: Tensor  # (X, Y, Z) bool: false where the scan ends
    boxes: Tensor  # (G, 6) corners
    labels: Tensor  # (G,)
    excluded: np.ndarray  # (I, 6) centre and size: excluded findings, and nodules that the edge cuts off
    lung_voxels: np.ndarray  # (N, 3)
    spacing_mm: np.ndarray
    resolution_mm: np.ndarray  # of the scan before it was resampled
    window_hu: tuple[float, float]
    rng: np.random.Generator  # seeded by the step, and shared by our transforms
    rescaled: Tensor | None = None  # the image, if a stock transform was the last to change it

    @cached_property
    def image(self) -> Tensor:
        """(X, Y, Z), scaled as the network takes it."""
        if self.rescaled is not None:
            return self.rescaled
        return scaled(self.hu.clone(), self.window_hu)

    @property
    def ignored(self) -> Tensor:
        """The corners of the regions that are not trained on."""
        boxes = corners(self.excluded + np.repeat([0, _IGNORED_MARGIN], 3))
        return torch.from_numpy(boxes[((boxes[:, 3:] > 0) & (boxes[:, :3] < self.hu.shape)).all(1)]).float()

    @property
    def _stock_boxes(self) -> Tensor:
        """As MONAI's box transforms need them: counted from the image's edge, and inside it."""
        return (self.boxes + _EDGE).clamp(min=0).minimum(torch.tensor(self.hu.shape).repeat(2))

    def with_hu(self, hu: Tensor) -> Self:
        """Other values, from which `image` is then scaled again."""
        return replace(self, hu=hu, rescaled=None)

    def with_nodules(self, nodules: np.ndarray, labels: np.ndarray) -> Self:
        """Add centre-and-size boxes. Those that the edge cuts off are excluded instead."""
        boxes, whole = corners(nodules), mostly_inside(nodules, np.array([(0, 0, 0), self.hu.shape]))
        return replace(
            self,
            boxes=torch.cat([self.boxes, torch.from_numpy(boxes[whole]).float()]),
            labels=torch.cat([self.labels, torch.from_numpy(labels[whole]).long()]),
            excluded=np.vstack([self.excluded, nodules[~whole]]),
        )

    def to_dict(self) -> dict[str, Any]:
        """The image's affine starts as the identity, so it records what stock transforms do to the geometry."""
        image = MetaTensor(self.image[None].clone())
        return {"image": image, "box": self._stock_boxes, "label": self.labels.clone(), "patch": self}

    @classmethod
    def from_dict(cls, data: Any) -> "Patch":
        """The patch after whatever has been done to `to_dict`'s result."""
        if not isinstance(data, Mapping) or not {"image", "box", "label", "patch"} <= data.keys():
            raise LungdetError(
                f"Each entry of {_LIST} must return the one dictionary that it gets, with all its keys. "
                "Leave out loading and cropping: the dataset has done both."
            )
        patch: Patch = data["patch"]
        image, boxes, labels = (convert_to_tensor(data[key], wrap_sequence=True) for key in ("image", "box", "label"))
        boxes, labels = boxes.float().reshape(-1, 6), labels.long().reshape(-1)
        if image.shape != (1, *patch.hu.shape):
            raise LungdetError(
                f"{_LIST} changed an image's shape from {(1, *patch.hu.shape)} to {tuple(image.shape)}. "
                "Keep the shape, and choose it with --patch_size."
            )
        if len(boxes) != len(labels):
            raise LungdetError(f"{_LIST} left {len(boxes)} boxes but {len(labels)} labels. Set label_keys to label.")
        if not torch.equal(image[0], patch.image):
            patch = replace(patch, hu=to_hu(image[0].float(), patch.window_hu), rescaled=image[0].float())

        to_before = data["image"].affine.numpy() if isinstance(data["image"], MetaTensor) else np.eye(4)
        same_boxes = torch.equal(boxes, patch._stock_boxes) and torch.equal(labels, patch.labels)
        if not np.allclose(to_before, np.eye(4)):
            if same_boxes:
                _require_boxes_unmoved(patch.boxes, to_before)
            patch = _follow(patch, to_before)
        if same_boxes:
            return patch
        nodules = from_corners(boxes.double().numpy() - _EDGE)
        sized = (nodules[:, 3:] > 0).all(1)
        return replace(patch, boxes=boxes[:0], labels=labels[:0]).with_nodules(nodules[sized], labels.numpy()[sized])


def frame_patch(
    case: Case,
    prepared: Prepared,
    focus: np.ndarray,
    pose: np.ndarray,
    size: Sequence[int],
    window_hu: tuple[float, float],
    rng: np.random.Generator,
    seams: np.ndarray | None = None,
) -> tuple[Patch, np.ndarray, np.ndarray]:
    """A blank patch around the voxel `focus` with its labels, the array to sample it from, and the affine to that.

    `pose` is the 3 x 3 matrix from the patch's voxels to the scan's. With `seams`, the patch shows only that box of
    the scan, and its mirror images.
    """
    sides = np.array(size)
    to_scan = np.eye(4)
    to_scan[:3, :3] = pose
    to_scan[:3, 3] = np.round(focus - pose @ (sides * rng.uniform(*_OFF_CENTRE, 3)))
    if seams is not None:
        ends = grid_corners(size, to_scan)
        wanted = np.array([np.floor(ends.min(0)), np.ceil(ends.max(0)) + 1], int)
        case, prepared = mirror_scan(case, prepared, seams, wanted)
        to_scan[:3, 3] -= wanted[0]
    scan = prepared.scan
    from_world = np.linalg.inv(scan.affine @ to_scan)
    empty = Patch(
        hu=torch.zeros(()).expand(*size),
        valid=torch.ones(0, dtype=torch.bool),
        boxes=torch.zeros(0, 6),
        labels=torch.zeros(0, dtype=torch.long),
        excluded=transform_boxes(case.excluded.boxes, from_world),
        lung_voxels=_inside(prepared.lung_voxels, np.linalg.inv(to_scan), sides),
        spacing_mm=voxel_spacing(scan.affine),
        resolution_mm=prepared.resolution_mm,
        window_hu=window_hu,
        rng=rng,
    )
    return empty.with_nodules(transform_boxes(case.nodules.boxes, from_world), case.nodules.labels), scan.hu, to_scan


def _inside(voxels: np.ndarray, to_patch: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Those of (N, 3) `voxels` that lie well within the patch, in its voxels."""
    affine = to_patch[:3].astype(np.float32)
    places = affine[:, :3] @ voxels.T + affine[:, 3:]  # NumPy is slow on a last axis of 3
    return places.compress(((places > 3) & (places < sides[:, None] - np.float32(4))).all(0), 1).T


def _follow(patch: Patch, to_before: np.ndarray) -> Patch:
    """Move what stock transforms do not know about in the way that they moved the image."""
    to_after = np.linalg.inv(to_before)
    return replace(
        patch,
        valid=sample(patch.valid.numpy(), to_before, patch.hu.shape, outside=0)[0] > 0.5,
        excluded=transform_boxes(patch.excluded, to_after),
        lung_voxels=_inside(patch.lung_voxels, to_after, np.array(patch.hu.shape)),
    )


def _require_boxes_unmoved(boxes: Tensor, to_before: np.ndarray) -> None:
    """Boxes that stayed as they were are right only if their nodules stayed too."""
    nodules = from_corners(boxes.numpy())
    shifts = np.abs(transform_points(nodules[:, :3], to_before) - nodules[:, :3])
    if (shifts > np.maximum(2, nodules[:, 3:] / 4)).any():
        raise LungdetError(
            f"An entry of {_LIST} moved the image but not its boxes. Use MONAI's box transforms, such as "
            "RandFlipBoxd in place of RandFlipd."
        )
