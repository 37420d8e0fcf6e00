"""Reading a scan of any format into checked Hounsfield units."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from lungdet.anatomy.plausibility import Assessment, check_plausibility
from lungdet.anatomy.profile import check_against_profile
from lungdet.errors import LungdetError
from lungdet.records import Scan, ScanProfile, Source
from lungdet.scans.grid import checked_grid, require_body_size
from lungdet.scans.holes import blank_hole_events, fill_holes, padding_holes
from lungdet.scans.hounsfield import clean, rescale
from lungdet.scans.image import Image
from lungdet.scans.reading import hiding_names, open_scan, without_names
from lungdet.scans.storage import access_error


def read_scan(source: Source, profile: ScanProfile | None = None) -> Scan:
    """Raises LungdetError for whatever is unreadable or cannot be CT. Without a `profile` it must be a human chest."""
    with hiding_names(source):
        try:
            scan = _checked(open_scan(source.real), str(source.real.path), profile)
        except MemoryError as error:
            raise LungdetError(f"{source.path} does not fit in memory. Free some, or crop it to the chest.") from error
        except OSError as error:
            raise access_error(source.path, error) from error
    return replace(scan, events=without_names(scan.events, source), info=source.info)


def checked_scan(hu: ArrayLike, affine: ArrayLike, name: str, profile: ScanProfile | None = None) -> Scan:
    """Check and repair a copy of an array as `read_scan` does a file. `affine` takes (i, j, k) to LPS mm."""
    values = np.asarray(hu)
    if values.dtype.kind not in "iufb":
        raise LungdetError(f"{name} holds values of type {values.dtype}. Give an array of Hounsfield units.")
    grid = checked_grid(values.shape, np.asarray(affine), name)
    return _checked(Image(grid, lambda: rescale(values.reshape(grid.shape))), name, profile)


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
    is_crop = any(event.kind == "crop" for event in found.events)
    lungs = None if is_crop else found.lungs  # in a crop, a hole anywhere counts
    if holes:
        events.insert(0, holes.event(image.grid, lungs, name))
    if not any(event.is_error for event in (*events, *found.events)):
        events += blank_hole_events(padded, lungs, name)
    return Scan(hu, image.grid.affine, (*image.events, *image.read_events, *events, *found.events), found.lungs)
