"""Pictures are taken while a scan is in memory and kept beside the journal, so that no scan is read twice."""

import base64
import heapq
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lungdet.errors import LungdetError
from lungdet.files import write_text
from lungdet.identities import text_hash
from lungdet.records import Case, Result, Scan, Source
from lungdet.report import locations
from lungdet.report.locations import GALLERY, Location
from lungdet.report.pictures import LUNG_WINDOW, Panel, Picture, panels, picture
from lungdet.scoring.matching import match

logger = logging.getLogger(__name__)

Reader = Callable[[Source], Scan]

FORMAT_VERSION = 1
STORED_FINDINGS = 20  # of each scan
FULL_PICTURES, MAX_PICTURES = 150, 1500  # on a page; the others are only the axial close-up, a sixth of the bytes
MAX_READS, MAX_READ_PICTURES = 40, 120  # for what the store lacks: a scan takes a second or two to read


@dataclass(frozen=True)
class PictureStore:
    """One file for each scan id, which holds pictures by their `Location.view`."""

    folder: Path
    window_hu: Sequence[float] = LUNG_WINDOW
    _worst_false: list[float] = field(default_factory=list)  # a heap of the highest scores of false positives so far

    def take(self, result: Result, scan: Scan | None, case: Case | None = None) -> None:
        """Keep the pictures that a report may show of this result. With a `case` it is an evaluation's."""
        wanted = {location.view: location for location in self._wanted(result, case)}
        taken = {view: picture(scan, one, self.window_hu) for view, one in wanted.items() if scan is not None}
        if taken or self._path(result.source).exists():  # an earlier run's may be of another scan with this id
            self._save(result.source, taken)

    def keep(self, source: Source, wanted: Iterable[Location], read: Callable[[], Scan], version: str) -> None:
        """Keep just these pictures. The scan is read only if one is missing, or was taken of another `version`."""
        earlier = self.load(source, version)
        taken = {one.view: earlier.get(one.view) or picture(read(), one, self.window_hu) for one in wanted}
        if taken.keys() != earlier.keys():
            self._save(source, taken, version)

    def _save(self, source: Source, pictures: Mapping[Any, Picture], version: str = "") -> None:
        entries = [
            {"view": view, **vars(taken), "jpegs": [base64.b64encode(jpeg).decode() for jpeg in taken.jpegs]}
            for view, taken in pictures.items()
        ]
        write_text(
            self._path(source), json.dumps({"format_version": FORMAT_VERSION, "of": version, "pictures": entries})
        )

    def load(self, source: Source, version: str | None = None) -> dict[tuple[float, ...], Picture]:
        """A scan's pictures by view. Empty if the file is absent or damaged, and the scan is then read again."""
        try:
            content = json.loads(self._path(source).read_text())
            return {
                tuple(one["view"]): Picture(list(map(base64.b64decode, one["jpegs"])), one["overview"], one["outside"])
                for one in content["pictures"]
                if version in (None, content.get("of"))
            }
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def _path(self, source: Source) -> Path:
        return self.folder / f"{text_hash(repr(source.scan_id))}.pictures"

    def _wanted(self, result: Result, case: Case | None) -> list[Location]:
        count = min(len(result.measurements), STORED_FINDINGS)
        if case is None:
            wanted = locations.findings(result, count) or locations.best_detection(result)
            return wanted + locations.warned_places(result)
        matched = match(case, result)
        wanted = locations.findings(result, count, matched)
        hits, misses = locations.hits_and_misses(matched, None)
        wanted += [*hits[:STORED_FINDINGS], *misses[:STORED_FINDINGS], *locations.warned_places(result)]
        return wanted + [one for one in locations.false_positives(matched) if self._is_among_worst(one.score or 0)]

    def _is_among_worst(self, score: float) -> bool:
        if len(self._worst_false) < GALLERY:
            heapq.heappush(self._worst_false, score)
            return True
        return heapq.heappushpop(self._worst_false, score) < score


@dataclass(frozen=True)
class Drawing:
    """A picture as the page shows it, or why there is none."""

    panels: list[Panel] = field(default_factory=list)
    outside: bool = False
    error: str = ""


def draw(
    wanted: Iterable[Location],
    read: Reader | None,
    store: PictureStore | None = None,
    window_hu: Sequence[float] = LUNG_WINDOW,
    *,
    close_ups: bool = False,
) -> dict[Location, Drawing]:
    """Draw the first locations, up to the limits. A scan is read only for pictures that the store lacks."""
    ranks = {location: rank for rank, location in enumerate(list(dict.fromkeys(wanted))[:MAX_PICTURES])}
    drawings: dict[Location, Drawing] = {}
    if store:
        by_scan = defaultdict(list)
        for location in ranks:
            by_scan[location.source].append(location)
        for source, own in by_scan.items():
            stored = store.load(source)
            for location in own:
                if found := stored.get(location.view):
                    axial_only = close_ups or ranks[location] >= FULL_PICTURES
                    drawings[location] = Drawing(panels(found, location, axial_only=axial_only), found.outside)
    if read:
        drawings |= _draw_from_scans([location for location in ranks if location not in drawings], read, window_hu)
    return drawings


def _draw_from_scans(wanted: Iterable[Location], read: Reader, window_hu: Sequence[float]) -> dict[Location, Drawing]:
    by_scan: dict[Source, list[Location]] = {}
    remaining = MAX_READ_PICTURES
    for location in wanted:
        if remaining and (location.source in by_scan or len(by_scan) < MAX_READS):
            by_scan.setdefault(location.source, []).append(location)
            remaining -= 1

    drawings: dict[Location, Drawing] = {}
    for source, chosen in by_scan.items():
        try:
            scan = read(source)
        except LungdetError as error:
            logger.warning("The report has no pictures of %s: %s", source.scan_id, error)
            drawings.update(dict.fromkeys(chosen, Drawing(error=str(error))))
            continue
        for location in chosen:
            taken = picture(scan, location, window_hu)
            drawings[location] = Drawing(panels(taken, location), taken.outside)
        del scan  # or two would be in memory while the next is read
    return drawings
