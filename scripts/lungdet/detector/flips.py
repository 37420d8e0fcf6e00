"""Test-time augmentation: the detector's passes over a volume and its mirror images, fused into one."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from lungdet.detector.clustering import cluster_boxes
from lungdet.detector.detector import Detections
from lungdet.geometry import corners, from_corners, transform_boxes
from lungdet.preprocess.volume import Volume
from lungdet.records import Event

MIRRORED_AXES = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]


def detect_with_flips(detect: Callable[[Volume], Detections], volume: Volume, min_iou: float) -> Detections:
    """If the plain pass is unusable, that is the result. An unusable mirrored pass is left out."""
    plain = detect(volume)
    if errors_of(plain):
        return plain
    passes, errors = [plain], []
    for axes in MIRRORED_AXES:
        # The detector pads after this, so padding to its stride does not move the boxes.
        mirror = _mirror(volume.image.shape, axes)
        found = detect(replace(volume, image=volume.image.flip(axes), affine=volume.affine @ mirror))
        if errors_of(found):
            errors.append(errors_of(found)[0])
        else:
            passes.append(transformed(found, mirror))
    events = distinct([event for found in passes for event in found.events])
    if errors:
        message = f"{len(errors)} of the {len(MIRRORED_AXES)} mirrored passes were left out. {errors[0].message}"
        details = {"passes": len(errors), "failed": any(error.status == "failed" for error in errors)}
        events.append(Event("flips_left_out", message, "recovered", details))
    return replace(cluster_boxes(passes, min_iou), events=tuple(events))


def transformed(found: Detections, matrix: np.ndarray) -> Detections:
    """The detections on another grid. `matrix` takes their voxel indices to that grid's."""
    boxes = corners(transform_boxes(from_corners(found.boxes.double().numpy()), matrix))
    return replace(found, boxes=torch.from_numpy(boxes).to(found.boxes.dtype))


def errors_of(found: Detections) -> list[Event]:
    """The events that make these detections unusable."""
    return [event for event in found.events if event.is_error]


def distinct(events: list[Event]) -> list[Event]:
    """One event for each kind and message, in their first order."""
    return list({(event.kind, event.message): event for event in events}.values())


def _mirror(shape: torch.Size, axes: tuple[int, ...]) -> np.ndarray:
    """The matrix that is its own inverse. An index is a voxel's centre, so `i` becomes `side - 1 - i`."""
    matrix = np.eye(4)
    for axis in axes:
        matrix[axis, axis] = -1
        matrix[axis, 3] = shape[axis] - 1
    return matrix
