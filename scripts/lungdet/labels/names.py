"""Which scan a name in a spreadsheet, or the name of a label file, stands for."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from lungdet.records import Source, patient_hash
from lungdet.scans.discovery import plain_id
from lungdet.scans.formats import stem


class ScanNames:
    """Looks scans up by id, file, folder or PatientID."""

    def __init__(self, sources: Sequence[Source], root: Path) -> None:
        self._root = _key(str(root.absolute()))
        self._by_id: dict[str, list[Source]] = defaultdict(list)
        self._by_path: dict[str, list[Source]] = defaultdict(list)
        self._by_patient: dict[str | None, list[Source]] = defaultdict(list)
        self._files = {source.path.resolve() for source in sources}
        for source in sources:
            for name in {source.scan_id, plain_id(source.scan_id)}:
                self._by_id[_key(name)].append(source)
            for name in set(self._path_names(source)):
                self._by_path[name].append(source)
            self._by_patient[source.patient].append(source)

    def find(self, name: str) -> list[Source]:
        """Every scan that the name could mean: more than one makes it ambiguous."""
        if found := self._by_id.get(_key(name)):
            return found
        by_path = self._by_path.get(self._below_root(name), [])
        return list(dict.fromkeys([*by_path, *self._by_patient.get(patient_hash(name), [])]))

    def holds(self, file: Path) -> bool:
        """Whether a file is one of the scans."""
        return file.resolve() in self._files

    def _below_root(self, path: str) -> str:
        """A path from the folder that holds the root, so that the root's own name counts as a folder."""
        return _key(path).removeprefix(self._root.rpartition("/")[0] + "/")

    def _path_names(self, source: Source) -> Iterator[str]:
        """Every run of consecutive parts of the scan's path, and a slice's name, bare or from the root."""
        parts = self._below_root(str(source.path.absolute())).split("/")
        for start in range(len(parts)):
            for stop in range(start + 1, len(parts) + 1):
                name = "/".join(parts[start:stop])
                yield from (name, stem(name))
        for file in source.files:
            yield from (_key(file.name), self._below_root(str(file.absolute())).partition("/")[2])


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(name.replace("\\", "/")).replace("\\", "/")).casefold()
