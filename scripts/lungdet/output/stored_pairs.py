"""Reading back what the journal holds of a pair of scans."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lungdet.assessment.growth import Comparison, Measured
from lungdet.assessment.lung_rads import Size
from lungdet.followup.pairs import Link
from lungdet.followup.sightings import Sighting
from lungdet.output.journal import restored_measurement


def restored_links(entries: Sequence[Any]) -> list[Link]:
    """From their stored form."""
    return [
        Link(_sighting(sighting), candidate, _comparison(comparison)) for sighting, candidate, comparison in entries
    ]


def _sighting(entry: dict[str, Any]) -> Sighting:
    entry = entry | {"box": np.array(entry["box"]), "measurement": restored_measurement(entry["measurement"])}
    return Sighting(**entry)


def _comparison(entry: dict[str, Any] | None) -> Comparison | None:
    if entry is None:
        return None
    for side in ("before", "after"):
        volume_mm3, size, *opacity = entry[side]
        entry = entry | {side: Measured(volume_mm3, Size(*size), *opacity)}
    return Comparison(**entry)
