"""The Ignite trainer."""

import inspect
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedTrainer, Workflow
from monai.handlers import EarlyStopHandler
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lungdet import distributed
from lungdet.cohort.evaluator import DetectionEvaluator, engine_log, flat_handlers
from lungdet.detector.heads import Predictions
from lungdet.detector.network import DetectionNetwork, backbone
from lungdet.devices import OutOfMemoryError, autocast, choose_device, choose_precision, is_out_of_memory, without_tf32
from lungdet.errors import LungdetError
from lungdet.labels.leakage import traces
from lungdet.output.health import HealthLog
from lungdet.planning.anchors import coverage
from lungdet.planning.description import log_coverage
from lungdet.planning.survey import label_sizes
from lungdet.second_stage.stage import stage_of
from lungdet.training.batch_forms import Batch
from lungdet.training.batches import PatchDataset
from lungdet.training.events import TrainingEvents
from lungdet.training.loader import PatchLoader
from lungdet.training.optimization import Optimization
from lungdet.training.optimizers import scheduling_handlers

NO_SCANS = (
    "There is no labelled scan to train on. Give --data_list_file_path with a 'training' section, "
    "or --dataset_dir with --annotations."
)
_RANK_SEED_STEP = 1_000_003


class StepOutput(list[dict[str, float]]):
    """A finished step's output. Stock loggers read its numbers from `output[0]`. It also reads as a dict."""

    def __init__(self, numbers: dict[str, float], everything: dict[str, Any]) -> None:
        super().__init__([numbers])
        self._everything = everything

    def __getitem__(self, key: Any) -> Any:
        return self._everything[key] if isinstance(key, str) else super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        return key in self._everything

    def __getattr__(self, name: str) -> Any:
        if name not in ("get", "keys", "values", "items"):
            raise AttributeError(name)
        return getattr(self._everything, name)


