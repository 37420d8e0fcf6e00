"""findings.csv, and the measurements in the journal."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lungdet
from lungdet.errors import LungdetError
from lungdet.output.folder import RESULTS, archive
from lungdet.output.journal import Journal
from lungdet.output.results import write_findings
from lungdet.records import Event, Findings, Measurement, Result, Source
from tests.measuring import cube

HEADER = (
    "scan_id,status,warnings,finding,coordX,coordY,coordZ,score,label,side,slice,volume_mm3,diameter_mm,"
    "long_axis_mm,short_axis_mm,mean_hu,type,solid_mm,calcified,verdict,note,box_mm,scan_name,row_key,"
    "patient,day,date,series_number,slice_mm,kernel,mean_axis_mm,solid_mean_mm,longest_axis_mm"
)
DETECTIONS = Findings.of([[34, 45.4, -94, 5, 5, 5], [-1.234, 2, 3, 6, 7, 8], [0, 0, 0, 4, 4, 4]], None, [0.9, 0.6, 0.1])
MEASUREMENTS = (replace(cube([34, 45.4, -94]), side="left", slice=3), Measurement(note="Too faint."))
FOUND = Result(Source("a", Path("a.nii")), DETECTIONS, (Event("crop", "A crop."),), MEASUREMENTS)
CLEAN = Result(Source("b", Path("b.nii")), DETECTIONS[2:])
FAILED = Result(Source("c", Path("c.nii")), events=(Event("unreadable_scan", "Cut short.", "failed"),))


def test_each_finding_has_a_row_and_so_has_each_scan_without_one(tmp_path):
    header, *rows = write_findings(tmp_path, [FOUND, CLEAN, FAILED]).read_text().splitlines()
    assert header == HEADER
    assert [row.rpartition(",~")[0] for row in rows] == [
        "a,ok,A crop.,1,34.0,45.4,-94.0,0.9,0,left,3,27.0,3.72,3.0,,,solid,,False,,,5.0,a",
        "a,ok,A crop.,2,-1.23,2.0,3.0,0.6,0,,,,,,,,,,,,Too faint.,7.0,a",
        "b,ok" + "," * 21 + "b",
        "c,failed" + "," * 19 + '"No usable result, so nodules may be missing. Cut short.",,c',
    ]
    assert list(FOUND.rows()[0]) == HEADER.split(",")


def test_the_journal_gives_the_measurements_back_and_opens_the_first_format(tmp_path):
    journal = Journal(tmp_path)
    journal.save("a", FOUND)
    loaded = journal.load("a", FOUND.source)
    assert loaded.rows() == FOUND.rows()
    for name in ("fraction", "affine"):
        assert np.array_equal(getattr(loaded.measurements[0].outline, name), getattr(MEASUREMENTS[0].outline, name))
    assert np.array_equal(loaded.measurements[0].long_axis_points_mm, MEASUREMENTS[0].long_axis_points_mm)

    entry = json.loads((tmp_path / "a.json").read_text())
    entry["measurements"][0]["outline"]["data"] = "AAAA"
    (tmp_path / "a.json").write_text(json.dumps(entry))
    assert journal.load("a", FOUND.source) is None
    del entry["measurements"]
    (tmp_path / "a.json").write_text(json.dumps(entry | {"format_version": 1}))
    assert len(journal.load("a", FOUND.source).findings) == 3


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("False,,", "False,accept,"),
        lambda text: text + "b,,,,1,2,3\r\n",
        lambda text: text.replace(",", ";"),
    ],
)
def test_a_rerun_moves_an_untouched_table_aside_and_never_a_reviewed_one(tmp_path, edit):
    text = (path := write_findings(tmp_path, [FOUND, CLEAN, FAILED])).read_bytes().decode()
    archive(tmp_path, RESULTS)
    assert (path.exists(), (tmp_path / "earlier.1/findings.csv").exists()) == (False, True)

    path.write_bytes(reviewed := edit(text).encode())
    with pytest.raises(LungdetError, match="may hold a review"):
        archive(tmp_path, RESULTS)
    archive(tmp_path, RESULTS, writes=["report.html"])  # as training does
    assert write_findings(tmp_path, [CLEAN]).name == "findings.1.csv"  # as if it was saved during the run
    assert path.read_bytes() == reviewed


WITH_A_NEW_FIELD = """
from pathlib import Path
from lungdet.output.results import write_findings
from lungdet.output.journal import Journal
from lungdet.records import *

result = Result(Source("a", Path("a")), Findings.of([[1] * 6]), measurements=(Measurement(sphericity=0.8765),))
Journal(Path()).save("a", result)
write_findings(Path(), [Journal(Path()).load("a", result.source)])
"""


def test_a_new_field_takes_one_line_and_moves_no_column(tmp_path):
    package = shutil.copytree(Path(lungdet.__file__).parent, tmp_path / "lungdet")
    last = '_column("Longest axis", "mm", 2)\n'
    records = (package / "records.py").read_text(encoding="utf-8")
    field = '    sphericity: float | None = _column("Sphericity", "", 2)\n'
    (package / "records.py").write_text(records.replace(last, last + field), encoding="utf-8")
    subprocess.run([sys.executable, "-c", WITH_A_NEW_FIELD], cwd=tmp_path, check=True)
    (row,) = csv.DictReader((tmp_path / "findings.csv").read_text().splitlines())
    assert (list(row), row["sphericity"]) == ([*HEADER.split(","), "sphericity"], "0.88")
