import json

import openpyxl
import pytest

from lungdet.errors import LungdetError
from lungdet.output.predictions import read_predictions
from lungdet.output.results import write_results
from lungdet.records import Event, Result
from lungdet.scoring.evaluation import evaluate
from lungdet.tasks.score import score
from tests.labels.writing import roi, write_markups
from tests.scoring.cohorts import case, random_cohort, result

DETECTIONS = "seriesuid,coordX,coordY,coordZ,probability\n"
NODULES = "seriesuid,coordX,coordY,coordZ,diameter_mm\n"


@pytest.fixture
def run(tmp_path):
    """Scores, and returns the metrics. A string is the content of a file."""

    def run(**given):
        for key, value in given.items():
            if isinstance(value, str):
                given[key] = tmp_path / f"{key}.csv"
                given[key].write_text(value)
        absent = dict.fromkeys(["cases", "annotations", "excluded", "scans", "compare", "threshold"])
        score(**{**absent, **given}, output_dir=tmp_path / "out", seed=0)
        return json.loads((tmp_path / "out" / "metrics.json").read_text())

    return run


def test_deeplung_gets_the_official_figures(run, real_data):
    luna = real_data / "luna16"
    m = run(
        predictions=luna / "deeplung_submission.csv",
        annotations=luna / "annotations.csv",
        excluded=luna / "annotations_excluded.csv",
        scans=luna / "seriesuids.csv",
    )
    official = [0.692243, 0.768971, 0.823777, 0.865093, 0.892917, 0.917369, 0.933390]
    assert m["sensitivity"] == pytest.approx(official, abs=5e-7)
    assert m["cpm"] == pytest.approx(0.841966, abs=5e-7)
    assert (m["scans"], m["found"], m["missed"], m["false_positives"]) == (888, 1136, 50, 46078)
    assert m["cpm_ci"][0] < m["cpm"] < m["cpm_ci"][1]


@pytest.mark.parametrize(
    ("name", "lost"),
    [("detections.json", ()), ("detections.csv", ("coco", "coco_by_class", "diameter_error_mm", "undefined"))],
)
def test_scoring_our_own_files_reproduces_the_evaluation(run, tmp_path, name, lost):
    results, cases = random_cohort(0, classes=2)
    results[0] = Result(results[0].source, results[0].findings, (Event("nan", "Not finite.", "degenerate"),))
    results[1] = Result(results[1].source, events=(Event("read", "Cut short.", "failed"),))
    results[2] = Result(results[2].source, results[2].findings, (Event("nan", "Repaired.", "recovered"),))
    results[3] = Result(results[3].source)
    write_results(tmp_path / "out", results)
    scored = run(predictions=tmp_path / "out" / name, cases=cases, threshold=0.5)
    expected = evaluate(results, cases, threshold=0.5)
    for key in expected.metrics.keys() - set(lost):
        assert scored[key] == expected.metrics[key], key


def test_without_a_list_an_annotated_scan_without_detections_still_counts(run):
    m = run(predictions=DETECTIONS + "a,0,0,0,0.9\nc,0,0,0,0.1\n", annotations=NODULES + "a,0,0,0,10\nb,0,0,0,10\n")
    assert (m["scans"], m["cpm"]) == (3, 0.5)
    assert all(text in " ".join(m["warnings"]) for text in ("No --scans", "no marks: 'b'", "no nodules: 'c'"))


@pytest.mark.parametrize("name", ["detections.json", "detections.csv"])
def test_without_a_list_predictions_that_name_all_their_scans_define_it(run, tmp_path, name):
    write_results(tmp_path / "run", [result("a", (0, 0.9)), result("c")])
    keys = {"predictions": tmp_path / "run" / name, "annotations": NODULES + "a,0,0,0,10\nb,0,0,0,10\n"}
    with pytest.raises(LungdetError, match="'c' cannot be taken as healthy"):  # b may be a typo for c
        run(**keys)
    m = run(**keys | {"annotations": keys["annotations"] + "c,,,,\n"})
    assert (m["scans"], m["cpm"]) == (2, 1)
    assert "are left out: 'b'" in " ".join(m["warnings"])


def test_a_plain_list_called_scans_csv_is_not_taken_for_statuses(run):
    m = run(predictions=DETECTIONS + "a,0,0,0,0.9\nc,0,0,0,1\n", annotations=NODULES + "a,0,0,0,10\n", scans="a\nb\n")
    assert (m["scans"], m["false_positives"], m["unmatched"]["not_listed"]) == (2, 0, ["c"])


def test_a_list_narrows_a_data_list_and_a_second_set_is_compared(run):
    cases = [case("a", (0, 10), (20, 10)), case("b", (0, 10))]
    m = run(
        predictions=DETECTIONS + "a,0,0,0,1\n", compare=DETECTIONS + "a,0,0,0,1\na,20,0,0,1\n", cases=cases, scans="a"
    )
    assert (m["scans"], m["comparison"]["difference"]) == (1, -0.5)


