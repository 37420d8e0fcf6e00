import math
import shutil

import numpy as np
import pytest

import lungdet
from lungdet.cohort import following
from lungdet.pipeline.pipeline import Pipeline
from lungdet.scans.phantoms import save_nifti
from tests.followup.chests import column, course, position, visit_of
from tests.running import ROOT, exit_status, flags, read_csv, read_json, run, start_monai, write_csv
from tests.writing import ct_slices, write_series

# The diameters of five balls at each visit: stable, growing, resolved, new, and shrinking.
DIAMETERS = [(7, 7, 9, 0, 12), (7, 7 * 2 ** (1 / 3), 0, 7, 8), (7, 7 * 4 ** (1 / 3), 0, 7, 8)]
PROTOCOLS = [{}, {"kernel": 1.0}, {"slice_mm": 2.5}]
DATES = ["2023-01-01", "2023-07-02", "2023-12-31"]


@pytest.fixture(scope="module")
def visits():
    return [visit_of(number, DIAMETERS[number], **PROTOCOLS[number]) for number in range(3)]


def write_patient(folder, visits, numbers):
    for number in numbers:
        if not (folder / "scans" / f"v{number}.nii").exists():
            save_nifti(visits[number][0], folder / "scans" / f"v{number}.nii")
    rows = [{"scan_id": f"v{number}", "patient": "<b>Ann", "date": DATES[number]} for number in numbers]
    table = write_csv(folder / "table.csv", rows)
    return {
        "input": str(folder / "scans"),
        "visits": str(table),
        "output_dir": str(folder / "out"),
        "precision": "fp32",
    }


def write_dicom(folder, scan, number, **tags):
    slices = ct_slices(scan.hu, series=f"1.2.3.{number}", **{"StudyInstanceUID": f"1.2.8.{number}"} | tags)
    for index, dataset in enumerate(slices):
        dataset.ImagePositionPatient = (scan.affine @ [0, 0, index, 1])[:3].round(4).tolist()
        dataset.PixelSpacing, dataset.SliceThickness = [round(scan.affine[0, 0], 5)] * 2, round(scan.affine[2, 2], 4)
    write_series(folder, slices)


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.mark.long
def test_a_patient_is_followed_as_visits_are_added_and_after_a_review(visits, tmp_path, monkeypatch):
    out, places = tmp_path / "out", [own for _, own in visits]
    first = lungdet.follow_up(**write_patient(tmp_path, visits, (0, 1)))
    keys = write_patient(tmp_path, visits, (0, 1, 2)) | {"resume": True}
    detections, registrations = counting(monkeypatch, Pipeline, "detect"), counting(monkeypatch, following, "register")
    done = lungdet.follow_up(**keys)
    assert (len(detections), len(registrations), done.problems) == (1, 1, [])
    assert all(row in done.growth for row in first.growth)
    assert [{name: str(row[name] if row[name] is not None else "") for name in row} for row in done.growth] == read_csv(
        out / "growth.csv"
    )

    stable, growing, resolved, new, shrinking = (course(done.growth, "v0", place) for place in places[0][:5])
    assert column(stable, "change") == ["baseline", "stable", "stable"]
    assert column(growing, "change") == ["baseline", "growing", "growing"]
    assert column(resolved, "change") == ["baseline", "resolved", "absent"]
    assert column(new, "change") == ["absent", "new", "stable"]
    assert column(shrinking, "change") == ["baseline", "shrinking", "stable"]
    assert [column(rows, "lung_rads") for rows in (stable, growing, new)] == [
        ["3", "2", "2"],
        ["3", "4B", "4B"],
        ["1", "4A", "3"],
    ]
    assert column(growing, "doubling_days")[1:] == pytest.approx([182, 182], rel=0.2)
    assert column(stable, "doubling_days") == [None] * 3 and "slices of 2.5 mm" in stable[2]["note"]
    assert stable[0]["volume_mm3"] == pytest.approx(math.pi / 6 * 7**3, rel=0.15)
    assert resolved[1]["volume_mm3"] is None and np.linalg.norm(position(resolved[1]) - places[1][2]) < 1.5
    findings = {(row["scan_id"], int(row["finding"])): row for row in read_csv(out / "findings.csv")}
    followed = [row for row in done.growth if row["finding"]]
    assert sorted((row["scan_id"], row["finding"]) for row in followed) == sorted(findings)
    assert all((position(row) == position(findings[row["scan_id"], row["finding"]])).all() for row in followed)
    assert column(done.visits, "lung_rads") == ["4A", "4B", "4B"] and column(done.visits, "date") == DATES
    assert f"Nodule {growing[0]['nodule']}, solid and growing" in done.visits[1]["reason"]
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;Ann" in page and "<b>Ann" not in page and "Doubles in" in page and "No picture" not in page

    monkeypatch.setattr(following, "read_scan", None)
    assert lungdet.follow_up(**keys | {"visits": shutil.copy(out / "visits.csv", tmp_path)}).growth == done.growth
    monkeypatch.undo()

    review = [row for row in read_csv(out / "findings.csv") if row["scan_id"] == "v1"]
    for row in review:
        row["verdict"] = "accept" if int(row["finding"]) == growing[1]["finding"] else "reject"
    reviewed = lungdet.follow_up(**keys, annotations=write_csv(out / "reviewed.csv", review))
    for name in ("nodule", "finding", "change"):
        assert column(reviewed.growth, name) == column(growing, name)
    # The first visit has two balls of 4A that its reader did not see at the second.
    assert column(reviewed.visits, "lung_rads") == [None, "4B", "4B"] and "no labels" in reviewed.visits[0]["reason"]

    both = [row for row in read_csv(out / "findings.csv") if row["scan_id"] != "v2"]
    for row in both:
        row["verdict"] = "accept" if int(row["finding"]) == stable[int(row["scan_id"][1])]["finding"] else "reject"
        if row["scan_id"] == "v1":
            row |= {"volume_mm3": 400, "mean_axis_mm": 9.1}
    corrected = lungdet.follow_up(**keys, annotations=write_csv(out / "reviewed.csv", both)).growth[1]
    assert (corrected["mean_axis_mm"], corrected["change"], corrected["lung_rads"]) == (9.1, "growing", "4B")

    (out / "visits.csv").write_text((out / "visits.csv").read_text().replace("2023", "2022"))
    with pytest.raises(lungdet.LungdetError, match=r"overwrite .*visits\.csv"):
        lungdet.follow_up(**keys)


