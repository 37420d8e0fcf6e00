"""Every id takes effect or is refused."""

import pytest
import torch
from monai.bundle import ConfigParser

from lungdet.config.ids import default_ids
from lungdet.settings import KEYS, PART_IDS
from lungdet.task_table import TASKS
from tests.running import ROOT, SHIPPED, build_trainer, events, read_json, run, write_overlay

pytestmark = pytest.mark.usefixtures("blank_charts")
BROKEN = {"_target_": "tests.custom_parts.Broken"}
SHORT = {"epochs": 1, "steps_per_epoch": 1, "batch_size": 1, "patch_size": [16] * 3, "insertion": False}
IDS = [
    (task, name)
    for task in ("train", "evaluate", "detect")
    for name in default_ids(TASKS[task].configs)
    if name != "save_execute_config"  # MONAI's own, for --tracking
]


def keys_of(task, tiny, phantoms):
    common = {name: tiny[name] for name in ("bundle_root", "data_list_file_path")} | {"weights": str(SHIPPED)}
    one_scan = {"input": str(phantoms.parent / "phantom-05.nii.gz"), "data_list_file_path": None}
    return common | {"train": SHORT, "evaluate": {}, "detect": one_scan}[task]


@pytest.mark.parametrize("task", ["train", "evaluate", "detect"])
def test_the_runs_below_succeed_without_the_broken_part(tiny, phantoms, tmp_path, task):
    run(task, keys_of(task, tiny, phantoms), preset=write_overlay(tmp_path, {}))
    assert (tmp_path / "eval/report.html").exists()


@pytest.mark.parametrize(("task", "name"), [(task, name) for task, name in IDS if name != "run"])
def test_a_broken_part_in_any_id_fails_the_run(tiny, phantoms, tmp_path, monkeypatch, task, name):
    monkeypatch.chdir(tmp_path)
    part = [BROKEN] if isinstance(default_ids(TASKS[task].configs)[name], list) else BROKEN
    keys = {key: value for key, value in keys_of(task, tiny, phantoms).items() if key != name}
    with pytest.raises((SystemExit, RuntimeError)):
        run(task, keys, preset=write_overlay(tmp_path, {name: part}))


@pytest.mark.parametrize("name", [name for name in default_ids(("score.json",)) if name != "run"])
def test_a_broken_part_in_any_id_fails_scoring(tmp_path, name):
    (tmp_path / "p.csv").write_text("seriesuid,coordX,coordY,coordZ,probability\na,0,0,1,0.9\n")
    (tmp_path / "a.csv").write_text("seriesuid,coordX,coordY,coordZ,diameter_mm\na,0,0,0,5\n")
    parser = ConfigParser(ConfigParser.load_config_file(ROOT / "configs/score.json"))
    parser.update({"predictions": str(tmp_path / "p.csv"), "annotations": str(tmp_path / "a.csv")})
    parser["bundle_root"] = str(tmp_path)
    parser.get_parsed_content("run")
    parser[name] = BROKEN
    with pytest.raises(SystemExit, match=name):
        parser.get_parsed_content("run")


def test_every_id_of_the_configs_is_a_known_key_or_part():
    assert {name for _, name in IDS} - {"run", *KEYS} == set(PART_IDS) - {"train", "validate", "trainer"}


ANCHORS = {"_target_": "monai.apps.detection.utils.anchor_utils.AnchorGeneratorWithAnchorShape"}
SGD = {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.1}


