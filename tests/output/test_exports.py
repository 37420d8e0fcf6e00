import json
import unicodedata
from dataclasses import replace

import pydicom
import pytest

from lungdet.output.viewers.exports import export_paths, write_exports
from lungdet.records import Result
from lungdet.scans.discovery import find_scans
from tests.scoring.cohorts import result
from tests.writing import write_series


@pytest.mark.parametrize(
    "scan_ids",
    [
        ["x" * 250 + "1", "x" * 250 + "2", "x" * 5000],
        ["肺" * 83, "a" + "肺" * 83, "caf\udce9" * 62],
        ["a/b", "a_b", "a\0b", "../a"],
        ["é", "É", "e\u0301"],
        ["x" * 250, "x" * 250 + " "],
    ],
)
def test_every_scan_gets_its_own_file_whatever_its_id(tmp_path, scan_ids):
    results = [result(scan_id, (n, 0.9)) for n, scan_id in enumerate(scan_ids)]
    write_exports(tmp_path, results, ["slicer"], ["nodule"], 0.5)
    paths = export_paths(scan_ids, ["slicer"])
    centres = [json.loads((tmp_path / path).read_text())["markups"][0]["center"][0] for path in paths]
    assert centres == list(range(len(scan_ids)))
    names = {unicodedata.normalize("NFD", path.name).lower() for path in (tmp_path / "slicer").iterdir()}
    assert len(names) == len(scan_ids)


def test_a_name_that_fits_is_not_changed():
    scan_ids = ["x" * 246, "a.1 b", "Müller"]
    assert export_paths(scan_ids, ["slicer"]) == [f"slicer/{scan_id}.mrk.json" for scan_id in scan_ids]


def test_a_long_id_gets_a_structured_report(tmp_path):
    write_series(tmp_path / "ct")
    (source,) = find_scans(tmp_path / "ct")
    write_exports(tmp_path, [Result(replace(source, scan_id="肺" * 200))], ["sr"], ["nodule"], None)
    assert [pydicom.dcmread(path).Modality for path in (tmp_path / "sr").iterdir()] == ["SR"]


def test_a_file_that_the_user_saved_during_the_run_is_not_overwritten(tmp_path):
    (tmp_path / "slicer").mkdir()
    (tmp_path / "slicer/a.mrk.json").write_text("mine")
    write_exports(tmp_path, [result("a", (0, 0.9))], ["slicer"], ["nodule"], 0.5)
    assert (tmp_path / "slicer/a.mrk.json").read_text() == "mine"
    assert "nodule 1" in (tmp_path / "export.1/slicer/a.mrk.json").read_text()
