import math
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lungdet.detector.architectures import ARCHITECTURES
from lungdet.detector.weights import load_network
from lungdet.identities import text_hash
from lungdet.records import Event
from lungdet.settings import Settings
from lungdet.training.optimizers import WarmupScheduler, make_plan
from lungdet.training.validation import operating_threshold
from tests.running import SHIPPED, build_trainer, edited_list, events, identical, read_json, run


def test_a_run_leaves_weights_a_log_curves_and_a_report(tiny, tmp_path):
    run("train", tiny)
    log = (tmp_path / "eval/lungdet.log").read_text()
    assert "Training: 4 scans" in log
    assert "Validation: 1 scan, " in log
    assert "Epoch 2/2: loss" in log
    curves = EventAccumulator(str(tmp_path / "eval")).Reload()
    assert [point.step for point in curves.Scalars("train/gradient_norm")] == list(range(1, 9))
    assert "<svg" in (page := (tmp_path / "eval/report.html").read_text()) or "data:image" in page
    patients = set(load_network(tmp_path / "models/model.pt").recipe.patients)
    assert not patients & {text_hash(f"phantom-0{n}") for n in (5, 6, 7)}
    assert len(patients) >= 4


@pytest.mark.parametrize(
    ("scans", "keys"),
    [
        (slice(0, 1), {}),
        (slice(4, 5), {"insertion": False}),
        (slice(0, 2), {"patch_size": [104, 24, 72], "batch_size": 1}),
        (slice(0, 2), {"matcher": "hungarian", "box_loss": "giou"}),
    ],
    ids=["one scan", "no nodule", "scans smaller than the patch", "hungarian and giou"],
)
def test_awkward_lists_train_without_a_skipped_step(tiny, phantoms, tmp_path, scans, keys):
    path = edited_list(phantoms, tmp_path, lambda content: content.update(training=content["training"][scans]))
    run("train", tiny | keys, data_list_file_path=path)
    assert torch.load(tmp_path / "models/checkpoint.pt")["learnt"]["steps"] == 8
    assert (tmp_path / "models/model.pt").exists()


def spoil_scans(folder, count):
    def edit(content):
        for n, entry in enumerate(content["training"][:count]):
            (folder / f"cut-{n}.nii.gz").write_bytes(Path(entry["image"]).read_bytes()[:9999])
            entry["image"] = f"cut-{n}.nii.gz"
        image = nibabel.load(content["training"][3]["image"])
        values = image.get_fdata(dtype=np.float32)
        values[20:23, 20, 20] = math.nan
        nibabel.save(nibabel.Nifti1Image(values, image.affine), folder / "holes.nii")
        content["training"][3]["image"] = "holes.nii"

    return edit


def test_a_bad_scan_is_set_aside_and_nonfinite_voxels_are_repaired(tiny, phantoms, tmp_path):
    keys = tiny | {"data_list_file_path": edited_list(phantoms, tmp_path, spoil_scans(tmp_path, 2))}
    run("train", keys)
    assert [event["scan_id"] for event in events(tmp_path / "eval", "scan_set_aside")] == ["cut-0", "cut-1"]
    assert [event["scan_id"] for event in events(tmp_path / "eval", "nonfinite_voxels")] == ["holes"]
    assert not events(tmp_path / "eval", "skipped_step")
    with pytest.raises(SystemExit, match="3 scans were not ok"):
        run("train", keys, strict=True)


def test_mostly_bad_scans_stop_the_run(tiny, phantoms, tmp_path):
    with pytest.raises(SystemExit, match=r"3 of 5 training scans are unusable.*cut-0"):
        run("train", tiny, data_list_file_path=edited_list(phantoms, tmp_path, spoil_scans(tmp_path, 3)))


def test_mostly_unlabelled_scans_stop_the_run(tiny, phantoms, tmp_path):
    def mistype(content):
        for entry in content["training"][:3]:
            entry["boxes"] = entry.pop("box"), entry.pop("label")

    with pytest.raises(SystemExit, match="Most training scans"):
        run("train", tiny, data_list_file_path=edited_list(phantoms, tmp_path, mistype))


def test_a_run_that_learns_nothing_fails_and_its_weights_say_so(tiny, tmp_path):
    with pytest.raises(SystemExit, match="finds none of the 4 validation nodules"):
        run("train", tiny, learning_rate=1e-12, steps_per_epoch=50, batch_size=1, insertion=False)
    for name in ("model.pt", "checkpoint.pt"):
        assert load_network(tmp_path / "models" / name).recipe.nothing_learnt


def test_labels_in_the_wrong_convention_stop_the_run_with_the_cure(tiny, phantoms, tmp_path):
    def to_ras(content):
        for entry in content["training"]:
            entry["box"] = [[-x, -y, *rest] for x, y, *rest in entry["box"]]

    with pytest.raises(SystemExit, match="would fit if read as RAS"):
        run("train", tiny, data_list_file_path=edited_list(phantoms, tmp_path, to_ras))


