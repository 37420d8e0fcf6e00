"""Pseudonyms for scan ids and paths, which can contain patients' names."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from lungdet.errors import LungdetError
from lungdet.files import write_json
from lungdet.output.redaction import without_ids, without_paths
from lungdet.records import Event, Result, Source
from lungdet.scans.reading import stored_files

FORMAT_VERSION = 1


class Pseudonyms:
    """Gives each of `sources` a pseudonym. The key file `path` is only added to, so pseudonyms are stable."""

    def __init__(self, path: Path, sources: Sequence[Source]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):  # runs may share a key
            self._extend(path, sources)

    def _extend(self, path: Path, sources: Sequence[Source]) -> None:
        try:
            rows = json.loads(path.read_text())["scans"] if path.exists() else []
            self.names = {(row["scan_id"], row["path"]): row["pseudonym"] for row in rows}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise LungdetError(
                f"{path} is not a pseudonym key file. Name a new file, or one that lungdet wrote."
            ) from error
        taken = set(self.names.values())
        unused = (name for n in range(1, len(rows) + len(sources) + 1) if (name := f"scan-{n:05d}") not in taken)
        for source in sources:
            if _key(source) not in self.names:
                self.names[_key(source)] = next(unused)
        rows = [{"pseudonym": name, "scan_id": scan_id, "path": path} for (scan_id, path), name in self.names.items()]
        write_json(path, {"format_version": FORMAT_VERSION, "scans": rows})

    def source(self, source: Source) -> Source:
        name = self.names[_key(source)]
        # The leakage check needs the identities that came from the real id and path.
        hashes = [source.patient_hashes[0], source.group, *sorted(source.identities)]
        return Source(name, Path(name), patient="+".join(hashes))

    def result(self, result: Result) -> Result:
        """A copy of `result` with the pseudonym in place of every id, path and file name."""
        source, pseudonymous = result.source, self.source(result.source)
        has_text = result.events or any(measurement.note for measurement in result.measurements)
        files = stored_files(source) if has_text else []
        pseudonym = pseudonymous.scan_id

        def redacted(text: str) -> str:
            return without_ids(without_paths(text, source, pseudonym, files), source, pseudonym, files)

        def hide(event: Event) -> Event:
            details = {name: value for name, value in event.details.items() if not _holds_text(value)}
            return replace(event, message=redacted(event.message), details=details)

        measurements = tuple(replace(one, note=one.note and redacted(one.note)) for one in result.measurements)
        return Result(pseudonymous, result.findings, tuple(map(hide, result.events)), measurements)


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_text, value))  # a dictionary's keys are text
    return isinstance(value, str)


def _key(source: Source) -> tuple[str, str]:
    return source.scan_id, os.path.realpath(source.path)
