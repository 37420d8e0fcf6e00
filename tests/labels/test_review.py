"""A findings.csv that a reviewer has filled in serves as labels."""

import csv
import datetime
import json
import re
from pathlib import Path

import openpyxl
import pytest

from lungdet.errors import LungdetError
from lungdet.labels.common import LabelOptions
from lungdet.labels.reference import read_reference
from lungdet.output.results import write_findings
from lungdet.output.viewers.slicer import write_markups
from lungdet.records import Event, Findings, Measurement, Result, Source
from lungdet.tasks.score import score
from tests.labels.writing import boxes, load, messages, only_case, write
from tests.measuring import cube
from tests.writing import write_volume

DETECTIONS = Findings.of(
    [[34, 45.4, -94, 5, 5, 5], [42, 41, -83, 6, 6, 6], [32, 42, -98, 4, 4, 4]], None, [0.9, 0.6, 0.5]
)
MEASUREMENTS = (cube([34, 45.4, -94]), Measurement(note="Too faint."), cube([32, 42, -98]))
FIRST, SECOND = [34, 45.4, -94, 3.72, 3.72, 3.72], [42, 41, -83, 6, 6, 6]
MISSED = {"coordX": "40.5", "coordY": "47", "coordZ": "-80"}
CONFIRMED = {"clean": ["accept"]}


def result(name):
    source = Source(name, Path(name))
    if name in ("failed", "degenerate"):
        return Result(source, events=(Event("broken", "Broken.", name),))
    return Result(source) if name == "clean" else Result(source, DETECTIONS, measurements=MEASUREMENTS)


def review(folder, verdicts, added=()):
    """Scans, and their findings.csv with the verdicts of each scan's rows."""
    for name in verdicts:
        write_volume(folder / "scans" / f"{name}.nii")
    path = write_findings(folder, list(map(result, verdicts)))
    rows = list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
    for row, verdict in zip(rows, (verdict for own in verdicts.values() for verdict in own), strict=True):
        row["verdict"] = verdict
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows([*rows, *added])
    return folder / "scans", path


def without_row_keys(path):
    """As version 0.2.0 wrote it."""
    return write(path, re.sub(r"(?m),(row_key|~[\w-]+),.*$", "", path.read_text(encoding="utf-8")))


def as_german_csv(path):
    rows = csv.reader(path.read_text().splitlines())
    lines = (";".join(re.sub(r"(?<=\d)\.(?=\d)", ",", cell) for cell in row) for row in rows)
    return write(path, "\ufeff" + "\r\n".join(lines))


def as_workbook(path):
    workbook = openpyxl.Workbook()
    for row in csv.reader(path.read_text().splitlines()):
        workbook.active.append([float(cell) if re.fullmatch(r"-?[\d.]+", cell) else cell or None for cell in row])
    workbook.save(path := path.with_suffix(".xlsx"))
    return path


@pytest.mark.parametrize("saved", [Path, as_german_csv, as_workbook])
def test_accepted_and_added_rows_are_nodules_rejected_ones_background_and_unsure_ones_excluded(tmp_path, saved):
    verdicts = {"a": ["Accept ", "accept", "REJECT"], "b": ["reject", "unsure", "reject"], **CONFIRMED}
    added = [{"scan_id": "b", **MISSED}, {"scan_id": "a", **MISSED, "long_axis_mm": "7.5", "verdict": "accept"}]
    scans, path = review(tmp_path, verdicts, added)
    study = load(scans, saved(path))
    assert boxes(study.training) == {
        "a": [FIRST, SECOND, [40.5, 47, -80, 7.5, 7.5, 7.5]],
        "b": [[40.5, 47, -80, 10, 10, 10]],
        "clean": [],
    }
    assert [case.excluded.boxes.tolist() for case in study.training] == [[], [SECOND], []]
    assert (study.problems, study.training[1].unsized) == ([], (0,))


def test_a_scan_that_is_unreviewed_unusable_or_absent_is_left_out_of_every_task(tmp_path):
    verdicts = {"a": ["accept"] * 3, "b": [""] * 3, "clean": [""], "failed": ["accept"], "degenerate": [""]}
    scans, path = review(tmp_path, verdicts, [{"scan_id": "degenerate", **MISSED}])
    write_volume(scans / "absent.nii")
    study = load(scans, path)
    assert only_case(study).source.scan_id == "a"
    assert all(text in messages(study.warnings) for text in ("b, clean (no verdict)", "failed (status failed)"))

    entries = [{"image": f"{name}.nii", "box": [], "label": [], "label_scores": []} for name in (*verdicts, "absent")]
    files = {
        "predictions": write(tmp_path / "found.json", entries),
        "annotations": path,
        "output_dir": tmp_path / "out",
    }
    score(**files, cases=None, excluded=None, scans=None, compare=None, seed=0, threshold=None)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["scans"] == 1


