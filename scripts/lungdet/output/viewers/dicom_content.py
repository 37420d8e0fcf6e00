"""What the structured report and the segmentation share: codes, UIDs, references to the scan, and saving."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydicom import Dataset, config
from pydicom.charset import convert_encodings
from pydicom.errors import BytesLengthException
from pydicom.sr.coding import Code
from pydicom.uid import CTImageStorage, EnhancedCTImageStorage, generate_uid
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR

from lungdet import __version__
from lungdet.errors import LungdetError
from lungdet.files import atomic
from lungdet.measurement.findings import is_lung_nodule
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.records import Result, Source
from lungdet.scans.dicom import Frame, read_header
from lungdet.scans.dicom_files import decoded, read_dataset, text
from lungdet.scans.reading import content_digest
from lungdet.scans.series import read_frames

NODULE, LESION = Code("27925004", "SCT", "Nodule"), Code("52988006", "SCT", "Lesion")
LUNG = Code("39607008", "SCT", "Lung")
SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}

_PATIENT_TAGS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
_PATIENT_AND_STUDY_GROUPS = (0x08, 0x10, 0x12, 0x20, 0x32, 0x38)
_STUDY_TAGS = ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")


class SourceSeries:
    """The scan that an export refers to. UIDs that an anonymiser has removed are derived from its content."""

    def __init__(self, source: Source, frames: Sequence[Frame]) -> None:
        self.frames, self.first = frames, read_dataset(frames[0].path)
        header = read_header(frames[0].path)
        # It differs between patients, also where an anonymiser has given them the same id or the same UIDs.
        uids = [frame.uid for frame in frames]
        self.identity = repr((header.patient, header.study, header.series, uids, content_digest(source)))
        self.is_multiframe = "PerFrameFunctionalGroupsSequence" in self.first
        usual_class = EnhancedCTImageStorage if self.is_multiframe else CTImageStorage
        stated_class = text(self.first, "SOPClassUID") or text(self.first.file_meta, "MediaStorageSOPClassUID")
        self.sop_class = stated_class or usual_class
        self.study = header.study or generate_uid(entropy_srcs=[self.identity, "study"])
        self.series = header.series or generate_uid(entropy_srcs=[self.identity, "series"])
        self.space = header.space or generate_uid(entropy_srcs=[self.identity])
        places = {(frame.uid, frame.index, frame.position) for frame in frames}
        self.names_slices = all(uids) and len(places) == len({place[:2] for place in places})  # each by its own UID

    def image(self, uid: str) -> Dataset:
        """An image's UIDs, with empty patient and study tags: highdicom raises if those are missing or malformed."""
        uids = {"StudyInstanceUID": self.study, "SeriesInstanceUID": self.series, "FrameOfReferenceUID": self.space}
        blanks = dict.fromkeys(_PATIENT_TAGS + _STUDY_TAGS)
        return item(SOPClassUID=self.sop_class, SOPInstanceUID=uid, **uids, **blanks)

    def instances(self) -> list[Dataset]:
        """A reference to each file that has a UID."""
        uids = filter(None, dict.fromkeys(frame.uid for frame in self.frames))
        return [item(ReferencedSOPClassUID=self.sop_class, ReferencedSOPInstanceUID=uid) for uid in uids]

    def copy_patient_and_study(self, dataset: Any) -> None:
        """So that a PACS files the export with its scan."""
        first, original = read_dataset(self.frames[0].path), Dataset()
        for raw in (one for one in first.elements() if one.tag.group in _PATIENT_AND_STUDY_GROUPS):
            with suppress(BytesLengthException):
                original[raw.tag] = element = first[raw.tag]
                if element.VR in CUSTOMIZABLE_CHARSET_VR and isinstance(raw.value, bytes):
                    element.value = decoded(raw.value, first).strip("\0 ")
        original.update(item(SOPClassUID=CTImageStorage, SOPInstanceUID="1", StudyInstanceUID=self.study))
        dataset.copy_patient_and_study_information(original)
        # In UTF-8, a value that fills its field would grow too long for it.
        texts = "".join(str(one.value) for one in dataset.iterall() if one.VR in CUSTOMIZABLE_CHARSET_VR)
        stated = text(first, "SpecificCharacterSet") or "ISO_IR 100"
        with suppress(UnicodeError):
            if stated.startswith("ISO_IR 1") and stated != "ISO_IR 13" and texts.encode(convert_encodings(stated)[0]):
                dataset.SpecificCharacterSet = stated


class Uids:
    """The same result gets the same UIDs, so a PACS that receives it twice stores it once."""

    def __init__(self, result: Result, classes: Sequence[str], series: SourceSeries, annotated: bool) -> None:
        findings = result.findings
        content = (result.source.scan_id, result.status, findings.boxes.tolist(), findings.scores.tolist(), annotated)
        measured = [(one.values(), one.note) for one in result.measurements]
        described = repr((*content, measured, result.numbers, *shareable_warnings(result)))
        self._entropy = [__version__, series.identity, described, *classes]

    def __call__(self, role: str) -> str:
        return generate_uid(entropy_srcs=[*self._entropy, role])


def item(**tags: Any) -> Dataset:
    """A dataset with these tags, given by their DICOM keywords."""
    dataset = Dataset()
    dataset.update(tags)  # type: ignore[arg-type]
    return dataset


def is_in_lung(result: Result, classes: Sequence[str], index: int) -> bool:
    """Whether a finding may be coded as a nodule of the lung. Any other class is a lesion without a site."""
    label = result.findings.labels[index]
    return not 0 <= label < len(classes) or is_lung_nodule(classes[label])


def write_dicom(
    path: Path, source: Source, build: Callable[[SourceSeries], Dataset], what: str, alternative: str
) -> None:
    """Save the dataset that `build` makes for the scan. Errors name no patient, and offer `alternative`."""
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
            build(SourceSeries(source, frames)).save_as(stream, enforce_file_format=True)
    except (AttributeError, BytesLengthException, KeyError, TypeError, ValueError) as error:
        raise LungdetError(
            f"{source.path} cannot get {what}, as a header is damaged ({type(error).__name__}). "
            f"Export the series again, or use --export {alternative}."
        ) from None
