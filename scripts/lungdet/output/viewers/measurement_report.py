"""The content of a structured report: a measurement report (TID 1500), made with highdicom."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from lungdet import __version__
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.records import Result
from lungdet.scans.dicom import Frame, read_dataset

NODULE = Code("27925004", "SCT", "Nodule")
LUNG = Code("39607008", "SCT", "Lung")
BOUNDED_BY = Code("75958009", "SCT", "Bounded by")
DIAMETER = Code("81827009", "SCT", "Diameter")
CERTAINTY = Code("111012", "DCM", "Certainty of Finding")
MILLIMETRE = Code("mm", "UCUM", "millimeter")
PERCENT = Code("%", "UCUM", "Percent")
CHEST_CT = Code("24627-2", "LN", "CT Chest")
DEVICE = Code("121007", "DCM", "Device")
COMMENT = Code("121106", "DCM", "Comment")
SUMMARY = Code("111064", "DCM", "Summary of Detections")
SUCCEEDED = Code("111222", "DCM", "Succeeded")
INCOMPLETE = {"degenerate": Code("111223", "DCM", "Partially Succeeded"), "failed": Code("111224", "DCM", "Failed")}

REFERENCE_TAGS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
PATIENT_TAGS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
STUDY_TAGS = ("AccessionNumber", "StudyID", "StudyDate", "StudyTime")


def measurement_report(result: Result, classes: Sequence[str], frames: Sequence[Frame]) -> Dataset:
    """A summary, then each finding as a rectangle on the slice nearest its centre, with diameter and certainty."""
    images, multiframe = {}, set()
    for path in dict.fromkeys(frame.path for frame in frames):
        dataset = read_dataset(path)
        images[path] = _reference(dataset)
        if int(dataset.get("NumberOfFrames") or 1) > 1:
            multiframe.add(path)
    findings = result.findings
    warnings = shareable_warnings(result)
    content = (result.source.scan_id, result.status, findings.boxes.tolist(), findings.scores.tolist(), *warnings)

    def uid(role: str) -> str:
        """The same result gets the same UIDs, so a PACS that receives it twice stores it once."""
        return generate_uid(entropy_srcs=[__version__, repr(content), *classes, role])

    groups: list[Any] = [_summary(result, warnings, sr.TrackingIdentifier(uid("summary"), "Summary"))]
    for row, (box, label, score) in enumerate(zip(findings.boxes, findings.labels, findings.scores, strict=True)):
        groups.append(
            sr.PlanarROIMeasurementsAndQualitativeEvaluations(
                sr.TrackingIdentifier(uid(f"finding {row}"), f"{classes[label]} {row + 1}"),
                referenced_region=_region(box, frames, images, multiframe),
                geometric_purpose=BOUNDED_BY,
                finding_type=NODULE,
                finding_sites=[sr.FindingSite(LUNG)],
                measurements=[
                    sr.Measurement(DIAMETER, round(float(findings.diameters[row]), 1), MILLIMETRE),
                    sr.Measurement(CERTAINTY, round(100 * float(score), 1), PERCENT),
                ],
            )
        )
    device = sr.DeviceObserverIdentifyingAttributes(generate_uid(entropy_srcs=["lungdet"]), name="lungdet")
    context = sr.ObservationContext(
        observer_device_context=sr.ObserverContext(sr.CodedConcept.from_code(DEVICE), device)
    )
    prefix = "" if result.usable else "INCOMPLETE "
    report = sr.ComprehensiveSR(
        evidence=list(images.values()),
        content=sr.MeasurementReport(context, CHEST_CT, groups),
        series_instance_uid=uid("series"),
        series_number=9000,
        sop_instance_uid=uid("instance"),
        instance_number=1,
        manufacturer="lungdet",
        software_versions=__version__,
        is_complete=result.usable,
        series_description=f"{prefix}Lung nodule candidates, research use only",
        specific_character_set="ISO_IR 192",
    )
    original = read_dataset(frames[0].path)
    original.decode()  # from its character set, so that the names can be written in the report's
    report.copy_patient_and_study_information(original)
    # highdicom lists only the images with a finding. A report without one must name its series too.
    report.pop("PertinentOtherEvidenceSequence", None)
    report.CurrentRequestedProcedureEvidenceSequence = [_evidence(list(images.values()))]
    return report


def _reference(image: Dataset) -> Dataset:
    """An image's UIDs, with empty patient and study tags: highdicom raises if those are missing or malformed."""
    return _item(**{tag: image[tag].value for tag in REFERENCE_TAGS}, **dict.fromkeys(PATIENT_TAGS + STUDY_TAGS))


def _item(**tags: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def _evidence(images: Sequence[Dataset]) -> Dataset:
    instances = [_item(ReferencedSOPClassUID=i.SOPClassUID, ReferencedSOPInstanceUID=i.SOPInstanceUID) for i in images]
    series = _item(SeriesInstanceUID=images[0].SeriesInstanceUID, ReferencedSOPSequence=instances)
    return _item(StudyInstanceUID=images[0].StudyInstanceUID, ReferencedSeriesSequence=[series])


def _summary(
    result: Result, warnings: Sequence[str], identifier: sr.TrackingIdentifier
) -> sr.MeasurementsAndQualitativeEvaluations:
    if not result.usable:
        text = f"INCOMPLETE ({result.status}): nodules may have been missed. This is not a negative result."
    else:
        text = f"{len(result.findings)} candidate(s) at or over the operating threshold."
    if kinds := sorted({event.kind for event in result.events}):
        text += f" Noted: {', '.join(kinds)}."
    text += "".join(f" WARNING: {warning}" for warning in warnings)
    outcome = sr.QualitativeEvaluation(SUMMARY, INCOMPLETE.get(result.status, SUCCEEDED))
    group = sr.MeasurementsAndQualitativeEvaluations(identifier, qualitative_evaluations=[outcome])
    group[0].ContentSequence.append(sr.TextContentItem(COMMENT, text, sr.RelationshipTypeValues.CONTAINS))
    return group


def _region(
    box: np.ndarray, frames: Sequence[Frame], images: dict[Path, Dataset], multiframe: set[Path]
) -> sr.ImageRegion:
    centre, size = box[:3], box[3:]
    frame = min(frames, key=lambda f: abs((centre - f.position) @ np.cross(f.orientation[:3], f.orientation[3:])))
    axes = np.reshape(frame.orientation, (2, 3))
    middle = axes @ (centre - frame.position) / frame.spacing + 0.5  # a report counts from the first pixel's corner
    half_size = np.sqrt(axes**2 @ size**2) / frame.spacing / 2
    (left, top), (right, bottom) = np.clip([middle - half_size, middle + half_size], 0, frame.shape)
    image, is_multiframe = images[frame.path], frame.path in multiframe
    return sr.ImageRegion(
        sr.GraphicTypeValues.POLYLINE,
        np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]),
        sr.SourceImageForRegion(image.SOPClassUID, image.SOPInstanceUID, [frame.index + 1] if is_multiframe else None),
    )
