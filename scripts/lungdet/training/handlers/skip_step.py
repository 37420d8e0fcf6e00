"""The handler that keeps a NaN from ending a run, and a dead run from ending well."""

import statistics
from collections import deque
from typing import Any, NoReturn

import torch
from ignite.engine import Events
from monai.engines import IterationEvents
from torch import Tensor

from lungdet import distributed
from lungdet.devices import wider
from lungdet.errors import LungdetError
from lungdet.model.network import nonfinite_entries
from lungdet.model.vitals import Vitals, blindness, score_faults
from lungdet.records import Event
from lungdet.training.diagnosis import first_nonfinite_layer
from lungdet.training.trainer import DetectionTrainer

_CAUSES = ("forward", "statistics", "loss", "gradient")  # in the order in which one leads to the next
_DIVERGED_LOSS = 100.0  # an untrained network's is under 10


class SkipStepHandler:
    """Skips a step that is not finite, on all ranks together, and escalates when that persists."""

    def attach(self, trainer: DetectionTrainer) -> None:
        self.trainer, self.settings = trainer, trainer.settings
        self.buffers = list(trainer.network.buffers())
        self.buffers_before = [buffer.clone() for buffer in self.buffers]
        self.recent: deque[bool] = deque(maxlen=2 * self.settings.skip_patience)  # whether each step failed
        self.epoch_losses: list[float] = []
        self.good: dict[str, Any] = {}
        self.rollbacks = self.searches = 0
        self.cause = ""
        self.unresolved = False  # it has escalated, and no step has been taken since
        self.probe: Tensor | None = None  # the last healthy batch
        self.lost_scans: set[str] = set()
        trainer.add_event_handler(Events.STARTED, self._start)
        trainer.add_event_handler(Events.ITERATION_STARTED, self._remember)
        trainer.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self._judge_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._judge_epoch)

    def state_dict(self) -> dict[str, Any]:
        names = ("epoch_losses", "good", "rollbacks", "searches", "cause", "unresolved")
        return {name: getattr(self, name) for name in names} | {"recent": list(self.recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, recent=deque(state["recent"], self.recent.maxlen))

    def _start(self) -> None:
        self.good = self.good or self.trainer.learnt()

    def _remember(self) -> None:
        # The forward pass changes BatchNorm's statistics long before the step is judged.
        torch._foreach_copy_(self.buffers_before, self.buffers)

    def _judge_step(self) -> None:
        trainer, output = self.trainer, self.trainer.state.output
        nonfinite = torch.stack([level.sum() for level in output["pred"].nonfinite()])
        numbers = torch.stack([torch.cat(trainer.statistics()).sum(), output["loss"].detach(), output["gradient_norm"]])
        failed = torch.cat([nonfinite.any()[None], ~numbers.isfinite()])
        news = failed.new_tensor([bool(trainer.state.batch.events)])
        # The only time that judging a healthy step waits for the device.
        *anywhere, any_news, loss = distributed.all_mean(
            torch.cat([failed.float(), news.float(), numbers[1:2]])
        ).tolist()
        if any_news:
            self._report_lost_scans()
        if not any(anywhere):
            self.recent.append(False)
            self.epoch_losses.append(loss)
            self.unresolved, self.probe = False, trainer.state.batch.images
            return
        cause = next(cause for cause, share in zip(_CAUSES, anywhere, strict=True) if share)
        self._skip(cause, bool(failed[_CAUSES.index(cause)]), nonfinite.tolist())

    def _skip(self, cause: str, here: bool, nonfinite: list[int]) -> None:
        trainer, batch, scale = self.trainer, self.trainer.state.batch, self.trainer.scaler.get_scale()
        gradients = {name: p.grad for name, p in trainer.network.named_parameters() if p.grad is not None}
        seen = {"statistics": dict(trainer.network.named_buffers()), "gradient": dict(reversed(gradients.items()))}
        at_first_sight = next(iter(nonfinite_entries(seen.get(cause, {}))), "loss" if cause == "loss" else "output")
        torch._foreach_copy_(self.buffers, self.buffers_before)
        layer = first_nonfinite_layer(trainer, batch) if here else None
        torch._foreach_copy_(self.buffers, self.buffers_before)

        mine = {"rank": distributed.rank(), "scans": batch.scan_ids, "layer": layer, "nonfinite_anchors": nonfinite}
        reports = distributed.all_gather([mine] if here else [])
        report = next((report for report in reports if report["layer"]), reports[0])
        # An overflow that goes away without the scale is only the scaler finding its range.
        searching = (
            cause == "gradient"
            and trainer.scaler.is_enabled()
            and not report["layer"]
            and scale > self.settings.min_loss_scale
        )
        report["layer"] = report["layer"] or at_first_sight
        if searching:
            trainer.scaler.update()
            trainer.scaler.update(max(trainer.scaler.get_scale(), self.settings.min_loss_scale))
            self.searches += 1
            cause, kind = "loss_scale", "loss_scale_search"
            what = f"the loss scale {scale:g} was too high and is now {trainer.scaler.get_scale():g}"
        else:
            trainer.scaler.update(scale)  # the scale is not to blame
            self.recent.append(True)
            kind = "skipped_step"
            what = self.cause = f"non-finite {cause}, first at {report['layer']}"
        trainer.state.output["skipped"] = cause
        self._log(kind, f"Step {trainer.state.iteration} skipped: {what}.", cause=cause, **report)
        if sum(self.recent) >= self.settings.skip_patience:
            self._escalate(f"{sum(self.recent)} of the last {len(self.recent)} steps failed ({self.cause})")

    def _judge_epoch(self) -> None:
        """Bounded activations can diverge without ever a NaN, so the weights are tried before they count as good."""
        trainer, losses = self.trainer, self.epoch_losses
        self.epoch_losses = []
        if symptoms := distributed.all_gather(self._symptoms(losses)):
            self._roll_back(symptoms[0])
        elif losses and not self.unresolved:
            self.good = trainer.learnt()
        attempts = trainer.state.iteration - self.searches
        if trainer.in_last_epoch and (self.unresolved or trainer.schedule.steps < max(1, attempts / 3)):
            cause = self.cause or "the fp16 loss scale never settled"
            self._stop(f"only {trainer.schedule.steps} of {trainer.state.iteration} steps were of use ({cause})")

    @torch.no_grad()
    def _symptoms(self, losses: list[float]) -> list[str]:
        trainer = self.trainer
        if broken := nonfinite_entries(trainer.network.state_dict()) + nonfinite_entries(trainer.average.state_dict()):
            return [f"{broken[0]} is not finite"]
        if losses and (loss := statistics.median(losses)) > _DIVERGED_LOSS:
            return [f"the loss has diverged to {loss:.3g}"]
        if self.probe is None:
            return []
        x, y, z = (3 * side for side in trainer.network.recipe.multiple)  # a corner is enough, and costs little
        features = trainer.average.eval().feature_extractor(self.probe[:1, :, :x, :y, :z].to(trainer.state.device))[0]
        logits = trainer.average.classification_head(features)[0]
        if not logits.isfinite().all():
            return ["the network's output is not finite"]
        # That corner may rightly score low and even, so only firing everywhere counts against it.
        saturated = any(event.details.get("firing") for event in score_faults([Vitals.of(logits)]))
        return ["the network's scores are constant or saturated"] if saturated or blindness(trainer.average) else []

    def _escalate(self, reason: str) -> None:
        trainer = self.trainer
        if precision := wider(trainer.precision, trainer.state.device):
            self._log("precision_widened", f"Going from {trainer.precision} to {precision}: {reason}.")
            trainer.set_precision(precision)
            self.recent.clear()
            self.unresolved = True
        else:
            self._roll_back(reason)

    def _roll_back(self, reason: str) -> None:
        trainer = self.trainer
        if self.rollbacks >= self.settings.max_rollbacks:
            self._stop(reason)
        factor = trainer.schedule.factor * self.settings.rollback_factor
        trainer.restore(self.good)
        trainer.schedule.factor = factor
        self.rollbacks += 1
        self.recent.clear()
        self.cause, self.unresolved, self.epoch_losses = reason, True, []
        message = (
            f"Going back to the weights after {trainer.schedule.steps} steps, at {factor:g} of the rate: {reason}."
        )
        self._log("rollback", message)

    def _stop(self, reason: str) -> NoReturn:
        message = (
            f"Training no longer learns: {reason}. Earlier checkpoints are intact. Lower --learning_rate, or run "
            f"`lungdet check` on the scans that {self.trainer.health.path} names."
        )
        self._log("stopped", message)
        raise LungdetError(message)

    def _report_lost_scans(self) -> None:
        for rank, event in distributed.all_gather(
            [(distributed.rank(), event) for event in self.trainer.state.batch.events]
        ):
            if event.details["scan_id"] not in self.lost_scans:
                self.lost_scans.add(event.details["scan_id"])
                self.trainer.health.add(event, step=self.trainer.state.iteration, rank=rank)
        if len(self.lost_scans) > len(self.trainer.data_loader.dataset.cases) / 2:
            self._stop("most scans can no longer be read")

    def _log(self, kind: str, message: str, **details: Any) -> None:
        self.trainer.health.add(Event(kind, message), **{"step": self.trainer.state.iteration, "rank": 0} | details)
