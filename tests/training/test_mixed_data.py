"""Training on a list that mixes whole scans with crops."""

import json
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from ignite.engine import Events
from scipy import ndimage

from lungdet.geometry import RAS_TO_LPS, ellipsoid, to_indices
from lungdet.preprocess.cache import Prepared
from lungdet.records import Case, Findings, Result, Scan, Source
from lungdet.training.augment.pose import RandPosed
from lungdet.training.augment.seams import draw_seams
from lungdet.training.crops import CropScoring, Sizes
from tests.running import SHIPPED, build_trainer, events, read_json
from tests.training.augment.cutting import cut_patch

SIDE = 24  # voxels of a crop


@pytest.fixture(scope="module")
def mixed(phantoms, tmp_path_factory):
    """Three whole phantoms, and 24 crops around nodules, each of its own patient."""
    folder, entries = tmp_path_factory.mktemp("mixed"), read_json(phantoms)["training"]
    listed = [entry | {"image": str(phantoms.parent / entry["image"])} for entry in entries[:3]]
    for n in range(24):
        entry = entries[n % 4]
        image, boxes = nibabel.load(phantoms.parent / entry["image"]), np.array(entry["box"])
        voxels = to_indices(boxes[:, :3], RAS_TO_LPS @ image.affine)
        low = (voxels[n // 4 % 4] - SIDE / 2 + n // 16).round().astype(int).clip(0, np.array(image.shape) - SIDE)
        nibabel.save(image.slicer[tuple(map(slice, low, low + SIDE))], folder / f"crop-{n}.nii")
        inside = boxes[((voxels > low) & (voxels < low + SIDE - 1)).all(1)].tolist()
        listed.append({"image": f"crop-{n}.nii", "patient": f"p{n}", "box": inside, "label": [0] * len(inside)})
    (folder / "mixed.json").write_text(json.dumps({"training": listed}))
    (folder / "crops.json").write_text(json.dumps({"training": listed[3:]}))
    return folder


@pytest.fixture
def keys(tiny, mixed):
    return tiny | {"data_list_file_path": str(mixed / "mixed.json"), "weights": str(SHIPPED)}


@pytest.mark.parametrize("seed", range(6))
def test_a_patch_of_a_crop_has_no_padding_and_no_ball_that_counts_as_background(seed):
    rng, centre = np.random.default_rng(seed), np.array([14.0, 16, 15])
    hu = np.where(ellipsoid((30, 30, 30), centre, np.full(3, 4)), 0, -800).astype(np.int16)
    case = Case(Source("a", Path("a")), Findings.of([[*centre, 8, 8, 8]]))
    prepared = Prepared(Scan(hu, np.eye(4)), rng.uniform(0, 29, (50, 3)), hu.shape, np.eye(4))
    focus = centre if seed % 2 else rng.uniform(0, 30, 3)
    seams = draw_seams(focus, np.array([(0, 0, 0), hu.shape]), case.nodules.boxes, rng)
    patch = cut_patch(case, prepared, focus, RandPosed().matrix(rng, np.ones(3)), (64,) * 3, (-1024, 400), rng, seams)
    assert patch.valid.all()
    assert patch.hu.min() > -801
    bright, boxes = (patch.hu > -400).nonzero()[:, None], torch.cat([patch.boxes, patch.ignored])
    assert ((bright >= boxes[:, :3] - 1) & (bright <= boxes[:, 3:] + 1)).all(2).any(1).all()
    if seed % 2:
        assert ndimage.label(patch.hu > -400)[1] > len(patch.boxes) == 1


def test_background_is_drawn_by_volume_and_whole_scans_get_seams_too(keys):
    dataset = build_trainer(keys, steps_per_epoch=None, val_share=0, **{"train#dataset#min_steps_per_epoch": 1}).dataset
    assert len(dataset) == 3 + 24 / 4
    volumes = np.array([dataset.prepared(n).scan.hu.size for n in range(27)])
    dataset.nodule_share, rng = 0, np.random.default_rng(0)
    drawn = np.array([dataset._draw_scan(rng)[0] for _ in range(2000)])
    assert (drawn < 3).mean() == pytest.approx(volumes[:3].sum() / volumes.sum(), abs=0.03)
    seams = [dataset._draw_seams(0, dataset.prepared(0), np.full(3, 30.0), rng) for _ in range(100)]
    sides = np.array([np.ptp(one, axis=0) for one in seams if one is not None])
    assert 35 < len(sides) < 65
    assert SIDE / 2 < sides.mean() < 1.3 * SIDE


def test_a_mixed_run_validates_on_a_whole_scan_mines_inside_crops_and_logs_little(keys, tmp_path):
    trainer, shapes = build_trainer(keys, mining_interval=1), []
    (validator,) = trainer.validators
    validator.add_event_handler(
        Events.ITERATION_STARTED,
        lambda: shapes.append(min(validator.state.batch[1]["image"].shape[1:])),
    )
    trainer.run()
    assert len(validator.cases) > validator.evaluation.metrics["scans"] == 1
    assert min(shapes) > 2 * SIDE
    assert [event["crops"] for event in events(tmp_path / "eval", "crop") if "scan_id" not in event] == [24]
    assert len(events(tmp_path / "eval", "crop")) <= 1 + 3  # the small phantoms have that warning too
    assert not events(tmp_path / "eval", "validation_on_crops")
    dataset = trainer.dataset
    assert sum(len(dataset.mined[index]) for index in dataset.sizes.crops)
    for index in dataset.sizes.crops:
        places, shape = dataset.mined[index], np.array(dataset.prepared(index).scan.hu.shape)
        assert ((places >= 3.5) & (places <= shape - 4.5)).all()


def test_validation_on_crops_alone_says_so(keys, mixed, tmp_path):
    build_trainer(keys, data_list_file_path=str(mixed / "crops.json"), epochs=1, steps_per_epoch=1).run()
    assert len(events(tmp_path / "eval", "validation_on_crops")) == 1


def test_false_positives_are_counted_for_each_whole_scan(keys, monkeypatch):
    dataset = build_trainer(keys, val_share=0).dataset
    whole = replace(dataset.cases[0], nodules=Findings.of())
    crops = [replace(case, nodules=case.nodules[:1]) for case in dataset.cases[3:7]]

    def result(case, hit, false):
        """Each crop also has a detection in its mirror image, which never counts."""
        scan = dataset.cache.load(case.source).scan
        far = [[*scan.affine[:3] @ [n, n, n, 1], 5, 5, 5] for n in [4.5] * len(false) + [-9] * len(hit)]
        return Result(case.source, Findings.of([*case.nodules.boxes, *far], scores=[*hit, *false, *[0.99] * len(hit)]))

    results = [result(case, [hit], [0.7]) for case, hit in zip(crops, (0.9, 0.75, 0.5, 0.1), strict=True)]
    metrics = CropScoring([whole, *crops], dataset.cache)([result(whole, [], [0.8, 0.3]), *results]).metrics
    assert metrics["sensitivity"] == [0.25, 0.25, 0.25, 0.75, 1, 1, 1]
    assert metrics["thresholds"][2:5] == [0.9, 0.5, 0.1]

    volume_ml = sum(dataset.cache.load(case.source).scan.hu.size for case in crops) / 1000
    monkeypatch.setattr("lungdet.training.crops.LUNGS_ML", volume_ml / 1.5)
    metrics = CropScoring(crops, dataset.cache)(results).metrics
    assert metrics["scans"] == pytest.approx(1.5)
    assert metrics["sensitivity"] == [0.5] * 5 + [1, 1]  # all four false positives come in at 2.7 a scan


def test_a_checkpoint_that_took_crops_for_scans_resumes_that_way(keys, tmp_path, monkeypatch):
    keys |= {"epochs": 1, "batch_size": 1, "steps_per_epoch": None, "train#dataset#min_steps_per_epoch": 1}
    keys |= {"val_share": 0.8, "insertion": False, "validate#dataset#data": []}
    with monkeypatch.context() as patch:
        patch.setattr("lungdet.training.crops.is_crop", lambda scan: False)
        (first := build_trainer(keys)).run()
    content = torch.load(path := tmp_path / "models/checkpoint.pt")
    del content["knows_crops"]
    torch.save(content, path)
    for epochs in (2, 3):
        (resumed := build_trainer(keys, resume=True, epochs=epochs)).run()
        assert resumed.state.iteration == epochs * len(first.dataset.cases)


def test_a_scan_that_cannot_be_read_is_no_whole_scan_beside_crops():
    sizes = Sizes(np.array([125.0, 0, 125]), dict.fromkeys([0, 2], np.zeros((2, 3))), [])
    assert sizes.scan_shares().tolist() == [0.025, 0, 0.025]
