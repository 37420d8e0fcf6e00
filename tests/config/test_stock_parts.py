"""Stock MONAI, Ignite and torch parts in our configs. The overlays of docs/customising.md are run as they stand."""

import math

import monai
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lungdet
from benchmarks.sabotage import overlay
from lungdet.detector.weights import load_network
from lungdet.errors import exit_on_error
from tests.running import (
    SHIPPED,
    build_trainer,
    documented_overlay,
    events,
    identical,
    read_json,
    run,
    weights_of,
    write_overlay,
)

pytestmark = pytest.mark.usefixtures("blank_charts")
BOX = "monai.apps.detection.transforms.dictionary."


def example(name, folder):
    return documented_overlay("customising.md", name, folder)


def curve(folder, name):
    return [point.value for point in EventAccumulator(str(folder)).Reload().Scalars(name)]


@pytest.mark.skipif(monai.__version__ == "1.6.0", reason="that MONAI asks for a file store, which MLflow refuses")
def test_mlflow_gets_the_loss_the_learning_rate_and_the_cpm(tiny, tmp_path):
    from mlflow import MlflowClient

    run("train", tiny, weights=str(SHIPPED), tracking="mlflow", val_interval=1)
    client = MlflowClient(f"sqlite:///{tmp_path}/eval/mlruns.db")
    (tracked,) = client.search_runs(client.get_experiment_by_name("monai_experiment").experiment_id)
    for theirs, ours in {
        "train_loss": "train/loss",
        "lr_group_0": "train/learning_rate",
        "cpm": "validation/cpm",
    }.items():
        history = sorted(client.get_metric_history(tracked.info.run_id, theirs), key=lambda metric: metric.step)
        assert [metric.value for metric in history] == pytest.approx(curve(tmp_path / "eval", ours))
        assert len(history) == (2 if theirs == "cpm" else 8)

    run("evaluate", bundle_root=str(tmp_path), data_list_file_path=tiny["data_list_file_path"], tracking="mlflow")
    cpms = [run.data.metrics["cpm"] for run in client.search_runs(tracked.info.experiment_id)]
    assert read_json(tmp_path / "eval/metrics.json")["cpm"] in cpms


def test_stock_handlers_log_stop_early_and_save_weights_that_load(tiny, phantoms, tmp_path, capfd):
    keys = tiny | {"weights": str(SHIPPED), "val_interval": 1, "learning_rate": 1e-9, "steps_per_epoch": 1}
    keys |= {"preset": example("handlers", tmp_path), "validate#handlers#0#patience": 2}
    run("train", keys, epochs=2)
    assert capfd.readouterr().out.count("Iter: 1/1 -- Loss: ") == 2
    assert curve(tmp_path / "eval/stock", "loss") == pytest.approx(curve(tmp_path / "eval", "train/loss"))
    saved = lungdet.load_model(tmp_path / "models/best.pt").detect(phantoms.parent / "phantom-05.nii.gz")
    assert saved.findings.scores[0] > 0.9
    assert weights_of(tmp_path / "models/best.pt").keys() == load_network(SHIPPED).state_dict().keys()

    # The CPM never rises, so the third validation ends the run, if the handler remembers the first two.
    run("train", keys, epochs=9, resume=True)
    assert torch.load(tmp_path / "models/checkpoint.pt")["iteration"] == 3
    assert "holds the starting weights" in (tmp_path / "eval/lungdet.log").read_text()


def test_a_stock_saver_gets_the_validated_weights_and_their_recipe(tiny, tmp_path):
    saver = {"_target_": "CheckpointSaver", "save_dir": "@ckpt_dir", "save_key_metric": True}
    saver |= {"save_dict": {"net": "@network", "optimizer": "@optimizer"}, "key_metric_filename": "best.pt"}
    run("train", tiny | {"validate#handlers": [saver]}, classes="lesion", second_stage=False)
    validated = weights_of(tmp_path / "models/model.pt")
    assert identical(dict(torch.load(tmp_path / "models/best.pt")["net"]), validated)
    assert lungdet.load_model(tmp_path / "models/best.pt").classes == ("lesion",)


