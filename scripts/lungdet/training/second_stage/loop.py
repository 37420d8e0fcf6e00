"""A resumable training loop for small networks."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lungdet.errors import LungdetError
from lungdet.model.weights import load_tensors, save_tensors

log = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)

_WARMUP_SHARE, _DECAY_SHARE = 0.03, 0.6
_SAVE_EVERY = 100


def seeded(build: Callable[[], Module], seed: int) -> Module:
    """A module whose initial weights depend on `seed` only."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def fit(
    objective: nn.Module,
    *,
    steps: int,
    seed: int,
    checkpoint: Path,
    fingerprint: str,
    learning_rate: float = 2e-3,
    weight_decay: float = 0.05,
) -> None:
    """Minimise `objective(rng)`, which draws its own batch. Continues from `checkpoint` if that exists.

    Each step has its own generator, and all other state is in the objective's state dict, so a resumed run ends with
    the same weights as an uninterrupted one. `fingerprint` identifies the data.
    """
    matrices = [parameter for parameter in objective.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in objective.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.99))
    run = {"steps": steps, "seed": seed, "learning_rate": learning_rate, "data": fingerprint}
    done = _resume(checkpoint, run, objective, optimizer) if checkpoint.exists() else 0

    objective.train()
    losses = []
    for step in range(done, steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * _schedule((step + 0.5) / steps)
        loss: Tensor = objective(np.random.default_rng([seed, step]))
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(objective.parameters(), 2.0)
        losses.append(loss.item())
        if not math.isfinite(losses[-1] + norm.item()):
            raise LungdetError(f"Training of {checkpoint.stem} diverged at step {step}. Lower its learning rate.")
        optimizer.step()
        if (step + 1) % _SAVE_EVERY == 0 or step + 1 == steps:
            state = {"objective": objective.state_dict(), "optimizer": optimizer.state_dict()}
            save_tensors(checkpoint, {"run": run, "step": step + 1, **state})
            log.info("%s: step %d of %d, loss %.4f", checkpoint.stem, step + 1, steps, np.mean(losses))
            losses.clear()
    objective.eval()


def _schedule(progress: float) -> float:
    return min(progress / _WARMUP_SHARE, 1.0, (1 - progress) / _DECAY_SHARE)


def _resume(checkpoint: Path, run: dict, objective: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    saved = load_tensors(checkpoint)
    if changed := [name for name, value in run.items() if saved.get("run", {}).get(name) != value]:
        raise LungdetError(
            f"{checkpoint} is from a run with different {', '.join(changed)}. "
            "Repeat that run's command to resume it, or train into another folder."
        )
    objective.load_state_dict(saved["objective"])
    optimizer.load_state_dict(saved["optimizer"])
    return int(saved["step"])