@pytest.mark.parametrize(
    ("task", "overlay", "cause"),
    [
        ("detect", {"detector_ops": ["$print(1)"]}, "detector_ops is read only by MONAI Label"),
        ("detect", {"optimizer": SGD}, "optimizer would have no effect on detect"),
        ("detect", {"backbone": BROKEN}, "'backbone' is not a key"),
        ("detect", {"inferer#_target_": "lungdet.WindowInfere"}, "Did you mean 'lungdet.WindowInferer'"),
        (
            "detect",
            {"handlers": [{"_target_": "CheckpointLoader", "load_path": "a", "load_dict": {"a": 1}}]},
            "--weights",
        ),
        ("evaluate", {"loss#hard_negatives": 3}, "loss would have no effect on evaluate"),
        ("train", {"optimizer": SGD, "learning_rate": 0.5}, "learning_rate would have no effect"),
        ("train", {"optimizer": SGD | {"params": "$[torch.zeros(1)]"}}, "none of the network's parameters"),
        ("train", {"optimizer": SGD | {"_target_": "torch.optim.LBFGS"}}, "several times in a step"),
        ("train", {"loss": {"_target_": "torch.nn.L1Loss"}}, "loss#classification_loss"),
        ("train", {"feature_extractor": BROKEN, "network_def": BROKEN}, "feature_extractor would have no effect"),
        ("train", {"network_def": {"_target_": "torch.nn.Identity"}}, "returned one tensor of shape"),
        ("train", {"train#handlers": [], "resume": True}, "resume needs lungdet.CheckpointHandler"),
        ("train", {"train#dataset#batch_size": 2}, "batch_size would have no effect"),
        ("train", {"inferer": BROKEN, "val_share": 0}, "inferer would never run"),
        ("train", {"sizes": ANCHORS, "network_def#_requires_": "@sizes"}, "sizes would have no effect"),
        ("detect", {"output_filename": "$found"}, "put ./ before it"),
        ("train", {"val_interval": "$@mining_interval"}, "val_interval refers to a default"),
    ],
)
def test_an_override_without_effect_is_refused_with_the_reason(tiny, phantoms, tmp_path, task, overlay, cause):
    with pytest.raises(SystemExit, match=cause):
        run(task, keys_of(task, tiny, phantoms), preset=write_overlay(tmp_path, overlay))
    assert not list(tmp_path.glob("models/*.pt"))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"epochs": 100, "learning_rate": 0.003, "patch_size": [64, 64, 64]}),
        ({"epochs": None, "device": "auto", "ckpt_dir": None}, {"epochs": 100}),
        ({"learning_rate": "1e-3", "patch_size": "30,30,30"}, {"learning_rate": 0.001, "patch_size": [32, 32, 32]}),
        ({"train#trainer#max_epochs": 7, "weights": str(SHIPPED)}, {"epochs": 7, "learning_rate": pytest.approx(3e-4)}),
    ],
)
def test_a_reference_to_a_key_gives_the_value_in_use(tiny, tmp_path, given, expected):
    root = tmp_path / "a #1 @b $c %d"
    names = ("epochs", "learning_rate", "patch_size", "device", "ckpt_dir", "output_dir", "bundle_root")
    recorder = {"_target_": "tests.custom_parts.Recorder", "path": str(tmp_path / "seen.pt")}
    overlay = write_overlay(tmp_path, {"+train#handlers": [recorder | {name: f"@{name}" for name in names}]})
    build_trainer(given, overlay, bundle_root=str(root), data_list_file_path=tiny["data_list_file_path"])
    seen = torch.load(tmp_path / "seen.pt")
    seen["patch_size"] = list(seen["patch_size"])
    folders = {"bundle_root": str(root), "ckpt_dir": f"{root}/models", "output_dir": f"{root}/eval"}
    expected = expected | folders | {"device": torch.device("cuda:0" if torch.cuda.is_available() else "cpu")}
    assert {name: seen[name] for name in expected} == expected


def test_a_resumed_cohort_repeats_the_scans_if_a_part_or_its_source_changed(phantoms, tmp_path):
    def scores(factor):
        (tmp_path / "scaling.py").write_text("def scale(factor):\n    return lambda scores: scores * factor\n" + note)
        step = {"_target_": "Lambdad", "keys": "label_scores", "func": {"_target_": "scaling.scale", "factor": factor}}
        keys = {"input": str(phantoms.parent / "phantom-05.nii.gz"), "bundle_root": str(tmp_path), "resume": True}
        (tmp_path / "eval/lungdet.log").unlink(missing_ok=True)
        run("detect", keys, preset=write_overlay(tmp_path, {"+postprocessing#transforms": [step]}))
        reused = "1 scans were finished before" in (tmp_path / "eval/lungdet.log").read_text()
        return read_json(tmp_path / "eval/detections.json")[0]["label_scores"][0], reused

    note = ""
    best, _ = scores(1)
    assert [scores(1), scores(0.5)] == [(best, True), (best / 2, False)]
    note = "# edited"
    assert scores(0.5) == (best / 2, False)
    assert read_json(tmp_path / "eval/run.json")["settings"]["overridden"] == ["postprocessing"]


def test_an_unexpected_exception_keeps_its_traceback_in_the_log(tiny, phantoms, tmp_path):
    with pytest.raises(RuntimeError):
        run("train", keys_of("train", tiny, phantoms), loss=dict(BROKEN))
    with pytest.raises(SystemExit, match="1 of 1 scans failed"):
        run("detect", keys_of("detect", tiny, phantoms), postprocessing=dict(BROKEN))
    assert (tmp_path / "eval/lungdet.log").read_text().count('custom_parts.py", line') == 2


def test_a_macro_is_a_use_and_a_leading_at_sign_may_be_a_path(phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preset = write_overlay(tmp_path, {"my_mode": "blended", "inferer#mode": "%my_mode"})
    run(
        "detect",
        {"dataloader::num_workers": 0},
        input=str(phantoms.parent / "phantom-05.nii.gz"),
        preset=preset,
        output_dir="@run1",
    )
    assert read_json(tmp_path / "@run1/run.json")["settings"]["overridden"] == ["inferer"]


def test_training_data_from_an_override_is_checked_against_the_validation_scans(tiny, phantoms, tmp_path):
    build_trainer(tiny | {"train#dataset#data": read_json(phantoms)["training"]}, dataset_dir=str(phantoms.parent))
    assert len(events(tmp_path / "eval", "patient_overlap")) == 1
