"""Numbers for a patient's nodules, which they keep when a visit is added or labels take the findings' place."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lungdet.followup.tracking import Track

_SAME_PLACE_MM = 2.5


class Numbered(NamedTuple):
    """Where in one scan a run saw a nodule."""

    number: int
    centre: Sequence[float]


def number_tracks(
    tracks: Sequence[Track], earlier: Sequence[Sequence[Numbered]]
) -> tuple[dict[int, Track], list[list[Numbered]]]:
    """The tracks by their numbers, and `earlier` with this run's places. That has a list for each visit."""
    unused = itertools.count(1 + max((one.number for own in earlier for one in own), default=0))
    numbered: dict[int, Track] = {}
    for track in tracks:
        known = [
            (math.dist(one.centre, sighting.box[:3].tolist()), one.number)
            for visit, sighting in track.sightings.items()
            for one in earlier[visit]
            if one.number not in numbered
        ]
        distance_mm, number = min(known, default=(math.inf, 0))
        numbered[number if distance_mm <= _SAME_PLACE_MM else next(unused)] = track

    places = [[one for one in own if one.number not in numbered] for own in earlier]
    for number, track in numbered.items():
        for visit, sighting in track.sightings.items():
            if sighting.state == "seen":
                places[visit].append(Numbered(number, sighting.box[:3].tolist()))
    return dict(sorted(numbered.items())), places