def test_a_torch_optimizer_and_scheduler_take_effect_and_resume(tiny, tmp_path):
    keys = tiny | {"epochs": 3, "steps_per_epoch": 2, "learning_rate": 0.02, "val_share": 0}
    preset = example("optimizer", tmp_path)
    with pytest.raises(SystemExit, match="Stopped by a signal after step 3"):
        run("train", keys, preset=f"{preset},{overlay(tmp_path, 'SIGTERM', [3])}")
    run("train", keys, preset=preset, resume=True)
    with pytest.raises(SystemExit, match="a run with other epochs for lr_scheduler"):
        run("train", keys, preset=preset, resume=True, epochs=5)
    cosine = [0.01 * (1 + math.cos(math.pi * epoch / 3)) for epoch in (0, 0, 1, 1, 2, 2)]
    checkpoint = torch.load(tmp_path / "models/checkpoint.pt")
    assert [row[3] for row in checkpoint["handlers"]["ProgressHandler"]["rows"]] == pytest.approx(cosine)
    assert checkpoint["learnt"]["optimizer"]["state"][0].keys() == {"momentum_buffer"}


@pytest.mark.parametrize(
    ("scheduler", "more", "rates"),
    [
        ("StepLR", {"train#trainer#scheduler_interval": "step"}, [1, 0.1, 0.01, 0.001]),
        (
            "StepLR",
            {"train#handlers#7": {"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler"}},
            [1, 1, 0.1, 0.1],
        ),
        (
            "ReduceLROnPlateau",
            {"lr_scheduler#patience": 0, "lr_scheduler#threshold": 1, "epochs": 3},
            [1, 1, 0.1, 0.1, 0.01, 0.01],
        ),
    ],
)
def test_a_scheduler_steps_once_when_it_should(tiny, scheduler, more, rates):
    part = {"_target_": f"torch.optim.lr_scheduler.{scheduler}", "optimizer": "@optimizer"}
    part |= {"step_size": 1} if scheduler == "StepLR" else {}
    trainer = build_trainer(tiny | {"lr_scheduler": part} | more, steps_per_epoch=2, learning_rate=1e-3, val_share=0)
    trainer.run()
    assert [step["learning_rate"] * 1e3 for step in trainer.handlers[0].steps()] == pytest.approx(rates)


def test_the_manuals_loss_and_transforms_each_change_the_weights(tiny, tmp_path):
    weights = []
    for name in (None, "loss", "transforms"):
        run("train", tiny, preset=name and example(name, tmp_path), epochs=1, val_share=0)
        weights.append(weights_of(tmp_path / "models/model.pt"))
    assert [identical(weights[0], other) for other in weights[1:]] == [False, False]


def batches(tiny, transforms, steps=range(6)):
    dataset = build_trainer(
        tiny | {"train#random_transforms": transforms}, patch_size=[80, 80, 24], val_share=0
    ).dataset
    return [dataset[step] for step in steps]


def test_a_stock_flip_moves_image_boxes_padding_and_excluded_findings_together(tiny):
    flip = {"_target_": f"{BOX}RandFlipBoxd", "image_keys": "image", "box_keys": "box", "box_ref_image_keys": "image"}
    plain, flipped = batches(tiny, []), batches(tiny, [flip | {"prob": 1, "spatial_axis": 1}])
    pairs = [pair for a, b in zip(plain, flipped, strict=True) for pair in zip(a.targets, b.targets, strict=True)]
    assert all(torch.equal(a.images.flip(3), b.images) for a, b in zip(plain, flipped, strict=True))
    assert min(sum(len(a.boxes) for a, _ in pairs), sum(len(a.ignored) for a, _ in pairs)) > 0
    for a, b in pairs:
        assert torch.equal(a.valid.flip(1), b.valid) and not a.valid.all()
        for before, after in ((a.boxes, b.boxes), (a.ignored, b.ignored)):
            torch.testing.assert_close(79 - before[:, [4, 1]], after[:, [1, 4]], atol=1e-3, rtol=0)


def test_stock_transforms_see_the_networks_scale_and_are_seeded_by_the_step(tiny):
    shift, noise = ({"_target_": name, "keys": "image"} for name in ("ShiftIntensityd", "RandGaussianNoised"))
    (plain,), (shifted,) = batches(tiny, [], [0]), batches(tiny, [shift | {"offset": 0.25}], [0])
    valid = torch.stack([target.valid for target in plain.targets])[:, None]
    torch.testing.assert_close(shifted.images[valid], plain.images[valid] + 0.25)
    first, _, again = batches(tiny, [noise | {"prob": 1}], [0, 1, 0])
    assert torch.equal(first.images, again.images) and not torch.equal(first.images, plain.images)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        ({"_target_": "Flipd", "keys": "image"}, "moved the image but not its boxes"),
        ({"_target_": "RandGridDistortiond", "keys": "image"}, "would move the image but not its boxes"),
        ({"_target_": "CenterSpatialCropd", "keys": "image", "roi_size": [8, 8, 8]}, "changed an image's shape"),
    ],
)
def test_a_transform_that_would_corrupt_the_labels_is_refused(tiny, transform, cause):
    with pytest.raises(SystemExit, match=cause), exit_on_error():
        batches(tiny, [transform])


