import csv
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lungdet.errors import LungdetError
from lungdet.output.predictions import read_predictions, read_scan_ids
from lungdet.output.results import write_evaluation, write_results
from lungdet.records import Event, Result, Source
from lungdet.report.pages import write_evaluation_report
from lungdet.scoring.evaluation import evaluate
from tests.scoring.cohorts import case, random_cohort, result


def rows(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_results_are_written_as_json_and_two_tables(tmp_path):
    write_results(tmp_path, [result("a", (-1.5, 0.9), status="recovered"), result("b", status="failed")], "own.json")
    first, second = json.loads((tmp_path / "own.json").read_text())
    assert first == {
        **{"scan_id": "a", "image": "a.nii.gz", "status": "recovered", "error": "", "warnings": ["It is recovered."]},
        **{"box": [[-1.5, 0, 0, 10, 10, 10]], "label": [0], "label_scores": [0.9], "format_version": 1},
    }
    assert (second["status"], second["error"], second["box"]) == ("failed", "It is failed.", [])
    assert rows(tmp_path / "detections.csv") == [
        ["seriesuid", "coordX", "coordY", "coordZ", "probability"],
        ["a", "-1.5", "0.0", "0.0", "0.9"],
    ]
    assert [row[:5] for row in rows(tmp_path / "scans.csv")] == [
        ["scan_id", "path", "status", "error", "warnings"],
        ["a", "a.nii.gz", "recovered", "", "It is recovered."],
        ["b", "b.nii.gz", "failed", "It is failed.", ""],
    ]


def test_warnings_follow_the_error_in_the_scans_table(tmp_path):
    warnings = (Event("crop", "=It is a crop."), Event("noise", "It is noisy."))
    unusable = (*warnings, Event("blank", "Slices are blank.", "degenerate"))
    source = result("a").source
    write_results(tmp_path, [Result(source), Result(source, events=warnings), Result(source, events=unusable)])
    assert [row[2:5] for row in rows(tmp_path / "scans.csv")[1:]] == [
        ["ok", "", ""],
        ["ok", "", "'=It is a crop. It is noisy."],
        ["degenerate", "Slices are blank.", "'=It is a crop. It is noisy."],
    ]


def test_a_failure_midway_leaves_the_earlier_files(tmp_path):
    write_results(tmp_path, [result("a", (0, 0.9))])
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="JSON"):
        write_results(tmp_path, [result("b", (0, 0.9)), result("c", (np.nan, 0.9))])
    assert contents(tmp_path) == before


def test_equal_results_give_equal_bytes(tmp_path):
    for folder in ("first", "second"):
        results, cases = random_cohort(0)
        write_results(tmp_path / folder, results)
        evaluation = evaluate(results, cases, resamples=20)
        write_evaluation(tmp_path / folder, evaluation, {})
        write_evaluation_report(tmp_path / folder, evaluation, results, {}, None)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert (tmp_path / "first" / "froc.pdf").read_bytes().startswith(b"%PDF")


def test_every_nodule_and_detection_has_its_outcome(tmp_path):
    detections = result("=a", (1, 0.9), (2, 0.8), (50, 0.7), (-70, 0.6))
    write_evaluation(tmp_path, evaluate([detections], [case("=a", (0, 8), (20, 6), excluded=[(50, 4)])]), {})
    assert [",".join(row) for row in rows(tmp_path / "outcomes.csv")] == [
        "scan_id,status,kind,index,coordX,coordY,coordZ,diameter_mm,label,score,outcome,hit_by",
        "'=a,ok,nodule,0,0.0,0.0,0.0,8.0,0,0.9,found,0",
        "'=a,ok,nodule,1,20.0,0.0,0.0,6.0,0,,missed,",
        "'=a,ok,mark,0,1.0,0.0,0.0,10.0,0,0.9,hit,",
        "'=a,ok,mark,1,2.0,0.0,0.0,10.0,0,0.8,duplicate,",
        "'=a,ok,mark,2,50.0,0.0,0.0,10.0,0,0.7,excluded,",
        "'=a,ok,mark,3,-70.0,0.0,0.0,10.0,0,0.6,false_positive,",
    ]


