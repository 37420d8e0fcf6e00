"""Replacing scan ids and paths, which can hold patients' names."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from lungdet.errors import LungdetError
from lungdet.files import write_json
from lungdet.records import Event, Result, Source
from lungdet.scans.reading import stored_files

FORMAT_VERSION = 1


class Pseudonyms:
    """The key in `path` only ever grows, so a scan keeps its pseudonym from run to run."""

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
                f"{path} is not a key of pseudonyms. Name a new file, or one that lungdet wrote."
            ) from error
        taken = set(self.names.values())
        unused = (name for n in range(1, len(rows) + len(sources) + 1) if (name := f"scan-{n:05d}") not in taken)
        for source in sources:
            if _identity(source) not in self.names:
                self.names[_identity(source)] = next(unused)
        rows = [{"pseudonym": name, "scan_id": scan_id, "path": path} for (scan_id, path), name in self.names.items()]
        write_json(path, {"format_version": FORMAT_VERSION, "scans": rows})

    def source(self, source: Source) -> Source:
        name = self.names[_identity(source)]
        # The leakage check needs the identities that came from the real id and path.
        hashes = [source.patient_hashes[0], source.group, *sorted(source.identities)]
        return Source(name, Path(name), patient="+".join(hashes))

    def result(self, result: Result) -> Result:
        source, hidden = result.source, self.source(result.source)
        paths = [source.path, *stored_files(source)]
        secrets = {source.scan_id, *(text for path in paths for text in (str(path), str(path.resolve()), path.name))}
        # Messages also name the scan's neighbours. As a name may hold spaces, the rest of the clause goes too.
        beside = [rf"{re.escape(str(source.path.parent))}/.*?(?=[.,:] |$)"] if source.path.parent != Path() else []
        whole = [re.escape(text) for text in sorted(filter(None, secrets), key=len, reverse=True)]
        pattern = re.compile(rf"(?<!\w)({'|'.join([*whole, *beside])})(?!\w)")

        def hide(event: Event) -> Event:
            numbers = {name: value for name, value in event.details.items() if not isinstance(value, str)}
            return replace(event, message=pattern.sub(hidden.scan_id, event.message), details=numbers)

        return Result(hidden, result.findings, tuple(map(hide, result.events)))


def _identity(source: Source) -> tuple[str, str]:
    return source.scan_id, str(source.path.resolve())
