"""Drawn outlines, and results that have them."""

from dataclasses import replace

import numpy as np

from lungdet.records import Measurement, Outline


def ball(centre, radius, voxel_mm=0.5):
    """`radius` may be three, for an ellipsoid along the patient's axes."""
    reach = int(np.max(radius) / voxel_mm) + 2
    offsets = (np.moveaxis(np.indices((2 * reach,) * 3), 0, -1) - reach + 0.5) * voxel_mm
    affine = np.diag([voxel_mm, voxel_mm, voxel_mm, 1.0])
    affine[:3, 3] = centre + offsets[0, 0, 0]
    return Outline((np.linalg.norm(offsets / radius, axis=-1) < 1).astype(np.float32), affine)


def measured(result, threshold=0, voxel_mm=0.5):
    """Each finding is outlined as the ellipsoid in its box."""
    boxes = result.findings.boxes[result.findings.scores >= threshold]
    measurements = [
        Measurement("left", 1, np.pi / 6 * box[3:].prod(), outline=ball(box[:3], box[3:] / 2, voxel_mm))
        for box in boxes
    ]
    return replace(result, measurements=tuple(measurements))
