"""What the header of one DICOM file says.

No tag that identifies a patient leaves this module, other than as a hash.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lungdet.errors import LungdetError
from lungdet.identities import is_placeholder, patient_hash
from lungdet.scans.derived import why_not_hounsfield
from lungdet.scans.dicom_files import (
    START_BYTES,
    STORAGE_CLASS,
    TRANSFER_SYNTAX,
    Prefix,
    is_dicom,
    meta_uid,
    parse,
    read_dataset,
    text,
)
from lungdet.scans.pixels import KNOWN_SYNTAXES, unsupported_syntax
from lungdet.scans.storage import open_file

if TYPE_CHECKING:
    from pydicom import Dataset

__all__ = ["Frame", "Header", "read_dataset", "read_header"]

CT_STORAGE = ("1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.2.1", "1.2.840.10008.5.1.4.1.1.2.2")
# DICOMDIR; presentation states, raw data and segmentations, structured reports, documents, radiotherapy objects.
_NO_SLICES = re.compile(r"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(11|66|88|104|481)(\.\d+)*)")
VOLUME_MODALITIES = ("CT", "MR", "PT")
_CAPTURE_MODALITIES = ("OT", "SC")
_MOST_REMEMBERED = 20_000  # headers, of about 2.5 kB each
_patient_hash = lru_cache(maxsize=1)(patient_hash)

Kind = Literal[
    "slices",
    "scout",
    "report",  # any DICOM file that is no slice, scout or picture: labels, doses, radiographs
    "picture",  # a screenshot or a colour rendering
    "unplaced",  # a whole CT image without its position, orientation or pixel spacing
    "damaged",
    "stray",  # not DICOM, or cannot be opened
]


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
    has_rescale: bool = True  # if not, what is absent of slope and intercept is 1 and 0
    acquisition: tuple[str, ...] = ()  # the tags that tell acquisitions, phases and reconstructions apart
    seconds: float | None = None  # the time of day of its acquisition
    uid: str = ""  # the SOPInstanceUID of its file


@dataclass(frozen=True)
class Header:
    path: Path
    kind: Kind
    series: str = ""
    study: str = ""
    patient: str | None = None  # a hash
    has_placeholder: bool = False  # as its PatientID
    modality: str = ""
    frames: tuple[Frame, ...] = ()
    problem: str = ""  # a message: why it cannot be used as a slice, where more is known than its kind
    derived: str = ""  # what it is, if it is not a slice in HU: "a maximum intensity projection (MIP)"
    is_original: bool = False  # by its Image Type
    frame_count: int = 1
    # What the header claims about its series, to compare with what is there. 0 where it does not say.
    stated_files: int = 0
    stated_gap_mm: float = 0.0
    stated_width_mm: float = 0.0


class _BadTagError(ValueError):
    """A whole header lacks a tag that a slice needs, or holds an impossible value in it."""


# A header is needed to find its scan, to read it, and to number its findings' slices. It is parsed only once.
remembered: dict[Path, tuple[Prefix, Header]] = {}


def read_header(path: Path) -> Header:
    """Tell what any file is. Never raises."""
    header, start = Header(path, "stray"), b""
    try:
        with open_file(path) as stream:
            if not is_dicom(start := stream.read(START_BYTES)):
                return header
            header = Header(path, "damaged")
            if (earlier := remembered.get(path)) and earlier[0].is_unchanged(stream):
                return earlier[1]
            dataset = parse(path, stream, start)
            prefix = Prefix.read(stream, stream.tell() + 4)  # with the pixels' tag, which a cut file lacks
        header = Header(path, "damaged", text(dataset, "SeriesInstanceUID"))
        header = _describe(path, dataset, header.series)
        if len(header.frames) == 1:
            if len(remembered) >= _MOST_REMEMBERED:
                remembered.clear()
            remembered[path] = prefix, header
    except LungdetError as error:
        return replace(header, problem=str(error))
    except Exception:  # a damaged header raises almost any type
        if _NO_SLICES.fullmatch(meta_uid(start, STORAGE_CLASS)):
            return replace(header, kind="report")
    if header.kind == "damaged" and (syntax := meta_uid(start, TRANSFER_SYNTAX)) not in ("", *KNOWN_SYNTAXES):
        return replace(header, problem=str(unsupported_syntax(path, syntax)))
    return header


def _describe(path: Path, dataset: "Dataset", series: str) -> Header:
    storage = text(dataset.file_meta, "MediaStorageSOPClassUID") or text(dataset, "SOPClassUID")
    is_ct_storage = storage in CT_STORAGE
    modality = text(dataset, "Modality").upper() or ("CT" if is_ct_storage else "")
    image_type = text(dataset, "ImageType").upper()
    patient = text(dataset, "PatientID")
    study = text(dataset, "StudyInstanceUID")
    header = Header(path, "slices", series, study, _patient_hash(patient) if patient else None, is_placeholder(patient))
    if "LOCALIZER" in image_type:
        return replace(header, kind="scout")
    is_other_modality = modality not in ("", *VOLUME_MODALITIES, *_CAPTURE_MODALITIES)
    if _NO_SLICES.fullmatch(storage) or (is_other_modality and not is_ct_storage):
        return replace(header, kind="report")
    if not dataset.get("BitsAllocated"):  # the last tag that a slice needs; a cut header may end within a number
        return Header(path, "damaged" if is_ct_storage or not modality else "report", series)

    header = replace(
        header,
        modality=modality or "CT",
        is_original=image_type.startswith("ORIGINAL"),
        frame_count=int(_number(dataset, "NumberOfFrames")) or 1,
    )
    if dataset.get("SamplesPerPixel", 1) != 1:
        return replace(header, kind="picture", problem=f"{path} is a colour picture. Give the original CT slices.")
    try:
        frames, derived = _frames(path, dataset, header.frame_count, image_type)
    except _BadTagError as error:
        is_picture = not is_ct_storage or re.search("SECONDARY|SCREEN|DOSE", image_type)
        problem = f"{path} cannot be read as a slice: {error}. Export the original series again, with all its tags."
        return replace(header, kind="picture" if is_picture else "unplaced", problem=problem)
    return replace(
        header,
        frames=frames,
        derived=derived,
        stated_files=int(_number(dataset, "NumberOfSeriesRelatedInstances") or _number(dataset, "ImagesInAcquisition")),
        stated_gap_mm=abs(_number(dataset, "SpacingBetweenSlices")),
        stated_width_mm=_number(dataset, "ReconstructionDiameter"),
    )


def _frames(path: Path, dataset: "Dataset", count: int, image_type: str) -> tuple[tuple[Frame, ...], str]:
    """The frames of a file, and what they are if not slices in HU."""
    groups = dataset.get("PerFrameFunctionalGroupsSequence") or [{}]
    shared = (dataset.get("SharedFunctionalGroupsSequence") or [{}])[0]
    if count != len(groups):
        raise _BadTagError("its frames have no positions of their own")
    frames, types = [], set()
    for index, group in enumerate(groups):

        def tag(sequence: str, keyword: str, group: Any = group) -> str:
            holders = [*group.get(sequence, ()), *shared.get(sequence, ()), dataset]
            return next(filter(None, (text(holder, keyword) for holder in holders)), "")

        def numbers(sequence: str, keyword: str, length: int) -> tuple[float, ...]:
            if len(values := _parse_numbers(tag(sequence, keyword))) != length:
                raise _BadTagError(f"its {keyword} is absent or not valid")
            return values

        position = numbers("PlanePositionSequence", "ImagePositionPatient", 3)
        orientation = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
        row, column = orientation[:3], orientation[3:]
        cosine = sum(a * b for a, b in zip(row, column, strict=True))
        if max(abs(math.hypot(*row) - 1), abs(math.hypot(*column) - 1)) > 0.01 or abs(cosine) > 0.05:
            raise _BadTagError("its ImageOrientationPatient is not two unit vectors at a right angle")
        spacing = numbers("PixelMeasuresSequence", "PixelSpacing", 2)[::-1]
        if min(spacing) <= 0:
            raise _BadTagError("its PixelSpacing is not positive")
        rescale = "PixelValueTransformationSequence"
        slope, intercept = (
            _parse_numbers(tag(rescale, "RescaleSlope")),
            _parse_numbers(tag(rescale, "RescaleIntercept")),
        )
        slope = slope if any(slope) else ()  # 0 would blank the slice
        instance = text(dataset, "InstanceNumber")
        frame = Frame(
            path,
            index,
            index + 1 if count > 1 else int(instance) if instance.isdecimal() else None,
            (int(dataset.Columns), int(dataset.Rows)),
            position,
            orientation,
            spacing,
            (*_parse_numbers(tag("PixelMeasuresSequence", "SliceThickness")), 0.0)[0],
            (*slope, 1.0)[0],
            (*intercept, 0.0)[0],
            bool(slope and intercept),
            _acquisition(dataset, group, tag("CTReconstructionSequence", "ConvolutionKernel")),
            _seconds(text(dataset, "AcquisitionTime")),
            text(dataset, "SOPInstanceUID"),
        )
        frames.append(frame)
        types.add((f"{image_type} {tag('CTImageFrameTypeSequence', 'FrameType')}", tag(rescale, "RescaleType")))
    return tuple(frames), max(why_not_hounsfield(dataset, *pair) for pair in types)


def _acquisition(dataset: "Dataset", group: Any, kernel: str) -> tuple[str, ...]:
    """The acquisition's number comes last, so that sorting brings the parts of one reconstruction together."""
    content = (group.get("FrameContentSequence") or [{}])[0]
    in_frame = [str(content.get(keyword, "")) for keyword in ("TemporalPositionIndex", "StackID")]
    keywords = ("FrameOfReferenceUID", "KVP", "TemporalPositionIdentifier", "NominalPercentageOfCardiacPhase")
    number = str(content.get("FrameAcquisitionNumber", "")) or text(dataset, "AcquisitionNumber")
    return (kernel, *in_frame, *(text(dataset, keyword) for keyword in keywords), number.zfill(12))


def _parse_numbers(value: str) -> tuple[float, ...]:
    """Empty unless all are finite numbers."""
    try:
        numbers = tuple(map(float, value.split("\\"))) if value else ()
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def _number(dataset: "Dataset", keyword: str) -> float:
    return (*_parse_numbers(text(dataset, keyword)), 0.0)[0]


def _seconds(time: str) -> float | None:
    found = re.fullmatch(r"(\d\d):?(\d\d):?(\d\d(\.\d*)?)", time)
    return int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3]) if found else None