@given(st.text("=+-@'\" \t\n,;a1é肺", min_size=1, max_size=6))
@example("=SUM(1,2)")
@example("'=1")
@example(" a ")
@example("a '")
def test_text_is_never_a_formula_and_reads_back_unchanged(tmp_path_factory, text):
    folder, detections = tmp_path_factory.mktemp("text"), result("a", (0, 0.9)).findings
    write_results(folder, [Result(Source(text, folder / "a"), detections, (Event("trial", text, "degenerate"),))])
    cells = [rows(folder / "detections.csv")[1][0], *rows(folder / "scans.csv")[1]]
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)
    for name in ("detections.csv", "detections.json"):
        (back,) = read_predictions(folder / name).results
        assert (back.source.scan_id, back.error, len(back.findings)) == (text, text, 1)
    assert read_scan_ids(folder / "scans.csv") == [text]


def test_a_file_name_that_is_not_unicode_is_still_written(tmp_path):
    write_results(tmp_path, [result("caf\udce9", (0, 0.9))])
    assert rows(tmp_path / "scans.csv")[1][0] == "caf\\udce9"


@pytest.mark.parametrize("image", ["/data/a.1.2.nii.gz", "C:\\data\\a.1.2.mhd", "/dicom/a.1.2/"])
def test_a_zoo_entry_is_named_after_its_image(tmp_path, image):
    entry = {"image": image, "box": [[1, 2, 3, 4, 4, 4], [5, 6, 7, 8, 8, 8]], "label": [0, 1], "label_scores": [-1, 2]}
    (tmp_path / "zoo.json").write_text(json.dumps([entry]))
    (back,) = read_predictions(tmp_path / "zoo.json").results
    assert (back.source.scan_id, back.status, back.findings.labels.tolist()) == ("a.1.2", "ok", [1, 0])


GOOD = {"image": "a.nii", "box": [[0, 0, 0, 5, 5, 5]], "label": [0], "label_scores": [0.5]}


def test_an_entry_with_an_error_and_no_status_has_failed(tmp_path):
    (tmp_path / "zoo.json").write_text(json.dumps([GOOD | {"error": "Out of memory."}]))
    assert read_predictions(tmp_path / "zoo.json").results[0].status == "failed"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"training": []}, "not a list"),
        ([3], "entry 1 does not name"),
        ([GOOD, GOOD], "entry 2: the scan 'a' has an earlier"),
        ([{"image": "a.nii", "box": []}], "no 'label_scores'"),
        ([GOOD | {"label_scores": [float("nan")]}], "not a finite"),
        ([GOOD | {"label_scores": [0.5, 0.4]}], "one score"),
        ([GOOD | {"box": [[0, 0, 0, 5]]}], "six numbers"),
        ([GOOD | {"box": "none"}], "lists of numbers"),
        ([GOOD | {"box": [[-9, -9, -9, -5, -5, -5]]}], "not two corners"),
        ([GOOD | {"status": "done"}], "status is 'done'"),
        ([GOOD | {"format_version": 2}], "Update lungdet"),
    ],
)
def test_bad_json_is_refused_with_its_entry_and_cause(tmp_path, entries, message):
    (tmp_path / "bad.json").write_text(json.dumps(entries))
    with pytest.raises(LungdetError, match=rf"bad\.json.*{message}"):
        read_predictions(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "text",
    [
        "a\n007",
        "\ufeffa\r\n\r\n 007 \r\n",
        '"a";;\n"007";;\n',
        "seriesuid\na\n007\n",
        "a\n007\na\n",
        "sep=,\n# Fold 0\na,checked\n007\tseen twice\n",
    ],
)
def test_scan_lists_are_read_in_their_common_forms(tmp_path, text):
    (tmp_path / "ids.csv").write_bytes(text.encode())
    assert read_scan_ids(tmp_path / "ids.csv") == ["a", "007"]
