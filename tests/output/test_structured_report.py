"""Reports are read back with plain pydicom, which knows nothing of their template."""

import warnings

import numpy as np
import pydicom
import pydicom.sr
import pytest

from lungdet.errors import LungdetError
from lungdet.output.viewers.structured_report import write_structured_report
from lungdet.records import Event, Findings, Measurement, Result
from lungdet.scans.discovery import find_scans
from tests.writing import (
    MARK_MM,
    PATIENT_ID,
    PATIENT_NAME,
    chest,
    ct_slices,
    enhanced_ct,
    write_series,
    write_volume,
)

REGION, PURPOSE, FINDING, DIAMETER, CERTAINTY, SUMMARY = "111030", "130400", "121071", "81827009", "111012", "111064"
TUMOUR = [56.2, 86.3, -115.9, 23.4, 23.4, 23.4]
MEASURED = Measurement("left", 9, 65.44, 5.1, 6.2, 4.3, -412.5, "part-solid", 2.5, False, "It touches the wall.")


def write(scan, path, boxes=(), events=(), measurement=MEASURED, annotated=False):
    (source,) = find_scans(scan)
    result = Result(source, Findings.of(boxes, scores=[0.875] * len(boxes)), events, (measurement,) * len(boxes))
    write_structured_report(path, result, ["nodule"], annotated)
    return pydicom.dcmread(path)


def items(parent, code):
    found = []
    for child in parent.get("ContentSequence", []):
        found += [child] * (child.ConceptNameCodeSequence[0].CodeValue == code) + items(child, code)
    return found


def codes(report, name):
    return [item.ConceptCodeSequence[0].CodeValue for item in items(report, name)]


def rectangle(report):
    (region,) = items(report, REGION)
    points = np.reshape(region.GraphicData, (5, 2))
    assert (region.GraphicType, tuple(points[0])) == ("POLYLINE", tuple(points[-1]))
    return region.ContentSequence[0].ReferencedSOPSequence[0], points.min(axis=0), points.max(axis=0)


@pytest.mark.parametrize(
    ("orientation", "centre"), [((1, 0, 0, 0, 1, 0), MARK_MM), ((-1, 0, 0, 0, -1, 0), (26, 34.6, -93.2))]
)
def test_a_finding_is_a_rectangle_on_its_slice_with_diameter_and_certainty(tmp_path, orientation, centre):
    write_series(tmp_path / "ct", ct_slices(orientation=orientation))
    report = write(tmp_path / "ct", tmp_path / "sr.dcm", [[*centre, 4, 3, 8]])
    image, low, high = rectangle(report)
    assert image.ReferencedSOPInstanceUID == "1.2.3.4"
    assert [*low, *high] == pytest.approx([3, 7, 8, 12])  # five pixels each way, around that at column 5, row 9
    assert (codes(report, FINDING), codes(report, PURPOSE)) == (["27925004"], ["75958009"])
    assert [numbers(report)[code][0] for code in (DIAMETER, "box_mm", CERTAINTY)] == [5.1, 5, 87.5]
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert (report.PatientID, report.PatientName, report.StudyInstanceUID) == (PATIENT_ID, PATIENT_NAME, "1.2.9")


def numbers(report):
    (_, group) = items(report, "125007")
    values = [
        (one.ConceptNameCodeSequence[0], one.MeasuredValueSequence[0])
        for one in group.ContentSequence
        if one.ValueType == "NUM"
    ]
    return {name.CodeValue: (v.NumericValue, v.MeasurementUnitsCodeSequence[0].CodeValue) for name, v in values}


def test_the_measurements_have_standard_codes_and_units(tmp_path):
    write_series(tmp_path / "ct")
    report = write(tmp_path / "ct", tmp_path / "sr.dcm", [[*MARK_MM, 4, 4, 4]])
    sct, dcm = pydicom.sr.codes.SCT, pydicom.sr.codes.DCM
    assert numbers(report) == {
        DIAMETER: (5.1, "mm"),
        "box_mm": (4, "mm"),
        CERTAINTY: (87.5, "%"),
        sct.Volume.value: (65.4, "mm3"),
        sct.LongAxis.value: (6.2, "mm"),
        sct.ShortAxis.value: (4.3, "mm"),
        dcm.AttenuationCoefficient.value: (-412.5, "[hnsf'U]"),
        "diameter_mm": (5.1, "mm"),
        "solid_mm": (2.5, "mm"),
    }
    assert codes(report, sct.Laterality.value) == [sct.Left.value]
    assert (codes(report, "type"), codes(report, "129748009")) == (["RID50152"], [sct.No.value])
    assert items(report, "121106")[1].TextValue == "It touches the wall."


