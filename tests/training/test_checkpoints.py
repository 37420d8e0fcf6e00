import signal

import nibabel
import pytest
import torch

from benchmarks.sabotage import overlay
from lungdet.detector.weights import load_network
from tests.running import SHIPPED, edited_list, events, identical, run, run_apart

pytestmark = pytest.mark.usefixtures("blank_charts")

# Every part that has state: mining, validation, the weight average, frozen statistics.
WHOLE = {"epochs": 3, "val_interval": 1, "mining_interval": 1, "checkpoint_minutes": 0}
WITHOUT_EFFECT = ("bundle_root", "checkpoint_minutes", "train#dataloader#num_workers")  # on the ending


def ending(folder):
    checkpoint = torch.load(folder / "models/checkpoint.pt")
    del checkpoint["seconds"], checkpoint["run"]
    return checkpoint, torch.load(folder / "models/model.pt")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The ending of an unbroken run. It serves all runs that differ only in their workers and how often they save."""
    endings = {}

    def ending_for(keys):
        keys = {name: value for name, value in keys.items() if name not in WITHOUT_EFFECT}
        if str(keys) not in endings:
            folder = tmp_path_factory.mktemp("unbroken")
            assert run_apart("train", keys, bundle_root=str(folder)) == 0
            endings[str(keys)] = ending(folder)
        return endings[str(keys)]

    return ending_for


@pytest.mark.parametrize(
    ("fault", "step", "status", "keys"),
    [
        ("SIGKILL", 7, -signal.SIGKILL, {}),
        ("SIGKILL", 11, -signal.SIGKILL, {"checkpoint_minutes": 5, "train#dataloader#num_workers": 1}),
        ("SIGKILL", 10, -signal.SIGKILL, {"precision": "fp16", "patch_size": [16] * 3, "val_share": 0, "epochs": 4}),
        ("SIGTERM", 6, 1, {"checkpoint_minutes": 5}),
        ("SIGTERM", 8, 1, {}),
        ("full_disk", 6, 1, {}),
    ],
)
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(tiny, unbroken, tmp_path, fault, step, status, keys):
    keys = tiny | WHOLE | keys
    if keys["precision"] == "fp16":
        keys["mining_interval"] = 0  # a whole scan takes minutes in fp16 on a CPU
    assert run_apart("train", keys, preset=overlay(tmp_path, fault, [step])) == status
    saved = torch.load(tmp_path / "models/checkpoint.pt")["iteration"]
    assert saved == (step if fault == "SIGTERM" else 8 if keys["checkpoint_minutes"] else step - 1)
    assert run_apart("train", keys, resume=True) == 0
    assert identical(ending(tmp_path), unbroken(keys))
    assert not list(tmp_path.glob("models/*.[0-9].pt"))


def test_weights_and_checkpoints_of_other_runs_are_kept(tiny, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/model.pt").write_bytes(SHIPPED.read_bytes())
    (tmp_path / "models/checkpoint.pt").write_bytes(b"a week of work")
    run("train", tiny, val_interval=1)
    assert (tmp_path / "models/model.1.pt").read_bytes() == SHIPPED.read_bytes()
    assert (tmp_path / "models/checkpoint.1.pt").read_bytes() == b"a week of work"
    assert len(list(tmp_path.glob("models/*.pt"))) == 4
    assert "is kept as model.1.pt" in (tmp_path / "eval/lungdet.log").read_text()


def test_a_run_that_is_resumed_with_a_nearer_end_still_writes_its_weights(tiny, tmp_path):
    assert run_apart("train", tiny, epochs=50, preset=overlay(tmp_path, "SIGTERM", [10])) == 1
    run("train", tiny, resume=True)
    assert (tmp_path / "models/model.pt").exists()


def test_a_finished_run_can_be_extended_but_not_with_other_keys(tiny, tmp_path):
    run("train", tiny)
    with pytest.raises(SystemExit, match="a run with other seed"):
        run("train", tiny, resume=True, seed=1)
    with pytest.raises(SystemExit, match="a run with other starting weights"):
        run("train", tiny, resume=True, weights=str(SHIPPED))
    with pytest.raises(SystemExit, match="a run with other optimizer"):
        run("train", tiny | {"optimizer#name": "sgd"}, resume=True)
    run("train", tiny, resume=True)
    assert not (tmp_path / "models/model.1.pt").exists()
    finished = (tmp_path / "models/model.pt").read_bytes()
    run("train", tiny, resume=True, epochs=3)
    assert (tmp_path / "models/model.1.pt").read_bytes() == finished != (tmp_path / "models/model.pt").read_bytes()
    assert torch.load(tmp_path / "models/checkpoint.pt")["learnt"]["steps"] == 12
    assert load_network(tmp_path / "models/checkpoint.pt").recipe.architecture == "compact"


def test_a_resume_names_each_changed_key_and_scan(tiny, phantoms, tmp_path):
    def change_voxels(content):
        for entry in content["training"]:
            image = nibabel.load(entry["image"])
            entry["image"] = str(tmp_path / entry["image"].rpartition("/")[2])
            nibabel.save(
                nibabel.Nifti1Image(image.get_fdata() + 5 * ("-02" in entry["image"]), image.affine), entry["image"]
            )

    run("train", tiny, val_share=0)
    changed = {
        "data_list_file_path": edited_list(phantoms, tmp_path, change_voxels),
        "batch_size": 1,
        "box_loss": "giou",
    }
    run("train", tiny | changed, val_share=0, resume=True)
    assert [
        event["message"].partition("was written, ")[2] for event in events(tmp_path / "eval", "resumed_with_change")
    ] == [
        "batch_size was 2 and is now 1.",
        "box_loss was l1 and is now giou.",
        "the voxels of training scans changed: phantom-02.",
    ]


def test_a_damaged_checkpoint_is_refused_and_kept(tiny, tmp_path):
    run("train", tiny, val_share=0, epochs=1)
    content = bytearray((path := tmp_path / "models/checkpoint.pt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"checkpoint\.pt is damaged"):
        run("train", tiny, val_share=0, resume=True)
    assert path.read_bytes() == content
