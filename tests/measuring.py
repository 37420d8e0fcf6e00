"""A measurer whose answers are known, for overlays to name."""

import numpy as np

from lungdet import Measurement, Outline


class CubeMeasurer:
    """Outlines every finding as a cube of 3 x 3 x 3 mm, and notes what it was given."""

    def __init__(self):
        self.calls = []

    def measure(self, scan, boxes, is_point=None):
        self.calls.append((scan, boxes, is_point))
        return [cube(box[:3]) for box in boxes]


def cube(centre):
    affine = np.eye(4)
    affine[:3, 3] = np.subtract(centre, 2)
    return Measurement(
        volume_mm3=np.float32(27),
        diameter_mm=(6 * 27 / np.pi) ** (1 / 3),
        long_axis_mm=3.0,
        type="solid",
        calcified=np.False_,
        outline=Outline(np.pad(np.ones((3, 3, 3), np.float32), 1), affine),
        long_axis_points_mm=np.add(centre, [[-1.5, 0, 0], [1.5, 0, 0]]),
    )