def test_two_handlers_of_one_class_each_keep_their_state(tiny, tmp_path):
    counters = [{"_target_": "tests.custom_parts.Counter", "path": str(tmp_path / f"{n}"), "step": n} for n in (1, 10)]
    preset = write_overlay(tmp_path, {"+train#handlers": counters})
    run("train", tiny, preset=preset, epochs=1, val_share=0)
    run("train", tiny, preset=preset, resume=True, val_share=0)
    assert [(tmp_path / name).read_text() for name in ("1", "10")] == ["8", "80"]
    assert "'path' of Counter is a PosixPath" in (tmp_path / "eval/lungdet.log").read_text()


def test_without_our_handlers_a_run_still_writes_weights_or_fails(tiny, tmp_path):
    keys = tiny | {"train#handlers": [{"_target_": "StatsHandler"}], "epochs": 1}
    run("train", keys)
    assert lungdet.load_model(tmp_path / "models/model.pt").threshold is None
    poison = {"_target_": "benchmarks.sabotage.Saboteur", "fault": "nan_input", "steps": [4]}
    with pytest.raises(SystemExit, match="ended with NaN"):
        run("train", keys | {"train#handlers": [poison]})


def detections(phantoms, folder, preset):
    scan = phantoms.parent / "phantom-05.nii.gz"
    run("detect", input=str(scan), bundle_root=str(folder), precision="fp32", preset=preset)
    return read_json(folder / "eval/detections.json")[0]


def test_the_manuals_inference_parts_take_effect(phantoms, tmp_path):
    plain, changed = (detections(phantoms, tmp_path, preset) for preset in (None, example("inference", tmp_path)))
    assert len(changed["box"]) == 3 < len(plain["box"])
    assert changed["label_scores"] != plain["label_scores"][:3]
    distances = np.linalg.norm(np.array(changed["box"])[:, None, :3] - np.array(plain["box"])[:4, :3], axis=2)
    assert distances.min(1).max() < 1


def test_the_zoos_way_of_preprocessing_and_postprocessing_gives_our_boxes(phantoms, tmp_path):
    image = {"keys": "image"}
    scale = {"_target_": "ScaleIntensityRanged", "a_min": -1024, "a_max": 400, "b_min": 0, "b_max": 1, "clip": True}
    loading = [
        {"_target_": "LoadImaged", "ensure_channel_first": True} | image,
        {"_target_": "Orientationd", "axcodes": "RAS"} | image,
        {"_target_": "Spacingd", "pixdim": [1, 1, 1]} | image,
    ]
    boxes = {"box_keys": "box", "box_ref_image_keys": "image"}
    converting = [
        {"_target_": f"{BOX}AffineBoxToWorldCoordinated", "affine_lps_to_ras": True} | boxes,
        {"_target_": f"{BOX}ConvertBoxModed", "box_keys": "box", "src_mode": "xyzxyz", "dst_mode": "cccwhd"},
        {"_target_": "DeleteItemsd"} | image,
    ]
    parts = {"preprocessing#transforms": [*loading, scale | image], "postprocessing#transforms": converting}
    plain, stock = (detections(phantoms, tmp_path, preset) for preset in (None, write_overlay(tmp_path, parts)))
    np.testing.assert_allclose(stock["box"][:3], plain["box"][:3], atol=0.02)
    converting[1]["dst_mode"] = "xyzwhd"
    np.testing.assert_allclose(
        detections(phantoms, tmp_path, write_overlay(tmp_path, parts))["box"], stock["box"], atol=1e-4
    )
    converting[0]["affine_lps_to_ras"] = False
    with pytest.raises(SystemExit, match="would give RAS"):
        detections(phantoms, tmp_path, write_overlay(tmp_path, parts))
    with pytest.raises(SystemExit, match=r"degenerate.*Add that scaling"):
        detections(phantoms, tmp_path, write_overlay(tmp_path, {"preprocessing#transforms": loading}))


