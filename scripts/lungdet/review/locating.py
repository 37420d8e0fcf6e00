"""Finding the files of a run's scans: where they were, through the pseudonym key, or where they have moved."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from lungdet.errors import LungdetError
from lungdet.output.folder import PSEUDONYMOUS
from lungdet.records import Source
from lungdet.scans.discovery import find_scans, plain_id
from lungdet.scans.pseudonyms import Key
from lungdet.scans.reading import content_digest

_REMEDY = "If the scans have moved, stop this server and start it again with --input and their new folder."


class Locator:
    """`moved_to` is the key `input`, and `key_file` the key `pseudonyms`."""

    def __init__(self, folder: Path, moved_to: Path | None, key_file: Path | None) -> None:
        self._moved_to = moved_to
        marker = folder / PSEUDONYMOUS
        if marker.exists() and not (key_file and key_file.is_file()):
            raise LungdetError(
                f"{folder} knows its scans only by pseudonyms. Give the key of that run as --pseudonyms."
            )
        if key_file and not marker.exists():
            raise LungdetError(
                f"{folder} holds real names, also in its messages. For a review under pseudonyms, run detect with "
                "--pseudonyms and a new --output_dir."
            )
        key = Key(key_file) if key_file else None
        if key and marker.read_text() not in ("", key.id):
            raise LungdetError(f"The pseudonyms in {folder} are from another key. Give that key as --pseudonyms.")
        self._rows = {row.pseudonym: row for row in key.rows} if key else None

    def source(self, scan_id: str, path: str, entry: Mapping[str, Any]) -> Source:
        """`path` is that in scans.csv, and `entry` the scan's in the journal."""
        if self._rows is None:
            return self._find(scan_id, entry.get("path") or path, entry.get("content"), shown=path)
        if (row := self._rows.get(scan_id)) is None:
            raise LungdetError(f"The key has no {scan_id}. Give the key of this run as --pseudonyms.")
        return Source(scan_id, Path(scan_id), original=self._find(row.scan_id, row.path, row.content, shown=scan_id))

    def _find(self, scan_id: str, path: str, content: str | None, shown: str) -> Source:
        has_namesake = False
        for source in self._candidates(path):
            if plain_id(source.scan_id) == plain_id(scan_id):
                # A name proves nothing, and nor does the UID of a series that was copied in part.
                if content is None or content_digest(source) == content:
                    return source
                has_namesake = True
        if has_namesake:
            raise LungdetError(
                f"{shown} is not the one that was searched, or a part of it is missing. Copy it again, or run detect "
                f"again. {_REMEDY}"
            )
        where = "in the folder of --input" if self._moved_to else "where it was"
        raise LungdetError(f"{shown} is not {where}. {_REMEDY}")

    def _candidates(self, path: str) -> Iterator[Source]:
        """Searching a whole tree of DICOM takes minutes, so the ends of the old path are tried first."""
        places = [Path(path)]
        if self._moved_to:
            parts = PureWindowsPath(path).parts[1:]  # which splits at either slash
            places = [self._moved_to.joinpath(*parts[start:]) for start in range(len(parts))]
        for place in places:
            with suppress(LungdetError):
                yield from find_scans(place)
        yield from self._all_moved

    @cached_property
    def _all_moved(self) -> list[Source]:
        with suppress(LungdetError):
            return find_scans(self._moved_to) if self._moved_to else []
        return []
