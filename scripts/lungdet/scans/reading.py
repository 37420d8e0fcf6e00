"""Reading a scan of any format into checked Hounsfield units."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from lungdet.errors import LungdetError
from lungdet.records import Scan, ScanProfile, Source
from lungdet.scans.discovery import find_scans, without_unreadable_files
from lungdet.scans.file_kinds import explain
from lungdet.scans.formats import Image, data_files, format_suffix, open_volume
from lungdet.scans.grid import checked_grid, require_body_size
from lungdet.scans.hounsfield import clean, rescale
from lungdet.scans.plausibility import Assessment, check_plausibility
from lungdet.scans.plausibility.profile import check_against_profile
from lungdet.scans.series import open_series
from lungdet.scans.storage import access_error, archive_of, is_folder


def read_scan(source: Source, profile: ScanProfile | None = None) -> Scan:
    """Raises LungdetError for whatever is unreadable or cannot be CT. Without a `profile` it must be a human chest."""
    try:
        return _checked(open_scan(source), str(source.path), profile)
    except MemoryError as error:
        raise LungdetError(f"{source.path} does not fit in memory. Free some, or crop it to the chest.") from error
    except OSError as error:
        raise access_error(source.path, error) from error


def checked_scan(hu: ArrayLike, affine: ArrayLike, name: str, profile: ScanProfile | None = None) -> Scan:
    """Check and repair a copy of an array as `read_scan` does a file. `affine` takes (i, j, k) to LPS mm."""
    values = np.asarray(hu)
    if values.dtype.kind not in "iufb":
        raise LungdetError(f"{name} holds values of type {values.dtype}. Give an array of Hounsfield units.")
    grid = checked_grid(values.shape, np.asarray(affine), name)
    return _checked(Image(grid, lambda: rescale(values.reshape(grid.shape))), name, profile)


def open_scan(source: Source) -> Image:
    """Read the headers only."""
    source = _located(source)
    if source.files:
        return open_series(source)
    if format_suffix(source.path.name):
        return open_volume(source.path)
    raise explain(source.path)


def stored_files(source: Source) -> list[Path]:
    """Every file that holds a part of the scan. For files in a zip archive, the archive comes last."""
    with suppress(LungdetError):  # reading the scan will say why
        source = _located(source)
    files = list(source.files) or [source.path, *data_files(source.path)]
    return list(dict.fromkeys([*files, *filter(None, map(archive_of, files))]))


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
    hu, events = clean(image.read(), name, needs_air=profile is None)
    if profile is None:
        found = check_plausibility(hu, image.grid, image.slice_thickness, name)
    else:
        found = Assessment(check_against_profile(hu, image.grid, profile, name), None)
    return Scan(hu, image.grid.affine, (*image.events, *image.read_events, *events, *found.events), found.lung_points)
