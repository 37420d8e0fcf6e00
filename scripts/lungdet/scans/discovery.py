"""Finding the scans in a file or a tree of folders. Headers are read, voxels are not.

Whatever may be a scan becomes a Source, also if it is broken: reading it then fails with the cause.
"""

import hashlib
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.records import Source
from lungdet.scans.absent import AbsentScan, absent_scans
from lungdet.scans.acquisitions import Acquisition, split_acquisitions
from lungdet.scans.dicom import read_header
from lungdet.scans.folders import siblings, walk
from lungdet.scans.formats import data_files, format_suffix, is_mask_file, stem
from lungdet.scans.grouping import Series, join_parts, sort_files
from lungdet.scans.storage import archive_of, checksum, exists, file_size, is_folder, members

logger = logging.getLogger(__name__)

_DATA_SUFFIX = re.compile(r"\.(z?raw|img)(\.gz)?$", re.IGNORECASE)
_HEADER_SUFFIXES = (".mhd", ".nhdr", ".hdr", ".hdr.gz")


def find_scans(path: Path, skip: Collection[Path] = ()) -> list[Source]:
    """Every scan at or under `path`, broken ones too, in the order of their paths. One slice stands for its series.

    `skip` holds files under `path`, spelled as `walk` gives them, that are known not to be scans.
    """
    if not exists(path):
        raise LungdetError(f"{path} does not exist. Give a scan, a DICOM folder or a folder of either.")
    if is_folder(path) or _is_folder_in_archive(path):
        sources = _search(path, set(skip))
    else:
        sources = _from_file(path)
    if not sources:
        raise LungdetError(
            f"{path} holds no scan. Give NIfTI, MetaImage or NRRD files or DICOM series, in folders or zip archives."
        )
    return with_unique_ids(sorted(sources, key=lambda source: (source.path, source.scan_id)))


def without_unreadable_files(sources: Sequence[Source]) -> list[Source]:
    """For a folder that stands for one scan: leave out the archives and raw files that lie beside the scan."""
    sources = [source for source in sources if not isinstance(source, AbsentScan)] or sources
    scans = [source for source in sources if source.files or format_suffix(source.path.name)]
    if not scans:
        return list(sources)
    for source in sources:
        if source not in scans:
            logger.warning("%s cannot be read as a scan. It was skipped, as its folder holds one.", source.path)
    return scans


def safe_id(text: str) -> str:
    """An id that can name a file."""
    return re.sub(r"[/\\\x00-\x1f]", "_", text)[:200]


def plain_id(scan_id: str) -> str:
    """An id without the suffix that `with_unique_ids` may have given it."""
    return re.sub(r"~[0-9a-f]{8}$", "", scan_id)


def series_uid(scan_id: str) -> str:
    """The SeriesInstanceUID in the id of a DICOM scan, which may be one of several acquisitions."""
    return re.sub(r"(?<=\d)_acq\d+$", "", plain_id(scan_id))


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


def _is_folder_in_archive(path: Path) -> bool:
    archive = archive_of(path)
    if archive is None:
        return False
    try:
        files = members(archive)
    except LungdetError:  # it is then one broken scan
        return False
    return bool(files) and path not in files


def _from_file(path: Path) -> list[Source]:
    if format_suffix(path.name):
        return [Source(stem(path.name), path)]
    header = read_header(path)
    if header.kind != "slices":
        if _DATA_SUFFIX.search(path.name) and (owners := _headers_of(path, siblings(path))):
            return [Source(stem(file.name), file) for file in owners]
        return [Source(path.name, path)]
    found: list[Series] = []
    if len(header.frames) == 1:
        found, _ = sort_files([file for file in siblings(path) if not format_suffix(file.name)], Counter())
    series = next((one for one in join_parts(found) if path in one.files), Series(header, [path], list(header.frames)))
    return [source for source in _sources(series) if path in source.files]


def _headers_of(data: Path, files: Sequence[Path]) -> list[Path]:
    """The headers that are named like a data file."""
    name = _DATA_SUFFIX.sub("", data.name)
    return [file for file in files if file.name.lower().endswith(_HEADER_SUFFIXES) and stem(file.name) == name]


