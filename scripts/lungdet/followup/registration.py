"""The map from one scan's anatomy to another's. `elastix.py` finds it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import ndimage

from lungdet.scans.grid import Grid

MIN_SIMILARITY = 0.55  # docs/follow_up.md has the figures of one chest and of two


@dataclass(frozen=True, eq=False)
class Registration:
    """Takes points in one scan to the same anatomy in another, in LPS mm."""

    similarity: float  # the correlation of the aligned lungs' fine detail
    displacements: np.ndarray  # (3, X, Y, Z): the coefficients of a cubic B-spline, in mm
    affine: np.ndarray  # of their grid
    contrast_hu: float = 0.0  # how the heart and the great vessels differ: large if only one scan has contrast agent
    is_inverted: bool = False

    @classmethod
    def restored(cls, entry: dict[str, Any]) -> Self:
        """From the journal."""
        entry = entry | {name: np.array(entry[name]) for name in ("displacements", "affine")}
        return cls(**entry)

    @property
    def is_trusted(self) -> bool:
        """Whether the two scans show the same vessels at the same places."""
        return self.similarity >= MIN_SIMILARITY

    def inverted(self) -> Self:
        """From the second scan to the first."""
        return replace(self, is_inverted=not self.is_inverted)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """For (N, 3) points."""
        if not self.is_inverted:
            return self._forward(points)
        origins = points - self.displacements.mean((1, 2, 3))
        for _ in range(30):  # the displacement is smooth, so this converges
            origins = origins + 0.6 * (points - self._forward(origins))
        return origins

    def _forward(self, points: np.ndarray) -> np.ndarray:
        indices = Grid(self.displacements.shape[1:], self.affine).to_indices(points).T
        moves = [
            ndimage.map_coordinates(along, indices, prefilter=False, mode="nearest") for along in self.displacements
        ]
        return points + np.column_stack(moves)
