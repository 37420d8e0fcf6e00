"""What the structured report and the segmentation share: codes, UIDs, references to the scan, and saving."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydicom import Dataset, config
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from lungdet import __version__
from lungdet.errors import LungdetError
from lungdet.files import atomic
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.records import Result, Source
from lungdet.scans.dicom import Frame, read_header
from lungdet.scans.dicom_files import read_dataset
from lungdet.scans.reading import content_digest
from lungdet.scans.series import read_frames

NODULE = Code("27925004", "SCT", "Nodule")
LUNG = Code("39607008", "SCT", "Lung")
SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}

_REFERENCE_TAGS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
_PATIENT_TAGS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
_STUDY_TAGS = ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")


class Uids:
    """The same result gets the same UIDs, so a PACS that receives it twice stores it once."""

    def __init__(self, result: Result, classes: Sequence[str], frames: Sequence[Frame], annotated: bool) -> None:
        findings = result.findings
        content = (result.source.scan_id, result.status, findings.boxes.tolist(), findings.scores.tolist(), annotated)
        measured = [(one.values(), one.note) for one in result.measurements]
        described = repr((*content, measured, result.numbers, *shareable_warnings(result)))
        self._entropy = [__version__, scan_identity(result.source, frames), described, *classes]

    def __call__(self, role: str) -> str:
        return generate_uid(entropy_srcs=[*self._entropy, role])


def scan_identity(source: Source, frames: Sequence[Frame]) -> str:
    """Differs between patients, also where an anonymiser has given them the same id or the same UIDs."""
    header = read_header(frames[0].path)
    return repr((header.patient, header.study, header.series, [frame.uid for frame in frames], content_digest(source)))


def item(**tags: Any) -> Dataset:
    """A dataset with these tags, given by their DICOM keywords."""
    dataset = Dataset()
    dataset.update(tags)  # type: ignore[arg-type]
    return dataset


def reference(image: Dataset) -> Dataset:
    """An image's UIDs, with empty patient and study tags: highdicom raises if those are missing or malformed."""
    return item(**{tag: image[tag].value for tag in _REFERENCE_TAGS}, **dict.fromkeys(_PATIENT_TAGS + _STUDY_TAGS))


def copy_patient_and_study(dataset: Any, frame: Frame) -> None:
    """Copy these tags from the frame's file, so that a PACS files the export with its scan."""
    original = read_dataset(frame.path)
    original.decode()  # from its character set, so that the names can be written in ours
    dataset.copy_patient_and_study_information(original)


def write_dicom(
    path: Path, source: Source, build: Callable[[list[Frame]], Dataset], what: str, alternative: str
) -> None:
    """Save the dataset that `build` makes from the scan's frames. Errors name no patient, and offer `alternative`."""
    try:
        frames = read_frames(source) if source.files else []
    except LungdetError:  # a failed scan still gets a report that says so, which refers to its readable images
        frames = [frame for file in source.files for frame in read_header(file).frames]
    if not frames:
        raise LungdetError(
            f"{source.path} is not a readable DICOM series, which {what} needs. Use --export {alternative}."
        )
    try:
        # pydicom and highdicom quote invalid tag values in their warnings, and such a value may be a patient's name.
        with warnings.catch_warnings(action="ignore"), config.disable_value_validation(), atomic(path) as stream:
            build(frames).save_as(stream, enforce_file_format=True)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LungdetError(
            f"{source.path} cannot get {what}: its study, series or instance UIDs are missing, or a header is "
            f"damaged ({type(error).__name__}). Export the series again, or use --export {alternative}."
        ) from None
