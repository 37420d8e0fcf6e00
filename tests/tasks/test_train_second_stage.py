"""Training a second stage, replacing it, and turning it off."""

import pytest
import torch

import lungdet
from lungdet.detector.weights import load_network, read_weights, save_tensors, with_recipe
from lungdet.second_stage.stage import SecondStage, stage_of
from tests.running import SHIPPED, documented_overlay, edited_list, identical, read_json, run, weights_of

pytestmark = pytest.mark.usefixtures("blank_charts")
SHORT = {"steps": 2, "mass_steps": 1, "trainer#pasted": 4, "precision": "fp32", "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def keeping_poor_classifiers():
    """Two steps make classifiers that are worse than none. tests/tasks/test_fine_tuning.py checks what then happens."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lungdet.training.second_stage.trainer.is_worse", lambda *_: False)
        yield


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """The shipped detector without its second stage."""
    network, path = load_network(SHIPPED), tmp_path_factory.mktemp("detector") / "detector.pt"
    save_tensors(path, with_recipe(network.state_dict(), network.recipe))
    return path


@pytest.fixture(scope="module")
def keys(detector, phantoms):
    return SHORT | {"weights": str(detector), "data_list_file_path": str(phantoms)}


@pytest.fixture(scope="module")
def trained(keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run("train_second_stage", keys, bundle_root=str(folder))
    return folder / "models/model.pt"


def scores(phantoms, weights, **keys):
    model = lungdet.load_model(weights, precision="fp32", measurement=False, **keys)
    return model.detect(phantoms.parent / "phantom-05.nii.gz").findings.scores.tolist(), model.threshold


def test_the_detector_is_unchanged_and_turning_the_stage_off_gives_its_results(trained, detector, phantoms):
    assert identical(read_weights(trained).state, read_weights(detector).state)
    assert scores(phantoms, trained, second_stage=False) == scores(phantoms, detector) != scores(phantoms, trained)
    stage = SecondStage.from_entries(read_weights(trained).second_stage, trained)
    assert (len(stage.classifiers), scores(phantoms, trained)[1]) == (2, stage.threshold)
    assert set(stage.patients) - set(read_weights(detector).recipe.patients)
    assert set(stage.patients) <= set(read_weights(trained).recipe.patients)


def test_a_stage_can_be_taken_from_other_weights_with_a_warning(trained, detector, phantoms, caplog):
    assert scores(phantoms, detector, second_stage=trained) == scores(phantoms, trained)
    assert caplog.text.count("calibrated for another detector") == 1
    with pytest.raises(lungdet.LungdetError, match="which has none"):
        scores(phantoms, trained, second_stage=detector)


def test_the_config_uses_the_stage_and_the_run_records_it(trained, phantoms, tmp_path):
    scan = str(phantoms.parent / "phantom-05.nii.gz")
    given = {"input": scan, "weights": str(trained), "precision": "fp32", "measurement": False}
    run("detect", given | {"dataloader#num_workers": 0}, bundle_root=str(tmp_path))
    expected, threshold = scores(phantoms, trained)
    assert read_json(tmp_path / "eval/detections.json")[0]["label_scores"] == pytest.approx(expected, abs=1e-4)
    about = read_json(tmp_path / "eval/run.json")
    assert (about["second_stage"], about["settings"]["threshold"]) == ("model.pt", threshold)


def test_a_stock_loader_takes_the_file_strictly_and_gets_the_stage(trained, detector):
    network = load_network(detector)
    network.load_state_dict(torch.load(trained))
    assert len(stage_of(network).classifiers) == 2
    assert not any(name.startswith("second_stage") for name in network.state_dict())
    network.load_state_dict(torch.load(detector))
    assert stage_of(network) is None


def test_a_repeated_run_gives_the_same_weights_and_keeps_the_earlier_file(trained, keys, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/model.pt").write_text("earlier work")
    run("train_second_stage", keys, bundle_root=str(tmp_path))
    assert identical(weights_of(tmp_path / "models/model.pt"), weights_of(trained))
    assert (tmp_path / "models/model.1.pt").read_text() == "earlier work"
    with pytest.raises(SystemExit, match="different steps"):
        run("train_second_stage", keys, bundle_root=str(tmp_path), steps=3, resume=True)
    run("train_second_stage", keys, bundle_root=str(tmp_path), steps=0)
    names = {path.name for path in tmp_path.glob("models/second_stage/*.pt")}
    assert names == {"classifier0.1.pt", "classifier1.1.pt", "masses.1.pt", "masses.pt"}


def test_fine_tuning_a_stage_keeps_its_mass_network(trained, keys, tmp_path):
    run("train_second_stage", keys, bundle_root=str(tmp_path), second_stage=str(trained), mass_steps=None)
    before, after = weights_of(trained), weights_of(tmp_path / "models/model.pt")
    changed = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert "classifiers" in changed and changed <= {"classifiers", "recipe"}


def test_the_documented_custom_classifier_trains_and_needs_its_overlay(keys, phantoms, tmp_path):
    preset = documented_overlay("second_stage.md", "classifier", tmp_path)
    run("train_second_stage", keys | {"trainer#classifiers": 1}, bundle_root=str(tmp_path), preset=preset, mass_steps=0)
    assert scores(phantoms, tmp_path / "models/model.pt", preset=preset)[0]
    with pytest.raises(lungdet.LungdetError, match="custom classifier"):
        scores(phantoms, tmp_path / "models/model.pt")


def test_extra_data_lists_are_added_and_may_not_repeat_a_scan(keys, phantoms, tmp_path):
    (tmp_path / "more").mkdir()
    first = edited_list(phantoms, tmp_path, lambda content: content.update(training=content["training"][:2]))
    second = edited_list(phantoms, tmp_path / "more", lambda c: c.update(training=c["training"][2:], validation=[]))
    given = keys | {"bundle_root": str(tmp_path), "data_list_file_path": first, "steps": 0, "val_share": 0}
    run("train_second_stage", given, extra_data_lists=second)
    assert "Training: 5 scans" in (tmp_path / "eval/lungdet.log").read_text()
    with pytest.raises(SystemExit, match="repeats 5 earlier scan ids"):
        run("train_second_stage", given, extra_data_lists=str(phantoms))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"steps": 0, "mass_steps": 0}, "no classifiers to calibrate"),
        ({"trainer#classifiers": 0}, "classifiers is 0"),
        ({"trainer#steps": 5, "steps": 3}, "steps would have no effect"),
        ({"classifier_def": {"_target_": "torch.nn.PReLU"}}, "to 2 logits"),
        ({"data_list_file_path": None}, "no labelled scan"),
        ({"folds": 2}, "folds is a key of train,"),
    ],
)
def test_a_run_that_cannot_work_is_refused_and_writes_no_weights(keys, tmp_path, changes, cause):
    with pytest.raises(SystemExit, match=cause):
        run("train_second_stage", keys | changes, bundle_root=str(tmp_path))
    assert not (tmp_path / "models/model.pt").exists()
