"""Each scan's result on disk as soon as it is known, so that a cohort can be resumed."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from lungdet.files import write_json
from lungdet.records import Event, Findings, Result, Source

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Journal:
    """An entry's name is a fingerprint of the scan, the weights and the settings: a stale one is never found."""

    folder: Path

    def save(self, name: str, result: Result) -> None:
        findings = {field: values.tolist() for field, values in vars(result.findings).items()}
        entry = {"scan_id": result.source.scan_id, "findings": findings, "events": list(map(asdict, result.events))}
        write_json(self.folder / f"{name}.json", {"format_version": FORMAT_VERSION, **entry})

    def load(self, name: str, source: Source) -> Result | None:
        try:
            entry = json.loads((self.folder / f"{name}.json").read_text())
            return Result(source, Findings.of(**entry["findings"]), tuple(Event(**event) for event in entry["events"]))
        except (OSError, ValueError, KeyError, TypeError):  # not done, or damaged: do it again
            return None
