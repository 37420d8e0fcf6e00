"""Two real processes, on gloo over loopback."""

import json
import signal
from multiprocessing.connection import wait

import torch
from ignite.engine import Events

from benchmarks.sabotage import overlay
from tests.running import SHIPPED, edited_list, events, exit_status, flags, identical, python, run_apart, start_monai


class Witness:
    """Saves what each rank ends with."""

    def attach(self, trainer):
        path = trainer.health.path.parents[1] / f"rank-{trainer.state.rank}.pt"
        trainer.add_event_handler(Events.COMPLETED, lambda: torch.save(trainer.optimization.state_dict(), path))


def torchrun(configs, keys):
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone", "--local_addr=127.0.0.1"]
    bundle = ["-m", "monai.bundle", "run", "--config_file", str(configs)]
    return python(*launcher, "--rdzv_endpoint=127.0.0.1:0", *bundle, *flags(keys), GLOO_SOCKET_IFNAME="lo")


def two_ranks(configs, keys, stdout):
    """As torchrun starts and stops them, but without three new processes' imports. Returns their exit statuses."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    job |= {"TORCHELASTIC_RESTART_COUNT": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    words = ["run", "--config_file", configs, *flags(keys)]
    ranks = [start_monai(stdout, *words, **job, RANK=rank, LOCAL_RANK=rank) for rank in "01"]
    ended = wait([rank.sentinel for rank in ranks], 400)
    if any(exit_status(rank) for rank in ranks if rank.sentinel in ended):
        for rank in ranks:
            rank.terminate()
    return list(map(exit_status, ranks))


def training_configs(tmp_path, *overlays):
    witness = tmp_path / "witness.json"
    witness.write_text(json.dumps({"+train#handlers": [{"_target_": "tests.training.test_ranks.Witness"}]}))
    return ["configs/train.json", "configs/multi_gpu_train.json", str(witness), *overlays]


def test_faults_on_one_rank_leave_both_with_identical_weights(tiny, phantoms, tmp_path):
    def add_missing_scan(content):
        content["training"].append({"image": "missing.nii", "box": []})

    faults = [overlay(tmp_path, "nan_input", [2], rank=1), overlay(tmp_path, "nan_weights", [6], rank=1)]
    keys = {"epochs": 4, "skip_patience": 3, "mining_interval": 2, "insertion": False, "batch_size": 1}
    keys |= {"data_list_file_path": edited_list(phantoms, tmp_path, add_missing_scan)}
    done = torchrun(training_configs(tmp_path, *faults), tiny | keys)
    assert done.returncode == 0, done.stderr
    assert identical(torch.load(tmp_path / "rank-0.pt"), torch.load(tmp_path / "rank-1.pt"))
    skipped = events(tmp_path / "eval", "skipped_step")
    assert [(event["step"], event["rank"]) for event in skipped] == [(2, 1), (6, 1), (7, 1)]
    assert len(events(tmp_path / "eval", "rollback")) == len(events(tmp_path / "eval", "scan_set_aside")) == 1
    assert done.stdout.count("Epoch 1/4") == 1


def test_a_killed_rank_fails_the_job_and_a_resume_finishes_it(tiny, tmp_path):
    configs = training_configs(tmp_path, overlay(tmp_path, "SIGKILL", [7], rank=1))
    survivor, killed = two_ranks(configs, tiny, tmp_path / "killed")
    assert killed == -signal.SIGKILL
    assert survivor not in (0, None)
    assert not (tmp_path / "models/model.pt").exists()
    assert two_ranks(training_configs(tmp_path), tiny | {"resume": True}, tmp_path / "stdout") == [0, 0]
    assert "after step 4" in (tmp_path / "stdout").read_text()
    assert torch.load(tmp_path / "rank-1.pt")["steps"] == 8
    assert (tmp_path / "models/model.pt").exists()


def test_sharded_runs_give_a_single_process_its_files(phantoms, tmp_path):
    three_scans = {"data_list_file_path": str(phantoms)}
    one_scan = {"input": str(phantoms.parent / "phantom-05.nii.gz")}
    for task, configs, keys in (
        ("evaluate", ["configs/train.json", "configs/evaluate.json"], three_scans),
        ("detect", ["configs/inference.json"], one_scan),
    ):
        keys = keys | {"weights": str(SHIPPED), "device": "cpu"}
        alone, sharded = tmp_path / f"{task}-1", tmp_path / f"{task}-2"
        assert run_apart(task, keys, output_dir=str(alone)) == 0
        assert two_ranks(configs, keys | {"output_dir": sharded}, tmp_path / "stdout") == [0, 0]
        files = [path.name for path in alone.iterdir() if path.suffix in (".json", ".jsonl", ".csv", ".html")]
        assert "detections.json" in files
        assert [name for name in files if (alone / name).read_bytes() != (sharded / name).read_bytes()] == []
