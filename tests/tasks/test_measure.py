"""Measuring through the command, the configs and Python."""

import re

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import run as run_bundle
from scipy import ndimage

import lungdet
from lungdet.geometry import ellipsoid, to_indices
from lungdet.pipeline import networks
from lungdet.records import Findings, Scan
from lungdet.scans.phantoms import save_nifti
from tests.running import ROOT, SHIPPED, build_trainer, read_csv, read_json, run, write_csv, write_overlay

CUBES = {"measurer": {"_target_": "tests.measuring.CubeMeasurer"}}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A folder with one small scan, scans/a.nii, and its nodules."""
    folder = tmp_path_factory.mktemp("study")
    shape, affine = (96, 72, 64), np.diag([1.0, 1, 1, 1])
    hu, affine[:3, 3] = np.full(shape, 30.0), (100, -50, -200)
    for centre, radii, value in [
        ((26, 36, 32), (19, 28, 28), -850),
        ((70, 36, 32), (19, 28, 28), -850),
        ((26, 30, 40), (4, 4, 4), 20),
        ((70, 40, 25), (6, 6, 6), 20),
    ]:
        hu[ellipsoid(shape, centre, radii)] = value
    hu = ndimage.gaussian_filter(hu, 0.6) + np.random.default_rng(0).normal(0, 15, shape)
    scan = Scan(hu.astype(np.int16), affine)
    nodules = Findings.of([[126, -20, -160, 8, 8, 8], [170, -10, -175, 12, 12, 12]])
    save_nifti(scan, folder / "scans/a.nii")
    return folder / "scans", scan, nodules


def findings(task, folder, **keys):
    run(task, keys, output_dir=str(folder))
    return read_csv(folder / "findings.csv")


def points_file(folder, *rows):
    (path := folder / "points.csv").write_text("scan,x,y,z\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return str(path)


def test_the_command_and_python_give_the_same_rows_with_the_drawn_size_side_and_slice(study, tmp_path):
    scans, _, nodules = study
    rows = findings("detect", tmp_path, input=str(scans), weights=str(SHIPPED), precision="fp32")
    ours = lungdet.load_model(SHIPPED, precision="fp32").detect(scans / "a.nii").rows()
    assert rows == [{name: "" if value is None else str(value) for name, value in row.items()} for row in ours]

    (row,) = (r for r in ours if np.linalg.norm([r[f"coord{a}"] for a in "XYZ"] - nodules.centres[1]) < 3)
    assert (row["side"], row["type"]) == ("left", "solid")
    assert (row["diameter_mm"], row["slice"]) == pytest.approx((12, 25), abs=1.5)
    assert read_json(tmp_path / "run.json")["measurement"] == "measurement.pt"
    assert f"a: ok, {len(rows)} finding" in (tmp_path / "lungdet.log").read_text()


@pytest.mark.parametrize(
    ("task", "overlay", "volume"),
    [("detect", CUBES, "27.0"), ("evaluate", CUBES, "27.0"), ("detect", {"measurer": None}, "")],
)
def test_a_config_replaces_the_measurer_or_turns_it_off(study, tmp_path, task, overlay, volume):
    scans, _, nodules = study
    labels = {"dataset_dir": str(scans), "annotations": points_file(tmp_path, ("a", *nodules.centres[0]))}
    keys = {"input": str(scans)} if task == "detect" else labels
    rows = findings(task, tmp_path, **keys, weights=str(SHIPPED), preset=write_overlay(tmp_path, overlay))
    assert (rows[0]["finding"], {row["volume_mm3"] for row in rows}) == ("1", {volume})
    assert read_json(tmp_path / "run.json")["settings"]["overridden"] == ["measurer"]


def test_training_does_not_measure(tiny):
    validator = next(h.validator for h in build_trainer(tiny).handlers if hasattr(h, "validator"))
    assert validator.pipeline.measuring.measurer is None


def test_weights_without_a_threshold_have_every_detection_as_a_finding_in_every_file(study, tmp_path):
    state = {name: value for name, value in torch.load(SHIPPED).items() if not name.startswith(("lungdet", "second"))}
    torch.save(state, tmp_path / "bare.pt")
    keys = {"input": str(study[0]), "weights": str(tmp_path / "bare.pt"), "export": "slicer", "measurement": False}
    rows = findings("detect", tmp_path, **keys)
    markups = [one for one in read_json(tmp_path / "slicer/a.mrk.json")["markups"] if one["type"] == "ROI"]
    assert len(rows) == len(markups) == len(read_csv(tmp_path / "detections.csv")) > 1
    assert "store no threshold" in (tmp_path / "lungdet.log").read_text()
    assert "measurement is off" in rows[0]["note"]


def test_points_are_measured_without_the_detector_and_a_resume_gives_the_same_files(study, tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "read_weights", None)
    scans, _, nodules = study
    points = points_file(tmp_path, *(("a", *centre) for centre in nodules.centres))
    keys = {"input": str(scans / "a.nii"), "annotations": points, "export": "masks,slicer"}
    rows = findings("measure", out := tmp_path / "out", **keys)
    assert [float(row["diameter_mm"]) for row in rows] == pytest.approx(nodules.diameters, rel=0.2)
    assert [row["box_mm"] for row in rows] == [row["diameter_mm"] for row in rows]

    findings("measure", out, **keys, resume=True)
    assert "1 scans were finished before" in (out / "lungdet.log").read_text()
    for name in ("findings.csv", "report.html", "masks/a.nii.gz", "slicer/a.mrk.json"):
        assert (out / name).read_bytes() == (out / "earlier.1" / name).read_bytes()
    run_bundle(config_file=str(ROOT / "configs/measure.json"), output_dir=str(tmp_path / "wired"), **keys)
    assert read_csv(tmp_path / "wired/findings.csv") == rows


def test_a_mask_is_measured_as_it_was_drawn(study, tmp_path):
    scans, scan, nodules = study
    mask = ellipsoid(scan.hu.shape, to_indices(nodules.centres[0], scan.affine), np.array([7, 4, 3]))
    save_nifti(Scan(mask.astype(np.uint8), scan.affine), tmp_path / "a_mask.nii")
    (row,) = findings("measure", tmp_path, dataset_dir=str(scans), annotations=str(tmp_path / "a_mask.nii"))
    assert float(row["volume_mm3"]) == pytest.approx(mask.sum() * np.linalg.det(scan.affine), abs=0.1)


def test_a_class_without_a_name_is_measured(study, tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,d,label\n170,-10,-175,12,2\n")
    (row,) = findings("measure", tmp_path, input=str(study[0]), annotations=str(tmp_path / "a.csv"), export="slicer")
    assert (row["label"], float(row["diameter_mm"])) == ("2", pytest.approx(12, abs=1.5))


def test_a_scan_with_only_an_unsure_finding_gets_a_warning(study, tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,d,verdict\n170,-10,-175,12,unsure\n")
    (row,) = findings("measure", tmp_path, input=str(study[0]), annotations=str(tmp_path / "a.csv"), measurement=False)
    assert (row["status"], row["finding"]) == ("ok", "")
    assert "has 1 excluded finding" in (tmp_path / "scans.csv").read_text()


def test_masks_are_written_under_pseudonyms(study, tmp_path):
    points = points_file(tmp_path, ("a", *study[2].centres[1]))
    keys = {"input": str(study[0]), "annotations": points, "pseudonyms": str(tmp_path / "key.json")}
    (row,) = findings("measure", tmp_path / "out", **keys, export="masks")
    voxels = nibabel.load(tmp_path / "out/masks/scan-00001.nii.gz").get_fdata().sum()
    assert (row["scan_name"], voxels) == ("scan-00001", pytest.approx(float(row["volume_mm3"]), rel=0.02))


def test_labels_that_cannot_be_measured_fail_the_run_and_name_nobody_under_pseudonyms(study, tmp_path, capfd):
    (labels := tmp_path / "labels").mkdir()
    (labels / "a_nodule.mrk.json").write_text('{"markups": [{"type": "ROI"}]}')
    keys = {"input": str(study[0]), "annotations": str(labels), "pseudonyms": str(tmp_path / "key.json")}
    with pytest.raises(SystemExit, match="1 of 1 scans failed") as stop:
        findings("measure", tmp_path / "out", **keys)
    (row,) = read_csv(tmp_path / "out/findings.csv")
    assert (row["scan_id"], row["status"], "a_nodule" in f"{row}{stop.value}{capfd.readouterr()}") == (
        "scan-00001",
        "failed",
        False,
    )
    with pytest.raises(SystemExit, match=r"others are written.*match no scan"):
        findings(
            "measure", tmp_path / "b", input=str(study[0]), annotations=points_file(tmp_path, ("a",), ("b", 1, 2, 3))
        )


def test_a_reviewed_table_is_measured_and_is_never_overwritten(study, tmp_path):
    scans, _, nodules = study
    keys = {"input": str(scans), "measurement": False}
    findings("measure", tmp_path, **keys, annotations=points_file(tmp_path, *(("a", *c) for c in nodules.centres)))
    verdicts, path = iter(["reject", "accept"]), tmp_path / "findings.csv"
    path.write_text(reviewed := re.sub(",,(?=Not measured)", lambda _: f",{next(verdicts)},", path.read_text()))
    for annotations in (path, tmp_path / "points.csv"):
        with pytest.raises(SystemExit, match="would overwrite"):
            findings("measure", tmp_path, **keys, annotations=str(annotations), resume=True)
    (row,) = findings("measure", tmp_path / "again", **keys, annotations=str(path))
    assert (float(row["coordX"]), path.read_text()) == (pytest.approx(nodules.centres[1, 0], abs=0.01), reviewed)


def test_python_measures_points_and_boxes_and_invents_no_size_outside_the_scan(study):
    _, scan, nodules = study
    by_box = lungdet.measure(scan.hu, nodules.boxes, scan.affine)
    assert [one.diameter_mm for one in by_box.measurements] == pytest.approx(nodules.diameters, rel=0.2)
    inside, outside = lungdet.measure(scan.hu, [nodules.centres[0], (900, 0, 0)], scan.affine).rows()
    assert inside["volume_mm3"] == pytest.approx(by_box.measurements[0].volume_mm3, rel=0.1)
    assert [outside[name] for name in ("volume_mm3", "box_mm", "slice", "side")] == [None] * 4
    with pytest.raises(lungdet.LungdetError, match="places must be"):
        lungdet.measure(scan.hu, [1, 2], scan.affine)


def test_a_review_keeps_its_numbers_corrections_and_columns_through_two_measurements(study, tmp_path):
    scans, _, nodules = study
    points = points_file(tmp_path, *[("a", *centre) for centre in nodules.centres])
    found = findings("measure", tmp_path, input=scans, annotations=points)
    rejected, accepted = found[0] | {"verdict": "reject"}, found[1] | {"verdict": "accept", "type": "Part solid"}
    accepted |= {"long_axis_mm": "13,5", "note": "Spiculated.", "Lung-RADS": "4A"}
    added = {"scan_id": "a", "coordX": 126, "coordY": -20, "coordZ": -159, "Lung-RADS": "3"}
    review = write_csv(tmp_path / "review.csv", [rejected, accepted, added])
    for name in ("first", "second"):
        rows = findings("measure", tmp_path / name, input=scans, annotations=review)
        assert [(row["finding"], row["type"], row["Lung-RADS"]) for row in rows] == [
            ("2", "part-solid", "4A"),
            ("3", "solid", "3"),
        ]
        assert (rows[0]["long_axis_mm"], rows[0]["measured_type"]) == ("13.5", "solid")
        assert rows[0]["reviewed_note"] == "Spiculated."
        assert [float(row["diameter_mm"]) for row in rows] == pytest.approx([12, 8], abs=1)
        review = tmp_path / name / "findings.csv"


def test_a_scan_that_a_mistyped_id_may_mean_is_not_written_as_healthy(study, tmp_path):
    for name in "ab":
        save_nifti(study[1], tmp_path / f"scans/{name}.nii")
    points = points_file(tmp_path, ("a", 170, -10, -175), ("bb", 170, -10, -175))
    with pytest.raises(SystemExit):
        findings("measure", tmp_path / "out", input=tmp_path / "scans", annotations=points)
    assert [row["status"] for row in read_csv(tmp_path / "out/findings.csv")] == ["ok", "failed"]


def test_training_measures_a_point_and_learns_no_scan_that_a_mistyped_id_may_mean(study, tiny, tmp_path):
    for name in "ab":
        save_nifti(study[1], tmp_path / f"scans/{name}.nii")
    points = points_file(tmp_path, ("a", 126, -20, -160), ("a", 170, -10, -175), ("bb", 170, -10, -175))
    keys = {"data_list_file_path": None, "dataset_dir": str(tmp_path / "scans"), "annotations": points}
    (case,) = build_trainer(tiny | keys, val_share=0, test_share=0).dataset.cases
    assert (case.source.scan_id, case.nodules.diameters) == ("a", pytest.approx([8, 12], abs=1))
