"""The Ignite evaluator: a cohort that stock handlers and MONAI's hosts can work with."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.inferers import Inferer

from lungdet.cohort.loading import Item, ScanLoader
from lungdet.cohort.loop import Cohort, ScanOutput
from lungdet.detector.inferer import WindowInferer
from lungdet.detector.network import DetectionNetwork
from lungdet.devices import choose_device
from lungdet.errors import LungdetError
from lungdet.pipeline.ensemble import Ensemble
from lungdet.pipeline.pipeline import build_pipeline, prepares_from_recipe
from lungdet.pipeline.transforms import Transform

# For the engines. Stock handlers log here, while Ignite's own lines would repeat our progress and errors.
engine_log = logging.getLogger("lungdet.handlers")
engine_log.addFilter(lambda record: Path(record.pathname).parts[-3:-1] != ("ignite", "engine"))

_SCAN_EVENTS = (
    Events.GET_BATCH_STARTED,
    Events.GET_BATCH_COMPLETED,
    Events.ITERATION_STARTED,
    IterationEvents.MODEL_COMPLETED,
    Events.ITERATION_COMPLETED,
)


def flat_handlers(handlers: Iterable[Any] | None, name: str) -> list[Any]:
    """Without disabled entries, and with nested lists unpacked."""
    nested = handlers if isinstance(handlers, list | tuple) else [handlers]
    flat = []
    for handler in nested:
        if isinstance(handler, list | tuple):
            flat += flat_handlers(handler, name)
        elif hasattr(handler, "attach"):
            flat.append(handler)
        elif handler is not None:
            raise LungdetError(f"{name} holds a {type(handler).__name__}. Give handlers with an attach(engine) method.")
    return flat


class DetectionEvaluator(Cohort, SupervisedEvaluator):
    """Detects in each scan, and scores the results if the scans are labelled.

    After each scan `state.output["pred"]` is its `Result`. From EPOCH_COMPLETED on, `state.metrics` holds the key
    metric `cpm`, which is NaN without a labelled nodule, and the COCO metrics.

    Args:
        network: The network with its weights, or an ensemble.
        val_data_loader: A `ScanLoader`.
        device: See `choose_device`.
        precision: "fp32", "bf16", "fp16" or "auto".
        inferer: A `WindowInferer`, or a MONAI inferer such as SlidingWindowInferer.
        postprocessing: A dictionary transform on `box` (corners in voxels), `label` and `label_scores`.
        labelled: Whether to compute metrics.
        val_handlers: Stock MONAI and Ignite handlers.
        window: The largest window, if not the inferer's own.
        window_mode: See `WindowInferer`. It applies if no `inferer` is given.
        measurer: What `make_measurer` returned, or an object with the same `measure`.
        threshold: The operating threshold; by default the weights'.
        flips: Also search the mirror images of each scan.
    """

    network: DetectionNetwork

    def __init__(
        self,
        network: DetectionNetwork,
        val_data_loader: ScanLoader,
        *,
        device: str | torch.device = "auto",
        precision: str = "auto",
        inferer: Any = None,
        postprocessing: Transform | None = None,
        labelled: bool = True,
        val_handlers: Sequence[Any] = (),
        window: Sequence[int] | None = None,
        window_mode: str = "tiled",
        measurer: Any = None,
        threshold: float | None = None,
        flips: bool = False,
    ) -> None:
        if not isinstance(val_data_loader, ScanLoader):
            raise LungdetError(f"dataloader is a {type(val_data_loader).__name__}. Keep lungdet.ScanLoader.")
        is_mixed = isinstance(network, Ensemble) and len({member.recipe.window_hu for member in network.members}) > 1
        if is_mixed and not prepares_from_recipe(val_data_loader.dataset.transform):
            raise LungdetError(
                "The ensemble's members have different intensity windows, but preprocessing gives only its own. "
                "Start its transforms with lungdet.PrepareScand."
            )
        device = choose_device(device)
        if window and isinstance(inferer, WindowInferer):
            inferer = replace(inferer, window=window)
        elif window and isinstance(inferer, Inferer) and list(window) != getattr(inferer, "roi_size", None):
            engine_log.warning("The window size %s is not used: %s has its own.", window, type(inferer).__name__)
        pipeline = build_pipeline(
            network,
            val_data_loader.dataset.transform,
            device=device,
            precision=precision,
            inferer=inferer or WindowInferer(window, window_mode),
            postprocessing=postprocessing,
            measurer=measurer,
            threshold=threshold,
            flips=flips,
        )
        Cohort.__init__(self, pipeline, val_data_loader, labelled=labelled)
        SupervisedEvaluator.__init__(self, device, val_data_loader, network, inferer=inferer, decollate=False)
        self.logger = engine_log
        self.state.key_metric_name = "cpm" if labelled else None
        self.add_event_handler(Events.EPOCH_COMPLETED, self._set_metrics)  # before any handler looks for them
        self.handlers = flat_handlers(val_handlers, "handlers")
        for handler in self.handlers:
            handler.attach(self)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Give every case its result, with the network's present weights."""
        self.pipeline = replace(self.pipeline)
        pending = self._pending()
        self.state.epoch_length = len(pending)
        if pending:
            self.evaluation, self.results = None, []
            with closing(self._steps(pending)) as self.data_loader:
                SupervisedEvaluator.run(self, global_epoch)
        elif self.cases:  # Ignite skips an empty epoch, but other ranks or an earlier run have results
            self.state.epoch = self.state.max_epochs = global_epoch
            for event in (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED):
                self.fire_event(event)
        if not self.labelled and not self.handlers and self.after_scan is None:
            engine_log.warning("evaluator.run() writes no files. For those, keep lungdet.run in the config's run.")
        if len(self.results) != len(self.cases):
            raise LungdetError("A handler stopped the evaluator before its last scan. Remove that handler.")

    def _allows_two_at_once(self) -> bool:
        """A subclass or a handler may expect each scan to be in the network during its own iteration."""
        has_handlers = any(self._event_handlers.get(event) for event in _SCAN_EVENTS)
        return type(self) is DetectionEvaluator and not has_handlers and super()._allows_two_at_once()

    def _iteration(self, engine: Engine, step: Item | ScanOutput) -> ScanOutput:  # type: ignore[override]
        output = self.state.output = self._output(step)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        self._record(output)
        return output

    def _set_metrics(self) -> None:
        self._finish()
        if self.evaluation is None:
            return
        metrics, state = self.evaluation.metrics, self.state
        cpm = math.nan if metrics["cpm"] is None else metrics["cpm"]
        state.metrics.clear()
        state.metrics |= {"cpm": cpm} | {name: value for name, value in metrics["coco"].items() if value is not None}
        if cpm > state.best_metric:
            state.best_metric, state.best_metric_epoch = cpm, state.epoch
