"""Saves each scan's result as soon as it is known, so that an interrupted run can resume."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from lungdet.files import write_json
from lungdet.records import Event, Findings, Result, Source

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Journal:
    """One JSON file per scan. Its name is a hash of the scan, weights and settings, so a stale entry never matches."""

    folder: Path

    def save(self, name: str, result: Result) -> None:
        findings = {field: values.tolist() for field, values in vars(result.findings).items()}
        entry = {"scan_id": result.source.scan_id, "findings": findings, "events": list(map(asdict, result.events))}
        write_json(self.folder / f"{name}.json", {"format_version": FORMAT_VERSION, **entry})

    def load(self, name: str, source: Source) -> Result | None:
        try:
            entry = json.loads((self.folder / f"{name}.json").read_text())
            return Result(source, Findings.of(**entry["findings"]), tuple(Event(**event) for event in entry["events"]))
        except (OSError, ValueError, KeyError, TypeError):  # absent or damaged: the scan is run again
            return None
