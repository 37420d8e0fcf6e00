"""Following every nodule through any number of visits, one pair of scans at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from lungdet.assessment.growth import Comparison
from lungdet.followup.pairs import Link
from lungdet.followup.sightings import Sighting

# From one visit into another: its nodules, and the other's candidates. None if the two cannot be registered.
Follow = Callable[[int, int, Sequence[Sighting], Sequence[Sighting]], Sequence[Link] | None]


@dataclass(eq=False)
class Track:
    """One nodule. Visits are known by their index in the patient's timeline."""

    sightings: dict[int, Sighting]  # none for a visit that could not be registered
    comparisons: dict[int, Comparison] = field(default_factory=dict)  # at the later of the two visits

    def nearest_known(self, visit: int) -> int:
        """The nearest visit at which it was seen, or seen to be absent."""
        known = (index for index, sighting in self.sightings.items() if sighting.is_known)
        return min(known, key=lambda index: abs(index - visit))


def same_chest(visits: Sequence[int], are_alike: Callable[[int, int], bool]) -> list[int]:
    """The largest group of visits that register with each other, or the earliest of several."""
    group_of: dict[int, list[int]] = {}
    for visit in visits:
        group = next((group_of[earlier] for earlier in reversed(group_of) if are_alike(earlier, visit)), [])
        group.append(visit)
        group_of[visit] = group
    return max(group_of.values(), key=len, default=[])


def track_nodules(candidates: Mapping[int, Sequence[Sighting]], follow: Follow) -> list[Track]:
    """A track for each nodule, in the order in which they were first found. A later visit changes no earlier step."""
    tracks: list[Track] = []
    free: dict[int, list[Sighting]] = {}  # the candidates that no track has
    for visit, own in candidates.items():
        left = _extend(tracks, visit, own, follow)
        found = [Track({visit: sighting}) for sighting in left if sighting.is_followed]
        for earlier in reversed(free):
            free[earlier] = _extend(found, earlier, free[earlier], follow)
        free[visit] = [sighting for sighting in left if not sighting.is_followed]
        tracks += found
    return tracks


def _extend(tracks: Sequence[Track], visit: int, candidates: Sequence[Sighting], follow: Follow) -> list[Sighting]:
    """Give each track its sighting at `visit`, and return the candidates that are left."""
    by_origin = defaultdict(list)
    for track in tracks:
        by_origin[track.nearest_known(visit)].append(track)
    for origin in sorted(by_origin, key=lambda index: abs(index - visit)):
        own = by_origin[origin]
        links = follow(origin, visit, [track.sightings[origin] for track in own], candidates)
        if links is None:
            continue
        for track, link in zip(own, links, strict=True):
            track.sightings[visit] = link.sighting
            if link.comparison:
                in_order = link.comparison if origin < visit else link.comparison.reversed()
                track.comparisons[max(origin, visit)] = in_order
        taken = {link.candidate for link in links}
        candidates = [sighting for index, sighting in enumerate(candidates) if index not in taken]
    return list(candidates)
