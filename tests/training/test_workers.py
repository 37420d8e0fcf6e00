import multiprocessing
import os
import shutil
import signal
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Events

from benchmarks.sabotage import started
from lungdet import cli
from lungdet.errors import LungdetError
from lungdet.training import workers
from tests.running import SHIPPED, build_trainer, identical, run, write_overlay

pytestmark = pytest.mark.usefixtures("blank_charts")
MB = 2**20


@dataclass
class SignalGroup:
    name: str
    step: int

    def attach(self, trainer):
        for _ in range(2 if self.name == "SIGTERM" else 1):  # from Slurm, and again from torchrun
            trainer.add_event_handler(
                Events.ITERATION_STARTED(once=self.step), lambda: os.killpg(0, signal.Signals[self.name])
            )


def train_in_own_group(keys):
    os.setsid()
    cli.run("train", keys)


def test_signals_to_the_whole_group_leave_checkpoints_that_resume_exactly(tiny, tmp_path):
    keys = tiny | {"val_share": 0, "insertion": False}
    run("train", keys, bundle_root=str(tmp_path / "unbroken"))
    keys |= {"train#dataloader#num_workers": 2, "resume": True}
    for name, step in (("SIGTERM", 2), ("SIGINT", 6)):
        handler = {"_target_": f"{__name__}.SignalGroup", "name": name, "step": step}
        process = started(
            train_in_own_group, keys | {"preset": write_overlay(tmp_path, {"+train#handlers": [handler]})}
        )
        process.join(240)
        process.kill()
        assert process.exitcode == 1
        assert torch.load(tmp_path / "models/checkpoint.pt")["iteration"] == step
    run("train", keys)
    assert identical(*(torch.load(root / "models/model.pt") for root in (tmp_path, tmp_path / "unbroken")))


def test_workers_outlive_an_epoch_get_mined_negatives_and_end_with_the_run(tiny):
    keys = tiny | {"weights": str(SHIPPED), "val_share": 0, "epochs": 3, "mining_interval": 2, "insertion": False}
    trainer = build_trainer(keys | {"train#dataloader#num_workers": 1, "train#handlers#3#scans": 2})
    others, seen = set(multiprocessing.active_children()), []

    @trainer.on(Events.ITERATION_STARTED)
    def compare():
        assert torch.equal(trainer.state.batch.images, trainer.dataset[trainer.state.iteration - 1].images)
        seen.extend(set(multiprocessing.active_children()) - others)

    trainer.run()
    assert seen == [seen[0]] * 8 + [seen[-1]] * 4
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.parametrize(
    ("cores", "ranks", "free_mb", "expected"), [(8, 1, 999, 7), (16, 4, 999, 3), (96, 1, 999, 16), (8, 1, 64, 4)]
)
def test_workers_follow_the_cores_and_the_shared_memory(monkeypatch, tmp_path, caplog, cores, ranks, free_mb, expected):
    monkeypatch.setattr(workers, "usable_cores", lambda: cores)
    monkeypatch.setattr(workers, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_mb * MB))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert workers.choose_workers(None, on_gpu=True, batch_bytes=5 * MB, prefetch=2) == expected
    assert ("--shm-size" in caplog.text) == (free_mb == 64)
    assert workers.choose_workers(None, on_gpu=False, batch_bytes=5 * MB, prefetch=2) == 0
    with pytest.raises(LungdetError, match=rf"200 loader workers need .* {free_mb} MB free.*--shm-size"):
        workers.choose_workers(200, on_gpu=False, batch_bytes=5 * MB, prefetch=2)


def test_shared_memory_that_fills_up_later_is_a_clear_error(tiny, monkeypatch):
    def full(tensor):
        raise RuntimeError("unable to write to file </torch_1_2>: No space left on device (28)")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    with pytest.raises(LungdetError, match=r"ran out of shared memory.*--shm-size"):
        build_trainer(tiny | {"train#dataloader#num_workers": 1, "val_share": 0, "insertion": False}).run()


def test_running_out_of_memory_gives_advice(tiny):
    trainer = build_trainer(tiny, val_share=0, insertion=False)
    trainer.network.register_forward_pre_hook(lambda *_: torch.empty(2**58))
    with pytest.raises(LungdetError, match=r"Memory ran out on cpu in step 1. Lower --batch_size \(now 2\)"):
        trainer.run()
