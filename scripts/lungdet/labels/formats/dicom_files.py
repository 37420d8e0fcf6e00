"""What the DICOM label formats share: safe reading, the series that a file refers to, and pixel positions."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lungdet.errors import LungdetError
from lungdet.geometry import transform_points
from lungdet.labels.common import DrawnOn
from lungdet.labels.text import opening, require_small
from lungdet.records import Source
from lungdet.scans.dicom import Frame
from lungdet.scans.series import read_frames
from lungdet.scans.storage import as_utf8

if TYPE_CHECKING:
    from pydicom import Dataset

LARGEST_MB = 2000  # a SEG of a whole chest with many segments
UNDEFINED_LENGTH = 0xFFFFFFFF
UID = r"\d+(\.\d+){3,}"
_SERIES_REFERENCES = (
    ("ReferencedSeriesSequence",),
    ("ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"),
    ("CurrentRequestedProcedureEvidenceSequence", "ReferencedSeriesSequence"),
    ("PertinentOtherEvidenceSequence", "ReferencedSeriesSequence"),
    ("StudiesContainingOtherReferencedInstancesSequence", "ReferencedSeriesSequence"),
)


@contextmanager
def reading(path: Path, what: str, *, pixels: bool = False, tags: list[str] | None = None) -> Iterator["Dataset"]:
    """A file's dataset. pydicom parses it as it is used, so errors are named until the block ends."""
    import pydicom

    require_small(path, LARGEST_MB)
    # The library quotes a tag that breaks the standard in its warnings, and that may be a patient's name.
    with opening(path) as stream, warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
        try:
            dataset = pydicom.dcmread(stream, force=True, stop_before_pixels=not pixels, specific_tags=tags)  # type: ignore[arg-type]
            if any(map(_is_cut_short, dataset.elements())):
                raise EOFError
            yield dataset
        except (LungdetError, MemoryError, PermissionError):
            raise
        except Exception as error:  # a damaged file raises almost any type
            raise LungdetError(
                f"{path} is {what} that is damaged or incomplete ({type(error).__name__}). Copy or export it again."
            ) from error


def _is_cut_short(element: Any) -> bool:
    """pydicom takes what there is of a value. The rest of a report would then say that there is no finding."""
    return bool(element.is_raw and element.length != UNDEFINED_LENGTH and len(element.value or b"") < element.length)


def items(dataset: Any, *sequences: str) -> list[Any]:
    """The items at the end of a path of nested sequences."""
    found = [dataset]
    for keyword in sequences:
        found = [item for parent in found for item in parent.get(keyword) or ()]
    return found


REFERENCE_TAGS = ["PatientID", "StudyInstanceUID", "FrameOfReferenceUID", *(path[0] for path in _SERIES_REFERENCES)]


def name_in(item: Any, keyword: str) -> str:
    """A tag's text, or nothing."""
    return as_utf8(str(item.get(keyword) or ""), "latin-1").strip()


def references(dataset: "Dataset", path: Path) -> dict[str, Any]:
    """The fields of `Labels` that say which scan a DICOM file is about. It needs the `REFERENCE_TAGS`."""
    # A report lists a prior study last, and that is not what it is about.
    series = next(filter(None, (items(dataset, *sequences) for sequences in _SERIES_REFERENCES)), [])
    uids = dict.fromkeys(name_in(item, "SeriesInstanceUID") for item in series)
    holders = (dataset, *items(dataset, "ReferencedFrameOfReferenceSequence"))
    spaces = {name_in(holder, "FrameOfReferenceUID") for holder in holders}
    spaces |= {name_in(shape, "ReferencedFrameOfReferenceUID") for shape in _shapes(dataset)}
    images, listed = (cache(partial(_referenced_images, path, parts)) for parts in (_drawings, _all_items))
    drawn_on = DrawnOn(name_in(dataset, "StudyInstanceUID"), frozenset(spaces - {""}), images, listed)
    return {"series": tuple(filter(None, uids)), "patient": name_in(dataset, "PatientID"), "drawn_on": drawn_on}


def _referenced_images(path: Path, parts: Callable[[Any], Iterable[Any]]) -> set[tuple[str, int | None]]:
    with reading(path, "a DICOM file") as dataset:
        return {image_of(item) for item in parts(dataset) if "ReferencedSOPInstanceUID" in item}


def _shapes(dataset: Any) -> list[Any]:
    return [item for part in items(dataset, "ContentSequence") for item in _all_items(part) if "GraphicData" in item]


def _drawings(dataset: Any) -> Iterator[Any]:
    """All items of a SEG's frames, an RTSTRUCT's contours and a report's shapes."""
    for part in (*items(dataset, "PerFrameFunctionalGroupsSequence"), *items(dataset, "ROIContourSequence")):
        yield from _all_items(part)
    for shape in _shapes(dataset):
        yield from _all_items(shape)


def _all_items(dataset: Any) -> Iterator[Any]:
    """Unlike `iterall`, it converts only the sequences, and so not a contour's many numbers."""
    from pydicom.datadict import keyword_for_tag

    yield dataset
    for keyword in map(keyword_for_tag, dataset.keys()):
        if keyword.endswith("Sequence"):
            for item in items(dataset, keyword):
                yield from _all_items(item)


def image_of(reference: Any) -> tuple[str, int | None]:
    """The SOPInstanceUID that an item refers to, and the index of its first frame if it gives one."""
    numbers = np.ravel(reference.get("ReferencedFrameNumber") or [])
    return name_in(reference, "ReferencedSOPInstanceUID"), int(numbers[0]) - 1 if len(numbers) else None


def frames_by_uid(source: Source) -> dict[tuple[str, int], Frame]:
    """A series' slices by their SOPInstanceUID and their index in that file. Empty for a converted scan.

    A UID that is missing, or that slices at different places share, names none.
    """
    found = defaultdict(list)
    for frame in read_frames(source):
        found[frame.uid, frame.index].append(frame)
    return {key: own[0] for key, own in found.items() if key[0] and len({frame.position for frame in own}) == 1}


def find_frame(frames: dict[tuple[str, int], Frame], path: Path, uid: str, index: int | None = None) -> Frame:
    """The slice that the label file at `path` refers to."""
    if (uid, index or 0) not in frames:
        raise LungdetError(
            f"{path} refers to a slice that its scan does not have, or whose UID several slices share. "
            "Give the original DICOM series."
        )
    return frames[uid, index or 0]


def plane_affine(position: Any, orientation: Any, spacing: Any) -> np.ndarray:
    """From column, row and slice to LPS mm. `spacing` is in that order too."""
    axes = np.reshape(np.array(orientation, np.float64), (2, 3))
    affine = np.eye(4)
    affine[:3, :3] = np.vstack([axes, np.cross(*axes)]).T * spacing
    affine[:3, 3] = position
    return affine


def place_pixels(pixels: np.ndarray, frame: Frame) -> np.ndarray:
    """(N, 2) columns and rows, with 0 at the first pixel's centre, as (N, 3) points in LPS mm."""
    affine = plane_affine(frame.position, frame.orientation, (*frame.spacing, 1))
    return transform_points(np.pad(pixels, ((0, 0), (0, 1))), affine)
