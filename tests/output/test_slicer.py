import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK

from lungdet.errors import LungdetError
from lungdet.output.ownership import written_by_lungdet
from lungdet.output.viewers.slicer import write_markups
from lungdet.records import Event, Findings, Measurement, Result, Source
from tests.labels.writing import read_markups

SOURCE = Source("a", Path("a.nii"))
FINDINGS = Findings.of([[56.2, 86.3, -115.9, 23, 24, 25], [-50, 10, -150, 5, 6, 7]], [0, 1], [0.97, 0.5])
MEASURED = (Measurement("left", 43, 6512.34, 23.2, type="solid"), Measurement("right", 9, note="It failed."))
RESULTS = {
    "found": Result(SOURCE, FINDINGS, measurements=MEASURED),
    "healthy": Result(SOURCE),
    "degenerate": Result(SOURCE, events=(Event("nonfinite_output", "", "degenerate"),)),
}

# Loads each file with Slicer's own reader, then turns the first ROI by 90 degrees and saves it with Slicer's writer.
IN_SLICER = """
import json, sys, slicer, vtk
scene, application, logic = slicer.vtkMRMLScene(), slicer.vtkSlicerApplicationLogic(), slicer.vtkSlicerMarkupsLogic()
application.SetMRMLScene(scene)
logic.SetMRMLApplicationLogic(application)
logic.SetMRMLScene(scene)
assert all(logic.LoadMarkups(path) for path in sys.argv[2:])
nodes = list(scene.GetNodesByClass("vtkMRMLMarkupsNode"))
print(json.dumps([[n.GetName(), *([*n.GetCenter(), *n.GetSize()] if hasattr(n, "GetSize") else [])] for n in nodes]))
volume = nodes[0].GetMeasurement("volume_mm3").GetValueWithUnitsAsPrintableString()
print(json.dumps([volume, nodes[0].GetNthControlPointDescription(0)]))
turn = vtk.vtkTransform()
turn.RotateZ(90)
turn.RotateX(90)
nodes[0].ApplyTransform(turn)
writer = slicer.vtkMRMLMarkupsROIJsonStorageNode()
scene.AddNode(writer)
writer.SetFileName(sys.argv[1])
assert writer.WriteData(nodes[0])
"""


@pytest.fixture
def files(tmp_path):
    for name, result in RESULTS.items():
        write_markups(tmp_path / f"slicer/{name}.mrk.json", result, ["nodule", "mass"])
    return {name: tmp_path / f"slicer/{name}.mrk.json" for name in RESULTS}


def test_each_finding_is_an_roi_in_lps(files):
    markups = json.loads(files["found"].read_text())["markups"]
    assert [(m["type"], m["coordinateSystem"]) for m in markups] == [("ROI", "LPS")] * 2
    assert [m["center"] + m["size"] for m in markups] == FINDINGS.boxes.tolist()
    assert markups[1]["name"] == "mass 2: 6.0 mm, score 0.50"


def test_an_roi_holds_its_measurements_or_why_it_has_none(files):
    measured, empty = json.loads(files["found"].read_text())["markups"]
    values = {one["name"]: (one["value"], one["units"]) for one in measured["measurements"]}
    assert values == {"volume_mm3": (6512.3, "mm3"), "diameter_mm": (23.2, "mm")}
    assert empty["measurements"] == []
    assert empty["controlPoints"][0]["description"] == "side=right, slice=9. It failed."
    assert written_by_lungdet(files["found"].parents[1], files["found"])


def test_an_annotation_gets_no_score_and_a_point_no_size(tmp_path):
    findings = Findings.of([[1, 2, 3, 8, 8, 8], [4, 5, 6, 0, 0, 0]])
    write_markups(tmp_path / "a.mrk.json", Result(SOURCE, findings, (), MEASURED), ["nodule"], annotated=True)
    markups = json.loads((tmp_path / "a.mrk.json").read_text())["markups"]
    assert [(markup["type"], markup["name"]) for markup in markups] == [("ROI", "nodule 1"), ("Fiducial", "nodule 2")]
    assert read_markups(tmp_path / "a.mrk.json").centres.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_an_export_serves_as_labels_unless_the_scan_is_unusable(files):
    np.testing.assert_allclose(read_markups(files["found"]).boxes, FINDINGS.boxes)
    assert len(read_markups(files["healthy"])) == 0
    assert "INCOMPLETE" in files["degenerate"].read_text()
    with pytest.raises(LungdetError):
        read_markups(files["degenerate"])


@pytest.mark.parametrize(
    ("findings", "status", "first"),
    [(FINDINGS[:0], "ok", "No finding"), (FINDINGS[:1], "ok", "nodule 1"), (FINDINGS[:0], "failed", "INCOMPLETE")],
)
def test_each_warning_is_a_markup_without_points_or_paths(tmp_path, findings, status, first):
    source = Source("a", Path("/data/Jane Roe/a.nii"))
    events = (Event("crop", f"{source.path} is a crop."), Event("other", "It is noisy.", status))
    write_markups(tmp_path / "a.mrk.json", Result(source, findings, events, MEASURED[: len(findings)]), ["nodule"])
    head, *warnings = json.loads((tmp_path / "a.mrk.json").read_text())["markups"]
    expected = ["WARNING: This scan is a crop.", "WARNING: It is noisy."][: 2 if status == "ok" else 1]
    assert head["name"].startswith(first)
    assert [(markup["name"], markup["controlPoints"]) for markup in warnings] == [(name, []) for name in expected]


def test_an_roi_is_on_the_real_tumour(files, real_data):
    image = SimpleITK.ReadImage(real_data / "scans" / "LIDC-IDRI-0001.nii.gz")
    x, y, z = json.loads(files["found"].read_text())["markups"][0]["center"]
    assert image[image.TransformPhysicalPointToIndex((x, y, z))] > -100
    assert image[image.TransformPhysicalPointToIndex((x, y - 28, z))] < -600  # the lung in front of it


def test_slicers_own_reader_and_writer_agree_with_ours(files, tmp_path):
    python = os.environ.get("SLICER_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "from slicer import vtkMRMLScene"], capture_output=True).returncode:
        pytest.skip("needs slicer-core, here or in the interpreter that SLICER_PYTHON names")
    output = subprocess.check_output([python, "-c", IN_SLICER, tmp_path / "turned.mrk.json", *files.values()])
    (tumour, other, healthy, degenerate), (volume, description) = map(json.loads, output.splitlines())
    assert volume == "6512.3 mm3" and "type=solid" in description
    assert tumour[1:] == pytest.approx([-56.2, -86.3, -115.9, 23, 24, 25])  # Slicer works in RAS
    assert other[1:] == pytest.approx([50, -10, -150, 5, 6, 7])
    assert healthy[0].startswith("No finding")
    assert degenerate[0].startswith("INCOMPLETE")
    # The turn takes RAS (x, y, z) to (z, x, y).
    turned = read_markups(tmp_path / "turned.mrk.json").boxes
    np.testing.assert_allclose(turned, [[115.9, 56.2, -86.3, 25, 23, 24]], atol=1e-6)
