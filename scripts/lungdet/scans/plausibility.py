"""Whether a scan is a chest CT in which the lungs can be searched."""

import numpy as np

from lungdet.records import Event
from lungdet.scans.grid import THICK_SLICE_MM, Grid


def check_plausibility(hu: np.ndarray, grid: Grid, slice_thickness: float, name: str) -> list[Event]:
    events = []
    thickness = max(slice_thickness, float(grid.spacing.max()))
    if thickness > THICK_SLICE_MM + 0.01:
        message = (
            f"{name} has thick slices ({thickness:.3g} mm), in which small nodules are easily missed. "
            f"Use a reconstruction of {THICK_SLICE_MM:g} mm or less if there is one."
        )
        events.append(Event("thick_slices", message, "ok", {"thickness_mm": round(thickness, 3)}))
    extent_mm = float((grid.spacing * grid.shape).max())
    if grid.spacing.min() <= 0.125 and extent_mm < 60:
        message = f"{name} is only {extent_mm:.0f} mm across. Its spacing may be in centimetres: correct its header."
        events.append(Event("odd_spacing", message, "degenerate"))
    return events
