"""No label is not a healthy label."""

import logging

import openpyxl
import pytest

from lungdet.errors import LungdetError
from lungdet.output.viewers.structured_report import write_structured_report
from lungdet.records import Findings, Result, patient_groups
from lungdet.scans.discovery import find_scans
from tests.labels.writing import boxes, load, messages, write
from tests.writing import MARK_MM, ct_slices, write_series, write_volume

NODULE = [1, 2, 3, 4, 4, 4]


def study_of(folder, scan_ids, rows, table="rows.csv"):
    for scan_id in scan_ids:
        write_volume(folder / "scans" / f"{scan_id}.nii")
    text = "scan,x,y,z,diameter\n" + "".join(f"{name},1,2,3,4\n" for name in rows)
    return load(folder / "scans", write(folder / table, text))


@pytest.mark.parametrize("table", ["rows.csv", "labels/final/rows.csv"])
def test_a_table_of_nodules_that_matches_makes_the_other_scans_healthy_and_says_how_many(tmp_path, caplog, table):
    caplog.set_level(logging.INFO)
    study = study_of(tmp_path, ["p1", "p2", "p3"], ["p1"], table)
    assert (boxes(study.training), study.problems) == ({"p1": [NODULE], "p2": [], "p3": []}, [])
    assert "2 of 3 scans have no annotation and are taken as healthy" in caplog.text


def test_with_a_mistyped_id_no_unmentioned_scan_is_healthy(tmp_path):
    study = study_of(tmp_path, ["p1", "p2", "p3"], ["p1", "p22"])
    assert boxes(study.training) == {"p1": [NODULE]}
    assert "line 3 ('p22') names no scan, and may mean this one" in messages(study.problems)


@pytest.mark.parametrize(("scan_id", "retyped"), [("MAR1", "1-Mar"), ("SEP2", "2-Sep"), ("007", "7")])
def test_an_id_that_a_spreadsheet_has_retyped_finds_its_scan(tmp_path, scan_id, retyped):
    assert boxes(study_of(tmp_path, [scan_id, "p2"], [retyped]).training) == {scan_id: [NODULE], "p2": []}


@pytest.mark.parametrize(("scan_id", "other"), [("001", "1"), ("1E5", "100000")])
def test_an_id_that_a_spreadsheet_may_have_made_of_another_labels_neither(tmp_path, scan_id, other):
    study = study_of(tmp_path, [scan_id, other], [other])
    assert study.training == [] and "ambiguous" in messages(study.problems)
    assert boxes(study_of(tmp_path, [], [scan_id, other]).training) == {scan_id: [NODULE], other: [NODULE]}


def test_a_formula_without_a_saved_value_is_refused(scan, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["scan", "x", "y", "z", "diameter"])
    workbook.active.append(["a", "=1", "=2", "=3", "=2*2"])
    workbook.save(tmp_path / "rows.xlsx")
    with pytest.raises(LungdetError, match=r"rows\.xlsx.*formula"):
        load(scan, tmp_path / "rows.xlsx")


def test_a_table_without_rows_is_refused(tmp_path):
    with pytest.raises(LungdetError, match="has no rows"):
        study_of(tmp_path, ["p1"], [])


def test_a_scan_without_a_report_beside_our_own_is_not_healthy(tmp_path):
    for number in range(2):
        write_series(tmp_path / f"scans/p{number}", ct_slices(series=f"1.2.{number}", PatientID=f"MRN-{number}"))
    found = Result(find_scans(tmp_path / "scans")[0], Findings.of([[*MARK_MM, 4, 4, 4]]))
    write_structured_report(tmp_path / "sr/a.dcm", found, ["nodule"])
    assert list(boxes(load(tmp_path / "scans", tmp_path / "sr").training)) == ["1.2.0"]


@pytest.mark.parametrize("patient", ["MRN-1", "Anonymous", ""])
def test_another_reconstruction_of_a_study_with_a_nodule_is_not_healthy(tmp_path, patient):
    for number, study in enumerate(["1.9.1", "1.9.1", "1.9.2"]):
        tags = {"StudyInstanceUID": study, "PatientID": patient.replace("1", study)}
        write_series(tmp_path / f"scans/s{number}", ct_slices(series=f"1.2.{number}", **tags))
    assert boxes(study_of(tmp_path, [], ["s0"]).training) == {"1.2.0": [NODULE], "1.2.2": []}


@pytest.mark.parametrize("patient", ["Anonymous", "HOSPITAL7"])
def test_a_patient_id_that_everybody_has_gives_way_to_the_tables_patients(tmp_path, caplog, patient):
    for number in range(3):
        tags = {"StudyInstanceUID": f"1.9.{number}", "PatientID": patient}
        write_series(tmp_path / f"scans/s{number}", ct_slices(series=f"1.2.{number}", **tags))
    table = write(tmp_path / "rows.csv", "folder,patient,x,y,z,d\ns0,A,1,2,3,4\ns1,A,1,2,3,4\ns2,B,1,2,3,4")
    first, second, third = patient_groups([case.source for case in load(tmp_path / "scans", table).training])
    assert first == second != third
    assert "3 scan(s) have a PatientID that several people share" in caplog.text


@pytest.mark.parametrize(
    ("labelled", "other", "is_healthy"),
    [
        ("p1_lung", "p1_B30f", False),
        ("Ann/first", "Ann/second", False),
        ("Ann/sharp/a", "Ann/soft/a", False),
        ("subset0/first", "subset0/second", True),
        ("lung_001", "lung_002", True),
    ],
)
def test_a_converted_scan_that_is_named_or_filed_as_another_reconstruction(tmp_path, labelled, other, is_healthy):
    study = study_of(tmp_path, [labelled, other, "Bo/third"], [f"{labelled}.nii"])
    assert sorted(map(len, boxes(study.training).values())) == [0] * (1 + is_healthy) + [1]


def test_a_row_that_describes_a_nodule_without_its_position_is_no_healthy_scan(scan, tmp_path):
    study = load(scan, write(tmp_path / "rows.csv", "scan,x,y,z,d,side\na,,,,,left"))
    assert study.training == [] and "describes a nodule" in messages(study.problems)
    assert boxes(load(scan, write(tmp_path / "rows.csv", "scan,x,y,z,d,side\na,,,,,none")).training) == {"a": []}


def test_rows_that_go_on_in_a_second_sheet_are_refused(scan, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["scan", "x", "y", "z", "diameter"])
    workbook.active.append(["a", 1, 2, 3, 4])
    workbook.create_sheet("More").append(["a", 5, 6, 7, 8])
    workbook.save(tmp_path / "rows.xlsx")
    with pytest.raises(LungdetError, match="several sheets: Sheet, More"):
        load(scan, tmp_path / "rows.xlsx")
