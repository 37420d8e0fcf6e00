"""The key that gives each scan a pseudonym, in place of an id and a path that can hold a patient's name."""

import itertools
import json
import os
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from filelock import FileLock

from lungdet.errors import LungdetError, WriteError
from lungdet.files import write_json
from lungdet.records import Source
from lungdet.scans.dicom import read_header
from lungdet.scans.discovery import plain_id
from lungdet.scans.reading import content_digest, open_scan
from lungdet.scans.storage import exists

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Row:
    """One scan in the key."""

    pseudonym: str
    scan_id: str
    path: str  # absolute, with its links as the user sees them
    series: str | None = None  # tells the scans of one DICOM folder apart. Format 1 has only the id for that
    content: str | None = None  # recognises the scan after a move, and another in its place. None for a broken one
    patient: str | None = None  # the pseudonym of its patient


class Key:
    """The key file `path`. No row is ever removed, and runs may share it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._editing():
            pass  # a new key gets its id

    def hide(self, sources: Sequence[Source]) -> list[Source]:
        """Each scan under its pseudonym. Those that the key lacks are added."""
        real = {source.scan_id: source for source in sources if source.original is None}
        with self._editing():
            known = self._find(list(real.values()))
            taken = {row.pseudonym for row in self.rows} | real.keys()  # a name in a review must mean one scan
            names = (f"scan-{number:05d}" for number in itertools.count(1))
            unused = (name for name in names if name not in taken)
            hidden = {}
            for scan_id, source in real.items():
                if scan_id in known:
                    index = known[scan_id][0]
                else:
                    index = len(self.rows)
                    self.rows.append(_row(source, next(unused)))
                hidden[scan_id] = _hidden(source, self._update(index, source))
        return [source if source.original else hidden[source.scan_id] for source in sources]

    def _update(self, index: int, source: Source) -> Row:
        """Record the patient of a row's scan, and the scan's new place if it has moved."""
        row = self.rows[index]
        if row.content is None or _has_left(row):
            row = _row(source, row.pseudonym)
        identity = source.group if source.patient else row.pseudonym  # an unknown patient has only this scan
        patient = self.patients.setdefault(identity, f"patient-k{len(self.patients) + 1:05d}")
        self.rows[index] = replace(row, patient=patient)
        return self.rows[index]

    def scans_by_pseudonym(self, sources: Sequence[Source]) -> dict[str, Source]:
        """For labels that name scans by their pseudonyms. A scan that the key lacks has none."""
        known = self._find(sources)
        return {self.rows[index].pseudonym: source for source in sources for index in known.get(source.scan_id, ())}

    def pseudonyms_by_id(self) -> dict[str, str]:
        """Where the scans are not at hand. An id that several scans have had gets none."""
        counts = Counter(row.scan_id for row in self.rows)
        return {row.scan_id: row.pseudonym for row in self.rows if counts[row.scan_id] == 1}

    def _find(self, sources: Sequence[Source]) -> dict[str, list[int]]:
        """By scan id, the indices of each scan's rows. Format 1 may have several for one."""
        found: dict[str, list[int]] = {}
        free = set(range(len(self.rows)))
        wanted_rows = [_row(source, "") for source in sources]

        def match(key_of: Callable[[Row], Hashable], fits: Callable[[Row, Row], bool]) -> None:
            """Give each scan without a row the free rows that have its key and fit it."""
            by_key = defaultdict(list)
            for index in sorted(free):
                by_key[key_of(self.rows[index])].append(index)
            for wanted in wanted_rows:
                if wanted.scan_id in found:
                    continue
                indices = [i for i in by_key[key_of(wanted)] if i in free and fits(self.rows[i], wanted)]
                if indices:
                    path = self.rows[indices[0]].path  # copies have equal content, and each has its own row
                    found[wanted.scan_id] = [i for i in indices if self.rows[i].path == path]
                    free.difference_update(found[wanted.scan_id])

        match(lambda row: row.path, _is_same_scan)
        match(lambda row: os.path.realpath(row.path), _is_same_scan)
        match(lambda row: row.content, _has_moved)
        return found

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """Lock and read the file, and write it afterwards if anything has changed."""
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                before = self._read()
                yield
                scans = [asdict(row) for row in self.rows]
                content = {"format_version": FORMAT_VERSION, "id": self.id, "scans": scans, "patients": self.patients}
                if content != before:
                    write_json(self.path, content, private=True)
        except OSError as error:
            raise WriteError(f"The key {self.path} cannot be written ({error.strerror}). Choose another.") from error

    def _read(self) -> object:
        try:
            content = json.loads(self.path.read_bytes()) if self.path.exists() else {"scans": []}
            if content.get("format_version", 1) > FORMAT_VERSION:
                raise LungdetError(f"The key {self.path} is newer than this lungdet. Upgrade it.")
            self.id: str = content.get("id") or secrets.token_hex(8)
            self.patients: dict[str, str] = dict(content.get("patients", {}))  # pseudonyms, by `Source.group`
            self.rows = [Row(**row) for row in content["scans"]]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise LungdetError(
                f"{self.path} is not a pseudonym key file. Name a new file, or one that lungdet wrote."
            ) from error
        return content


def _hidden(source: Source, row: Row) -> Source:
    info = replace(source.info, patient=row.patient, date=None)
    return Source(row.pseudonym, Path(row.pseudonym), patient=source.patient, original=source, info=info)


def _row(source: Source, pseudonym: str) -> Row:
    series = read_header(source.files[0]).series if source.files else ""
    if number := getattr(source, "number", 0):
        series += f"_acq{number}"
    content = content_digest(source) if series or _opens(source) else None
    return Row(pseudonym, source.scan_id, os.path.abspath(source.path), series, content)  # noqa: PTH100 (keeps links)


def _opens(source: Source) -> bool:
    try:
        open_scan(source)
    except (LungdetError, OSError):
        return False
    return True


def _is_same_scan(row: Row, wanted: Row) -> bool:
    """For equal paths. Another patient's file may have been given the name, and must not get the pseudonym."""
    if row.series is None:  # a key of format 1
        return not wanted.series or plain_id(row.scan_id) in (wanted.series, plain_id(wanted.scan_id))
    if row.series or wanted.series:
        return row.series == wanted.series
    return row.content is None or wanted.content is None or row.content == wanted.content


def _has_moved(row: Row, wanted: Row) -> bool:
    """For equal content. A copy counts too if it has kept the names of its file and its folder."""
    is_named_alike = Path(row.path).parts[-2:] == Path(wanted.path).parts[-2:]
    return row.content is not None and (is_named_alike or _has_left(row))


def _has_left(row: Row) -> bool:
    """Whether its path is empty now, or holds another scan."""
    path = Path(row.path)
    try:
        if not exists(path):
            return True
    except LungdetError:  # in a damaged archive
        return False
    return not row.series and content_digest(Source(row.scan_id, path)) != row.content