def test_a_degenerate_validation_never_becomes_the_best(tiny, tmp_path):
    trainer = build_trainer(tiny, weights=str(SHIPPED), second_stage=False, epochs=3, val_interval=1)
    trainer.network.is_pretrained = False  # or the starting weights would stay the best
    validator = trainer.handlers[2].validator

    @validator.on(IterationEvents.MODEL_COMPLETED)
    def degenerate_but_for_epoch_2():
        result = validator.state.output["pred"]
        if trainer.state.epoch != 2:
            validator.state.output["pred"] = replace(result, events=(Event("constant_scores", "", "degenerate"),))

    averages = []
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: averages.append(trainer.optimization.state_dict()["average"])
    )
    trainer.run()
    assert [entry["cpm"] is None for entry in trainer.handlers[2].history] == [True, False, True]
    best = load_network(tmp_path / "models/model.pt")
    assert identical(best.state_dict(), averages[1])
    assert 0 < best.recipe.threshold < 1


@pytest.mark.parametrize(("scans", "false_positives", "expected"), [(20, 50, 0.96), (2, 50, 0.5), (20, 19, 0.02)])
def test_the_operating_threshold_is_high_only_on_good_evidence(scans, false_positives, expected):
    metrics = {"scans": scans, "false_positives": false_positives, "thresholds": [1, 1, 1, 0.96, 0.1, 0.1, 0.1]}
    assert operating_threshold(metrics) == expected


def test_fine_tuning_with_a_frozen_backbone_changes_only_the_rest(tiny, tmp_path):
    run("train", tiny, weights=str(SHIPPED), freeze_backbone=True, val_share=0)
    before, after = (load_network(path).state_dict() for path in (SHIPPED, tmp_path / "models/model.pt"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert "classification_head.cls_logits.weight" in changed
    assert not [name for name in changed if name.startswith("feature_extractor.body")]


def test_two_classes_train_and_are_detected(tiny, phantoms, tmp_path):
    def relabel(content):
        for entry in content["training"]:
            entry["label"] = [int(box[3] > 7) for box in entry["box"]]

    keys = tiny | {"data_list_file_path": edited_list(phantoms, tmp_path, relabel), "weights": str(SHIPPED)}
    with pytest.raises(SystemExit, match="name them all with --classes"):
        run("train", keys)
    run("train", keys, classes="small,large", learning_rate=0.003, steps_per_epoch=25, val_share=0)
    run("detect", bundle_root=str(tmp_path), data_list_file_path=str(phantoms))
    assert {label for scan in read_json(tmp_path / "eval/detections.json") for label in scan["label"]} == {0, 1}


def test_norms_and_biases_do_not_decay_and_the_backbone_has_its_own_rate(tiny):
    trainer = build_trainer(tiny, learning_rate=0.002, backbone_learning_rate=0.0005)
    groups = {parameter: group for group in trainer.optimizer.param_groups for parameter in group["params"]}
    for name, module in trainer.network.named_modules():
        for kind, parameter in module.named_parameters(recurse=False):
            decays = isinstance(module, torch.nn.Conv3d) and kind == "weight"
            assert (groups[parameter]["weight_decay"] > 0) == decays
            assert groups[parameter]["lr"] == (0.0005 if ".body." in name else 0.002)


def test_gradients_are_clipped(tiny):
    trainer = build_trainer(tiny, max_gradient_norm=0.01)
    trainer.run()
    assert torch.cat([p.grad.flatten() for p in trainer.network.parameters()]).norm() == pytest.approx(0.01, rel=1e-3)


def test_resnet50_follows_the_zoos_schedule():
    plan = make_plan(Settings(), ARCHITECTURES["resnet50"].recipe)
    scheduler = WarmupScheduler(torch.optim.SGD([torch.zeros(1)]), plan.warmup, plan.decay)
    rates = [plan.learning_rate * scheduler.factor(epoch / plan.epochs) for epoch in (5, 10, 159, 161)]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.001])


def test_a_time_budget_ends_the_run_with_the_rate_decayed(tiny, tmp_path):
    trainer = build_trainer(tiny, epochs=None, max_minutes=10, val_share=0)

    @trainer.on(Events.ITERATION_STARTED)
    def pass_a_minute():
        trainer.state.seconds += 60

    trainer.run()
    assert trainer.state.iteration == 10
    assert trainer.optimization.learning_rate == pytest.approx(0.01 * 3e-3)
    assert (tmp_path / "models/model.pt").exists()


def test_mined_negatives_are_never_labelled_nodules(tiny):
    trainer = build_trainer(tiny, weights=str(SHIPPED), mining_interval=1)
    dataset = trainer.dataset
    dataset.cases[0] = type(dataset.cases[0])(dataset.cases[0].source)  # its nodules are now mistakes
    trainer.run()
    assert len(dataset.mined[0]) >= 2
    for index, case in enumerate(dataset.cases):
        places = nibabel.affines.apply_affine(dataset.prepared(index).scan.affine, dataset.mined[index])
        assert (np.linalg.norm(places[:, None] - case.nodules.centres, axis=2) > case.nodules.diameters / 2.5).all()


def test_bf16_gradients_are_right_at_the_smallest_patch(tiny):
    gradients = []
    for precision in ("fp32", "bf16"):
        trainer = build_trainer(
            tiny, patch_size=[16] * 3, precision=precision, epochs=1, steps_per_epoch=1, val_share=0
        )
        trainer.run()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in trainer.network.parameters()]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.9
