"""What the header of one DICOM file says.

No tag that identifies a patient leaves this module, other than as a hash.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

from lungdet.errors import LungdetError
from lungdet.identities import is_placeholder, patient_hash
from lungdet.scans.dicom_files import START_BYTES, STORAGE_CLASS, TRANSFER_SYNTAX, is_dicom, meta_uid, parse, text
from lungdet.scans.dicom_files import read_dataset as read_dataset
from lungdet.scans.pixels import KNOWN_SYNTAXES, unsupported_syntax
from lungdet.scans.storage import open_file

if TYPE_CHECKING:
    from pydicom import Dataset

CT_STORAGE = ("1.2.840.10008.5.1.4.1.1.2", "1.2.840.10008.5.1.4.1.1.2.1", "1.2.840.10008.5.1.4.1.1.2.2")
# DICOMDIR; presentation states, raw data and segmentations, structured reports, documents, radiotherapy objects.
_NO_SLICES = re.compile(r"1\.2\.840\.10008\.(1\.3\.10|5\.1\.4\.1\.1\.(11|66|88|104|481)(\.\d+)*)")
VOLUME_MODALITIES = ("CT", "MR", "PT")
_CAPTURE_MODALITIES = ("OT", "SC")
_MOST_REMEMBERED = 20_000  # headers, of about 2.5 kB each
_patient_hash = lru_cache(maxsize=1)(patient_hash)

# What an image is, and the words for it in an Image Type: the standard's and the vendors'.
_IMAGE_TYPES = {
    "a maximum intensity projection (MIP)": r"(THICK|THIN|SLAB|HD)?MIPS?(THIN)?|MAXIP|MAX IP|MAXIMUM",
    "a minimum intensity projection (MinIP)": r"MINIP|MIN IP|MINIMUM",
    "a rendering or projection": r"VRT|VR|SSD|VOLREN|(VOLUME|SURFACE) RENDER(ING|ED)?|RAYSUM|DRR",
    "a curved reformation": r"CPR|CURVED",
    "a subtraction image": r"SUBTRACTION|SUBTRACTED",
    "a material or parameter map": (
        r"IODINE|MAT (SPECIFIC|FRACTIONAL|VALUE BASED)|EFF ATOMIC NUM|Z ?EFF|ELECTRON DENSITY|PBV|CBV|CBF|MTT|TTP"
    ),
}
# A description is free text, so it counts only for derived images and only with words that have one meaning.
_DESCRIPTION_WORDS = r"MIPS?|MAXIP|MINIP|MAXIMUM INTENSITY|MINIMUM INTENSITY|VRT|IODINE MAP"
_HU_UNITS = ("", "HU", "HUMOD", "US", "UNSPECIFIED")  # many writers, ITK among them, put "US" on ordinary CT
# Each with the functional group in which a multi-frame file has it.
_ACQUISITION_TAGS = (
    ("FrameContentSequence", "FrameOfReferenceUID"),
    ("CTXRayDetailsSequence", "KVP"),
    ("MultienergyCTCharacteristicsSequence", "MonoenergeticEnergyEquivalent"),
    ("FrameContentSequence", "TemporalPositionIdentifier"),
    ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
    ("RespiratorySynchronizationSequence", "NominalPercentageOfRespiratoryPhase"),
)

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
    """What discovery and reading need to know of one file, which need not be DICOM."""

    path: Path
    kind: Kind
    series: str = ""
    study: str = ""
    patient: str | None = None  # a hash
    has_placeholder: bool = False  # as its PatientID
    space: str = ""  # its FrameOfReferenceUID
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
# With it go the length and the hash of its bytes, which show every change to it, unlike a file's times.
remembered: dict[Path, tuple[int, int, Header]] = {}


def read_header(path: Path) -> Header:
    """Tell what any file is. Never raises."""
    header, start = Header(path, "stray"), b""
    try:
        with open_file(path) as stream:
            start = stream.read(START_BYTES)
            if not is_dicom(start):
                return header
            header = Header(path, "damaged")
            length, digest, earlier = remembered.get(path, (0, 0, None))
            if earlier and _hash_start(stream, length) == digest:
                return earlier
            dataset = parse(path, stream, start)
            length = stream.tell() + 4  # with the pixels' tag, which a cut file lacks
            digest = _hash_start(stream, length)
        header = Header(path, "damaged", text(dataset, "SeriesInstanceUID"))
        header = _describe(path, dataset, header.series)
        if len(header.frames) == 1:
            if len(remembered) >= _MOST_REMEMBERED:
                remembered.clear()
            remembered[path] = length, digest, header
    except LungdetError as error:
        return replace(header, problem=str(error))
    except Exception:  # a damaged header raises almost any type
        if _NO_SLICES.fullmatch(meta_uid(start, STORAGE_CLASS)):
            return replace(header, kind="report")
    if header.kind == "damaged" and (syntax := meta_uid(start, TRANSFER_SYNTAX)) not in ("", *KNOWN_SYNTAXES):
        return replace(header, problem=str(unsupported_syntax(path, syntax)))
    return header


def _hash_start(stream: BinaryIO, length: int) -> int:
    stream.seek(0)
    return hash(stream.read(length))


def _describe(path: Path, dataset: "Dataset", series: str) -> Header:
    storage = text(dataset.file_meta, "MediaStorageSOPClassUID") or text(dataset, "SOPClassUID")
    is_ct_storage = storage in CT_STORAGE
    modality = text(dataset, "Modality").upper()
    image_type = text(dataset, "ImageType").upper()
    patient = text(dataset, "PatientID")
    study = text(dataset, "StudyInstanceUID")
    patient_key = _patient_hash(patient) if patient else None
    header = Header(
        path, "slices", series, study, patient_key, is_placeholder(patient), text(dataset, "FrameOfReferenceUID")
    )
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
    instance = text(dataset, "InstanceNumber")
    instance_number = int(instance) if instance.isdecimal() else None
    frames, types = [], set()
    for index, group in enumerate(groups):
        tag = partial(_frame_tag, dataset, shared, group)
        position, orientation, spacing = _placement(tag)
        rescale = partial(tag, "PixelValueTransformationSequence")
        slope = _first(_parse_numbers(rescale("RescaleSlope")))  # 0 counts as absent, as it would blank the slice
        intercepts = _parse_numbers(rescale("RescaleIntercept"))
        frame = Frame(
            path,
            index,
            number=index + 1 if count > 1 else instance_number,
            shape=(int(dataset.Columns), int(dataset.Rows)),
            position=position,
            orientation=orientation,
            spacing=spacing,
            thickness=_first(_parse_numbers(tag("PixelMeasuresSequence", "SliceThickness"))),
            slope=slope or 1.0,
            intercept=_first(intercepts),
            has_rescale=bool(slope and intercepts),
            acquisition=_acquisition(dataset, group, tag),
            seconds=seconds_of_day(text(dataset, "AcquisitionTime")),
            uid=text(dataset, "SOPInstanceUID") or text(dataset.file_meta, "MediaStorageSOPInstanceUID"),
        )
        frames.append(frame)
        types.add((f"{image_type} {tag('CTImageFrameTypeSequence', 'FrameType')}", rescale("RescaleType")))
    return tuple(frames), max(_why_not_hounsfield(dataset, *pair) for pair in types)


def _frame_tag(dataset: "Dataset", shared: Any, group: Any, sequence: str, keyword: str) -> str:
    """A tag from the frame's own functional group, else from the shared one, else from the file's top level."""
    holders = [*group.get(sequence, ()), *shared.get(sequence, ()), dataset]
    return next(filter(None, (text(holder, keyword) for holder in holders)), "")


def _placement(tag: Callable[[str, str], str]) -> tuple[tuple[float, ...], ...]:
    """The position, orientation and spacing of a frame, as in `Frame`."""

    def numbers(sequence: str, keyword: str, length: int) -> tuple[float, ...]:
        values = _parse_numbers(tag(sequence, keyword))
        if len(values) != length:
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
    return position, orientation, spacing


def _why_not_hounsfield(dataset: "Dataset", image_type: str, rescale_type: str) -> str:
    """What a projection or a map is, as in "it is ...". Empty for an ordinary slice."""
    words = _words(image_type)
    if "DERIVED" in words or "SECONDARY" in words:
        described = _words(f"{text(dataset, 'SeriesDescription')} {text(dataset, 'DerivationDescription')}")
        words += " " + " ".join(re.findall(rf"\b(?:{_DESCRIPTION_WORDS})\b", described))
    for kind, pattern in _IMAGE_TYPES.items():
        if re.search(rf"\b({pattern})\b", words):
            return kind
    unit = _words(rescale_type).replace(" ", "")
    if unit in _HU_UNITS or unit.startswith("HOUNS"):
        return ""
    return f"in the unit '{rescale_type[:16]}' (its RescaleType), not in HU"


def _words(value: str) -> str:
    return re.sub(r"[^A-Z]+", " ", value.upper())


def _acquisition(dataset: "Dataset", group: Any, tag: Callable[[str, str], str]) -> tuple[str, ...]:
    """The acquisition's number comes last, so that sorting brings the parts of one reconstruction together."""
    content = (group.get("FrameContentSequence") or [{}])[0]
    in_frame = [str(content.get(keyword, "")) for keyword in ("TemporalPositionIndex", "StackID")]
    number = str(content.get("FrameAcquisitionNumber", "")) or text(dataset, "AcquisitionNumber")
    kernel = tag("CTReconstructionSequence", "ConvolutionKernel")
    return (kernel, *in_frame, *(tag(*names) for names in _ACQUISITION_TAGS), number.zfill(12))


def _parse_numbers(value: str) -> tuple[float, ...]:
    """Empty unless all are finite numbers."""
    try:
        numbers = tuple(map(float, value.split("\\")))
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()


def _first(numbers: tuple[float, ...]) -> float:
    return numbers[0] if numbers else 0.0


def _number(dataset: "Dataset", keyword: str) -> float:
    return _first(_parse_numbers(text(dataset, keyword)))


def seconds_of_day(time: str) -> float | None:
    """Of a DICOM time, or None if it is not one."""
    found = re.fullmatch(r"(\d\d):?(\d\d):?(\d\d(\.\d*)?)?", time)
    return int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3] or 0) if found else None
