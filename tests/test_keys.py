import json
import shutil

import pytest

from lungdet import cli
from lungdet.config.keys import DERIVED
from lungdet.settings import KEYS, Settings
from tests.running import ROOT, exit_status, flags, python, read_json, run, start_monai

pytestmark = pytest.mark.usefixtures("blank_charts")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"learning_rat": 5}, "'learning_rat' is not a key. Did you mean 'learning_rate'"),
        ({"epochs": "ten"}, "epochs is 'ten', but must be a whole number"),
        ({"epochs": 0}, "a whole number over 0"),
        ({"precision": "fp61"}, "Did you mean 'fp16'"),
        ({"patch_size": "64,64"}, "three whole numbers"),
        ({"amp": "false", "precision": "bf16"}, "Give only one"),
        ({"dataset_dir": "nowhere"}, "nowhere, which does not exist"),
        ({"weights": "nowhere.pt"}, "nowhere.pt does not exist"),
        ({"weights": str(ROOT / "LICENSE")}, "LICENSE is not a PyTorch file"),
        ({"device": "cuda:99"}, "does not have"),
        ({"zebra": 1}, "'zebra' is not a key. `lungdet"),
        ({"architecture": "resnet18"}, "must be one of compact, resnet50"),
        ({"train#dataloader#num_worker": 1}, "no argument 'num_worker'. Did you mean 'num_workers'"),
        ({"train#loader#num_workers": 1}, "loader"),
        ({"data_list_file_path": None}, "no labelled scan to train on"),
        ({"input": "."}, "a key of detect"),
    ],
)
def test_bad_input_stops_the_run_with_its_cause_and_leaves_no_weights(tiny, tmp_path, keys, cause):
    words = [word for name, value in (tiny | keys).items() for word in (f"--{name}", str(value))]
    with pytest.raises(SystemExit, match=cause):
        cli.main(["train", *words])
    assert not list(tmp_path.rglob("*.pt"))


def test_monais_command_refuses_a_mistyped_key_in_its_last_line():
    done = python("-m", "monai.bundle", "run", "--config_file", "configs/train.json", "--epocs", 5)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("lungdet: error: 'epocs' is not a key. Did you mean 'epochs'?")


def test_a_copied_bundle_takes_the_zoos_command_line_and_awkward_values(phantoms, tmp_path):
    for name in ("configs", "scripts", "models"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "lungdet.py", tmp_path)
    with (tmp_path / "scripts/lungdet/__init__.py").open("a") as package:
        package.write('__version__ = "the copy"')
    shutil.copy(phantoms.parent / "phantom-05.nii.gz", tmp_path / "scan#1.nii.gz")
    command = (
        "-m monai.bundle run --meta_file configs/metadata.json --config_file configs/inference.json --logging_file "
        "configs/logging.conf --whether_raw_luna16 true --amp false --dataloader#num_workers 1 --infer_patch_size "
        "[192,192,80] --output_filename result_luna16_fold0.json --input scan#1.nii.gz --output_dir 2024_01"
    )
    (weights := tmp_path / "a #1 @b $c %d").mkdir()
    shutil.move(tmp_path / "models/model.pt", weights)
    done = python(*command.split(), "--ckpt_dir", weights, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert read_json(tmp_path / "2024_01/result_luna16_fold0.json")[0]["scan_id"] == "scan#1"
    about = read_json(tmp_path / "2024_01/run.json")
    assert (about["version"], about["precision"], about["settings"]["window"]) == ("the copy", "fp32", [192, 192, 80])


def test_the_score_config_runs_under_monai(tmp_path):
    (tmp_path / "p.csv").write_text("seriesuid,coordX,coordY,coordZ,probability\na,0,0,1,0.9\n")
    (tmp_path / "a.csv").write_text("seriesuid,coordX,coordY,coordZ,diameter_mm\na,0,0,0,5\nb,0,0,0,5\n")
    keys = ["--predictions", tmp_path / "p.csv", "--annotations", tmp_path / "a.csv", "--output_dir", tmp_path]
    assert exit_status(start_monai(tmp_path / "stdout", "run", "--config_file", "configs/score.json", *keys)) == 0
    assert read_json(tmp_path / "metrics.json")["cpm"] == 0.5


def test_an_overlay_may_hold_expressions_and_yamls_small_numbers(tiny, tmp_path):
    (tmp_path / "mine.yaml").write_text("learning_rate: 1e-3\nname: mine\nckpt_dir: \"$@bundle_root + '/' + @name\"")
    run("train", tiny, preset=str(tmp_path / "mine.yaml"), device="$torch.device('cpu')")
    assert (tmp_path / "mine/model.pt").exists()


def test_help_lists_every_key_with_its_default(capsys):
    cli.main(["--help"])
    text = capsys.readouterr().out
    assert [name for name in KEYS if f"--{name} [" not in text] == []
    assert "--batch_size [4]" in text


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.json")), ids=lambda path: path.name)
def test_the_configs_show_the_defaults_that_help_states(path):
    keys = {key: value for key, value in json.loads(path.read_text()).items() if key in KEYS}
    assert Settings.of({key: value for key, value in keys.items() if value != DERIVED.get(key)}) == Settings()


def test_bundle_root_may_stand_beside_both_folders_and_a_repeated_key_is_named(tiny, tmp_path, capsys):
    keys = tiny | {"ckpt_dir": tmp_path / "a", "output_dir": tmp_path / "b", "val_share": 0}
    cli.main(["train", *flags(keys), "--epochs", "1"])
    assert (tmp_path / "a/model.pt").exists()
    assert "--epochs is given again" in capsys.readouterr().err
