import itertools
import math
import time

import nibabel
import numpy as np
import pytest
import SimpleITK
import torch

from benchmarks.sabotage import started
from lungdet import cli
from lungdet.records import Scan
from lungdet.scans.phantoms import phantom, save_nifti
from tests.running import SHIPPED, edited_list, events, python, read_csv, read_json, run, run_apart

TUMOUR = (56.2, 86.3, -115.9)  # of LIDC-IDRI-0001


def detect(scans, folder, **keys):
    run("detect", {"weights": str(SHIPPED)} | keys, input=str(scans), output_dir=str(folder))
    return read_json(folder / "detections.json")


def test_evaluation_finds_the_phantoms_nodules_and_scoring_its_files_agrees(phantoms, tmp_path):
    run("evaluate", data_list_file_path=str(phantoms), bundle_root=str(tmp_path))
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert (metrics["scans"], metrics["nodules"], metrics["leakage"]["patients"]) == (3, 12, 0)
    assert metrics["sensitivity"][-1] > 0.7
    assert "shipped weights" in (tmp_path / "eval/lungdet.log").read_text()
    assert "shipped" in (tmp_path / "eval/report.html").read_text()
    predictions = str(tmp_path / "eval/detections.csv")
    run("score", predictions=predictions, data_list_file_path=str(phantoms), bundle_root=str(tmp_path))
    assert read_json(tmp_path / "eval/metrics.json")["sensitivity"] == metrics["sensitivity"]
    assert read_json(tmp_path / "eval/earlier.1/metrics.json") == metrics


def test_the_command_spares_monais_import_and_gives_what_the_config_gives(phantoms, tmp_path):
    scan = phantoms.parent / "phantom-05.nii.gz"
    done = python(
        "-X",
        "importtime",
        "-m",
        "lungdet",
        "detect",
        "--input",
        scan,
        "--output_dir",
        tmp_path / "direct",
        "--weights",
        SHIPPED,
    )
    assert " torch\n" in done.stderr
    assert " monai\n" not in done.stderr
    wired = detect(scan, tmp_path / "wired", **{"dataloader#num_workers": 0})
    assert read_json(tmp_path / "direct/detections.json") == wired


def test_degenerate_weights_never_look_like_healthy_scans(phantoms, tmp_path):
    state = torch.load(SHIPPED)
    state["classification_head.cls_logits.bias"].fill_(math.nan)
    torch.save(state, tmp_path / "nan.pt")
    keys = {"data_list_file_path": str(phantoms), "weights": str(tmp_path / "nan.pt"), "output_dir": str(tmp_path)}
    with pytest.raises(SystemExit, match="3 of 3 scans are degenerate"):
        run("evaluate", keys, export="slicer")
    faults = events(tmp_path, "nonfinite_weights")
    statuses = [read_json(tmp_path / "detections.json"), read_csv(tmp_path / "scans.csv"), faults]
    assert [[row["status"] for row in rows] for rows in statuses] == [["degenerate"] * 3] * 3
    metrics = read_json(tmp_path / "metrics.json")
    assert (metrics["statuses"]["degenerate"], metrics["missed"]) == (3, 12)
    assert "INCOMPLETE" in (tmp_path / "slicer/phantom-05.mrk.json").read_text()


def test_a_failed_scan_stays_in_the_denominator_and_fails_the_run_at_its_end(phantoms, tmp_path):
    path = edited_list(phantoms, tmp_path, lambda content: content["validation"][0].update(image="gone.nii"))
    with pytest.raises(SystemExit, match=r"1 of 3 scans failed.*gone\.nii"):
        run("evaluate", data_list_file_path=path, bundle_root=str(tmp_path))
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert (metrics["scans"], metrics["nodules"]) == (3, 12)
    assert 0 < metrics["found"] <= 8