@pytest.mark.parametrize(
    ("verdicts", "added", "cause"),
    [
        ({"a": ["reject", "", "reject"]}, [], "line 3: the finding has no verdict"),
        ({"a": [""] * 3}, [{"scan_id": "a", **MISSED}], "partly reviewed"),
        ({"a": [""] * 3}, [{"scan_id": "a.nii", **MISSED}], "not reviewed"),
        ({"a": ["reject"] * 3}, [{"scan_id": "a", "verdict": "accept"}], "no position"),
        ({"clean": ["accept"]}, [{"scan_id": "clean", "slice": "7"}], "no position"),
        ({"clean": ["reject"]}, [], "no finding to reject"),
    ],
)
def test_a_review_that_leaves_a_doubt_is_a_problem_and_not_a_healthy_scan(tmp_path, verdicts, added, cause):
    scans, path = review(tmp_path, verdicts, added)
    study = load(scans, path)
    assert (study.training, len(study.set_aside)) == ([], 1)
    assert cause in messages(study.problems)
    with pytest.raises(LungdetError, match=cause):
        read_reference(path, None, verdicts, LabelOptions())


@pytest.mark.parametrize("verdict", ["", "reject"])
def test_a_row_added_to_a_scan_without_findings_is_its_review(tmp_path, verdict):
    case = only_case(load(*review(tmp_path, {"clean": [verdict]}, [{"scan_id": "clean", **MISSED}])))
    assert case.nodules.centres.tolist() == [[40.5, 47, -80]]


@pytest.mark.parametrize("verdict", ["acept", "?", "-", "accept?", "2"])
def test_an_unknown_verdict_is_an_error(tmp_path, verdict):
    with pytest.raises(LungdetError, match=r"line 2: the verdict is .* accept, reject or unsure"):
        load(*review(tmp_path, {"clean": [verdict]}))


def test_a_table_without_any_verdict_is_refused(tmp_path):
    scans, path = review(tmp_path, {"a": [""] * 3, "clean": [""]})
    with pytest.raises(LungdetError, match=r"No scan in .* is reviewed"):
        load(scans, path)
    text = path.read_text()
    with pytest.raises(LungdetError, match="has no column verdict"):
        load(scans, write(path, text.replace("verdict", "opinion")))
    with pytest.raises(LungdetError, match="without rows"):
        load(scans, write(path, text.splitlines()[0]))


def test_two_reviewers_may_each_take_some_of_the_scans(tmp_path):
    scans, first = review(tmp_path, {"a": ["accept", "reject", "reject"], "clean": [""]})
    _, second = review(tmp_path / "second", {"a": [""] * 3, **CONFIRMED})
    first.rename(second.with_name("first.csv"))
    (tmp_path / "second/scans").rename(tmp_path / "unused")
    study = load(scans, second.parent)
    assert (boxes(study.training), study.warnings) == ({"a": [FIRST], "clean": []}, [])


@pytest.mark.parametrize(
    ("scan_id", "retyped"),
    [
        ("007", "7"),
        ("3.10", "3.1"),
        ("12E3", "1.20E+04"),
        ("123456789012", "1.23457E+11"),
        ("2024-01-25", "1/25/2024"),
        ("2024-01-25", str(datetime.datetime(2024, 1, 25))),
        ("Müller", "MÃ¼ller"),
        ("-a", "'-a"),
    ],
)
def test_an_id_that_a_spreadsheet_has_changed_still_names_its_scan(tmp_path, scan_id, retyped):
    scans, path = review(tmp_path, {scan_id: ["accept", "reject", "reject"], "case7": ["reject"] * 3})
    write(path, re.sub(f"(?m)^'?{re.escape(scan_id)},", f"{retyped},", path.read_text(encoding="utf-8")))
    assert boxes(load(scans, path).training) == {scan_id: [FIRST], "case7": []}
    study = load(scans, without_row_keys(path))
    assert boxes(study.training) == {scan_id: [FIRST], "case7": []}
    assert (f"{retyped} is read as {scan_id}" in messages(study.warnings)) == (scan_id != "-a")


