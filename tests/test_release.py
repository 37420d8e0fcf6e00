"""What was written for, or stored by, the first release still works. The release is taken from git history."""

import io
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch
from monai.bundle import run as run_bundle

from tests.running import ROOT, identical, python, read_json, run, weights_of, write_overlay

pytestmark = pytest.mark.usefixtures("blank_charts")
RELEASE = "ca38387"
# Every part that has state. One program, as each start costs MONAI's import.
TRAINING = {"epochs": 3, "steps_per_epoch": 3, "batch_size": 2, "patch_size": [24] * 3, "val_interval": 1}
TRAINING |= {"mining_interval": 1, "weights": "shipped", "device": "cpu", "precision": "fp32"}
PROGRAM = """
import contextlib, lungdet
from benchmarks.sabotage import overlay
from lungdet import cli
from pathlib import Path
assert lungdet.__version__ == "0.1.0"
data, training = {{"data_list_file_path": {data_list!r}}}, {training!r}
cli.run("train", data | training | {{"bundle_root": "unbroken"}})
with contextlib.suppress(SystemExit):
    cli.run("train", data | training | {{"bundle_root": "stopped", "preset": overlay(Path(), "SIGTERM", [5])}})
cli.run("evaluate", data | {{"bundle_root": "unbroken", "precision": "fp32", "device": "cpu"}})
"""


@pytest.fixture(scope="module")
def release(phantoms, tmp_path_factory):
    """The release's files, and the runs that it made."""
    packed = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if packed.returncode:
        pytest.skip(f"needs commit {RELEASE} in git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(folder, filter="data")
    done = python("-c", PROGRAM.format(data_list=str(phantoms), training=TRAINING), cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def released_configs(release, tmp_path):
    """In a folder without the release's package."""
    folder = shutil.copytree(release / "configs", tmp_path / "configs")
    return lambda *names: [str(folder / name) for name in names]


def assert_same_boxes(folder, release):
    ours, theirs = (read_json(root / "eval/detections.json") for root in (folder, release / "unbroken"))
    assert sum(len(scan["box"]) for scan in theirs) > 10
    for now, then in zip(ours, theirs, strict=True):
        assert (now["scan_id"], now["status"], now["label"]) == (then["scan_id"], then["status"], then["label"])
        np.testing.assert_allclose(now["box"], then["box"], atol=1e-4)
        np.testing.assert_allclose(now["label_scores"], then["label_scores"], atol=1e-6)


def assert_same_weights(folder, release):
    ours, theirs = (weights_of(root / "models/model.pt") for root in (folder, release / "unbroken"))
    assert not identical(theirs, weights_of(release / "models/model.pt"))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_its_weights_give_the_same_boxes(release, phantoms, tmp_path):
    keys = {"data_list_file_path": str(phantoms), "precision": "fp32", "device": "cpu"}
    run("detect", keys, weights=str(release / "unbroken/models/model.pt"), bundle_root=str(tmp_path))
    assert_same_boxes(tmp_path, release)


def test_its_checkpoint_resumes_to_the_weights_of_its_unbroken_run(release, phantoms, tmp_path):
    shutil.copytree(release / "stopped", tmp_path, dirs_exist_ok=True)
    assert torch.load(tmp_path / "models/checkpoint.pt")["iteration"] == 5
    keys = TRAINING | {"data_list_file_path": str(phantoms), "bundle_root": str(tmp_path), "resume": True}
    with pytest.raises(SystemExit, match="a run with other loss"):
        run("train", keys | {"loss#hard_negatives": 9})
    run("train", keys)
    assert_same_weights(tmp_path, release)
    assert len(torch.load(tmp_path / "models/checkpoint.pt")["handlers"]["ProgressHandler"]["rows"]) == 9


@pytest.mark.parametrize("name", ["detections.json", "detections.csv"])
def test_its_results_score_the_same(release, phantoms, tmp_path, name):
    run(
        "score",
        predictions=str(release / "unbroken/eval" / name),
        data_list_file_path=str(phantoms),
        output_dir=str(tmp_path),
    )
    ours, theirs = read_json(tmp_path / "metrics.json"), read_json(release / "unbroken/eval/metrics.json")
    for field in ("cpm", "cpm_ci", "sensitivity", "sensitivity_ci", "thresholds", "found", "false_positives"):
        assert ours[field] == theirs[field]


def test_its_config_files_run_unchanged(release, released_configs, phantoms, tmp_path):
    keys = {"data_list_file_path": str(phantoms), "bundle_root": str(tmp_path), "precision": "fp32", "device": "cpu"}
    run_bundle(config_file=released_configs("train.json", "multi_gpu_train.json", "quick.yaml"), **keys | TRAINING)
    assert_same_weights(tmp_path, release)
    for configs in (["train.json", "evaluate.json"], ["inference.json"]):
        run_bundle(config_file=released_configs(*configs), weights=str(release / "unbroken/models/model.pt"), **keys)
        assert_same_boxes(tmp_path, release)
    keys = {"predictions": str(tmp_path / "eval/detections.json"), "data_list_file_path": str(phantoms)}
    run_bundle(config_file=released_configs("score.json"), output_dir=str(tmp_path / "scored"), **keys)
    assert (
        read_json(tmp_path / "scored/metrics.json")["cpm"] == read_json(release / "unbroken/eval/metrics.json")["cpm"]
    )


def test_an_id_that_its_config_ignored_is_now_refused(released_configs, tiny, tmp_path):
    overlay = write_overlay(tmp_path, {"network_def": {"_target_": "tests.custom_parts.Broken"}})
    with pytest.raises(SystemExit, match="network_def would have no effect on train"):
        run_bundle(config_file=[*released_configs("train.json"), overlay], **tiny)
