"""Reading a scan of any format into checked Hounsfield units."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from lungdet.errors import LungdetError, root_cause
from lungdet.records import Event, Scan, ScanProfile, Source
from lungdet.scans.absent import AbsentScan
from lungdet.scans.discovery import find_scans, without_unreadable_files
from lungdet.scans.file_kinds import explain
from lungdet.scans.formats import Image, data_files, format_suffix, open_volume
from lungdet.scans.grid import checked_grid, require_body_size
from lungdet.scans.holes import blank_hole_events, fill_holes, padding_holes
from lungdet.scans.hounsfield import clean, rescale
from lungdet.scans.plausibility import Assessment, check_plausibility
from lungdet.scans.plausibility.profile import check_against_profile
from lungdet.scans.redaction import without_paths
from lungdet.scans.series import open_series
from lungdet.scans.storage import access_error, archive_of, file_size, is_folder, open_file

_HEAD_BYTES, _MIDDLE_BYTES = 2**12, 2**18


def read_scan(source: Source, profile: ScanProfile | None = None) -> Scan:
    """Raises LungdetError for whatever is unreadable or cannot be CT. Without a `profile` it must be a human chest."""
    with hiding_names(source):
        try:
            scan = _checked(open_scan(source.real), str(source.real.path), profile)
        except MemoryError as error:
            raise LungdetError(f"{source.path} does not fit in memory. Free some, or crop it to the chest.") from error
        except OSError as error:
            raise access_error(source.path, error) from error
    return replace(scan, events=_without_names(scan.events, source))


def checked_scan(hu: ArrayLike, affine: ArrayLike, name: str, profile: ScanProfile | None = None) -> Scan:
    """Check and repair a copy of an array as `read_scan` does a file. `affine` takes (i, j, k) to LPS mm."""
    values = np.asarray(hu)
    if values.dtype.kind not in "iufb":
        raise LungdetError(f"{name} holds values of type {values.dtype}. Give an array of Hounsfield units.")
    grid = checked_grid(values.shape, np.asarray(affine), name)
    return _checked(Image(grid, lambda: rescale(values.reshape(grid.shape))), name, profile)


def open_scan(source: Source) -> Image:
    """Read the headers only."""
    if source.original:
        with hiding_names(source):
            image = open_scan(source.original)
        return replace(image, events=_without_names(image.events, source))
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
    acquisition = getattr(source.real, "number", 0)  # several may share a file
    return hashlib.sha256(f"{size} {acquisition} ".encode() + sample).hexdigest()[:24] if size else None


@contextmanager
def hiding_names(source: Source) -> Iterator[None]:
    """Whatever opens the files of a scan with a pseudonym does so within this: their errors would name them."""
    try:
        yield
    except Exception as error:
        if source.original is None:
            raise
        cause = root_cause(error)
        message = str(cause) if isinstance(cause, LungdetError) else f"{type(cause).__name__}: {cause}"
        raise LungdetError(without_paths(message, source.original, source.scan_id, stored_files(source))) from None


def _without_names(events: tuple[Event, ...], source: Source) -> tuple[Event, ...]:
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


def _checked(image: Image, name: str, profile: ScanProfile | None) -> Scan:
    require_body_size(image.grid, name)
    hu = image.read()
    holes = fill_holes(hu, name)
    padded = padding_holes(hu, image.grid)
    hu, events = clean(hu, name, needs_air=profile is None)
    if profile is None:
        found = check_plausibility(hu, image.grid, image.slice_thickness, name)
    else:
        found = Assessment(check_against_profile(hu, image.grid, profile, name), None)
    is_crop = any(event.kind == "crop" for event in found.events)  # its lungs are not found reliably
    lung_points = None if is_crop else found.lung_points
    if holes:
        events.insert(0, holes.event(image.grid, lung_points, name))
    if not any(event.is_error for event in (*events, *found.events)):
        events += blank_hole_events(padded, lung_points, name)
    return Scan(hu, image.grid.affine, (*image.events, *image.read_events, *events, *found.events), found.lung_points)
