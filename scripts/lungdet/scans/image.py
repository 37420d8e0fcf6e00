"""An opened scan or mask, and what the readers of the volume formats share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.records import Event
from lungdet.scans.grid import Grid, format_sizes
from lungdet.scans.storage import access_error, file_size, open_file

MAX_PADDING_BYTES = 4096  # some writers pad a file to a whole block
SAMPLE_BYTES = 2**20


@dataclass(frozen=True)
class Image:
    """An opened scan or mask: its header is read and checked, its voxels are not."""

    grid: Grid
    read: Callable[[], np.ndarray]  # (i, j, k), int16 or float32, a new array
    events: tuple[Event, ...] = ()
    slice_thickness: float = 0.0  # mm, where the header gives one beside the spacing
    read_events: list[Event] = field(default_factory=list)  # what only the voxels show; `read` fills it
    fields: Mapping[str, str] = field(default_factory=dict)  # the notes in a MetaImage or NRRD header
    voxel_bytes: int = 0  # of all voxels, uncompressed
    slice_places: np.ndarray | None = None  # of a DICOM series: each slice's index in the grid, which is even
    sample: Callable[[], np.ndarray] | None = None  # the first values of a volume file, read cheaply


@contextmanager
def reading_errors(path: Path) -> Iterator[None]:
    """Turn the dozen types that the libraries raise for a damaged file into a LungdetError."""
    try:
        yield
    except LungdetError:
        raise
    except MemoryError as error:
        raise LungdetError(f"{path} does not fit in memory. Free some, or crop the scan to the chest.") from error
    except PermissionError as error:
        raise access_error(path, error) from error
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1].strip(" -")
        if cause.startswith("Reason:"):  # ITK quotes errno, which is often "Success"
            cause = "its header or data is incomplete"
        raise LungdetError(
            f"{path} cannot be read ({cause}). It may be damaged or cut short: copy or export it again."
        ) from error


def data_size(header: Path, files: Sequence[Path]) -> int:
    """The bytes in a header's data files. Raises unless each is a regular file that can be opened."""
    try:
        for file in files:
            open_file(file).close()
    except LungdetError as error:
        raise LungdetError(f"The voxels of {header} cannot be read: {error}") from error
    return sum(map(file_size, files))


def require_data_size(path: Path, shape: Sequence[int], dtype: np.dtype, found: int, *, exact: bool = True) -> None:
    """Refuse data that is shorter than its header says, or longer by a slice. `exact` is False for a lower bound."""
    expected = math.prod(shape) * dtype.itemsize
    smallest_slice = expected // max(shape)
    if 0 <= found - expected < min(smallest_slice, MAX_PADDING_BYTES + 1):
        return
    remedy = "It is cut short, or the" if found < expected else "The"
    raise LungdetError(
        f"{path} does not match its data: {format_sizes(shape)} voxels of {dtype.name} take {expected:,} bytes, but "
        f"there are {'' if exact else 'at least '}{max(found, 0):,}. {remedy} size or type in the header is wrong: "
        "copy or export the scan again."
    )


def no_orientation(path: Path, assumed: str = "its axes were taken as LPS") -> Event:
    """The warning for a header that lacks its axes or its origin. `assumed` says what was used instead."""
    message = (
        f"{path} does not say how it lies in the patient; {assumed}. Coordinates, left and right may be wrong: "
        "convert it again from DICOM."
    )
    return Event("no_orientation", message)


def no_spacing(path: Path) -> Event:
    """The event for a header without a spacing, which makes the result degenerate."""
    message = (
        f"{path} does not state its voxel spacing, so 1 mm was assumed and sizes cannot be trusted. "
        "Add the spacing to its header, or convert it again from DICOM."
    )
    return Event("no_spacing", message, "degenerate")


def conflicting_geometry(name: object, conflict: str, used: str) -> Event:
    """The warning for two fields that disagree. `used` is a sentence that says which was believed."""
    message = (
        f"The geometry of {name} contradicts itself: {conflict}. {used} Check sizes, left and right in a viewer, "
        "or export the scan again."
    )
    return Event("conflicting_geometry", message)
