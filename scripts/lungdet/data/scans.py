"""Reading a scan of any format into checked Hounsfield units."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from lungdet.data.discovery import find_scans
from lungdet.data.formats import Image, data_files, format_suffix, open_image
from lungdet.data.grid import THICK_SLICE_MM, checked_grid
from lungdet.data.hounsfield import clean, rescale
from lungdet.data.series import open_series
from lungdet.errors import LungdetError
from lungdet.records import Event, Scan, Source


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
    thickness = max(image.slice_thickness, float(image.grid.spacing.max()))
    if thickness > THICK_SLICE_MM + 0.01:
        message = (
            f"{name} has thick slices ({thickness:.3g} mm), in which small nodules are easily missed. "
            f"Use a reconstruction of {THICK_SLICE_MM:g} mm or less if there is one."
        )
        events.append(Event("thick_slices", message, "ok", {"thickness_mm": round(thickness, 3)}))
    extent_mm = float((image.grid.spacing * image.grid.shape).max())
    if image.grid.spacing.min() <= 0.125 and extent_mm < 60:
        message = f"{name} is only {extent_mm:.0f} mm across. Its spacing may be in centimetres: correct its header."
        events.append(Event("odd_spacing", message, "degenerate"))
    return Scan(hu, image.grid.affine, (*image.events, *events))
