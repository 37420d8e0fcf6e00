"""Findings as a DICOM structured report: a measurement report (TID 1500). It identifies the patient."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import UID, generate_uid

from lungdet import __version__
from lungdet.labels.formats.dicom_files import place_pixels
from lungdet.output.scan_warnings import shareable_warnings
from lungdet.output.viewers.dicom_content import (
    LESION,
    LUNG,
    NODULE,
    SIDES,
    SourceSeries,
    Uids,
    is_in_lung,
    item,
    write_dicom,
)
from lungdet.output.viewers.summaries import finding_name, measurement_of
from lungdet.records import Measurement, Result
from lungdet.scans.acquisitions import normal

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
BOX = Code("box_mm", LOCAL, "Mean side of the detection's box")
MEAN = Code("373098007", "SCT", "Mean")
CONCEPTS = {
    "volume_mm3": Code("118565006", "SCT", "Volume"),
    "diameter_mm": Code("diameter_mm", LOCAL, "Diameter of a sphere of the same volume"),
    "long_axis_mm": Code("103339001", "SCT", "Long axis"),
    "short_axis_mm": Code("103340004", "SCT", "Short axis"),
    "mean_hu": Code("112031", "DCM", "Attenuation Coefficient"),
    "solid_mm": Code("solid_mm", LOCAL, "Long axis of the solid part"),
    "calcified": Code("129748009", "SCT", "Radiographic calcification finding"),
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


def _report(result: Result, classes: Sequence[str], annotated: bool, series: SourceSeries) -> Dataset:
    uid = Uids(result, classes, series, annotated)
    groups: list[Any] = [_summary(result, sr.TrackingIdentifier(uid("summary"), "Summary"), annotated)]
    for index, box in enumerate(result.findings.boxes):
        identifier = sr.TrackingIdentifier(uid(f"finding {index}"), finding_name(result, classes, index))
        groups.append(_finding(result, classes, index, identifier, _region(box, series), annotated))
    device = sr.DeviceObserverIdentifyingAttributes(generate_uid(entropy_srcs=["lungdet"]), name="lungdet")
    context = sr.ObservationContext(
        observer_device_context=sr.ObserverContext(sr.CodedConcept.from_code(DEVICE), device)
    )
    prefix = "" if result.usable else "INCOMPLETE "
    report = (sr.ComprehensiveSR if _refers_to_images(series) else sr.Comprehensive3DSR)(
        evidence=[series.image(uid or "1") for uid in dict.fromkeys(frame.uid for frame in series.frames)],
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
    series.copy_patient_and_study(report)
    # highdicom lists only the images with a finding. A report without one must name its series too.
    report.pop("PertinentOtherEvidenceSequence", None)
    if instances := series.instances():
        own = item(SeriesInstanceUID=series.series, ReferencedSOPSequence=instances)
        study = item(StudyInstanceUID=series.study, ReferencedSeriesSequence=[own])
        report.CurrentRequestedProcedureEvidenceSequence = [study]
    return report


def _finding(
    result: Result,
    classes: Sequence[str],
    index: int,
    identifier: sr.TrackingIdentifier,
    region: sr.ImageRegion | sr.ImageRegion3D,
    annotated: bool,
) -> sr.PlanarROIMeasurementsAndQualitativeEvaluations:
    measurement, in_lung = measurement_of(result, index), is_in_lung(result, classes, index)
    numbers, evaluations = _measured(measurement)
    if measurement.diameter_mm is not None:  # the code that other programs show
        numbers.insert(0, sr.Measurement(DIAMETER, measurement.values()["diameter_mm"], MILLIMETRE))
    if not annotated:  # an annotation has no score, and a point has no size
        numbers.append(sr.Measurement(BOX, round(float(result.findings.diameters[index]), 1), MILLIMETRE))
        numbers.append(sr.Measurement(CERTAINTY, round(100 * float(result.findings.scores[index]), 1), PERCENT))
    group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(
        identifier,
        referenced_region=region,
        geometric_purpose=BOUNDED_BY if result.findings.diameters[index] else None,
        finding_type=NODULE if in_lung else LESION,
        finding_sites=[sr.FindingSite(LUNG, laterality=SIDES.get(measurement.side or ""))] if in_lung else None,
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


def _refers_to_images(series: SourceSeries) -> bool:
    """DCMTK refuses a whole report for one malformed UID in a finding."""
    return series.names_slices and all(UID(frame.uid).is_valid for frame in series.frames)


def _region(box: np.ndarray, series: SourceSeries) -> sr.ImageRegion | sr.ImageRegion3D:
    """On the nearest slice: in its pixels or, if it has no valid UID of its own, in the patient's coordinates."""
    centre, size = box[:3], box[3:]
    frame = min(series.frames, key=lambda frame: abs((centre - frame.position) @ normal(frame)))
    axes = np.reshape(frame.orientation, (2, 3))
    middle = axes @ (centre - frame.position) / frame.spacing + 0.5  # a report counts from the first pixel's corner
    half_size = np.sqrt(axes**2 @ size**2) / frame.spacing / 2
    (left, top), (right, bottom) = np.clip([middle - half_size, middle + half_size], 0, frame.shape)
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])
    corners = corners if size.any() else corners[:1]
    if not _refers_to_images(series):
        space = series.space if UID(series.space).is_valid else generate_uid(entropy_srcs=[series.identity])
        return sr.ImageRegion3D("POLYGON" if size.any() else "POINT", place_pixels(corners - 0.5, frame), space)
    source = sr.SourceImageForRegion(series.sop_class, frame.uid, [frame.index + 1] if series.is_multiframe else None)
    return sr.ImageRegion("POLYLINE" if size.any() else "POINT", corners, source)
