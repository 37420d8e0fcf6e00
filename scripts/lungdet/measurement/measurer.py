"""Outlines and measures the findings of a scan."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from lungdet.geometry import ellipsoid
from lungdet.measurement.crops import centre_and_length
from lungdet.measurement.outlines import volume_mm3
from lungdet.measurement.outlining import NOT_FINITE, NoOutlineError, find_outline
from lungdet.measurement.sizes import measure_outline
from lungdet.measurement.surroundings import fills_little_of_opacity
from lungdet.measurement.weights import MeasurementWeights, read_measurement_weights
from lungdet.records import Measurement, Outline, Scan

log = logging.getLogger(__name__)

BROKEN = "The measurement weights are broken or untrained: they fail on a drawn ball."
_BALL_MM, _BALL_TOLERANCE = 12.0, 2.0  # the volume must be right to within this factor
_BOX_TOLERANCE = 2.0
_MASS_MM, _MIN_MASS_SHARE = 28.0, 0.7  # a mass's box has the size of its opacity; the share is of the diameter


class Measurer:
    """Holds the weights. `patients` are the hashes of the patients that they were trained on."""

    def __init__(self, weights: MeasurementWeights, device: torch.device | str = "cpu") -> None:
        self.network = weights.network.to(device, memory_format=torch.channels_last_3d).eval()  # type: ignore[call-overload]
        self.rule, self.patients = weights.rule, weights.patients

    def measure(self, scan: Scan, boxes: np.ndarray, *, is_point: np.ndarray | None = None) -> list[Measurement]:
        """One measurement for each of the (N, 6) boxes, centre and size in LPS mm, without side and slice.

        Where the (N,) `is_point` is true, the box's size is not used. A failure gives an empty measurement and a note.
        """
        boxes = np.asarray(boxes, np.float64).reshape(-1, 6)
        points = np.zeros(len(boxes), bool) if is_point is None else is_point
        return [self._measure(scan, box, bool(point)) for box, point in zip(boxes, points, strict=True)]

    @cached_property
    def fault(self) -> str | None:
        """Why the network is unusable. Constant or random weights would otherwise give plausible sizes."""
        centre = np.full(3, 20.0)
        ball = ellipsoid((40, 40, 40), centre, np.full(3, _BALL_MM / 2))
        try:
            outline = find_outline(self.network, Scan(np.where(ball, 30, -850), np.eye(4)), centre + 1, 0.8 * _BALL_MM)
            if 1 / _BALL_TOLERANCE < volume_mm3(outline) / ball.sum() < _BALL_TOLERANCE:
                return None
            fault = BROKEN
        except NoOutlineError as error:
            fault = NOT_FINITE if str(error) == NOT_FINITE else BROKEN
        log.warning("%s No finding is measured. Give other weights with --measurement.", fault)
        return fault

    def _measure(self, scan: Scan, box: np.ndarray, is_point: bool) -> Measurement:
        if self.fault:
            return Measurement(note=self.fault)
        if not np.isfinite(box[:3]).all():
            return Measurement(note="Its position is not a number.")
        side_mm = float(box[3:].max()) if not is_point and 0 < box[3:].max() < np.inf else None
        try:
            outline = find_outline(self.network, scan, box[:3], side_mm)
        except NoOutlineError as error:
            return Measurement(note=str(error))
        measurement = measure_outline(scan, outline, self.rule)
        if measurement.diameter_mm is None:
            return measurement
        notes = [_doubt(outline, measurement.diameter_mm, box[3:] if side_mm else None, scan), measurement.note]
        return replace(measurement, note=" ".join(filter(None, notes)) or None)


def load_measurer(path: Path, device: torch.device | str = "cpu") -> Measurer:
    """Raises LungdetError if the file holds no measurement weights."""
    return Measurer(read_measurement_weights(Path(path)), device)


def _doubt(outline: Outline, diameter_mm: float, sides_mm: np.ndarray | None, scan: Scan) -> str | None:
    box_mm = 0.0 if sides_mm is None else float(np.cbrt(sides_mm.prod()))
    if (box_mm >= _MASS_MM and diameter_mm < _MIN_MASS_SHARE * box_mm) or fills_little_of_opacity(scan, outline):
        return "The outline fills only a part of the opacity around it, so the lesion may be much larger: check it."
    length_mm = centre_and_length(outline)[1]
    if sides_mm is not None and not diameter_mm / _BOX_TOLERANCE < sides_mm.max() < length_mm * _BOX_TOLERANCE:
        return "The outline's size is far from that of its box: check it."
    return None