def test_an_unmeasured_point_gets_no_size_and_no_certainty(tmp_path):
    write_series(tmp_path / "ct")
    report = write(tmp_path / "ct", tmp_path / "sr.dcm", [[*MARK_MM, 0, 0, 0]], (), Measurement(), annotated=True)
    (region,) = items(report, REGION)
    assert (numbers(report), region.GraphicType, region.GraphicData) == ({}, "POINT", [5.5, 9.5])
    assert "The scan was not searched" in items(report, "121106")[0].TextValue


def test_a_finding_in_an_enhanced_file_names_its_frame(tmp_path):
    write_series(tmp_path / "ct", [enhanced_ct(chest(), range(11, -1, -1))])
    image, _, _ = rectangle(write(tmp_path / "ct", tmp_path / "sr.dcm", [[*MARK_MM, 4, 4, 4]]))
    assert image.ReferencedFrameNumber == 9


@pytest.mark.parametrize(
    ("status", "summary", "flag"),
    [("ok", "111222", "COMPLETE"), ("degenerate", "111223", "PARTIAL"), ("failed", "111224", "PARTIAL")],
)
def test_only_a_usable_result_reads_as_no_findings(tmp_path, status, summary, flag):
    write_series(tmp_path / "ct")
    report = write(tmp_path / "ct", tmp_path / "sr.dcm", events=(Event("something", "", status),))
    assert (codes(report, SUMMARY), report.CompletionFlag) == ([summary], flag)
    for text in (report.SeriesDescription, items(report, "121106")[0].TextValue):
        assert text.startswith("INCOMPLETE") == (status != "ok")
    series = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence[0]
    assert (series.SeriesInstanceUID, len(series.ReferencedSOPSequence)) == ("1.2.3", 12)


def test_a_series_with_a_damaged_file_gets_a_report_of_its_failure(tmp_path):
    write_series(tmp_path / "ct")
    damaged = min((tmp_path / "ct").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:200])
    report = write(tmp_path / "ct", tmp_path / "sr.dcm", events=(Event("unreadable_scan", "", "failed"),))
    assert (codes(report, SUMMARY), report.CompletionFlag) == (["111224"], "PARTIAL")


def test_the_same_result_keeps_its_uid_and_another_gets_a_new_one(tmp_path):
    write_series(tmp_path / "ct")
    first, same, other = (write(tmp_path / "ct", tmp_path / "sr.dcm", [[*MARK_MM, d, d, d]]) for d in (4, 4, 5))
    assert first.SOPInstanceUID == same.SOPInstanceUID != other.SOPInstanceUID


def test_malformed_identifiers_reach_the_report_and_not_the_log(tmp_path, caplog):
    with pydicom.config.disable_value_validation():
        secrets = {"PatientID": "SECRET" * 20, "PatientName": "SECRET" * 20, "PatientBirthDate": "SECRET"}
        write_series(tmp_path / "ct", ct_slices(PatientSex="?", **secrets))
    with warnings.catch_warnings(record=True, action="always") as caught:
        write(tmp_path / "ct", tmp_path / "sr.dcm")
    assert b"SECRET" * 20 in (tmp_path / "sr.dcm").read_bytes()
    assert "SECRET" not in caplog.text + str([*map(str, caught)])


def test_a_scan_that_is_not_dicom_is_refused(tmp_path):
    with pytest.raises(LungdetError, match="not a readable DICOM series"):
        write(write_volume(tmp_path / "a.nii"), tmp_path / "sr.dcm")


def test_a_warning_is_in_the_summary_without_the_path_and_changes_the_uid(tmp_path):
    write_series(folder := tmp_path / "Jane Roe")
    plain = write(folder, tmp_path / "sr.dcm")
    warned = write(folder, tmp_path / "sr.dcm", events=(Event("cut_off", f"{folder} cuts off the lungs \u2264 5 mm."),))
    (comment,) = items(warned, "121106")
    assert comment.TextValue.startswith("0 candidate(s)")
    assert comment.TextValue.endswith("WARNING: This scan cuts off the lungs \u2264 5 mm.")
    assert "WARNING" not in items(plain, "121106")[0].TextValue
    assert (warned.CompletionFlag, warned.SOPInstanceUID != plain.SOPInstanceUID) == ("COMPLETE", True)


def test_the_rectangle_is_on_the_real_tumour(real_dicom, tmp_path):
    folder = real_dicom / "LIDC-IDRI-0001"
    reference, low, high = rectangle(write(folder, tmp_path / "sr.dcm", [TUMOUR]))
    images = map(pydicom.dcmread, folder.iterdir())
    image = next(image for image in images if image.SOPInstanceUID == reference.ReferencedSOPInstanceUID)
    column, row = ((low + high) / 2).astype(int)
    hu = image.pixel_array + image.RescaleIntercept
    assert np.median(hu[row - 5 : row + 6, column - 5 : column + 6]) > -100
    assert np.median(hu[row - 45 : row - 35, column - 5 : column + 6]) < -600  # the lung in front of it
    assert abs(image.ImagePositionPatient[2] - TUMOUR[2]) <= 1.25
