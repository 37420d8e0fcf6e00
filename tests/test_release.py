"""What was written for, or stored by, a release still works. The releases are taken from git history."""

import io
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.bundle import run as run_bundle

from lungdet.detector.weights import read_weights
from lungdet.measurement.weights import read_measurement_weights
from lungdet.output.journal import Journal
from lungdet.records import Source
from lungdet.second_stage.stage import SecondStage
from tests.running import ROOT, build_trainer, edited_list, identical, nodule_table, python, read_csv, read_json, run

pytestmark = pytest.mark.usefixtures("blank_charts")
RELEASES = {"ca38387": "0.1.0", "8744103": "0.2.0"}
# Every part that has state. One program, as each start costs MONAI's import.
TRAINING = {"epochs": 3, "steps_per_epoch": 3, "batch_size": 2, "patch_size": [24] * 3, "val_interval": 1}
TRAINING |= {"mining_interval": 1, "weights": "shipped", "device": "cpu", "precision": "fp32"}
SHORT = {"epochs": 1, "val_share": 0, "mining_interval": 0}
FAST = {"measurement": False, "second_stage": False}
PROGRAM = """
import contextlib, lungdet
from benchmarks.sabotage import overlay
from lungdet import cli
from pathlib import Path
assert lungdet.__version__ == {version!r}
data, training = {{"data_list_file_path": {data_list!r}}}, {training!r}
cli.run("train", data | training | {{"bundle_root": "unbroken"}})
with contextlib.suppress(SystemExit):
    cli.run("train", data | training | {{"bundle_root": "stopped", "preset": overlay(Path(), "SIGTERM", [7])}})
cli.run("evaluate", data | {{"bundle_root": "unbroken", "precision": "fp32", "device": "cpu"}})
scans = {{"dataset_dir": {scans!r}, "annotations": "rows.csv"}}
cli.run("train", scans | training | {short!r} | {{"bundle_root": "unlisted"}})
cli.run("detect", data | {{"output_dir": "blind", "pseudonyms": "key.json"}})
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(phantoms, tmp_path_factory, request):
    """The release's files, and the runs that it made."""
    packed = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if packed.returncode:
        pytest.skip(f"needs commit {request.param} in git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(folder, filter="data")
    nodule_table(phantoms, folder / "rows.csv")
    values = {"data_list": str(phantoms), "scans": str(phantoms.parent), "version": RELEASES[request.param]}
    done = python("-c", PROGRAM.format(training=TRAINING, short=SHORT, **values), cwd=folder)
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


def last_weights(path):
    return torch.cat([one.flatten() for one in read_weights(path).state.values() if one.ndim > 1])


def test_its_weights_give_the_same_boxes(release, phantoms, tmp_path):
    keys = {"data_list_file_path": str(phantoms), "precision": "fp32", "device": "cpu"}
    run("detect", keys, weights=str(release / "unbroken/models/model.pt"), bundle_root=str(tmp_path))
    assert_same_boxes(tmp_path, release)


def test_its_checkpoint_resumes_to_about_the_weights_of_its_unbroken_run(release, phantoms, tmp_path):
    shutil.copytree(release / "stopped", tmp_path, dirs_exist_ok=True)
    assert torch.load(tmp_path / "models/checkpoint.pt")["iteration"] == 7  # after the last mining
    keys = TRAINING | {"data_list_file_path": str(phantoms), "bundle_root": str(tmp_path), "resume": True}
    with pytest.raises(SystemExit, match="a run with other loss"):
        run("train", keys | {"loss#hard_negatives": 9})
    trainer, stored = build_trainer(keys), torch.load(tmp_path / "models/checkpoint.pt")["learnt"]
    restored = []
    trainer.on(Events.ITERATION_STARTED(once=8))(lambda: restored.append(trainer.optimization.state_dict()))
    trainer.run()
    for part in ("network", "average", "optimizer"):
        assert identical(restored[0][part], stored[part]), part
    # Patches are cut by the lung mask, which differs between versions.
    ours, theirs = (last_weights(root / "models/checkpoint.pt") for root in (tmp_path, release / "unbroken"))
    assert (ours - theirs).norm() < 0.2 * (theirs - last_weights(release / "models/model.pt")).norm()
    assert len(torch.load(tmp_path / "models/checkpoint.pt")["handlers"]["ProgressHandler"]["rows"]) == 9
    assert read_weights(tmp_path / "models/model.pt").second_stage


def test_its_weights_still_flag_their_training_patients(release, phantoms, tmp_path):
    listed = edited_list(phantoms, tmp_path, lambda content: content.update(validation=content.pop("training")[:1]))
    run("evaluate", weights=str(release / "unbroken/models/model.pt"), data_list_file_path=listed, output_dir=tmp_path)
    assert read_json(tmp_path / "metrics.json")["leakage"]["patients"] == 1


def test_its_split_still_chooses_the_test_set(release, phantoms, tmp_path):
    shutil.copytree(release / "unlisted/models", tmp_path / "models")
    run("evaluate", bundle_root=tmp_path, dataset_dir=phantoms.parent, annotations=release / "rows.csv", **FAST)
    held_out = {entry["scan_id"] for entry in read_json(tmp_path / "models/split.json")["validation"]}
    assert {row["scan_id"] for row in read_csv(tmp_path / "eval/scans.csv")} == held_out != set()


def test_fine_tuning_its_weights_keeps_their_test_set(release, tiny, phantoms, tmp_path):
    keys = {"data_list_file_path": None, "dataset_dir": phantoms.parent, "annotations": release / "rows.csv"}
    for more in ({"epochs": 1}, {"resume": True}):
        run("train", tiny | keys | more, weights=release / "unlisted/models/model.pt", seed=3, val_share=0)
    ours, theirs = (read_json(root / "models/split.json")["validation"] for root in (tmp_path, release / "unlisted"))
    assert [entry["scan_id"] for entry in ours] == [entry["scan_id"] for entry in theirs]


def test_its_key_keeps_its_pseudonyms_and_its_journal_opens(release, phantoms, tmp_path):
    folder, key = shutil.copytree(release / "blind", tmp_path / "blind"), shutil.copy(release / "key.json", tmp_path)
    entries = [Journal(folder / "journal").load(path.stem, Source("a", path)) for path in folder.glob("journal/*.json")]
    counts = [len(scan["box"]) for scan in read_json(folder / "detections.json")]
    assert sorted(len(entry.findings) for entry in entries) == sorted(counts)

    run("detect", input=phantoms.parent / "phantom-06.nii.gz", output_dir=folder, pseudonyms=key, resume=True)
    then, now = (
        {row["pseudonym"]: row["path"] for row in read_json(root / "key.json")["scans"]} for root in (release, tmp_path)
    )
    (row,) = read_csv(folder / "scans.csv")
    assert now == then and then[row["scan_id"]].endswith("phantom-06.nii.gz")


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


@pytest.mark.parametrize("release", ["8744103"], indirect=True)
def test_its_config_files_run_unchanged(release, released_configs, phantoms, tmp_path):
    keys = {"data_list_file_path": str(phantoms), "bundle_root": str(tmp_path), "precision": "fp32", "device": "cpu"}
    configs = released_configs("train.json", "multi_gpu_train.json", "quick.yaml")
    run_bundle(config_file=configs, **keys | TRAINING | SHORT)
    run("train", keys | TRAINING | SHORT, bundle_root=tmp_path / "ours")
    assert torch.equal(*(last_weights(root / "models/model.pt") for root in (tmp_path, tmp_path / "ours")))
    for configs in (["train.json", "evaluate.json"], ["inference.json"]):
        run_bundle(config_file=released_configs(*configs), weights=str(release / "unbroken/models/model.pt"), **keys)
        assert_same_boxes(tmp_path, release)
    keys = {"predictions": str(tmp_path / "eval/detections.json"), "data_list_file_path": str(phantoms)}
    run_bundle(config_file=released_configs("score.json"), output_dir=str(tmp_path / "scored"), **keys)
    assert (
        read_json(tmp_path / "scored/metrics.json")["cpm"] == read_json(release / "unbroken/eval/metrics.json")["cpm"]
    )


@pytest.mark.parametrize("release", ["ca38387"], indirect=True)
@pytest.mark.parametrize("config", ["train.json", "inference.json", "score.json"])
def test_the_config_files_of_the_first_release_point_to_the_changelog(released_configs, config):
    with pytest.raises(Exception, match=r"version 0\.1\.0.*CHANGELOG\.md"):
        run_bundle(config_file=released_configs(config))


SMALL_NETWORKS = """
import torch
from lungdet.measurement.weights import SHIPPED, read_measurement_weights
from lungdet.model.second_stage import SecondStage
from lungdet.model.weights import read_weights
stage = SecondStage.from_entries(read_weights(SHIPPED.with_name("model.pt")).second_stage, "")
images = torch.rand(1, 32, 32, 32)
outlines = read_measurement_weights(SHIPPED).network(1400 * images - 1000, torch.ones(1))
torch.save([images, stage.mass_network(images[None]), outlines], "outputs.pt")
"""


@pytest.mark.parametrize("release", ["8744103"], indirect=True)
def test_its_mass_and_outline_networks_give_the_same_output(release):
    done = python("-c", SMALL_NETWORKS, cwd=release)
    assert done.returncode == 0, done.stderr
    images, masses, outlines = torch.load(release / "outputs.pt")
    stage = SecondStage.from_entries(read_weights(release / "models/model.pt").second_stage, "")
    network = read_measurement_weights(release / "models/measurement.pt").network
    masses[:, 0] -= np.log(9)  # so that its masses end where they did
    torch.testing.assert_close(stage.mass_network(images[None]), masses, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        network(1400 * images - 1000, torch.ones(1), torch.full((1,), 5)), outlines, atol=1e-3, rtol=0
    )
