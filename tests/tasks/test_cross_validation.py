"""A cross-validation's folder as an ensemble."""

import json
import shlex
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest

import lungdet
from lungdet import cli
from lungdet.detector.weights import file_sha256, load_network, save_tensors, with_recipe
from lungdet.geometry import RAS_TO_LPS, to_indices
from lungdet.pipeline.ensemble_folder import FoldRecord, write_record
from lungdet.tasks import cross_validation
from tests.running import SHIPPED, read_csv, read_json, run, write_overlay

pytestmark = pytest.mark.usefixtures("blank_charts")
OWN_THRESHOLD = pytest.approx(load_network(SHIPPED).recipe.threshold)


def with_crops(phantoms, folder):
    """A data list of four whole phantoms whose last nodule is not labelled, and eight crops around nodules."""
    entries, listed = read_json(phantoms)["training"][:4], []
    for n, entry in enumerate(entries):
        path, boxes = phantoms.parent / entry["image"], np.array(entry["box"])
        listed.append({"image": str(path), "box": entry["box"][:2], "label": [0, 0], "patient": f"whole-{n}"})
        image = nibabel.load(path)
        for k, voxel in enumerate(to_indices(boxes[:2, :3], RAS_TO_LPS @ image.affine)):
            low = (voxel - 12).round().astype(int).clip(0, np.array(image.shape) - 24)
            nibabel.save(image.slicer[tuple(map(slice, low, low + 24))], folder / f"crop-{n}{k}.nii")
            listed.append({"image": f"crop-{n}{k}.nii", "box": [entry["box"][k]], "label": [0], "patient": f"{n}{k}"})
    (folder / "list.json").write_text(json.dumps({"training": listed}))
    return str(folder / "list.json")


