"""What the structured report and the segmentation share: codes, UIDs, and references to the scan."""

from collections.abc import Sequence
from typing import Any

from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from lungdet import __version__
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.records import Result
from lungdet.scans.dicom import Frame, read_dataset

NODULE = Code("27925004", "SCT", "Nodule")
LUNG = Code("39607008", "SCT", "Lung")
SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}

_REFERENCE_TAGS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
_PATIENT_TAGS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
_STUDY_TAGS = ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")


class Uids:
    """The same result gets the same UIDs, so a PACS that receives it twice stores it once."""

    def __init__(self, result: Result, classes: Sequence[str], annotated: bool) -> None:
        findings = result.findings
        content = (result.source.scan_id, result.status, findings.boxes.tolist(), findings.scores.tolist(), annotated)
        measured = [(one.values(), one.note) for one in result.measurements]
        self._entropy = [__version__, repr((*content, measured, *shareable_warnings(result))), *classes]

    def __call__(self, role: str) -> str:
        return generate_uid(entropy_srcs=[*self._entropy, role])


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
