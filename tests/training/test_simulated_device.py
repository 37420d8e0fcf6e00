from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ignite.engine import Events
from torch import nn
from torch.utils._pytree import tree_leaves

from lungdet import DetectionLoss, DetectionTrainer, PatchLoader, WarmupScheduler, build_optimizer, devices
from lungdet.detector.heads import Predictions
from lungdet.errors import LungdetError
from lungdet.pipeline.transforms import load_image
from lungdet.scans.phantoms import phantom
from lungdet.training.loop import fit
from lungdet.training.measurement.trainer import update_batch_norm
from tests.running import build_trainer
from tests.training.simulated_device import DEVICE, simulated_device


def test_the_simulation_refuses_mixed_devices_and_notices_waiting():
    with simulated_device() as waits:
        values = torch.arange(3, device=DEVICE) * torch.tensor(2)
        with pytest.raises(RuntimeError, match="two devices"):
            values + torch.ones(3)
        assert not waits
        assert values[values > 0].sum().item() == 6
        assert torch.ones(1).to(DEVICE).nonzero().tolist() == [[0]]
    assert waits == ["index", "_local_scalar_dense", "_to_copy", "nonzero", "_to_copy"]


@pytest.fixture
def tf32_allowed(monkeypatch):
    """Whether TF32 was allowed in each forward and backward pass of a convolution, with any device taken for a GPU."""
    switch, seen = partial(devices.without_tf32, torch.device("cuda")), []
    monkeypatch.setattr(devices, "without_tf32", lambda device: switch())
    for module in ("trainer", "handlers.divergence", "loop", "measurement.trainer"):
        monkeypatch.setattr(f"lungdet.training.{module}.without_tf32", lambda device: switch())

    def watch(module, inputs, output):
        if isinstance(module, nn.Conv3d):
            seen.append(torch.backends.cudnn.allow_tf32)
            if output.requires_grad:
                output.register_hook(lambda gradient: seen.append(torch.backends.cudnn.allow_tf32))

    with nn.modules.module.register_module_forward_hook(watch):
        yield seen


def add_a_twin_rank(monkeypatch, waits):
    """It has the same numbers as this one. As with NCCL, exchanging objects waits for the device."""

    def all_gather_object(parts, items):
        waits.append("all_gather_object")
        parts[:] = items, items

    twin = SimpleNamespace(is_initialized=lambda: True, get_world_size=lambda: 2, get_rank=lambda: 0)
    twin.all_reduce, twin.all_gather_object = lambda values: values.mul_(2), all_gather_object
    monkeypatch.setattr("lungdet.distributed.dist", twin)
    monkeypatch.setattr("lungdet.training.trainer.DistributedDataParallel", lambda network, **keys: network)


@pytest.mark.parametrize(
    ("loss_keys", "insertion", "precision", "ranks", "expected"),
    [({}, True, "fp32", 1, 3), ({"sampling": "zoo", "box_loss": "giou"}, False, "fp16", 2, 5)],
)
def test_a_healthy_step_seldom_waits_uses_no_tf32_and_leaves_a_checkpoint_on_the_cpu(
    tiny, tmp_path, monkeypatch, tf32_allowed, loss_keys, insertion, precision, ranks, expected
):
    parts = build_trainer(tiny, val_share=0, steps_per_epoch=3, insertion=insertion)
    for module in ("trainer", "loader"):
        monkeypatch.setattr(f"lungdet.training.{module}.choose_device", lambda name: DEVICE)
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device, *args, **keys: autocast("cpu", *args, **keys))
    tf32_allowed.clear()
    counts = []
    with simulated_device() as waits:
        if ranks == 2:
            add_a_twin_rank(monkeypatch, waits)
        network = parts.network.to(DEVICE)
        optimizer = build_optimizer(network, 1e-3)
        trainer = DetectionTrainer(
            *(network, PatchLoader(parts.dataset), DetectionLoss(**loss_keys), optimizer, 1, tmp_path / "eval"),
            lr_scheduler=WarmupScheduler(optimizer),
            precision=precision,
            ema_decay=0.9,
            train_handlers=parts.handlers,
        )
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: counts.append(list(waits)) or waits.clear())
        trainer.run()
    assert trainer.optimization.steps == 3
    assert [len(step) for step in counts[1:]] == [expected] * 2, counts[1:]
    assert trainer.state.output[0].get("loss_scale") == (2**16 if precision == "fp16" else None)
    assert set(tf32_allowed) == {False}
    assert_on_cpu(tmp_path / "models/checkpoint.pt")


def test_augmentation_and_the_loss_launch_hardly_more_for_four_times_the_patches(tiny, monkeypatch):
    monkeypatch.setattr("lungdet.training.loader.choose_device", lambda name: DEVICE)
    counts = []
    for size in (8, 32):
        parts, launches = build_trainer(tiny, val_share=0, batch_size=size), []
        grids = parts.network.recipe.grids(parts.dataset.patch_size)
        with simulated_device(launches):
            outputs = (torch.zeros(size, sum(map(len, grids)), width, device=DEVICE) for width in (1, 6))
            DetectionLoss()(Predictions(*outputs, grids), next(iter(PatchLoader(parts.dataset))).targets)
        counts.append(len(launches))
    assert counts[0] < 400
    assert counts[1] - counts[0] <= 4 * 24  # padding each patch's boxes, labels and ignored boxes


def assert_on_cpu(path):
    assert {type(value) for value in tree_leaves(torch.load(path)) if torch.is_tensor(value)} == {torch.Tensor}


class SmallObjective(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv3d(1, 2, 3), nn.BatchNorm3d(2))

    def forward(self, rng):
        return super().forward(torch.from_numpy(rng.random((2, 1, 4, 4, 4), "f")).to(DEVICE)).abs().mean()


def test_a_small_network_trains_without_tf32_and_leaves_a_checkpoint_on_the_cpu(tmp_path, tf32_allowed):
    with simulated_device():
        objective = SmallObjective().to(DEVICE)
        fit(objective, steps=2, seed=0, checkpoint=tmp_path / "small.pt", fingerprint="")
        assert tf32_allowed == [False] * 4
        update_batch_norm(objective, np.random.default_rng(0))
    assert len(tf32_allowed) > 4
    assert not any(tf32_allowed)
    assert torch.backends.cudnn.allow_tf32
    assert_on_cpu(tmp_path / "small.pt")


def test_a_small_network_that_runs_out_of_memory_gives_advice(tmp_path):
    objective = SmallObjective()
    objective.register_forward_pre_hook(lambda *_: torch.empty(2**58))
    with pytest.raises(LungdetError, match=r"Memory ran out on cpu.*--resume True"):
        fit(objective, steps=2, seed=0, checkpoint=tmp_path / "small.pt", fingerprint="")


def test_an_image_and_its_affine_may_be_on_the_device():
    scan, _ = phantom(0, extent_mm=(48, 40, 32), nodules=0)
    with simulated_device():
        image, affine = (torch.from_numpy(values).to(DEVICE) for values in (scan.hu, scan.affine))
        _, loaded = load_image(image.float().requires_grad_(), affine)
    assert (loaded.hu == scan.hu).all()
    assert (loaded.affine == scan.affine).all()
