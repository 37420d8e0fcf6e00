"""Findings as a DICOM structured report: a measurement report (TID 1500). It identifies the patient."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from lungdet import __version__
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.output.viewers.dicom_content import (
    LUNG,
    NODULE,
    SIDES,
    Uids,
    copy_patient_and_study,
    item,
    reference,
    write_dicom,
)
from lungdet.output.viewers.summaries import finding_name, measurement_of
from lungdet.records import Measurement, Result
from lungdet.scans.dicom import Frame
from lungdet.scans.dicom_files import read_dataset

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

LOCAL = "99LUNGDET"  # the scheme of what has no standard code. Such a code is the start of its column's name
MEAN = Code("373098007", "SCT", "Mean")
CONCEPTS = {
    "volume_mm3": Code("118565006", "SCT", "Volume"),
    "diameter_mm": Code("diameter_mm", LOCAL, "Diameter of a sphere of the same volume"),
    "long_axis_mm": Code("103339001", "SCT", "Long axis"),
    "short_axis_mm": Code("103340004", "SCT", "Short axis"),
    "mean_hu": Code("112031", "DCM", "Attenuation Coefficient"),
    "solid_mm": Code("solid_mm", LOCAL, "Long axis of the solid part"),
    "calcified": Code("237897009", "SCT", "Calcified"),
}
UNITS = {
    "mm": MILLIMETRE,
    "mm³": Code("mm3", "UCUM", "cubic millimeter"),
    "HU": Code("[hnsf'U]", "UCUM", "Hounsfield unit"),
    "": Code("1", "UCUM", "no units"),
}
ANSWERS = {
    True: Code("373066001", "SCT", "Yes"),
    False: Code("373067005", "SCT", "No"),
    "solid": Code("RID50151", "RADLEX", "solid pulmonary nodule"),
    "part-solid": Code("RID50152", "RADLEX", "part-solid pulmonary nodule"),
    "ground-glass": Code("RID50153", "RADLEX", "non-solid pulmonary nodule"),
}
_CODE_LENGTH = 16


def write_structured_report(path: Path, result: Result, classes: Sequence[str], annotated: bool = False) -> None:
    """A summary, then each finding as a rectangle on the slice nearest its centre, with its measurements."""
    write_dicom(path, result.source, partial(_report, result, classes, annotated), "a structured report", "slicer")


def _report(result: Result, classes: Sequence[str], annotated: bool, frames: list[Frame]) -> Dataset:
    images, multiframe = {}, set()
    for path in dict.fromkeys(frame.path for frame in frames):
        dataset = read_dataset(path)
        images[path] = reference(dataset)
        if int(dataset.get("NumberOfFrames") or 1) > 1:
            multiframe.add(path)
    uid = Uids(result, classes, frames, annotated)
    groups: list[Any] = [_summary(result, sr.TrackingIdentifier(uid("summary"), "Summary"), annotated)]
    for index, box in enumerate(result.findings.boxes):
        identifier = sr.TrackingIdentifier(uid(f"finding {index}"), finding_name(result, classes, index))
        groups.append(_finding(result, index, identifier, _region(box, frames, images, multiframe), annotated))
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
    copy_patient_and_study(report, frames[0])
    # highdicom lists only the images with a finding. A report without one must name its series too.
    report.pop("PertinentOtherEvidenceSequence", None)
    report.CurrentRequestedProcedureEvidenceSequence = [_evidence(list(images.values()))]
    return report


def _finding(
    result: Result, index: int, identifier: sr.TrackingIdentifier, region: sr.ImageRegion, annotated: bool
) -> sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    measurement = measurement_of(result, index)
    numbers, evaluations = _measured(measurement)
    if not annotated:  # an annotation has no score, and a point has no size
        numbers[:0] = [
            sr.Measurement(DIAMETER, round(float(result.findings.diameters[index]), 1), MILLIMETRE),
            sr.Measurement(CERTAINTY, round(100 * float(result.findings.scores[index]), 1), PERCENT),
        ]
    group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        identifier,
        referenced_region=region,
        geometric_purpose=BOUNDED_BY if result.findings.diameters[index] else None,
        finding_type=NODULE,
        finding_sites=[sr.FindingSite(LUNG, laterality=SIDES.get(measurement.side or ""))],
        measurements=numbers,
        qualitative_evaluations=evaluations,
    )
    if measurement.note:
        group[0].ContentSequence.append(_comment(measurement.note))
    return group


def _measured(measurement: Measurement) -> tuple[list[sr.Measurement], list[sr.QualitativeEvaluation]]:
    """Every column that has a value, but for the side and the slice, which the site and the region give."""
    numbers, evaluations = [], []
    for name, value in measurement.values().items():
        if value is None or name in ("side", "slice"):
            continue
        column = Measurement.columns()[name]
        concept = CONCEPTS.get(name) or Code(name[:_CODE_LENGTH], LOCAL, column.title)
        if isinstance(value, bool | str):
            answer = ANSWERS.get(value) or Code(str(value)[:_CODE_LENGTH], LOCAL, str(value))
            evaluations.append(sr.QualitativeEvaluation(concept, answer))
        else:
            unit = UNITS.get(column.unit) or Code(column.unit, "UCUM", column.unit)
            numbers.append(sr.Measurement(concept, value, unit, derivation=MEAN if name == "mean_hu" else None))
    return numbers, evaluations


def _comment(text: str) -> sr.TextContentItem:
    return sr.TextContentItem(COMMENT, text, sr.RelationshipTypeValues.CONTAINS)


def _evidence(images: Sequence[Dataset]) -> Dataset:
    instances = [item(ReferencedSOPClassUID=i.SOPClassUID, ReferencedSOPInstanceUID=i.SOPInstanceUID) for i in images]
    series = item(SeriesInstanceUID=images[0].SeriesInstanceUID, ReferencedSOPSequence=instances)
    return item(StudyInstanceUID=images[0].StudyInstanceUID, ReferencedSeriesSequence=[series])


def _summary(
    result: Result, identifier: sr.TrackingIdentifier, annotated: bool
) -> sr.MeasurementsAndQualitativeEvaluations:
    if not result.usable:
        text = f"INCOMPLETE ({result.status}): nodules may have been missed. This is not a negative result."
    elif annotated:
        text = f"{len(result.findings)} annotation(s) were given to be measured. The scan was not searched."
    else:
        text = f"{len(result.findings)} candidate(s) at or over the operating threshold."
    if kinds := sorted({event.kind for event in result.events}):
        text += f" Noted: {', '.join(kinds)}."
    text += "".join(f" WARNING: {warning}" for warning in shareable_warnings(result))
    outcome = sr.QualitativeEvaluation(SUMMARY, INCOMPLETE.get(result.status, SUCCEEDED))
    group = sr.MeasurementsAndQualitativeEvaluations(identifier, qualitative_evaluations=[outcome])
    group[0].ContentSequence.append(_comment(text))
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
    image = images[frame.path]
    frame_numbers = [frame.index + 1] if frame.path in multiframe else None
    source = sr.SourceImageForRegion(image.SOPClassUID, image.SOPInstanceUID, frame_numbers)
    if not size.any():
        return sr.ImageRegion(sr.GraphicTypeValues.POINT, np.array([(left, top)]), source)
    rectangle = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])
    return sr.ImageRegion(sr.GraphicTypeValues.POLYLINE, rectangle, source)
