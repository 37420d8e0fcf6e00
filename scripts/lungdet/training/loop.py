"""A resumable training loop for the small networks, which draw their own batches."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lungdet.detector.weights import load_tensors, save_tensors, widened, widened_state
from lungdet.devices import OutOfMemoryError, autocast, is_out_of_memory, without_tf32
from lungdet.errors import LungdetError, StoppedBySignalError
from lungdet.files import keep_copy
from lungdet.training.signals import catching_signals

log = logging.getLogger(__name__)

_WEIGHT_DECAY = 0.05

Module = TypeVar("Module", bound=nn.Module)

FORMAT_VERSION = 2
_WIDER_FROM = 2  # the format in which the mass and outline networks gained channels
_WARMUP_SHARE, _DECAY_SHARE = 0.03, 0.6
_MAX_GRADIENT_NORM = 2.0
_SAVE_EVERY = 100
_PATIENCE = 20  # training stops when this many of the last twice as many steps were skipped


def seeded(build: Callable[[], Module], seed: int) -> Module:
    """A module whose initial weights depend on `seed` only."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


def run_network(network: nn.Module, precision: str, *inputs: Tensor) -> Tensor:
    """The output in float32. Only bf16 is taken up, as fp16 would need a loss scale."""
    device = next(network.parameters()).device
    with autocast(device, "bf16" if precision == "bf16" else "fp32"):
        output: Tensor = network(*(values.to(device) for values in inputs))
    return output.float()


def fit(
    objective: nn.Module,
    *,
    steps: int,
    seed: int,
    checkpoint: Path,
    fingerprint: str,
    resume: bool = True,
    learning_rate: float = 2e-3,
) -> None:
    """Minimise `objective(rng)`, which draws a batch and returns its loss. Steps with non-finite values are skipped.

    Each step is seeded by its number, and all other state is in the objective's state dict, so a resumed run ends with
    the same weights as an uninterrupted one. `fingerprint` identifies the data. Without `resume`, an earlier checkpoint
    is kept under a numbered name. SIGTERM and Ctrl-C raise StoppedBySignalError after a checkpoint.
    """
    matrices = [parameter for parameter in objective.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in objective.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": _WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.99))
    run = {"steps": steps, "seed": seed, "learning_rate": learning_rate, "data": fingerprint}
    done = 0
    if not resume:
        keep_copy(checkpoint)
    elif checkpoint.exists():
        done = _resume(checkpoint, run, objective, optimizer)

    objective.train()
    losses: list[float] = []
    skipped: deque[bool] = deque(maxlen=2 * _PATIENCE)
    stop_requested = threading.Event()
    with catching_signals(stop_requested), torch.random.fork_rng(devices=[]):
        for step in range(done, steps):
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * _schedule((step + 0.5) / steps)
            torch.manual_seed(seed * 1_000_003 + step)  # for dropout in a user's network
            loss = _step(objective, optimizer, np.random.default_rng([seed, step]))
            skipped.append(loss is None)
            if loss is None:
                log.warning("%s: step %d gave NaN or infinity, and was skipped.", checkpoint.stem, step + 1)
            else:
                losses.append(loss)
            if sum(skipped) >= min(_PATIENCE, steps):
                raise LungdetError(f"Training of {checkpoint.stem} diverged at step {step + 1}. Lower --learning_rate.")
            if (step + 1) % _SAVE_EVERY == 0 or step + 1 == steps or stop_requested.is_set():
                state = {"objective": objective.state_dict(), "optimizer": optimizer.state_dict()}
                save_tensors(checkpoint, {"format_version": FORMAT_VERSION, "run": run, "step": step + 1, **state})
                log.info("%s: step %d of %d, loss %.4f", checkpoint.stem, step + 1, steps, np.mean(losses or math.nan))
                losses.clear()
            if stop_requested.is_set():
                raise StoppedBySignalError(
                    f"Stopped by a signal after step {step + 1} of {checkpoint.stem}. Continue with --resume True."
                )
    objective.eval()


def _step(objective: nn.Module, optimizer: torch.optim.Optimizer, rng: np.random.Generator) -> float | None:
    """The loss, or None if the step was skipped."""
    buffers = [(buffer, buffer.clone()) for buffer in objective.buffers()]
    optimizer.zero_grad()
    loss = _backward(objective, rng)
    norm = nn.utils.clip_grad_norm_(objective.parameters(), _MAX_GRADIENT_NORM)
    if math.isfinite((loss + norm).item()):
        optimizer.step()
        return loss.item()
    for buffer, before in buffers:  # the forward pass has already put the NaN into BatchNorm's statistics
        buffer.copy_(before)
    return None


def _backward(objective: nn.Module, rng: np.random.Generator) -> Tensor:
    """The loss of a batch, and its gradients, without TF32."""
    device = next(objective.parameters()).device
    try:
        with without_tf32(device):
            loss: Tensor = objective(rng)
            loss.backward()
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(
                f"Memory ran out on {device}. End other programs that use the memory, or choose another --device. "
                "--resume True then continues from the last checkpoint."
            ) from error
        raise
    return loss


def _schedule(progress: float) -> float:
    return min(progress / _WARMUP_SHARE, 1.0, (1 - progress) / _DECAY_SHARE)


def _resume(checkpoint: Path, run: dict[str, Any], objective: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    saved = load_tensors(checkpoint)
    remedy = "Repeat that run's command to resume it, or leave out --resume."
    if saved.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise LungdetError(f"{checkpoint} has a format that is newer than this lungdet. Upgrade it.")
    if changed := [name for name, value in run.items() if saved.get("run", {}).get(name) != value]:
        raise LungdetError(f"{checkpoint} is from a run with different {', '.join(changed)}. {remedy}")
    try:
        is_narrower = saved.get("format_version", 1) < _WIDER_FROM
        objective.load_state_dict(widened_state(saved["objective"], objective) if is_narrower else saved["objective"])
    except RuntimeError as error:
        raise LungdetError(f"{checkpoint} is from a run with another network. {remedy}") from error
    optimizer.load_state_dict(saved["optimizer"])
    for parameter, moments in optimizer.state.items():
        moments.update({name: widened(value, parameter) for name, value in moments.items()})
    log.info("Resuming %s after step %d.", checkpoint, saved["step"])
    return int(saved["step"])
