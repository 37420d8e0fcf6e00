"""Whose scan it is, and when it was taken."""

import shutil

import pytest
from pydicom import DataElement
from pydicom.config import IGNORE

import lungdet
from lungdet.errors import LungdetError
from lungdet.labels.study import load_study
from lungdet.records import patient_groups
from tests.labels.writing import write
from tests.running import read_csv, read_json, run, write_csv
from tests.writing import chest, ct_slices, write_series, write_volume

COLUMNS = ["patient", "day", "date", "series_number", "slice_mm", "kernel"]
FAST = {"measurement": False, "second_stage": False}


@pytest.fixture
def scans(tmp_path):
    """Two visits of one patient, the later first; another patient without a valid date; and a converted scan."""
    visits = [("MRN-77", "20240301"), ("MRN-77", "2023.12.31"), ("MRN-88", "20241340")]
    for number, (patient, day) in enumerate(visits):
        tags = {"PatientID": patient, "StudyInstanceUID": f"1.9.{number}", "SeriesNumber": 4 + number}
        datasets = ct_slices(series=f"1.2.{number}", ConvolutionKernel="B30f", **tags)
        for dataset in datasets:
            dataset.add(DataElement("StudyDate", "DA", day, validation_mode=IGNORE))
        write_series(tmp_path / f"scans/s{number}", datasets)
    return write_volume(tmp_path / "scans/t.nii").parent


def detected(scans, name="out", **keys):
    run("detect", FAST | keys, input=scans, output_dir=scans.parent / name)
    rows, findings = (read_csv(scans.parent / name / table) for table in ("scans.csv", "findings.csv"))
    assert list(rows[0])[-6:] == list(findings[0])[-9:-3] == COLUMNS
    return [",".join(row[column] for column in COLUMNS) for row in rows]


def sources(scans, visits):
    table = write(scans.parent / "labels.csv", "scan,x,y,z\nt")
    study = load_study(dataset_dir=scans, annotations=table, visits=write(scans.parent / "visits.csv", visits))
    return [case.source for case in study.training]


def test_by_default_patients_are_numbered_and_no_id_or_date_reaches_a_file(scans, tmp_path):
    assert detected(scans) == [
        "patient-00001,61,,4,2.0,B30f",
        "patient-00001,0,,5,2.0,B30f",
        "patient-00002,,,6,2.0,B30f",
        "patient-00003,,,,2.0,",
    ]
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert not [tag for tag in (b"MRN-", b"20240301", b"2024-03-01") if tag in written]
    model = lungdet.load_model(**FAST)
    result = model.detect(scans / "s1")
    assert [model.detect(scans / name).patient for name in ("s2", "s0")] == ["patient-00002", "patient-00001"]
    assert [getattr(result, name) for name in COLUMNS] == ["patient-00001", 0, None, 5, 2.0, "B30f"]


def test_identify_shows_the_headers_and_a_table_overrides_them(scans, tmp_path):
    visits = write(tmp_path / "visits.csv", "scan_id;patient;date\ns2;Bo;31.01.2020\nt;Bo;1.3.2020")
    assert [row.rsplit(",", 3)[0] for row in detected(scans, identify=True, visits=visits)] == [
        "MRN-77,61,2024-03-01",
        "MRN-77,0,2023-12-31",
        "Bo,0,2020-01-31",
        "Bo,30,2020-03-01",
    ]


def test_a_patient_keeps_one_pseudonym_from_run_to_run_and_has_no_date(scans, tmp_path):
    visits = write(tmp_path / "visits.csv", "scan_id,patient,date\nt,Quixote,2020-03-01")
    keys = {"pseudonyms": tmp_path / "key.json", "identify": True}
    (alone,) = detected(shutil.copytree(scans / "s2", tmp_path / "copy/s2"), **keys)
    rows = [row.split(",")[:3] for row in detected(scans, visits=visits, **keys)]
    assert rows == [
        ["patient-k00002", "61", ""],
        ["patient-k00002", "0", ""],
        [alone.split(",")[0], "", ""],
        ["patient-k00003", "0", ""],
    ]
    assert {row["patient"] for row in read_json(tmp_path / "key.json")["scans"]} == {row[0] for row in rows}


def test_a_scan_without_a_row_stays_with_its_patient_and_is_not_timed_against_shifted_dates(scans):
    for given, days in (("2024-03-01", [61, 0]), ("2000-01-01", [0, None])):
        first, second, *_ = sources(scans, f"scan_id,patient,date\ns0,A,{given}")
        assert (second.group, second.info.patient) == (first.group, "A")
        assert [first.info.day, second.info.day] == days


def test_a_date_under_an_unknown_heading_is_not_passed_over(scans):
    with pytest.raises(LungdetError, match="'Date of scan', which is not known"):
        sources(scans, "scan_id,patient,Date of scan\nt,A,2020-01-01")


def test_the_tables_patients_decide_the_split(scans):
    groups = patient_groups(sources(scans, "scan_id,patient,day\ns0,A,5\ns1,B,\nt,a,-5"))
    assert groups[0] == groups[3] and len(set(groups)) == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-02-01", "20240213"),
        ("01/02/2024", "13/02/2024"),
        ("2/1/2024", "2/13/2024"),
        ("1 Feb 2024", "2024-02-13 00:00:00"),
    ],
)
def test_dates_are_read_as_spreadsheets_write_them(scans, first, second):
    *_, one, other = sources(scans, f"scan_id,patient,date\ns2,A,{first}\nt,A,{second}")
    assert (one.info.date, other.info.day) == ("2024-02-01", 12)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("t,A,01/02/2024,", "line 2: date could have its day or its month first"),
        ("t,A,45323,", "line 2: date cannot be read"),
        ("t,A,13/02/2024,\ns0,A,02/13/2024,", "line 3: date cannot be read"),
        ("t,A,,1.5", "line 2: day is not a whole number"),
        ("t,A,,1\nt,B,,1", "line 3: an earlier row"),
        ("MRN-77,A,,1", "line 2: scan_id could mean 2 scans"),
        ("u,A,,1", "No row of"),
        ("s0,patient-00001,,\ns2,patient-00001,,", "numbers its patients anew"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(scans, rows, cause):
    with pytest.raises(LungdetError, match=cause):
        sources(scans, f"scan_id,patient,date,day\n{rows}")


def test_the_same_number_from_two_runs_is_not_the_same_patient(tmp_path):
    for seed, name in enumerate("tu"):
        scan = write_volume(tmp_path / f"scans/{name}.nii", chest(seed))
        run("detect", FAST, input=scan, output_dir=tmp_path / name)
        rows = [row | {"verdict": "accept"} for row in read_csv(tmp_path / name / "findings.csv")]
        assert rows[0]["patient"] == "patient-00001"
        (tmp_path / "reviews").mkdir(exist_ok=True)
        write_csv(tmp_path / f"reviews/{name}.csv", rows)
    reviewed = load_study(dataset_dir=scan.parent, annotations=tmp_path / "reviews").training
    assert len(set(patient_groups([case.source for case in reviewed]))) == 2
    first, second = (sources(scan.parent, f"scan_id,patient\n{name},patient-00001")[n] for n, name in enumerate("tu"))
    assert first.identities.isdisjoint(second.identities)
