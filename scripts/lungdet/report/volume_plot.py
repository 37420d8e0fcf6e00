"""A nodule's volume over time, as points for a small SVG. Matplotlib would take 0.1 s and 20 kB for each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # `score` does without torch
    from lungdet.followup.history import Entry
    from lungdet.followup.patient import Visit

LEFT, RIGHT, TOP, BOTTOM = 52, 218, 26, 168  # of the plot's area, in the SVG's units


class VolumePlot(NamedTuple):
    """The volume's axis starts at 0, so that noise looks as small as it is."""

    points: list[tuple[float, float, str]]  # x, y and the change
    volumes: list[tuple[float, str]]  # y and a label
    days: list[tuple[float, str]]  # x and a label


def volume_plot(visits: Sequence[Visit], entries: Sequence[Entry]) -> VolumePlot | None:
    """None if fewer than two visits have a volume. That of an absent nodule is 0."""
    known: list[tuple[int, float, str]] = []
    for visit, entry in zip(visits, entries, strict=True):
        if entry.change in ("absent", "resolved"):
            known.append((visit.result.day or 0, 0.0, entry.change))
        elif entry.sighting and (volume := entry.sighting.measurement.volume_mm3):
            known.append((visit.result.day or 0, volume, entry.change))
    if len(known) < 2 or not (largest := max(volume for _, volume, _ in known)):
        return None
    power = 10 ** math.floor(math.log10(largest))
    highest = next(step * power for step in (1.2, 1.6, 2, 3, 4, 6, 8, 10) if step * power >= largest)
    last_day = max(visit.result.day or 0 for visit in visits) or 1

    def x(day: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * day / last_day, 1)

    def y(volume: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * volume / highest, 1)

    days: list[tuple[float, str]] = []
    for day, _, _ in known:
        if not days or x(day) - days[-1][0] > 28:  # or the labels would touch
            days.append((x(day), str(day)))
    volumes = [(y(volume), f"{volume:,g}") for volume in (0, highest / 2, highest)]
    return VolumePlot([(x(day), y(volume), change) for day, volume, change in known], volumes, days)