def test_an_added_box_transform_gets_voxels_and_a_large_stock_window_moves_no_box(phantoms, tmp_path):
    clip = {"_target_": f"{BOX}ClipBoxToImaged", "box_keys": "box", "box_ref_image_keys": "image"}
    clip |= {"label_keys": ["label", "label_scores"]}
    parts = {
        "+postprocessing#transforms": [clip],
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [112, 88, 80]},
    }
    plain, stock = (detections(phantoms, tmp_path, preset) for preset in (None, write_overlay(tmp_path, parts)))
    np.testing.assert_allclose(stock["box"][:3], plain["box"][:3], atol=0.1)
    parts["+postprocessing#transforms"] = [{"_target_": "lungdet.BoxesToWorldd"}, clip]
    with pytest.raises(SystemExit, match="ClipBoxToImaged after BoxesToWorldd"):
        detections(phantoms, tmp_path, write_overlay(tmp_path, parts))


def test_the_zoos_rotation_through_a_mask_keeps_boxes_on_their_nodules(tiny):
    keys = {"box_keys": "box", "box_mask_keys": "mask", "label_keys": "label", "min_fg_label": 0}
    rotation = [
        {"_target_": f"{BOX}BoxToMaskd", "box_ref_image_keys": "image", "ellipse_mask": True} | keys,
        {"_target_": "RandRotated", "keys": ["image", "mask"], "mode": "nearest", "prob": 1, "range_z": 0.5},
        {"_target_": f"{BOX}MaskToBoxd"} | keys,
    ]
    values = [
        batch.images[n, 0][tuple(((box[:3] + box[3:]) / 2).round().long())]
        for batch in batches(tiny, rotation, range(4))
        for n, target in enumerate(batch.targets)
        for box in target.boxes
    ]
    assert len(values) >= 3
    assert min(values) > 0.5  # lung is under 0.2


def test_an_initialize_step_that_builds_the_trainer_is_repeated_after_the_seed_and_in_each_fold(tiny, tmp_path):
    stop = {"_target_": "EarlyStopHandler", "patience": 1, "score_function": "$lambda engine: 0"}
    parts = {"stop": stop, "validate#handlers": ["@stop"], "initialize": ["$@stop.set_trainer(@train#trainer)"]}
    parts |= {"feature_extractor": {"_target_": "tests.custom_parts.PreActivation"}}
    keys = tiny | {"preset": write_overlay(tmp_path, parts), "epochs": 5, "steps_per_epoch": 1, "val_interval": 1}
    for name in "ab":
        run("train", keys, ckpt_dir=str(tmp_path / name))
    assert identical(weights_of(tmp_path / "a/model.pt"), weights_of(tmp_path / "b/model.pt"))
    assert len(events(tmp_path / "eval", "crop")) == 5  # of the second build, not archived with the first
    with pytest.raises(SystemExit, match="5 of 5 scans are degenerate"):  # two steps learn nothing
        run("train", keys, folds=2)
    assert torch.load(tmp_path / "models/fold-2/checkpoint.pt")["iteration"] == 2


def test_the_zoos_own_handlers_keep_their_model_pt_and_an_earlier_one_is_copied(tiny, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/model.pt").write_bytes(b"earlier work")
    saver = {"_target_": "CheckpointSaver", "save_dir": "@ckpt_dir", "save_dict": {"model": "@network"}}
    saver |= {"save_key_metric": True, "key_metric_filename": "model.pt"}
    validation = {"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 1}
    run("train", tiny | {"train#handlers": [validation], "validate#handlers": [saver]}, weights=str(SHIPPED))
    assert sorted(path.name for path in tmp_path.glob("models/*.pt")) == ["model.1.pt", "model.pt"]
    assert (tmp_path / "models/model.1.pt").read_bytes() == b"earlier work"
    assert lungdet.load_model(tmp_path / "models/model.pt").classes == ("nodule",)


def test_a_validation_that_cannot_run_does_not_condemn_the_weights(tiny, tmp_path):
    keys = tiny | {"weights": str(SHIPPED), "epochs": 1}
    with pytest.raises(SystemExit, match="but validation failed"):
        run("train", keys, inferer={"_target_": "SlidingWindowInferer", "roi_size": [60] * 3})
    assert not load_network(tmp_path / "models/model.pt").recipe.nothing_learnt
    run("train", keys, resume=True)
    assert lungdet.load_model(tmp_path / "models/model.pt").threshold is not None
