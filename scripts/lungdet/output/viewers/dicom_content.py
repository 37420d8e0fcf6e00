"""What the structured report and the segmentation share: codes, UIDs, and references to the scan."""

from collections.abc import Sequence
from typing import Any

from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from lungdet import __version__
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.records import Result, Source
from lungdet.scans.dicom import Frame, read_dataset, read_header
from lungdet.scans.reading import content_digest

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
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def reference(image: Dataset) -> Dataset:
    """An image's UIDs, with empty patient and study tags: highdicom raises if those are missing or malformed."""
    return item(**{tag: image[tag].value for tag in _REFERENCE_TAGS}, **dict.fromkeys(_PATIENT_TAGS + _STUDY_TAGS))


def copy_patient_and_study(dataset: Any, frame: Frame) -> None:
    original = read_dataset(frame.path)
    original.decode()  # from its character set, so that the names can be written in ours
    dataset.copy_patient_and_study_information(original)
