"""Opening a scan of any format, and finding its files."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from lungdet.errors import LungdetError, describe
from lungdet.records import Event, Source
from lungdet.scans.absent import AbsentScan
from lungdet.scans.discovery import find_scans, without_unreadable_files
from lungdet.scans.file_kinds import explain
from lungdet.scans.formats import data_files, format_suffix, open_volume
from lungdet.scans.image import Image
from lungdet.scans.redaction import without_paths
from lungdet.scans.series import open_series
from lungdet.scans.storage import archive_of, file_size, is_folder, open_file

_HEAD_BYTES, _MIDDLE_BYTES = 2**12, 2**18


def open_scan(source: Source) -> Image:
    """Read the headers only."""
    if source.original:
        with hiding_names(source):
            image = open_scan(source.original)
        return replace(image, events=without_names(image.events, source))
    if isinstance(source, AbsentScan):
        raise source.error
    source = _located(source)
    if source.files:
        return open_series(source)
    if format_suffix(source.path.name):
        return open_volume(source.path)
    raise explain(source.path)


def stored_files(source: Source) -> list[Path]:
    """Every file that holds a part of the scan. For files in a zip archive, the archive comes last."""
    source = source.real
    with suppress(LungdetError):  # reading the scan will say why
        source = _located(source)
    files = list(source.files) or [source.path, *data_files(source.path)]
    return list(dict.fromkeys([*files, *filter(None, map(archive_of, files))]))


def content_digest(source: Source) -> str | None:
    """Recognises a scan wherever it lies and whatever it is called, by a sample of its bytes. None if it has none."""
    files = [file for file in stored_files(source) if archive_of(file) != file]
    try:
        file = files[len(files) // 2]  # a slice, or a header's data file
        size = file_size(file)
        with open_file(file) as stream:
            sample = stream.read(_HEAD_BYTES)
            stream.seek(max(size - _MIDDLE_BYTES, 0) // 2)
            sample += stream.read(_MIDDLE_BYTES)
    except Exception:  # each of zipfile's decompressors has its own type, and reading the scan will name the cause
        return None
    if not size:
        return None
    acquisition = getattr(source.real, "number", 0)  # several may share a file
    return hashlib.sha256(f"{size} {acquisition} ".encode() + sample).hexdigest()[:24]


@contextmanager
def hiding_names(source: Source) -> Iterator[None]:
    """Whatever opens the files of a scan with a pseudonym does so within this: their errors would name them."""
    try:
        yield
    except Exception as error:
        if source.original is None:
            raise
        message = describe(error)
        raise LungdetError(without_paths(message, source.original, source.scan_id, stored_files(source))) from None


def without_names(events: tuple[Event, ...], source: Source) -> tuple[Event, ...]:
    """For a scan with a pseudonym, put that in place of its paths in each message."""
    if source.original is None or not events:
        return events
    files = stored_files(source)
    return tuple(replace(e, message=without_paths(e.message, source.real, source.scan_id, files)) for e in events)


def _located(source: Source) -> Source:
    """Resolve a source that names only a folder, an archive or one slice."""
    if source.files or (format_suffix(source.path.name) and not is_folder(source.path)):
        return source
    found = without_unreadable_files(find_scans(source.path))
    if len(found) > 1:
        raise LungdetError(
            f"{source.path} holds {len(found)} scans, and none was chosen. In a data list, give one as "
            '"series": its SeriesInstanceUID, followed by _acq1 or _acq2 if the series holds two acquisitions.'
        )
    if found[0].path == source.path and not found[0].files:
        return source
    return _located(replace(found[0], scan_id=source.scan_id))