def test_a_table_without_detections_gives_null(run):
    m = run(predictions=DETECTIONS, annotations=NODULES + "a,0,0,0,10\n")
    assert m["cpm"] is None and m["missed"] == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"annotations": NODULES + "a,0,0,0,10\n", "scans": "a"}, r"It has 'a\.mhd'; they are 'a'"),
        ({"annotations": NODULES + "a,0,0,0,10\n"}, r"It has 'a\.mhd'; they are 'a'"),
        ({"cases": [case("a")], "scans": "b"}, "lacks: 'b'"),
        ({"cases": [case("a")], "scans": "\n"}, "names no scan"),
        ({}, "--annotations"),
    ],
)
def test_a_reference_that_does_not_fit_is_refused(run, given, message):
    with pytest.raises(LungdetError, match=message):
        run(predictions=DETECTIONS + "a.mhd,0,0,0,0.9\n", **given)


def test_an_input_is_never_overwritten(run, tmp_path):
    write_results(tmp_path / "out", [result("a", (0, 0.9))], "metrics.json")
    with pytest.raises(LungdetError, match="overwrite"):
        run(predictions=tmp_path / "out" / "metrics.json", cases=[case("a")])


SEVEN = NODULES + "".join(f"s{k},0,0,0,10\n" for k in range(7))


@pytest.mark.parametrize(("name", "counts"), [("detections.json", (3, 7)), ("bare", (7, 3))])
def test_two_sets_are_compared_only_on_the_scans_that_both_have(run, tmp_path, name, counts):
    given = {}
    for key, count in zip(("predictions", "compare"), counts, strict=True):
        write_results(tmp_path / key, [result(f"s{k}", (0, 0.9)) for k in range(count)])
        rows = "".join(f"s{k},0,0,0,0.9\n" for k in range(count))
        given[key] = DETECTIONS + rows if name == "bare" else tmp_path / key / name
    comparison = run(**given, annotations=SEVEN)["comparison"]
    assert (comparison["scans"], comparison["difference"], comparison["difference_ci"]) == (3, 0, [0, 0])


@pytest.mark.parametrize(("last_row", "expected"), [("", (1, 0)), ("s1,,,,\n", (2, 0.5))])
def test_a_listed_scan_is_compared_only_if_both_files_name_it(run, last_row, expected):
    both = DETECTIONS + "s0,0,0,0,0.9\ns1,0,0,0,0.9\n"
    m = run(predictions=both, compare=DETECTIONS + "s0,0,0,0,0.9\n" + last_row, annotations=SEVEN, scans="s0\ns1")
    assert (m["comparison"]["scans"], m["comparison"]["difference"]) == expected


def test_a_part_of_a_run_saved_in_its_folder_is_compared_on_its_own_scans(run, tmp_path):
    write_results(tmp_path, [result(f"s{k}", (0, 0.9)) for k in range(7)])
    three = DETECTIONS + "".join(f"s{k},0,0,0,0.9\n" for k in range(3))
    comparison = run(predictions=three, compare=tmp_path / "detections.csv", annotations=SEVEN)["comparison"]
    assert (comparison["scans"], comparison["difference"]) == (3, 0)


@pytest.mark.parametrize(("predicted", "annotated"), [("1", "LNDb-0001"), ("LNDb-0001", "1"), ("Zoe\u0308", "Zoë")])
def test_a_scan_may_be_named_by_its_number_or_in_another_unicode_form(run, predicted, annotated):
    m = run(predictions=DETECTIONS + f"{predicted},0,0,0,0.9\n", annotations=NODULES + f"{annotated},0,0,0,10\n")
    assert (m["scans"], m["cpm"]) == (1, 1)


def test_label_files_are_scored_without_their_scans(run, tmp_path):
    for name in ("a_rad1", "a_rad2", "b/R"):
        write_markups(tmp_path / "labels" / f"{name}.mrk.json", roi((0, 0, 0)))
    m = run(predictions=DETECTIONS + "a,0,0,0,0.9\n", annotations=tmp_path / "labels")
    assert (m["scans"], m["nodules"], m["found"]) == (2, 2, 1)
    (tmp_path / "labels" / "c.json").write_text("{")
    with pytest.raises(LungdetError, match=r"c\.json"):
        run(predictions=DETECTIONS + "a,0,0,0,0.9\n", annotations=tmp_path / "labels")


def test_every_table_may_be_a_workbook(run, tmp_path):
    texts = {"predictions": DETECTIONS + "a,0,0,0,0.9", "annotations": NODULES + "a,0,0,0,10", "scans": "a\nb"}
    for key, text in texts.items():
        book = openpyxl.Workbook()
        for line in text.splitlines():
            book.active.append(line.split(","))
        book.save(tmp_path / f"{key}.xlsx")
    m = run(**{key: tmp_path / f"{key}.xlsx" for key in texts})
    assert (m["scans"], m["cpm"]) == (2, 1)


@pytest.mark.parametrize("name", ["detections.json", "detections.csv"])
def test_a_scans_warnings_are_read_back_once(tmp_path, name):
    write_results(tmp_path, [Result(result("a").source, result("a", (0, 0.9)).findings, (Event("crop", "A crop."),))])
    (back,) = read_predictions(tmp_path / name).results
    assert (back.status, back.warnings) == ("ok", ["A crop."])


def test_a_table_of_findings_names_its_empty_scans_and_keeps_their_status(tmp_path):
    (tmp_path / "findings.csv").write_text("scan_id,status,x,y,z,score\na,ok,0,0,0,0.9\nb,ok,,,,\nc,failed,,,,\n")
    results = read_predictions(tmp_path / "findings.csv").results
    assert [(len(r.findings), r.status) for r in results] == [(1, "ok"), (0, "ok"), (0, "failed")]