@pytest.mark.parametrize("time", ["", " 00:00:00"])
def test_an_id_like_a_date_does_not_name_one_with_its_numbers_in_another_order(tmp_path, time):
    scans, path = review(tmp_path, {"2024-01-05": ["accept", "reject", "reject"], "01-02-03": ["accept"] * 3})
    write(path, path.read_text().replace("2024-01-05,", f"2024-01-05{time},"))
    write_volume(scans / "2024-05-01.nii")
    (scans / "01-02-03.nii").rename(scans / "01-03-02.nii")
    study = load(scans, path)
    assert boxes(study.training) == {"2024-01-05": [FIRST]}
    assert [problem.kind for problem in study.problems] == ["unmatched_labels"]


def test_a_finding_whose_score_is_hidden_still_needs_a_verdict(tmp_path):
    scans, path = review(tmp_path, {"a": [""] * 3, **CONFIRMED})
    rows = list(csv.DictReader(path.read_text().splitlines()))
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([rows[0], *((row | {"score": ""}).values() for row in rows)])
    assert boxes(load(scans, path).training) == {"clean": []}


def test_a_nodule_that_another_reviewer_rejects_is_excluded(tmp_path):
    duplicate = {"scan_id": "a", "coordX": "42.5", "coordY": "41", "coordZ": "-83", "verdict": "reject"}
    scans, first = review(tmp_path, {"a": ["accept", "accept", "reject"]}, [duplicate])
    (folder := tmp_path / "reviews").mkdir()
    write(folder / "anna.csv", first.read_text())
    write(folder / "ben.csv", first.read_text().replace("accept", "reject", 1))
    study = load(scans, folder)
    assert (boxes(study.training), study.training[0].excluded.centres.tolist()) == ({"a": [SECOND]}, [FIRST[:3]])
    assert [warning.kind for warning in study.warnings] == ["reviewers_disagree"]


def test_a_table_without_verdicts_is_known_as_ours_by_its_statuses(tmp_path):
    scans, path = review(tmp_path, {"a": [""] * 3, "failed": [""]})
    text = "scan_id,status,finding,coordX,coordY,coordZ,diameter_mm\na,ok,1,42,41,-83,6\nfailed,failed,,,,,\n"
    with pytest.raises(LungdetError, match="has no column verdict"):
        load(scans, write(path, text))
    text = "seriesuid,coordX,coordY,coordZ,diameter_mm,finding,status,confidence\na,42,41,-83,6,1,confirmed,5\n"
    assert boxes(load(scans, write(path, text)).training)["a"] == [SECOND]
    text = "seriesuid,coordX,coordY,coordZ,diameter_mm,finding,status\na,42,41,-83,6,1,ok\n"
    assert boxes(load(scans, write(path, text)).training)["a"] == [SECOND]


def test_two_ids_that_a_spreadsheet_has_made_one_are_told_apart_by_their_row_keys_or_are_a_problem(tmp_path):
    scans, path = review(tmp_path, {"1.1": ["reject"] * 3, "1.10": ["accept"] * 3})
    write(path, path.read_text().replace("1.10,", "1.1,"))
    assert [len(case.nodules) for case in load(scans, path).training] == [0, 3]
    study = load(scans, without_row_keys(path))
    assert (study.training, "ambiguous" in messages(study.problems)) == ([], True)


def test_an_roi_of_our_export_that_is_hidden_in_slicer_is_no_nodule(scan, tmp_path):
    write_markups(path := tmp_path / "a.mrk.json", result("a"), ["nodule"])
    content = json.loads(path.read_text())
    content["markups"][0]["display"]["visibility"] = False
    del content["markups"][2]
    case = only_case(load(scan, write(path, content)))
    assert (case.nodules.boxes.tolist(), case.excluded.centres.tolist()) == ([SECOND], [FIRST[:3]])


def test_a_typo_in_the_only_accepted_row_of_a_scan_stops_the_run(tmp_path):
    scans, path = review(tmp_path, {"a": ["accept", "reject", "reject"]})
    with pytest.raises(LungdetError, match=r"line 2 \('ax'\) was added or renamed"):
        load(scans, write(path, path.read_text().replace("\na,", "\nax,", 1)))
