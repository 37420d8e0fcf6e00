"""Random flips, rotation and scaling."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from scipy.spatial.transform import Rotation

from lungdet.errors import LungdetError


@dataclass(frozen=True, kw_only=True)
class RandPosed:
    """Chooses the pose in which a patch is cut from its scan, so that rotation brings in anatomy and not padding.

    It must be the first entry of `train#random_transforms`.

    Args:
        flip: Mirror each axis half of the time.
        swap_prob: The probability of exchanging the two axes of the axial plane.
        rotate_prob: The probability of a rotation, together with scaling. Any angle is possible in the axial plane.
        max_tilt: The largest rotation out of the axial plane, in radians.
        log_scale: The range of the logarithm of the field of view's scale. Under 0, the anatomy is magnified.
        log_stretch: The standard deviation of that logarithm between the axes.
    """

    flip: bool = True
    swap_prob: float = 0.5
    rotate_prob: float = 0.6
    max_tilt: float = 0.5
    log_scale: tuple[float, float] = (-0.3, 0.2)
    log_stretch: float = 0.08

    def matrix(self, rng: np.random.Generator, spacing_mm: np.ndarray) -> np.ndarray:
        """3 x 3, from a patch's voxels to its scan's."""
        pose = np.diag(rng.choice([-1.0, 1.0], 3)) if self.flip else np.eye(3)
        if rng.random() < self.swap_prob:
            pose = pose[[1, 0, 2]]
        if rng.random() < self.rotate_prob:
            angles = [rng.uniform(0, 2 * np.pi), *rng.uniform(-self.max_tilt, self.max_tilt, 2)]
            scale = np.exp(rng.uniform(*self.log_scale) + rng.normal(0, self.log_stretch, 3))
            pose = Rotation.from_euler("zxy", angles).as_matrix() @ pose * scale
        return pose * spacing_mm / spacing_mm[:, None]

    def __call__(self, data: Any) -> NoReturn:
        raise LungdetError(
            "RandPosed cuts the patch from its scan. Make it the first entry of train#random_transforms."
        )
