"""The default optimizer and learning-rate schedule."""

import math

import torch
from torch import nn

from lungdet.detector.network import backbone
from lungdet.errors import require_choice

_STEP_AT, _STEP_FACTOR = 160 / 300, 0.1  # the model zoo's


def build_optimizer(
    network: nn.Module,
    lr: float,
    name: str = "adamw",
    weight_decay: float = 0.0,
    backbone_lr: float | None = None,
) -> torch.optim.Optimizer:
    """An optimizer with no weight decay on norms and biases.

    Args:
        network: The network to train.
        lr: The peak learning rate.
        name: "adamw", or "sgd" for SGD with Nesterov momentum of 0.9.
        weight_decay: For parameters of two or more dimensions.
        backbone_lr: The peak learning rate of the feature extractor's body; by default `lr`.
    """
    has_backbone = backbone_lr or hasattr(network, "feature_extractor")
    body = set(backbone(network, "backbone_learning_rate").parameters()) if has_backbone else set()
    groups = []
    for in_body, rate in ((False, lr), (True, backbone_lr or lr)):
        parameters = [p for p in network.parameters() if (p in body) == in_body]
        groups.append({"params": [p for p in parameters if p.ndim > 1], "lr": rate, "weight_decay": weight_decay})
        groups.append({"params": [p for p in parameters if p.ndim <= 1], "lr": rate, "weight_decay": 0.0})
    if require_choice("optimizer#name", name, ("adamw", "sgd")) == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True)
    return torch.optim.AdamW(groups)


class WarmupScheduler:
    """A linear warm-up and then a decay. It follows the share of the run that is done, so it fits any length.

    Args:
        optimizer: Its learning rates are the peaks.
        warmup: The share of the run that the warm-up takes.
        decay: "cosine" ends at 0.01 of the peak. "step" multiplies by 0.1 after 160/300 of the run.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, warmup: float = 0.04, decay: str = "cosine") -> None:
        self.optimizer, self.warmup = optimizer, warmup
        self.decay = require_choice("lr_scheduler#decay", decay, ("cosine", "step"))
        self.peaks = [group["lr"] for group in optimizer.param_groups]

    def factor(self, progress: float) -> float:
        """The share of the peak learning rate at `progress`, from 0 to 1."""
        ramp = min(1.0, progress / self.warmup) if self.warmup else 1.0
        if self.decay == "step":
            return ramp * (_STEP_FACTOR if progress > _STEP_AT else 1.0)
        return ramp * (0.505 + 0.495 * math.cos(math.pi * min(progress, 1.0)))

    def set_progress(self, progress: float) -> None:
        """Set the optimizer's rates for `progress`, from 0 to 1."""
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * self.factor(progress)

    def step(self) -> None:
        """For a stock LrScheduleHandler. The trainer has already set the rate."""

    @property
    def _last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]