def test_the_last_log_line_detects_with_the_folds_at_their_out_of_fold_threshold(tiny, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr("lungdet.training.validation._FEW_SCANS", 1)  # else it is 0.5 at the most
    wrapper = {"_target_": "tests.custom_parts.Wrapper", "inner": "@network_def", "shift": "@my_shift"}
    overlay = write_overlay(tmp_path, {"network": wrapper, "my_shift": 0.5, "loss#hard_negatives": 9})
    keys = {"epochs": 1, "steps_per_epoch": 1, "val_share": 0, "learning_rate": 1e-6, "crop_to_lungs": False}
    keys |= {"data_list_file_path": with_crops(phantoms, tmp_path), "ckpt_dir": tmp_path / "it's #1"}
    run("train", tiny | keys, folds=2, weights=str(SHIPPED), preset=overlay)

    outcomes = read_csv(tmp_path / "eval/outcomes.csv")
    false = sorted((float(row["score"]) for row in outcomes if row["outcome"] == "false_positive"), reverse=True)
    threshold = read_json(keys["ckpt_dir"] / "ensemble.json")["threshold"]
    assert false[4] < threshold <= false[3] + 1e-4  # one for each whole scan, and none for the crops
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert (metrics["scans"], metrics["thresholds"][3]) == (12, threshold)

    command = (tmp_path / "eval/lungdet.log").read_text().splitlines()[-1].partition("run: ")[2]
    program, *words, placeholder = shlex.split(command)
    assert (program, placeholder) == ("lungdet", "SCANS")
    cli.main([*words, str(tmp_path / "crop-00.nii"), "--output_dir", str(tmp_path / "found")])
    about = read_json(tmp_path / "found/run.json")
    assert [member["weights"] for member in about["members"]] == ["fold-1/model.pt", "fold-2/model.pt"]
    assert (about["settings"]["threshold"], about["settings"]["crop_to_lungs"]) == (threshold, False)
    assert about["settings"]["overridden"] == ["my_shift", "network"]
    assert read_json(tmp_path / "found/detections.json")[0]["status"] == "ok"


def test_folds_that_do_not_go_together_get_no_command(tiny, tmp_path, monkeypatch):
    def with_own_spacing(*arguments):
        done = run_fold(*arguments)
        network = done.pipeline.network
        network.recipe = replace(network.recipe, spacing_mm=(5.0 ** arguments[-1],) * 3)
        return done

    run_fold = cross_validation._run_fold
    monkeypatch.setattr(cross_validation, "_run_fold", with_own_spacing)
    monkeypatch.setattr(cross_validation, "_write_pooled", lambda *_: None)  # its report takes seconds
    run("train", tiny, folds=2, epochs=1, steps_per_epoch=1, val_share=0, weights=str(SHIPPED))
    last = (tmp_path / "eval/lungdet.log").read_text().splitlines()[-1]
    assert "planned too differently to be used together: fold-2 has voxels" in last


def test_an_interrupted_cross_validation_is_no_ensemble(tiny, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("lungdet.tasks.cross_validation.train", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("train", tiny, folds=2, weights=str(SHIPPED))
    with pytest.raises(lungdet.LungdetError, match="was interrupted"):
        lungdet.load_model(tmp_path / "models")


@pytest.fixture
def folder(tmp_path):
    """Three finished folds, whose threshold is 0.25."""
    network = load_network(SHIPPED)
    files = [tmp_path / f"cv/fold-{n}/model.pt" for n in (1, 2, 3)]
    for file in files:
        network.classification_head.cls_logits.bias.data += 0.1
        save_tensors(file, with_recipe(network.state_dict(), network.recipe))
    write_record(tmp_path / "cv", FoldRecord(list(map(file_sha256, files)), 0.25))
    return tmp_path / "cv"


def threshold_of(weights=None, **keys):
    return lungdet.load_model(weights, measurement=False, **keys).threshold


def test_the_threshold_belongs_to_exactly_those_folds(folder, caplog):
    files = sorted(folder.glob("*/model.pt"))
    assert [threshold_of(folder), threshold_of(ckpt_dir=folder), threshold_of(files[::-1])] == [0.25] * 3
    assert not caplog.text
    assert threshold_of(files[:2]) == threshold_of(folder / "fold-1") == OWN_THRESHOLD
    assert threshold_of(folder, second_stage="shipped") == threshold_of("shipped") != OWN_THRESHOLD

    shutil.copytree(folder / "fold-1", folder / "fold-4")
    assert threshold_of(folder) == 0.25
    assert "Left out: fold-4" in caplog.text
    shutil.copy(files[0], files[1])
    assert threshold_of(folder) == threshold_of(files) == OWN_THRESHOLD
    assert "The weights in fold-2 have been replaced" in caplog.text


def test_a_folder_of_the_first_release_is_used_with_a_warning(folder, caplog):
    (folder / "ensemble.json").unlink()
    assert threshold_of(folder) == OWN_THRESHOLD
    assert "has no ensemble.json" in caplog.text
    shutil.rmtree(folder / "fold-2")
    with pytest.raises(lungdet.LungdetError, match=r"no model\.pt in fold-2"):
        threshold_of(folder)


def test_a_missing_or_stopped_fold_is_refused(folder):
    shutil.rmtree(folder / "fold-3")
    write_record(folder, FoldRecord([None, "b", "c"]))
    assert read_json(folder / "ensemble.1.json")["threshold"] == 0.25
    faults = r"fold-1 did not finish, and there is no model\.pt in fold-3.* --weights \S*/fold-2/model\.pt\.$"
    with pytest.raises(lungdet.LungdetError, match=faults):
        threshold_of(folder)


@pytest.mark.parametrize("change", [{"threshold": 2}, {"fold_weights_sha256": "a"}, {"format_version": 2}])
def test_a_damaged_or_newer_record_is_refused(folder, change):
    (folder / "ensemble.json").write_text(json.dumps(read_json(folder / "ensemble.json") | change))
    with pytest.raises(lungdet.LungdetError, match=r"ensemble\.json (is damaged|has format 2)"):
        threshold_of(folder)


def test_training_refuses_an_ensemble(folder, tiny, phantoms, tmp_path):
    with pytest.raises(SystemExit, match=r"training starts from one network.*must not have seen these patients"):
        run("train", tiny, weights=str(folder), folds=3)
    with pytest.raises(SystemExit, match="A second stage is trained for one detector"):
        run("train_second_stage", ckpt_dir=str(folder), data_list_file_path=str(phantoms), output_dir=str(tmp_path))
    assert not (folder / "model.pt").exists()
