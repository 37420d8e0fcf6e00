"""The Ignite trainer: one optimisation step, and the state that steps change."""

import copy
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedTrainer, Workflow
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lungdet import distributed
from lungdet.devices import DTYPES, choose_device, choose_precision
from lungdet.errors import LungdetError
from lungdet.model.heads import Predictions
from lungdet.model.loss import DetectionLoss
from lungdet.model.network import RetinaNet
from lungdet.output.health import HealthLog
from lungdet.settings import Settings
from lungdet.training.batches import Batch, PatchLoader
from lungdet.training.plan import Plan

NO_SCANS = (
    "There is no labelled scan to train on. Give --data_list_file_path with a 'training' section, "
    "or --dataset_dir with --annotations."
)


@dataclass
class Schedule:
    """Only steps that were taken move it."""

    steps: int = 0
    progress: float = 0.0  # 0 to 1, by steps or by time, whichever is further
    factor: float = 1.0  # lowered by each rollback


class DetectionTrainer(SupervisedTrainer):
    """After BACKWARD_COMPLETED it takes the step, unless a handler has put a cause in `state.output["skipped"]`."""

    network: RetinaNet
    data_loader: PatchLoader
    scaler: Any

    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        network: RetinaNet,
        train_data_loader: PatchLoader,
        max_epochs: int,
        inferer: Inferer | None = None,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        device = choose_device(settings.device)
        network.to(device)
        network.feature_extractor.body.requires_grad_(not settings.freeze_backbone)
        super().__init__(
            device=device,
            max_epochs=max_epochs,
            train_data_loader=train_data_loader,
            network=network,
            optimizer=_optimizer(network, settings, plan),
            loss_function=DetectionLoss(matcher=settings.matcher, box_loss=settings.box_loss, zoo_sampling=plan.zoo),
            inferer=inferer,
            decollate=False,
        )
        self.logger.setLevel(logging.CRITICAL)  # Ignite would log each error once more
        self.settings, self.plan = settings, plan
        self.health = HealthLog(settings.outputs)
        self.schedule, self.seconds = Schedule(), 0.0
        self.board: Any = None  # TensorBoard's writer, if a handler has opened one
        self.peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.first_precision = choose_precision(settings, device)
        self.set_precision(self.first_precision)

        dataset = train_data_loader.dataset
        network.recipe = replace(
            network.recipe, threshold=None, patients=tuple(sorted({*network.recipe.patients, *dataset.patients}))
        )
        self.grids = network.recipe.grids(plan.patch_size)
        self.norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm3d)]
        self.parallel = (
            DistributedDataParallel(network, broadcast_buffers=False) if distributed.world_size() > 1 else network
        )
        self.average = copy.deepcopy(network).requires_grad_(False) if plan.average_decay else network
        train_data_loader.sampler.done = lambda: self.state.iteration

        self.add_event_handler(Events.ITERATION_COMPLETED, self._watch_the_clock)
        self.handlers = [handler for handler in train_handlers if handler is not None]
        for handler in self.handlers:
            handler.attach(self)

    def run(self) -> None:  # type: ignore[override]
        if not self.data_loader.dataset.cases:
            raise LungdetError(NO_SCANS)
        self.clock = time.monotonic()
        if self.state.epoch < self.state.max_epochs:
            Workflow.run(self)  # not Trainer.run, which would replace the scaler

    @property
    def in_last_epoch(self) -> bool:
        return self.state.epoch >= self.state.max_epochs

    def set_precision(self, precision: str) -> None:
        self.precision, self.amp = precision, precision != "fp32"
        self.scaler = torch.amp.GradScaler(self.state.device.type, enabled=precision == "fp16")

    def predict(self, batch: Batch, network: nn.Module) -> Predictions:
        with torch.autocast(self.state.device.type, DTYPES[self.precision], enabled=self.amp):
            output = self.inferer(batch.images.to(self.state.device), network)
        return Predictions.of(output, self.grids)

    def losses(self, batch: Batch, predictions: Predictions) -> dict[str, Tensor]:
        targets = [target.to(self.state.device) for target in batch.targets]
        parts = self.loss_function(predictions, targets, self.settings.seed + self.state.iteration)
        return {"loss": sum(parts.values()), **parts}

    def _iteration(self, engine: Engine, batch: Batch) -> dict[str, Any]:  # type: ignore[override]
        self._enter_training_mode()
        self.optimizer.zero_grad()
        output = self.state.output = {"pred": self.predict(batch, self.parallel), "skipped": None}
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        output |= self.losses(batch, output["pred"])
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        # Even a NaN loss goes backward: the other ranks are waiting for this one's gradients.
        self.scaler.scale(output["loss"]).backward()
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.network.parameters() if parameter.grad is not None]
        output["gradient_norm"] = nn.utils.get_total_norm(gradients)
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        if output["skipped"] is None:
            self._step(output["gradient_norm"])
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return output

    def _enter_training_mode(self) -> None:
        self.network.train()
        if self.settings.freeze_backbone or self.schedule.progress >= self.plan.freeze_norm_at:
            for norm in self.norms:
                norm.eval()

    @torch.no_grad()
    def _step(self, gradient_norm: Tensor) -> None:
        # No earlier: clipping by a NaN norm would hide which layer the NaN came from.
        nn.utils.clip_grads_with_norm_(self.network.parameters(), self.settings.max_gradient_norm, gradient_norm)
        schedule, budget = self.schedule, self.settings.max_minutes
        schedule.steps += 1
        by_steps = schedule.steps / (self.state.max_epochs * self.state.epoch_length)
        schedule.progress = max(by_steps, self.seconds / 60 / budget if budget else 0)
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * self.rate()
        self.scaler.step(self.optimizer)
        self.scaler.update()

        if distributed.world_size() > 1:
            shared = self.statistics()
            torch._foreach_copy_(shared, distributed.all_mean(torch.cat(shared)).split([len(part) for part in shared]))
        if self.average is not self.network:
            # A young average forgets quickly, or a short run would be dominated by its random start.
            decay = min(self.plan.average_decay, schedule.steps / (schedule.steps + 10))
            torch._foreach_lerp_(_floats(self.average), _floats(self.network), 1 - decay)

    def rate(self) -> float:
        """The share of the peak learning rate that the schedule has reached."""
        return self.schedule.factor * self.plan.rate(self.schedule.progress)

    def statistics(self) -> list[Tensor]:
        """What BatchNorm has learnt."""
        return [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]

    def _watch_the_clock(self) -> None:
        elapsed, self.clock = time.monotonic() - self.clock, time.monotonic()
        self.seconds += distributed.all_mean(torch.tensor(elapsed, device=self.state.device)).item()
        if self.out_of_time:
            self.state.max_epochs = self.state.epoch
            self.terminate_epoch()

    @property
    def out_of_time(self) -> bool:
        return self.settings.max_minutes is not None and self.seconds >= 60 * self.settings.max_minutes

    def learnt(self) -> dict[str, Any]:
        """A copy of all that a step changes."""
        parts: dict[str, Any] = {"network": self.network, "average": self.average, "optimizer": self.optimizer}
        return copy.deepcopy({name: part.state_dict() for name, part in parts.items()}) | asdict(self.schedule)

    def restore(self, learnt: dict[str, Any]) -> None:
        try:
            self.average.load_state_dict(learnt["average"])
            self.network.load_state_dict(learnt["network"])
            self.optimizer.load_state_dict(copy.deepcopy(learnt["optimizer"]))
        except (RuntimeError, ValueError) as error:
            raise LungdetError("The checkpoint is of another network. Resume with the keys that began it.") from error
        self.schedule = Schedule(learnt["steps"], learnt["progress"], learnt["factor"])


def _floats(network: nn.Module) -> list[Tensor]:
    return [value for value in (*network.parameters(), *network.buffers()) if value.is_floating_point()]


def _optimizer(network: RetinaNet, settings: Settings, plan: Plan) -> torch.optim.Optimizer:
    backbone = set(network.feature_extractor.body.parameters())
    groups = [
        {
            "params": [p for p in network.parameters() if (p in backbone) == in_backbone and (p.ndim > 1) == decays],
            "lr": (in_backbone and settings.backbone_learning_rate) or plan.learning_rate,
            "weight_decay": plan.weight_decay if decays else 0.0,  # none on norms and biases
        }
        for in_backbone in (False, True)
        for decays in (True, False)
    ]
    return torch.optim.SGD(groups, momentum=0.9, nesterov=True) if plan.zoo else torch.optim.AdamW(groups)
