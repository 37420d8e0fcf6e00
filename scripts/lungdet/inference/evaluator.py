"""The Ignite evaluator: a cohort that handlers and MONAI's hosts can work with."""

import logging
from collections.abc import Sequence
from typing import Any

from ignite.engine import Engine
from monai.engines import IterationEvents, SupervisedEvaluator

from lungdet.inference.cohort import Cohort, ScanLoader
from lungdet.inference.inferer import infer
from lungdet.model.network import RetinaNet
from lungdet.preprocess.volume import Volume
from lungdet.records import Case, Result
from lungdet.scoring.evaluation import evaluate
from lungdet.settings import Settings


class DetectionEvaluator(Cohort, SupervisedEvaluator):
    network: RetinaNet

    def __init__(
        self,
        settings: Settings,
        network: RetinaNet,
        val_data_loader: ScanLoader,
        window: Sequence[int] | None = None,
        labelled: bool = True,
        inferer: Any = infer,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        Cohort.__init__(self, settings, network, val_data_loader, window, labelled=labelled, inferer=inferer)
        handlers = [handler for handler in val_handlers if handler is not None]
        SupervisedEvaluator.__init__(
            self, self.device, val_data_loader, network, inferer=inferer, val_handlers=handlers, decollate=False
        )
        self.logger.setLevel(logging.CRITICAL)  # Ignite would log each error once more

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self.global_epoch = global_epoch
        Cohort.run(self)
        if self.labelled and self.cases:
            self.metrics = evaluate(self.results, self.cases, resamples=0).metrics
            figures = {"cpm": self.metrics["cpm"], **self.metrics["coco"]}
            self.state.metrics = {name: value for name, value in figures.items() if value is not None}

    def _run_pending(self) -> None:
        self.state.epoch_length = len(self.loader)
        SupervisedEvaluator.run(self, self.global_epoch)

    def _iteration(self, engine: Engine, item: tuple[Case, Volume | Result]) -> dict[str, Any]:  # type: ignore[override]
        output = self.state.output = self._examine(*item)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        self._keep(output)
        return output
