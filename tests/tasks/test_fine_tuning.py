"""Fine-tuning gives complete weights, never worse ones than it started from, and keeps to one split."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ignite.engine import Events
from scipy.special import expit

import lungdet
from lungdet.detector.weights import read_weights
from lungdet.scans.phantoms import phantom, save_nifti
from lungdet.second_stage.stage import Calibration, SecondStage
from lungdet.training.second_stage.calibration import recalibrated
from tests.labels.writing import write
from tests.running import SHIPPED, build_trainer, identical, nodule_table, read_csv, read_json, run, weights_of

pytestmark = pytest.mark.usefixtures("blank_charts")
STEP = {"weights": str(SHIPPED), "epochs": 1, "steps_per_epoch": 1, "mining_interval": 0}


def networks(path, part="second_stage"):
    return {name: value for name, value in torch.load(path).items() if name.startswith(part) and "recipe" not in name}


@pytest.fixture
def unlisted(tiny, phantoms, tmp_path):
    """The keys of a study that training has to split."""
    table = nodule_table(phantoms, tmp_path / "rows.csv")
    return tiny | STEP | {"data_list_file_path": None, "dataset_dir": str(phantoms.parent), "annotations": str(table)}


def test_new_weights_have_the_whole_second_stage_also_after_a_resume(tiny, tmp_path):
    path = tmp_path / "models/model.pt"
    for keys in ({}, {"epochs": 2, "resume": True}):
        run("train", tiny | STEP | keys, val_share=0)
        assert not identical(networks(path, "classification_head"), networks(SHIPPED, "classification_head"))
        assert identical(networks(path), networks(SHIPPED))
    assert "Whether training helped is not known" in (tmp_path / "eval/report.html").read_text()


def test_a_stage_that_was_added_later_outlasts_a_resume(tiny, tmp_path):
    keys, path = tiny | STEP | {"val_share": 0, "second_stage": False}, tmp_path / "models/model.pt"
    run("train", keys)
    assert not networks(path)
    data = {name: tiny[name] for name in ("bundle_root", "data_list_file_path")}
    run("train_second_stage", data, second_stage="shipped", steps=0, val_share=0)
    run("train", keys, epochs=2, resume=True)
    assert identical(networks(path), networks(SHIPPED))


def test_weights_from_scratch_get_the_mass_network(tiny, tmp_path):
    run("train", tiny | STEP, weights=None, val_share=0)
    assert identical(networks(tmp_path / "models/model.pt"), networks(SHIPPED, "second_stage.mass_network"))


def test_weights_that_cannot_search_for_masses_say_so_in_every_result(tiny, phantoms, tmp_path):
    run("train", tiny | STEP, val_share=0, classes="lymph_node")
    assert not networks(tmp_path / "models/model.pt")
    result = lungdet.load_model(tmp_path / "models/model.pt").detect(phantoms.parent / "phantom-05.nii.gz")
    assert "were not searched for: the weights were trained for other targets" in " ".join(result.warnings)


def test_harmful_training_leaves_the_starting_weights_and_says_so(tiny, tmp_path):
    run("train", tiny | STEP, steps_per_epoch=4, learning_rate=0.03, average_decay=0)
    for part in ("feature_extractor", "classification_head", "second_stage"):
        assert identical(networks(tmp_path / "models/model.pt", part), networks(SHIPPED, part))
    for name in ("lungdet.log", "report.html"):
        assert "Training did not improve on the starting weights" in (tmp_path / "eval" / name).read_text()
    assert not identical(read_weights(tmp_path / "models/checkpoint.pt").state, read_weights(SHIPPED).state)


def test_weights_that_beat_the_start_replace_it(tiny, tmp_path):
    trainer = build_trainer(tiny | STEP, second_stage=False, average_decay=0)
    head = trainer.network.classification_head.cls_logits
    with torch.no_grad():  # only the starting weights rank the nodules last
        head.weight.neg_()
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: head.weight.data.neg_())
    trainer.run()
    assert [entry["epoch"] for entry in trainer.handlers[2].history if entry["best"]][-1] == 1
    assert "Training helped" in trainer.handlers[2].verdict
    assert identical(weights_of(tmp_path / "models/model.pt"), dict(trainer.optimization.state_dict()["average"]))


def test_the_threshold_is_set_anew_for_the_new_detector_if_there_are_enough_scans():
    stage = SecondStage((), None, (-1024, 400), Calibration(2.0, -1.0), threshold=0.9)
    scans = [SimpleNamespace(nodule_scores=np.array([0.9]), false_scores=expit([n, -3.0])) for n in (1, 0, -1)]
    assert recalibrated(stage, scans, [0, 1]) is None
    assert recalibrated(stage, scans, [0, 1, 2]).threshold == pytest.approx(expit(-2), abs=0.001)


def test_classifiers_that_are_worse_than_those_before_or_than_none_are_not_kept(phantoms, tmp_path):
    keys = {"data_list_file_path": phantoms, "weights": SHIPPED, "bundle_root": tmp_path, "precision": "fp32"}
    keys |= {"steps": 2, "mass_steps": 0, "trainer#pasted": 4, "learning_rate": 0.1}
    run("train_second_stage", keys)
    assert identical(networks(tmp_path / "models/model.pt"), networks(SHIPPED))
    run("train_second_stage", keys, second_stage=False, mass_steps=1)
    assert not networks(tmp_path / "models/model.pt", "second_stage.classifiers")


def test_the_second_stage_and_the_evaluation_keep_the_detectors_split(unlisted, tmp_path):
    run("train", unlisted, seed=7, test_share=0.4, val_share=0.4)
    split = (tmp_path / "models/split.json").read_text()
    before = read_weights(tmp_path / "models/model.pt").recipe.split
    assert list(map(len, before)) == [3, 2, 3]
    data = {name: unlisted[name] for name in ("bundle_root", "dataset_dir", "annotations")}
    run("train_second_stage", data, steps=0)
    assert read_weights(tmp_path / "models/model.pt").recipe.split == before
    assert (tmp_path / "models/split.json").read_text() == split
    run("evaluate", data)
    metrics = read_json(tmp_path / "eval/metrics.json")
    assert (metrics["scans"], metrics["leakage"]["patients"]) == (3, 0)


def test_a_split_is_not_used_for_other_scans_with_the_same_ids(unlisted, phantoms, tmp_path):
    run("train", unlisted, val_share=0)
    (others := tmp_path / "others").mkdir()
    for seed in range(8):
        save_nifti(phantom(100 + seed, extent_mm=(60, 50, 40), nodules=0)[0], others / f"phantom-0{seed}.nii.gz")
    table = write(tmp_path / "others.csv", "scan,x,y,z\nphantom-00")
    run("evaluate", bundle_root=tmp_path, dataset_dir=others, annotations=table)
    assert len(read_csv(tmp_path / "eval/scans.csv")) == 8


def test_fine_tuned_weights_report_a_real_cancer(tiny, real_data, tmp_path):
    run("train", tiny | STEP, val_share=0)
    model = lungdet.load_model(tmp_path / "models/model.pt", measurement=False)
    findings = model.detect(real_data / "more_scans/113_HM10395.nii.gz").findings
    assert findings.diameters[findings.scores >= model.threshold].max() > 60
