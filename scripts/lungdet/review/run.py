"""A folder of results, as far as a review needs it. Nothing here is read for a scan until that is opened."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lungdet.errors import LungdetError
from lungdet.followup.registration import Registration
from lungdet.labels.tables.reading import from_text, read_table
from lungdet.labels.text import read_json
from lungdet.output.folder import FINDINGS, FOLLOW_UP, GROWTH, VISITS
from lungdet.output.step_journal import StepJournal

Cells = dict[str, str]

_SCAN_ID = re.compile(rb'"scan_id": ("(?:[^"\\]|\\.)*")')
_CONTENT = re.compile(rb'"content": "(\w+)"')
_HEAD_BYTES = 8192


@dataclass(frozen=True)
class Earlier:
    """The visit that lies beside a scan."""

    index: int  # of its scan
    registration: Registration  # from the later scan to it


class _Entry(NamedTuple):
    """A file in the journal."""

    path: Path
    content: str  # the digest of its scan, if it has one


class Run:
    """`scans` are the rows of scans.csv. A scan is known by its index there."""

    def __init__(self, folder: Path) -> None:
        for name in (FINDINGS, "scans.csv", "run.json"):
            if not (folder / name).is_file():
                raise LungdetError(f"{folder} has no {name}. Give the --output_dir of a finished detect or follow_up.")
        self.folder, self.about = folder, read_json(folder / "run.json")
        self.scans = _rows(folder / "scans.csv", ["scan_id", "path", "status"], ["error", "warnings", "patient", "day"])
        self._indices = {scan["scan_id"]: index for index, scan in enumerate(self.scans)}
        self.visits: dict[str, Cells] = {}
        self.growth: dict[str, list[Cells]] = defaultdict(list)
        if "growth_sha256" in self.about:  # a visits.csv in the folder of `detect` is the user's own
            visits = _rows(folder / VISITS, ["scan_id", "patient", "visit"], ["lung_rads", "reason"])
            self.visits = {row["scan_id"]: row for row in visits}
            shown = ["coordX", "coordY", "coordZ", "volume_change_percent", "doubling_days", "note"]
            for row in _rows(folder / GROWTH, ["scan_id", "nodule", "change"], shown):
                self.growth[row["scan_id"]].append(row)

    def is_usable(self, index: int) -> bool:
        """False for a degenerate or failed scan."""
        return self.scans[index]["status"] in ("ok", "recovered")

    def journal_entry(self, index: int) -> dict[str, Any]:
        """The scan's latest. Empty if the journal is gone or damaged: only the outlines are lost with it."""
        for entry in self._entries.get(self.scans[index]["scan_id"], ()):
            with suppress(OSError, ValueError):
                return json.loads(entry.path.read_text())
        return {}

    def content(self, scan_id: str) -> str:
        """The digest of the scan that was searched. Empty under pseudonyms: other content gets another pseudonym."""
        return next((entry.content for entry in self._entries.get(scan_id, ())), "")

    def earlier(self, index: int) -> Earlier | None:
        """The latest earlier visit that `follow_up` has registered with this one."""
        visit = self.visits.get(self.scans[index]["scan_id"])
        if not visit or not visit["visit"]:
            return None
        own = [row["scan_id"] for row in self.visits.values() if row["patient"] == visit["patient"]]
        journal = StepJournal(self.folder / "journal" / FOLLOW_UP, resume=True)
        for scan_id in reversed(own[: own.index(visit["scan_id"])]):
            for first in self._entries.get(scan_id, ()):
                for second in self._entries.get(visit["scan_id"], ()):
                    found = journal.load("registration", [first.path.stem, second.path.stem], Registration.restored)
                    if found and found.is_trusted and scan_id in self._indices:
                        return Earlier(self._indices[scan_id], found.inverted())
        return None

    @cached_property
    def _entries(self) -> dict[str, list[_Entry]]:
        """Each scan's files in the journal, latest first."""
        entries = defaultdict(list)
        for path in sorted((self.folder / "journal").glob("*.json"), key=lambda one: -one.stat().st_mtime_ns):
            with suppress(OSError, ValueError), path.open("rb") as stream:
                head = stream.read(_HEAD_BYTES)
                scan_id, content = _SCAN_ID.search(head), _CONTENT.search(head)
                if scan_id:
                    entries[json.loads(scan_id[1])].append(_Entry(path, content[1].decode() if content else ""))
        return entries


def _rows(path: Path, required: Sequence[str], optional: Sequence[str]) -> list[Cells]:
    table = read_table(path, required, optional=optional)
    return [{name: from_text(table.cell(name, row)) for name in (*required, *optional)} for row in range(len(table))]
