"""The way that batches are made for a GPU, here on the CPU."""

import os

import numpy as np
import pytest
import torch
from torch.utils.data._utils.pin_memory import pin_memory

from lungdet.training import workers
from tests.running import build_trainer

ON_DEVICE = {"train#dataloader#augment_on_device": True}
POSE = {"_target_": "lungdet.RandPosed"}
DENSER = {"_target_": "lungdet.RandAcquisitiond", "noise_prob": 0, "kernel_prob": 0, "thickness_prob": 0}
DENSER |= {"density_prob": 1, "uneven_prob": 0, "lung_shift_hu": [90, 90], "tissue_shift_hu": [90, 90]}
STOCK = {"_target_": "RandShiftIntensityd", "keys": "image", "offsets": 0.1, "prob": 1.0}


@pytest.mark.parametrize("transforms", [[POSE, DENSER], [POSE, STOCK, DENSER], [POSE, DENSER, STOCK]])
def test_without_pasting_a_patch_is_the_one_that_a_cpu_gets(tiny, transforms):
    keys = tiny | {"val_share": 0, "batch_size": 1, "patch_size": [48] * 3, "train#random_transforms": transforms}
    loaders = [build_trainer(keys | more).data_loader for more in ({}, ON_DEVICE)]
    for expected, batch in zip(*loaders, strict=True):
        torch.testing.assert_close(batch.images, expected.images, atol=1e-3, rtol=0)
        torch.testing.assert_close(vars(batch.targets[0]), vars(expected.targets[0]))


@pytest.mark.parametrize("insertion", [False, True])
def test_the_device_keeps_a_small_studys_scans_unless_they_are_pasted_into(tiny, insertion):
    dataset = build_trainer(tiny | ON_DEVICE | {"val_share": 0, "insertion": insertion}).dataset
    assert (dataset[0].values is not None) == insertion


def test_scans_that_are_sent_give_the_patches_of_scans_that_are_kept(tiny, monkeypatch):
    keys = tiny | ON_DEVICE | {"val_share": 0, "insertion": False}
    kept = list(build_trainer(keys).data_loader)
    monkeypatch.setattr("lungdet.training.batches._MAX_KEPT_VOXELS", 0)
    for batch, expected in zip(build_trainer(keys).data_loader, kept, strict=True):
        torch.testing.assert_close(batch.images, expected.images, atol=1e-3, rtol=0)


def test_nodules_pasted_before_the_cut_are_as_many_as_large_and_as_dense_in_their_boxes(tiny):
    paste = {"_target_": "lungdet.RandPasteNodulesd"}
    keys = tiny | {"val_share": 0, "steps_per_epoch": 40, "train#random_transforms": [POSE, paste]}
    figures = []
    for more in ({}, ON_DEVICE):
        sizes, densities = [], []
        for batch in build_trainer(keys | more).data_loader:
            for image, target in zip(batch.images[:, 0], batch.targets, strict=True):
                sizes += (target.boxes[:, 3:] - target.boxes[:, :3]).mean(1).tolist()
                centres = ((target.boxes[:, :3] + target.boxes[:, 3:]) / 2).round().long().clamp(0, len(image) - 1)
                densities += image[*centres.T].tolist()
        figures.append((len(sizes), np.median(sizes), np.mean(densities)))
    assert figures[1] == pytest.approx(figures[0], rel=0.15)


def test_batches_depend_on_the_step_alone_also_with_workers_and_pasting(tiny):
    keys = tiny | ON_DEVICE | {"val_share": 0}
    expected = list(build_trainer(keys).data_loader)
    resumed = build_trainer(keys | {"train#dataloader#num_workers": 1}).data_loader
    resumed.steps_done = lambda: 2
    for batch, same in zip(resumed, expected[2:], strict=True):
        torch.testing.assert_close(batch.images, same.images)
    resumed.close()
    assert not torch.equal(expected[2].images, expected[3].images)


@pytest.mark.parametrize("transforms", [[POSE, DENSER], [POSE, STOCK]])  # a raw batch, and a finished one
def test_torchs_loader_pins_every_tensor_of_a_batch(tiny, monkeypatch, transforms):
    batch = build_trainer(tiny | ON_DEVICE | {"val_share": 0, "train#random_transforms": transforms}).dataset[0]
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    assert "tensor(" in repr(batch)
    assert "tensor(" not in repr(pin_memory(batch))


@pytest.mark.parametrize(("quota", "expected"), [("max 100000", 8), ("250000 100000", 2), ("50000 100000", 1)])
def test_workers_get_no_more_cores_than_the_job_or_its_container(monkeypatch, tmp_path, quota, expected):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(workers, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)), raising=False)
    assert workers.usable_cores() == expected