class DetectionTrainer(SupervisedTrainer):
    """Takes the optimizer's step after BACKWARD_COMPLETED, unless a handler has set `state.skipped`.

    From ITERATION_COMPLETED on, `state.output[0]` holds `loss`, its terms, `gradient_norm` and `learning_rate` as
    numbers, averaged over the ranks.

    Args:
        network: The network with its starting weights.
        train_data_loader: A `PatchLoader`.
        loss_function: From (`Predictions`, a list of `Targets`) to a tensor, or to a dict of terms that are summed.
        optimizer: Any from torch.optim.
        max_epochs: How long to train.
        output_dir: The folder of health.jsonl.
        lr_scheduler: A `WarmupScheduler`, any from torch.optim.lr_scheduler, or None.
        scheduler_interval: When a torch scheduler steps: "epoch" or "step". With "auto", OneCycleLR and CyclicLR
            step after each step, and all others after each epoch.
        max_minutes: A time budget, which ends the run early.
        device: See `choose_device`.
        precision: "fp32", "bf16", "fp16" or "auto".
        max_gradient_norm: Gradients are clipped to this norm.
        ema_decay: The decay of the weights' moving average, which is what is validated and saved; 0 for none.
        freeze_backbone: Train only the pyramid and the heads.
        freeze_norm_at: From this share of the run on, layers with running statistics keep them, so that the network
            ends up trained as it will be run.
        seed: With the step's number, it seeds torch before each step.
        inferer: Calls the network on a batch.
        train_handlers: Ours, and stock MONAI and Ignite handlers.
    """

    network: DetectionNetwork
    data_loader: PatchLoader

    def __init__(
        self,
        network: DetectionNetwork,
        train_data_loader: PatchLoader,
        loss_function: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        max_epochs: int,
        output_dir: str | Path,
        *,
        lr_scheduler: Any = None,
        scheduler_interval: str = "auto",
        max_minutes: float | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        max_gradient_norm: float = 10.0,
        ema_decay: float = 0.0,
        freeze_backbone: bool = False,
        freeze_norm_at: float = math.inf,
        seed: int = 0,
        inferer: Inferer | None = None,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        _check_parts(train_data_loader, loss_function)
        device = choose_device(device)
        network.to(device)
        if freeze_backbone:
            backbone(network, "freeze_backbone").requires_grad_(False)
        self.optimization = Optimization(
            network, optimizer, lr_scheduler, choose_precision(precision, device), ema_decay, max_gradient_norm
        )
        super().__init__(
            device=device,
            max_epochs=max_epochs,
            train_data_loader=train_data_loader,
            network=network,
            optimizer=optimizer,
            loss_function=loss_function,
            inferer=inferer,
            event_names=[TrainingEvents],
            decollate=False,
        )
        self.logger = engine_log
        self.health = HealthLog(Path(output_dir))
        self.planned_epochs, self.max_minutes, self.seed = max_epochs, max_minutes, seed
        self.freeze_norm_at = 0.0 if freeze_backbone else freeze_norm_at
        self.state.seconds = 0.0
        self.state.skipped = self.state.validation_cpm = None
        sizes_mm = label_sizes(self.dataset.cases)
        network.recipe = replace(network.recipe, coverage=coverage(network.recipe, sizes_mm))
        for event in log_coverage(network.recipe, len(sizes_mm)):
            self.health.add(event)
        self.starting_threshold: float | None = None  # that of the weights that training starts from
        self._reset_recipe()
        self._parallel = _in_parallel(network) if distributed.world_size() > 1 else network
        train_data_loader.steps_done = lambda: self.state.iteration

        self.add_event_handler(Events.GET_BATCH_STARTED, self._before_step)
        self.add_event_handler(Events.ITERATION_COMPLETED, self._check_time)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._check_epoch)
        handlers = flat_handlers(train_handlers, "train#handlers")
        handlers += scheduling_handlers(lr_scheduler, scheduler_interval, handlers)
        self.handlers = sorted(handlers, key=lambda handler: getattr(handler, "attach_last", False))
        for handler in self.all_handlers:  # a config cannot give one the trainer
            if isinstance(handler, EarlyStopHandler) and handler._handler is None:
                handler.set_trainer(self)
        for handler in self.handlers:
            handler.attach(self)

    @property
    def validators(self) -> list[DetectionEvaluator]:
        """The evaluators that the handlers run for validation."""
        found = (getattr(handler, "validator", None) for handler in self.handlers)
        return [validator for validator in found if isinstance(validator, DetectionEvaluator)]

    @property
    def all_handlers(self) -> list[Any]:
        """The trainer's own handlers, and those of its validators."""
        return [*self.handlers, *(handler for validator in self.validators for handler in validator.handlers)]

    @property
    def dataset(self) -> PatchDataset:
        """That of the training loader."""
        return self.data_loader.dataset

    @property  # type: ignore[override]
    def scaler(self) -> torch.amp.GradScaler:
        """The one in use, under MONAI's name. A change of precision replaces it."""
        return self.optimization.scaler

    @scaler.setter
    def scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        """Ignores None, which MONAI's constructor sets."""
        self.optimization.scaler = scaler or self.optimization.scaler

    @property
    def in_last_epoch(self) -> bool:
        """Also true once the run has finished."""
        return self.state.epoch >= self.state.max_epochs

    @property
    def out_of_time(self) -> bool:
        """Whether `max_minutes` has been used up, counting the time before a resume."""
        return self.max_minutes is not None and self.state.seconds >= 60 * self.max_minutes

    def run(self) -> None:  # type: ignore[override]
        """Train until the last epoch or the time limit. A finished run does nothing."""
        if not self.dataset.cases:
            raise LungdetError(NO_SCANS)
        self._clock = time.monotonic()
        self._first_step = True
        if self.in_last_epoch:
            return
        for validator in self.validators:
            validator.loader.worker_init_fn = self.data_loader.shield
        try:
            with self.data_loader.shield.active():
                Workflow.run(self)  # not Trainer.run, which would replace the scaler
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemoryError(self._memory_advice()) from error
            raise
        finally:
            self.data_loader.close()

    def recompute_loss(self) -> Tensor:
        """The current batch's loss again, for the diagnosis of a skipped step."""
        self._seed_step()
        return self._losses(self.state.batch, self._predict(self.state.batch, self.network))["loss"]

    def _iteration(self, engine: Engine, batch: Batch) -> StepOutput:  # type: ignore[override]
        state, optimization = self.state, self.optimization
        self._seed_step()
        self._enter_training_mode()
        self.network.zero_grad()
        self.optimizer.zero_grad()
        output = state.output = {"image": batch.images, "pred": self._predict(batch, self._parallel)}
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        losses = self._losses(batch, output["pred"])
        output |= losses
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        # Even a NaN loss goes backward: the other ranks are waiting for this one's gradients.
        with without_tf32(state.device):
            output["gradient_norm"] = optimization.backward(output["loss"])
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        output["skipped"] = state.skipped = state.skipped or output.get("skipped")
        if state.skipped is None:
            by_steps = (optimization.steps + 1) / (state.max_epochs * state.epoch_length)
            by_time = state.seconds / 60 / self.max_minutes if self.max_minutes else 0
            optimization.step(output["gradient_norm"], max(by_steps, by_time))
        else:
            self.scaler.update()
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return StepOutput(self._share_step({name: output[name] for name in (*losses, "gradient_norm")}), output)

    def _share_step(self, logged: dict[str, Tensor]) -> dict[str, float]:
        """The numbers for the log. What else the ranks must agree on goes with them, so that the step waits once."""
        state = self.state
        if self.scaler.is_enabled():  # get_scale() would wait
            logged = logged | {"loss_scale": self.scaler.scale(torch.ones((), device=state.device))}
        elapsed = time.monotonic() - self._clock
        self._clock += elapsed
        numbers = distributed.means(logged | {"_seconds": elapsed, "_lost": len(state.batch.events)}, state.device)
        state.seconds += numbers.pop("_seconds")
        state.lost_scans = numbers.pop("_lost") > 0  # on any rank
        return numbers | {"learning_rate": self.optimization.learning_rate}

    def _predict(self, batch: Batch, network: nn.Module) -> Predictions:
        with autocast(self.state.device, self.optimization.precision):
            output = self.inferer(batch.images.to(self.state.device, non_blocking=True), network)
        return Predictions.of(output, self.network.recipe.grids(batch.images.shape[2:]))

    def _losses(self, batch: Batch, predictions: Predictions) -> dict[str, Tensor]:
        terms = self.loss_function(predictions, [target.to(self.state.device) for target in batch.targets])
        if not isinstance(terms, Mapping):
            return {"loss": terms.mean()}
        terms = {name: term.mean() for name, term in terms.items()}
        return {"loss": sum(terms.values()), **terms}

    def _memory_advice(self) -> str:
        dataset, device, precision = self.dataset, self.state.device, self.optimization.precision
        sizes = f"--patch_size (now {' x '.join(map(str, dataset.patch_size))})"
        if dataset.batch_size > 1:
            sizes = f"--batch_size (now {dataset.batch_size}) or {sizes}"
        half = ", use --precision auto" if precision != choose_precision("auto", device) and precision == "fp32" else ""
        return (
            f"Memory ran out on {device} in step {max(self.state.iteration, 1)}. Lower {sizes}{half}, "
            "or end other programs that use the memory. --resume True then continues from the last checkpoint."
        )

    def _seed_step(self) -> None:
        torch.manual_seed(self.seed + self.state.iteration + _RANK_SEED_STEP * distributed.rank())

    def _enter_training_mode(self) -> None:
        self.network.train()
        if self.optimization.progress >= self.freeze_norm_at:
            for module in self.network.modules():
                if getattr(module, "running_mean", None) is not None:
                    module.eval()

    def _before_step(self) -> None:
        self.state.skipped = self.state.validation_cpm = None
        if self._first_step:  # a handler or a host may have loaded weights since the trainer was built
            self._first_step = False
            self._reset_recipe()
            if self.optimization.steps == 0:
                self.optimization.restart_ema()

    def _reset_recipe(self) -> None:
        """What earlier training found out about the weights will no longer hold."""
        recipe = self.network.recipe
        if recipe.threshold is not None:
            self.starting_threshold = recipe.threshold
        patients = traces(hashes=[*recipe.patients, *self.dataset.patients])
        recipe = replace(recipe, threshold=None, nothing_learnt=False, patients=patients)
        self.network.recipe = self.optimization.ema.recipe = recipe
        if stage := stage_of(self.network):  # older weights hold plain hashes, which must not be passed on
            self.network.second_stage = replace(stage, patients=traces(hashes=stage.patients))

    def _check_time(self) -> None:
        if self.out_of_time:
            self.state.max_epochs = self.state.epoch
            self.terminate_epoch()

    def _check_epoch(self) -> None:
        self.fire_event(TrainingEvents.EPOCH_TRAINED)
        self.fire_event(TrainingEvents.EPOCH_CHECKED)


def _in_parallel(network: DetectionNetwork) -> nn.Module:
    """The ranks' buffers are not broadcast, as each step averages them."""
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # in recent torch
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(network, find_unused_parameters=bool(network.recipe.custom_network), **options)


def _check_parts(loader: Any, loss: Any) -> None:
    if not isinstance(loader, PatchLoader):
        raise LungdetError(
            f"train#dataloader is a {type(loader).__name__}, with which a run could not resume. Keep "
            "lungdet.PatchLoader, and override its num_workers or train#random_transforms."
        )
    if not callable(loss) or type(loss).__module__.startswith(("torch.nn.", "monai.losses.")):
        raise LungdetError(
            f"loss is a {type(loss).__name__}, but a detector's loss must also match anchors and compare boxes. "
            "Put a loss on logits in loss#classification_loss, or give a function of (predictions, targets)."
        )
