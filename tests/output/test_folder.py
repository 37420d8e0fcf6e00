import json
import logging
import shutil
from pathlib import Path

import pytest

from lungdet.errors import LungdetError
from lungdet.files import write_json
from lungdet.output.folder import DETECTIONS, RESULTS, SCORES, archive, check_overwrites, logged
from lungdet.output.results import write_evaluation, write_results
from lungdet.output.viewers.exports import export_paths, write_exports
from lungdet.records import Event, Findings, Result
from lungdet.report.pages import write_evaluation_report
from lungdet.scans.discovery import find_scans
from lungdet.scoring.evaluation import evaluate
from tests.scoring.cohorts import case
from tests.writing import MARK_MM, write_series

MARKUPS, REPORT = "slicer/1.2.3.mrk.json", "sr/1.2.3.dcm"
FILES = [*SCORES, *DETECTIONS[:-1], "detections.json"]
USER_CONTENT = {
    "scans.csv": "scan_id,path,status,error,reviewer\r\n",
    "detections.csv": "seriesuid,coordX,coordY,coordZ,probability\r\na,1,2,3,0.5\r\n",
    "detections.json": '[\n{"image": "a.nii", "box": [], "label_scores": []}\n]\n',
    "report.html": "<!doctype html><title>My notes on lungdet</title>",
    "metrics.json": '{"cpm": 0.9}',
    "froc.pdf": "%PDF-1.4\n",
}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    write_series(root / "ct")
    folder, (source,) = root / "out", find_scans(root / "ct")
    results = [Result(source, Findings.of([*MARK_MM, 4, 4, 4]), (Event("crop", "It is a crop."),))]
    write_results(folder, results)
    evaluation = evaluate(results, [case("1.2.3")], resamples=0)
    write_evaluation(folder, evaluation, {})
    write_evaluation_report(folder, evaluation, results, {}, None)
    write_exports(folder, results, ["slicer", "sr"], ["nodule"], None)
    write_json(folder / "run.json", {"format_version": 1, "version": "0.1.0"})
    (folder / "health.jsonl").write_text('{"format_version": 1, "kind": "crop", "status": "ok"}\n')
    return folder


@pytest.fixture
def out(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "out")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_result_file_is_moved_and_a_second_archive_gets_its_own_folder(out, finished_run):
    before = contents(out)
    assert set(before) == {*FILES, MARKUPS, REPORT}
    archive(out, RESULTS)
    assert [path.name for path in out.iterdir()] == ["earlier.1"]
    shutil.copytree(finished_run, out, dirs_exist_ok=True)
    archive(out, RESULTS)
    assert contents(out / "earlier.1") == contents(out / "earlier.2") == before


def test_a_scans_table_without_the_warnings_column_and_a_custom_json_name_are_recognised(tmp_path):
    write_results(tmp_path, [], "own.json")
    (tmp_path / "scans.csv").write_bytes(b"scan_id,path,status,error\r\na,a.nii,ok,\r\n")
    archive(tmp_path, [*RESULTS, "own.json"])
    assert set(contents(tmp_path)) == {"earlier.1/own.json", "earlier.1/scans.csv", "earlier.1/detections.csv"}


@pytest.mark.parametrize("name", FILES)
def test_a_users_file_stops_a_run_that_would_overwrite_it_and_otherwise_stays(tmp_path, name):
    (tmp_path / name).write_bytes(USER_CONTENT.get(name, "My own work\n").encode())
    before = contents(tmp_path)
    with pytest.raises(LungdetError, match=rf"would overwrite .*{name}.*--output_dir"):
        archive(tmp_path, RESULTS)
    archive(tmp_path, RESULTS, writes=[other for other in FILES if other != name])
    assert contents(tmp_path) == before


def test_nothing_is_moved_when_a_run_is_refused(out):
    (out / "scans.csv").write_text("mine")
    before = contents(out)
    with pytest.raises(LungdetError, match="did not write"):
        archive(out, RESULTS)
    assert contents(out) == before


def test_a_users_files_stay_in_the_export_folders(out):
    write_series(out / "sr" / "ct")
    shutil.copy(next((out / "sr" / "ct").iterdir()), out / "sr" / "slice.dcm")
    (out / "sr" / "notes.txt").write_text("mine")
    (out / "slicer" / "broken.mrk.json").write_text("[1]")
    mine = set(contents(out)) - {*FILES, MARKUPS, REPORT}
    archive(out, RESULTS, writes=[*FILES, *export_paths(["1.2.3"], ["slicer", "sr"])])
    assert set(contents(out)) == mine | {f"earlier.1/{name}" for name in (*FILES, MARKUPS, REPORT)}


def test_markups_saved_again_by_slicer_are_the_users(out):
    markups = json.loads((out / MARKUPS).read_text())
    markups["markups"][0]["locked"] = False
    write_json(out / MARKUPS, markups)
    with pytest.raises(LungdetError, match=r"would overwrite .*mrk\.json"):
        archive(out, RESULTS, writes=[MARKUPS])
    archive(out, RESULTS)
    assert json.loads((out / MARKUPS).read_text()) == markups


@pytest.mark.parametrize(
    ("key", "given", "file"),
    [
        ("annotations", "slicer", MARKUPS),
        ("annotations", MARKUPS, MARKUPS),
        ("annotations", "..", REPORT),
        ("input", "sr", REPORT),
        ("scans", "scans.csv", "scans.csv"),
        ("scans", "../link", "scans.csv"),
        ("data_list_file_path", "../list.json", MARKUPS),
    ],
)
def test_an_input_is_neither_moved_nor_overwritten(out, key, given, file):
    (out.parent / "link").symlink_to(out / "scans.csv")
    write_json(out.parent / "list.json", {"training": [{"image": "ct", "markups": f"out/{MARKUPS}"}]})
    inputs = {key: out / given, "output_dir": out, "compare": None}
    with pytest.raises(LungdetError, match=f"overwrite its input .*--{key}"):
        check_overwrites(out, [file], inputs)
    archive(out, RESULTS, writes=["report.html"], inputs=inputs)
    assert (out / file).exists() and not (out / "report.html").exists()


@pytest.mark.parametrize("scans", [".", ".."])
def test_results_inside_the_folder_of_scans_are_not_inputs(out, scans):
    archive(out, RESULTS, writes=[*FILES, MARKUPS, REPORT], inputs={"input": out / scans})
    assert [path.name for path in out.iterdir()] == ["earlier.1"]


def test_a_file_in_place_of_an_export_folder_and_a_folder_in_place_of_a_file_are_refused(tmp_path):
    (tmp_path / "sr").write_text("mine")
    (tmp_path / "report.html").mkdir()
    for name in (REPORT, "report.html"):
        with pytest.raises(LungdetError, match="--output_dir"):
            archive(tmp_path, RESULTS, writes=[name])
    archive(tmp_path, RESULTS, writes=[])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "sr"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_log_gives_one_warning_and_no_traceback(tmp_path, caplog, capfd):
    (tmp_path / "lungdet.log").symlink_to("/dev/full")
    with logged(tmp_path):
        for _ in range(3):
            logging.getLogger("lungdet").warning("A line.")
    assert caplog.text.count("lungdet.log cannot be written") == 1
    assert "Traceback" not in capfd.readouterr().err
