"""Ways to make a training run go wrong, for the fault drill and the tests."""

import json
import math
import multiprocessing
import os
import resource
import signal
from dataclasses import dataclass
from pathlib import Path

import torch
from ignite.engine import Events


@torch.no_grad()
def inject(fault, network, images):
    """Inject a fault just before a step."""
    convolutions = [module for module in network.modules() if isinstance(module, torch.nn.Conv3d)]
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm3d)]
    match fault:
        case "nan_input" | "infinite_input":
            images[..., 8, 8, 8] = math.nan if fault == "nan_input" else math.inf
        case "nan_gradient":
            hook = convolutions[0].weight.register_hook(lambda gradient: hook.remove() or gradient * math.nan)
        case "nan_weights":
            convolutions[1].weight[0] = math.nan
        case "nan_statistics":
            norms[0].running_var[0] = math.nan
        case "large_weights":  # BatchNorm undoes this, unless fp16 has overflowed first
            convolutions[0].weight *= 5e5
        case "dead_weights":
            for parameter in network.parameters():
                parameter.zero_()
        case "full_disk":  # writes really fail, though with "File too large"
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        case _:
            os.kill(os.getpid(), signal.Signals[fault])


@dataclass
class Saboteur:
    """A handler for `train#handlers`. Steps count from 1."""

    fault: str
    steps: list[int]
    rank: int = 0

    def attach(self, trainer):
        @trainer.on(Events.GET_BATCH_COMPLETED)
        def inject_fault():
            if trainer.state.iteration + 1 in self.steps and trainer.state.rank == self.rank:
                inject(self.fault, trainer.network, trainer.state.batch.images)


def overlay(folder, fault, steps, rank=0):
    """A config file that adds a `Saboteur`."""
    handler = {"_target_": "benchmarks.sabotage.Saboteur", "fault": fault, "steps": list(steps), "rank": rank}
    path = Path(folder, f"{fault}.json")
    path.write_text(json.dumps({"+train#handlers": [handler]}))
    return str(path)


def started(function, *args):
    """`function` running in a process of its own, which has no need to import MONAI again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["lungdet.hosts.wiring", "lungdet.tasks.train", "torch.utils.tensorboard", "torch._dynamo"]
    )
    process = context.Process(target=_in_child, args=(function, *args))
    process.start()
    return process


def _in_child(function, *args):
    multiprocessing.set_start_method("fork", force=True)  # for the loader's workers, as in a user's process
    function(*args)
