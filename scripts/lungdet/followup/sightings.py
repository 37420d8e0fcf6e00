"""A nodule in one scan, and matching places with such sightings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from lungdet.assessment.lung_rads import Size
from lungdet.geometry import ellipsoid
from lungdet.measurement.crops import centred_affine
from lungdet.measurement.density import SOLID
from lungdet.records import Measurement, Outline

State = Literal["seen", "absent", "not_covered", "unknown"]

_REACH_MM, _MIN_REACH_MM = 2.0, 4.0  # past the larger one's radius, and in all
_COST_OF_SIZE, _COST_OF_UNFOLLOWED_MM = 0.2, 1.0


@dataclass(frozen=True, eq=False)
class Sighting:
    """A nodule in one scan, or its place if it is not `seen`."""

    box: np.ndarray  # centre and size in LPS mm
    state: State = "seen"
    measurement: Measurement = field(default_factory=Measurement)
    finding: int | None = None  # its number in findings.csv
    is_followed: bool = False  # whether it is reason enough for a nodule: a finding, or else a label
    is_given: bool = False  # whether its size is the user's
    is_reviewed: bool = False  # whether a reader has seen its size, and corrected it or let it stand
    is_point: bool = False  # whether the size of its box is only assumed
    is_unlabelled: bool = False  # whether its scan has labels, of which it is none
    doubt: str = ""  # why its change cannot be told

    @property
    def radius_mm(self) -> float:
        """Of a ball that holds it."""
        return max(float(self.box[3:].max()), self.measurement.longest_axis_mm or 0) / 2

    @property
    def is_known(self) -> bool:
        """Whether the scan shows that it is there, or that it is not."""
        return self.state in ("seen", "absent")

    @property
    def assumed_size(self) -> Size:
        """Its `size`, or else that of a solid nodule in its box."""
        box_mm = float(self.box[3:].mean())
        return self.size or Size(SOLID, box_mm, box_mm)

    @property
    def shape(self) -> Outline:
        """Its outline, or else the ellipsoid in its box."""
        if self.measurement.outline is not None:
            return self.measurement.outline
        ball = ellipsoid((17, 17, 17), np.full(3, 8), np.full(3, 7))
        return Outline(ball.astype(np.float32), centred_affine(self.box[:3], np.diag(self.box[3:] / 14), ball.shape))

    @property
    def size(self) -> Size | None:
        """For Lung-RADS. None if it was not measured."""
        measured = self.measurement
        if not (measured.type and measured.mean_axis_mm):
            return None
        return Size(measured.type, measured.mean_axis_mm, measured.solid_mean_mm or 0.0)


def assign(places: Sequence[Sighting], candidates: Sequence[Sighting]) -> dict[int, int]:
    """The index of each place's candidate, one to one, at the least total cost."""
    from scipy.optimize import linear_sum_assignment  # which is slow to import, and `detect` does without

    gains = np.zeros((len(places), len(candidates)))
    for row, place in enumerate(places):
        for column, candidate in enumerate(candidates):
            distance_mm = np.linalg.norm(place.box[:3] - candidate.box[:3])
            if distance_mm <= max(place.radius_mm + _REACH_MM, candidate.radius_mm + _REACH_MM, _MIN_REACH_MM):
                cost_mm = distance_mm + _COST_OF_SIZE * abs(place.radius_mm - candidate.radius_mm)
                cost_mm += _COST_OF_UNFOLLOWED_MM * (not candidate.is_followed)
                gains[row, column] = 1 / (1 + cost_mm)  # one close match is worth more than two loose ones
    rows, columns = linear_sum_assignment(gains, maximize=True)
    return {int(row): int(column) for row, column in zip(rows, columns, strict=True) if gains[row, column]}
