"""What the header of one DICOM file says.

No tag that identifies a patient leaves this module, other than as a hash.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lungdet.records import patient_hash

if TYPE_CHECKING:
    from pydicom import Dataset

CT_STORAGE = ("1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.2.1", "1.2.840.10008.5.1.4.1.1.2.2")
DIRECTORY_STORAGE = "1.2.840.10008.1.3.10"
VOLUME_MODALITIES = ("CT", "MR", "PT")


@dataclass(frozen=True)
class Frame:
    """One slice: a whole file, or a part of a multi-frame one."""

    path: Path
    index: int  # within its file
    number: int | None  # what viewers show: the Instance Number, or the frame's number from 1
    shape: tuple[int, int]  # columns, rows
    position: tuple[float, ...]  # of the first pixel's centre, LPS mm
    orientation: tuple[float, ...]  # the directions in which the column and the row index grow
    spacing: tuple[float, ...]  # between columns, between rows
    thickness: float
    slope: float
    intercept: float


@dataclass(frozen=True)
class Header:
    path: Path
    kind: Literal["slices", "scout", "report", "damaged", "stray"]  # a report is any DICOM file but slices and scouts
    series: str = ""
    study: str = ""
    patient: str | None = None  # a hash
    modality: str = ""
    frames: tuple[Frame, ...] = ()


def read_dataset(path: Path, *, pixels: bool = False) -> "Dataset":
    import pydicom

    return pydicom.dcmread(path, force=True, stop_before_pixels=not pixels)


def read_header(path: Path) -> Header:
    """Tell what any file is. Never raises: what cannot be read is `damaged`."""
    series = ""
    try:
        with path.open("rb") as stream:
            start = stream.read(132)
        if start[128:] != b"DICM" and not (start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\0"):
            return Header(path, "stray")
        dataset = read_dataset(path)
        series = _text(dataset, "SeriesInstanceUID")
        return _describe(path, dataset, series)
    except Exception:  # a damaged header raises almost any type
        return Header(path, "damaged", series)


def _describe(path: Path, dataset: "Dataset", series: str) -> Header:
    storage = _text(dataset.file_meta, "MediaStorageSOPClassUID") or _text(dataset, "SOPClassUID")
    modality = _text(dataset, "Modality").upper() or ("CT" if storage in CT_STORAGE else "")
    image_type = _text(dataset, "ImageType").upper()
    if "LOCALIZER" in image_type:
        return Header(path, "scout", series)
    if storage == DIRECTORY_STORAGE or (storage not in CT_STORAGE and modality not in ("", *VOLUME_MODALITIES)):
        return Header(path, "report", series)
    if "ImagePositionPatient" not in dataset and "PerFrameFunctionalGroupsSequence" not in dataset:
        is_picture = "Rows" in dataset and re.search("SECONDARY|SCREEN|DOSE", image_type)
        return Header(path, "report" if is_picture or (modality and storage not in CT_STORAGE) else "damaged", series)
    patient = _text(dataset, "PatientID")
    return Header(
        path,
        "slices",
        series,
        _text(dataset, "StudyInstanceUID"),
        patient_hash(patient) if patient else None,
        modality or "CT",
        _frames(path, dataset),
    )


def _text(dataset: "Dataset", keyword: str) -> str:
    """A tag's text from its bytes: pydicom's own conversion would log the value of one that breaks the standard."""
    value = dataset.get_item(keyword).value if keyword in dataset else None
    try:
        text = value.decode() if isinstance(value, bytes) else str(value or "")
    except UnicodeDecodeError as error:
        text = error.object.decode("latin-1")
    return text.strip("\0 ")


def _frames(path: Path, dataset: "Dataset") -> tuple[Frame, ...]:
    groups = dataset.get("PerFrameFunctionalGroupsSequence") or [{}]
    shared = (dataset.get("SharedFunctionalGroupsSequence") or [{}])[0]
    if int(dataset.get("NumberOfFrames") or 1) != len(groups):
        raise ValueError("the frames have no positions of their own")
    if "BitsAllocated" not in dataset:
        raise ValueError("the header ends early, perhaps within a number")

    def frame(index: int) -> Frame:
        def numbers(sequence: str, keyword: str, count: int, default: float | None = None) -> Any:
            holders = [*groups[index].get(sequence, ()), *shared.get(sequence, ()), dataset]
            value = next((holder.get(keyword) for holder in holders if holder.get(keyword) is not None), default)
            values = np.array(value, dtype=np.float64).reshape(count)
            if not np.isfinite(values).all():
                raise ValueError(f"{keyword} is missing")
            return tuple(values.tolist()) if count > 1 else values.item()

        orientation = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        if abs(np.linalg.norm(np.cross(orientation[:3], orientation[3:])) - 1) > 0.01:
            raise ValueError("the orientation is not two unit vectors at a right angle")
        instance = _text(dataset, "InstanceNumber")
        return Frame(
            path,
            index,
            index + 1 if len(groups) > 1 else int(instance) if instance.isdecimal() else None,
            (int(dataset.Columns), int(dataset.Rows)),
            numbers("PlanePositionSequence", "ImagePositionPatient", 3),
            orientation,
            numbers("PixelMeasuresSequence", "PixelSpacing", 2)[::-1],
            numbers("PixelMeasuresSequence", "SliceThickness", 1, 0.0),
            numbers("PixelValueTransformationSequence", "RescaleSlope", 1, 1.0),
            numbers("PixelValueTransformationSequence", "RescaleIntercept", 1, 0.0),
        )

    return tuple(frame(index) for index in range(len(groups)))
