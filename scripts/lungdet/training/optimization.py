"""Everything that a training step changes: the weights, their moving average, the optimizer and the schedule."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from lungdet import distributed
from lungdet.detector.network import DetectionNetwork, frozen_copy
from lungdet.errors import LungdetError
from lungdet.training.optimizers import WarmupScheduler

_EMA_RAMP_STEPS = 10  # a young average forgets quickly, or a short run would be dominated by its random start


class Optimization:
    """Takes the optimizer's steps, and keeps `ema`, the weights' moving average."""

    def __init__(
        self,
        network: DetectionNetwork,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        precision: str,
        ema_decay: float,
        max_gradient_norm: float,
    ) -> None:
        _check_parts(network, optimizer, scheduler)
        self.network, self.optimizer, self.scheduler = network, optimizer, scheduler
        self.ema_decay, self.max_gradient_norm = ema_decay, max_gradient_norm
        self.ema = frozen_copy(network) if ema_decay else network
        self.steps = 0  # those that were taken, not skipped
        self.progress = 0.0  # 0 to 1, by steps or by time, whichever is further
        self.rate_factor = 1.0  # lowered by each rollback
        self.first_precision = precision
        self.set_precision(precision)

    @property
    def has_torch_scheduler(self) -> bool:
        """Only a scheduler from torch has state to save."""
        return isinstance(self.scheduler, LRScheduler)

    @property
    def learning_rate(self) -> float:
        """That of the first parameter group, lowered by any rollbacks."""
        return float(self.optimizer.param_groups[0]["lr"]) * self.rate_factor

    def set_precision(self, precision: str) -> None:
        """Also starts a new GradScaler, which is enabled for fp16 only."""
        self.precision = precision
        self.scaler = torch.amp.GradScaler(next(self.network.parameters()).device.type, enabled=precision == "fp16")

    def backward(self, loss: Tensor) -> Tensor:
        """Compute the unscaled gradients, and return their norm."""
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        return nn.utils.get_total_norm([p.grad for p in self.network.parameters() if p.grad is not None])

    @torch.no_grad()
    def step(self, gradient_norm: Tensor, progress: float) -> None:
        """Clip the gradients, update the weights, average the ranks' buffers, and update `ema`."""
        # Not before the checks: clipping by a NaN norm would hide which layer the NaN came from.
        nn.utils.clip_grads_with_norm_(self.network.parameters(), self.max_gradient_norm, gradient_norm)
        self.steps += 1
        self.progress = progress
        if isinstance(self.scheduler, WarmupScheduler):
            self.scheduler.set_progress(progress)
        # A torch scheduler computes each rate from the last, so the factor must not stay in the optimizer.
        rates = self._rates()
        self._set_rates([rate * self.rate_factor for rate in rates])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._set_rates(rates)

        buffers = [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]
        if distributed.world_size() > 1 and buffers:
            means = distributed.all_mean(torch.cat([buffer.flatten() for buffer in buffers]))
            for buffer, mean in zip(buffers, means.split([buffer.numel() for buffer in buffers]), strict=True):
                buffer.copy_(mean.view(buffer.shape))
        if self.ema is not self.network:
            decay = min(self.ema_decay, self.steps / (self.steps + _EMA_RAMP_STEPS))
            torch._foreach_lerp_(_floats(self.ema), _floats(self.network), 1 - decay)

    def restart_ema(self) -> None:
        """Set the average to the present weights."""
        self.ema.load_state_dict(self.network.state_dict())

    @contextmanager
    def using_ema(self) -> Iterator[None]:
        """Within this, the network holds the averaged weights."""
        own = copy.deepcopy(self.network.state_dict())
        self.network.load_state_dict(self.ema.state_dict())
        try:
            yield
        finally:
            self.network.load_state_dict(own)

    def state_dict(self) -> dict[str, Any]:
        """A deep copy, which later steps do not change."""
        parts: dict[str, Any] = {"network": self.network, "average": self.ema, "optimizer": self.optimizer}
        copies = copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
        return copies | {"steps": self.steps, "progress": self.progress, "factor": self.rate_factor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Raises if `state` is of another network or optimizer."""
        try:
            self.ema.load_state_dict(state["average"])
            self.network.load_state_dict(state["network"])
            self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        except (RuntimeError, ValueError) as error:
            raise LungdetError(
                "The checkpoint is of another network or optimizer. Resume with the keys and overlays that began it."
            ) from error
        self.steps, self.progress, self.rate_factor = state["steps"], state["progress"], state["factor"]

    def roll_back(self, state: dict[str, Any], factor: float) -> None:
        """Go back to `state`, and multiply the present learning rate by `factor`."""
        rates = self._rates()
        rate_factor = self.rate_factor * factor
        self.load_state_dict(state)
        self.rate_factor = rate_factor
        if not isinstance(self.scheduler, WarmupScheduler):  # any other schedule goes on from where it is
            self._set_rates(rates)

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


def _floats(network: nn.Module) -> list[Tensor]:
    return [value for value in (*network.parameters(), *network.buffers()) if value.is_floating_point()]


def _check_parts(network: nn.Module, optimizer: Any, scheduler: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise LungdetError(f"optimizer is a {type(optimizer).__name__}. Give one from torch.optim.")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise LungdetError(
            f"{type(optimizer).__name__} computes the loss several times in a step, which cannot be checked or "
            "skipped. Choose another optimizer."
        )
    if set(network.parameters()).isdisjoint(p for group in optimizer.param_groups for p in group["params"]):
        raise LungdetError('optimizer has none of the network\'s parameters. Give it "$@network.parameters()".')
    if not isinstance(scheduler, WarmupScheduler | LRScheduler | None):
        raise LungdetError(
            f"lr_scheduler is a {type(scheduler).__name__}. Give one from torch.optim.lr_scheduler, or null for none."
        )
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise LungdetError('lr_scheduler has another optimizer than the trainer. Give it "@optimizer".')