def test_a_cohort_that_is_killed_and_resumed_gives_the_files_of_an_unbroken_run(tmp_path):
    scan = phantom(0, extent_mm=(40, 30, 24), nodules=1)[0]
    for n in range(60):
        save_nifti(Scan(np.roll(scan.hu, n, 0), scan.affine), path := tmp_path / "scans" / f"{n:03d}.nii")
        if n % 11 == 3:
            path.write_bytes(path.read_bytes()[:2000])
    keys = {"input": str(tmp_path / "scans"), "weights": str(SHIPPED), "threshold": 0.999}
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    assert run_apart("detect", keys, output_dir=str(unbroken)) == 1

    process = started(cli.run, "detect", keys | {"output_dir": str(broken)})
    while process.is_alive() and len(list(broken.glob("journal/*.json"))) < 30:
        time.sleep(0.01)
    process.kill()
    process.join()
    assert not (broken / "detections.json").exists()
    assert run_apart("detect", keys, output_dir=str(broken), resume=True) == 1
    for name in (
        "detections.json",
        "detections.csv",
        "findings.csv",
        "scans.csv",
        "health.jsonl",
        "run.json",
        "report.html",
    ):
        assert (broken / name).read_bytes() == (unbroken / name).read_bytes()
    assert sum(row["status"] == "failed" for row in read_csv(broken / "scans.csv")) == 6
    assert (broken / "lungdet.log").read_text().count(": ok, ") < 60


def test_a_resume_repeats_what_changed_and_earlier_results_are_kept(tmp_path):
    def scans_run(**keys):
        (tmp_path / "out/lungdet.log").unlink(missing_ok=True)
        detect(tmp_path / "scans", tmp_path / "out", resume=True, **keys)
        return (tmp_path / "out/lungdet.log").read_text().count(": ok, ")

    for seed, name in enumerate("ab"):
        save_nifti(phantom(seed, extent_mm=(40, 30, 24), nodules=1)[0], tmp_path / "scans" / f"{name}.nii")
    assert [scans_run(), scans_run()] == [2, 0]
    save_nifti(phantom(3, extent_mm=(40, 30, 24), nodules=1)[0], tmp_path / "scans/a.nii")
    state = torch.load(SHIPPED)
    state["regression_head.bbox_reg.bias"] += 0.01
    torch.save(state, tmp_path / "other.pt")
    assert [scans_run(), scans_run(crop_to_lungs=False), scans_run(weights=str(tmp_path / "other.pt"))] == [1, 2, 2]
    assert len(list(tmp_path.glob("out/earlier*/detections.json"))) == 4


def test_every_format_and_axis_order_of_a_real_scan_gives_the_same_findings(real_dicom, tmp_path):
    series = real_dicom / "LIDC-IDRI-0001"
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(next(series.rglob("*.dcm")).parent)
    image = SimpleITK.ReadImage(files)
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans/dicom").symlink_to(series)
    for name in ("RAS.nii", "SPL.nii", "LAI.mhd", "PIR.mha", "IRA.nrrd"):
        SimpleITK.WriteImage(SimpleITK.DICOMOrient(image, name[:3]), tmp_path / "scans" / name)
    results = detect(tmp_path / "scans", tmp_path / "out", precision="fp32", measurement=False)
    boxes = [np.array(scan["box"])[np.array(scan["label_scores"]) > 0.1] for scan in results]
    assert len(boxes) == 6
    assert math.dist(boxes[0][0, :3], TUMOUR) < 4
    assert max(np.abs(a - b).max() for a, b in itertools.combinations(boxes, 2)) < 0.5
    assert nibabel.aff2axcodes(nibabel.load(tmp_path / "scans/SPL.nii").affine) == ("S", "P", "L")


def test_the_real_study_with_two_thick_series_gives_two_results_with_warnings(real_dicom, tmp_path):
    results = detect(real_dicom / "Lung_Dx-A0002", tmp_path, export="sr")
    assert [(scan["status"], "thick slices" in scan["warnings"][0]) for scan in results] == [("ok", True)] * 2
    assert len(list(tmp_path.glob("sr/*.dcm"))) == 2


def test_a_degenerate_scan_fails_the_run_once_the_others_have_their_results(tmp_path):
    scan, _ = phantom(0, extent_mm=(96, 72, 64))
    save_nifti(Scan(scan.hu // 2, scan.affine), tmp_path / "scans/a.nii")
    save_nifti(scan, tmp_path / "scans/b.nii")
    with pytest.raises(SystemExit, match="1 of 2 scans are degenerate"):
        detect(tmp_path / "scans", tmp_path / "out")
    assert [row["status"] for row in read_csv(tmp_path / "out/scans.csv")] == ["degenerate", "ok"]
