"""Hard-negative mining: searching whole training scans for false positives."""

import logging
from typing import Any

import numpy as np
import torch
from ignite.engine import Events

from lungdet import distributed
from lungdet.errors import LungdetError
from lungdet.geometry import to_indices
from lungdet.inference.evaluator import DetectionEvaluator
from lungdet.inference.pipeline import Pipeline
from lungdet.training.trainer import DetectionTrainer

log = logging.getLogger(__name__)


class HardNegativeHandler:
    """Tells the dataset where to cut more patches. It sees training scans only.

    Args:
        evaluator: Its preprocessing, inferer and postprocessing do the search. Its scans and handlers are not used.
        interval: Epochs between searches; 0 for none.
        scans: How many scans each rank searches each time.
        new_per_scan: How many false positives a search adds for a scan.
        kept_per_scan: How many of the latest are kept for a scan.
    """

    def __init__(
        self,
        evaluator: DetectionEvaluator,
        interval: int = 10,
        scans: int = 8,
        new_per_scan: int = 25,
        kept_per_scan: int = 75,
    ) -> None:
        self.evaluator, self.interval, self.scans = evaluator, interval, scans
        self.new_per_scan, self.kept_per_scan = new_per_scan, kept_per_scan

    def attach(self, trainer: DetectionTrainer) -> None:
        self.dataset = trainer.dataset
        if self.interval:
            trainer.add_event_handler(Events.EPOCH_COMPLETED(every=self.interval), self._mine)

    def state_dict(self) -> dict[str, Any]:
        return {"mined": {index: torch.from_numpy(places) for index, places in self.dataset.mined.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.mined = {index: places.numpy() for index, places in state["mined"].items()}

    def _mine(self, trainer: DetectionTrainer) -> None:
        if trainer.in_last_epoch:
            return
        total, mined = len(self.dataset.cases), self.dataset.mined
        count = min(total, self.scans * distributed.world_size())
        first = (trainer.state.epoch // self.interval - 1) * count
        optimization = trainer.optimization
        pipeline = self.evaluator.pipeline.refreshed(network=optimization.ema, precision=optimization.precision)
        indices = distributed.shard([(first + n) % total for n in range(count)])
        found = distributed.all_gather([(index, self._false_positives(pipeline, index)) for index in indices])
        for index, places in found:
            mined[index] = np.vstack([places, *mined.get(index, ())])[: self.kept_per_scan]
        log.info("Mined %d hard negatives from %d scans.", sum(len(places) for _, places in found), count)

    def _false_positives(self, pipeline: Pipeline, index: int) -> np.ndarray:
        case = self.dataset.cases[index]
        try:
            scan = self.dataset.prepared(index).scan
        except LungdetError:  # the next batch that draws this scan reports it
            return np.empty((0, 3))
        centres = pipeline(case.source, scan).findings.centres
        known = np.vstack([case.nodules.boxes, case.excluded.boxes])
        labelled = (np.abs(centres[:, None] - known[:, :3]) <= known[:, 3:] / 2).all(2).any(1)
        return to_indices(centres[~labelled][: self.new_per_scan], scan.affine)
