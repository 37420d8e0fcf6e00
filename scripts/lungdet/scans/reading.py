"""Reading a scan of any format into checked Hounsfield units."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from lungdet.errors import LungdetError
from lungdet.records import Scan, Source
from lungdet.scans.discovery import find_scans
from lungdet.scans.formats import Image, data_files, format_suffix, open_image
from lungdet.scans.grid import checked_grid
from lungdet.scans.hounsfield import clean, rescale
from lungdet.scans.plausibility import check_plausibility
from lungdet.scans.series import open_series


def read_scan(source: Source) -> Scan:
    """Raises LungdetError for whatever is unreadable or cannot be CT."""
    try:
        return _checked(open_scan(source), str(source.path))
    except MemoryError as error:
        raise LungdetError(f"{source.path} does not fit in memory. Free some, or crop it to the chest.") from error
    except OSError as error:
        raise LungdetError(f"{source.path} cannot be read ({error}). Mend that, and run again.") from error


def checked_scan(hu: ArrayLike, affine: ArrayLike, name: str) -> Scan:
    """Check and repair a copy of an array as `read_scan` does a file. `affine` takes (i, j, k) to LPS mm."""
    values = np.asarray(hu)
    if values.dtype.kind not in "iufb":
        raise LungdetError(f"{name} holds values of type {values.dtype}. Give an array of Hounsfield units.")
    grid = checked_grid(values.shape, np.asarray(affine), name)
    return _checked(Image(grid, lambda: rescale(values.reshape(grid.shape))), name)


def open_scan(source: Source) -> Image:
    """Read the headers only."""
    if source.files:
        return open_series(source)
    if format_suffix(source.path.name) and not os.path.isdir(source.path):  # noqa: PTH112
        return open_image(source.path)
    found = find_scans(source.path)
    if len(found) > 1:
        raise LungdetError(
            f"{source.path} holds {len(found)} scans, and none was chosen. "
            'In a data list, give the SeriesInstanceUID of one as "series".'
        )
    if found[0].path == source.path and not found[0].files:
        raise LungdetError(
            f"{source.path} is not NIfTI, MetaImage, NRRD or a readable DICOM slice. Give a scan in one of these."
        )
    return open_scan(replace(found[0], scan_id=source.scan_id))


def stored_files(source: Source) -> list[Path]:
    """Every file that holds a part of the scan."""
    try:
        return list(source.files) or [source.path, *data_files(source.path)]
    except (OSError, ValueError):  # reading the scan will say why
        return [source.path]


def _checked(image: Image, name: str) -> Scan:
    hu, events = clean(image.read(), name)
    events += check_plausibility(hu, image.grid, image.slice_thickness, name)
    return Scan(hu, image.grid.affine, (*image.events, *events))
