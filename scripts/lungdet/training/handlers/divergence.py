"""Checks the weights after each epoch. Bounded activations can diverge without ever giving a NaN."""

import statistics
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor

from lungdet import distributed
from lungdet.detector.degeneracy import ScoreSummary, input_response_faults, score_faults
from lungdet.detector.network import level_outputs, nonfinite_entries
from lungdet.devices import without_tf32
from lungdet.training.events import Failure, TrainingEvents, report_failure
from lungdet.training.trainer import DetectionTrainer


class DivergenceHandler:
    """Reports a failure if the weights are not finite, the loss has diverged, or the scores are constant or saturated.

    Args:
        max_loss: The highest median loss of a healthy epoch. An untrained network's default loss is under 10.
    """

    def __init__(self, max_loss: float = 100.0) -> None:
        self.max_loss = max_loss
        self.losses: list[float] = []
        self._images: Tensor | None = None  # the last healthy batch

    def attach(self, trainer: DetectionTrainer) -> None:
        """Collect the loss after each step, and check before each epoch's validation."""
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        trainer.add_event_handler(TrainingEvents.FAILURE, lambda: self.losses.clear())
        trainer.add_event_handler(TrainingEvents.EPOCH_TRAINED, self._after_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The losses of this epoch so far."""
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint's state."""
        self.losses = list(state["losses"])

    def _after_step(self, trainer: DetectionTrainer) -> None:
        if trainer.state.skipped is None:
            self.losses.append(trainer.state.output[0]["loss"])
            self._images = trainer.state.batch.images

    def _after_epoch(self, trainer: DetectionTrainer) -> None:
        with without_tf32(trainer.state.device):
            symptoms = distributed.all_gather(self._symptoms(trainer))
        self.losses = []
        if symptoms:
            report_failure(trainer, Failure(symptoms[0], may_be_precision=False))

    @torch.no_grad()
    def _symptoms(self, trainer: DetectionTrainer) -> list[str]:
        ema = trainer.optimization.ema
        if names := nonfinite_entries(trainer.network.state_dict()) + nonfinite_entries(ema.state_dict()):
            return [f"{names[0]} is not finite"]
        if self.losses and (loss := statistics.median(self.losses)) > self.max_loss:
            return [f"the loss has diverged to {loss:.3g}"]
        if self._images is None:
            return []
        x, y, z = (3 * side for side in ema.recipe.multiple)  # a corner is enough, and costs little
        corner = self._images[:1, :, :x, :y, :z].to(trainer.state.device)
        logits, _ = level_outputs(ema.eval(), corner)[0]
        if not logits.isfinite().all():
            return ["the network's output is not finite"]
        # Low, even scores may be right for that corner, so only high scores everywhere count.
        saturated = any(event.details.get("firing") for event in score_faults([ScoreSummary.of(logits[0])]))
        if saturated or input_response_faults(ema):
            return ["the network's scores are constant or saturated"]
        return []
