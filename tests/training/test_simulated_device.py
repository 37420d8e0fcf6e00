import pytest
import torch
from ignite.engine import Events
from torch.utils._pytree import tree_leaves

from lungdet import DetectionLoss, DetectionTrainer, PatchLoader, WarmupScheduler, build_optimizer
from lungdet.inference.images import load_image
from lungdet.scans.phantoms import phantom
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


@pytest.mark.parametrize(("sampling", "box_loss", "insertion"), [("focal", "l1", True), ("zoo", "giou", False)])
def test_a_healthy_step_waits_three_times_and_its_checkpoint_is_on_the_cpu(
    tiny, tmp_path, monkeypatch, sampling, box_loss, insertion
):
    parts = build_trainer(tiny, val_share=0, steps_per_epoch=3, insertion=insertion)
    for module in ("trainer", "loader"):
        monkeypatch.setattr(f"lungdet.training.{module}.choose_device", lambda name: DEVICE)
    autocast, generator = torch.autocast, torch.Generator
    monkeypatch.setattr(torch, "autocast", lambda device, *args, **keys: autocast("cpu", *args, **keys))
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator())
    counts = []
    with simulated_device() as waits:
        network = parts.network.to(DEVICE)
        optimizer, loss = build_optimizer(network, 1e-3), DetectionLoss(sampling=sampling, box_loss=box_loss)
        trainer = DetectionTrainer(
            *(network, PatchLoader(parts.dataset), loss, optimizer, 1, tmp_path / "eval"),
            lr_scheduler=WarmupScheduler(optimizer),
            precision="fp32",
            ema_decay=0.9,
            train_handlers=parts.handlers,
        )
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: counts.append(list(waits)) or waits.clear())
        trainer.run()
    assert trainer.optimization.steps == 3
    assert [len(step) for step in counts[1:]] == [3, 3], counts[1:]
    stored = tree_leaves(torch.load(tmp_path / "models/checkpoint.pt"))
    assert {type(value) for value in stored if torch.is_tensor(value)} == {torch.Tensor}


def test_an_image_and_its_affine_may_be_on_the_device():
    scan, _ = phantom(0, extent_mm=(48, 40, 32), nodules=0)
    with simulated_device():
        image, affine = (torch.from_numpy(values).to(DEVICE) for values in (scan.hu, scan.affine))
        _, loaded = load_image(image.float().requires_grad_(), affine)
    assert (loaded.hu == scan.hu).all()
    assert (loaded.affine == scan.affine).all()