@pytest.mark.long
def test_a_cohort_in_dicom_goes_on_past_its_bad_patients_under_pseudonyms(visits, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    (first, places), (second, _), (thick, _) = visits
    part, _ = visit_of(3, DIAMETERS[0], heights=(0.0, 0.38))
    series = [
        ("Smith", first, "20200101", {}),
        ("Smith", thick, "20200101", {"StudyInstanceUID": "1.2.8.0"}),
        ("Smith", second, "20200601", {"Modality": "MR"}),
        ("Smith", part, "20210101", {}),
        ("Jones", thick, "20200101", {}),
        ("Jones", visit_of(0, (), seed=1, slice_mm=2.5)[0], "20210101", {}),
    ]
    for number, (name, scan, date, tags) in enumerate(series):
        write_dicom(scans / name / str(number), scan, number, PatientID=name, StudyDate=date, **tags)
    with pytest.raises(SystemExit, match="1 of 5 scans failed"):
        run("follow_up", input=str(scans), output_dir=str(out), pseudonyms=str(tmp_path / "key.json"))

    (passed_over,) = read_csv(out / "passed_over.csv")
    assert (passed_over["scan_id"], passed_over["chosen"]) == ("scan-00004", "scan-00003")
    table, growth = read_csv(out / "visits.csv"), read_csv(out / "growth.csv")
    assert column(table, "day") == ["0", "366", "0", "152", "366"] and not any(column(table, "date"))
    assert [table[index]["lung_rads"] for index in (1, 3, 4)] == ["0", "0", "0"]
    assert "same chest" in table[1]["reason"] and table[3]["status"] == "failed" and "cut off" in table[4]["reason"]
    assert {row["change"] for row in growth if row["scan_id"] == table[1]["scan_id"]} == {"indeterminate"}
    assert column(course(growth, "scan-00003", places[0]), "change") == ["baseline", "indeterminate", "stable"]
    assert column(course(growth, "scan-00003", places[4]), "change") == ["baseline", "indeterminate", "not_covered"]
    for file in (path for path in out.rglob("*") if path.is_file() and path.suffix not in (".pictures", ".html")):
        assert not [word for word in ("Smith", "Jones", "1.2.8.", "2020-01", "20200101") if word in file.read_text()]
    assert "Smith" not in (out / "report.html").read_text()


def test_nodules_under_the_threshold_are_looked_for_and_not_called_new(visits, tmp_path):
    keys, places = write_patient(tmp_path, visits, (0, 1)), visits[1][1]
    points = [{"scan_id": "v1", "coordX": x, "coordY": y, "coordZ": z} for x, y, z in places[[0, 1, 3]]]
    done = lungdet.follow_up(**keys, threshold=1.0, annotations=write_csv(tmp_path / "points.csv", points))
    assert column(done.growth, "change") == ["baseline", "stable", "baseline", "growing", "absent", "new"]
    assert not any(column(done.growth, "finding"))
    outside = write_csv(tmp_path / "points.csv", [*points, points[0] | {"scan_id": "v0", "coordZ": 900}])
    again = lungdet.follow_up(**keys, threshold=1.0, annotations=outside, resume=True)
    assert "outside the scan" in again.problems[0] and column(again.growth, "change") == column(done.growth, "change")


def test_two_converted_scans_of_one_day_are_one_study_only_if_they_lie_together(visits, tmp_path):
    for number, (scan, _) in enumerate(visits):
        save_nifti(scan, tmp_path / "scans" / f"v{number}.nii")
    save_nifti(visit_of(0, (), slice_mm=2.5)[0], tmp_path / "scans" / "thick.nii")
    days = {"v0": ("A", 0), "thick": ("A", 0), "v1": ("B", 0), "v2": ("B", 0)}
    table = write_csv(tmp_path / "table.csv", [{"scan_id": k, "patient": p, "day": d} for k, (p, d) in days.items()])
    done = lungdet.follow_up(tmp_path / "scans", tmp_path / "out", visits=table)
    assert column(done.visits, "scan_id") == ["v0", "v1", "v2"]
    assert len(done.problems) == 1 and "v1 and v2 are different studies with one date" in done.problems[0]


def test_a_patient_that_raises_stops_no_other_and_an_undated_one_gets_no_growth(visits, tmp_path, monkeypatch):
    small = visits[2][0]
    rows = [("a0", "A", 0), ("a1", "A", 90), ("b0", "B", 0), ("b1", "B", ""), ("c0", "C", "")]
    for name, _, _ in rows:
        save_nifti(type(small)(small.hu[:110], small.affine), tmp_path / "scans" / f"{name}.nii")
    table = write_csv(
        tmp_path / "table.csv", [dict(zip(("scan_id", "patient", "day"), row, strict=True)) for row in rows]
    )
    monkeypatch.setattr(following, "register", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="2 problems"):
        run("follow_up", input=str(tmp_path / "scans"), visits=str(table), output_dir=str(tmp_path / "out"))
    table = read_csv(tmp_path / "out" / "visits.csv")
    assert not {"1", "2", "3"} & set(column(table[:4], "lung_rads"))
    assert "ZeroDivisionError" in table[0]["reason"] and "no valid date for b1" in table[2]["reason"]
    assert {(row["patient"], row["change"]) for row in read_csv(tmp_path / "out" / "growth.csv")} == {("C", "baseline")}


def test_the_bundle_config_rates_a_lone_baseline_and_has_the_parts_of_inference(visits, tmp_path):
    keys = write_patient(tmp_path, visits, (2,))
    process = start_monai(tmp_path / "log", "run", "--config_file", "configs/follow_up.json", *flags(keys))
    assert exit_status(process) == 0
    assert column(read_csv(tmp_path / "out" / "visits.csv"), "lung_rads") == ["4A"]
    ours, detecting = (read_json(ROOT / "configs" / f"{name}.json") for name in ("follow_up", "inference"))
    differing = {name for name in ours | detecting if ours.get(name) != detecting.get(name)}
    assert differing == {"settings", "run", "detector", "detector_ops"}


def test_detect_reads_the_best_series_only_if_asked_and_follow_up_needs_sizes(visits, tmp_path):
    for number in (0, 2):
        write_dicom(tmp_path / "scans" / str(number), visits[number][0], number, StudyInstanceUID="1.2.8")
    keys = {"input": str(tmp_path / "scans"), "output_dir": str(tmp_path / "out")}
    run("detect", keys, series="best")
    assert column(read_csv(tmp_path / "out" / "scans.csv"), "scan_id") == ["1.2.3.0"]
    assert "thicker (2.5 mm)" in (tmp_path / "out" / "report.html").read_text()
    run("detect", keys, resume=True)
    assert len(read_csv(tmp_path / "out" / "scans.csv")) == 2 and not (tmp_path / "out" / "passed_over.csv").exists()
    with pytest.raises(SystemExit, match="measurement is off"):
        run("follow_up", keys, measurement=False)
