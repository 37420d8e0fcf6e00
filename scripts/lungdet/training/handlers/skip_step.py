"""Skips steps with non-finite values, and stops training if they persist."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lungdet import distributed
from lungdet.detector.heads import Predictions
from lungdet.detector.network import nonfinite_entries
from lungdet.errors import LungdetError
from lungdet.training.events import Failure, log_event, report_failure

_CAUSES = ("forward", "statistics", "loss", "gradient")  # in the order in which one leads to the next
LOSS_SCALE = "loss_scale"  # the cause of a skip that is no failure


class SkipStepHandler:
    """Skips a step whose output, buffers, loss or gradient is not finite, on all ranks together.

    A skipped step leaves the weights, the optimizer and buffers such as BatchNorm's statistics as they were. The
    handler works on our trainer, on MONAI's SupervisedTrainer, and on any engine that has an `optimizer` and fires
    BACKWARD_COMPLETED, with or without a GradScaler. `state.skipped` is the cause of the current skip, or None.

    Args:
        patience: Training stops when this many of the last twice as many steps were skipped, unless a
            `RollbackHandler` recovers. The GradScaler's search for its scale does not count.
        min_loss_scale: The floor of the GradScaler's scale, which would otherwise fall to 0.
        network: The network to protect; by default the engine's `network` or `detector`.
    """

    def __init__(self, patience: int = 20, min_loss_scale: float = 1.0, network: nn.Module | None = None) -> None:
        self.patience, self.min_loss_scale, self.network = patience, min_loss_scale, network
        self.recent: deque[bool] = deque(maxlen=2 * patience)  # whether each step failed
        self._saved_buffers: list[Tensor] = []
        self._checked_step = 0

    def attach(self, engine: Engine) -> None:
        """Check each step between its backward pass and the optimizer's step."""
        engine.add_event_handler(Events.ITERATION_STARTED, self._before_step)
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self._check_step)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)

    def state_dict(self) -> dict[str, Any]:
        """Which of the recent steps failed."""
        return {"recent": list(self.recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a checkpoint's state."""
        self.recent = deque(state["recent"], self.recent.maxlen)

    def _network(self, engine: Any) -> nn.Module:
        for network in (self.network, getattr(engine, "network", None), getattr(engine, "detector", None)):
            if isinstance(network, nn.Module):
                return network
        raise LungdetError("SkipStepHandler finds no network on its engine. Give it one with network=.")

    def _before_step(self, engine: Any) -> None:
        engine.state.skipped = None
        # The forward pass changes BatchNorm's statistics long before the step is checked.
        self._buffers = list(self._network(engine).buffers())
        if [buffer.shape for buffer in self._buffers] != [buffer.shape for buffer in self._saved_buffers]:
            self._saved_buffers = [buffer.clone() for buffer in self._buffers]
        _copy(self._saved_buffers, self._buffers)

    def _check_step(self, engine: Any) -> None:
        self._checked_step = engine.state.iteration
        output = engine.state.output
        loss, predictions = output["loss"], output.get("pred")
        if isinstance(predictions, Predictions):
            predictions = [predictions.logits, predictions.deltas]
        buffers = [buffer.flatten() for buffer in self._network(engine).buffers() if buffer.is_floating_point()]
        gradients = [output["gradient_norm"]] if "gradient_norm" in output else _gradients(engine)
        if buffers:
            buffers = [torch.cat(buffers)]  # one check, however many there are
        checked = (tree_leaves(predictions), buffers, [loss], gradients)
        failed_here = torch.stack([_any_nonfinite(values, loss.device) for values in checked])
        # The only time that a healthy step waits for the device here.
        failed_anywhere = distributed.all_mean(failed_here.float()).tolist()
        if not any(failed_anywhere):
            self.recent.append(False)
            return
        index = next(index for index, share in enumerate(failed_anywhere) if share)
        self._skip(engine, _CAUSES[index], here=bool(failed_here[index]))

    def _skip(self, engine: Any, cause: str, *, here: bool) -> None:
        reports = distributed.all_gather([self._diagnose(engine, cause)] if here else [])
        details, recurred = next((report for report in reports if report[1]), reports[0])
        _copy(self._buffers, self._saved_buffers)

        scaler = _scaler(engine)
        self._scale_before = scaler.get_scale() if scaler else 1.0
        if scaler:
            _gradients(engine)[0].fill_(math.inf)  # the one way to make a GradScaler skip
        else:
            engine.optimizer.zero_grad(set_to_none=True)  # optimizers pass over parameters without a gradient
        # An overflow that only the scaled gradients have means that the scale is too high.
        if scaler and cause == "gradient" and not recurred and self._scale_before > self.min_loss_scale:
            cause = LOSS_SCALE
        else:
            self.recent.append(True)
        engine.state.skipped = cause
        self._details = details

    def _diagnose(self, engine: Any, cause: str) -> tuple[dict[str, Any], bool]:
        output = engine.state.output
        rerun = getattr(engine, "recompute_loss", None)
        layer, recurred = first_nonfinite_layer(self._network(engine), cause, output.get("image"), rerun)
        details = {"rank": distributed.rank(), "layer": layer}
        if isinstance(output.get("pred"), Predictions):
            anchors = [int(level.sum()) for level in output["pred"].nonfinite()]
            details |= {"scans": engine.state.batch.scan_ids, "nonfinite_anchors": anchors}
        return details, recurred

    def _after_step(self, engine: Any) -> None:
        state, scaler = engine.state, _scaler(engine)
        if self._checked_step != state.iteration:
            raise LungdetError(
                "SkipStepHandler needs a trainer that fires BACKWARD_COMPLETED before its optimizer step."
            )
        if state.skipped is None:
            return
        kind, reason = "skipped_step", f"non-finite {state.skipped}, first at {self._details['layer']}"
        if scaler and state.skipped == LOSS_SCALE:
            scaler.update(max(self._scale_before * scaler.get_backoff_factor(), float(self.min_loss_scale)))
            kind = "loss_scale_search"
            reason = f"the loss scale {self._scale_before:g} was too high and is now {scaler.get_scale():g}"
        elif scaler:
            scaler.update(self._scale_before)  # the scale was not the cause
        state.skip_reason = reason
        log_event(engine, kind, f"Step {state.iteration} skipped: {reason}.", cause=state.skipped, **self._details)
        if sum(self.recent) >= self.patience:
            summary = f"{sum(self.recent)} of the last {len(self.recent)} steps failed ({reason})"
            self.recent.clear()
            report_failure(engine, Failure(summary, may_be_precision=True))


def first_nonfinite_layer(
    network: nn.Module, cause: str, images: object, recompute_loss: Callable[[], Tensor] | None
) -> tuple[str, bool]:
    """The layer, and whether the fault came back when the batch was run again without loss scaling.

    Healthy steps never come here. That run changes the network's buffers, which the caller restores.
    """
    gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    # Gradients flow from the last layer to the first.
    suspects = {"statistics": dict(network.named_buffers()), "gradient": dict(reversed(gradients.items()))}
    if names := nonfinite_entries(suspects.get(cause, {})):
        seen = names[0]
    else:
        seen = "loss" if cause == "loss" else "output"
    if isinstance(images, Tensor) and not images.isfinite().all():
        return "input", True
    if recompute_loss and (layer := _rerun(network, recompute_loss)):
        return layer, True
    return seen, False


def _rerun(network: nn.Module, recompute_loss: Callable[[], Tensor]) -> str | None:
    found: list[str] = []

    def watch(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if not found and isinstance(output, Tensor) and not output.isfinite().all():
            found.append(name or "output")

    modules = [(n, m) for n, m in network.named_modules() if not isinstance(m, torch.jit.ScriptModule)]
    hooks = [module.register_forward_hook(partial(watch, name)) for name, module in modules]
    try:
        with torch.compiler.set_stance("force_eager"):
            loss = recompute_loss()
    finally:
        for hook in hooks:
            hook.remove()
    if found := found or nonfinite_entries(network.state_dict()):
        return found[0]
    if not loss.isfinite():
        return "loss"
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    return next(reversed(nonfinite_entries(dict(zip(trained, gradients, strict=True)))), None)


def _scaler(engine: Any) -> Any:
    scaler = getattr(engine, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def _gradients(engine: Any) -> list[Tensor]:
    return [p.grad for group in engine.optimizer.param_groups for p in group["params"] if p.grad is not None]


def _any_nonfinite(values: list[Any], device: torch.device) -> Tensor:
    # Times zero, only a non-finite value stays NaN. This is several times faster than isfinite and all.
    sums = [(value.detach() * 0).sum().float() for value in values if isinstance(value, Tensor)]
    plain = [value.as_tensor() if hasattr(value, "as_tensor") else value for value in sums]
    return torch.stack([torch.zeros((), device=device), *plain]).sum().isnan()


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
