"""Finding the scans in a file or a tree of folders. Headers are read, voxels are not."""

import hashlib
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.records import Source
from lungdet.scans.dicom import Header, read_header
from lungdet.scans.formats import format_suffix, stem

logger = logging.getLogger(__name__)

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
RAW = (".raw", ".zraw")  # the voxels of a detached header
PASSED_OVER = {"scout": "scout(s)", "report": "DICOM file(s) without slices, such as reports", "stray": "other file(s)"}


@dataclass
class _Series:
    first: Header
    files: list[Path] = field(default_factory=list)
    positions: set[tuple[float, ...]] = field(default_factory=set)
    damaged: bool = False

    @property
    def is_ct_volume(self) -> bool:
        return self.first.modality == "CT" and (len(self.positions) > 2 or self.damaged)

    @property
    def source(self) -> Source:
        path = Path(os.path.commonpath(self.files))
        scan_id = safe_id(self.first.series) or path.name or path.resolve().name
        return Source(scan_id, path, tuple(sorted(self.files)), self.first.patient)


def find_scans(path: Path) -> list[Source]:
    """Every scan at or under `path`, broken ones too, in the order of their paths. One slice stands for its series."""
    if not os.path.lexists(path):
        raise LungdetError(f"{path} does not exist. Give a scan, a DICOM folder or a folder of either.")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where it may not look)
        sources = _search(path)
    elif format_suffix(path.name) or (header := read_header(path)).kind != "slices":
        sources = [Source(stem(path.name), path)]
    elif len(header.frames) > 1:
        sources = [_Series(header, [path]).source]
    else:
        siblings = _files_in(path.parent)
        sources = [s.source for s in _series_in(siblings) if path in s.files] or [_Series(header, [path]).source]
    if not sources:
        raise LungdetError(f"{path} holds no scan. Give NIfTI, MetaImage or NRRD files, or DICOM series, unpacked.")
    return with_unique_ids(sorted(sources, key=lambda source: (source.path, source.scan_id)))


def safe_id(text: str) -> str:
    """An id that can name a file."""
    return re.sub(r"[/\\\x00-\x1f]", "_", text)[:200]


def plain_id(scan_id: str) -> str:
    """An id without the suffix that `with_unique_ids` may have given it."""
    return re.sub(r"~[0-9a-f]{8}$", "", scan_id)


def with_unique_ids(sources: Sequence[Source]) -> list[Source]:
    """Give different scans that share an id a suffix each, from where they lie relative to one another."""

    def place(source: Source) -> Path:
        return Path(os.path.abspath(source.files[0] if source.files else source.path))  # noqa: PTH100 (keeps links)

    places = defaultdict(set)
    for source in sources:
        places[source.scan_id.casefold()].add(place(source))  # ids name files, and some disks ignore case
    roots = {key: os.path.commonpath(list(paths)) for key, paths in places.items() if len(paths) > 1}
    unique = []
    for source in sources:
        if root := roots.get(source.scan_id.casefold()):
            suffix = hashlib.sha256(os.fsencode(place(source).relative_to(root).as_posix())).hexdigest()[:8]
            source = replace(source, scan_id=f"{source.scan_id}~{suffix}")
            logger.warning("%s shares its id with another scan, and is called %s.", source.path, source.scan_id)
        unique.append(source)
    return unique


def walk(root: Path, locked: list[Path] | None = None) -> Iterator[list[Path]]:
    """The files of each folder in a tree. Links are followed once, and hidden names passed over.

    A folder that cannot be listed is an error, unless there is a list `locked` to note it in.
    """
    seen, waiting = set(), [root]
    while waiting:
        folder = waiting.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            waiting += [Path(entry) for entry in reversed(_entries(folder)) if os.path.isdir(entry)]  # noqa: PTH112
        except LungdetError:
            if locked is None or folder == root:
                raise
            locked.append(folder)
        else:
            yield _files_in(folder)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise LungdetError(f"{folder} cannot be listed ({error.strerror}). Allow reading it, or move it.") from error
    return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]


def _files_in(folder: Path) -> list[Path]:
    # A dangling link counts, so that the scan it stood for fails and does not vanish.
    return [Path(e) for e in _entries(folder) if os.path.isfile(e) or not os.path.exists(e)]  # noqa: PTH110, PTH113


def _search(root: Path) -> list[Source]:
    sources: list[Source] = []
    locked: list[Path] = []
    parts: dict[tuple[str, str | None], list[_Series]] = defaultdict(list)
    for files in walk(root, locked):
        sources += [Source(stem(file.name), file) for file in files if format_suffix(file.name)]
        for series in _series_in(files):
            _join(parts[series.first.series, series.first.patient], series)
    sources += [Source(folder.name, folder) for folder in locked]  # each may hold a scan, so each fails as one
    found = [series for group in parts.values() for series in group]
    studies_with_ct = {(s.first.patient, s.first.study) for s in found if s.is_ct_volume}
    for series in found:
        # PET or a bolus-tracking slice is expected beside a CT. On its own it is listed, and fails with its cause.
        if series.is_ct_volume or (series.first.patient, series.first.study) not in studies_with_ct:
            sources.append(series.source)
        else:
            logger.info("Passed over a series in %s that is not a CT volume.", series.source.path)
    return sources


def _join(parts: list[_Series], new: _Series) -> None:
    """A series may be spread over folders. Where positions repeat, the folder holds a copy: a scan of its own."""
    for part in parts:
        if new.first.series and new.first.study == part.first.study and part.positions.isdisjoint(new.positions):
            part.files += new.files
            part.positions |= new.positions
            part.damaged |= new.damaged
            return
    parts.append(new)


def _series_in(files: Sequence[Path]) -> list[_Series]:
    """The series among the files of one folder."""
    headers = [read_header(file) for file in files if not format_suffix(file.name) and file.suffix.lower() not in RAW]
    found: dict[tuple[str, str | None], _Series] = {}
    for header in headers:
        if header.kind == "slices":
            series = found.setdefault((header.series, header.patient), _Series(header))
            series.files.append(header.path)
            series.positions.update(frame.position for frame in header.frames)
    slice_names = {_name_pattern(file) for series in found.values() for file in series.files}
    passed_over: Counter[str] = Counter()
    for header in headers:
        if _is_lost_slice(header, slice_names):
            # Where the file no longer says which series it is from, none in the folder can be trusted to be whole.
            owners = [s for s in found.values() if s.first.series == header.series] or list(found.values())
            for series in owners or [
                found.setdefault(("", None), _Series(Header(header.path, "damaged", modality="CT")))
            ]:
                series.files.append(header.path)
                series.damaged = True
        elif header.kind in PASSED_OVER:
            passed_over[PASSED_OVER[header.kind]] += 1
    for what, count in passed_over.items():
        logger.info("Passed over %d %s in %s.", count, what, files[0].parent)
    return list(found.values())


def _name_pattern(path: Path) -> str:
    return re.sub(r"[0-9a-fA-F]*\d[0-9a-fA-F]*", "0", path.name)


def _is_lost_slice(header: Header, slice_names: set[str]) -> bool:
    """Whether a file is damaged DICOM, or has lost even the mark of DICOM but is named like a slice."""
    if header.kind != "stray":
        return header.kind == "damaged"
    if header.path.suffix.lower() in DICOM_SUFFIXES and not (slice_names and header.path.stat().st_size):
        return True
    return _name_pattern(header.path) in slice_names