def _search(root: Path, skip: set[Path]) -> list[Source]:
    locked: list[Path] = []
    visited: list[Path] = []
    folders = list(walk(root, locked, archives=True, special=True, visited=visited))
    all_files = [file for listed in folders for file in listed]
    claimed = {os.path.normpath(data) for file in all_files if format_suffix(file.name) for data in data_files(file)}
    sources = [Source(folder.name, folder) for folder in locked]  # each may hold a scan, so each fails as one
    found: list[Series] = []
    skipped: Counter[str] = Counter()
    for listed in folders:
        files = [file for file in listed if file not in skip]
        volumes = [file for file in files if format_suffix(file.name)]
        masks = set(filter(is_mask_file, volumes))
        skipped["mask(s)"] += len(masks)
        sources += [Source(stem(file.name), file) for file in volumes if file not in masks]
        others = [file for file in files if not format_suffix(file.name) and os.path.normpath(file) not in claimed]
        others = [file for file in others if not (_DATA_SUFFIX.search(file.name) and _headers_of(file, volumes))]
        stacks, broken = sort_files(others, skipped, beside_volumes=bool(volumes))
        found += stacks
        # With its suffix, so that it does not share the id of a scan beside it.
        sources += [Source(file.name, file) for file in broken]
    if skipped.total():
        logger.info("Not scans, in %s: %s.", root, "; ".join(f"{n} {what}" for what, n in skipped.items() if n))
    found = join_parts(found)
    studies_with_ct = {series.study for series in found if series.is_ct_volume}
    for series in found:
        # PET, a MIP or a bolus-tracking slice is expected beside a CT. On its own it fails, with its cause.
        if series.is_ct_volume or not (series.study in studies_with_ct or series.is_screenshot):
            sources += _sources(series)
        else:
            what = "a screenshot" if series.first.kind == "picture" else "not a CT volume"
            logger.info("Skipped a series in %s that is %s.", series.folder, series.first.derived or what)
    if sources:
        files = [file for file in all_files if os.path.normpath(file) not in claimed]
        sources += absent_scans(root, visited, files, sources, skip)
    return _without_zipped_copies(sources)


def _sources(series: Series) -> list[Source]:
    """One for each acquisition."""
    path, patient, study = series.folder, series.patient, series.first.study
    scan_id = safe_id(series.first.series) or path.name or path.resolve().name
    is_whole_ct = series.is_ct_volume and not series.damaged and not series.unplaced
    stacks = split_acquisitions(series.frames) if is_whole_ct else []
    if len(stacks) < 2:
        return [Source(scan_id, path, tuple(sorted(series.files)), patient, study)]
    files = [tuple(sorted({frame.path for frame in stack})) for stack in stacks]
    share_files = sum(map(len, files)) > len(series.files)
    sources: list[Source] = []
    for number, (stack, own_files) in enumerate(zip(stacks, files, strict=True), 1):
        frames = tuple((frame.path, frame.index) for frame in stack) if share_files else ()
        name = f"{scan_id}_acq{number}"
        sources.append(
            Acquisition(name, path, own_files, patient, study, number=number, count=len(stacks), frames=frames)
        )
    return sources


def _without_zipped_copies(sources: Sequence[Source]) -> list[Source]:
    """An archive is often kept beside what was unpacked from it."""
    unpacked = defaultdict(list)
    for source in sources:
        if not archive_of(source.path):
            unpacked[source.scan_id].append(source)
    kept = []
    for source in sources:
        copies = (other for other in unpacked[source.scan_id] if _have_same_content(source, other))
        if archive_of(source.path) and (copy := next(copies, None)):
            logger.info("Skipped %s, as %s is the same scan.", source.path, copy.path)
        else:
            kept.append(source)
    return kept


def _have_same_content(first: Source, second: Source) -> bool:
    """By the names and sizes of all their files, and the checksums of the first and the last."""
    ours, theirs = (sorted(s.files or (s.path, *data_files(s.path)), key=lambda f: f.name) for s in (first, second))
    try:
        if [(file.name, file_size(file)) for file in ours] != [(file.name, file_size(file)) for file in theirs]:
            return False
        return all(checksum(ours[end]) == checksum(theirs[end]) for end in {0, len(ours) - 1})
    except (LungdetError, OSError):
        return False
